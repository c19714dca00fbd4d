"""Holds a text apart from its spans: the placeholders, tags and addresses that no model may change."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import regex

# One of these holds each span's place. Unicode sets them aside for a program's own use.
VALUE = "\ufdd0"  # part of the sentence's grammar: a placeholder, an address, a name
OPENING = "\ufdd1"
CLOSING = "\ufdd2"
ORNAMENT = "\ufdd3"  # no part of its grammar: an emoji, a tag without a partner
DIVIDER = "\ufdd4"  # no sentence goes on past it: <br>, </p>
MARKS = VALUE + OPENING + CLOSING + ORNAMENT + DIVIDER
MARK = regex.compile(f"[{MARKS}]")
MARK_RUN = regex.compile(f"[{MARKS}]+")

# For use within a character class: the scripts that put no space between words.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"


class Tokenizer(Protocol):
    """What this package asks of a model's tokenizer. `models.tokenizer.TextTokenizer` explains each method."""

    def tokenize(self, texts: Sequence[str], *, as_target: bool = False) -> list[list[int]]: ...

    def lost_characters(self, text: str, *, as_target: bool = False) -> set[str]: ...

    def has_unknown(self, text: str) -> bool: ...

    def composes_accents(self) -> bool: ...


@dataclass(frozen=True, slots=True)
class Span:
    """Text that comes out as it is: a part of the source, or a glossary's translation of one."""

    text: str
    mark: str
    keeps_order: bool = False  # among the others that do: a program fills `%s` and `%d` from left to right
    pair: int | None = None  # shared by an opening tag and its closing one
    is_unspelt: bool = False  # it is a span only because the tokenizer would lose some of it


@dataclass(frozen=True, slots=True)
class MarkedText:
    """A text with a mark in each span's place, and the spans in the order of their marks."""

    text: str
    spans: Sequence[Span] = ()

    def __str__(self) -> str:
        spans = iter(self.spans)
        return MARK.sub(lambda _: next(spans).text, self.text)

    def cut(self, offsets: Sequence[int]) -> Iterator["MarkedText"]:
        """Yields the parts before, between and after the ascending offsets."""
        taken = 0
        for start, end in zip([0, *offsets], [*offsets, len(self.text)], strict=True):
            text = self.text[start:end]
            count = sum(map(text.count, MARKS))
            yield MarkedText(text, self.spans[taken : taken + count])
            taken += count

    def runs(self) -> list["MarkedText"]:
        """Lists each stretch of spans with nothing between them. The model sees one mask for it."""
        if not self.spans:
            return []
        return list(self.cut([offset for run in MARK_RUN.finditer(self.text) for offset in run.span()]))[1::2]

    @classmethod
    def joined(cls, parts: Sequence["MarkedText"]) -> "MarkedText":
        """Joins the parts that `cut` gave."""
        return cls("".join(part.text for part in parts), [span for part in parts for span in part.spans])
