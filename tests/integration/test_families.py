import json

import pytest
import torch

from hf_zeroshot import Translator
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.data.batches import collate
from hf_zeroshot.losses.objective import Step
from hf_zeroshot.models.backbones import backbone_of
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.models.tokenizer import Example
from hf_zeroshot.models.vocabulary import grow, missing_letters
from hf_zeroshot.text.masking import protect
from tests.recipes import ALL_TERMS, fine_tuning, history_of, lines_of, results_of, weights, write_recipe
from tests.tiny_models import FAMILIES, OWN_CODES, load, stock_row, stock_translation


def family_of(folder):
    model, tokenizer = load(folder)
    return detect_family(model.config, tokenizer)


@pytest.mark.parametrize("name", FAMILIES)
def test_ids_and_cross_entropy_equal_the_stock_ones_with_two_targets_in_a_batch(name, checkpoint, corpus):
    model, tokenizer = load(checkpoint(name))
    family = family_of(checkpoint(name))
    pairs = [
        (*(lines_of(corpus / f"test.{side}")[n] for side in direction), *direction)
        for n, direction in enumerate([("en", "de"), ("de", "fr")])
    ]
    batch = collate(
        family,
        [
            Example(family.text_tokenizer.sentences([x], s)[0], family.text_tokenizer.sentences([y], t)[0])
            for x, y, s, t in pairs
        ],
    )
    total = 0
    for number, pair in enumerate(pairs):
        row = stock_row(name, tokenizer, *pair)
        assert batch.input_ids[number][batch.attention_mask[number].bool()].tolist() == row["input_ids"]
        assert [token for token in batch.labels[number].tolist() if token != -100] == row["labels"]
        total += model(**{key: torch.tensor([ids]) for key, ids in row.items()}).loss * len(row["labels"])
    torch.testing.assert_close(Step(backbone_of(model), family, batch).cross_entropy(), total)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_translates_the_same_through_the_documented_call(name, checkpoint, corpus, recipe, command, tmp_path):
    folder = checkpoint(name)
    # One of each way to give the tags is fine-tuned first.
    if name in ("marian", "mbart25", "m2m100", "t5"):
        command("train", recipe, *fine_tuning(folder), *ALL_TERMS, "decoding.beams=3", "training.max_steps=2")
        assert weights(tmp_path / "run").keys() == weights(folder).keys()
        folder = tmp_path / "run"
    (model, tokenizer), texts = load(folder), lines_of(corpus / "test.de")[:3]
    expected = [stock_translation(name, model, tokenizer, text, "de", "fr", max_length=8) for text in texts]
    assert Translator(folder).translate(texts, "de", "fr", max_length=8, retries=False) == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_text_that_spells_a_control_token_stays_text(name, checkpoint):
    family = family_of(checkpoint(name))
    tag = family.languages.tag("de")
    controls = {family.eos_id, family.pad_id} | (set() if name.endswith("t5") else {family.template.tag_id("de")})
    for sentence in family.text_tokenizer.sentences([f"{tag} a</s> <pad> {tag}", "</s>"], "de"):
        assert sentence.as_source and controls.isdisjoint(sentence.as_source + sentence.as_target)


@pytest.mark.parametrize("name", FAMILIES)
def test_plain_codes_and_the_models_own_name_the_same_tag(name, checkpoint):
    family = family_of(checkpoint(name))
    assert len({family.languages.tag(code) for code in ("de", "DE", "deu", OWN_CODES[name]["de"])}) == 1
    with pytest.raises(UsageError, match="does not know"):
        family.template.check("de", "xx")


def test_a_code_that_fits_two_tags_needs_a_choice(checkpoint):
    model, tokenizer = load(checkpoint("nllb"))
    family = detect_family(model.config, tokenizer)
    assert [family.languages.tag(code) for code in ("ar", "qu", "sw")] == ["arb_Arab", "quy_Latn", "swh_Latn"]
    with pytest.raises(UsageError, match="zho_Hans, zho_Hant"):
        family.languages.tag("zh")
    assert detect_family(model.config, tokenizer, {"zh": "zho_Hant"}).languages.tag("zh") == "zho_Hant"


@pytest.mark.parametrize(
    ("name", "reason"), [("marian_one", "one-target"), ("marian_separate", "separate vocabularies")]
)
def test_a_checkpoint_that_cannot_support_a_term_is_refused_and_still_trains_without(
    name, reason, checkpoint, recipe, command, tmp_path
):
    one_way = [
        *fine_tuning(checkpoint(name)),
        "data.train=[{files: {en: train.en-de.en, de: train.en-de.de}, directions: [[en, de]]}]",
    ]
    assert reason in command("train", recipe, *one_way, "training.ot_weight=0.1", expect=2).err
    assert not (tmp_path / "run" / "recipe.yaml").exists()
    command("train", recipe, *one_way)
    assert len(Translator(tmp_path / "run").translate(["a"], "en", "de")) == 1


@pytest.fixture
def with_new_language(corpus, tmp_path):
    """Asháninka here is the made-up French, spelt with letters that no checkpoint has."""
    path = tmp_path / "train.cni"
    path.write_text(
        (corpus / "train.en-fr.fr").read_text(encoding="utf-8").replace("o", "ɵ").replace("e", "ɛ"), encoding="utf-8"
    )
    return [
        f"data.train.1.files={{en: train.en-fr.en, cni: {path}}}",
        "model.new_languages={cni: {like: fr}}",
    ], lines_of(path)[0]


@pytest.mark.parametrize(
    ("name", "frozen"),
    [
        *((name, "model.lora={r: 2}") for name in ("nllb", "marian", "t5")),
        *((name, "model.freeze_embeddings=true") for name in ("m2m100", "mbart25")),
    ],
)
def test_a_new_language_trains_under_freezing_and_survives_reloading(
    name, frozen, checkpoint, corpus, recipe, command, tmp_path, with_new_language
):
    overrides, sentence = with_new_language
    result = command(
        "train",
        recipe,
        *fine_tuning(checkpoint(name)),
        *overrides,
        frozen,
        "training.weight_decay=0.1",
        "training.save_steps=2",
        "training.ot_weight=0.1",
    )
    assert "<unk>" not in result.err
    before, after = family_of(checkpoint(name)), family_of(tmp_path / "run")
    new = after.text_tokenizer.sentences([sentence], "cni")[0]
    assert (
        "ɵ" in sentence
        and after.text_tokenizer.detokenize(new.as_source) == after.text_tokenizer.detokenize(new.as_target) == sentence
    )
    assert after.text_tokenizer.tokenize(lines_of(corpus / "test.de")) == before.text_tokenizer.tokenize(
        lines_of(corpus / "test.de")
    )

    def rows(folder, family, tokens):
        matrix = next(weight for key, weight in weights(folder).items() if "shared" in key)
        return matrix[[family.text_tokenizer.vocabulary()[token] for token in sorted(tokens)]]

    assert rows(tmp_path / "run", after, before.text_tokenizer.vocabulary()).equal(
        rows(checkpoint(name), before, before.text_tokenizer.vocabulary())
    )
    assert not rows(tmp_path / "run", after, ["ɵ"]).equal(rows(tmp_path / "run" / "checkpoint-2", after, ["ɵ"]))
    if not name.endswith("t5"):
        moved = (
            (
                rows(tmp_path / "run", after, [after.languages.tag("cni")])
                - rows(checkpoint(name), before, [before.languages.tag("fr")])
            )
            .abs()
            .max()
        )
        assert 0 < moved < 0.01
    assert not any("lora" in key for key in weights(tmp_path / "run"))
    assert len(Translator(tmp_path / "run").translate([sentence], "cni", "de", max_length=8)) == 1
    if name == "m2m100":
        call, names = after.template.stock_call("cni", "de"), {"tokenizer": load(tmp_path / "run")[1]}
        exec(f"{call['setup']}tokenizer.src_lang = {call['src_lang']!r}", names)
        assert names["tokenizer"](sentence).input_ids == after.template.encoder_input(new, "de")


def test_a_language_is_added_only_on_request(checkpoint, recipe, command, with_new_language):
    result = command("train", recipe, *fine_tuning(checkpoint("nllb")), with_new_language[0][0], expect=2)
    assert "'cni'" in result.err and "new_languages" in result.err


def test_lora_is_merged_into_the_weights_that_it_adapted(checkpoint, recipe, command, tmp_path):
    command(
        "train",
        recipe,
        *fine_tuning(checkpoint("nllb")),
        "model.lora={r: 2, alpha: 8}",
        "training.activation_checkpointing=true",
    )
    name = "model.encoder.layers.0.fc1"
    adapters = weights(tmp_path / "run" / "checkpoint-4")
    change = 4 * adapters[f"{name}.lora_B.default.weight"] @ adapters[f"{name}.lora_A.default.weight"]
    assert change.any()
    torch.testing.assert_close(
        weights(tmp_path / "run")[f"{name}.weight"], weights(checkpoint("nllb"))[f"{name}.weight"] + change
    )
    with pytest.raises(UsageError, match="not merged"):
        Translator(tmp_path / "run" / "checkpoint-4")


def test_a_missing_extra_gives_the_install_command(checkpoint, recipe, command, monkeypatch):
    monkeypatch.setattr("hf_zeroshot.common.errors.find_spec", lambda _: None)
    assert "pip install" in command("train", recipe, *fine_tuning(checkpoint("nllb")), "model.lora={}", expect=2).err


def test_real_t5_weights(real_data, command, tmp_path):
    texts = ["A dog runs in the park.", "Two men are playing football."]
    model, tokenizer = load("google-t5/t5-small")
    translations = Translator("google-t5/t5-small").translate(texts, "en", "de", beams=2)
    assert translations == [
        stock_translation("t5", model, tokenizer, text, "en", "de", num_beams=2, max_length=50) for text in texts
    ]
    assert "Hund" in translations[0]

    def entry(stem, languages, lines):
        return {"files": {code: f"{stem}.{code}.gz" for code in languages}, "lines": lines}

    keys = {
        "model": {"name_or_path": "google-t5/t5-small"},
        "data": {
            "root": str(real_data / "multi30k"),
            "train": [entry("train", ("en", other), ":20") for other in ("de", "cs")],
            "test": [entry("val", ("en", "de", "fr"), ":4") | {"directions": [["en", "de"], ["en", "fr"]]}],
            "zero_shot_directions": [],
        },
        "decoding": {"beams": 1},
        "evaluation": {"baseline": True, "representation_sentences": 0},
        "training": {
            "output_dir": str(tmp_path / "run"),
            "max_steps": 2,
            "per_device_train_batch_size": 2,
            "save_strategy": "no",
            "logging_steps": 1,
            "ot_relative_weight": 1,
            "agreement_weight": 0.1,
        },
    }
    result = command("train", write_recipe(tmp_path / "t5.yaml", keys))
    results = results_of(tmp_path / "run")
    assert "so they are added: í ý Č č" in result.err and "before → after" in result.out
    assert [(row["target"], row["kind"]) for row in results["directions"]] == [("de", "supervised"), ("fr", "retained")]
    assert results["summary"]["retained"]["bleu"] > 15 and results["baseline"]["summary"]["retained"]["bleu"] > 15
    assert history_of(tmp_path / "run")[0]["agreement_loss"] > 0
    assert json.loads((tmp_path / "run" / "config.json").read_text())["zeroshot"]["base_model"] == "google-t5/t5-small"


def test_a_pair_is_encoded_with_the_same_masks_on_both_sides(checkpoint):
    model, tokenizer = load(checkpoint("qwen3"))
    text = detect_family(model.config, tokenizer).text_tokenizer
    example = text.encode_pair("{a} sees {b}", "{b} wird von {a} gesehen", ("en", "de"))
    assert (example.x.language, text.detokenize(example.x.as_source)) == ("en", "[1] sees [2]")
    assert (example.y.language, text.detokenize(example.y.as_target)) == ("de", "[2] wird von [1] gesehen")


def test_directions_are_recorded_in_a_copy_under_the_codes_that_came_first(checkpoint):
    model, tokenizer = load(checkpoint("nllb"))
    family = detect_family(model.config, tokenizer)
    joined = family.with_directions([("en", "de")], [("deu", "fr"), ("fr", "de")])
    assert not family.metadata.directions and ModelMetadata.read(model.config) is None
    assert joined.with_directions([("eng_Latn", "DE")]) is joined
    assert joined.metadata.directions == (("en", "de"), ("de", "fr"), ("fr", "de"))
    assert joined.with_directions([("fra", "de")]).metadata.joined == (("de", "fr"),)


@pytest.mark.parametrize("name", [*FAMILIES, "madlad"])
def test_signs_that_a_vocabulary_lacks_are_plain_in_training_and_in_translation(name, checkpoint):
    family = family_of(checkpoint(name))
    plain = 'L\'homme dit : "Bonjour" - "ja" und "nein"...'
    family = grow(None, family, {}, family.text_tokenizer.unknown_characters(set(plain)))
    tokenizer, typographic = family.text_tokenizer, "L’homme dit : «\u00a0Bonjour » – „ja“ und »nein«…"
    assert tokenizer.unknown_characters("’«»„“–") == set("’«»„“–")

    example = tokenizer.encode_pair(typographic, typographic, ("de", "fr"))
    assert example == tokenizer.encode_pair(plain, plain, ("de", "fr"))
    marked = protect(typographic, tokenizer)
    assert not marked.spans and tokenizer.sentences([marked.text], "de") == [example.x]
    with_symbol = tokenizer.encode_pair("a", "a ☃ a", ("de", "fr")).y
    assert family.tokenizer.unk_token_id not in family.template.labels(with_symbol)


def test_a_large_vocabulary_gains_only_the_signs_that_have_no_plain_form(checkpoint):
    family = grow(None, family_of(checkpoint("nllb")), {}, "'")
    assert missing_letters(family, ["a’a ።"]) == {"’", "።"}
    family.config.vocab_size = 256_206
    assert missing_letters(family, ["a’a ።"]) == {"።"} and not missing_letters(family, ["a’a"])


def test_a_legacy_nllb_tokenizer_keeps_the_sources_tag_last(checkpoint, corpus):
    model, tokenizer = load(checkpoint("nllb"))
    tokenizer = type(tokenizer).from_pretrained(checkpoint("nllb"), legacy_behaviour=True)
    family, text = detect_family(model.config, tokenizer), lines_of(corpus / "test.de")[0]
    row = stock_row("nllb", tokenizer, text, text, "de", "fr")
    assert family.template.encoder_input(family.text_tokenizer.sentences([text], "de")[0], "fr") == row["input_ids"]
    assert row["input_ids"][-1] == family.template.tag_id("de")
    assert family.template.prompt("fr") == [family.eos_id, family.template.tag_id("fr")]
    assert family.template.read_direction(row["input_ids"], row["labels"]) == ("deu_Latn", "fra_Latn")
