"""A pretrained encoder with a new decoder, taken through everything that other models can do."""

import json
import math
import re
import shutil
from collections import Counter
from types import SimpleNamespace

import ctranslate2
import datasets
import numpy as np
import pytest
import torch
import transformers as hf

from hf_zeroshot import Translator, ZeroShotTrainer, ZeroShotTrainingArguments
from hf_zeroshot.common.changes import changed
from hf_zeroshot.decoding.hypotheses import Hypothesis
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.decoding.text_translator import TextTranslator
from hf_zeroshot.evaluation.results_file import read_results
from hf_zeroshot.models.backbones import backbone_of
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.models.freezing import freeze_encoder
from hf_zeroshot.models.loading import load_config, load_model
from hf_zeroshot.models.memory import ModelSize
from hf_zeroshot.models.pretrained_encoder import assembled, planned_family
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.recipe.schema import Model
from hf_zeroshot.runs.arguments import training_arguments
from hf_zeroshot.runs.train import TrainingJob, train
from hf_zeroshot.shipping.export import export_model
from hf_zeroshot.synthetic.kinds import Autoencoding
from hf_zeroshot.training import encoder_states
from hf_zeroshot.training.encoder_states import FrozenStates, StateFile
from tests import tiny_models
from tests.recipes import assert_same_weights, lines_of, tiny_recipe, weights, write_recipe
from tests.training import QUIET, pairs

DECODER = {"d_model": 16, "decoder_attention_heads": 2}


@pytest.fixture
def on_encoder(tmp_path, corpus, checkpoint):
    """Writes a recipe that trains a decoder for a bare encoder into tmp_path/run."""

    def write(kind="xlm-roberta"):
        keys = tiny_recipe(corpus, tmp_path / "run")
        keys["model"] = {"name_or_path": str(checkpoint(kind)), "vocab_size": 260, "config": DECODER}
        return write_recipe(tmp_path / "encoder.yaml", keys)

    return write


def family_of(folder):
    return detect_family(hf.AutoConfig.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize("kind", tiny_models.ENCODERS)
def test_a_run_is_a_stock_model_whose_encoder_reads_as_before(kind, on_encoder, command, checkpoint, corpus, tmp_path):
    command("train", on_encoder(kind))
    model, report = hf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "run", output_loading_info=True)
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "run")
    assert not any(report.values())
    assert str(checkpoint(kind)) not in (tmp_path / "run" / "config.json").read_text()

    texts = [*lines_of(corpus / "test.it"), "жук ☃"]
    bare, bare_tokenizer = (
        hf.AutoModel.from_pretrained(checkpoint(kind)),
        hf.AutoTokenizer.from_pretrained(checkpoint(kind)),
    )
    for text in texts:
        before = bare(**bare_tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states[2]
        torch.testing.assert_close(model.encoder(**tokenizer(text, return_tensors="pt"))[0], before)

    family = family_of(tmp_path / "run")
    assert (family.metadata.reads, family.metadata.license) == (("it", "nl"), "mit")
    name = "Zoï's jüngster, Qxv-Üx (X1)!"
    ids = family.text_tokenizer.tokenize([name], as_target=True)[0]
    assert max(ids) < model.config.decoder.vocab_size < len(tokenizer)
    assert tokenizer.decode(ids) == name


def test_names_and_symbols_that_only_the_encoder_knows_are_kept_but_a_sources_own_words_are_not(corpus, tmp_path):
    texts = {code: lines_of(corpus / f"train.en-de.{code}") for code in ("en", "de")}
    tiny_models.write_encoder("xlm-roberta", tmp_path, [*texts["en"], *texts["de"], *["田中 和 Γιώργος ₹ →"] * 50])
    (tmp_path / "README.md").write_text("---\nlanguage: [en, de, zh]\n---\n")
    settings = Model(name_or_path=str(tmp_path), vocab_size=200, config=DECODER)
    family = planned_family(settings, texts)
    model = assembled(settings, family)
    assert not family.text_tokenizer.lost_characters("田中和Γιώργος₹→")
    translator = TextTranslator(ModelEngine(model, family))

    def kept(text, source):
        (output,) = translator.translate([text], source, "de", (), beams=1, max_length=6, min_length=5)
        return [word for word in ("田中", "和", "Γιώργος", "₹", "→") if word in output]

    assert kept("My friends 田中 and Γιώργος pay in ₹ today.", "en") == ["田中", "Γιώργος", "₹"]
    assert kept("Tom和Mary → Γιώργος, Anna和田中", "zh") == ["Γιώργος", "→"]
    assert kept("田中和田中", "en") == []


def test_a_form_that_is_asked_for_takes_the_pivot_and_one_that_was_switched_is_tried_again_directly(checkpoint):
    model, asked = tiny_models.load(checkpoint("encoder"))[0], []
    family = family_of(checkpoint("encoder")).with_directions([("de", "en"), ("en", "fr")])
    engine, text = ModelEngine(model, family.with_metadata(formality=("fr",))), family.text_tokenizer

    def decode(requests, target, _):
        (source,) = (text.detokenize(request.sentence.as_source) for request in requests)
        asked.append(target)
        answer = "Do you see it?" if target == "en" else "Tu le vois?" if source.startswith("tu:") else "Vous le voyez?"
        return [Hypothesis([*text.tokenize([answer], as_target=True)[0], family.eos_id], -1.0)]

    engine.decode = decode
    for formality, route in ((None, ["fr", "fr"]), ("informal", ["en", "fr"])):
        asked.clear()
        assert TextTranslator(engine).translate(["Siehst du es?"], "de", "fr", formality=formality) == ["Tu le vois?"]
        assert asked == route


@pytest.mark.parametrize(
    ("first", "second", "options", "expected"),
    [
        (("Je vois Kolski.", -2.0), ("Je vois X1.", -0.1), {}, "Je vois Kowalski."),
        (("Je vois Kolski.", -2.0), ("Je vois X1.", -0.1), {"retries": False}, "Je vois Kolski."),
        (("Je vois Kolski.", -0.1), ("Je vois X1.", -0.1), {}, "Je vois Kolski."),
        (("Je vois Kolski.", -2.0), ("Je vois.", -0.1), {}, "Je vois Kolski."),
        (("Je vois Kowalski.", -2.0), None, {}, "Je vois Kowalski."),
    ],
    ids=["lost", "no retries", "the model is sure", "the mask is dropped", "kept"],
)
def test_a_lost_name_is_tried_again_under_a_mask(first, second, options, expected, checkpoint):
    family = family_of(checkpoint("encoder"))
    engine, text = ModelEngine(tiny_models.load(checkpoint("encoder"))[0], family), family.text_tokenizer

    def decode(requests, *_):
        answer, log_probability = second if "X1" in text.detokenize(requests[0].sentence.as_source) else first
        return [Hypothesis([*text.tokenize([answer], as_target=True)[0], family.eos_id], log_probability)]

    engine.decode = decode
    assert TextTranslator(engine).translate(["I see Kowalski."], "en", "fr", (), **options) == [expected]


def test_autoencoding_practises_the_masks_that_translation_uses(on_encoder, tmp_path):
    sides = {"en": "{} sees Anna.", "de": "{} sieht Anna.", "fr": "{} voit Anne."}
    for code, sentence in sides.items():
        (tmp_path / f"train.{code}").write_text("".join(f"{sentence.format(n)}\n" for n in range(64)))
    entries = [{"files": {code: str(tmp_path / f"train.{code}") for code in ("en", x)}} for x in ("de", "fr")]
    recipe = load_recipe(on_encoder(), [f"data.train={json.dumps(entries)}", "data.filters.wrong_language=false"])
    corpus, kind = TrainingJob(recipe, training_arguments(recipe)).trainer.data_module.corpus, Autoencoding(1)
    text = corpus.family.text_tokenizer.detokenize

    def shapes(route):
        rows = list(kind.real_rows(corpus, route, range(128), 0))
        assert rows[5:70] == list(kind.real_rows(corpus, route, range(5, 70), 0))
        return Counter((*(text(side.as_target).split(" ", 1)[1] for side in row), row[1].language) for row in rows)

    german, french = map(shapes, kind.routes(corpus))
    assert german.pop(("sieht Anna.", "sieht Anna.", "de")) == 96
    assert german.keys() == {("sees X1.", "sieht X1.", "de"), ("sieht X1.", "sees X1.", "en")}
    assert french == {("voit Anne.", "voit Anne.", "fr"): 124, ("voit X1.", "voit X1.", "fr"): 4}


def test_a_language_on_the_card_is_listed_once_and_not_as_only_read_when_it_is_trained(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("bert"), tmp_path / "encoder")
    (folder / "README.md").write_text("---\nlanguage: [de, en, pt, az, aze, roa, no]\nlanguage_bcp47: [zh-tw]\n---\n")
    family = planned_family(Model(name_or_path=str(folder)), {"deu": ["a"], "en": ["a"], "pt-BR": ["a"]})
    assert family.metadata.reads == ("az", "no", "zh") and all(map(family.languages.can_read, ("de", "pt", "nb")))


def read(model, inputs, dataset=(), rows=slice(None), step=0, **settings):
    states = FrozenStates(model.encoder, ZeroShotTrainingArguments("unused", use_cpu=True, **settings), dataset)
    states.begin_step(step)
    with changed(model.encoder, frozen_states=states):
        mask = inputs.attention_mask[rows].bool()
        return backbone_of(model).read(inputs.input_ids[rows], mask).states * mask.unsqueeze(2)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Gives the test an empty data cache, and lists its files of states."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return lambda: sorted((tmp_path / "cache").glob("*/states-*/states"))


@pytest.fixture
def frozen(checkpoint, corpus):
    """A model with a frozen encoder, and a batch of sources."""
    model, tokenizer = tiny_models.load(checkpoint("encoder"))
    freeze_encoder(model, True)
    return model, tokenizer(lines_of(corpus / "train.en-de.de")[:60], padding=True, return_tensors="pt")


@pytest.mark.parametrize("bf16", [False, True])
def test_states_are_the_same_to_the_bit_however_they_come(bf16, frozen, cache, monkeypatch):
    model, inputs = frozen
    streamed = read(model, inputs, datasets.Dataset.from_dict({"a": [1]}).to_iterable_dataset(), bf16=bf16)
    assert not cache()
    stock = model.encoder(**inputs)[0] * inputs.attention_mask.unsqueeze(2)
    torch.testing.assert_close(streamed, stock, rtol=0, atol=0.05 if bf16 else 2e-3)

    assert torch.equal(read(model, inputs, rows=slice(7, 9), bf16=bf16), streamed[7:9])
    # A process was killed while it wrote.
    for name in ("states", "index"):
        with open(cache()[0].with_name(name), "ab") as file:
            file.write(b"\xff" * 11)
    with monkeypatch.context() as full_disk:
        full_disk.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
        size = cache()[0].stat().st_size
        assert torch.equal(read(model, inputs, bf16=bf16), streamed) and cache()[0].stat().st_size == size
    assert torch.equal(read(model, inputs, bf16=bf16), streamed)
    size = cache()[0].stat().st_size
    assert torch.equal(read(model, inputs, bf16=bf16), streamed) and cache()[0].stat().st_size == size


def test_a_sentence_that_two_processes_read_at_once_is_stored_once(tmp_path):
    first, second = StateFile(tmp_path, 4), StateFile(tmp_path, 4)
    states = {key: np.full((key, 4), key, np.float16) for key in (2, 3, 5)}
    first.add({3: states[3]})
    second.add(states)
    first.add(states)
    assert (tmp_path / "states").stat().st_size == 10 * 4 * 2
    assert all(np.array_equal(first.find(states)[key], states[key]) for key in states)


@pytest.mark.parametrize("kind", ["denoising", "autoencoding", "monolingual"])
def test_the_size_stated_beforehand_covers_all_that_the_encoder_reads(kind, on_encoder, command, cache, monkeypatch):
    monkeypatch.setattr(encoder_states, "_size", lambda size: f"{size:.0f} B")
    pairs = {"files": {"en": "train.en-de.en", "de": "train.en-de.de"}, "lines": ":12", "verify": False}
    settings = [f"data.train=[{json.dumps(pairs)}]", "data.validation=[]", "data.test=[]", "training.max_steps=8"]
    if kind == "monolingual":
        settings += ["data.monolingual=[{files: {fr: train.en-fr.fr}, lines: ':40', verify: false}]"]
    ratio = "denoising_ratio" if kind == "denoising" else "autoencoding_ratio"
    log = command("train", on_encoder(), *settings, f"training.{ratio}=1", "training.synthetic_start_step=0").err
    stated, taken = int(re.search(r"take up to (\d+) B", log)[1]), cache()[0].stat().st_size
    assert taken <= stated < 4 * taken


def test_other_weights_get_other_states(frozen, cache):
    model, inputs = frozen
    before = read(model, inputs)
    model.encoder.get_input_embeddings().weight.data[inputs.input_ids[0, 1]] += torch.arange(32)
    assert not torch.equal(read(model, inputs)[0], before[0]) and len(cache()) == 1
    model.encoder.encoder.layer[0].output.dense.bias.data[0] += 1
    assert not torch.equal(read(model, inputs)[5], before[5]) and len(cache()) == 2


def test_top_layers_learn_only_from_the_second_stage_on(frozen, cache):
    model, inputs = frozen
    freeze_encoder(model, 1)
    assert not read(model, inputs, step=2, alignment_start_step=3).requires_grad
    ours = read(model, inputs, step=3, alignment_start_step=3)
    stock = model.encoder(**inputs)[0] * inputs.attention_mask.unsqueeze(2)
    weight = model.encoder.encoder.layer[1].attention.self.query.weight
    ours, stock = (torch.autograd.grad(states[..., 0].mean(), weight)[0] for states in (ours, stock))
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-4)


def test_a_resumed_run_equals_an_unbroken_one_from_checkpoints_without_frozen_weights(
    on_encoder, command, cache, tmp_path
):
    recipe, run, again = on_encoder(), tmp_path / "run", tmp_path / "again"
    settings = ["model.freeze_encoder=1", "training.alignment_start_step=3", "training.max_steps=5"]
    settings += ["training.save_steps=2", "training.autoencoding_ratio=0.5", "training.ot_weight=0.1"]
    settings += ["training.sampled_tokens=20"]
    assert "read each sentence once" in command("train", recipe, *settings).err
    saved = [name for name in weights(run / "checkpoint-2") if name.startswith("encoder.")]
    assert saved and all(name.startswith("encoder.encoder.layer.1.") for name in saved)

    shutil.rmtree(tmp_path / "cache")
    resume = f"training.resume_from_checkpoint={run / 'checkpoint-2'}"
    command("train", recipe, *settings, resume, f"training.output_dir={again}")
    assert_same_weights(run, again)

    early, final = load_model(run / "checkpoint-2", load_config(run / "checkpoint-2")).state_dict(), weights(run)
    learnt = [name for name in final if name.startswith("encoder.") and not torch.equal(early[name], final[name])]
    assert learnt and set(learnt) <= set(saved)


def test_fine_tuning_again_adds_a_target_and_keeps_what_was_learnt(on_encoder, command, checkpoint, corpus, tmp_path):
    (tmp_path / "new.it").write_text("".join(f"{line} Ω，μ\n" for line in lines_of(corpus / "train.en-it.it")[:40]))
    entry = {"files": {"en": "train.en-it.en", "it": str(tmp_path / "new.it")}, "lines": ":40", "verify": False}
    (tmp_path / "old.en").write_text("".join(f"{line}\n" for line in lines_of(corpus / "train.en-it.en")[:40]))
    entry["files"]["en"] = str(tmp_path / "old.en")
    settings = [f"model.name_or_path={checkpoint('encoder')}", "model.vocab_size=null", "training.learning_rate=1e-9"]
    command("train", on_encoder(), *settings, f"data.train=[{json.dumps(entry)}]")

    family, before = family_of(tmp_path / "run"), family_of(checkpoint("encoder"))
    assert all(map(family.languages.can_write, ("en", "de", "fr", "it"))) and family.metadata.reads == ("nl",)
    assert family.tokenizer.decode(family.text_tokenizer.tokenize(["Ω，μ"], as_target=True)[0]) == "Ω，μ"
    logits = []
    for folder, one in ((checkpoint("encoder"), before), (tmp_path / "run", family)):
        inputs = one.tokenizer(lines_of(corpus / "test.fr")[0], return_tensors="pt")
        start = torch.tensor([one.template.prompt("de")])
        logits.append(tiny_models.load(folder)[0](**inputs, decoder_input_ids=start).logits)
    assert logits[1].size(2) > logits[0].size(2)
    torch.testing.assert_close(logits[1][..., : logits[0].size(2)], logits[0], rtol=0, atol=1e-4)


def test_the_start_is_scored_in_the_same_kinds_as_the_run(on_encoder, command, learnt, tmp_path):
    test = "data.test=[{files: {it: test.it, de: test.de}, directions: [[it, de]], lines: ':3', verify: false}]"
    settings = [f"model.name_or_path={learnt / 'run'}", "model.vocab_size=null", "model.config={}"]
    command("train", on_encoder(), *settings, test, "evaluation.baseline=true", "training.zero_shot_directions=[]")
    for folder in (tmp_path / "run", tmp_path / "run" / "baseline"):
        assert [row.kind for row in read_results(folder).directions if row.source == "it"] == ["unseen_source"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.lora={r: 2}", "model.freeze_encoder"),
        ("model.encoder_layers=4", "has only 3"),
        ("model.config.encoder_layers=1", "the new decoder's shape"),
    ],
)
def test_settings_that_do_not_fit_an_encoder_are_refused(setting, message, on_encoder, command):
    assert message in command("train", on_encoder(), setting, expect=2).err


def test_a_scripts_tokenised_rows_train_as_its_text_does(checkpoint, corpus, tmp_path):
    losses = []
    for is_tokenised in (False, True):
        model, tokenizer = tiny_models.load(checkpoint("encoder"))
        rows = [
            {**tokenizer(x, text_target=y), "tgt_lang": target}
            if is_tokenised
            else {"translation": {source: x, target: y}}
            for first, second, one, other in pairs(corpus, 3)
            for x, y, source, target in [(first, second, one, other), (second, first, other, one)][: 1 + is_tokenised]
        ]
        rows = datasets.Dataset.from_list(rows)
        settings = {"max_steps": 1, "per_device_train_batch_size": 12, "disable_dropout": True, **QUIET}
        settings |= {"predict_with_generate": True, "generation_max_length": 5}
        trainer = ZeroShotTrainer(
            model,
            ZeroShotTrainingArguments(str(tmp_path), **settings),
            hf.DataCollatorForSeq2Seq(tokenizer, model) if is_tokenised else None,
            rows,
            processing_class=tokenizer,
        )
        losses.append((trainer.evaluate(rows)["eval_loss"], trainer.train().training_loss))
    assert losses[0][1] == pytest.approx(losses[1][1], rel=1e-4) and all(map(math.isfinite, losses[1]))


@pytest.fixture(scope="module")
def learnt(made_once, checkpoint, corpus):
    """A run on BERT's kind of encoder that has learnt to write something, and to stop."""

    def build(folder):
        keys = tiny_recipe(corpus, folder / "run")
        keys["model"] = {"name_or_path": str(checkpoint("bert")), "vocab_size": 260, "config": {"d_model": 48}}
        keys["training"] |= {"max_steps": 200, "learning_rate": 6e-3, "warmup_steps": 0}
        train(load_recipe(write_recipe(folder / "recipe.yaml", keys)))

    return made_once("learnt-encoder", build)


def test_the_cards_call_the_pipeline_and_the_exports_all_translate_alike(learnt, command, corpus, tmp_path):
    texts = lines_of(corpus / "train.en-de.en")[:4]
    # Under so short a limit, a loop is neither cut nor tried again, as in `generate`.
    short = {"max_length": 20}
    expected = Translator(learnt / "run").translate(texts, "en", "de", **short)
    assert len(set(expected)) > 1

    model, tokenizer = tiny_models.load(learnt / "run")
    assert 'decoder_start_token_id=tokenizer.convert_tokens_to_ids("__' in (learnt / "run" / "README.md").read_text()
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    outputs = model.generate(**inputs, **short, decoder_start_token_id=tokenizer.convert_tokens_to_ids("__de__"))
    assert tokenizer.batch_decode(outputs, skip_special_tokens=True) == expected

    trim = "--trim", learnt / "recipe.yaml"
    for name, options in {"pipeline": trim, "ctranslate2": ()}.items():
        command("export", learnt / "run", tmp_path / name, "--format", name, *options)
        assert Translator(tmp_path / name).translate(texts, "en", "de", **short) == expected
    translate = hf.pipeline("translation", model=str(tmp_path / "pipeline"), trust_remote_code=True)
    assert [item["translation_text"] for item in translate(texts, src_lang="en", tgt_lang="de", **short)] == expected
    trimmed = family_of(tmp_path / "pipeline")
    assert len(trimmed.tokenizer) < len(tokenizer) and not trimmed.languages.can_read("nl")


@pytest.mark.parametrize(("quantization", "tolerance"), [("float32", 1e-3), ("int8", 0.15)])
def test_ctranslate2_gives_the_models_probabilities(quantization, tolerance, checkpoint, corpus, tmp_path):
    export_model(str(checkpoint("encoder")), tmp_path / "export", "ctranslate2", quantization)
    model, family = tiny_models.load(checkpoint("encoder"))[0], family_of(checkpoint("encoder"))
    example = family.text_tokenizer.encode_pair(
        *(lines_of(corpus / f"test.{code}")[0] for code in ("fr", "de")), ("fr", "de")
    )
    row, spelt = family.template.stock_row(example.x, example.y), family.tokenizer.convert_ids_to_tokens
    labels = torch.tensor([row["labels"]])
    logits = model(torch.tensor([row["input_ids"]]), decoder_input_ids=labels[:, :-1]).logits
    expected = logits.log_softmax(2).gather(2, labels[:, 1:, None]).flatten()
    scored = ctranslate2.Translator(str(tmp_path / "export")).score_batch(
        [spelt(row["input_ids"])], [spelt(row["labels"][:-1])]
    )
    assert scored[0].log_probs == pytest.approx(expected.tolist(), abs=tolerance)


def test_a_language_that_is_only_read_is_a_source_of_files_and_no_target(learnt, command, tmp_path):
    (tmp_path / "in.json").write_text(json.dumps({"greeting": "Hallo {name}"}))
    command(
        "translate",
        learnt / "run",
        tmp_path / "in.json",
        "--from",
        "nl",
        "--to",
        "de",
        "--output",
        tmp_path / "out.json",
    )
    assert json.loads((tmp_path / "out.json").read_text()).keys() == {"greeting"}
    assert "{name}" in Translator(learnt / "run").translate(["Hallo {name}"], "nl", "de")[0]
    for source, target, message in (("de", "nl", "reads 'nl', but"), ("sw", "de", "source language 'sw'")):
        arguments = "translate", learnt / "run", tmp_path / "in.json", "--from", source, "--to", target
        assert message in command(*arguments, expect=2).err


def test_a_frozen_encoders_embeddings_do_not_count_towards_the_optimisers_memory(checkpoint):
    config = load_config(checkpoint("encoder"))
    size = ModelSize.of(config)
    frozen, learning = (size.training_bytes({"model.freeze_encoder": each}, "cpu") for each in (True, False))
    assert size.vocabulary == config.decoder.vocab_size
    assert learning - frozen >= 2 * 4 * config.encoder.vocab_size * config.encoder.hidden_size
