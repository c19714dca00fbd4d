"""Every generation setting against `generate`, on a model for which the setting changes the output."""

from functools import cache

import pytest
import torch
from transformers import GenerationConfig

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.decoding.batching import generate
from hf_zeroshot.decoding.hypotheses import resolved_config
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.models import backbones as encoder_decoder
from hf_zeroshot.models.backbones import backbone_of
from hf_zeroshot.models.batch import pad_rows
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.shipping.ctranslate2_conversion import write_ctranslate2
from tests.recipes import lines_of
from tests.tiny_models import FAMILIES, load

BEAMS = {"num_beams": 3}
# The models below favour a few words, these among them.
LIKELY = range(20, 26)
A, B, C = 24, 21, 22
# What both runs have, and what only the second has.
SETTINGS = [
    ({}, BEAMS),
    (BEAMS, {"length_penalty": 2.0}),
    (BEAMS, {"length_penalty": -0.5}),
    (BEAMS, {"early_stopping": True}),
    (BEAMS | {"length_penalty": 1.5}, {"early_stopping": "never"}),
    ({}, {"max_new_tokens": 4}),
    (BEAMS, {"max_new_tokens": 4}),
    ({}, {"eos_token_id": ["eos", A, B]}),
    (BEAMS, {"eos_token_id": ["eos", A, B]}),
    ({}, {"eos_token_id": A}),
    ({"max_length": 5}, {"forced_eos_token_id": "eos"}),
    (BEAMS | {"max_length": 4, "length_penalty": 2.0}, {"forced_eos_token_id": ["eos"]}),
    ({"max_length": 5}, {"forced_eos_token_id": A}),
    ({}, {"bad_words_ids": [[A], ["eos"]]}),
    (BEAMS, {"bad_words_ids": [[A], [B]]}),
    (BEAMS | {"bad_words_ids": [[A], [B], [C]]}, {"renormalize_logits": True}),
    (BEAMS, {"suppress_tokens": [A, "eos"]}),
    ({}, {"bad_words_ids": [[A, B], [B, A], [A, A], [B, B], [C, C]]}),
    ({}, {"no_repeat_ngram_size": 2}),
    (BEAMS, {"min_length": 9}),
]


@pytest.fixture(scope="module")
def made(checkpoint, corpus):
    @cache
    def make(name):
        model, tokenizer = load(checkpoint(name))
        family = detect_family(model.config, tokenizer)
        with torch.no_grad():
            model.get_output_embeddings().weight = torch.nn.Parameter(model.get_output_embeddings().weight * 0.6)
            model.final_logits_bias.fill_(-8)[0, [family.eos_id, *LIKELY]] = 0
        model.generation_config = GenerationConfig(
            **{key: getattr(model.config, key) for key in ("eos_token_id", "pad_token_id", "decoder_start_token_id")},
            max_length=12,
        )
        texts = [line for side in ("de", "en", "fr", "it") for line in lines_of(corpus / f"test.{side}")]
        return ModelEngine(model, family), family.text_tokenizer.sentences(texts, "de")

    return make


def with_ids(value, eos_id):
    if isinstance(value, dict):
        return {key: with_ids(item, eos_id) for key, item in value.items()}
    return (
        [with_ids(item, eos_id) for item in value] if isinstance(value, list) else eos_id if value == "eos" else value
    )


def ours(engine, sentences, settings):
    config = resolved_config(engine.generation_config, engine.family, with_ids(settings, engine.family.eos_id))
    found = generate(engine, sentences, "fr", config, stop_early=False)
    return [[token for token in best.ids if token != engine.family.eos_id] for best in found]


def stock(engine, sentences, settings):
    family = engine.family
    ids, mask = pad_rows([family.template.encoder_input(x, "fr") for x in sentences], family.pad_id)
    prompt, settings = family.template.prompt("fr"), with_ids(settings, family.eos_id)
    tag = {"forced_bos_token_id": prompt[1]} if len(prompt) > 1 else {}
    rows = engine.model.generate(input_ids=ids, attention_mask=mask, **tag, **settings)[:, len(prompt) :].tolist()
    return [[token for token in row if token not in (family.eos_id, family.pad_id)] for row in rows]


# The two models differ in the length of their prompts, which only some settings meet.
@pytest.mark.parametrize(
    ("name", "common", "setting"),
    [("mbart50", *each) for each in SETTINGS] + [("marian", *each) for each in SETTINGS if "length" in str(each)],
    ids=str,
)
def test_a_setting_changes_our_search_as_it_changes_generate(name, common, setting, made):
    engine, sentences = made(name)
    expected = stock(engine, sentences, common | setting)
    assert ours(engine, sentences, common | setting) == expected != ours(engine, sentences, common)


@pytest.mark.parametrize("name", FAMILIES)
def test_sources_read_in_groups_give_the_logits_that_each_gives_alone(name, checkpoint, monkeypatch):
    monkeypatch.setattr(encoder_decoder, "_CPU_READING_TOKENS", 14)
    model, tokenizer = load(checkpoint(name))
    backbone, family = backbone_of(model.double().eval()), detect_family(model.config, tokenizer)
    sources = [list(range(20 + length, 20 + 2 * length)) for length in (3, 15, 1, 7, 4, 6, 2)]

    def logits(rows):
        return backbone.begin(rows, family.template.prompt("fr"), family.pad_id).logits()

    alone = torch.cat([logits([source]) for source in sources])
    assert torch.allclose(logits(sources), alone, atol=1e-5)
    assert not torch.allclose(alone[0], alone[1], atol=1e-5)


def test_a_given_config_fills_its_gaps_from_the_models_and_a_saved_length_can_be_overridden(made, monkeypatch):
    engine, sentences = made("marian")
    monkeypatch.setattr(engine.generation_config, "bad_words_ids", [[A]])
    given = {"generation_config": GenerationConfig(num_beams=2)}
    assert ours(engine, sentences, given) == stock(engine, sentences, given)
    expected = stock(engine, sentences, {"max_length": 8, "repetition_penalty": 1.2})
    monkeypatch.setattr(engine.generation_config, "max_new_tokens", 2)
    assert ours(engine, sentences, {"max_length": 8, "repetition_penalty": 1.2}) == expected


def test_a_first_token_is_forced_unless_it_contradicts_the_target(made):
    engine, sentences = made("marian")
    assert {row[0] for row in ours(engine, sentences, {"forced_bos_token_id": 30})} == {30}
    engine, sentences = made("mbart50")
    agreeing = {"forced_bos_token_id": engine.family.template.tag_id("fr")}
    assert ours(engine, sentences, agreeing) == ours(engine, sentences, {})
    with pytest.raises(UsageError, match="contradicts"):
        ours(engine, sentences, {"forced_bos_token_id": engine.family.template.tag_id("de")})


@pytest.mark.parametrize("setting", [{"max_new_tokens": 0}, {"bad_words_ids": [[10**6]]}, {"early_stopping": "yes"}])
def test_an_impossible_setting_is_refused(setting, made):
    with pytest.raises(UsageError):
        ours(*made("marian"), setting)


def test_ctranslate2_honours_each_greedy_setting_or_refuses_it(made, tmp_path):
    engine, sentences = made("mbart50")
    write_ctranslate2(engine.model, engine.family, tmp_path / "ct2", None)
    engine.family.tokenizer.save_pretrained(tmp_path / "ct2")
    export = open_engine(tmp_path / "ct2", "cpu")
    refused = []
    for common, setting in SETTINGS:
        settings = common | setting
        try:
            rows = ours(export, sentences, settings)
        except UsageError:
            refused.append(setting)
            continue
        assert "num_beams" in settings or rows == ours(engine, sentences, settings), settings
    assert refused == [{"early_stopping": "never"}, {"forced_eos_token_id": A}, {"min_length": 9}]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_backbone_and_head_give_the_models_own_logits(name, checkpoint, corpus):
    model, tokenizer = load(checkpoint(name))
    family, backbone = detect_family(model.config, tokenizer), backbone_of(model)
    sentences = family.text_tokenizer.sentences(lines_of(corpus / "test.de")[:3], "de")
    ids, mask = pad_rows([family.template.encoder_input(x, "fr") for x in sentences], family.pad_id)
    labels, real = pad_rows(list(map(family.template.labels, sentences)), -100)
    logits = backbone.head(
        backbone.predict(backbone.read(ids, mask), backbone.completed({"labels": labels})["decoder_input_ids"])
    )
    torch.testing.assert_close(logits[real], model(input_ids=ids, attention_mask=mask, labels=labels).logits[real])
