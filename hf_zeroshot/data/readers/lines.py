"""Line-aligned files, the IWSLT layouts among them."""

import html
import re
from collections.abc import Iterator, Mapping
from itertools import zip_longest

from hf_zeroshot.data.readers.location import Location
from hf_zeroshot.data.readers.source import Source
from hf_zeroshot.errors import UsageError

_IWSLT_METADATA = re.compile(r"\s*</?(doc|url|talkid|keywords|speaker|reviewer|translator|title|description)\b")
_SEGMENT_START = re.compile(r"<seg\b[^<>]*>")


def open_lines(files: Mapping[str, str], root: str, streaming: bool) -> Source:
    sides = [Location(name, root, streaming) for name in files.values()]
    return Source(
        name=" and ".join(side.name for side in sides),
        languages=list(files),
        version=repr([side.version for side in sides]),
        cells=lambda: _aligned(sides),
    )


def _sentences(side: Location) -> Iterator[str]:
    if side.file_name.endswith((".xml", ".sgm")):
        return _segments(side)
    if side.file_name.startswith("train.tags."):
        return (line for line in side.lines() if not _IWSLT_METADATA.match(line))
    return side.lines()


def _segments(side: Location) -> Iterator[str]:
    # These files are often not well-formed XML: a bare & is common.
    for segment in _SEGMENT_START.split("".join(side.lines()))[1:]:
        yield html.unescape(segment.partition("</seg>")[0]) if "</seg>" in segment else ""


def _aligned(sides: list[Location]) -> Iterator[tuple[str | None, ...]]:
    rows = zip_longest(*map(_sentences, sides))
    for whole_rows, row in enumerate(rows):
        if None not in row:
            yield row
            continue
        counts = [whole_rows + (line is not None) for line in row]
        # Blank lines after the end of the shortest side can't have shifted anything.
        only_blank = not any(line and line.strip() for line in row)
        for row in rows:
            counts = [count + (line is not None) for count, line in zip(counts, row, strict=True)]
            only_blank = only_blank and not any(line and line.strip() for line in row)
        if not only_blank:
            sizes = ", ".join(f"{side.name} has {count} lines" for side, count in zip(sides, counts, strict=True))
            raise UsageError(
                f"The sides are of unequal length: {sizes}. Line n of each file must be the same sentence."
            )
