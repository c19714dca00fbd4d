"""Reads localisation files and XML as corpora: TMX, XLIFF, WMT's XML and gettext's catalogues."""

import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import PurePosixPath
from xml.etree.ElementTree import Element, ParseError, iterparse

import polib

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.sources import Location, RowWarning, Source, Wanted
from hf_zeroshot.formats import format_of
from hf_zeroshot.formats.document import MAX_FILE_BYTES, SEVERAL, Document, Message, State, Text, TextBuilder, is_blank
from hf_zeroshot.formats.po import Catalogue
from hf_zeroshot.formats.xliff import CLOSING_CODES, OPENING_CODES, UNIT_TAGS, is_deleted, segments_of
from hf_zeroshot.formats.xml_tree import Node, elements
from hf_zeroshot.readers.columns import Side, open_units
from hf_zeroshot.readers.names import coded_language, language_in_name, named_language

_STANDALONE_CODES = ("ph", "x", "it", "ut")
_CHUNK_BYTES = 2**18
_COMPILED_STARTS = (b"\xde\x12\x04\x95", b"\x95\x04\x12\xde")

Units = Iterator[list[Side] | RowWarning]


def _unit_texts(segments: Iterable[Element], native: Mapping[str, str]) -> Iterator[str]:
    """Writes one unit's segments with their inline codes, numbered by their ids so that they agree across languages.

    Args:
        native: XLIFF 2's `originalData`, by id. A code that the file spells out, such as `<b>` or `%s`, is written so.
    """
    numbers: dict[str, dict[str, int]] = {"g": {}, "x": {}}
    for segment in segments:
        _collect(segment, builder := TextBuilder(), native, Counter())
        text, tags = builder.text(), dict[str, str]()
        for tag, key in text.codes.items():
            if tag.startswith("</"):
                tags[tag] = tags[tag.replace("/", "")].replace("<", "</")
            else:
                number = numbers[key[0]].setdefault(key, len(numbers[key[0]]) + 1)
                tags[tag] = f"<g{number}>" if key[0] == "g" else f"<x{number}/>"
        yield Text(text.words, tags).written()


def _collect(element: Element, builder: TextBuilder, native: Mapping[str, str], unnamed: Counter[str]) -> None:
    """Gives the builder an element's words, and for each code a key that starts with its tag's letter."""

    def key(kind: str, code: Element) -> str:
        if name := code.get("x") or code.get("id") or code.get("i"):
            return f"{kind[0]} {name}"
        unnamed[kind] += 1
        return f"{kind} #{unnamed[kind]}"

    builder.words(element.text or "")
    for child in element:
        kind = child.tag
        start, end, whole = (native.get(child.get(name, "")) for name in ("dataRefStart", "dataRefEnd", "dataRef"))
        if is_deleted(child):
            pass
        elif kind == "cp":
            builder.words(chr(int(child.get("hex", ""), 16)))
        elif kind in ("g", "pc") and not (start and end):
            builder.opening(key("g", child), kind)
            _collect(child, builder, native, unnamed)
            builder.closing("x end", kind)
        elif child.text or len(child) or (start and end):
            builder.words(start or "")
            _collect(child, builder, native, unnamed)
            builder.words(end or "")
        elif whole:
            builder.words(whole)
        elif kind in OPENING_CODES:
            builder.opening(key("g", child), "code")
        elif kind in CLOSING_CODES:
            builder.closing(key("x end", child), "code")
        elif kind in _STANDALONE_CODES:
            builder.code(key("x", child))
        builder.words(child.tail or "")


def xml_units(location: Location) -> Units:
    """Reads the file, a unit at a time, in the format that its root element tells."""
    kind = location.suffix[1:].upper().replace("XLF", "XLIFF")
    try:
        with location.open() as file:
            chunks = iter(partial(file.read, _CHUNK_BYTES), b"")
            for node, ancestors in elements(chunks, location.name, kind, ("tu", "doc", *UNIT_TAGS)):
                root = (*ancestors, node)[0].tag
                if root == "xliff":
                    yield from _xliff_units(node, ancestors, location.name)
                elif root not in ("tmx", "dataset"):
                    raise UsageError(
                        f"{location.name} starts with <{root}>, so it is not TMX, XLIFF or WMT's XML. List a file of "
                        "one language under `files`."
                    )
                elif node.tag == "tu":
                    yield _tmx_unit(node)
                elif node.tag == "doc":
                    yield from _wmt_units(node)
    except UsageError:
        raise
    except (ValueError, LookupError) as error:
        raise UsageError(
            f'Can\'t read {location.name}: {error}. Save it as UTF-8, with encoding="UTF-8" in its first line.'
        ) from None


def _tmx_unit(unit: Element) -> list[Side]:
    segments = {tuv: segment for tuv in unit.findall("tuv") if (segment := tuv.find("seg")) is not None}
    texts = dict(zip(segments, _unit_texts(segments.values(), {}), strict=True))
    return [Side("", tuv.get("xml:lang") or tuv.get("lang", ""), texts.get(tuv, "")) for tuv in unit.findall("tuv")]


def _xliff_units(unit: Node, ancestors: Sequence[Node], name: str) -> Units:
    native = {data.get("id", ""): next(_unit_texts([data], {})) for data in unit.iterfind("originalData/data")}
    for segment in segments_of(unit, ancestors, name):
        if segment.state is State.DRAFT:
            yield RowWarning(f"line {segment.source.line}", "a translation whose state is unfinished is left out.")
        elif segment.state is State.FINISHED and segment.target is not None:
            source, target = _unit_texts([segment.source, segment.target], native)
            yield [Side("source", segment.source_language, source), Side("target", segment.target_language, target)]


def _wmt_units(document: Element) -> Iterable[list[Side]]:
    """Pairs segments by their ids. Of several references, the first counts. Systems' outputs are left out."""
    segments: dict[str, list[Side]] = {}
    for side in [*document.findall("src"), *document.findall("ref")]:
        for number, segment in enumerate(side.iter("seg"), 1):
            if text := "".join(segment.itertext()).strip():
                segments.setdefault(segment.get("id", str(number)), []).append(
                    Side(side.tag, side.get("lang", ""), text)
                )
    return segments.values()


def open_catalogue(location: Location, wanted: Wanted) -> Source:
    """Opens a catalogue's finished entries. A context is not part of the text, and a plural entry gives two rows."""
    catalogue = _document(location)
    if catalogue.has_keys_for_ids and not wanted:
        raise UsageError(
            f"The msgids of {location.name} are keys, not text. Pair it with another language's catalogue, as in "
            "files: {en: en.po, de: de.po}."
        )
    source = next((_tag(unit.source_language) for unit in catalogue.units), "")
    source = source if coded_language(source) else "en"
    target = _tag(catalogue.language) or language_in_name(PurePosixPath(location.name)) or ""

    def units() -> Iterator[list[Side] | RowWarning]:
        for unit in catalogue.units:
            if unit.state is State.DRAFT:
                yield RowWarning(f"line {unit.line}", "a translation marked fuzzy is left out.")
            elif unit.state is not State.LOCKED and not is_blank(unit.target):
                for msgid, msgstr in zip(_sentences(unit.source), _sentences(unit.target), strict=True):
                    if msgid.strip() and msgstr.strip():
                        yield [Side("msgid", source, msgid), Side("msgstr", target, msgstr)]

    return open_units(location.name, location.version, units, wanted)


def is_keyed(location: Location) -> bool:
    """Says whether the file holds one language's messages under keys. One that can't be read does not."""
    try:
        if location.file_name.endswith(".xml"):
            with location.open() as file:
                return next(iterparse(file, ("start",)))[1].tag.rpartition("}")[2] == "resources"
        if location.file_name.endswith(".po"):
            return _document(location).has_keys_for_ids
        if location.file_name.endswith(".json"):
            return _document(location).text.lstrip().startswith("{")
    except (ValueError, LookupError, ParseError):
        return False
    return location.file_name.endswith(".properties")


def is_compiled(location: Location) -> bool:
    """Tells a catalogue that gettext compiled from other files that end in .mo, such as Moldavian text."""
    with location.open() as file:
        return file.read(4) in _COMPILED_STARTS


def stated_language(location: Location) -> str:
    """Returns the language in a .po file's header, or nothing."""
    return _tag(_document(location).language) if location.file_name.endswith(".po") else ""


def texts_by_key(location: Location, language: str = "en") -> dict[str, str]:
    """Reads the file's finished messages. A plural gives two, for one thing and for several, by `language`'s rule."""
    document = _document(location)
    texts: dict[str, str] = {}
    for unit in document.units:
        if unit.state is (State.FINISHED if document.is_bilingual else State.EMPTY):
            sentences = _sentences(unit.target if document.is_bilingual else unit.source, language)
            texts |= {unit.key + "\0" * form: text for form, text in enumerate(sentences) if text.strip()}
    return texts


def _document(location: Location) -> Document:
    with location.open() as file:
        if kind := format_of(location.file_name):
            return kind.read(file, location.name)
        return Catalogue(_decompiled(file.read(MAX_FILE_BYTES), location.name), location.name)


def _decompiled(compiled: bytes, name: str) -> bytes:
    """Turns a .mo file back into a .po file, so that one reader serves both."""
    try:
        # polib reads a file that was cut short without a word.
        if not compiled.endswith(b"\0"):
            raise ValueError("it ends within a message")
        catalogue = polib.mofile(compiled, wrapwidth=0)
    except (OSError, ValueError, struct.error) as error:
        raise UsageError(f"{name} is not a whole compiled catalogue: {error}. Name the .po file instead.") from None
    catalogue.metadata["Content-Type"] = "text/plain; charset=UTF-8"
    return str(catalogue).encode()


def _sentences(message: Message, language: str = "en") -> list[str]:
    if isinstance(message, Text):
        return [message.written()]
    return [message.form_for(number, language).written() for number in (1, SEVERAL)]


def _tag(stated: str) -> str:
    """Turns a name such as `German` into a code, and leaves a code as it is."""
    return stated if coded_language(stated) else named_language(stated) or stated
