"""What every format has in common: units to translate, and a way to write translations in without moving the rest."""

import codecs
import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property
from typing import IO, ClassVar, Self

import langcodes

from hf_zeroshot.formats.inline_codes import Text
from hf_zeroshot.formats.plurals import Plural, PluralRule, cldr_rule
from hf_zeroshot.languages.codes import LanguageCode, parse_code
from hf_zeroshot.runtime.errors import UsageError

MAX_FILE_BYTES = 200_000_000
MAX_DEPTH = 100
NO_TEXT = Text("")

Message = Text | Plural


class State(Enum):
    """How far a unit's translation is."""

    EMPTY = auto()
    DRAFT = auto()  # there is one, which nobody has approved
    FINISHED = auto()
    LOCKED = auto()  # the unit is not to be translated


@dataclass(frozen=True, eq=False, slots=True)
class Unit:
    """One message of a file. In a format that holds one language, the message is `source`."""

    key: str  # the same in every language's file
    line: int
    source: Message
    target: Message = NO_TEXT
    state: State = State.EMPTY
    source_language: str = ""  # as the file spells it; empty where it does not say
    target_language: str = ""


@dataclass(frozen=True, slots=True)
class Draft:
    """A translation for a unit, and a sentence for each fault that was found in it."""

    message: Message
    faults: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Edit:
    """Text to put in place of a stretch of the file. An empty stretch makes it an insertion."""

    start: int
    end: int
    text: str


def spliced(text: str, edits: Iterable[Edit]) -> str:
    """Applies edits that don't overlap. Insertions at one place keep their order."""
    parts, position = [], 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        parts += [text[position : edit.start], edit.text]
        position = edit.end
    return "".join([*parts, text[position:]])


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


def names_another_language(stated: str, language: str) -> bool:
    """Says whether a file's language differs from this one in more than its region. An unknown one does not."""
    own, other = stated_code(stated), parse_code(language)
    return bool(own and other and own.plain != other.plain)


def language_tag(language: str) -> str:
    """Spells a code as files do, whatever the model calls it: `deu_Latn` is `de`, and `pt_BR` is `pt-BR`."""
    code = parse_code(language)
    if code is None:
        return language
    return str(code) if code.variety else code.plain.replace("_", "-")


def malformed(name: str, line: int, cause: str) -> UsageError:
    return UsageError(f"{name}, line {line}: {cause}. Correct it there.")


class Document(ABC):
    """A file that has been read. Subclasses find its units, and say which edits write translations in.

    Args:
        data: The file's bytes.
        name: What messages call it.
    """

    format: ClassVar[str]  # its name for `--format`
    suffixes: ClassVar[tuple[str, ...]]
    is_bilingual: ClassVar[bool] = False  # a translation stands beside its source, and not in its place

    def __init__(self, data: bytes, name: str) -> None:
        self.data, self.name = data, name
        self.encoding = self._stated_encoding()
        try:
            text = data.decode(self.encoding)
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise UsageError(
                f"{name}, line {line}: this is not {self.encoding} text. Save the file as {self.encoding}."
            ) from None
        except LookupError:
            raise UsageError(f"{name} is in the unknown encoding '{self.encoding}'. Save it as UTF-8.") from None
        self.text = text.removeprefix("\ufeff")
        self._byte_order_mark = text[: len(text) - len(self.text)]
        if "\0" in self.text:
            raise UsageError(
                f"{name}, line {self.line_at(self.text.index(chr(0)))}: this is not text. Save it as UTF-8."
            )
        self.newline = found[0] if (found := re.search(r"\r\n?|\n", self.text)) else "\n"
        self.units = list(self._read())

    @classmethod
    def read(cls, file: IO[bytes], name: str) -> Self:
        """Reads an open file, unless it is over the limit."""
        data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise UsageError(f"{name} is over {MAX_FILE_BYTES // 10**6} MB. Split it into smaller files.")
        return cls(data, name)

    def plural_rule(self, language: str) -> PluralRule:
        """Returns the forms that a plural translated into the language must have in this file."""
        return cldr_rule(language)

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

    def _stated_encoding(self) -> str:
        return "UTF-8"

    def _edited(self, edits: Iterable[Edit]) -> bytes:
        return self._encoded(spliced(self.text, edits))

    def _encoded(self, text: str) -> bytes:
        return codecs.encode(self._byte_order_mark + text, self.encoding)

    def _with_own_newlines(self, text: str) -> str:
        return re.sub(r"\r\n?|\n", self.newline, text)

    def _appended(self, text: str) -> Edit:
        """Adds lines at the end, where the last line may lack its line break."""
        is_open = self.text and not self.text.endswith(("\n", "\r"))
        return Edit(len(self.text), len(self.text), self._with_own_newlines("\n" + text if is_open else text))

    @abstractmethod
    def _read(self) -> Iterator[Unit]:
        """Finds the units, in order, and notes where each one lies."""

    @abstractmethod
    def _edits(self, drafts: Mapping[Unit, Draft], language: str) -> Iterable[Edit]:
        """Returns the edits that write the drafts in."""


class KeyedDocument(Document):
    """A file whose units have names, by which they are found in the files of other languages."""

    def with_entries_of(self, template: Self) -> Self:
        """Returns this file with a copy of each entry that only `template` has."""
        edits = list(self._additions(template))
        return type(self)(self._edited(edits), self.name) if edits else self

    @abstractmethod
    def _additions(self, template: Self) -> Iterable[Edit]:
        """Returns the edits that copy in the template's other entries."""
