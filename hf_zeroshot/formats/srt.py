"""SubRip's subtitles."""

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from hf_zeroshot.formats.cues import Line, Subtitles

_TIME = r"\d++:\d{1,2}:\d{1,2}(?:[,.:]\d++)?"
_TIME_AND_ARROW = re.compile(rf"\s*{_TIME}\s*-+>")


class SubRip(Subtitles):
    """An .srt file. Players accept a blank line within a cue, and none between two, so this does too."""

    format = "srt"
    suffixes = (".srt",)
    times = re.compile(rf"\s*{_TIME}\s*-->\s*{_TIME}")
    example_times = "00:00:01,000 --> 00:00:02,500"

    def _cues(self, blocks: Sequence[list[Line]]) -> Iterator[list[Line]]:
        cue: list[Line] = []
        for block in blocks:
            for line, following in zip_longest(block, block[1:]):
                is_number = (
                    line.text.strip().isdecimal() and following and (line is block[0] or "-->" in following.text)
                )
                if cue and (is_number or _TIME_AND_ARROW.match(line.text)):
                    yield cue
                    cue = []
                if not is_number:
                    cue.append(line)
        if cue:
            yield cue
