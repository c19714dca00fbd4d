"""Reads and writes XLIFF 1.2 and 2, also as Trados (.sdlxliff) and memoQ (.mqxliff) save it."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self
from xml.etree.ElementTree import Element

from hf_zeroshot.formats.document import (
    Conflict,
    Draft,
    Edit,
    State,
    Text,
    TextBuilder,
    Unit,
    language_tag,
    malformed,
    unwrapped,
)
from hf_zeroshot.formats.xml_tree import Node, XmlDocument, children, escaped

OPENING_CODES, CLOSING_CODES = ("bpt", "bx", "sc"), ("ept", "ex", "ec")
UNIT_TAGS = ("trans-unit", "unit")
_UNTRANSLATED = ("new", "initial", "needs-translation", "NotStarted")
_UNFINISHED = re.compile(
    r"new|initial|(?:.*:)?needs-.*|Draft|Rejected.*|NotStarted|PartiallyEdited|MachineTranslated|AssembledFromFragments"
)
_APPROVED = ("final", "signed-off", "reviewed")
# What each attribute that speaks of a translation says once there is none.
_UNSTARTED = {"approved": "no", "state": "initial", "conf": "Draft", "mq:status": "NotStarted"}
# A line break within a sentence. One that ends a sentence or a paragraph does no harm, and may be meant.
_WRAP = re.compile(r"(?:[^\s.!?:。！？]|\S(?=\s++[a-z]))[ \t]*+\n[ \t]*+(?=(\S))")
_FOR_REVIEW_1 = {"state": "needs-review-translation", "state-qualifier": "mt-suggestion"}
# XLIFF 2 has no state for this: `translated` is the one before `reviewed`.
_FOR_REVIEW_2 = {"state": "translated", "subState": "hf-zeroshot:needs-review"}


@dataclass(frozen=True, slots=True)
class Segment:
    """A source and its target: a whole unit, a `<segment>` of XLIFF 2, or the `<mrk>`s of 1.2 that share a `mid`."""

    unit: Node
    holder: Node  # the parent of <source> and <target>
    source: Node
    target: Node | None
    state: State
    source_language: str
    target_language: str
    keeps_space: bool


def is_deleted(element: Element) -> bool:
    """Says whether the element holds text that a translator deleted while changes were tracked."""
    return "delet" in element.get("mtype", "") or element.get("mq:tctype") == "del" or element.tag == "del"


def segments_of(unit: Node, ancestors: Sequence[Node], name: str) -> Iterator[Segment]:
    """Yields the segments of an element of the file called `name`. Only a unit has any."""
    root = (*ancestors, unit)[0]
    if root.tag != "xliff":
        raise malformed(name, root.line, f"XLIFF starts with <xliff>, not <{root.tag}>")
    if unit.tag not in UNIT_TAGS:
        return
    # Inner elements override outer ones.
    stated = {key: value for element in (*ancestors, unit) for key, value in element.attrib.items()}
    is_text = stated.get("translate") != "no" and stated.get("restype") != "x-gettext-domain-header"
    trados = {seg.get("id"): seg.attrib for seg in unit.iterfind("seg-defs/seg")}
    for holder in children(unit, "segment") or [unit]:
        source, target = _child(holder, "source"), _child(holder, "target")
        if source is None:
            if holder.find("ignorable") is None:
                raise malformed(name, holder.line, f"<{holder.tag}> has no <source>")
            continue
        own_language = (holder if target is None else target).get("xml:lang", "")
        source_language = stated.get("source-language") or stated.get("srcLang") or source.get("xml:lang", "")
        target_language = stated.get("target-language") or stated.get("trgLang") or own_language
        sources, targets = _marked(_child(holder, "seg-source")), _marked(target)
        is_segmented = sources and (targets or not _content_of(target))
        for mid, own in sources.items() if is_segmented else [("", source)]:
            other = targets.get(mid) if is_segmented else target
            remarks = {**stated, **holder.attrib, **({} if target is None else target.attrib), **trados.get(mid, {})}
            state = _state(own, other, remarks) if is_text else State.LOCKED
            keeps_space = source.get("xml:space", stated.get("xml:space")) == "preserve"
            yield Segment(unit, holder, own, other, state, source_language, target_language, keeps_space)


def _state(source: Node, target: Node | None, remarks: Mapping[str, str]) -> State:
    states = [remarks.get(key, "") for key in ("state", "subState", "conf", "mq:status")]
    content = _content_of(target)
    is_unstarted = any(state in _UNTRANSLATED for state in states) and remarks.get("approved") != "yes"
    if target is not None and not content and not is_unstarted:
        # A person may have chosen to write only inline codes, or nothing.
        has_codes = any(node.tag not in ("target", "mrk") and not is_deleted(node) for node in target.iter())
        if has_codes or remarks.get("approved") == "yes" or remarks.get("state") in _APPROVED:
            return State.LOCKED
    # Many tools start with a copy of the source.
    if not content or (is_unstarted and content == _content_of(source)):
        return State.LOCKED if remarks.get("locked") == "true" or remarks.get("mq:locked") == "locked" else State.EMPTY
    return State.DRAFT if any(map(_UNFINISHED.fullmatch, states)) else State.FINISHED


def _content_of(node: Node | None) -> str:
    return "" if node is None else _all_text(node).strip()


def _all_text(node: Element) -> str:
    return (node.text or "") + "".join(("" if is_deleted(x) else _all_text(x)) + (x.tail or "") for x in node)


def _source_of(unit: Node) -> str:
    """Returns a unit's source text without its white space, however it is segmented, and the ids of its codes."""
    holders = children(unit, "segment", "ignorable") or [unit]
    sources = [source for holder in holders for source in children(holder, "source")]
    ids = [code.get("id", "") for source in sources for code in source.iter() if code.tag in ("x", "ph", "g", "pc")]
    return " ".join(["".join("".join(map(_content_of, sources)).split()), *ids])


def _child(node: Node, tag: str) -> Node | None:
    return next(iter(children(node, tag)), None)


def _marked(node: Node | None) -> dict[str, Node]:
    marks = () if node is None else node.iter("mrk")
    return {mark.get("mid", ""): mark for mark in marks if isinstance(mark, Node) and mark.get("mtype") == "seg"}


class Xliff(XmlDocument):
    """An XLIFF file. A unit's key is its id and its source text, since ids are often just numbers."""

    format = "xliff"
    suffixes = (".xlf", ".xliff", ".sdlxliff", ".mqxliff")
    is_bilingual = True

    def _read(self) -> Iterable[Unit]:
        self._segments: dict[Unit, Segment] = {}
        self._parse("XLIFF", UNIT_TAGS)
        self._is_version_2 = self._root.get("version", "").startswith("2")
        for node, ancestors in self._ancestors.items():
            self.language = self.language or node.get("target-language") or node.get("trgLang", "")
            for segment in segments_of(node, ancestors, self.name):
                source, target = (self._text_of(node, segment.keeps_space) for node in (segment.source, segment.target))
                key = f"{segment.unit.get('id')}\x04{source.words}"
                languages = segment.source_language, segment.target_language
                self.language = self.language or segment.target_language
                self._segments[Unit(key, segment.source.line, source, target, segment.state, *languages)] = segment
        return self._segments

    def _text_of(self, node: Node | None, keeps_space: bool) -> Text:
        builder = TextBuilder()
        if node is not None:
            self._collect(node, builder)
        text = builder.text()
        joined = _WRAP.sub(lambda wrap: unwrapped(wrap[0] + wrap[1])[:-1], text.words)
        return text if keeps_space else Text(joined, text.codes)

    def _collect(self, node: Node, builder: TextBuilder) -> None:
        builder.words(node.text or "")
        for child in children(node):
            is_protected = child.get("mtype") == "protected" or child.get("translate") == "no"
            partner = next(filter(None, map(child.get, ("startRef", "rid", "id"))), "")
            if is_deleted(child):
                pass
            elif child.tag in ("g", "pc", "mrk") and not is_protected and not self._is_self_closing(child):
                builder.opening(self._start_tag(child, {}), str(child.start))
                self._collect(child, builder)
                builder.closing(self._raw(child.close, self._end(child)), str(child.start))
            elif child.tag in OPENING_CODES:
                builder.opening(self._outer(child), f"code {partner}")
            elif child.tag in CLOSING_CODES:
                builder.closing(self._outer(child), f"code {partner}")
            else:
                builder.code(self._outer(child))
            builder.words(child.tail or "")

    def _template_edits(self, language: str) -> Iterator[Edit]:
        yield from self._labels(language)
        for node in self._ancestors:
            if node.tag in UNIT_TAGS:
                yield from self._without_translations(node)

    def _labels(self, language: str) -> list[Edit]:
        """States the target language: once in XLIFF 2, and for each <file> in 1.2."""
        tag, name = ("xliff", "trgLang") if self._is_version_2 else ("file", "target-language")
        return [self._with_attributes(x, {name: language_tag(language)}) for x in self._ancestors if x.tag == tag]

    def _without_translations(self, node: Node) -> Iterator[Edit]:
        if attributes := {name: value for name, value in _UNSTARTED.items() if node.get(name)}:
            yield self._with_attributes(node, attributes)
        for child in children(node):
            if child.tag in ("target", "alt-trans", "matches"):
                yield self._without(child)
            else:
                yield from self._without_translations(child)

    def _edits(self, drafts: Mapping[Unit, Draft], language: str) -> Iterator[Edit]:
        holders: dict[Node, dict[Segment, str]] = {}
        for unit, draft in drafts.items():
            segment = self._segments[unit]
            content = draft.text.written(lambda words: escaped(words).replace("\n", self.newline))
            holders.setdefault(segment.holder, {})[segment] = content
        if not self.language:
            yield from self._labels(language)
        for holder, contents in holders.items():
            if self._is_version_2:
                yield self._with_attributes(holder, _FOR_REVIEW_2)
            elif holder.get("approved") == "yes":
                yield self._with_attributes(holder, {"approved": "no"})
            yield self._target(holder, contents, {} if self._is_version_2 else _FOR_REVIEW_1)

    def _target(self, holder: Node, contents: Mapping[Segment, str], attributes: Mapping[str, str]) -> Edit:
        """Writes the holder's <target>, with the content of each of its segments."""
        first = next(iter(contents))
        target, segmented = _child(holder, "target"), _child(holder, "seg-source")
        content = contents[first]
        if segmented is not None and first.source.tag == "mrk":
            content = self._marked_content(segmented, target, contents)
        if target is not None:
            return self._with_content(target, content, attributes)
        source = max(children(holder, "source", "seg-source"), key=lambda node: node.start)
        name = f"{source.prefix}target"
        written = {**attributes, **{key: value for key, value in source.items() if key == "xml:space"}}
        start_tag = name + "".join(f' {key}="{value}"' for key, value in written.items())
        end = self._end(source)
        return Edit(end, end, f"{self._space_before(source.start)}<{start_tag}>{content}</{name}>")

    def _marked_content(self, segmented: Node, target: Node | None, contents: Mapping[Segment, str]) -> str:
        """Fills in the target's <mrk>s. If it lacks one, it is built again on the plan of <seg-source>."""
        new = {segment.source.get("mid", ""): content for segment, content in contents.items()}
        old = _marked(target)
        if target is not None and new.keys() <= old.keys():
            edits = [self._with_content(old[mid], content) for mid, content in new.items()]
            return self._raw(self._content_start(target), target.close, edits)
        edits = [
            Edit(mark.start, self._end(mark), self._outer(old[mid]))
            if mid in old and mid not in new
            else self._with_content(mark, new.get(mid, ""))
            for mid, mark in _marked(segmented).items()
        ]
        return self._raw(self._content_start(segmented), segmented.close, edits)

    def _additions(self, template: Self) -> Iterator[Edit | Conflict]:
        if self._is_version_2 != template._is_version_2:
            raise malformed(self.name, self._root.line, f"this is another version of XLIFF than {template.name}")
        own, theirs = self._files(), template._files()
        if len(own) == len(theirs) == 1:
            own = dict(zip(theirs, own.values(), strict=True))
        if files := [nodes[0] for name, nodes in theirs.items() if name not in own]:
            yield from self._with_copies(self._root, template, files)
        for name in [name for name in theirs if name in own]:
            old = {(node.get("id"), _source_of(node)) for node in own[name] if node.tag in UNIT_TAGS}
            new = [x for x in theirs[name] if x.tag in UNIT_TAGS and (x.get("id"), _source_of(x)) not in old]
            ids = {key for key, _ in old}
            yield from (Conflict(node.get("id", "")) for node in new if node.get("id") in ids)
            if missing := [node for node in new if node.get("id") not in ids]:
                body = next((node for node in own[name] if node.tag == "body"), own[name][0])
                yield from self._with_copies(body, template, missing)

    def _files(self) -> dict[str, list[Node]]:
        """Returns each <file>, followed by the elements in it, under the name of its original."""
        files: dict[str, list[Node]] = {}
        for node, ancestors in self._ancestors.items():
            if len(ancestors) > 0 and (file := (*ancestors, node)[1]).tag == "file":
                files.setdefault(file.get("original") or file.get("id") or "", [file]).append(node)
        return files
