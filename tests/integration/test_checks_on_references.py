"""The checks against human translations of news, in twelve languages."""

import pytest

from hf_zeroshot.text.checks import OFF_TARGET, find_faults

LANGUAGES = ["arb", "ces", "deu", "fra", "ita", "kaz", "nld", "ron", "rus", "tur", "zho-CN"]


@pytest.fixture
def lines(ntrex):
    return lambda code: ntrex(code).read_text(encoding="utf-8-sig").splitlines()[::5]


@pytest.mark.parametrize("language", LANGUAGES)
def test_few_references_have_a_fault(language, lines):
    faults = [find_faults(*pair, "en", language, LANGUAGES) for pair in zip(lines("eng"), lines(language), strict=True)]
    assert sum(map(bool, faults)) < 0.04 * len(faults)
    assert sum(bool(each & OFF_TARGET) for each in faults) <= 0.01 * len(faults)


@pytest.mark.parametrize(("written", "wanted"), [("eng", "deu"), ("nld", "deu"), ("ita", "ron"), ("rus", "kaz")])
def test_a_sentence_in_a_neighbouring_language_is_caught(written, wanted, lines):
    pairs = [pair for pair in zip(lines("tur"), lines(written), strict=True) if len(pair[1].split()) >= 5]
    assert sum("language" in find_faults(*pair, "tr", wanted, LANGUAGES) for pair in pairs) >= 0.95 * len(pairs)


def test_made_up_text_under_real_codes_is_not_called_another_language(corpus):
    for language in ("de", "fr"):
        sides = (corpus.joinpath(f"train.en-{language}.{code}").read_text("utf-8") for code in ("en", language))
        faults = [find_faults(*pair, "en", language) for pair in zip(*map(str.splitlines, sides), strict=True)]
        assert sum("language" in each for each in faults) <= 0.02 * len(faults)
