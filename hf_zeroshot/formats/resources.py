"""Reads and writes a program's strings by key: JSON, ARB, Java's properties and Android's resources."""

import html
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self
from xml.sax.saxutils import escape, unescape

import javaproperties
import regex

from hf_zeroshot.formats.document import (
    MAX_DEPTH,
    Conflict,
    Draft,
    Edit,
    KeyedDocument,
    Plural,
    State,
    Text,
    TextBuilder,
    Unit,
    language_tag,
    malformed,
    space_before,
    with_percent_signs_doubled,
)
from hf_zeroshot.formats.xml_tree import Node, XmlDocument, children, escaped
from hf_zeroshot.text.spans import PRINTF, UNTRANSLATABLE_TAG

_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"|[{}\[\]]|[^\s,:{}\[\]"]++')
_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"values are nested more than {MAX_DEPTH} deep"
_OTHER_LENGTH = "lists of another length are left, as items match only by position; add an empty item for each new one"
_OTHER_KIND = "entries that hold another kind of value are left; delete them to have them translated again"
# ARB's and MediaWiki's metadata, a schema, and what people write for want of comments.
_REMARK = re.compile(r"\$schema$|(?:.*\.)?(?:@\S*+$|//|[_$]+comments?_*(?:\.|$))")
# A browser's extension, Docusaurus and FormatJS give each message an object.
_MESSAGE_FIELDS = {"message", "defaultMessage"}
_ENTRY_FIELDS = _MESSAGE_FIELDS | {"description", "placeholders", "example", "id", "hash"}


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
    """A .json file, flat or nested. Every string that is a value is a unit, and `null` counts as an empty message."""

    format = "json"
    suffixes = (".json",)

    def _read(self) -> Iterable[Unit]:
        try:
            has_entries = _has_entries(json.loads(self.text, parse_int=str), self.name)
        except json.JSONDecodeError as error:
            raise self._malformed(error.pos, f"not valid JSON: {error.msg} (column {error.colno})") from None
        except RecursionError:
            raise self._malformed(0, _TOO_DEEP) from None
        self._values = list(self._scanned())
        self._places: dict[Unit, _Value] = {}
        for value in self._values:
            if self.text[value.start] in '"n':
                text = Text(json.loads(self.text[value.start : value.end]) or "")
                is_message = value.key.rpartition(".")[2] in _MESSAGE_FIELDS or not has_entries
                is_remark = bool(_REMARK.match(value.key)) or not is_message
                self._places[Unit(value.key, self.line_at(value.start), text, is_remark=is_remark)] = value
        return self._places

    def _scanned(self) -> Iterator[_Value]:
        """Finds where each value lies, which the json module does not tell."""
        parents: list[_Value] = []
        name = None
        for token in _JSON_TOKEN.finditer(self.text):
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
                if token[0] in ("{", "["):
                    parents.append(value)
                if len(parents) > MAX_DEPTH:
                    raise self._malformed(value.start, _TOO_DEEP)
                name = None
                yield value

    def _edits(self, drafts: Mapping[Unit, Draft], language: str) -> Iterator[Edit]:
        is_escaped = self.text.isascii() and "\\u" in self.text
        for unit, draft in drafts.items():
            written = json.dumps(draft.text.words, ensure_ascii=is_escaped)
            place = self._places[unit]
            yield Edit(place.start, place.end, _SURROGATE.sub(lambda half: json.dumps(half[0])[1:-1], written))

    def _additions(self, template: Self) -> Iterator[Edit | Conflict]:
        own = {value.key: value for value in self._values}
        matched: set[str] = set()
        missing: dict[str, list[_Value]] = {}
        for value in template._values:
            if value.parent and value.parent.key not in matched:
                continue
            if (old := own.get(value.key)) is None:
                missing.setdefault((value.parent or value).key, []).append(value)
            elif (bracket := self._bracket(old)) != template._bracket(value):
                yield Conflict(value.key, _OTHER_KIND)
            elif bracket == "[" and old.size not in (0, value.size):
                yield Conflict(value.key, _OTHER_LENGTH)
            else:
                matched.add(value.key)
        for key, values in missing.items():
            last, theirs = own[key].last_member, values[0].parent or values[0]
            gap = space_before((self if last else template).text, (last or values[0]).member_start)
            members = f",{gap or ' '}".join(template.text[value.member_start : value.end] for value in values)
            if last:
                yield Edit(last.end, last.end, self._with_own_newlines(f",{gap or ' '}{members}"))
            else:
                inside = gap + members + space_before(template.text, theirs.end - 1)
                yield Edit(own[key].start + 1, own[key].end - 1, self._with_own_newlines(inside))

    def _bracket(self, value: _Value) -> str:
        return sign if (sign := self.text[value.start]) in "{[" else ""


def _has_entries(data: object, name: str) -> bool:
    """Says whether each message comes in an object, with remarks for its translators."""
    entries = [entry for key, entry in data.items() if not _REMARK.match(key)] if isinstance(data, dict) else []
    if not entries or not all(isinstance(entry, dict) and entry.keys() & _MESSAGE_FIELDS for entry in entries):
        return False
    return "_locales" in name or sum(entry.keys() <= _ENTRY_FIELDS for entry in entries) > len(entries) / 2


class Arb(JsonMessages):
    """Flutter's .arb file: JSON whose `@@locale` names its language."""

    format = "arb"
    suffixes = (".arb",)

    def _read(self) -> Iterable[Unit]:
        units = super()._read()
        if self._bracket(self._values[0]) != "{":
            raise self._malformed(0, "an ARB file holds one object")
        self._locale = next((value for unit, value in self._places.items() if unit.key == "@@locale"), None)
        self.language = self.text[self._locale.start + 1 : self._locale.end - 1] if self._locale else ""
        return units

    def _template_edits(self, language: str) -> Iterator[Edit]:
        locale = json.dumps(language_tag(language).replace("-", "_"))
        if self._locale:
            yield Edit(self._locale.start, self._locale.end, locale)
        elif len(self._values) > 1:
            start = self._values[1].member_start
            yield Edit(start, start, f'"@@locale": {locale},{space_before(self.text, start)}')


_BEFORE_VALUE = regex.compile(r"[ \t\f]*+(?:[^ \t\f\r\n=:\\]|\\(?:\r\n?|\n)[ \t\f]*+|\\.)*+([ \t\f]*+[=:]?[ \t\f]*+)")
_NEEDS_JAVA_ESCAPE = re.compile(r"[\\\n\r\t\f]|^[ =:]")
_ESCAPES = {"\n": "n", "\r": "r", "\t": "t", "\f": "f"}
_ARGUMENT = re.compile(r"\{\d+\s*[,}]")
_BRANCHING = re.compile(r",\s*(?:plural|select|selectordinal)\s*,")


class Properties(KeyedDocument):
    """A .properties file in UTF-8. One that is all ASCII stays so, with `\\uXXXX` for other letters."""

    format = "properties"
    suffixes = (".properties",)

    def _read(self) -> Iterable[Unit]:
        self._lines: dict[Unit, range] = {}
        self._unquoted: set[str] = set()  # the keys whose value shows that MessageFormat does not read it
        start = 0
        try:
            for element in javaproperties.parse(self.text):
                if isinstance(element, javaproperties.KeyValue):
                    if "'" in (value := element.value).replace("''", ""):
                        self._unquoted.add(element.key)
                    elif _is_pattern(value):
                        value = value.replace("''", "'")
                    unit = Unit(element.key, self.line_at(start), Text(value))
                    self._lines[unit] = range(start, start + len(element.source.rstrip("\r\n")))
                start += len(element.source)
        except javaproperties.InvalidUEscapeError as error:
            raise self._malformed(start, f"{error.escape} is not a \\uXXXX escape") from None
        return self._lines

    def _edits(self, drafts: Mapping[Unit, Draft], language: str) -> Iterator[Edit]:
        encoding = "ascii" if self.text.isascii() else "utf-8"
        for unit, draft in drafts.items():
            value, line = draft.text.words, self._lines[unit]
            if _is_pattern(value) and unit.key not in self._unquoted:
                value = value.replace("'", "''")
            value = _NEEDS_JAVA_ESCAPE.sub(_with_backslash, value)
            value = value.encode(encoding, "javapropertiesreplace").decode()
            before = _BEFORE_VALUE.match(self.text, line.start, line.stop)
            yield Edit(before.end(), line.stop, value if before[1] else f"={value}")

    def _additions(self, template: Self) -> Iterator[Edit]:
        keys = {unit.key for unit in self.units}
        lines = [template.text[at.start : at.stop] for unit, at in template._lines.items() if unit.key not in keys]
        if lines:
            added = "".join(f"{line}\n" for line in lines)
            added = added.encode("ascii", "javapropertiesreplace").decode() if self.text.isascii() else added
            # A backslash at the very end would join the first new line to the last old one.
            yield self._appended("\n" + added if self.text.rstrip("\r\n").endswith("\\") else added)


def _with_backslash(sign: re.Match[str]) -> str:
    return "\\" + _ESCAPES.get(sign[0], sign[0])


def _is_pattern(value: str) -> bool:
    """Says whether the value is for Java's MessageFormat, which drops an apostrophe unless it is doubled."""
    return bool(_ARGUMENT.search(value)) and not _BRANCHING.search(value)


_KINDS = ("string", "string-array", "plurals")
_CDATA = re.compile(r"(<!\[CDATA\[)(.*?)(\]\]>)", re.DOTALL)
_TOKEN = regex.compile(
    r"(?P<code><xliff:g\b[^<>]*+(?<!/)>.*?</xliff:g>|<!--.*?-->|&(?!(?:lt|gt|amp|quot|apos);)[A-Za-z_][\w.-]*+;"
    rf"|(?={UNTRANSLATABLE_TAG.pattern})<(?P<kept>\w++).*?</(?P=kept)>)"
    r"|(?P<cdata><!\[CDATA\[|\]\]>)"
    # HTML's line breaks and blocks stay in the words, where they end a sentence.
    r"|(?P<tag>(?:<|&lt;(?!/?(?:br|p|div|li|[uo]l|h\d)\b))(?P<slash>/?)(?P<name>[A-Za-z][\w:.-]*+)"
    r"(?:(?!&[lg]t;)[^<>])*+(?:>|&gt;))"
    r"|\\u(?P<number>[0-9A-Fa-f]{4})|\\(?P<escaped>&\w+;|[^<])|(?P<quote>\"|&quot;)|(?P<space>[ \t\r\n]++)"
    r"|&#?\w++;|[^<&\\\"\]\s]++|.",
    regex.DOTALL,
)
_REFERENCE = re.compile(r"\s*[@?][\w:+./]+\s*")
_NEEDS_ESCAPE = re.compile(r"""[\\'"\n\t]""")
_UNESCAPES = {"n": "\n", "t": "\t"}


class AndroidStrings(XmlDocument):
    """A strings.xml. A unit's key is the resource's kind and name, as in `string/title` or `string-array/days/0`."""

    format = "android"
    suffixes = (".xml",)

    def _read(self) -> Iterable[Unit]:
        self._parse("XML", ["resources"])
        if self._root.tag != "resources":
            raise malformed(self.name, self._root.line, "Android's strings start with <resources>")
        self.language = self._root.get("tools:locale", "")
        self._resources: dict[str, Node] = {}
        self._nodes: dict[Unit, Node] = {}
        for node in children(self._root, *_KINDS):
            if not node.get("name"):
                raise malformed(self.name, node.line, f"<{node.tag}> has no name")
            key = "/".join(filter(None, (node.tag, node.get("name"), node.get("product"))))
            self._resources[key] = node
            is_array = node.tag == "string-array"
            for number, holder in enumerate(children(node, "item") if is_array else [node]):
                self._nodes[self._unit(f"{key}/{number}" if is_array else key, holder, node)] = holder
        return self._nodes

    def _unit(self, key: str, holder: Node, resource: Node) -> Unit:
        message: Text | Plural
        if holder.tag == "plurals":
            message = Plural({name: _text_of(self._content(item)) for name, item in _quantities(holder).items()})
        else:
            message = _text_of(self._content(holder))
        is_reference = any(_REFERENCE.fullmatch(self._content(node)) for node in children(holder, "item") or [holder])
        is_fixed = "false" in (resource.get("translatable"), self._root.get("translatable"))
        return Unit(key, holder.line, message, state=State.LOCKED if is_reference or is_fixed else State.EMPTY)

    def _content(self, node: Node) -> str:
        return self._raw(self._content_start(node), node.close)

    def _template_edits(self, language: str) -> Iterator[Edit]:
        if self.language:
            yield self._with_attributes(self._root, {"tools:locale": language_tag(language)})
        # A copy of a colour or a reference would hide later changes to the original.
        texts = {node for unit, node in self._nodes.items() if unit.state is not State.LOCKED}
        yield from (self._without(node) for node in children(self._root) if texts.isdisjoint(node.iter()))

    def _edits(self, drafts: Mapping[Unit, Draft], language: str) -> Iterator[Edit]:
        for unit, draft in drafts.items():
            node = self._nodes[unit]
            if isinstance(draft.message, Text):
                yield self._with_content(node, _written(draft.message, node))
                continue
            items, forms = _quantities(node), draft.message.forms
            for name, item in items.items():
                if name not in forms:
                    yield self._without(item)
                elif forms[name] != _text_of(self._content(item)):
                    yield self._with_content(item, _written(forms[name], node))
            new = [f'<item quantity="{x}">{_written(forms[x], node)}</item>' for x in forms if x not in items]
            if (other := items.get("other")) is None:
                yield from self._with_children(node, "".join(new))
            else:
                yield Edit(other.start, other.start, "".join(item + self._space_before(other.start) for item in new))

    def _additions(self, template: Self) -> Iterator[Edit | Conflict]:
        for key, node in template._resources.items():
            if (old := self._resources.get(key)) is not None and node.tag == "string-array" and len(old) != len(node):
                yield Conflict(key, _OTHER_LENGTH) if len(old) else self._with_content(old, template._content(node))
        if missing := [node for key, node in template._resources.items() if key not in self._resources]:
            yield from self._with_copies(self._root, template, missing)


def _quantities(plurals: Node) -> dict[str, Node]:
    return {item.get("quantity", ""): item for item in children(plurals, "item")}


def _text_of(content: str) -> Text:
    """Reads a value as Android does: escapes are undone, and white space is folded outside double quotes."""
    builder, is_quoted = TextBuilder(), False
    content = _CDATA.sub(lambda section: section[1] + escape(section[2]) + section[3], content.strip(" \t\r\n"))
    for token in _TOKEN.finditer(content):
        if token["code"]:
            builder.code(token[0])
        elif token["cdata"] or token["tag"]:
            add = builder.closing if token["slash"] or token[0] == "]]>" else builder.opening
            add(token[0], token["name"] or "")
        elif token["quote"]:
            is_quoted = not is_quoted
        elif token["number"]:
            builder.words(chr(int(token["number"], 16)))
        elif token["space"]:
            builder.words(token[0] if is_quoted else " ")
        else:
            builder.words(_UNESCAPES.get(token["escaped"]) or html.unescape(token["escaped"] or token[0]))
    text = builder.text()
    # An emoji is escaped as two halves.
    return Text(text.words.encode("utf-16", "surrogatepass").decode("utf-16", "replace"), text.codes)


def _written(text: Text, node: Node) -> str:
    def escaped_words(words: str) -> str:
        return escaped(re.sub("(?<= ) ", r"\\u0020", _NEEDS_ESCAPE.sub(_with_backslash, words)))

    if node.get("formatted") != "false" and PRINTF.search(" ".join([text.words, *text.codes.values()])):
        text = Text(with_percent_signs_doubled(text.words, text.words), text.codes)
    content = re.sub("^ | $", r"\\u0020", re.sub(r"^[@?]", r"\\\g<0>", text.written(escaped_words)))
    return _CDATA.sub(lambda section: section[1] + unescape(section[2]).replace("]]>", "]] >") + section[3], content)
