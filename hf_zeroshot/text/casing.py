"""Puts text in capitals or in Title Case into ordinary case, which models translate far better, and restores it."""

import math
from collections.abc import Sequence

import regex

from hf_zeroshot.text.marked_text import MarkedText
from hf_zeroshot.text.marked_text import Tokenizer

_WORD = regex.compile(r"[\p{L}\p{M}]+(?:['’][\p{L}\p{M}]{1,2}\b)?")
_SMALL_WORD = regex.compile(r"(?<![\p{L}\p{M}'’-])\p{Ll}[\p{L}\p{M}]{4}")
_LEAST_CAPITALS = 0.8
_LEAST_TITLE_WORDS = 3
_DOTLESS_I = ("tr", "az")


def is_in_capitals(text: str) -> bool:
    """Tells whether nearly all of the letters are capitals. A unit or a name such as `iPhone` may be among them."""
    return sum(map(str.isupper, text)) > max(1, _LEAST_CAPITALS * sum(map(str.isalpha, text)))


def in_ordinary_case(segment: MarkedText, language: str, tokenizer: Tokenizer) -> MarkedText:
    """Recases a segment that is in capitals or in Title Case, and returns any other as it is.

    Each word takes the form that is commonest by the tokenizer's vocabulary. That keeps the capitals of acronyms,
    of names and of German nouns, in any language that the model knows.
    """
    text = segment.text
    if _SMALL_WORD.search(text) and not is_in_capitals(text):
        return segment
    words = _WORD.findall(text)
    if is_in_capitals(text):
        choices = [_forms(word, language) if word.replace("ß", "").isupper() else [word] for word in words]
    elif _is_title(words):
        choices = [_forms(word, language)[:2] if word == word.capitalize() else [word] for word in words]
    else:
        return segment
    rows = iter(tokenizer.tokenize([f"a {form}" for forms in choices for form in forms]))
    costs = [[_cost(next(rows)) for _ in forms] for forms in choices]
    chosen = [forms[each.index(min(each))] for forms, each in zip(choices, costs, strict=True)]
    chosen[0] = words[0][0] + chosen[0][1:]
    remaining = iter(chosen)
    return MarkedText(_WORD.sub(lambda _: next(remaining), text), segment.spans)


def in_capitals(translation: MarkedText, source: MarkedText, language: str) -> MarkedText:
    """Puts a translation into capitals, but for its spans and the words that had small letters in the source."""
    kept = {word for word in _WORD.findall(source.text) if not word.isupper()}

    def upper(word: regex.Match[str]) -> str:
        return word[0] if word[0] in kept else (word[0].replace("i", "İ") if language in _DOTLESS_I else word[0]).upper()

    return MarkedText(_WORD.sub(upper, translation.text), translation.spans)


def _is_title(words: Sequence[str]) -> bool:
    """Tells whether most words start with a capital. Short ones such as `of` stay small in a title."""
    capitalised = sum(word[0].isupper() for word in words)
    return capitalised >= _LEAST_TITLE_WORDS and capitalised > 0.6 * len(words)


def _forms(word: str, language: str) -> list[str]:
    """Gives the word in small letters, with a capital, and in capitals. Of equally common forms, the first is taken."""
    small = (word.replace("I", "ı") if language in _DOTLESS_I else word).replace("İ", "i").lower()
    return [small, word[0] + small[1:], word]


def _cost(ids: Sequence[int]) -> float:
    """Estimates minus the log-probability of tokens. Vocabularies list common tokens first, and Zipf's law does the rest."""
    return sum(math.log(token + 10) + 2.5 for token in ids)
