"""Parses XML into elements that know where they lie, so that one can be replaced and the rest keep its bytes."""

import codecs
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Self
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat
from xml.sax.saxutils import escape, quoteattr

from hf_zeroshot.formats.document import MAX_DEPTH, Edit, KeyedDocument, malformed, space_before, spliced

_START_TAG = re.compile(r"""<(?:[^>"']|"[^"]*+"|'[^']*+')*+>""")
_DECLARED = re.compile(rb"""<\?xml[^>]*?encoding\s*=\s*["']([\w.-]+)""")
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Node(Element):
    """An element whose `tag` has no prefix. Its attributes keep theirs, as in `xml:lang`."""

    prefix: str  # with its colon
    line: int
    start: int  # in bytes
    close: int  # where its end tag starts, or where it ends if it has none


# An element that has been read to its end, and those that enclose it, outermost first.
Ended = tuple[Node, tuple[Node, ...]]


def elements(
    chunks: Iterable[bytes], name: str, kind: str, whole: Collection[str], encoding: str | None = None
) -> Iterator[Ended]:
    """Reads XML a chunk at a time. Elements with a tag in `whole` come with their content, and others without.

    Args:
        chunks: The file's bytes.
        name: What messages call the file.
        kind: What messages call its format.
        whole: The tags of the elements to build.
        encoding: Overrules the file's own.
    """
    parser = expat.ParserCreate(encoding)
    parser.buffer_text = True
    ancestors: list[Node] = []
    ended: list[Ended] = []
    builder, built_depth = None, 0

    def start(qualified: str, attributes: dict[str, str]) -> None:
        nonlocal builder, built_depth
        tag = qualified.rpartition(":")[2]
        if builder is None and tag in whole:
            builder, built_depth = TreeBuilder(element_factory=Node), len(ancestors)
            parser.CharacterDataHandler = builder.data
        node: Node = builder.start(tag, attributes) if builder else Node(tag, attributes)  # type: ignore[assignment]
        node.prefix, node.line, node.start = qualified[: -len(tag)], parser.CurrentLineNumber, parser.CurrentByteIndex
        ancestors.append(node)
        if len(ancestors) > MAX_DEPTH:
            raise malformed(name, node.line, f"elements are nested more than {MAX_DEPTH} deep")

    def end(_: str) -> None:
        nonlocal builder
        node = ancestors.pop()
        node.close = parser.CurrentByteIndex
        if builder:
            builder.end(node.tag)
            if len(ancestors) > built_depth:
                return
            builder = parser.CharacterDataHandler = None
        ended.append((node, tuple(ancestors)))

    def skipped(entity: str, _: bool) -> None:
        # Android's strings are read from their bytes, where an entity of another file stays.
        if builder and ancestors[0].tag != "resources":
            raise malformed(name, parser.CurrentLineNumber, f"not valid {kind}: &{entity}; is not defined")

    parser.StartElementHandler, parser.EndElementHandler, parser.SkippedEntityHandler = start, end, skipped
    try:
        for chunk in chunks:
            parser.Parse(chunk)
            yield from ended
            ended.clear()
        parser.Parse(b"", True)
    except expat.ExpatError as error:
        raise malformed(name, error.lineno, f"not valid {kind}: {expat.ErrorString(error.code)}") from None
    yield from ended


def children(node: Node, *tags: str) -> list[Node]:
    """Lists the element's children that have one of the tags, or all of them if none is given."""
    return [child for child in node if isinstance(child, Node) and (child.tag in tags or not tags)]


def escaped(text: str) -> str:
    """Returns text as XML, without the control characters that XML forbids."""
    return escape(_FORBIDDEN.sub("", text)).replace("\r", "&#13;")


class XmlDocument(KeyedDocument):
    """An XML file. Offsets count the bytes of its UTF-8 form, as the parser does."""

    def _parse(self, kind: str, whole: Collection[str]) -> None:
        utf8 = self.text.encode()
        # One character a byte, so that the parser's offsets index it.
        self._bytes = utf8.decode("latin-1")
        self._ancestors = dict(elements([utf8], self.name, kind, whole, "UTF-8"))
        *_, self._root = self._ancestors

    def _stated_encoding(self) -> str:
        marks = {codecs.BOM_UTF16_LE: "UTF-16-LE", codecs.BOM_UTF16_BE: "UTF-16-BE"}
        declared = _DECLARED.match(self.data)
        return marks.get(self.data[:2]) or (declared[1].decode() if declared else "UTF-8")

    def _edited(self, edits: Iterable[Edit]) -> bytes:
        text = self._byte_order_mark + self._raw(0, len(self._bytes), edits)
        return text.encode(self.encoding, "xmlcharrefreplace")

    def _raw(self, start: int, end: int, edits: Iterable[Edit] = ()) -> str:
        """Returns a stretch of the file as it is written there, with the edits made."""
        shifted = [Edit(edit.start - start, edit.end - start, edit.text.encode().decode("latin-1")) for edit in edits]
        return spliced(self._bytes[start:end], shifted).encode("latin-1").decode()

    def _content_start(self, node: Node) -> int:
        found = _START_TAG.match(self._bytes, node.start)
        if found is None:
            raise malformed(self.name, node.line, "an entity holds elements, which can't be edited; write them out")
        return found.end()

    def _is_self_closing(self, node: Node) -> bool:
        return self._bytes[self._content_start(node) - 2] == "/"

    def _end(self, node: Node) -> int:
        return node.close if self._is_self_closing(node) else self._bytes.index(">", node.close) + 1

    def _outer(self, node: Node) -> str:
        return self._raw(node.start, self._end(node))

    def _space_before(self, offset: int) -> str:
        """Returns the white space that leads up to the offset, from its last line break on."""
        space = space_before(self._bytes, offset)
        return self.newline + space.rpartition("\n")[2] if "\n" in space else space

    def _start_tag(self, node: Node, attributes: Mapping[str, str]) -> str:
        """Returns the element's start tag with those attributes set."""
        tag = self._raw(node.start, self._content_start(node))
        for name, value in attributes.items():
            written = f" {name}={quoteattr(value)}"
            old = re.search(rf"""\s{re.escape(name)}\s*=\s*(?:"[^"]*"|'[^']*')""", tag) if name in node.attrib else None
            start, end = old.span() if old else [len(tag[:-1].removesuffix("/").rstrip())] * 2
            tag = tag[:start] + written + tag[end:]
        return tag

    def _without(self, node: Node) -> Edit:
        return Edit(node.start - len(space_before(self._bytes, node.start)), self._end(node), "")

    def _with_attributes(self, node: Node, attributes: Mapping[str, str]) -> Edit:
        return Edit(node.start, self._content_start(node), self._start_tag(node, attributes))

    def _with_content(self, node: Node, content: str, attributes: Mapping[str, str] | None = None) -> Edit:
        start_tag = self._start_tag(node, attributes or {})
        if self._is_self_closing(node):
            return Edit(node.start, node.close, f"{start_tag[:-2].rstrip()}>{content}</{node.prefix}{node.tag}>")
        return Edit(node.start, node.close, start_tag + content)

    def _with_copies(self, parent: Node, template: Self, nodes: Iterable[Node]) -> Iterator[Edit]:
        """Adds another file's elements, with the namespaces that its root declares."""
        declared = {name: uri for name, uri in template._root.items() if name.startswith("xmlns:")}
        added = "".join(template._space_before(node.start) + template._outer(node) for node in nodes)
        return self._with_children(parent, added, {x: uri for x, uri in declared.items() if not self._root.get(x)})

    def _with_children(self, node: Node, added: str, attributes: Mapping[str, str] | None = None) -> Iterator[Edit]:
        """Adds elements, each with the white space before it, after the element's last child."""
        added = self._with_own_newlines(added)
        if self._is_self_closing(node):
            yield self._with_content(node, added + self.newline, attributes)
        else:
            end = node.close - len(space_before(self._bytes, node.close))
            yield self._with_attributes(node, attributes or {})
            yield Edit(end, end, added)
