"""Android's string resources: strings, string arrays and plurals."""

import html
import re
from collections.abc import Iterator, Mapping
from typing import Self
from xml.sax.saxutils import escape, unescape

from hf_zeroshot.formats.document import Draft, Edit, Message, State, Unit, language_tag, malformed
from hf_zeroshot.formats.inline_codes import PRINTF, Text, TextBuilder, with_percent_signs_doubled
from hf_zeroshot.formats.plurals import Plural
from hf_zeroshot.formats.xml_tree import Node, XmlDocument, escaped

_KINDS = ("string", "string-array", "plurals")
_CDATA = re.compile(r"(<!\[CDATA\[)(.*?)(\]\]>)", re.DOTALL)
_TOKEN = re.compile(
    r"(?P<code><xliff:g\b[^<>]*+(?<!/)>.*?</xliff:g>|<!--.*?-->|&(?!(?:lt|gt|amp|quot|apos);)[A-Za-z_][\w.-]*+;)"
    r"|(?P<cdata><!\[CDATA\[|\]\]>)"
    # HTML's line breaks and blocks stay in the words, where they end a sentence.
    r"|(?P<tag>(?:<|&lt;(?!/?(?:br|p|div|li|[uo]l|h\d)\b))(?P<slash>/?)(?P<name>[A-Za-z][\w:.-]*+)"
    r"(?:(?!&[lg]t;)[^<>])*+(?:>|&gt;))"
    r"|\\u(?P<number>[0-9A-Fa-f]{4})|\\(?P<escaped>&\w+;|[^<])|(?P<quote>\"|&quot;)|(?P<space>[ \t\r\n]++)"
    r"|&#?\w++;|[^<&\\\"\]\s]++|.",
    re.DOTALL,
)
_REFERENCE = re.compile(r"\s*[@?][\w:+./]+\s*")
_NEEDS_ESCAPE = re.compile(r"""[\\'"\n\t]""")
_ESCAPES = {"\n": "n", "\t": "t"}
_UNESCAPES = {"n": "\n", "t": "\t"}


class AndroidStrings(XmlDocument):
    """A strings.xml. A unit's key is the resource's kind and name, as in `string/title` or `string-array/days/0`."""

    format = "android"
    suffixes = (".xml",)

    def _read(self) -> Iterator[Unit]:
        *_, last = self._elements("XML", ["resources"])
        self._root = last.node
        if self._root.tag != "resources":
            raise malformed(
                self.name, self._root.line, f"Android's strings start with <resources>, not <{self._root.tag}>"
            )
        self._resources: dict[str, Node] = {}
        self._nodes: dict[Unit, Node] = {}
        for node in self._root:
            if isinstance(node, Node) and node.tag in _KINDS:
                if not node.get("name"):
                    raise malformed(self.name, node.line, f"<{node.tag}> has no name")
                key = "/".join(filter(None, (node.tag, node.get("name"), node.get("product"))))
                self._resources[key] = node
                is_array = node.tag == "string-array"
                for number, holder in enumerate(_items(node) if is_array else [node]):
                    self._nodes[self._unit(f"{key}/{number}" if is_array else key, holder, node)] = holder
        yield from self._nodes

    def _unit(self, key: str, holder: Node, resource: Node) -> Unit:
        message: Message
        if holder.tag == "plurals":
            message = Plural({item.get("quantity", ""): _text_of(self._content(item)) for item in _items(holder)})
        else:
            message = _text_of(self._content(holder))
        is_reference = any(_REFERENCE.fullmatch(self._content(node)) for node in _items(holder) or [holder])
        state = State.LOCKED if is_reference or not self._is_translatable(resource) else State.EMPTY
        return Unit(key, holder.line, message, state=state, source_language=self._root.get("tools:locale", ""))

    def _is_translatable(self, resource: Node) -> bool:
        return "false" not in (resource.get("translatable"), self._root.get("translatable"))

    def _content(self, node: Node) -> str:
        return self._raw(self._content_start(node), node.close)

    def _edits(self, drafts: Mapping[Unit, Draft], language: str) -> Iterator[Edit]:
        if self._root.get("tools:locale"):
            yield self._with_attributes(self._root, {"tools:locale": language_tag(language)})
        for unit, draft in drafts.items():
            node = self._nodes[unit]
            if isinstance(draft.message, Text):
                yield self._with_content(node, _written(draft.message, node))
                continue
            gap = self._space_before(items[0].start) if (items := _items(node)) else ""
            forms = draft.message.forms.items()
            content = "".join(f'{gap}<item quantity="{name}">{_written(text, node)}</item>' for name, text in forms)
            yield self._with_content(node, content + self._space_before(node.close))

    def _additions(self, template: Self) -> Iterator[Edit]:
        copies = [
            template._space_before(node.start) + template._outer(node)
            for key, node in template._resources.items()
            if key not in self._resources and template._is_translatable(node)
        ]
        if copies:
            theirs = template._root.attrib.items()
            namespaces = {name: uri for name, uri in theirs if name.startswith("xmlns:") and not self._root.get(name)}
            yield from self._with_children(self._root, "".join(copies), namespaces)


def _items(node: Node) -> list[Node]:
    return [child for child in node if isinstance(child, Node) and child.tag == "item"]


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
        words = _NEEDS_ESCAPE.sub(lambda sign: "\\" + _ESCAPES.get(sign[0], sign[0]), words)
        return escaped(re.sub("(?<= ) ", r"\\u0020", words))

    if node.get("formatted") != "false" and PRINTF.search(" ".join([text.words, *text.codes.values()])):
        text = Text(with_percent_signs_doubled(text.words, text.words), text.codes)
    content = re.sub("^ | $", r"\\u0020", re.sub(r"^[@?]", r"\\\g<0>", text.written(escaped_words)))
    return _CDATA.sub(lambda section: section[1] + unescape(section[2]).replace("]]>", "]] >") + section[3], content)
