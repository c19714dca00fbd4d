"""JSON files of messages, flat or nested. Every string that is a value is a unit."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from hf_zeroshot.formats.document import MAX_DEPTH, Draft, Edit, KeyedDocument, Unit, malformed, texts_of
from hf_zeroshot.formats.inline_codes import Text

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"|[{}\[\]]|[^\s,:{}\[\]"]++')
_SURROGATE = re.compile("[\ud800-\udfff]")
_KINDS = {"{": "an object", "[": "a list"}


@dataclass(slots=True)
class _Value:
    key: str  # the names and indices that lead to it, joined by dots
    parent: "_Value | None"
    member_start: int  # of its name, where it has one
    start: int
    end: int
    size: int = 0
    last_member: "_Value | None" = None


class JsonMessages(KeyedDocument):
    """A .json file. `null` counts as an empty message."""

    format = "json"
    suffixes = (".json",)

    def _read(self) -> Iterator[Unit]:
        try:
            json.loads(self.text, parse_int=str)
        except json.JSONDecodeError as error:
            raise malformed(self.name, error.lineno, f"not valid JSON: {error.msg} (column {error.colno})") from None
        except RecursionError:
            raise malformed(self.name, 1, f"values are nested more than {MAX_DEPTH} deep") from None
        self._values = list(self._scanned())
        self._places: dict[Unit, _Value] = {}
        for value in self._values:
            if self.text[value.start] in '"n':
                text = Text(json.loads(self.text[value.start : value.end]) or "")
                self._places[Unit(value.key, self.line_at(value.start), text)] = value
        yield from self._places

    def _scanned(self) -> Iterator[_Value]:
        """Finds where each value lies, which the json module does not tell."""
        parents: list[_Value] = []
        name = None
        for token in _TOKEN.finditer(self.text):
            parent = parents[-1] if parents else None
            if token[0] in ("}", "]"):
                parents.pop().end = token.end()
            elif parent and self.text[parent.start] == "{" and name is None:
                name = token
            else:
                value = _Value("", parent, (name or token).start(), *token.span())
                if parent:
                    step = re.sub(r"[.\\]", r"\\\g<0>", json.loads(name[0])) if name else str(parent.size)
                    value.key = f"{parent.key}.{step}" if parent.parent else step or "."
                    parent.size, parent.last_member = parent.size + 1, value
                if token[0] in _KINDS:
                    parents.append(value)
                if len(parents) > MAX_DEPTH:
                    raise malformed(
                        self.name, self.line_at(value.start), f"values are nested more than {MAX_DEPTH} deep"
                    )
                name = None
                yield value

    def _edits(self, drafts: Mapping[Unit, Draft], language: str) -> Iterator[Edit]:
        is_escaped = self.text.isascii() and "\\u" in self.text
        for unit, draft in drafts.items():
            written = json.dumps(texts_of(draft.message)[0].words, ensure_ascii=is_escaped)
            place = self._places[unit]
            yield Edit(place.start, place.end, _SURROGATE.sub(lambda half: json.dumps(half[0])[1:-1], written))

    def _additions(self, template: Self) -> Iterator[Edit]:
        own = {value.key: value for value in self._values}
        missing: dict[str, list[_Value]] = {}
        for value in template._values:
            if value.key in own:
                kind, wanted = self._kind(own[value.key]), template._kind(value)
                if kind != wanted:
                    line = self.line_at(own[value.key].start)
                    raise malformed(self.name, line, f"this is {kind}, but {wanted} in {template.name}")
            elif value.parent and value.parent.key in own:
                missing.setdefault(value.parent.key, []).append(value)
        for key, values in missing.items():
            last, theirs = own[key].last_member, values[0].parent or values[0]
            gap = self._space_before(last.member_start) if last else template._space_before(values[0].member_start)
            members = f",{gap or ' '}".join(template.text[value.member_start : value.end] for value in values)
            if last:
                yield Edit(last.end, last.end, self._with_own_newlines(f",{gap or ' '}{members}"))
            else:
                inside = gap + members + template._space_before(theirs.end - 1)
                yield Edit(own[key].start + 1, own[key].end - 1, self._with_own_newlines(inside))

    def _kind(self, value: _Value) -> str:
        return _KINDS.get(self.text[value.start], "a single value")

    def _space_before(self, offset: int) -> str:
        before = self.text[max(0, offset - 500) : offset]
        return before[len(before.rstrip()) :]
