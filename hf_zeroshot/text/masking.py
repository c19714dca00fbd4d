"""What the model reads and writes in a span's place, in training and in translation alike."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import regex

from hf_zeroshot.models.text_tokenizer import TextTokenizer
from hf_zeroshot.text.marked_text import CLOSING, MARK_RUN, OPENING, MarkedText
from hf_zeroshot.text.protection import has_spans, protect


@dataclass(frozen=True)
class MaskStyle:
    """How a numbered stand-in is written, and how it is found again."""

    template: str
    pattern: regex.Pattern[str]

    @property
    def characters(self) -> str:
        """All that its stand-ins are written with."""
        return self.template.format("1234567890")

    def unused(self, text: str) -> Iterator[str]:
        """Its stand-ins in order, but for those that the text has already."""
        taken = {self.template.format(found[1]) for found in self.pattern.finditer(text)}
        return (stand_in for stand_in in map(self.template.format, count(1)) if stand_in not in taken)


# Models are trained on the first, so it must not change.
STAND_IN_STYLES = (
    MaskStyle("[{}]", regex.compile(r"\[ ?([0-9]{1,3}) ?\]")),
    MaskStyle("X{}", regex.compile(r"(?<![A-Za-z0-9])X ?([0-9]{1,3})(?![0-9])")),
)


def usable_styles(text_tokenizer: TextTokenizer) -> list[MaskStyle]:
    """Those that the tokenizer can both read and write, the best first."""
    return [
        style
        for style in STAND_IN_STYLES
        if not any(text_tokenizer.lost_characters(style.characters, as_target=side) for side in (False, True))
    ]


def padding_around(run: regex.Match[str]) -> tuple[bool, bool]:
    """Whether a space is added before, and after, the stand-in for a run of marks, to keep it apart from a word."""
    before, after = run.string[run.start() - 1 : run.start()].strip(), run.string[run.end() : run.end() + 1].strip()
    return (
        before.isalnum() or (bool(before) and run[0][0] == CLOSING),
        after.isalnum() or (bool(after) and run[0][-1] == OPENING),
    )


def with_stand_ins(text: MarkedText, stand_ins: Sequence[str | None]) -> str:
    """The text with a stand-in for each of its runs of spans. None leaves a run as it was written."""
    runs = zip(text.runs(), stand_ins, strict=True)

    def written(marks: regex.Match[str]) -> str:
        run, stand_in = next(runs)
        before, after = padding_around(marks)
        return str(run) if stand_in is None else " " * before + stand_in + " " * after

    return MARK_RUN.sub(written, text.text)


def training_text(translations: Sequence[str], side: int, text_tokenizer: TextTokenizer) -> str:
    """One of a sentence's translations, with a stand-in for each span that they all share.

    A span has the same stand-in in every one, wherever it stands, so a model learns to carry it over.

    Args:
        translations: The same sentence in several languages. An empty one is ignored.
        side: Which of them to return.
        codec: The model's.

    Example:
        >>> training_text(["{a} sees {b}", "{b} wird von {a} gesehen"], 1, family.codec)
        '[2] wird von [1] gesehen'
    """
    text = unicodedata.normalize("NFC", translations[side])
    if not (has_spans(text) or text_tokenizer.lost_characters(text)):
        return text
    marked = protect(text, text_tokenizer)
    if not marked.spans or not (styles := usable_styles(text_tokenizer)):
        return text
    texts = [marked if n == side else protect(text, text_tokenizer) for n, text in enumerate(translations) if text]
    first, *others = ([str(run) for run in text.runs()] for text in texts)
    counts, other_counts = Counter(first), list(map(Counter, others))
    unused = styles[0].unused(" ".join(text.text for text in texts))
    stand_ins: dict[str, list[str]] = {}
    for run in first:
        if all(other[run] == counts[run] for other in other_counts):
            stand_ins.setdefault(run, []).append(next(unused))
    if not stand_ins:
        return text
    remaining = {run: iter(numbered) for run, numbered in stand_ins.items()}
    return with_stand_ins(
        marked, [next(remaining[run]) if run in remaining else None for run in map(str, marked.runs())]
    )
