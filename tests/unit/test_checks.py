"""The faults that can be seen in a translation, and the identifier of languages."""

import io
import lzma

import numpy as np
import pytest

from hf_zeroshot.text import language_data
from hf_zeroshot.text.checks import find_faults
from hf_zeroshot.text.identification import (
    can_identify,
    each_language,
    identify_language,
    main_language,
    other_language,
    rank_languages,
)

GERMAN = "Das Haus ist sehr groß und steht am Fluss."


@pytest.mark.parametrize(
    ("source", "target", "output", "faults"),
    [
        ("No, no, no, no!", "de", "Nein, nein, nein, nein, nein!", set()),
        ("The town is looking for him.", "de", "Die Stadt sucht " * 4, {"loop"}),
        ("The whole town has been looking for him since Monday.", "zh", "全镇的人从星期一起都在找他。", set()),
        ("The whole town has been looking for him since Monday.", "de", "Die Stadt.", {"length"}),
        ("Hello.", "de", ".", {"empty"}),
        ("", "de", "", set()),
        ("The house is very big and stands by the river.", "fr", GERMAN, {"language"}),
        ("The house is very big.", "de", "Дом очень большой и старый.", {"language"}),
        ("The house is very big.", "deu_Latn", "the house is very big", {"language", "untranslated"}),
        ("Good Morning, Everyone!", "de", "Good Morning, Everyone!", {"untranslated"}),
        ("Angela Merkel", "de", "Angela Merkel", set()),
        ("12:30, 5 km", "de", "12:30, 5 km", set()),
        (GERMAN, "de", GERMAN, set()),
        ("The house is very big.", "en-GB", "The house is very big.", set()),
        (
            "He plays for West Bromwich Albion Football Club.",
            "de",
            "Er ist bei West Bromwich Albion Football Club.",
            set(),
        ),
        ("The house is very big.", "qab", "The house is very big.", {"untranslated"}),
    ],
)
def test_faults(source, target, output, faults):
    assert find_faults(source, output, "en", target) == faults


@pytest.mark.parametrize(
    ("source", "target", "right", "wrong"),
    [
        ("1,000.50 at 3 p.m.", "de", "1 000,50 um 15:00", "1 000,50 um 16:00"),
        ("at 10:30", "fr", "à 10 h 30", "à 10 h"),
        ("2 cats, 25 dogs", "ar", "قطتان و٢٥ كلبا", "قطتان و٥٢ كلبا"),
        ("2 cats", "de", "zwei Katzen", "3 Katzen"),
        ("in 1999", "de", "1999", "damals"),
        ("0.05", "de", "0,05", "0,5"),
        ("0.5", "de", "0,50", "5"),
        ("1,000", "de", "1000", "1"),
        ("on 12/03/2020", "de", "am 12.03.2020", "am 12.03.2002"),
        ("-18", "de", "minus 18", "18"),
        ("10-18", "de", "10 bis 18", "10 bis -18"),
        ("$40", "de", "40 Dollar", "40 Euro"),
        ("£2 million", "fr", "2 millions de livres", "2 millions d'euros"),
        ("5 billion", "de", "5 Milliarden", "5 Billionen"),
        ("1.5 million", "zh", "150万", "15万"),
        ("30 miles", "fr", "30 miles", "30 km"),
        ("30 miles", "ru", "48 километрах", "30 километрах"),
        ("9 feet", "de", "9 Fuß", "9 Metern"),
        ("9 metres", "zh", "9米高", "9英尺高"),
        ("68 °F", "de", "20 °C", "68 °C"),
        ("ten or 14 days", "de", "zehn oder 14 Tage", "zehn oder 14 Wochen"),
    ],
)
def test_quantities_are_compared_by_value_and_unit(source, target, right, wrong):
    assert find_faults(source, right, "en", target) == set()
    assert find_faults(source, wrong, "en", target) == {"numbers"}


@pytest.mark.parametrize(
    "token", ["$1", "$END$", ":page", "@:key", "--force", "::", "&&", "%,d", "%q2", "{", r"\d", "&ref &other", "$@"]
)
def test_a_token_with_a_sigil_must_be_in_the_translation(token):
    assert "code" not in find_faults(f"Take {token} now", f"Nimm jetzt {token}", "en", "de")
    assert "code" in find_faults(f"Take {token} now", "Nimm jetzt 1 Seite", "en", "de")


@pytest.mark.parametrize(
    "prose",
    ["it costs $2", "$15m", "US$3", "at 9:30", ":) :D ;-)", "R&D", "B & B", "5% of", "%50'si", "so--no", "Save &as"],
)
def test_prose_with_a_sigil_is_not_code(prose):
    assert "code" not in find_faults(prose, "Etwas anderes", "en", "de")


def test_a_language_that_the_model_lacks_is_not_taken_for_one_that_it_has():
    spanish, french = "¿Dónde está la estación de tren más cercana?", "Je voudrais un café, s'il vous plaît."
    known = ["en", "de", "fr"]
    assert main_language([spanish], known).language == "es" and main_language([french], known).language == "fr"
    assert main_language([spanish], ["fr"]).language == "es" and main_language(["Hola."], ["fr"]).probability < 0.5
    assert main_language([spanish], [*known, "spa_Latn"]).language == "spa_Latn"
    detected = each_language([GERMAN, spanish, french, GERMAN, "12:30"], known)
    assert [each.language for each in detected][:4] == ["de", "es", "fr", "de"] and detected[4].probability == 0


def test_a_number_of_any_length_is_compared():
    digits = "".join(str(number * number) for number in range(2000))
    assert "numbers" not in find_faults(digits, digits, "en", "de")
    assert "numbers" in find_faults(f"{digits}1", f"{digits}2", "en", "de")


def test_the_identifier_answers_in_the_callers_spelling_and_is_silent_where_it_cannot_judge():
    assert identify_language(GERMAN, ["eng_Latn", "deu_Latn", "qab"]) == "deu_Latn"
    (best, probability), _ = rank_languages(GERMAN, ["en", "de"])
    assert best == "de" and 0.9 < probability <= 1 and rank_languages("12:30", ["en", "de"]) == []
    assert identify_language("kuzy nivy sapu tymi vuka.", ["en", "de", "fr"]) is None
    assert other_language(GERMAN, "fr") == "de" and other_language(GERMAN, "qab") is None
    assert [can_identify(code) for code in ("zh-TW", "sr-Latn", "nb", "hi-Latn", "cni")] == [True] * 3 + [False] * 2


def test_the_identifiers_arrays_are_the_same_from_a_new_damaged_or_unwritable_cache(tmp_path, monkeypatch):
    np.savez(packed := io.BytesIO(), **dict.fromkeys(language_data.ngram_arrays(), np.array([1, 2])))
    monkeypatch.setattr(language_data, "ngram_model", lambda: lzma.compress(packed.getvalue()))
    monkeypatch.setattr(language_data, "HF_ASSETS_CACHE", tmp_path)
    assert [language_data.ngram_arrays()["ptc"].tolist() for _ in ("new", "kept")] == [[1, 2]] * 2
    (kept,) = tmp_path.rglob("ptc.npy")
    whole = kept.read_bytes()
    kept.write_bytes(whole[:-4])
    assert language_data.ngram_arrays()["ptc"].tolist() == [1, 2] and kept.read_bytes() == whole
    monkeypatch.setattr(language_data, "HF_ASSETS_CACHE", kept)
    assert language_data.ngram_arrays()["ptc"].tolist() == [1, 2]
