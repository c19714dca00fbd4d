"""gettext's .po files."""

import gettext
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

import polib

from hf_zeroshot.data.readers.language_names import coded_language, is_major
from hf_zeroshot.data.readers.location import Location
from hf_zeroshot.data.readers.source import Doubt, Source, Wanted
from hf_zeroshot.data.readers.units import Side, open_units
from hf_zeroshot.runtime.errors import UsageError

# Not 2, which has a form of its own in Arabic and Slovene.
_SEVERAL = 3


def open_catalogue(location: Location, wanted: Wanted) -> Source:
    """Finished entries only. A context is not part of the text, and a plural entry gives two rows."""
    catalogue = _parsed(location)
    source = catalogue.metadata.get("X-Source-Language", "")
    source = source if coded_language(source) else "en"
    target = catalogue.metadata.get("Language") or _language_in_path(location)
    singular, plural = _plural_forms(catalogue, location.name)

    def units() -> Iterator[list[Side] | Doubt]:
        for entry in catalogue:
            texts = [(entry.msgid, entry.msgstr)]
            if entry.msgid_plural:
                forms = entry.msgstr_plural
                texts = [(entry.msgid, forms.get(singular, "")), (entry.msgid_plural, forms.get(plural, ""))]
            texts = [] if entry.obsolete else [pair for pair in texts if all(map(str.strip, pair))]
            if texts and "fuzzy" in entry.flags:
                yield Doubt(f"line {entry.linenum}", "a translation marked fuzzy is left out.")
            else:
                yield from ([Side("msgid", source, msgid), Side("msgstr", target, msgstr)] for msgid, msgstr in texts)

    return open_units(location.name, location.version, units, wanted)


def _parsed(location: Location) -> polib.POFile:
    # polib would end a line at U+2028, and take the last character of a cut line for its quote.
    lines = [" ".join(line.splitlines()).strip() for line in location.lines()]
    for number, line in enumerate(lines, 1):
        if line and not line.startswith("#") and not re.fullmatch(r'[^"]*"(?:[^"\\]|\\.)*+"', line):
            raise UsageError(f"{location.name}, line {number}: not a whole line of a .po file. Check its quotes.")
    try:
        return polib.pofile("\n".join(lines) + "\n", encoding="utf-8")
    except OSError as error:
        raise UsageError(f"{location.name} is not a valid .po file: {error}. Correct it there.") from None


def _language_in_path(location: Location) -> str:
    """As in de.po, editor.de.po and de/LC_MESSAGES/editor.po."""
    path = PurePosixPath(location.name)
    if path.parent.name == "LC_MESSAGES":
        return coded_language(path.parent.parent.name) or ""
    code = coded_language(path.name.split(".")[location.file_name.count(".") - 1])
    return code if code and is_major(code) else ""


def _plural_forms(catalogue: polib.POFile, origin: str) -> tuple[int, int]:
    """Which msgstr is for one thing, and which for several."""
    rule = re.search(r"\bplural\s*=([^;]+)", catalogue.metadata.get("Plural-Forms", ""))
    # A template leaves the rule to be filled in.
    if rule is None or rule[1].strip() == "EXPRESSION":
        return 0, 1
    try:
        form = gettext.c2py(rule[1].strip())
        return form(1), form(_SEVERAL)
    except (ValueError, ZeroDivisionError) as error:
        raise UsageError(f"{origin} has a Plural-Forms that can't be read: {error}. Correct it there.") from None
