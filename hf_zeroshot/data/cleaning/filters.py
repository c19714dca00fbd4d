"""Why a training pair is dropped."""

import re
from collections.abc import Sequence

import xxhash

from hf_zeroshot.recipe import Filters
from hf_zeroshot.text.identification import comparable, identify, langdetect_knows

# A pair that fails several checks counts under the first.
REASONS = ("empty", "too_long", "length_ratio", "untranslated", "wrong_language", "held_out", "duplicate")
KEPT = len(REASONS)
EMPTY, TOO_LONG, LENGTH_RATIO, UNTRANSLATED, WRONG_LANGUAGE, HELD_OUT, DUPLICATE = range(KEPT)

# No model here takes a sentence of this many characters, so it is not worth tokenising.
MAX_SENTENCE_CHARACTERS = 20_000
# Added to both lengths, since the ratio of two short strings says little.
_LENGTH_SLACK = 10
_LETTERS_IN = {
    re.compile("[\u3400-\u9fff\uf900-\ufaff]"): 3,
    re.compile("[\u1200-\u139f\u3040-\u30ff\uac00-\ud7af]"): 2,
}
_SHORTEST_IDENTIFIABLE = 30


def sentence_hash(text: str) -> int:
    """Of a sentence whatever its spacing. 0 stands for none."""
    return xxhash.xxh3_64_intdigest(" ".join(text.split()).encode(errors="replace")) if text else 0


def length_in_letters(text: str) -> int:
    """Characters, where one that spells a word or a syllable counts as several."""
    if text.isascii():
        return len(text)
    return len(text) + sum((letters - 1) * len(script.findall(text)) for script, letters in _LETTERS_IN.items())


def in_wrong_language(text: str, language: str) -> bool:
    """False wherever langdetect can't be trusted: for short text, and for a language that it lacks."""
    if not langdetect_knows(language) or length_in_letters(text) < _SHORTEST_IDENTIFIABLE:
        return False
    return identify(text) not in (comparable(language), None)


def verdict(a: str, b: str, languages: Sequence[str], filters: Filters) -> int:
    """The first check that the pair fails by itself, or KEPT."""
    if not (a and b) and (filters.empty or not (a or b)):
        return EMPTY
    if max(len(a), len(b)) > MAX_SENTENCE_CHARACTERS:
        return TOO_LONG
    if filters.max_length_ratio is not None:
        shorter, longer = sorted((length_in_letters(a), length_in_letters(b)))
        if longer + _LENGTH_SLACK > filters.max_length_ratio * (shorter + _LENGTH_SLACK):
            return LENGTH_RATIO
    # A number is its own translation.
    if filters.untranslated and a.casefold() == b.casefold() and any(map(str.isalpha, a)):
        return UNTRANSLATED
    if filters.wrong_language and (in_wrong_language(a, languages[0]) or in_wrong_language(b, languages[1])):
        return WRONG_LANGUAGE
    return KEPT
