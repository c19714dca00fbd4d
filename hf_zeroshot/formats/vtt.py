"""WebVTT's subtitles."""

import html
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from hf_zeroshot.formats.cues import Line, Subtitles
from hf_zeroshot.formats.document import Draft, Edit, Unit, language_tag, malformed

_TIME = r"(?:\d++:)?\d\d:\d\d\.\d{3}"
_NOT_A_CUE = re.compile(r"(?:WEBVTT|NOTE|STYLE|REGION)\b")
_LANGUAGE = "Language: "


class WebVtt(Subtitles):
    """A .vtt file. Its header, notes, styles, and each cue's name and settings stay as they are."""

    format = "vtt"
    suffixes = (".vtt",)
    times = re.compile(rf"\s*{_TIME}\s*-->\s*{_TIME}")
    example_times = "00:01.000 --> 00:02.500"

    def _cues(self, blocks: Sequence[list[Line]]) -> Iterator[list[Line]]:
        if not self.text.startswith("WEBVTT"):
            raise malformed(self.name, 1, "a WebVTT file starts with WEBVTT")
        self._language_line = next((line for line in blocks[0] if line.text.startswith(_LANGUAGE)), None)
        self.language = self._language_line.text.removeprefix(_LANGUAGE).strip() if self._language_line else ""
        # YouTube puts a line with just a space in its cues, which does not end them.
        joined = [blocks[0]]
        for block in blocks[1:]:
            last = joined[-1][-1]
            gap = self.text[last.start + len(last.text) : block[0].start]
            if "-->" in last.text and " " in gap and not any("-->" in line.text for line in block):
                joined[-1] = [*joined[-1], *block]
            else:
                joined.append(block)
        for block in joined:
            starts = [number for number, line in enumerate(block) if "-->" in line.text]
            if not starts and not _NOT_A_CUE.match(block[0].text):
                yield block
            yield from (block[start:end] for start, end in pairwise([*starts, len(block)]))

    def _unescaped(self, words: str) -> str:
        return html.unescape(words)

    def _escaped(self, words: str) -> str:
        return html.escape(words, quote=False)

    def _edits(self, drafts: Mapping[Unit, Draft], language: str) -> Iterator[Edit]:
        if line := self._language_line:
            yield Edit(line.start, line.start + len(line.text), _LANGUAGE + language_tag(language))
        yield from super()._edits(drafts, language)
