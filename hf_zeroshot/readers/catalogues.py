"""Reads localisation files and XML as corpora: TMX, XLIFF, WMT's XML and gettext's catalogues."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import PurePosixPath
from typing import IO
from xml.etree.ElementTree import Element, ParseError, iterparse

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.formats import format_of
from hf_zeroshot.formats.document import SEVERAL, Document, Message, State, Text, is_blank
from hf_zeroshot.formats.po import Catalogue
from hf_zeroshot.formats.xliff import CLOSING_CODES, OPENING_CODES, is_deleted, read_segments
from hf_zeroshot.readers.columns import Side, coded_language, is_major, named_language, open_units
from hf_zeroshot.readers.source import Doubt, Location, Source, Wanted

# The tags inside a TMX or XLIFF segment, as text that a model can learn to carry through.

_STANDALONE = ("ph", "x", "it", "ut")


def local_name(element: Element) -> str:
    """Returns the element's tag without its namespace."""
    return element.tag.rpartition("}")[2]


class UnitMarkup:
    """Writes one unit's segments, so that a tag has the same number in each language.

    A tag becomes the native code that the file gives for it, such as `<b>` or `%s`, or else `<g1>…</g1>` or `<x1/>`.

    Args:
        native: XLIFF 2's `originalData`, by id.
    """

    def __init__(self, native: Mapping[str, str] | None = None) -> None:
        self._native = native or {}
        self._numbers: dict[tuple[str, object], int] = {}
        self._unnamed: Counter[str] = Counter()
        self._open: dict[str | None, str] = {}

    def text(self, segment: Element) -> str:
        """Returns the segment's text with its tags, and without tracked deletions."""
        self._unnamed.clear()
        return self._inside(segment)

    def _inside(self, element: Element) -> str:
        return (element.text or "") + "".join(self._written(child) + (child.tail or "") for child in element)

    def _name(self, letter: str, element: Element) -> str:
        key: object = element.get("x") or element.get("id") or element.get("i")
        if key is None:
            self._unnamed[letter] += 1
            key = self._unnamed[letter]
        if (letter, key) not in self._numbers:
            self._numbers[letter, key] = self._numbers[letter, None] = self._numbers.get((letter, None), 0) + 1
        return f"{letter}{self._numbers[letter, key]}"

    def _written(self, element: Element) -> str:
        kind = local_name(element)
        if is_deleted(element):
            return ""
        if kind == "cp":
            return chr(int(element.get("hex", ""), 16))
        if kind in ("g", "pc"):
            start, end = (self._native.get(element.get(key, "")) for key in ("dataRefStart", "dataRefEnd"))
            if not (start and end):
                name = self._name("g", element)
                start, end = f"<{name}>", f"</{name}>"
            return start + self._inside(element) + end
        # Others, such as hi and mrk, only remark on the text that they hold.
        code = self._inside(element) or self._native.get(element.get("dataRef", ""), "")
        if code or kind not in (*OPENING_CODES, *CLOSING_CODES, *_STANDALONE):
            return code
        partner = next(filter(None, map(element.get, ("startRef", "rid", "i", "id"))), None)
        if kind in OPENING_CODES:
            self._open[partner] = self._name("g", element)
            return f"<{self._open[partner]}>"
        if kind in CLOSING_CODES and self._open:
            return f"</{self._open.pop(partner, None) or self._open.popitem()[1]}>"
        return f"<{self._name('x', element)}/>"


# TMX, XLIFF 1.2 and 2, and WMT's XML, each read a unit at a time.

_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_CHUNK_BYTES = 2**18

Units = Iterator[list[Side] | Doubt]


def xml_units(location: Location) -> Units:
    """Reads the file in the format that its root element tells."""
    kind = location.file_name.rpartition(".")[2].upper().replace("XLF", "XLIFF")
    try:
        root = root_tag(location)
        if root != "xliff" and root not in _FORMATS:
            raise UsageError(
                f"{location.name} starts with <{root}>, so it is not TMX, XLIFF or WMT's XML. List a file of one "
                "language under `files`."
            )
        with location.open() as file:
            yield from _xliff_units(file, location.name) if root == "xliff" else _units(file, *_FORMATS[root])
    except UsageError:
        raise
    except (ParseError, RecursionError) as error:
        raise UsageError(f"{location.name} is not valid {kind}: {error}. Correct it there.") from None
    except (ValueError, LookupError) as error:
        raise UsageError(
            f'Can\'t read {location.name}: {error}. Save it as UTF-8, with encoding="UTF-8" in its first line.'
        ) from None


def root_tag(location: Location) -> str:
    """Reads just the name of the file's first element."""
    with location.open() as file:
        return local_name(next(iterparse(file, ("start",)))[1])


def _units(file: IO[bytes], tag: str, read: Callable[[Element], Units]) -> Units:
    ancestors: list[Element] = []
    for event, element in iterparse(file, ("start", "end")):
        if event == "start":
            ancestors.append(element)
            continue
        ancestors.pop()
        if local_name(element) == tag:
            yield from read(element)
            # Frees it. Looking for it among the children would take ever longer.
            del ancestors[-1][:]


def _tmx_unit(unit: Element) -> Units:
    markup = UnitMarkup()
    yield [
        Side("", tuv.get(_XML_LANG) or tuv.get("lang") or "", "".join(map(markup.text, tuv.iterfind("{*}seg"))))
        for tuv in unit.iterfind("{*}tuv")
    ]


def _xliff_units(file: IO[bytes], name: str) -> Units:
    unit, native = None, {}
    for segment in read_segments(iter(partial(file.read, _CHUNK_BYTES), b""), name):
        if segment.unit is not unit:
            unit = segment.unit
            native = {data.get("id", ""): UnitMarkup().text(data) for data in unit.iterfind("originalData/data")}
        if segment.state is State.DRAFT:
            yield Doubt(f"line {segment.source.line}", "a translation whose state is unfinished is left out.")
        elif segment.state is State.FINISHED and segment.target is not None:
            markup = UnitMarkup(native)
            yield [
                Side("source", segment.source_language, markup.text(segment.source)),
                Side("target", segment.target_language, markup.text(segment.target)),
            ]


def _wmt_document(document: Element) -> Units:
    """Pairs segments by their ids. Of several references, the first counts. Systems' outputs are left out."""
    segments: dict[str, list[Side]] = {}
    for role in ("src", "ref"):
        for side in document.iterfind(f"{{*}}{role}"):
            for number, segment in enumerate(side.iterfind(".//{*}seg"), 1):
                if text := "".join(segment.itertext()).strip():
                    segments.setdefault(segment.get("id", str(number)), []).append(
                        Side(role, side.get("lang", ""), text)
                    )
    yield from segments.values()


# By root element: the tag of a unit, and what reads one.
_FORMATS = {"tmx": ("tu", _tmx_unit), "dataset": ("doc", _wmt_document)}


# Localisation files as corpora: gettext's catalogues, and files of one language whose messages are paired by key.

KEYED_SUFFIXES = (".json", ".properties", ".xml", ".po")


def open_catalogue(location: Location, wanted: Wanted) -> Source:
    """Opens a .po file's finished entries. A context is not part of the text, and a plural entry gives two rows."""
    catalogue = _catalogue(location)
    if catalogue.has_keys_for_ids and not wanted:
        raise UsageError(
            f"The msgids of {location.name} are keys, not text. Pair it with another language's catalogue, as in "
            "files: {en: en.po, de: de.po}."
        )
    source = next((_tag(unit.source_language) for unit in catalogue.units), "")
    source = source if coded_language(source) else "en"
    target = _tag(catalogue.language) or _language_in_path(location)

    def units() -> Iterator[list[Side] | Doubt]:
        for unit in catalogue.units:
            if unit.state is State.DRAFT:
                yield Doubt(f"line {unit.line}", "a translation marked fuzzy is left out.")
            elif unit.state is not State.LOCKED and not is_blank(unit.target):
                for msgid, msgstr in zip(_sentences(unit.source), _sentences(unit.target), strict=True):
                    if msgid.strip() and msgstr.strip():
                        yield [Side("msgid", source, msgid), Side("msgstr", target, msgstr)]

    return open_units(location.name, location.version, units, wanted)


def is_keyed(location: Location) -> bool:
    """Says whether the file holds one language's messages under keys. One that can't be read does not."""
    try:
        if location.file_name.endswith(".xml"):
            return root_tag(location) == "resources"
        if location.file_name.endswith(".po"):
            return _catalogue(location).has_keys_for_ids
        if location.file_name.endswith(".json"):
            return _document(location).text.lstrip().startswith("{")
    except (ValueError, LookupError, ParseError):
        return False
    return location.file_name.endswith(".properties")


def stated_language(location: Location) -> str:
    """Returns the language in a .po file's header, or nothing."""
    return _tag(_catalogue(location).language) if location.file_name.endswith(".po") else ""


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
    kind = format_of(location.file_name)
    if kind is None:
        raise UsageError(f"{location.name} has no keys. Only {', '.join(KEYED_SUFFIXES)} files are paired by key.")
    with location.open() as file:
        return kind.read(file, location.name)


def _catalogue(location: Location) -> Catalogue:
    with location.open() as file:
        return Catalogue.read(file, location.name)


def _sentences(message: Message, language: str = "en") -> list[str]:
    if isinstance(message, Text):
        return [message.written()]
    return [message.form_for(number, language).written() for number in (1, SEVERAL)]


def _tag(stated: str) -> str:
    """Turns a name such as `German` into a code, and leaves a code as it is."""
    return stated if coded_language(stated) else named_language(stated) or stated


def _language_in_path(location: Location) -> str:
    """Finds the language of de.po, editor.de.po and de/LC_MESSAGES/editor.po."""
    path = PurePosixPath(location.name)
    if path.parent.name == "LC_MESSAGES":
        return path.parent.parent.name if coded_language(path.parent.parent.name.partition("@")[0]) else ""
    tag = path.name.split(".")[location.file_name.count(".") - 1]
    code = coded_language(tag.partition("@")[0])
    return tag if code and is_major(code) else ""
