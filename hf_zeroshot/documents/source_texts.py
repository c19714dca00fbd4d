"""Chooses the text that each unit is translated from: its own, or its finished translation in another file."""

import logging
from dataclasses import dataclass
from pathlib import Path

from hf_zeroshot.documents.source_language import AUTO, language_in_name, main_language
from hf_zeroshot.documents.streams import Input
from hf_zeroshot.formats import format_of
from hf_zeroshot.formats.document import (
    Document,
    KeyedDocument,
    Message,
    State,
    Unit,
    is_blank,
    names_another_language,
    stated_code,
    texts_of,
)
from hf_zeroshot.formats.po import Catalogue
from hf_zeroshot.runtime.errors import UsageError

logger = logging.getLogger(__name__)

NEEDS_KEYS = "--source-from is for files with keys: PO, XLIFF, JSON, .properties and Android's strings."


@dataclass(frozen=True, slots=True)
class SourceText:
    message: Message
    language: str
    is_fallback: bool = False  # the unit's own text, used because the other file has none for it


class SourceTexts:
    """The texts of one document's units, and their languages.

    Args:
        document: The file to translate.
        path: Where it is, which may tell its language.
        language: `--from`. It names the language of `source_from`, unless that file names another.
        source_from: A file of the same format, whose finished translations are used where it has them.
    """

    def __init__(self, document: Document, path: Path | None, language: str | None, source_from: Path | None) -> None:
        self._document = document
        self.has_reference = False
        self._reference: dict[str, Message] = {}
        self._reference_language = ""
        if source_from:
            self._read_reference(source_from, language)
        elif language and self._holds_translations_into(language):
            self._take_reference(document, language)
        is_taken = self.has_reference and not names_another_language(self._reference_language, language or "")
        self._given = None if is_taken else language
        if isinstance(document, Catalogue):
            self._implied: str | None = "en"
        else:
            self._implied = (
                language_in_name(path, isinstance(document, KeyedDocument))
                if path and not document.is_bilingual
                else None
            )
        self._has_own_text = not (isinstance(document, Catalogue) and document.has_keys_for_ids)
        if not (self._has_own_text or self.has_reference or self._given):
            raise UsageError(
                f"The msgids of {document.name} look like keys. Name a catalogue with their text, as in --source-from "
                "en.po. If they are text, pass --from."
            )
        self._has_own_text |= not self.has_reference
        if not self.has_reference and not all(map(self._own_language, document.units)):
            raise UsageError(f"{document.name} does not name its language. Pass --from CODE, or --from auto.")
        if self._implied and not (self._given or document.is_bilingual):
            logger.info(f"Going by its name, {document.name} is in '{self._implied}'.")

    def detect_languages(self, languages: list[str]) -> None:
        """Settles, among the model's languages, those that were left to be detected."""
        if self._reference_language == AUTO:
            self._reference_language = _detected(list(self._reference.values()), languages)
        units = self._document.units
        is_needed = any(unit.key not in self._reference and not self._own_language(unit) for unit in units)
        if units and (self._given == AUTO or is_needed):
            self._given = _detected([unit.source for unit in units], languages)

    def of(self, unit: Unit, target: str) -> SourceText | None:
        """Returns the text to translate for a unit, which may be in `target` already."""
        if unit.state is State.FINISHED and not names_another_language(unit.target_language, target):
            return SourceText(unit.target, target)
        reference = self._reference.get(unit.key)
        if reference and type(reference) is type(unit.source):
            return SourceText(reference, self._reference_language)
        language = self._own_language(unit)
        return SourceText(unit.source, language, self.has_reference) if language and self._has_own_text else None

    def _own_language(self, unit: Unit) -> str | None:
        code = stated_code(unit.source_language)
        return self._given or (code.full if code else self._implied)

    def _holds_translations_into(self, language: str) -> bool:
        """Says whether `--from` names the language of the document's translations, and not that of its sources."""
        tags = {
            (u.source_language or "en", u.target_language) for u in self._document.units if u.state is State.FINISHED
        }
        return any(
            stated_code(target)
            and names_another_language(source, language)
            and not names_another_language(target, language)
            for source, target in tags
        )

    def _read_reference(self, path: Path, given: str | None) -> None:
        kind, source = type(self._document), Input(path)
        if not isinstance(self._document, KeyedDocument):
            raise UsageError(NEEDS_KEYS)
        if format_of(source.file_name) not in (kind, None):
            raise UsageError(f"--source-from {path} is not in the format of {self._document.name}. Name one that is.")
        reference = kind.read(source.buffered(), source.name)
        stated = (unit.target_language if kind.is_bilingual else unit.source_language for unit in reference.units)
        code = next(filter(None, map(stated_code, stated)), None)
        language = code.full if code else language_in_name(path, is_keyed=True) or given
        if not language:
            raise UsageError(f"{path} does not name its language. Pass --from CODE, or --from auto.")
        self._take_reference(reference, language)
        if self._document.units and not any(unit.key in self._reference for unit in self._document.units):
            raise UsageError(
                f"{path} has no finished translation for any entry of {self._document.name}. Check that both are of "
                "the same program."
            )

    def _take_reference(self, reference: Document, language: str) -> None:
        self.has_reference, self._reference_language = True, language
        for unit in reference.units:
            message = unit.target if reference.is_bilingual else unit.source
            if unit.state is (State.FINISHED if reference.is_bilingual else State.EMPTY) and not is_blank(message):
                self._reference[unit.key] = message


def _detected(messages: list[Message], languages: list[str]) -> str:
    language = main_language([text.words for message in messages for text in texts_of(message)], languages).language
    logger.info(f"Detected the language '{language}'.")
    return language
