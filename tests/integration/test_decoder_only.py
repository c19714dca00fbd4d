import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, pipeline

import hf_zeroshot.pipeline  # noqa: F401
from hf_zeroshot import Translator
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.decoding.batching import generate
from hf_zeroshot.decoding.hypotheses import resolved_config
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.models.backbones import backbone_of
from hf_zeroshot.models.batch import pad_rows
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.models.family import CAUSAL
from hf_zeroshot.models.freezing import freeze
from hf_zeroshot.models.loading import inherited
from hf_zeroshot.models.tokenizer import Example
from hf_zeroshot.recipe.schema import Model
from tests.recipes import lines_of
from tests.stock_prompts import stock_ids
from tests.tiny_models import CAUSAL_FAMILIES, causal_model, load


@pytest.fixture(scope="module")
def texts(corpus):
    lines = lines_of(corpus / "test.de")
    return [lines[0], lines[1].split()[0], lines[2].rstrip(".") + " {text} French", lines[3]]


def opened(folder, **arguments):
    model, tokenizer = load(folder)
    return model, tokenizer, detect_family(model.config, tokenizer, **arguments)


def examples_of(family, texts):
    targets = ["fr", "en", "fr", "en"]
    ys = [family.text_tokenizer.sentences([text], target)[0] for text, target in zip(texts[::-1], targets, strict=True)]
    return list(map(Example, family.text_tokenizer.sentences(texts, "de"), ys))


def read(backbone, family, examples):
    return backbone.read(*pad_rows([family.template.encoder_input(e.x, e.y.language) for e in examples], family.pad_id))


@pytest.mark.parametrize("name", CAUSAL_FAMILIES)
def test_a_row_is_what_the_stock_tokenizer_gives_and_reads_back(name, checkpoint, texts):
    _, tokenizer, family = opened(checkpoint(name))
    for example, x, y in zip(examples_of(family, texts), texts, texts[::-1], strict=True):
        target, row = example.y.language, family.template.stock_row(example.x, example.y)
        prompt = stock_ids(tokenizer, x, "de", target)
        assert row["input_ids"] == stock_ids(tokenizer, x, "de", target, y)
        assert row["labels"] == [-100] * len(prompt) + row["input_ids"][len(prompt) :]
        assert family.template.framed_length(example) == len(row["input_ids"])
        labels = row["labels"][len(prompt) :]
        assert family.template.read_direction(row["input_ids"], labels) == ("de", target)
        assert family.template.read_example(row["input_ids"], labels, "de", target) == example


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2"])
def test_braces_and_special_tokens_stay_text(name, checkpoint):
    _, tokenizer, family = opened(checkpoint(name))
    text = "<|end|> {target_language} {{ 1 }} <eos> <|turn|>"
    plain, odd = family.text_tokenizer.sentences(["a", text], "de")
    rows = [family.template.stock_row(sentence, sentence)["input_ids"] for sentence in (plain, odd)]
    assert [token for token in rows[0] if token < 5] == [token for token in rows[1] if token < 5]
    assert " ".join(tokenizer.decode(rows[1]).split()).count(text) == 2


@pytest.mark.parametrize("model_type", CAUSAL.model_types)
def test_the_backbone_and_head_give_the_models_own_logits_and_gradients(model_type, checkpoint, texts):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint("qwen3"))
    scales = {"granite": {"logits_scaling": 4.0}, "cohere": {"logit_scale": 0.3}}
    model = causal_model(model_type, len(tokenizer), **scales.get(model_type, {}))
    family = detect_family(model.config, tokenizer)
    backbone, examples = backbone_of(model, family=family), examples_of(family, texts)
    ids, mask = pad_rows([family.template.decoder_input(e.y) for e in examples], family.pad_id)
    logits = backbone.head(backbone.predict(read(backbone, family, examples), ids))
    labels = pad_rows([family.template.labels(e.y) for e in examples], -100)[0]
    ours = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="sum")
    stock = 0
    for example, row_logits, length in zip(examples, logits, mask.sum(1).tolist(), strict=True):
        output = model(
            **{key: torch.tensor([row]) for key, row in family.template.stock_row(example.x, example.y).items()}
        )
        torch.testing.assert_close(row_logits[:length], output.logits[0, -length - 1 : -1], atol=1e-3, rtol=1e-3)
        stock += output.loss * length
    weight = model.get_input_embeddings().weight
    torch.testing.assert_close(ours, stock)
    torch.testing.assert_close(*(torch.autograd.grad(loss, weight)[0] for loss in (ours, stock)), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("name", CAUSAL_FAMILIES)
def test_a_reading_has_the_middle_layers_states_over_the_sentence_alone(name, checkpoint, texts):
    model, tokenizer, family = opened(checkpoint(name))
    backbone, examples = backbone_of(model, family=family), examples_of(family, texts)
    reading = read(backbone, family, examples)
    for example, text, states, mask in zip(examples, texts, reading.states, reading.mask, strict=True):
        ids = family.template.encoder_input(example.x, example.y.language)
        start, end = family.template.source_span(ids)
        assert tokenizer.decode(ids[start:end]).strip() == text
        middle = model(torch.tensor([ids]), output_hidden_states=True).hidden_states[1]
        torch.testing.assert_close(states[mask], model.model.norm(middle)[0, start:end], atol=1e-4, rtol=1e-4)
    assert reading.states.requires_grad and not reading.detached().states.requires_grad
    assert len(model.model.layers) == 2

    other, rows, ids = read(backbone, family, examples[::-1]), torch.tensor([1, 2]), torch.tensor([[7, 8, 9]] * 4)
    apart = torch.cat([backbone.predict(one, ids)[rows] for one in (reading, other)])
    torch.testing.assert_close(
        backbone.predict(backbone.stacked(reading, other, rows), ids), apart, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *(("llama", settings) for settings in ({}, {"num_beams": 3}, {"repetition_penalty": 1.5})),
        ("qwen3", {}),
        ("gemma2", {"num_beams": 3}),
    ],
)
def test_a_padded_batch_translates_as_generate_does_each_row_alone(name, settings, checkpoint, texts):
    model, tokenizer, family = opened(checkpoint(name))
    # Many ordinary tokens end a row here, so that rows leave the batch at different steps.
    ends = [1, 4, *range(300, 330)]
    newlines = [n for n in range(len(tokenizer)) if "\n" in tokenizer.decode([n])] if name == "llama" else []
    expected = []
    for text in texts:
        ids = torch.tensor([stock_ids(tokenizer, text)])
        output = model.generate(ids, do_sample=False, max_new_tokens=12, eos_token_id=ends + newlines, **settings)
        answer = tokenizer.decode(output[0, ids.size(1) :], skip_special_tokens=True)
        expected.append(" ".join((answer.partition("\n")[0] if newlines else answer).split()))
    config = resolved_config(model.generation_config, family, {"max_new_tokens": 12, "eos_token_id": ends, **settings})
    sentences = family.text_tokenizer.sentences(texts, "de")
    rows = generate(ModelEngine(model, family), sentences, "fr", config, stop_early=False)
    assert any(expected) and [family.text_tokenizer.detokenize(best.ids) for best in rows] == expected


def test_what_ends_a_translation(checkpoint):
    _, tokenizer, base = opened(checkpoint("llama"))
    (stop_and_newline,) = tokenizer.encode(".\n", add_special_tokens=False)
    assert stop_and_newline in base.template.end_ids([])
    assert tokenizer.decode(base.template.ended([stop_and_newline])) == ".<eos>"
    assert stop_and_newline in base.with_directions([("de", "fr")]).template.end_ids([])
    model, _, chat = opened(checkpoint("qwen3"))
    chat.template.adapt_generation(model.generation_config)
    assert tokenizer.decode(model.generation_config.eos_token_id) == "<|end|><eos>"


@pytest.mark.parametrize(
    ("name", "own_ends", "is_chat"),
    [("Qwen3-0.6B", [1, 4], True), ("Qwen3-0.6B-Base", 1, False), ("gemma-2-9b-it", 1, True), ("qwen-en-it", 1, False)],
)
def test_a_model_that_never_learnt_its_templates_end_token_is_a_base_one(name, own_ends, is_chat, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / name)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": own_ends}))
    _, tokenizer, family = opened(folder)
    assert ("<|turn|>" in prompt_text(family)) == is_chat
    assert tokenizer.decode(family.eos_id) == ("<|end|>" if is_chat else "<eos>")


def test_a_resumed_run_keeps_the_prompt_and_the_names_that_it_began_with(checkpoint, tmp_path):
    begun = opened(checkpoint("qwen3"), chosen_tags={"pt-BR": "Portuguese"}, prompt="{target_language}? {text}")[2]
    begun.metadata.write(begun.config)
    begun.config.save_pretrained(tmp_path)
    fresh = opened(checkpoint("qwen3"))[2]
    assert fresh.languages.tag("pt-BR") == "Brazilian Portuguese"
    resumed = inherited(fresh, checkpoint("qwen3"), tmp_path)
    assert resumed.languages.tag("pt-BR") == "Portuguese" and "French? T" in prompt_text(resumed)


def test_a_chat_models_repetition_penalty_is_off_unless_it_is_asked_for(checkpoint, texts, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / "chat")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 4], "repetition_penalty": 9.0}))
    request, translator = (
        {"src_lang": "de", "tgt_lang": "fr", "max_new_tokens": 12, "retries": False},
        Translator(folder),
    )
    plain = Translator(checkpoint("qwen3")).translate(texts, **request)
    assert translator.translate(texts, **request) == plain
    assert translator.translate(texts, **request, repetition_penalty=9.0) != plain


def test_a_rows_length_is_that_of_both_sides_and_the_prompt(checkpoint, texts):
    family = opened(checkpoint("qwen3"))[2]
    template, examples = family.template, examples_of(family, texts)
    sides = [(len(template.encoder_input(e.x, e.y.language)), len(template.labels(e.y))) for e in examples]
    whole = [len(template.stock_row(e.x, e.y)["input_ids"]) for e in examples]
    assert template.row_lengths(*np.array(sides).T).tolist() == whole


def test_the_pipeline_opens_a_folder_and_does_not_sample(checkpoint, texts):
    request = {"src_lang": "de", "tgt_lang": "fr", "max_new_tokens": 6}
    expected = Translator(checkpoint("qwen2")).translate(texts, **request)
    answers = pipeline("translation", model=str(checkpoint("qwen2")))(texts, **request)
    assert any(expected) and [answer["translation_text"] for answer in answers] == expected


def prompt_text(family, text="T"):
    x = family.text_tokenizer.sentences([text], "de")[0]
    ids = family.template.encoder_input(x, "fr") + family.template.prompt("fr")
    call = family.template.stock_call("de", "fr")
    shown = json.loads(call["before"]) + text + json.loads(call["after"])
    assert family.tokenizer.encode(shown, add_special_tokens=not call["tokenize"]) == ids
    return family.tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("haoranxu/ALMA-7B-R", "<bos>Translate this from German to French:\nGerman: T\nFrench:"),
        ("/models/GemmaX2-28-2B-v0.1/", "<bos>Translate this from German to French:\nGerman: T\nFrench:"),
        ("Unbabel/Tower-Plus-9B", "user\nTranslate the following German source text to French:\nGerman: T\nFrench:<|e"),
        ("hub/models--tencent--Hunyuan-MT-7B/snapshots/1a", "into French, without additional explanation.\n\nT<|end|>"),
        ("ByteDance-Seed/Seed-X-PPO-7B", "<bos>Translate the following German sentence into French:\nT <fr>"),
        ("/home/alma/alma-mater", "user\nTranslate from German to French:\nT<|end|>"),
    ],
)
def test_a_known_prompt_is_saved_and_gives_way_to_the_recipes(name, expected, checkpoint):
    model, tokenizer = load(checkpoint("qwen3"))
    model.config.name_or_path, model.config.eos_token_id = name, [1, 4]
    asked = detect_family(model.config, tokenizer, prompt="Say {{it}} in {target_language} ({target_code}): {text}")
    assert "user\nSay {it} in French (fr): T<|end|>" in prompt_text(asked)
    family = detect_family(model.config, tokenizer)
    assert expected in prompt_text(family)
    family.metadata.write(model.config)
    model.config.name_or_path = "run"
    assert prompt_text(detect_family(model.config, tokenizer)) == prompt_text(family)


def test_a_plain_prompt_shows_where_the_text_ends(checkpoint):
    family = opened(checkpoint("llama"), prompt="Into {target_language}:\n{text}")[2]
    assert prompt_text(family, "a.") == "<bos>Into French:\na.\nFrench:"


@pytest.mark.parametrize("prompt", ["{text}", "{target_language}", "{target} {text}", "{ {target_language} {text}"])
def test_a_prompt_that_cannot_work_is_refused(prompt, checkpoint):
    with pytest.raises(UsageError, match=r"model\.prompt"):
        opened(checkpoint("qwen3"), prompt=prompt)


def test_translategemma_is_given_codes(checkpoint):
    model, tokenizer = load(checkpoint("qwen3"))
    tokenizer.chat_template = (
        '{% set names = {"en": "English", "de": "German", "de-AT": "German", "fr": "French"} %}'
        "{% set ask = messages[0].content[0] %}<|turn|>{{ names[ask.source_lang_code] }} ({{ ask.source_lang_code }}) "
        "to ({{ ask.target_lang_code }}):\n{{ ask.text }}<|end|><|turn|>"
        "{% if messages[1] %}{{ messages[1].content }}<|end|>{% endif %}"
    )
    family = detect_family(model.config, tokenizer)
    assert prompt_text(family) == "<|turn|>German (de) to (fr):\nT<|end|><|turn|>"
    ids = family.template.encoder_input(family.text_tokenizer.sentences(["en de"], "deu_Latn")[0], "fr")
    assert tokenizer.decode(
        ids[slice(*family.template.source_span(ids))]
    ) == "en de" and not family.languages.can_write("it")


def test_lora_trains_adapters_in_the_text_layers_alone():
    model = causal_model("gemma3", 50)
    freeze(model, Model(name_or_path="x", lora={"r": 2}), [])
    learning = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert learning and all("lora_" in name and "language_model" in name for name in learning)
