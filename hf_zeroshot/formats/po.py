"""Reads and writes gettext's catalogues (.po) and templates (.pot)."""

import codecs
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Self

import polib

from hf_zeroshot.formats.document import (
    Conflict,
    Draft,
    Edit,
    KeyedDocument,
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
_STRING = r'"((?:[^"\\\r\n]|\\[^\r\n])*+)"'
# A keyword with all its strings, a comment, or a sign that is neither.
_TOKEN = re.compile(
    rf"(?P<obsolete>#~[ \t]*+)?(?P<keyword>msgctxt|msgid_plural|msgid|msgstr\[\d\]|msgstr)"
    rf"(?:\s*+(?:#~\s*+)?{_STRING})++|#[^\r\n]*+|(?P<stray>\S)"
)
_ESCAPE = re.compile(r"(?:\\[0-7]{1,3}|\\x[0-9A-Fa-f]{1,2})++|\\(.)")
_ESCAPED = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))
_CHARSET = re.compile(rb"Content-Type:[^\n]{0,80}?charset=([\w.-]+)", re.IGNORECASE)
_MAY_FOLLOW = {"msgctxt": ("",), "msgid": ("", "msgctxt"), "msgid_plural": ("msgid",), "msgstr": ("msgid",)}
_MAY_FOLLOW |= {f"msgstr[{n}]": ("msgid_plural", *(f"msgstr[{m}]" for m in range(10) if m != n)) for n in range(10)}
_ENGLISH_RULE = "nplurals=2; plural=n != 1;"
_CREDITS = re.compile(r"(?:.*\x04)?translator[-_]credits|(?:NAME|EMAIL) OF TRANSLATORS\x04.*")
_PRINTF_FLAGS = {"c-format", "objc-format", "python-format", "php-format", "javascript-format", "ruby-format"}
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
    strings: dict[str, str] = field(default_factory=dict)  # by keyword
    is_obsolete: bool = False

    @property
    def key(self) -> str:
        return "\x04".join(self.strings[keyword] for keyword in ("msgctxt", "msgid") if keyword in self.strings)


class Catalogue(KeyedDocument):
    """A .po or .pot file. A unit's key is gettext's own: its context, U+0004 and its msgid."""

    format = "po"
    suffixes = (".po", ".pot")
    is_bilingual = True

    def plural_rule(self, language: str) -> PluralRule:
        return gettext_rule(self._plural_forms(language))

    def _stated_encoding(self) -> str:
        stated = None if self.data.startswith(codecs.BOM_UTF8) else _CHARSET.search(self.data)
        name = stated[1].decode() if stated else "CHARSET"
        return "UTF-8" if name.upper() in ("CHARSET", "ASCII", "US-ASCII") else name

    def _read(self) -> Iterable[Unit]:
        entries = self._parsed()
        self._obsolete = {entry.key: entry for entry in entries if entry.is_obsolete}
        entries = [entry for entry in entries if not entry.is_obsolete]
        self._header = next((entry for entry in entries if not entry.key), None)
        self._header_lines = re.findall(".+", self._header.strings.get("msgstr", "")) if self._header else []
        self._fields = {_field_name(line): line.partition(":")[2].strip() for line in self._header_lines}
        self._is_template = self.name.lower().endswith(".pot")
        self.language = "" if self._is_template else self._fields.get("language", "")
        self._own_forms = self._stated_plural_forms()
        rule = gettext_rule(self._own_forms or _ENGLISH_RULE)
        self._entries = {self._unit(entry, rule): entry for entry in entries if entry.key}
        return self._entries

    def _parsed(self) -> list[_Entry]:
        entries, previous, line = [entry := _Entry(0)], "", 0
        for token in _TOKEN.finditer(self.text):
            keyword, line = token["keyword"] or "", self.line_at(token.start())
            if token["stray"]:
                raise malformed(self.name, line, "not a whole line of a .po file; check its keyword and its quotes")
            if previous.startswith("msgstr") and not keyword.startswith("msgstr"):
                entries.append(entry := _Entry(token.start()))
                previous = ""
            if entry.flags_start is None and (keyword or token[0].startswith(("#,", "#|"))):
                entry.flags_start = token.start()
            if token[0].startswith("#,"):
                entry.flags += re.findall(r"[^\s,]+", token[0][2:])
            if not keyword:
                continue
            if previous not in _MAY_FOLLOW[keyword]:
                cause = f"can't come after {previous}" if previous else "needs a msgid before it"
                raise malformed(self.name, line, f"{keyword} {cause}")
            if not previous.startswith("msgstr"):
                entry.msgstr_start = token.start()
            entry.line, entry.end, entry.is_obsolete = entry.line or line, token.end(), bool(token["obsolete"])
            entry.strings[keyword], previous = self._unescaped("".join(re.findall(_STRING, token[0])), line), keyword
        if previous and not previous.startswith("msgstr"):
            raise malformed(self.name, line, "the file ends before this entry's msgstr")
        return [entry for entry in entries if entry.strings]

    def _unescaped(self, string: str, line: int) -> str:
        def character(found: re.Match[str]) -> str:
            if found[1]:
                return _ESCAPED.get(found[1], found[1] if found[1] in "\\\"'?" else found[0])
            numbers = [int(code[1:], 16) if code[0] == "x" else int(code, 8) for code in found[0].split("\\")[1:]]
            try:
                return bytes(numbers).decode(self.encoding)
            except ValueError:
                raise malformed(self.name, line, f"the escapes {found[0]} are not {self.encoding}") from None

        return _ESCAPE.sub(character, string)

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
        texts = {keyword: Text(string) for keyword, string in entry.strings.items()}
        forms = {keyword[7:-1]: text for keyword, text in texts.items() if keyword.startswith("msgstr")}
        unit = Unit(entry.key, entry.line, texts["msgid"], context=entry.strings.get("msgctxt", ""))
        unit.source_language, unit.target_language = self._fields.get("x-source-language", ""), self.language
        unit.target = texts.get("msgstr") or Plural(forms, rule)
        if "msgid_plural" in texts:
            unit.source = Plural({"0": texts["msgid"], "1": texts["msgid_plural"]}, gettext_rule(_ENGLISH_RULE))
        if _CREDITS.fullmatch(entry.key):
            unit.state = State.LOCKED
        elif "fuzzy" in entry.flags and any(text.words for text in forms.values()):
            unit.state = State.DRAFT
        elif all(text.words for text in forms.values()):
            unit.state = State.FINISHED
        return unit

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

    def _msgstr(self, entry: _Entry, message: Text | Plural) -> str:
        def words(text: Text) -> str:
            ids = f"{entry.strings['msgid']} {entry.strings.get('msgid_plural', '')}"
            return text.words if _PRINTF_FLAGS.isdisjoint(entry.flags) else with_percent_signs_doubled(text.words, ids)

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
        new = {x.lower(): f"{x}: {value}" for x, value in wanted.items() if self._fields.get(x.lower()) != value}
        if not new:
            return
        lines = [new.pop(_field_name(line), line) for line in self._header_lines] + list(new.values())
        msgstr = self.newline.join(['msgstr ""', *(f'"{polib.escape(line)}\\n"' for line in lines)])
        if (header := self._header) is None:
            yield Edit(0, 0, self.newline.join(['msgid ""', msgstr, "", ""]))
            return
        if header.flags == ["fuzzy"] and (flags := _LINE.match(self.text, header.flags_start or 0)):
            yield Edit(flags.start(), flags.end(), "")
        yield Edit(header.msgstr_start, header.end, msgstr)

    def _edited(self, edits: Iterable[Edit]) -> bytes:
        try:
            return super()._edited(edits)
        except UnicodeEncodeError as error:
            # The catalogue's charset lacks a letter of the translation.
            return error.object.replace(f"charset={self.encoding}", "charset=UTF-8", 1).encode()

    def _additions(self, template: Self) -> Iterator[Edit | Conflict]:
        sources = {unit.key: unit.source for unit in self.units}
        copies = []
        for unit, entry in template._entries.items():
            if unit.key in sources:
                if sources[unit.key] != unit.source:
                    yield Conflict(unit.key.replace("\x04", ": "))
            # As msgmerge does. A second entry with the key would be an error.
            elif old := self._obsolete.get(unit.key):
                lines = re.sub(r"(?m)^#~(\|?) ?", lambda mark: "#| " if mark[1] else "", self.text[old.start : old.end])
                yield Edit(old.start, old.end, lines)
            else:
                copies.append(f"\n{template._untranslated(entry)}\n")
            sources.setdefault(unit.key, unit.source)
        if copies:
            yield self._appended("".join(copies))


def _field_name(line: str) -> str:
    return line.partition(":")[0].strip().lower()
