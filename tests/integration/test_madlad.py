import pytest

from hf_zeroshot import Translator
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.models.vocabulary import grow
from hf_zeroshot.shipping.export import export_model
from tests.recipes import lines_of
from tests.tiny_models import load


@pytest.fixture(scope="module")
def madlad(checkpoint):
    return checkpoint("madlad")


def test_it_is_asked_with_the_targets_tag_alone(madlad, corpus, tmp_path):
    (model, tokenizer), texts = load(madlad), lines_of(corpus / "test.de")[:3]
    family = detect_family(model.config, tokenizer)
    x, y = family.text_tokenizer.sentences(texts[:1], "de")[0], family.text_tokenizer.sentences(texts[1:2], "fr")[0]
    stock = tokenizer(f"<2fr> {texts[0]}", text_target=texts[1])
    assert family.template.stock_row(x, y) == {"input_ids": stock["input_ids"], "labels": stock["labels"]}
    assert family.template.read_direction(stock["input_ids"], stock["labels"]) == (None, "fr")
    assert family.template.read_example(stock["input_ids"], stock["labels"], "", "fr").x.as_source == x.as_source
    assert family.template.stock_call("de", "fr") == {"prefix": "<2fr> "}

    inputs = tokenizer([f"<2fr> {text}" for text in texts], padding=True, return_tensors="pt")
    expected = list(map(family.text_tokenizer.detokenize, model.generate(**inputs, max_length=8).tolist()))
    export_model(str(madlad), tmp_path / "ct2", "ctranslate2")
    for folder in (madlad, tmp_path / "ct2"):
        assert any(expected) and Translator(folder).translate(texts, "de", "fr", max_length=8) == expected


def test_its_codes_and_marks(madlad):
    model, tokenizer = load(madlad)
    family = detect_family(model.config, tokenizer)
    assert [family.languages.tag(code) for code in ("zho_Hans", "zh-TW", "rus")] == ["<2zh>", "<2zh_Hant>", "<2ru>"]
    marks, unknown = family.text_tokenizer.tokenize(["<2de> <2Cyrl>", "ɵ"])
    assert not set(range(1, 11)) & set(marks) and unknown[-1] == tokenizer.unk_token_id


def test_a_new_language_gets_a_tag_like_the_others(madlad, tmp_path):
    model, tokenizer = load(madlad)
    family = grow(model, detect_family(model.config, tokenizer), {"cni": "fr"}, "ɵ")
    ids = family.template.encoder_input(family.text_tokenizer.sentences(["ɵ"], "de")[0], "cni")
    assert family.tokenizer.convert_ids_to_tokens(ids) == ["▁", "<2cni>", "▁", "ɵ", "</s>"]
    new, related = map(family.template.tag_id, ("cni", "fr"))
    assert new != related and model.shared.weight[new].equal(model.shared.weight[related])
