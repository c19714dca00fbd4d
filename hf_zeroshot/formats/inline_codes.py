"""Text in which a format's own markup is replaced by numbered tags, which a model carries through."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import regex

from hf_zeroshot.text.marked_text import UNSPACED

TAG = re.compile(r"(</?g\d{1,9}>|<x\d{1,9}/>)")
PRINTF = re.compile(r"%%|%(?:\d++\$|\(\w++\))?[-+#0,']*+(?:\d++|\*)?(?:\.(?:\d++|\*))?[hlzjtL]{0,2}[A-Za-z@]|%<\w++>")
# Chinese and Japanese are wrapped between any two signs, so their lines join without a space.
_UNSPACED_END = regex.compile(rf"[{UNSPACED}、。，！？]")
_PERCENT = re.compile(f"{PRINTF.pattern}|%")


@dataclass(frozen=True, slots=True)
class Text:
    """Words with `<g1>…</g1>` for markup that encloses some of them, and `<x1/>` for markup that stands alone."""

    words: str
    codes: Mapping[str, str] = field(default_factory=dict)  # the file's own markup for each tag

    def written(self, escape: Callable[[str], str] = str) -> str:
        """Returns the words, escaped, with each tag's markup in its place.

        Pairs are closed in order and a tag that was lost is put at the end, so the file stays valid whatever the
        words are.
        """
        if not self.codes:
            return escape(self.words)
        parts: list[str] = []
        unclosed: list[str] = []
        unused = dict(self.codes)
        for part in TAG.split(self.words):
            if part not in self.codes:
                parts.append(escape(part))
                continue
            if part.startswith("</"):
                while part in unclosed and unclosed[-1] != part:
                    parts.append(self.codes[unclosed.pop()])
                if unclosed[-1:] != [part]:
                    continue
                unclosed.pop()
            elif part.startswith("<g"):
                unclosed.append(f"</{part[1:]}")
                unused.pop(unclosed[-1], None)
            parts.append(self.codes[part])
            unused.pop(part, None)
        return "".join([*parts, *map(self.codes.__getitem__, reversed(unclosed)), *unused.values()])


@dataclass(slots=True)
class _Code:
    markup: str
    opening: "_Code | None" = None  # set on both codes of a pair
    number: int = 0


class TextBuilder:
    """Collects words and markup in order. An opening or closing code without a partner stands alone."""

    def __init__(self) -> None:
        self._parts: list[str | _Code] = []
        self._unclosed: list[tuple[str, _Code]] = []

    def words(self, words: str) -> None:
        self._parts.append(words)

    def code(self, markup: str) -> None:
        self._parts.append(_Code(markup))

    def opening(self, markup: str, name: str) -> None:
        self._parts.append(code := _Code(markup))
        self._unclosed.append((name, code))

    def closing(self, markup: str, name: str) -> None:
        """Closes the last code that was opened under that name. Those opened since then stand alone."""
        self._parts.append(code := _Code(markup))
        # The bound keeps the time linear where tags such as <br> never close.
        for depth, (opened, opening) in enumerate(reversed(self._unclosed[-100:]), 1):
            if opened == name:
                code.opening = opening.opening = opening
                del self._unclosed[-depth:]
                return

    def text(self) -> Text:
        """Returns what was collected. The tags are numbered past any that the words hold themselves."""
        plain = "".join(part for part in self._parts if isinstance(part, str))
        taken = max((int(tag.strip("</gx>")) for tag in TAG.findall(plain)), default=0)
        words, codes, last = [], {}, {"g": taken, "x": taken}
        for part in self._parts:
            if isinstance(part, str):
                words.append(part)
                continue
            if part.opening is None or part.opening is part:
                letter = "g" if part.opening else "x"
                part.number = last[letter] = last[letter] + 1
                words.append(f"<g{part.number}>" if part.opening else f"<x{part.number}/>")
            else:
                words.append(f"</g{part.opening.number}>")
            codes[words[-1]] = part.markup
        return Text("".join(words), codes)


def with_percent_signs_doubled(translation: str, source: str) -> str:
    """Keeps a format string valid, by doubling each `%` that does not start one of the source's placeholders."""
    placeholders = set(PRINTF.findall(source))
    return _PERCENT.sub(
        lambda found: found[0] if found[0] in placeholders or found[0] == "%%" else f"%{found[0]}", translation
    )


def unwrapped(text: str) -> str:
    """Joins hard-wrapped lines."""
    lines = [line.strip(" \t") for line in re.split(r"\r\n?|\n", text)]
    gaps = ["" if _UNSPACED_END.match(a[-1:]) and _UNSPACED_END.match(b) else " " for a, b in pairwise(lines)]
    return "".join(line + gap for line, gap in zip(lines, [*gaps, ""], strict=True))
