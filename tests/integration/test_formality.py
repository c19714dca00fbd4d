"""A tiny model learns a corpus in which English says "you", and German and French mostly say "du" and "tu"."""

import random
from itertools import product

import pytest

from hf_zeroshot import Translator
from hf_zeroshot.decoding.text_translator import Translation
from hf_zeroshot.models.batch import BATCH_KEY
from hf_zeroshot.recipe.files import parse_recipe
from hf_zeroshot.runs.arguments import training_arguments
from hf_zeroshot.runs.train import TrainingJob, train
from hf_zeroshot.synthetic.teachers import EngineGenerator
from hf_zeroshot.text.address import FORMALITIES, form_of_address
from tests.recipes import TINY_MODEL, fine_tuning, history_of, write_recipe
from tests.reference import plain_synthetic_loss
from tests.synthetic_runs import first_synthetic_batches

WORDS = {
    "en": ["dogs", "cats", "birds", "horses", "trees", "houses", "books", "cars"],
    "de": ["Hunde", "Katzen", "Vögel", "Pferde", "Bäume", "Häuser", "Bücher", "Autos"],
    "fr": ["chiens", "chats", "oiseaux", "chevaux", "arbres", "maisons", "livres", "voitures"],
}
FRAMES = {
    "en": dict.fromkeys(FORMALITIES, "Today you see the {}, the {} and the {}."),
    "de": {
        "formal": "Heute sehen Sie die {}, die {} und die {}.",
        "informal": "Heute siehst du die {}, die {} und die {}.",
    },
    "fr": {
        "formal": "Ce soir vous voyez les {}, les {} et les {}.",
        "informal": "Ce soir tu vois les {}, les {} et les {}.",
    },
}
MARKS = {("de", "formal"): "Sie", ("de", "informal"): "du", ("fr", "formal"): "vous", ("fr", "informal"): "tu"}
THINGS = [three for three in product(range(8), repeat=3) if len(set(three)) == 3]


def say(language, things, form="formal"):
    return FRAMES[language][form].format(*(WORDS[language][thing] for thing in things))


def recipe_keys(folder, **training):
    entries, draw = [], random.Random(0)
    for other in ("de", "fr"):
        rows = [(things, "formal" if draw.random() < 0.15 else "informal") for things in THINGS]
        entries.append({"files": {code: str(folder / f"{other}.{code}") for code in ("en", other)}})
        for code in ("en", other):
            (folder / f"{other}.{code}").write_text("".join(f"{say(code, *row)}\n" for row in rows), encoding="utf-8")
    return {
        "model": {"vocab_size": 400, "config": TINY_MODEL | {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1}},
        "data": {"train": entries},
        "decoding": {"beams": 1},
        "training": {"output_dir": str(folder / "run"), "max_tokens_per_batch": 400, "formality_ratio": 0.5} | training,
    }


@pytest.fixture(scope="module")
def model(made_once):
    def build(folder):
        keys = recipe_keys(folder, max_steps=300, muon=True, learning_rate=0.01, logging_steps=20, disable_tqdm=True)
        keys["model"]["config"]["dropout"] = 0
        keys["training"] |= {"distillation_ratio": 1, "back_translation_ratio": 1, "synthetic_start_step": 180}
        train(parse_recipe(keys, "the test's recipe"))

    return made_once("formality", build) / "run"


@pytest.mark.parametrize("form", FORMALITIES)
@pytest.mark.parametrize(("source", "target"), [("en", "de"), ("en", "fr"), ("de", "fr")])
def test_the_form_that_is_asked_for_is_written(model, source, target, form):
    sources = [say(source, things, other) for things in THINGS[::60] for other in FORMALITIES]
    outputs = Translator(model).translate(sources, source, target, formality=form)
    assert {form_of_address(output, target) for output in outputs} == {form}


def test_a_direct_translation_keeps_the_form_that_the_pivot_loses(model):
    sources, translator = [say("de", things, "formal") for things in THINGS[::30]], Translator(model)
    for via, form in (((), "formal"), ("en", "informal")):
        outputs = translator.translate(sources, "de", "fr", via, retries=False)
        assert {form_of_address(output, "fr") for output in outputs} == {form}
    # Without marks, the formal seventh of the pairs would have been dropped.
    assert [entry["synthetic_kept"] for entry in history_of(model) if "synthetic_kept" in entry][-1] > 0.9


def test_a_sentence_whose_form_was_switched_is_asked_for_again_and_scored_so(model, command, tmp_path):
    rows = list(product(THINGS[::60], FORMALITIES))
    for code in ("de", "fr"):
        (tmp_path / f"test.{code}").write_text("".join(f"{say(code, *row)}\n" for row in rows), encoding="utf-8")
    sources, translator = [say("de", *row) for row in rows], Translator(model)
    outputs = translator.translate(sources, "de", "fr", "en")
    assert [form_of_address(output, "fr") for output in outputs] == [form for _, form in rows]
    first = translator.translate(sources, "de", "fr", "en", retries=False)
    assert first[1::2] == outputs[1::2] and first[::2] != outputs[::2]
    # The user's own wish overrules the source.
    asked = translator.translate(sources, "de", "fr", "en", formality="informal")
    assert {form_of_address(output, "fr") for output in asked} == {"informal"}

    keys = recipe_keys(tmp_path)
    keys["data"]["test"] = [{"files": {code: str(tmp_path / f"test.{code}") for code in ("de", "fr")}}]
    command("evaluate", model, write_recipe(tmp_path / "recipe.yaml", keys), "--output-dir", tmp_path / "scores")
    (scored,) = (tmp_path / "scores").rglob("de-fr.pivot.txt")
    assert scored.read_text(encoding="utf-8").splitlines() == outputs


@pytest.mark.parametrize(("earlier_steps", "earlier_ratio", "intensive_steps"), [(0, 0, 4), (8, 0, 4), (8, 0.25, 0)])
def test_marks_start_with_a_batch_for_each_real_one(earlier_steps, earlier_ratio, intensive_steps, tmp_path):
    keys = recipe_keys(tmp_path, max_tokens_per_batch=None, synthetic_refresh_steps=2)
    if earlier_steps:
        keys["training"] |= {"formality_ratio": earlier_ratio, "max_steps": earlier_steps, "save_steps": earlier_steps}
        train(parse_recipe(keys, "the first recipe"))
        renamed = (tmp_path / f"run/checkpoint-{earlier_steps}").rename(tmp_path / "first-stage")
        keys["training"] |= {"continue_from": str(renamed), "output_dir": str(tmp_path / "next")}
    keys["training"] |= {"formality_ratio": 0.25, "max_steps": earlier_steps + 16, "save_strategy": "no"}
    recipe = parse_recipe(keys, "the test's recipe")
    trainer, rows = TrainingJob(recipe, training_arguments(recipe)).trainer, []
    compute_loss = trainer.compute_loss

    def noting(model, inputs, **keywords):
        rows.extend([inputs[BATCH_KEY].rows] * (inputs[BATCH_KEY].origin == "formality"))
        return compute_loss(model, inputs, **keywords)

    trainer.compute_loss = noting
    trainer.train()
    assert rows == [8] * intensive_steps + [2] * (16 - intensive_steps)


@pytest.mark.parametrize(("earlier_ratio", "marks"), [(0, {None}), (1, set(FORMALITIES))])
def test_a_continued_run_generates_under_marks_only_once_they_are_learnt(earlier_ratio, marks, tmp_path, monkeypatch):
    keys = recipe_keys(tmp_path, formality_ratio=earlier_ratio, max_steps=30, save_steps=30)
    train(parse_recipe(keys, "the first recipe"))
    asked, generate = set(), EngineGenerator.generate
    monkeypatch.setattr(
        EngineGenerator, "generate", lambda *call: asked.update(call[-1:] if call[1] else ()) or generate(*call)
    )
    keys["training"] |= {"formality_ratio": 1, "distillation_ratio": 1, "max_steps": 31}
    keys["training"] |= {"continue_from": str(tmp_path / "run/checkpoint-30"), "output_dir": str(tmp_path / "next")}
    train(parse_recipe(keys, "the second recipe"))
    assert asked == marks


def test_a_model_trained_without_marks_refuses_them(trained, command):
    asked = ["translate", trained, __file__, "--from", "qaa", "--to", "qab", "--formality", "formal"]
    asked += ["--format", "lines"]
    assert "form of address" in command(*asked, expect=2).err


@pytest.mark.parametrize("name", ["marian", "nllb", "t5", "llama"])
def test_each_kind_of_model_trains_on_the_marked_text_evenly_of_both_forms(name, checkpoint, tmp_path):
    keys = recipe_keys(tmp_path, formality_ratio=1, max_tokens_per_batch=None, per_device_train_batch_size=16)
    recipe = write_recipe(tmp_path / "recipe.yaml", keys)
    trainer, [(batch, loss)] = first_synthetic_batches(
        recipe, *fine_tuning(checkpoint(name)), "training.synthetic_refresh_steps=1"
    )
    family = trainer.data_module.family
    text = family.text_tokenizer.detokenize
    forms = [form_of_address(text(example.y.as_target), example.y.language) for example in batch.examples]
    sources = {
        (language, *family.text_tokenizer.tokenize([f"{mark}: {say('en', things)}"])[0]): form
        for things, ((language, form), mark) in product(THINGS, MARKS.items())
    }
    assert [sources[example.y.language, *example.x.as_source] for example in batch.examples] == forms
    assert forms.count("formal") == forms.count("informal")
    assert trainer.model.config.zeroshot["formality"] == ["de", "fr"]
    assert loss.item() == pytest.approx(plain_synthetic_loss(trainer.model, None, family, batch, 0).item(), rel=1e-4)


def test_over_a_pretrained_encoder_the_pairs_address_someone_and_must_keep_the_form(checkpoint, tmp_path, monkeypatch):
    def informally(_generator, texts, direction, _formality):
        # Every other sentence addresses nobody.
        written = [say(direction[1], THINGS[0], "informal"), " ".join(WORDS[direction[1]])]
        return [Translation(written[number % 2], frozenset()) for number in range(len(texts))]

    monkeypatch.setattr(EngineGenerator, "generate", informally)
    keys = recipe_keys(tmp_path, max_tokens_per_batch=None, per_device_train_batch_size=120, formality_ratio=0)
    keys["model"] = {"name_or_path": str(checkpoint("bert")), "config": {"d_model": 64, "decoder_layers": 1}}
    settings = ["training.distillation_ratio=1", "training.synthetic_start_step=0", "training.logging_steps=1"]
    trainer, [(batch, _)] = first_synthetic_batches(write_recipe(tmp_path / "recipe.yaml", keys), *settings)
    text = trainer.data_module.family.text_tokenizer.detokenize
    assert {text(example.y.as_target).count(",") for example in batch.examples} == {1}
    # A third are formal by choice and lost, and of the rest nearly half are kept.
    assert 0.2 < trainer.state.log_history[0]["synthetic_kept"] < 0.35
