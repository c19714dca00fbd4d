"""Finds the terms of a glossary in a text."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import regex

from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.text.marked_text import UNSPACED

# Korean joins particles to a word, so its syllables are units too.
_UNIT = regex.compile(rf"[{UNSPACED}\p{{Hangul}}]\p{{M}}*|[^\W{UNSPACED}\p{{Hangul}}]+|\S")
_WITHIN_KOREAN_WORD = regex.compile(r"(?<=\p{Hangul})\p{Hangul}")
_SENTENCE_START = regex.compile(r"(?<=(?:^|\n|\p{Sentence_Terminal}\s|[。！？])\s{0,20})")
_SENTENCE_END = regex.compile(r"(?<=\p{Sentence_Terminal})(?=\s)|(?<=[。！？])|[^\S\n]{0,20}(?:\n|$)")


@dataclass(frozen=True)
class FoundTerm:
    """Where a term stands in a text, and what must stand for it in the translation."""

    start: int
    end: int
    translation: str
    is_whole_sentence: bool


class Terms:
    """A glossary's entries for one direction.

    A term in small letters matches in any case. One with a capital matches as it is written, or in capitals, so that
    `Word` the product is not `word`. Of two entries for one term, the first counts.
    """

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self._entries: dict[tuple[str, ...], dict[str, str]] = {}
        # By a term's first two units, so that time does not grow with the glossary.
        self._lengths: dict[tuple[str, ...], set[int]] = {}
        for pair in pairs:
            if not all(isinstance(text, str) for text in pair):
                raise UsageError("A glossary maps each term to its translation, as in {'invoice': 'Rechnung'}.")
            term, translation = (unicodedata.normalize("NFC", text).strip() for text in pair)
            if term and translation:
                key = tuple(unit.casefold() for unit in _UNIT.findall(term))
                self._entries.setdefault(key, {}).setdefault(" ".join(term.split()), translation)
                self._lengths.setdefault(key[:2], set()).add(len(key))

    def __bool__(self) -> bool:
        return bool(self._entries)

    def find(self, text: str, may_cut_at: Callable[[int], bool]) -> list[FoundTerm]:
        """Finds the terms that stand in a text as whole words. Of two that overlap, the longer is taken.

        Args:
            text: With its accents composed.
            may_cut_at: Whether a term may start or end at an offset, as it may not within a tag or an address.
        """
        found: list[FoundTerm] = []
        taken = bytearray(len(text))
        for term in sorted(self._matches(text), key=lambda term: term.start - term.end):
            if may_cut_at(term.start) and may_cut_at(term.end) and not any(taken[term.start : term.end]):
                taken[term.start : term.end] = b"\1" * (term.end - term.start)
                found.append(term)
        return sorted(found, key=lambda term: term.start)

    def _matches(self, text: str) -> Iterator[FoundTerm]:
        units = list(_UNIT.finditer(text))
        keys = tuple(unit[0].casefold() for unit in units)
        for first, unit in enumerate(units):
            for length in self._lengths.get(keys[first : first + 1], set()) | self._lengths.get(
                keys[first : first + 2], set()
            ):
                if first + length > len(units) or not (entries := self._entries.get(keys[first : first + length])):
                    continue
                start, end = unit.start(), units[first + length - 1].end()
                starts_sentence = bool(_SENTENCE_START.match(text, start))
                is_whole = starts_sentence and bool(_SENTENCE_END.match(text, end))
                translation = _translation(entries, " ".join(text[start:end].split()), starts_sentence)
                if not translation or _WITHIN_KOREAN_WORD.match(text, start):
                    continue
                if translation.count("\n") == text.count("\n", start, end):
                    yield FoundTerm(start, end, translation, is_whole)


def _translation(entries: Mapping[str, str], written: str, starts_sentence: bool) -> str | None:
    if written in entries:
        return entries[written]
    for term, translation in entries.items():
        if written == term.upper():
            return translation.upper()
        if term.islower() and written.casefold() == term.casefold():
            takes_capital = starts_sentence and written[0].isupper() and translation.islower()
            return translation[0].upper() + translation[1:] if takes_capital else translation
    return None


class Glossary:
    """Terms and their translations, which are read and indexed once for each direction.

    Args:
        entries: A mapping from terms to translations, which holds for any direction. Or a function from a source
            and a target language to that direction's pairs.
    """

    def __init__(self, entries: Mapping[str, str] | Callable[[str, str], Iterable[tuple[str, str]]]) -> None:
        if not (isinstance(entries, Mapping) or callable(entries)):
            raise UsageError("Give the glossary as a mapping, as in glossary={'invoice': 'Rechnung'}.")
        self._entries = entries
        self._terms: dict[tuple[str, str], Terms] = {}

    def between(self, source: str, target: str) -> Terms:
        """Gives the entries for a direction. They are false if there are none."""
        if (source, target) not in self._terms:
            entries = self._entries
            self._terms[source, target] = Terms(
                entries.items() if isinstance(entries, Mapping) else entries(source, target)
            )
        return self._terms[source, target]

    def covers(self, source: str, target: str) -> bool:
        """Tells whether the glossary is meant for a direction, as a mapping always is."""
        return isinstance(self._entries, Mapping) or bool(self.between(source, target))
