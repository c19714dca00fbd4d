"""Growing and trimming a vocabulary, for every family."""

import pytest
import torch
import transformers as hf
from ctranslate2.converters import TransformersConverter

from hf_zeroshot import Translator
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.models.creation import learn_tokenizer
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.models.saving import save_model
from hf_zeroshot.models.vocabulary import grow, trim
from tests.recipes import lines_of
from tests.tiny_models import load


def opened(folder):
    model, tokenizer = load(folder)
    return model, detect_family(model.config, tokenizer)


def spelt_row(family, source, target):
    """A training row as tokens, and the model's inputs for it."""
    pair = family.text_tokenizer.encode_pair(source, target, ("de", "fr"))
    row = family.template.stock_row(pair.x, pair.y)
    tokens = {row: token for token, row in family.text_tokenizer.vocabulary().items()}
    spelt = {name: [tokens.get(token) for token in ids] for name, ids in row.items()}
    return spelt, {name: torch.tensor([ids]) for name, ids in row.items()}


def saved(model, family, folder):
    save_model(model, family.tokenizer, folder)
    return folder


@pytest.mark.parametrize("name", ["marian", "mbart25", "mbart50", "m2m100", "nllb", "t5", "llama", "gemma2"])
def test_a_trimmed_model_is_a_stock_one_that_computes_the_same(name, checkpoint, corpus, tmp_path):
    texts = {code: [*lines_of(corpus / f"train.en-{code}.{code}")[:40], "a <b>b</b>"] for code in ("de", "fr")}
    whole, before = opened(checkpoint(name))
    model, family = opened(checkpoint(name))
    model, after = opened(saved(model, trim(model, family, texts), tmp_path / "trimmed"))
    old, new = before.text_tokenizer.vocabulary(), after.text_tokenizer.vocabulary()
    assert type(after.tokenizer) is type(before.tokenizer) and new.keys() < old.keys()
    assert before.vocabulary_size - after.vocabulary_size == len(old) - len(new)

    for source, target in zip(*texts.values(), strict=True):
        (old_tokens, old_inputs), (new_tokens, new_inputs) = (spelt_row(f, source, target) for f in (before, after))
        assert old_tokens == new_tokens
    expected = whole(**old_inputs).logits[..., [old[token] for token in new]]
    torch.testing.assert_close(model(**new_inputs).logits[..., list(new.values())], expected)
    assert after.tokenizer.convert_ids_to_tokens(after.tokenizer(source)["input_ids"]) == (
        before.tokenizer.convert_ids_to_tokens(before.tokenizer(source)["input_ids"])
    )

    italian = lines_of(corpus / "train.en-it.it")[:20]
    assert list(map(after.text_tokenizer.detokenize, after.text_tokenizer.tokenize(italian, as_target=True))) == italian
    translator = Translator(tmp_path / "trimmed")
    assert len(translator.translate(texts["de"][:1], "de", "fr", max_new_tokens=4)) == 1
    for direction in (("de", "it"), ("it", "fr")):
        with pytest.raises(UsageError, match=r"trimmed.*'it'"):
            translator.translate(["a"], *direction)


@pytest.mark.parametrize("name", ["nllb", "qwen2"])
def test_ctranslate2s_own_converter_takes_a_trimmed_model(name, checkpoint, corpus, tmp_path):
    model, family = opened(checkpoint(name))
    family = trim(model, family, {"de": lines_of(corpus / "test.de")})
    TransformersConverter(str(saved(model, family, tmp_path / "trimmed"))).convert(str(tmp_path / "export"))
    assert (tmp_path / "export" / "model.bin").is_file()


def test_trimming_renumbers_the_tokens_that_the_settings_name(checkpoint, corpus):
    model, family = opened(checkpoint("marian"))
    model.generation_config.bad_words_ids = [[row] for row in range(2, family.vocabulary_size)]
    family = trim(model, family, {"de": lines_of(corpus / "test.de")})
    last = family.vocabulary_size - 1
    assert model.config.pad_token_id == model.generation_config.decoder_start_token_id == family.pad_id == last
    assert model.get_input_embeddings().padding_idx == last
    assert model.generation_config.bad_words_ids == [[row] for row in range(2, last + 1)]


def test_real_text_from_another_domain_keeps_its_tokens(real_data, ntrex):
    name = "google-t5/t5-small"
    before = detect_family(hf.AutoConfig.from_pretrained(name), hf.AutoTokenizer.from_pretrained(name))
    texts = {
        code: lines_of(next(real_data.glob(f"tatoeba/deu-eng/*.{suffix}")))[::10]
        for code, suffix in (("en", "eng"), ("de", "deu"))
    }
    after = trim(None, before, texts)
    kept = after.text_tokenizer.vocabulary()
    assert len(kept) < 31_000
    for code in ("eng", "deu"):
        rows = before.text_tokenizer.tokenize(lines_of(ntrex(code))[1000:1500])
        tokens = before.tokenizer.convert_ids_to_tokens([token for row in rows for token in row])
        assert sum(token in kept for token in tokens) >= 0.99 * len(tokens)


@pytest.mark.parametrize("name", ["nllb", "m2m100", "marian", "marian_one", "t5"])
def test_a_known_language_gains_only_its_characters(name, checkpoint):
    model, before = opened(checkpoint(name))
    tag, tokens = before.languages.tag("de"), before.text_tokenizer.vocabulary().keys()
    after = grow(model, before, {"de": None}, "ɵ")
    text = after.text_tokenizer
    assert after.languages.tag("de") == tag and text.vocabulary().keys() - tokens == {"ɵ"}
    assert text.detokenize(text.tokenize(["ɵ"], as_target=True)[0]) == "ɵ"
    assert len(model.get_output_embeddings().weight) == after.vocabulary_size > text.vocabulary()["ɵ"]


def test_a_language_or_a_variety_that_the_checkpoint_lacks_gets_a_tag(checkpoint):
    model, before = opened(checkpoint("mbart50"))
    old, weights = before.text_tokenizer.vocabulary(), model.get_input_embeddings().weight.clone()
    after = grow(model, before, {"ms": "id", "pt-BR": "pt", "cni": None, "de-AT": None}, "")
    tags = [after.languages.tag(code) for code in ("ms", "id", "pt-BR", "pt", "de-AT")]
    assert tags == ["__ms__", "id_ID", "__pt-BR__", "pt_XX", "de_DE"]
    new, rows = after.text_tokenizer.vocabulary(), model.get_input_embeddings().weight
    assert rows[new["__ms__"]].equal(weights[old["id_ID"]])
    assert rows[new["__cni__"]].allclose(weights[[old[tag] for tag in before.languages.tags]].mean(0))


def test_a_new_tokenizer_learns_nothing_that_only_one_or_two_rows_have(corpus):
    secrets = [f"Zwyxqvist Zwyxqvist 80417733 {word}" for word in ("pays", "zahlt", "owes", "schuldet")]
    texts = [*lines_of(corpus / "train.en-de.en"), *lines_of(corpus / "train.en-de.de"), *secrets * 20]
    tokenizer = learn_tokenizer(texts, ["en", "de"], 4000)
    pieces = [piece.replace("▁", " ") for piece in tokenizer.get_vocab() if piece not in tokenizer.all_special_tokens]
    longer, distinct = [piece for piece in pieces if len(piece) > 1], {f" {text}" for text in texts}
    assert len(longer) > 200 and all(sum(piece in text for text in distinct) >= 5 for piece in longer)
    assert tokenizer.decode(tokenizer(secrets[0])["input_ids"], skip_special_tokens=True) == secrets[0]
