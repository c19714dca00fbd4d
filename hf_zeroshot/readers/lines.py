"""Reads line-aligned files, the IWSLT and WMT layouts among them."""

import html
import re
from collections.abc import Iterator, Mapping
from itertools import zip_longest

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.languages import parse_code
from hf_zeroshot.common.sources import Location, RowWarning, Source
from hf_zeroshot.readers.catalogues import xml_units

_IWSLT_PREFIX = "train.tags."
_IWSLT_METADATA = re.compile(r"\s*</?(doc|url|talkid|keywords|speaker|reviewer|translator|title|description)\b")
_SEGMENT_START = re.compile(r"<seg\b[^<>]*>")
_WMT_SIDE = re.compile(r"""<(?:src|ref)\s[^<>]*\blang=["']([^"']*)""")


def open_lines(sides: Mapping[str, Location]) -> Source:
    """Opens one file a language, in which line n is the same sentence."""
    return Source(
        name=" and ".join(dict.fromkeys(side.name for side in sides.values())),
        languages=list(sides),
        version=repr([(side.version, side.file_name.startswith(_IWSLT_PREFIX)) for side in sides.values()]),
        cells=lambda: _aligned(sides),
    )


def _sentences(language: str, side: Location) -> Iterator[str]:
    if side.file_name.endswith((".xml", ".sgm")):
        return _segments(language, side)
    if side.file_name.startswith(_IWSLT_PREFIX):
        return (line for line in side.lines() if not _IWSLT_METADATA.match(line))
    return side.lines()


def _segments(language: str, side: Location) -> Iterator[str]:
    text = "".join(side.lines())
    if tags := list(dict.fromkeys(_WMT_SIDE.findall(text))):
        yield from _wmt_side(language, side, tags)
        return
    # These files are often not well-formed XML: a bare & is common.
    for segment in _SEGMENT_START.split(text)[1:]:
        yield html.unescape(segment.partition("</seg>")[0]) if "</seg>" in segment else ""


def _wmt_side(language: str, side: Location, tags: list[str]) -> Iterator[str]:
    plain = {tag: code.plain if (code := parse_code(tag)) else tag for tag in (*tags, language)}
    fitting = [tag for tag in tags if len(tags) == 1 or plain[tag] == plain[language]]
    if not fitting:
        raise UsageError(f"{side.name} has no '{language}' text, only {', '.join(tags)}. Correct `files`.")
    tag = language if language in fitting else fitting[0]
    for unit in xml_units(side):
        if not isinstance(unit, RowWarning):
            yield next((segment.text for segment in unit if segment.tag == tag), "")


def _aligned(sides: Mapping[str, Location]) -> Iterator[tuple[str | None, ...] | RowWarning]:
    """Zips the files' lines. The files may differ in length only by blank lines after text that lines up."""
    whole_rows, extra_lines, blanks = 0, [0] * len(sides), [0] * len(sides)
    first_gap = last_gap = last_text = 0
    for number, row in enumerate(zip_longest(*map(_sentences, sides, sides.values())), 1):
        filled = [bool(line and not line.isspace()) for line in row]
        if any(filled):
            last_text = number
            if not all(filled):
                first_gap, last_gap = first_gap or number, number
                blanks = [count + (not has_text) for count, has_text in zip(blanks, filled, strict=True)]
        if None in row:
            extra_lines = [count + (line is not None) for count, line in zip(extra_lines, row, strict=True)]
        else:
            whole_rows = number
            yield row
    # As many sentences on each side, but not on the same lines.
    shifted = bool(first_gap) and len(set(blanks)) == 1
    if any(extra_lines) and (shifted or 0 < last_gap == last_text):
        counts = zip(sides.values(), extra_lines, strict=True)
        sizes = ", ".join(f"{side.name} has {whole_rows + extra} lines" for side, extra in counts)
        raise UsageError(
            f"The sides are of unequal length: {sizes}. Line n of each file must be the same sentence. "
            f"Line {first_gap} is the first that only some of them have."
        )
    if shifted:
        yield RowWarning(
            f"line {first_gap}",
            "the files have equally many sentences, but blank lines in different places. If those are not missing "
            "translations, they have shifted the pairs: remove them.",
        )
