"""Java's .properties files."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import javaproperties

from hf_zeroshot.formats.document import Draft, Edit, KeyedDocument, Unit, malformed, texts_of
from hf_zeroshot.formats.inline_codes import Text

_BEFORE_VALUE = re.compile(r"[ \t\f]*+(?:[^ \t\f\r\n=:\\]|\\(?:\r\n?|\n)[ \t\f]*+|\\.)*+([ \t\f]*+[=:]?[ \t\f]*+)")
_NEEDS_ESCAPE = re.compile(r"[\\\n\r\t\f]|^[ =:]")
_ESCAPES = {"\n": "n", "\r": "r", "\t": "t", "\f": "f"}
_ARGUMENT = re.compile(r"\{\d+\s*[,}]")
_BRANCHING = re.compile(r",\s*(?:plural|select|selectordinal)\s*,")


@dataclass(frozen=True, slots=True)
class _Line:
    start: int
    end: int
    value_start: int
    has_separator: bool
    has_single_apostrophe: bool


class Properties(KeyedDocument):
    """A .properties file in UTF-8. One that is all ASCII stays so, with `\\uXXXX` for other letters."""

    format = "properties"
    suffixes = (".properties",)

    def _read(self) -> Iterator[Unit]:
        self._lines: dict[Unit, _Line] = {}
        start = 0
        try:
            for element in javaproperties.parse(self.text):
                if isinstance(element, javaproperties.KeyValue) and (before := _BEFORE_VALUE.match(element.source)):
                    end = start + len(element.source.rstrip("\r\n"))
                    value, has_single = element.value, "'" in element.value.replace("''", "")
                    text = Text(value.replace("''", "'") if _is_pattern(value) and not has_single else value)
                    line = _Line(start, end, min(end, start + before.end()), bool(before[1]), has_single)
                    self._lines[Unit(element.key, self.line_at(start), text)] = line
                start += len(element.source)
        except javaproperties.InvalidUEscapeError as error:
            raise malformed(self.name, self.line_at(start), f"{error.escape} is not a \\uXXXX escape") from None
        yield from self._lines

    def _edits(self, drafts: Mapping[Unit, Draft], language: str) -> Iterator[Edit]:
        encoding = "ascii" if self.text.isascii() else "utf-8"
        for unit, draft in drafts.items():
            value, line = texts_of(draft.message)[0].words, self._lines[unit]
            if _is_pattern(value) and not line.has_single_apostrophe:
                value = value.replace("'", "''")
            value = _NEEDS_ESCAPE.sub(lambda sign: "\\" + _ESCAPES.get(sign[0], sign[0]), value)
            value = value.encode(encoding, "javapropertiesreplace").decode()
            yield Edit(line.value_start, line.end, value if line.has_separator else f"={value}")

    def _additions(self, template: Self) -> Iterator[Edit]:
        keys = {unit.key for unit in self.units}
        lines = [template.text[line.start : line.end] for unit, line in template._lines.items() if unit.key not in keys]
        if lines:
            added = "".join(f"{line}\n" for line in lines)
            added = added.encode("ascii", "javapropertiesreplace").decode() if self.text.isascii() else added
            # A backslash at the very end would join the first new line to the last old one.
            yield self._appended("\n" + added if self.text.rstrip("\r\n").endswith("\\") else added)


def _is_pattern(value: str) -> bool:
    """Says whether the value is for Java's MessageFormat, which drops an apostrophe unless it is doubled."""
    return bool(_ARGUMENT.search(value)) and not _BRANCHING.search(value)
