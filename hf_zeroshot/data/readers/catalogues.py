"""Localisation files as corpora: gettext's catalogues, and files of one language whose messages are paired by key."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from xml.etree.ElementTree import ParseError

from hf_zeroshot.data.readers.language_names import coded_language, is_major, named_language
from hf_zeroshot.data.readers.location import Location
from hf_zeroshot.data.readers.source import Doubt, Source, Wanted
from hf_zeroshot.data.readers.units import Side, open_units
from hf_zeroshot.data.readers.xml_formats import root_tag
from hf_zeroshot.formats import format_of
from hf_zeroshot.formats.document import Document, Message, State, is_blank
from hf_zeroshot.formats.inline_codes import Text
from hf_zeroshot.formats.plurals import SEVERAL
from hf_zeroshot.formats.po import Catalogue
from hf_zeroshot.runtime.errors import UsageError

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
