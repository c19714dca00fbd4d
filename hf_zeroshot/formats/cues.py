"""What SubRip and WebVTT share: blocks of a time line and its text, which is joined, translated and wrapped again."""

import re
import unicodedata
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil
from typing import ClassVar

import regex

from hf_zeroshot.formats.document import Document, Draft, Edit, Unit, malformed, texts_of
from hf_zeroshot.formats.inline_codes import TAG, Text, TextBuilder, unwrapped
from hf_zeroshot.text.marked_text import UNSPACED

# The usual limit of broadcasters and streaming services. A Chinese or Japanese sign takes two columns.
LINE_COLUMNS = 42
_LINE = re.compile(r"([^\r\n]*+)(?:\r\n?|\n|$)")
_MARKUP = r"<(?P<slash>/?)(?P<name>[A-Za-z0-9]++)[^<>]*+>|\{\\[^{}]*+\}"
_NEW_SPEAKER = re.compile(r"(?:<[^<>]*+>|\{\\[^{}]*+\})*?\s*+(?:[-–—♪](?!\d)|<v[ .]|>>|&gt;&gt;)")
# What must stay at the start: a position, a speaker, or a dash.
_OPENER = re.compile(r"(?:\s|\{\\[^{}]*+\}|<v[ .][^<>]*+>|[-–—](?!\d)|>>|&gt;&gt;)*+")
_CLOSER = regex.compile(r"(?r)(?:\s|</v>)*+")
# Not before French's spaced punctuation, nor before a dash, which would read as another speaker.
_BREAK = regex.compile(rf" (?![?!:;»\-–—])(?<!« )|(?<=[{UNSPACED}、。，！？])(?=[{UNSPACED}])(?![ー\p{{M}}])")


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    start: int
    text: str


class Subtitles(Document):
    """A unit is one cue's text, or one speaker's part of it."""

    times: ClassVar[re.Pattern[str]]
    example_times: ClassVar[str]
    language = ""

    @abstractmethod
    def _cues(self, blocks: Sequence[list[Line]]) -> Iterator[list[Line]]:
        """Picks the cues from the blocks that blank lines divide. Each starts at its time line."""

    def _unescaped(self, words: str) -> str:
        return words

    def _escaped(self, words: str) -> str:
        return words.replace("-->", "→")

    def _read(self) -> Iterator[Unit]:
        blocks: list[list[Line]] = [[]]
        for number, found in enumerate(_LINE.finditer(self.text), 1):
            if found[1].strip():
                blocks[-1].append(Line(number, found.start(), found[1]))
            elif blocks[-1]:
                blocks.append([])
        self._places: dict[Unit, range] = {}
        for times, *lines in self._cues([block for block in blocks if block]):
            if not self.times.match(times.text):
                raise malformed(self.name, times.number, f"a cue's times, such as {self.example_times}, are missing")
            starts = [n for n, line in enumerate(lines) if n == 0 or _NEW_SPEAKER.match(line.text)]
            for first, after in pairwise([*starts, len(lines)]):
                self._add(lines[first:after])
        yield from self._places

    def _add(self, lines: Sequence[Line]) -> None:
        start, end = lines[0].start, lines[-1].start + len(lines[-1].text)
        start += len(opener[0]) if (opener := _OPENER.match(self.text, start, end)) else 0
        end = _CLOSER.match(self.text, start, end).start()
        # Italics are often closed at the end of each line, and opened again on the next.
        marked = unwrapped(re.sub(r"</([ibu])>(\s*\n\s*)<\1>", r"\2", self.text[start:end]))
        builder, position = TextBuilder(), 0
        for tag in re.finditer(_MARKUP, marked):
            builder.words(self._unescaped(marked[position : tag.start()]))
            (builder.closing if tag["slash"] else builder.opening)(tag[0], (tag["name"] or "").lower())
            position = tag.end()
        builder.words(self._unescaped(marked[position:]))
        unit = Unit(str(lines[0].number), lines[0].number, builder.text(), source_language=self.language)
        self._places[unit] = range(start, end)

    def _edits(self, drafts: Mapping[Unit, Draft], language: str) -> Iterator[Edit]:
        for unit, draft in drafts.items():
            text, place = texts_of(draft.message)[0], self._places[unit]
            # A speaker's dash takes room too.
            columns = LINE_COLUMNS - 2 * (self.text[place.start - 1] not in "\r\n>}")
            lines = _wrapped(re.sub(r"[^\S\xa0\u202f]+", " ", text.words).strip(), columns)
            yield Edit(place.start, place.stop, Text(self.newline.join(lines), text.codes).written(self._escaped))


def _wrapped(words: str, columns: int) -> list[str]:
    """Breaks text into as few lines as fit, of about equal width. Tags take no room."""
    cuts = [0, *(found.start() for found in _BREAK.finditer(words)), len(words)]
    pieces = [words[start:end] for start, end in pairwise(cuts)]
    widths = list(map(_columns, pieces))
    count = max(1, ceil(sum(widths) / columns))
    lines: list[str] = []
    for limit in range(ceil(sum(widths) / count), columns + 1):
        lines, room = [], 0
        for piece, width in zip(pieces, widths, strict=True):
            if lines and (width <= room or not TAG.sub("", piece).strip()):
                lines[-1], room = lines[-1] + piece, room - width
            else:
                lines.append(piece.lstrip(" "))
                room = limit - width + piece.startswith(" ")
        if len(lines) <= count:
            break
    return lines


def _columns(words: str) -> int:
    signs = [sign for sign in TAG.sub("", words) if not unicodedata.combining(sign)]
    return sum(2 if unicodedata.east_asian_width(sign) in ("W", "F") else 1 for sign in signs)
