"""Defines what every format has in common: units with their inline codes and plurals, and how to write them back."""

import gettext
import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache, cached_property
from itertools import count, pairwise
from typing import IO, ClassVar, Self

import langcodes
import regex
from babel import Locale, localedata
from babel.messages.plurals import get_plural

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.languages import MACROLANGUAGE_OF, LanguageCode, parse_code
from hf_zeroshot.text.spans import PRINTF, UNSPACED

MAX_FILE_BYTES = 200_000_000
MAX_DEPTH = 100
TAG = re.compile(r"(</?g\d{1,9}>|<x\d{1,9}/>)")
# Chinese and Japanese are wrapped between any two signs, so their lines join without a space.
_UNSPACED_END = regex.compile(rf"[{UNSPACED}、。，！？]")
_KEY = re.compile(r"[A-Za-z][\w-]*+(?:[.:/][\w-]++)++|[A-Za-z0-9]++(?:_++[A-Za-z0-9]++)++")
_SPACE_BACKWARDS = regex.compile(r"(?r)[ \t\r\n]*+")
_PERCENT = regex.compile(f"{PRINTF.pattern}|%")


@dataclass(frozen=True, slots=True)
class Text:
    """Words with `<g1>…</g1>` for markup that encloses some of them, and `<x1/>` for markup that stands alone."""

    words: str
    codes: Mapping[str, str] = field(default_factory=dict)  # the file's own markup for each tag

    def written(self, escape: Callable[[str], str] = str) -> str:
        """Returns the words, escaped, with each tag's markup in its place.

        A tag may repeat, as in a plural's branches. If one was lost or pairs cross, all the markup follows the words,
        so the file stays valid whatever they are.
        """
        parts = TAG.split(self.words) if self.codes else [self.words]
        tags = [part for part in parts if part in self.codes]
        if set(tags) != set(self.codes) or not _are_nested(tags):
            parts = [*(part for part in parts if part not in self.codes), *self.codes]
        return "".join(self.codes[part] if part in self.codes else escape(part) for part in parts)


def _are_nested(tags: Iterable[str]) -> bool:
    unclosed = []
    for tag in tags:
        if tag.startswith("<g"):
            unclosed.append(tag.replace("<", "</"))
        elif tag.startswith("</") and not (unclosed and unclosed.pop() == tag):
            return False
    return not unclosed


class TextBuilder:
    """Collects words and markup in order. An opening or closing code without a partner stands alone."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._closings: dict[int, int | None] = {}  # for the place of each code but a closing one, its partner's
        self._unclosed: list[tuple[str, int]] = []

    def words(self, words: str) -> None:
        self._parts.append(words)

    def code(self, markup: str) -> None:
        self._closings[len(self._parts)] = None
        self._parts.append(markup)

    def opening(self, markup: str, name: str) -> None:
        self._unclosed.append((name, len(self._parts)))
        self.code(markup)

    def closing(self, markup: str, name: str) -> None:
        """Closes the last code that was opened under that name. Those opened since then stand alone."""
        # The bound keeps the time linear where tags such as <br> never close.
        for depth, (opened, place) in enumerate(reversed(self._unclosed[-100:]), 1):
            if opened == name:
                del self._unclosed[-depth:]
                self._closings[place] = len(self._parts)
                return self._parts.append(markup)
        self.code(markup)

    def text(self) -> Text:
        """Returns what was collected. The tags are numbered past any that the words hold themselves."""
        taken = max((int(tag.strip("</gx>")) for tag in TAG.findall("".join(self._parts))), default=0)
        pairs, singles, tags = count(taken + 1), count(taken + 1), {}
        for place, closing in self._closings.items():
            tags[place] = f"<g{next(pairs)}>" if closing else f"<x{next(singles)}/>"
            if closing:
                tags[closing] = tags[place].replace("<", "</")
        words = "".join(tags.get(place, part) for place, part in enumerate(self._parts))
        return Text(words, {tags[place]: self._parts[place] for place in sorted(tags)})


def with_percent_signs_doubled(translation: str, source: str) -> str:
    """Keeps a format string valid, by doubling each `%` that does not start one of the source's placeholders."""
    placeholders = {"%%", *(found[0] for found in PRINTF.finditer(source))}
    return _PERCENT.sub(lambda found: found[0] if found[0] in placeholders else f"%{found[0]}", translation)


def unwrapped(text: str) -> str:
    """Joins hard-wrapped lines."""
    lines = [line.strip(" \t") for line in re.split(r"\r\n?|\n", text)]
    gaps = ["" if _UNSPACED_END.match(a[-1:]) and _UNSPACED_END.match(b) else " " for a, b in pairwise(lines)]
    return "".join(line + gap for line, gap in zip(lines, [*gaps, ""], strict=True))


# Each form's name, with examples of the whole numbers that take it. A form for fractions has none.
PluralRule = Mapping[str, Sequence[int]]

CATEGORIES = ("zero", "one", "two", "few", "many", "other")
# Not 2, which has a form of its own in Arabic and Slovene.
SEVERAL = 3
_EXAMPLES = (*range(201), 1_000_000)
_MOST_FORMS = 10


@dataclass(frozen=True, slots=True)
class Plural:
    """A message's forms, by their CLDR categories or, where the file has a rule of its own, by that rule's names."""

    forms: Mapping[str, Text]
    rule: PluralRule | None = None

    def form_for(self, number: int | None, language: str) -> Text:
        """Returns the form that a number takes in the message's language. None stands for a fraction."""
        rule = self.rule or cldr_rule(language)
        name = next((name for name, numbers in rule.items() if number in numbers), "other")
        if self.rule and name == "other":
            name = list(rule)[-1]
        return self.forms.get(name) or self.forms.get("other") or Text("")


@cache
def cldr_rule(language: str, ordinal: bool = False) -> PluralRule:
    """Returns the language's plural or ordinal categories. A language that CLDR lacks gets those of English."""
    locale = _locale(language)
    category = locale.ordinal_form if ordinal else locale.plural_form
    names = [name for name in CATEGORIES if name in category.tags or name == "other"]
    return {name: [number for number in _EXAMPLES if category(number) == name] for name in names}


def plural_forms_header(language: str) -> str:
    """Returns the value of a catalogue's Plural-Forms for the language."""
    return get_plural(_locale(language)).plural_forms


@cache
def gettext_rule(header: str) -> PluralRule:
    """Returns the rule in a catalogue's Plural-Forms, with each msgstr's index as its name.

    Raises:
        ValueError: The header can't be read.
    """
    forms, formula = re.search(r"nplurals\s*=\s*(\d+)", header), re.search(r"\bplural\s*=([^;]+)", header)
    if not (forms and formula and 0 < int(forms[1]) <= _MOST_FORMS):
        raise ValueError(f"it needs nplurals, from 1 to {_MOST_FORMS}, and plural")
    try:
        index = dict(zip(_EXAMPLES, map(gettext.c2py(formula[1].strip()), _EXAMPLES), strict=True))
    except ZeroDivisionError as error:
        raise ValueError(error) from None
    return {str(form): [number for number in _EXAMPLES if index[number] == form] for form in range(int(forms[1]))}


def _locale(language: str) -> Locale:
    code = parse_code(language)
    for name in (f"{code.base}_{code.region}", code.base) if code else ():
        if localedata.exists(name):
            return Locale.parse(name)
    return Locale("en")


Message = Text | Plural
NO_TEXT = Text("")


class State(Enum):
    """How far a unit's translation is."""

    EMPTY = auto()
    DRAFT = auto()  # there is one, which nobody has approved
    FINISHED = auto()
    LOCKED = auto()  # the unit is not to be translated


@dataclass(eq=False, slots=True)
class Unit:
    """One message of a file. In a format that holds one language, the message is `source`."""

    key: str  # the same in every language's file
    line: int
    source: Message
    target: Message = NO_TEXT
    state: State = State.EMPTY
    source_language: str = ""  # as the file spells it; empty where it does not say
    target_language: str = ""
    context: str = ""  # what tells it from other units with the same source
    is_remark: bool = False  # it describes a message, and no user reads it


@dataclass(frozen=True, slots=True)
class Draft:
    """A translation for a unit, and a sentence for each fault that was found in it."""

    message: Message
    faults: Sequence[str] = ()

    @property
    def text(self) -> Text:
        """The translation of a unit that is no plural."""
        return texts_of(self.message)[0]


@dataclass(frozen=True, slots=True)
class Edit:
    """Text to put in place of a stretch of the file. An empty stretch makes it an insertion."""

    start: int
    end: int
    text: str


@dataclass(frozen=True, slots=True)
class Conflict:
    """An entry that two files both have, in shapes that can't be matched. It is left as it is."""

    key: str
    cause: str = "entries whose source has changed are left; delete them to have them translated again"


def spliced(text: str, edits: Iterable[Edit]) -> str:
    """Applies edits that don't overlap. Insertions at one place keep their order."""
    parts, position = [], 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        parts += [text[position : edit.start], edit.text]
        position = edit.end
    return "".join([*parts, text[position:]])


def space_before(text: str, offset: int) -> str:
    return _SPACE_BACKWARDS.match(text, 0, offset)[0]


def is_blank(message: Message) -> bool:
    """Says whether no form of the message has any text."""
    return not any(text.words.strip() for text in texts_of(message))


def texts_of(message: Message) -> list[Text]:
    return list(message.forms.values()) if isinstance(message, Plural) else [message]


@cache
def stated_code(stated: str) -> LanguageCode | None:
    """Parses what a file says its language is, which in a catalogue may be a name such as `German`."""
    try:
        return parse_code(stated) or parse_code(str(langcodes.find(stated, "en")))
    except LookupError:
        return None


def names_another_language(stated: str, language: str, by_region: bool = True) -> bool:
    """Says whether a file's language is known to differ from this one: `pt-PT` does from `pt-BR`, and not from `pt`."""
    own, other = stated_code(stated), parse_code(language)
    if not (own and other):
        return False
    if by_region and own.variety and other.variety and own.variety != other.variety:
        return True
    # Files say `nb` where a model says `no`, and `qu` where it says `quy`.
    return MACROLANGUAGE_OF.get(own.plain, own.plain) != MACROLANGUAGE_OF.get(other.plain, other.plain)


def language_tag(language: str) -> str:
    """Spells a code as files do, whatever the model calls it: `deu_Latn` is `de`, and `pt_BR` is `pt-BR`."""
    code = parse_code(language)
    if code is None:
        return language
    return str(code) if code.variety else code.plain.replace("_", "-")


def malformed(name: str, line: int, cause: str, fix: str = "Correct it there") -> UsageError:
    return UsageError(f"{name}, line {line}: {cause}. {fix}.")


class Document(ABC):
    """A file that has been read. Subclasses find its units, and say which edits write translations in.

    Args:
        data: The file's bytes.
        name: What messages call it.
    """

    format: ClassVar[str]  # its name for `--format`
    suffixes: ClassVar[tuple[str, ...]]
    is_bilingual: ClassVar[bool] = False  # a translation stands beside its source, and not in its place
    language = ""  # that of its translations, or of its only text, as the file spells it

    def __init__(self, data: bytes, name: str) -> None:
        self.data, self.name = data, name
        self.encoding = self._stated_encoding()
        try:
            text = data.decode(self.encoding)
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise malformed(name, line, f"this is not {self.encoding} text", f"Save it as {self.encoding}") from None
        except LookupError:
            raise UsageError(f"{name} is in the unknown encoding '{self.encoding}'. Save it as UTF-8.") from None
        self.text = text.removeprefix("\ufeff")
        self._byte_order_mark = text[: len(text) - len(self.text)]
        if "\0" in self.text:
            raise malformed(name, self.line_at(self.text.index("\0")), "this is not text", "Save it as UTF-8")
        self.newline = found[0] if (found := re.search(r"\r\n?|\n", self.text)) else "\n"
        self.skipped_lines: set[int] = set()  # those with prose that is in no unit
        self.units = list(self._read())

    @classmethod
    def read(cls, file: IO[bytes], name: str) -> Self:
        """Reads an open file, unless it is over the limit."""
        data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise UsageError(f"{name} is over {MAX_FILE_BYTES // 10**6} MB. Split it into smaller files.")
        return cls(data, name)

    @property
    def has_keys_for_ids(self) -> bool:
        """Whether the sources are names such as `menu.file.open`, whose text is in another file's translations."""
        ids = [unit.key.rpartition("\x04")[2] for unit in self.units if self.is_bilingual]
        return sum(bool(_KEY.fullmatch(name)) for name in ids) > max(1, len(ids) / 2)

    def plural_rule(self, language: str) -> PluralRule:
        """Returns the forms that a plural translated into the language must have in this file."""
        return cldr_rule(language)

    def as_template(self, language: str) -> Self:
        """Returns the file as that of a new language starts: labelled so, and without what belongs to another."""
        return self._changed(list(self._template_edits(language)))

    def filled(self, drafts: Mapping[Unit, Draft], language: str) -> bytes:
        """Returns the file with translations into `language` for some of its units. All else keeps its bytes."""
        if not self.is_bilingual:
            drafts = {unit: draft for unit, draft in drafts.items() if draft.message != unit.source}
        return self._edited(self._edits(drafts, language)) if drafts else self.data

    def line_at(self, offset: int) -> int:
        return bisect_left(self._line_ends, offset) + 1

    @cached_property
    def _line_ends(self) -> list[int]:
        return [found.end() - 1 for found in re.finditer(r"\r\n?|\n", self.text)]

    def _malformed(self, offset: int, cause: str) -> UsageError:
        return malformed(self.name, self.line_at(offset), cause)

    def _stated_encoding(self) -> str:
        return "UTF-8"

    def _template_edits(self, language: str) -> Iterable[Edit]:
        return ()

    def _changed(self, edits: Sequence[Edit]) -> Self:
        return type(self)(self._edited(edits), self.name) if edits else self

    def _edited(self, edits: Iterable[Edit]) -> bytes:
        return (self._byte_order_mark + spliced(self.text, edits)).encode(self.encoding)

    def _with_own_newlines(self, text: str) -> str:
        return re.sub(r"\r\n?|\n", self.newline, text)

    def _appended(self, text: str) -> Edit:
        """Adds lines at the end, where the last line may lack its line break."""
        is_open = self.text and not self.text.endswith(("\n", "\r"))
        return Edit(len(self.text), len(self.text), self._with_own_newlines("\n" + text if is_open else text))

    @abstractmethod
    def _read(self) -> Iterable[Unit]:
        """Finds the units, in order, and notes where each one lies."""

    @abstractmethod
    def _edits(self, drafts: Mapping[Unit, Draft], language: str) -> Iterable[Edit]:
        """Returns the edits that write the drafts in."""


class KeyedDocument(Document):
    """A file whose units have names, by which they are found in the files of other languages."""

    def with_entries_of(self, template: Self) -> tuple[Self, list[Conflict]]:
        """Returns this file with a copy of each entry that only `template` has, and the entries that don't match."""
        found = list(self._additions(template))
        edits = [each for each in found if isinstance(each, Edit)]
        return self._changed(edits), [each for each in found if isinstance(each, Conflict)]

    @abstractmethod
    def _additions(self, template: Self) -> Iterable[Edit | Conflict]:
        """Returns the edits that copy in the template's other entries."""
