"""Reads and writes subtitles, as SubRip and WebVTT."""

import html
import re
import unicodedata
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise, zip_longest
from math import ceil
from typing import ClassVar

import regex

from hf_zeroshot.formats.document import TAG, Document, Draft, Edit, Text, TextBuilder, Unit, language_tag, unwrapped
from hf_zeroshot.text.spans import UNSPACED

# The usual limit of broadcasters and streaming services. A Chinese or Japanese sign takes two columns.
LINE_COLUMNS = 42
# WebVTT's next voice may start within a line.
_LINE = re.compile(r"(?:(?<![^\r\n])(?!(?<=\r)\n)|(?=<v[ .]))(?:[^\r\n]*?(?:</v>|[.!?]) ?(?=<v[ .])|[^\r\n]*+)")
_MARKUP = r"<(?P<slash>/?)(?P<name>[A-Za-z0-9]++)[^<>]*+>|\{\\[^{}]*+\}"
_NEW_SPEAKER = re.compile(r"(?:<[^<>]*+>|\{\\[^{}]*+\})*?\s*+(?:[-–—♪](?!\d)|<v[ .]|>>|&gt;&gt;)")
# `JOHN:`, `Dr. Mary Smith:`, `[John]` or `(man 2)`.
_NAME = regex.compile(
    r"(?:<[^<>]*+>|\{\\[^{}]*+\}|\s)*+"
    r"(?P<name>[\p{Lu}\p{Lo}][^\s:：]*+(?: [^\s:：]++){0,2} ?[:：](?![\d/])|[\[(][^\])]++[\])])"
)
_SENTENCE_END = regex.compile(r"[\p{Sentence_Terminal}…]\W*$")
# What must stay at the start: a position, a speaker, or a dash.
_OPENER = re.compile(r"(?:\s|\{\\[^{}]*+\}|<v[ .][^<>]*+>|[-–—](?!\d)|>>|&gt;&gt;)*+")
_CLOSER = regex.compile(r"(?r)(?:\s|</v>)*+")
# Not before French's spaced punctuation, nor before a dash, which would read as another speaker.
_BREAK = regex.compile(rf" (?![?!:;»\-–—])(?<!« )|(?<=[{UNSPACED}、。，！？])(?=[{UNSPACED}])(?![ー\p{{M}}])")

Line = re.Match[str]


class Subtitles(Document):
    """A unit is one cue's text, or one speaker's part of it. Its lines are joined, and later wrapped again."""

    times: ClassVar[re.Pattern[str]]
    example_times: ClassVar[str]

    @abstractmethod
    def _cues(self, blocks: Sequence[list[Line]]) -> Iterator[list[Line]]:
        """Picks the cues from the blocks that blank lines divide. Each starts at its time line."""

    def _unescaped(self, words: str) -> str:
        return words

    def _escaped(self, words: str) -> str:
        return words.replace("-->", "→")

    def _read(self) -> Iterable[Unit]:
        blocks: list[list[Line]] = [[]]
        for line in _LINE.finditer(self.text):
            if line[0].strip():
                blocks[-1].append(line)
            # YouTube puts a line with just a space after a cue's times, which does not end it.
            elif blocks[-1] and not (line[0] and "-->" in blocks[-1][-1][0]):
                blocks.append([])
        self._places: dict[Unit, range] = {}
        for times, *lines in self._cues([block for block in blocks if block]):
            if not self.times.match(times[0]):
                raise self._malformed(times.start(), f"a cue's times, such as {self.example_times}, are missing")
            starts = [n for n, line in enumerate(lines) if n == 0 or _is_new_speaker(line[0], lines[:n])]
            for first, after in pairwise([*starts, len(lines)]):
                self._add(lines[first:after])
        return self._places

    def _add(self, lines: Sequence[Line]) -> None:
        start, end = lines[0].start(), lines[-1].end()
        start += len(opener[0]) if (opener := _OPENER.match(self.text, start, end)) else 0
        end = _CLOSER.match(self.text, start, end).start()
        # Italics are often closed at the end of each line, and opened again on the next.
        marked = unwrapped(re.sub(r"</([ibu])>(\s*[\r\n]\s*)<\1>", r"\2", self.text[start:end]))
        builder, position = TextBuilder(), 0
        for tag in re.finditer(_MARKUP, marked):
            builder.words(self._unescaped(marked[position : tag.start()]))
            (builder.closing if tag["slash"] else builder.opening)(tag[0], (tag["name"] or "").lower())
            position = tag.end()
        builder.words(self._unescaped(marked[position:]))
        self._places[Unit(str(start), self.line_at(start), builder.text())] = range(start, end)

    def _edits(self, drafts: Mapping[Unit, Draft], language: str) -> Iterator[Edit]:
        for unit, draft in drafts.items():
            text, place = draft.text, self._places[unit]
            # A speaker's dash takes room too.
            columns = LINE_COLUMNS - 2 * (self.text[place.start - 1] not in "\r\n>}")
            lines = _wrapped(re.sub(r"[^\S\xa0\u202f]+", " ", text.words).strip(), columns)
            yield Edit(place.start, place.stop, Text(self.newline.join(lines), text.codes).written(self._escaped))


def _is_new_speaker(text: str, earlier: Sequence[Line]) -> bool:
    """Says whether a line starts with a dash, or with a name that is not part of the sentence before it."""
    if named := _NAME.match(text):
        return bool(named["name"].isupper() or _NAME.match(earlier[0][0]) or _SENTENCE_END.search(earlier[-1][0]))
    return bool(_NEW_SPEAKER.match(text))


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


_SUBRIP_TIME = r"\d++:\d{1,2}:\d{1,2}(?:[,.:]\d++)?"
_TIME_AND_ARROW = re.compile(rf"\s*{_SUBRIP_TIME}\s*-+>")


class SubRip(Subtitles):
    """An .srt file. Players accept a blank line within a cue, and none between two, so this does too."""

    format = "srt"
    suffixes = (".srt",)
    times = re.compile(rf"\s*{_SUBRIP_TIME}\s*-->\s*{_SUBRIP_TIME}")
    example_times = "00:00:01,000 --> 00:00:02,500"

    def _cues(self, blocks: Sequence[list[Line]]) -> Iterator[list[Line]]:
        cue: list[Line] = []
        for block in blocks:
            for line, following in zip_longest(block, block[1:]):
                is_number = line[0].strip().isdecimal() and following and (line is block[0] or "-->" in following[0])
                if cue and (is_number or _TIME_AND_ARROW.match(line[0])):
                    yield cue
                    cue = []
                if not is_number:
                    cue.append(line)
        if cue:
            yield cue


_WEBVTT_TIME = r"(?:\d++:)?\d\d:\d\d\.\d{3}"
_NOT_A_CUE = re.compile(r"(?:WEBVTT|NOTE|STYLE|REGION)\b")
_LANGUAGE = "Language: "


class WebVtt(Subtitles):
    """A .vtt file. Its header, notes, styles, and each cue's name and settings stay as they are."""

    format = "vtt"
    suffixes = (".vtt",)
    times = re.compile(rf"\s*{_WEBVTT_TIME}\s*-->\s*{_WEBVTT_TIME}")
    example_times = "00:01.000 --> 00:02.500"

    def _cues(self, blocks: Sequence[list[Line]]) -> Iterator[list[Line]]:
        if not self.text.startswith("WEBVTT"):
            raise self._malformed(0, "a WebVTT file starts with WEBVTT")
        self._language_line = next((line for line in blocks[0] if line[0].startswith(_LANGUAGE)), None)
        self.language = self._language_line[0].removeprefix(_LANGUAGE).strip() if self._language_line else ""
        for block in blocks:
            starts = [number for number, line in enumerate(block) if "-->" in line[0]]
            if not starts and not _NOT_A_CUE.match(block[0][0]):
                yield block
            yield from (block[start:end] for start, end in pairwise([*starts, len(block)]))

    def _unescaped(self, words: str) -> str:
        return html.unescape(words)

    def _escaped(self, words: str) -> str:
        return html.escape(words, quote=False)

    def _edits(self, drafts: Mapping[Unit, Draft], language: str) -> Iterator[Edit]:
        if line := self._language_line:
            yield Edit(line.start(), line.end(), _LANGUAGE + language_tag(language))
        yield from super()._edits(drafts, language)
