"""Reads and writes gettext's catalogues (.po) and templates (.pot)."""

import codecs
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Self

import polib

from hf_zeroshot.formats.document import (
    OTHER_SOURCE,
    Conflict,
    Draft,
    Edit,
    KeyedDocument,
    Message,
    Plural,
    PluralRule,
    State,
    Text,
    Unit,
    gettext_rule,
    language_tag,
    malformed,
    names_another_language,
    plural_forms_header,
    with_percent_signs_doubled,
)

_LINE = re.compile(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]++")
_STRING = r'"((?:[^"\\]|\\.)*+)"\s*+'
_STATEMENT = re.compile(rf"(msgctxt|msgid_plural|msgid|msgstr\[\d\]|msgstr)?\s*+((?:{_STRING})++)")
_ESCAPE = re.compile(r"(?:\\[0-7]{1,3}|\\x[0-9A-Fa-f]{1,2})++|\\(.)")
_ESCAPED = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))
_CHARSET = re.compile(rb"Content-Type:[^\n]{0,80}?charset=([\w.-]+)", re.IGNORECASE)
_MAY_FOLLOW = {"msgctxt": ("",), "msgid": ("", "msgctxt"), "msgid_plural": ("msgid",), "msgstr": ("msgid",)}
_ENGLISH_RULE = "nplurals=2; plural=n != 1;"
_CREDITS = re.compile(r"(?:.*\x04)?translator[-_]credits|(?:NAME|EMAIL) OF TRANSLATORS\x04.*")
_PRINTF_FLAGS = {"c-format", "objc-format", "python-format", "php-format", "javascript-format", "ruby-format"}
_KEY = re.compile(r"[A-Za-z][\w-]*+(?:[.:/][\w-]++)++|[A-Za-z0-9]++(?:_++[A-Za-z0-9]++)++")
_UNSET = re.compile(r"|YEAR-MO-DA.*|FULL NAME.*|LANGUAGE <.*|ENCODING")


@dataclass(slots=True)
class _Entry:
    """Where an entry's parts lie. polib keeps no positions, and rewrites lines that it was not asked to change."""

    start: int
    line: int = 0
    end: int = 0  # before the last line break
    flags_start: int | None = None  # where its line of flags is, or would go
    msgstr_start: int = 0
    flags: list[str] = field(default_factory=list)
    strings: dict[str, list[str]] = field(default_factory=dict)  # still escaped, by keyword
    is_obsolete: bool = False


class Catalogue(KeyedDocument):
    """A .po or .pot file. A unit's key is gettext's own: its context, U+0004 and its msgid."""

    format = "po"
    suffixes = (".po", ".pot")
    is_bilingual = True

    @property
    def has_keys_for_ids(self) -> bool:
        """Whether the msgids are names such as `menu.file.open`, so that the source text is in another catalogue."""
        ids = [unit.key.rpartition("\x04")[2] for unit in self.units]
        return sum(bool(_KEY.fullmatch(msgid)) for msgid in ids) > max(1, len(ids) / 2)

    def plural_rule(self, language: str) -> PluralRule:
        return gettext_rule(self._plural_forms(language))

    def _stated_encoding(self) -> str:
        stated = None if self.data.startswith(codecs.BOM_UTF8) else _CHARSET.search(self.data)
        name = stated[1].decode() if stated else "CHARSET"
        return "UTF-8" if name.upper() in ("CHARSET", "ASCII", "US-ASCII") else name

    def _read(self) -> Iterator[Unit]:
        entries = list(self._parsed())
        self._obsolete = {self._key(entry): entry for entry in entries if entry.is_obsolete}
        entries = [entry for entry in entries if not entry.is_obsolete]
        self._header = next((entry for entry in entries if not self._key(entry)), None)
        lines = self._string(self._header, "msgstr").split("\n") if self._header else []
        self._fields = {name.strip().lower(): value.strip() for name, _, value in (x.partition(":") for x in lines)}
        self._is_template = self.name.lower().endswith(".pot")
        self.language = "" if self._is_template else self._fields.get("language", "")
        self._own_forms = self._stated_plural_forms()
        rule = gettext_rule(self._own_forms or _ENGLISH_RULE)
        self._entries = {self._unit(entry, rule): entry for entry in entries if self._key(entry)}
        yield from self._entries

    def _parsed(self) -> Iterator[_Entry]:
        entry, keyword, number = None, "", 0
        for number, found in enumerate(_LINE.finditer(self.text), 1):
            line = found[0].strip()
            is_obsolete = line.startswith("#~") and not line.startswith("#~|")
            if not (line := line[2:].lstrip() if is_obsolete else line):
                continue
            statement = None if line.startswith("#") else _STATEMENT.fullmatch(line)
            if not (statement or line.startswith("#") or is_obsolete):
                raise malformed(self.name, number, "not a whole line of a .po file; check its keyword and its quotes")
            if entry and keyword.startswith("msgstr") and (not statement or statement[1] in ("msgctxt", "msgid")):
                yield entry
                entry, keyword = None, ""
            entry = entry or _Entry(found.start())
            if entry.flags_start is None and (statement or line.startswith(("#,", "#|"))):
                entry.flags_start = found.start()
            if line.startswith("#,"):
                entry.flags += re.findall(r"[^\s,]+", line[2:])
            if not statement:
                continue
            if statement[1] or not keyword:
                self._check_order(keyword, statement[1] or "a string", entry, number)
                if not keyword.startswith("msgstr"):
                    entry.msgstr_start = found.start()
                keyword, entry.line, entry.is_obsolete = statement[1], entry.line or number, is_obsolete
            entry.strings.setdefault(keyword, []).extend(re.findall(_STRING, statement[2]))
            entry.end = found.start() + len(found[0].rstrip("\r\n"))
        if entry and keyword.startswith("msgstr"):
            yield entry
        elif keyword:
            raise malformed(self.name, number, "the file ends before this entry's msgstr")

    def _check_order(self, previous: str, keyword: str, entry: _Entry, line: int) -> None:
        if keyword.startswith("msgstr["):
            is_in_place = "msgid_plural" in entry.strings and keyword not in entry.strings
        else:
            is_in_place = previous in _MAY_FOLLOW.get(keyword, ())
        if not is_in_place:
            after = f"after {previous}" if previous else "before a msgid"
            raise malformed(self.name, line, f"{keyword} can't come {after}")

    def _string(self, entry: _Entry, keyword: str) -> str:
        def unescaped(found: re.Match[str]) -> str:
            if found[1]:
                return _ESCAPED.get(found[1], found[1] if found[1] in "\\\"'?" else found[0])
            numbers = [int(code[1:], 16) if code[0] == "x" else int(code, 8) for code in found[0].split("\\")[1:]]
            try:
                return bytes(numbers).decode(self.encoding)
            except ValueError:
                raise malformed(self.name, entry.line, f"the escapes {found[0]} are not {self.encoding}") from None

        return _ESCAPE.sub(unescaped, "".join(entry.strings.get(keyword, ())))

    def _key(self, entry: _Entry) -> str:
        return "\x04".join(self._string(entry, name) for name in ("msgctxt", "msgid") if name in entry.strings)

    def _stated_plural_forms(self) -> str:
        stated = self._fields.get("plural-forms", "")
        if not stated or "EXPRESSION" in stated or not self._header:
            return ""
        try:
            gettext_rule(stated)
        except ValueError as error:
            raise malformed(self.name, self._header.line, f"the header's Plural-Forms can't be read: {error}") from None
        return stated

    def _unit(self, entry: _Entry, rule: PluralRule) -> Unit:
        texts = {keyword: Text(self._string(entry, keyword)) for keyword in entry.strings}
        source: Message = texts["msgid"]
        if "msgstr" in texts:
            target: Message = texts["msgstr"]
            is_empty = not texts["msgstr"].words
        else:
            source = Plural({"0": texts["msgid"], "1": texts["msgid_plural"]}, gettext_rule(_ENGLISH_RULE))
            forms = {keyword[7:-1]: text for keyword, text in texts.items() if keyword.startswith("msgstr")}
            target, is_empty = Plural(forms, rule), not all(text.words for text in forms.values())
        key = self._key(entry)
        state = State.EMPTY if is_empty else State.DRAFT if "fuzzy" in entry.flags else State.FINISHED
        if is_empty and "fuzzy" in entry.flags and isinstance(target, Plural):
            state = State.DRAFT if any(text.words for text in target.forms.values()) else state
        state = State.LOCKED if _CREDITS.fullmatch(key) else state
        languages = self._fields.get("x-source-language", ""), self.language
        return Unit(key, entry.line, source, target, state, *languages, context=key.rpartition("\x04")[0])

    def _is_in(self, language: str) -> bool:
        """Says whether the header was written for that language. One that names none is taken to be."""
        held = self.units[0].target_language if self.units else self.language
        return not self._is_template and not names_another_language(held, language)

    def _plural_forms(self, language: str) -> str:
        if not (self._own_forms and self._is_in(language)):
            return plural_forms_header(language)
        # Some extractors write English's rule into a catalogue that has no language yet.
        is_new = not self.language and all(unit.state is not State.FINISHED for unit in self.units)
        is_default = is_new and gettext_rule(self._own_forms) == gettext_rule(_ENGLISH_RULE)
        return plural_forms_header(language) if is_default else self._own_forms

    def _template_edits(self, language: str) -> Iterator[Edit]:
        yield from self._header_edits(language)
        for entry in self._entries.values():
            yield Edit(entry.start, entry.end, self._untranslated(entry))
        for entry in self._obsolete.values():
            yield Edit(len(self.text[: entry.start].rstrip()), entry.end, "")

    def _untranslated(self, entry: _Entry) -> str:
        """Returns the entry without its translation, its translators' comments, and the marks of a fuzzy one."""
        lines = []
        for line in _LINE.findall(self.text, entry.start, entry.msgstr_start):
            line = re.sub(r",\s*fuzzy\b", "", line) if line.lstrip().startswith("#,") else line
            if not re.match(r"\s*#(?![.:,])", line):
                lines.append(line)
        empty = 'msgstr ""' if "msgstr" in entry.strings else f'msgstr[0] ""{self.newline}msgstr[1] ""'
        return "".join(lines) + empty

    def _edits(self, drafts: Mapping[Unit, Draft], language: str) -> Iterator[Edit]:
        yield from self._header_edits(language)
        for unit, draft in drafts.items():
            entry = self._entries[unit]
            comments = "".join(f"# hf-zeroshot: {' '.join(fault.split())}{self.newline}" for fault in draft.faults)
            yield Edit(entry.start, entry.start, comments)
            place = entry.flags_start or 0
            if "fuzzy" not in entry.flags and self.text.startswith("#,", place):
                yield Edit(place, place + 2, "#, fuzzy,")
            elif "fuzzy" not in entry.flags:
                yield Edit(place, place, f"#, fuzzy{self.newline}")
            yield Edit(entry.msgstr_start, entry.end, self._msgstr(entry, draft.message))

    def _msgstr(self, entry: _Entry, message: Message) -> str:
        def words(text: Text) -> str:
            if _PRINTF_FLAGS.isdisjoint(entry.flags):
                return text.words
            ids = " ".join(self._string(entry, keyword) for keyword in ("msgid", "msgid_plural"))
            return with_percent_signs_doubled(text.words, ids)

        if isinstance(message, Plural):
            written = polib.POEntry(msgstr_plural={int(name): words(text) for name, text in message.forms.items()})
        else:
            written = polib.POEntry(msgstr=words(message))
        return self._with_own_newlines(str(written).removeprefix('msgid ""\n').rstrip("\n"))

    def _header_edits(self, language: str) -> Iterator[Edit]:
        """Sets what a template leaves open, and what was for another language. Other lines stay as they are."""
        defaults = {
            "PO-Revision-Date": f"{datetime.now(UTC):%Y-%m-%d %H:%M%z}",
            "Last-Translator": "hf-zeroshot",
            "Language-Team": "none",
        }
        is_new = not (self.language and self._is_in(language))
        wanted = {
            name: value
            for name, value in defaults.items()
            if not self._is_in(language) or _UNSET.fullmatch(self._fields.get(name.lower(), "" if is_new else "-"))
        }
        if is_new:
            wanted["Language"] = language_tag(language).replace("-", "_")
            wanted |= {"MIME-Version": "1.0", "Content-Transfer-Encoding": "8bit"}
        if self.encoding == "UTF-8" and "utf-8" not in self._fields.get("content-type", "").lower():
            wanted["Content-Type"] = "text/plain; charset=UTF-8"
        if is_new or any(isinstance(unit.source, Plural) for unit in self.units):
            wanted["Plural-Forms"] = self._plural_forms(language)
        lines = {
            name.lower(): f'"{name}: {value}\\n"'
            for name, value in wanted.items()
            if self._fields.get(name.lower()) != value
        }
        header = self._header
        if header is None:
            yield Edit(0, 0, self.newline.join(['msgid ""', 'msgstr ""', *lines.values(), "", ""]))
        elif lines:
            if header.flags == ["fuzzy"] and (flags := _LINE.match(self.text, header.flags_start or 0)):
                yield Edit(flags.start(), flags.end(), "")
            kept = [lines.pop(name, "") or self.newline.join(strings) for name, strings in _header_fields(header)]
            yield Edit(header.msgstr_start, header.end, self.newline.join(['msgstr ""', *kept, *lines.values()]))

    def _encoded(self, text: str) -> bytes:
        try:
            return super()._encoded(text)
        except UnicodeEncodeError:
            # The catalogue's charset lacks a letter of the translation.
            return text.replace(f"charset={self.encoding}", "charset=UTF-8", 1).encode()

    def _additions(self, template: Self) -> Iterator[Edit | Conflict]:
        sources = {unit.key: unit.source for unit in self.units}
        copies = []
        for unit, entry in template._entries.items():
            if unit.key in sources:
                if type(sources[unit.key]) is not type(unit.source):
                    yield Conflict(unit.key.replace("\x04", ": "), OTHER_SOURCE)
            # As msgmerge does. A second entry with the key would be an error.
            elif old := self._obsolete.get(unit.key):
                lines = re.sub(r"(?m)^#~(\|?) ?", lambda mark: "#| " if mark[1] else "", self.text[old.start : old.end])
                yield Edit(old.start, old.end, lines)
            else:
                copies.append(f"\n{template._untranslated(entry)}\n")
            sources.setdefault(unit.key, unit.source)
        if copies:
            yield self._appended("".join(copies))


def _header_fields(header: _Entry) -> Iterator[tuple[str, list[str]]]:
    """Yields each field's name in lower case, with the quoted strings that hold it, one a line."""
    strings: list[str] = []
    pieces = [piece for string in header.strings["msgstr"] for piece in re.split(r"(?<=\\n)", string) if piece]
    for number, piece in enumerate(pieces, 1):
        is_unended = number == len(pieces) and not piece.endswith("\\n")
        strings.append(f'"{piece}\\n"' if is_unended else f'"{piece}"')
        if strings[-1].endswith('\\n"'):
            yield strings[0][1:].partition(":")[0].strip().lower(), strings
            strings = []
