"""Writes the mask that a model reads in a span's place, such as `[1]`, in training and in translation alike."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import regex

from hf_zeroshot.text.marked_text import CLOSING, MARK_RUN, OPENING, MarkedText, Tokenizer
from hf_zeroshot.text.protection import has_spans, protect


@dataclass(frozen=True)
class MaskStyle:
    """How a numbered mask is written, and how it is found again."""

    template: str
    pattern: regex.Pattern[str]

    @property
    def characters(self) -> str:
        """The characters that its masks are written with."""
        return self.template.format("1234567890")

    def unused(self, text: str) -> Iterator[str]:
        """Yields its masks in order, skipping those that the text has already."""
        taken = {self.template.format(found[1]) for found in self.pattern.finditer(text)}
        return (mask for mask in map(self.template.format, count(1)) if mask not in taken)


# Models are trained on the first, so it must not change.
MASK_STYLES = (
    MaskStyle("[{}]", regex.compile(r"\[ ?([0-9]{1,3}) ?\]")),
    MaskStyle("X{}", regex.compile(r"(?<![A-Za-z0-9])X ?([0-9]{1,3})(?![0-9])")),
)


def usable_styles(tokenizer: Tokenizer) -> list[MaskStyle]:
    """Lists the styles that the tokenizer can both read and write, the best first."""
    return [
        style
        for style in MASK_STYLES
        if not any(tokenizer.lost_characters(style.characters, as_target=side) for side in (False, True))
    ]


def padding_around(run: regex.Match[str]) -> tuple[bool, bool]:
    """Tells whether a space goes before, and after, the mask for a run of marks, to keep it apart from a word."""
    before, after = run.string[run.start() - 1 : run.start()].strip(), run.string[run.end() : run.end() + 1].strip()
    return (
        before.isalnum() or (bool(before) and run[0][0] == CLOSING),
        after.isalnum() or (bool(after) and run[0][-1] == OPENING),
    )


def with_masks(text: MarkedText, masks: Sequence[str | None]) -> str:
    """Writes the text with a mask for each of its runs of spans. None leaves a run as it was written."""
    runs = zip(text.runs(), masks, strict=True)

    def written(marks: regex.Match[str]) -> str:
        run, mask = next(runs)
        before, after = padding_around(marks)
        return str(run) if mask is None else " " * before + mask + " " * after

    return MARK_RUN.sub(written, text.text)


def training_text(translations: Sequence[str], side: int, tokenizer: Tokenizer) -> str:
    """Gives one of a sentence's translations, with a mask for each span that they all share.

    A span has the same mask in every one, wherever it stands, so a model learns to carry it over.

    Args:
        translations: The same sentence in several languages. An empty one is ignored.
        side: Which of them to return.
        tokenizer: The model's.
    """
    text = unicodedata.normalize("NFC", translations[side])
    if not (has_spans(text) or tokenizer.lost_characters(text)):
        return text
    marked = protect(text, tokenizer)
    if not marked.spans or not (styles := usable_styles(tokenizer)):
        return text
    texts = [marked if n == side else protect(text, tokenizer) for n, text in enumerate(translations) if text]
    first, *others = ([str(run) for run in text.runs()] for text in texts)
    counts, other_counts = Counter(first), list(map(Counter, others))
    unused = styles[0].unused(" ".join(text.text for text in texts))
    masks: dict[str, list[str]] = {}
    for run in first:
        if all(other[run] == counts[run] for other in other_counts):
            masks.setdefault(run, []).append(next(unused))
    if not masks:
        return text
    remaining = {run: iter(numbered) for run, numbered in masks.items()}
    return with_masks(marked, [next(remaining[run]) if run in remaining else None for run in map(str, marked.runs())])
