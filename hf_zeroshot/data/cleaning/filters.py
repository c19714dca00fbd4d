"""The reasons for which a pair is dropped, one class each."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import numpy as np

from hf_zeroshot.data.cleaning.matching import among, bare_text, loose_hash
from hf_zeroshot.languages.directions import Direction
from hf_zeroshot.text.address import form_of_address
from hf_zeroshot.text.checks import length_in_letters
from hf_zeroshot.text.identification import other_language

# In Bible corpora, it stands for a verse whose text is part of the verse before.
MERGED_VERSE = "<range>"
_FILLER_WORDS = frozenset([MERGED_VERSE, "translator-credits", "translator_credits", "#N/A"])
_FILLER_SIGNS = re.compile(r"[-–—]|[-–—?@*_#]{2,}")
# Added to both lengths, since the ratio of two short strings says little.
_LENGTH_SLACK = 10
_COMPARED_FIRST = 8


@dataclass(frozen=True, slots=True)
class TextPair:
    """A sentence and its translation, with their two languages."""

    source: str
    target: str
    direction: Direction


class Filter(Protocol):
    """Decides whether a pair is dropped. The answer is the same for the pair's reverse."""

    name: ClassVar[str]  # under which `inspect` counts what it drops

    def drops(self, pair: TextPair) -> bool: ...


@dataclass(frozen=True)
class Empty:
    """Drops a pair without text, and one that lacks a side unless `keeps_one_side`."""

    name: ClassVar[str] = "empty"
    keeps_one_side: bool = False

    def drops(self, pair: TextPair) -> bool:
        return not (pair.source or pair.target) if self.keeps_one_side else not (pair.source and pair.target)


@dataclass(frozen=True)
class Filler:
    """Drops a pair in which something stands in for a missing translation, such as `<range>` or `???`."""

    name: ClassVar[str] = "filler"

    def drops(self, pair: TextPair) -> bool:
        source, target = pair.source, pair.target
        if source in _FILLER_WORDS or target in _FILLER_WORDS:
            return True
        is_signs = _FILLER_SIGNS.fullmatch(source) or _FILLER_SIGNS.fullmatch(target)
        return bool(is_signs) and any(map(str.isalpha, source + target))


@dataclass(frozen=True)
class LostCharacters:
    """Drops a pair with U+FFFD, which a program writes in place of bytes that it could not decode."""

    name: ClassVar[str] = "lost_characters"

    def drops(self, pair: TextPair) -> bool:
        return "\ufffd" in pair.source or "\ufffd" in pair.target


@dataclass(frozen=True)
class LengthRatio:
    """Drops a pair whose one side is over `most` times as long as the other."""

    name: ClassVar[str] = "length_ratio"
    most: float

    def drops(self, pair: TextPair) -> bool:
        first, second = length_in_letters(pair.source) + _LENGTH_SLACK, length_in_letters(pair.target) + _LENGTH_SLACK
        return first > self.most * second or second > self.most * first


@dataclass(frozen=True)
class Untranslated:
    """Drops a pair whose sides have the same words. A number is its own translation, and stays."""

    name: ClassVar[str] = "untranslated"

    def drops(self, pair: TextPair) -> bool:
        first, second = pair.source[:_COMPARED_FIRST], pair.target[:_COMPARED_FIRST]
        # Most pairs differ in their first letter, which is much quicker to see.
        if first[:1].isalnum() and second[:1].isalnum() and bare_text(first)[:1] != bare_text(second)[:1]:
            return False
        words = bare_text(pair.source)
        return words == bare_text(pair.target) and any(map(str.isalpha, words))


@dataclass(frozen=True)
class WrongLanguage:
    """Drops a pair with a side that is clearly in another language."""

    name: ClassVar[str] = "wrong_language"
    languages: tuple[str, ...] = ()  # of the run; any other needs stronger evidence

    def drops(self, pair: TextPair) -> bool:
        sides = zip((pair.source, pair.target), pair.direction, strict=True)
        return any(other_language(text, language, (*pair.direction, *self.languages)) for text, language in sides)


@dataclass(frozen=True)
class OtherFormOfAddress:
    """Drops a pair that says `du` on one side and `vous` on the other, as joining through English often makes."""

    name: ClassVar[str] = "form_of_address"

    def drops(self, pair: TextPair) -> bool:
        source = form_of_address(pair.source, pair.direction[0])
        return source is not None and form_of_address(pair.target, pair.direction[1]) not in (source, None)


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Drops a pair that shares a sentence with validation or test data, whatever its case, punctuation or spacing."""

    name: ClassVar[str] = "held_out"
    hashes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))  # each `loose_hash`, sorted

    @classmethod
    def of(cls, sentences: Iterable[str]) -> "HeldOut":
        """Builds the filter for these validation and test sentences."""
        return cls(np.unique(np.fromiter(map(loose_hash, filter(None, sentences)), np.uint64)))

    def drops(self, pair: TextPair) -> bool:
        hashes = np.array([loose_hash(pair.source), loose_hash(pair.target)], np.uint64)
        return bool(among(hashes, self.hashes).any())
