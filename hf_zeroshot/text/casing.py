"""Puts text in capitals or in Title Case into ordinary case, which models translate far better, and restores it."""

import math
from collections.abc import Sequence

import regex

from hf_zeroshot.text.marked_text import MARK, VALUE, MarkedText, Tokenizer

_WORD = regex.compile(r"(?:\p{Lu}\.){2,}|[\p{L}\p{M}]+(?:['’][\p{L}\p{M}]{1,2}\b)?")
# A title may leave a word small after a hyphen or a quotation mark, so only those after a space count.
_SMALL_WORD = regex.compile(r"(?<!\S)\p{Ll}\w*|\p{Lo}")
_CAPITALISED_WORD = regex.compile(r"(?<![\w-])\p{Lu}")
_LEAST_CAPITALS = 0.8
_LEAST_TITLE_WORDS = 3
_SMALL_IN_ENGLISH_TITLES = regex.compile("a|an|the|and|but|or|nor|as|at|by|for|from|in|into|of|on|to|vs|with")
_DOTLESS_I = ("tr", "az")
# Any word is often seen with a capital, at the start of a sentence.
_COST_OF_A_CAPITAL = 0.7
# The vocabulary says little about a rare German word, but its ending tells a noun from a verb or an adjective.
_GERMAN_NOUN = regex.compile(r"(?:ung|heit|keit|schaft|ion|tät|nis|mus|tum|ment|enz|anz|ur|ik|ie|ler|rin)(?:e?n|s)?$")
_GERMAN_NON_NOUN = regex.compile(r"(?:(?:lich|isch|ig|bar|los|sam|haft|end|iv|ell|voll)(?:e[nmrs]?)?|ieren|t|ten?)$")


def in_ordinary_case(segment: MarkedText, language: str, tokenizer: Tokenizer) -> MarkedText:
    """Recases a segment that is in capitals or in Title Case, and returns any other as it is.

    Each word takes the form that is commonest by the tokenizer's vocabulary. That keeps the capitals of most
    acronyms, names and German nouns, in any language that the model knows.
    """
    if _is_in_capitals(segment.text):
        segment = _with_spellable_words(segment, tokenizer)
        words = _WORD.findall(segment.text)
        choices = [_forms(word, language) if _is_in_capitals(word * 2) else [word] for word in words]
    elif _is_title(segment.text, language):
        words = _WORD.findall(segment.text)
        choices = [
            _forms(word, language)[:2] if word in (word.title(), word.capitalize()) else [word] for word in words
        ]
    else:
        return segment
    choices = [[form for form in forms if not tokenizer.lost_characters(form)] or forms[-1:] for forms in choices]
    # After another word, since some tokenizers spell the first one without its space.
    first, *rows = tokenizer.tokenize(["a", *(f"a {form}" for forms in choices for form in forms)])
    spelt = iter([row[len(first) :] for row in rows])
    chosen = [_commonest(forms, [next(spelt) for _ in forms], language) for forms in choices]
    if not tokenizer.lost_characters(words[0][0]) and not segment.text.startswith(VALUE):
        chosen[0] = words[0][0] + chosen[0][1:]
    remaining = iter(chosen)
    return MarkedText(_WORD.sub(lambda _: next(remaining), segment.text), segment.spans)


def _with_spellable_words(segment: MarkedText, tokenizer: Tokenizer) -> MarkedText:
    """Puts back the words that are spans only because the tokenizer lacks a capital, as T5's lacks `Ö`."""
    parts = segment.cut([offset for mark in MARK.finditer(segment.text) for offset in mark.span()])
    return MarkedText.joined(
        [
            MarkedText(str(part))
            if any(span.is_unspelt and not tokenizer.lost_characters(span.text.lower()) for span in part.spans)
            else part
            for part in parts
        ]
    )


def with_case_of(source: MarkedText, translation: MarkedText, language: str) -> MarkedText:
    """Gives the translation of a recased segment its capitals back. Spans are left as they are.

    Capitals come back throughout. Title Case is an English habit, so it comes back only for the words that the model
    copied, which are mostly names.
    """
    as_written = {word.lower(): word for word in _WORD.findall(source.text) if not word.isupper()}
    is_in_capitals = _is_in_capitals(source.text)

    def restored(found: regex.Match[str]) -> str:
        word = found[0]
        if not is_in_capitals:
            return as_written.get(word, word) if len(word) > 3 else word
        return as_written.get(word.lower()) or (word.replace("i", "İ") if language in _DOTLESS_I else word).upper()

    return MarkedText(_WORD.sub(restored, translation.text), translation.spans)


def _is_in_capitals(text: str) -> bool:
    """Tells whether nearly all of the letters are capitals. A unit or a name such as `iPhone` may be among them."""
    capitals = sum(map(str.isupper, text))
    return capitals > 1 and capitals > _LEAST_CAPITALS * (sum(map(str.isalpha, text)) - text.count("ß"))


def _is_title(text: str, language: str) -> bool:
    small = _SMALL_WORD.findall(text)
    may_be_small = not small or (language == "en" and all(map(_SMALL_IN_ENGLISH_TITLES.fullmatch, small)))
    return may_be_small and len(_CAPITALISED_WORD.findall(text)) >= _LEAST_TITLE_WORDS


def _forms(word: str, language: str) -> list[str]:
    """Gives the word in small letters, with a capital, and as it is."""
    if "." in word:
        return [word]
    small = (word.replace("I", "ı") if language in _DOTLESS_I else word).replace("İ", "i").lower()
    if language == "en" and small.replace("’", "'").partition("'")[0] == "i":
        return [small.capitalize()]
    return [small] if len(word) == 1 else [small, word[0] + small[1:], word]


def _commonest(forms: Sequence[str], rows: Sequence[Sequence[int]], language: str) -> str:
    # Vocabularies list common tokens first, so by Zipf's law this is about minus the word's log-probability.
    costs = [sum(math.log(token + 10) + 2.5 for token in ids) for ids in rows]
    costs[0] -= _COST_OF_A_CAPITAL
    if len(rows) == 3:
        # Single capitals come early in a vocabulary of bytes.
        costs[2] += _COST_OF_A_CAPITAL * (len(rows[2]) - 1)
    if language == "de" and len(rows[0]) > 1:
        costs[0] += 9 if _GERMAN_NOUN.search(forms[0]) else -3 if _GERMAN_NON_NOUN.search(forms[0]) else 3
    return forms[costs.index(min(costs))]
