"""Translates a file, of lines or of some format, and writes it once for each language."""

import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.languages import parse_code
from hf_zeroshot.common.progress import progress_bar
from hf_zeroshot.decoding.text_translator import Translation
from hf_zeroshot.documents.job import Input, Job, Output, TranslateRequest, json_line, write_now
from hf_zeroshot.documents.messages import MessageTranslator, TranslatedMessage, is_same, is_unclosed
from hf_zeroshot.formats import format_of
from hf_zeroshot.formats.document import (
    NO_TEXT,
    Document,
    Draft,
    KeyedDocument,
    Message,
    Plural,
    State,
    Unit,
    is_blank,
    names_another_language,
    stated_code,
    texts_of,
)
from hf_zeroshot.formats.po import Catalogue
from hf_zeroshot.readers.source import text_lines
from hf_zeroshot.text.checks import FAULTS
from hf_zeroshot.text.identification import can_identify, identify_language, other_language, rank_languages
from hf_zeroshot.text.segments import LINE_BREAKS

logger = logging.getLogger(__name__)


# Finds out what language a text is in: from its file's name, or from the text itself.

AUTO = "auto"
_SAMPLE_TEXTS = 50
_QUALIFIERS = r"(?:[-_](?:[A-Z][a-z]{3}|r?[A-Z]{2}|\d{3})){0,2}(?:@[a-z]+)?"
# Nearly any three letters are some language's code, as `app`, `doc` and `run` are. So are a few common names.
_TAG = rf"(?!(?:in|my|to)$)(?:[a-z]{{2}}|q[a-t][a-z]|[a-z]{{3}}(?=_[A-Z][a-z]{{3}})){_QUALIFIERS}"
_SUFFIX = re.compile(rf"\.([a-z]{{2,3}}{_QUALIFIERS})$")
_STEM = re.compile(rf"^({_TAG})$")
_BUNDLE = re.compile(rf"[_-]({_TAG})$")
_ANDROID_FOLDER = re.compile(rf"^values-([a-z]{{2}}{_QUALIFIERS}|b\+[\w+]+)$")


@dataclass(frozen=True)
class Detection:
    """The likeliest language of a text, and its probability. That is 0 where the text gives no evidence."""

    language: str
    probability: float


def language_in_name(path: Path, is_keyed: bool = False) -> str | None:
    """Finds the language in `de.json`, `film.de.srt`, `test.de`, `de/common.json` or `values-de/strings.xml`.

    Args:
        path: The file's.
        is_keyed: Whether it is a localisation file, whose name may end as `messages_de.properties` does.
    """
    folder = path.parent.parent if path.parent.name == "LC_MESSAGES" else path.parent
    found = [
        None if is_keyed else _SUFFIX.search(path.name),
        _SUFFIX.search(path.stem),
        _STEM.search(path.stem),
        _BUNDLE.search(path.stem) if is_keyed else None,
        _STEM.search(folder.name) or _ANDROID_FOLDER.search(folder.name),
    ]
    codes = (parse_code(match[1]) for match in found if match)
    is_likely = re.compile("[a-z]{2}|q[a-t][a-z]").fullmatch
    return next((code.full for code in codes if code and (is_likely(code.base) or code.script)), None)


def main_language(texts: Sequence[str], languages: Sequence[str]) -> Detection:
    """Detects the language of texts that have one, among the model's, from a sample of the longest."""
    unknown = [language for language in languages if not can_identify(language)]
    if len(unknown) == len(languages):
        listed = ", ".join(languages) or "none that it lists"
        raise UsageError(f"This model's languages ({listed}) can't be detected. Name the source language.")
    sample = " ".join(text[:200] for text in sorted(texts, key=len, reverse=True)[:_SAMPLE_TEXTS])
    ranked = rank_languages(sample, languages)
    if not ranked:
        return Detection(languages[0], 0.0)
    # The language that a model was tuned for is often too small for the identifier.
    if len(unknown) == 1 and identify_language(sample, languages) is None:
        return Detection(unknown[0], 0.0)
    return Detection(*ranked[0])


def each_language(texts: Sequence[str], languages: Sequence[str]) -> list[Detection]:
    """Detects each text's language. A short text says little, so it can only get one that the others clearly show."""
    main = main_language(texts, languages)
    others = {other_language(text, main.language, languages) for text in texts}
    shown = [main.language, *(language for language in languages if language in others)]
    if len(shown) == 1:
        return [main] * len(texts)
    rankings = (rank_languages(text, shown) for text in texts)
    return [Detection(*ranked[0]) if ranked else Detection(main.language, 0.0) for ranked in rankings]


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


# Chooses the file that a language's translations go into, and its units that need one. A person's are never chosen.


@dataclass(frozen=True)
class Plan:
    """What is to be written for one language."""

    base: Document
    originals: dict[Unit, Unit]  # for each unit of `base` that needs a translation, the input's unit
    is_template: bool = False  # the base is another language's file, so none of its translations is kept


def plan_for(document: Document, existing: KeyedDocument | None, target: str, has_reference: bool) -> Plan:
    """Plans to fill in the existing output, after copying in the entries that it lacks, or else a copy of the input.

    Args:
        document: The input.
        existing: The output, if it exists.
        target: The language wanted.
        has_reference: Whether the text comes from finished translations. Only then may a file that holds another
            language's serve as a template.
    """
    if existing and isinstance(document, KeyedDocument):
        _refuse_other_language(existing, target, "Choose another --output.")
        base = existing.with_entries_of(document)
        theirs = {unit.key: unit for unit in document.units}
        if base.is_bilingual:
            return _plan(base, {unit: theirs.get(unit.key, unit) for unit in _units_for(base, target)})
        kept = {unit.key for unit in existing.units if not is_blank(unit.source)}
        return _plan(
            base, {unit: theirs[unit.key] for unit in base.units if unit.key in theirs and unit.key not in kept}
        )
    if units := _units_for(document, target):
        return _plan(document, {unit: unit for unit in units})
    if not has_reference and any(unit.state in (State.FINISHED, State.DRAFT) for unit in document.units):
        advice = f"To translate from its translations, pass --source-from {document.name}."
        _refuse_other_language(document, target, f"Name the template or the '{target}' file instead. {advice}")
    return Plan(document, {unit: unit for unit in document.units if _has_text(unit)}, is_template=True)


def _plan(base: Document, originals: dict[Unit, Unit]) -> Plan:
    return Plan(base, {unit: old for unit, old in originals.items() if unit.state is State.EMPTY and _has_text(old)})


def _has_text(unit: Unit) -> bool:
    return unit.state is not State.LOCKED and not is_blank(unit.source)


def _units_for(document: Document, target: str) -> list[Unit]:
    """Leaves out the units that are for another language, since an XLIFF file may have several."""
    return [unit for unit in document.units if not names_another_language(unit.target_language, target)]


def _refuse_other_language(document: Document, target: str, advice: str) -> None:
    if document.units and not _units_for(document, target):
        raise UsageError(f"{document.name} is for '{document.units[0].target_language}', not '{target}'. {advice}")


# Translates plain text, with one line out for each line in.

# Lines are sorted by length within a block, so memory does not grow with the file.
_BLOCK_LINES = 4096
_BLOCK_CHARACTERS = 1_000_000
_MOST_MESSAGE_LINES = 200
# Only a line feed ends a line here. Written out again, the others would be more lines to some readers.
_STRAY_BREAK = re.compile(f"[{LINE_BREAKS}]")


class LinesJob(Job):
    """Works through the input in blocks. A pipe or a terminal gets an answer to whatever it has sent so far."""

    def __init__(self, source: Input, request: TranslateRequest) -> None:
        super().__init__(source, request)
        if request.source_from:
            raise UsageError(NEEDS_KEYS)
        language = request.source or (language_in_name(source.path) if source.path else None)
        if not language:
            raise UsageError(f"{source.name} does not name its language. Pass --from CODE, or --from auto.")
        if not request.source:
            logger.info(f"Going by its name, {source.name} is in '{language}'.")
        self._language = language
        for output in self.outputs.values():
            output.refuse_replacing(self.input, self.request.overwrite)

    def run(self, translator: MessageTranslator) -> None:
        source = self._language
        for target in self.outputs:
            translator.check(target if source == AUTO else source, target)
        translator.check_glossary(translator.languages if source == AUTO else [source], self.outputs)
        is_typed = self.input.path is None and sys.stdin.isatty()
        with ExitStack() as stack, progress_bar("Translating", unit="lines", shown=not is_typed) as bar:
            files = {target: stack.enter_context(output.writing()) for target, output in self.outputs.items()}
            for block in _blocks(self.input):
                detected = each_language(block, translator.languages) if source == AUTO else []
                for target, file in files.items():
                    sources = [None if is_same(guess.language, target) else guess.language for guess in detected]
                    translations = translator.translate_texts(block, sources or [source] * len(block), target)
                    lines = list(_lines_of(block, translations))
                    self.faults[target].add(lines)
                    write = json_line if self.request.as_json else lambda line: f"{line.text}\n"
                    write_now(file, "".join(map(write, lines)).encode())
                bar.update(len(lines))


def _blocks(source: Input) -> Iterator[list[str]]:
    block, characters, number = [], 0, 0
    for text in _texts(source):
        block.append(text)
        characters, number = characters + len(text), number + text.count("\n") + 1
        is_awaited = source.is_pipe and number >= source.line_breaks
        if is_awaited or len(block) == _BLOCK_LINES or characters >= _BLOCK_CHARACTERS:
            yield block
            block, characters = [], 0
    if block:
        yield block


def _texts(source: Input) -> Iterator[str]:
    """Yields each line, but the lines of one ICU message together."""
    held: list[str] = []
    depth = 0
    for raw in text_lines(source.buffered(), source.name):
        line = _STRAY_BREAK.sub(" ", raw.rstrip("\r\n"))
        if not held and not is_unclosed(line):
            yield line if line.strip() else ""
            continue
        held.append(line)
        depth += line.count("{") - line.count("}")
        if depth <= 0 or len(held) == _MOST_MESSAGE_LINES:
            yield from ["\n".join(held)] if depth <= 0 else held
            held, depth = [], 0
    yield from held


def _lines_of(texts: Sequence[str], translations: Sequence[Translation]) -> Iterator[Translation]:
    """Cuts each translation into as many lines as its text has. Added plural branches share the last one's line."""
    for text, translation in zip(texts, translations, strict=True):
        count, lines = text.count("\n") + 1, _STRAY_BREAK.split(translation.text)
        if count == len(lines) == 1:
            yield translation
            continue
        while len(lines) > count:
            joined = max(0, len(lines) - (3 if count > 2 else 2))
            lines[joined : joined + 2] = [f"{lines[joined]} {lines[joined + 1].lstrip()}"]
        lines[-1:-1] = [""] * (count - len(lines))
        yield replace(translation, text=lines[0])
        yield from (replace(translation, text=line, faults=frozenset()) for line in lines[1:])


# Translates a file of some format, and writes it once for each language.


class FileJob(Job):
    """Fills in a copy of the input or, where the output exists and has keys, the output itself."""

    def __init__(self, source: Input, request: TranslateRequest, kind: type[Document]) -> None:
        super().__init__(source, request)
        self._kind = kind
        document = kind.read(source.buffered(), source.name)
        self._texts = SourceTexts(document, source.path, request.source, request.source_from)
        self._plans = {
            target: plan_for(document, self._existing(output), target, self._texts.has_reference)
            for target, output in self.outputs.items()
        }

    def _existing(self, output: Output) -> KeyedDocument | None:
        """Reads an output that is to be filled in, and refuses one that may not be replaced."""
        path, kind = output.path, self._kind
        if path and format_of(path.name) not in (kind, format_of(self.input.file_name), None):
            raise UsageError(f"--output {path} names another format than that of {self.input.name}. Change its suffix.")
        # A bilingual file may be filled in where it lies.
        if (
            path
            and output.exists
            and issubclass(kind, KeyedDocument)
            and (kind.is_bilingual or not self.input.is_at(path))
        ):
            try:
                with path.open("rb") as file:
                    return kind.read(file, str(path))
            except UsageError as error:
                if not self.request.overwrite:
                    raise UsageError(f"{error} To replace the file and not fill it in, pass --overwrite.") from None
        output.refuse_replacing(self.input, self.request.overwrite)
        return None

    def run(self, translator: MessageTranslator) -> None:
        self._texts.detect_languages(translator.languages)
        # Every language is checked before any is written.
        texts = {target: self._source_texts(plan, target, translator) for target, plan in self._plans.items()}
        translator.check_glossary({text.language for each in texts.values() for text in each.values()}, texts)
        for target, plan in self._plans.items():
            messages = [text.message for text in texts[target].values()]
            sources = [None if is_same(text.language, target) else text.language for text in texts[target].values()]
            rule, title = plan.base.plural_rule(target), f"Translating into {target}"
            results = translator.translate(messages, sources, target, rule, title)
            self._write(plan, target, dict(zip(texts[target], results, strict=True)))
            self._report(plan, target, texts[target])

    def _source_texts(self, plan: Plan, target: str, translator: MessageTranslator) -> dict[Unit, SourceText]:
        """Leaves out the entries that `--source-from` lacks, if the model can't read them and they may stay empty."""
        texts = {unit: text for unit, old in plan.originals.items() if (text := self._texts.of(old, target))}
        translator.check(target, target)
        for language in {text.language for text in texts.values() if not (text.is_fallback and plan.base.is_bilingual)}:
            translator.check(language, target)
        can_translate = cache(translator.can_translate)
        return {unit: text for unit, text in texts.items() if can_translate(text.language, target)}

    def _write(self, plan: Plan, target: str, results: dict[Unit, TranslatedMessage]) -> None:
        drafts = {unit: Draft(_emptied(unit.target)) for unit in plan.originals} if plan.is_template else {}
        for unit, result in results.items():
            faults = [f"{name}: {reason}." for name, reason in FAULTS.items() if name in result.translation.faults]
            drafts[unit] = Draft(result.message if plan.is_template else _completed(unit, result.message), faults)
        data, output = plan.base.filled(drafts, target), self.outputs[target]
        is_unchanged = output.path and output.exists and output.path.read_bytes() == data
        if not is_unchanged and (output.path or not self.request.as_json):
            with output.writing() as file:
                write_now(file, data)
        lines = [plan.originals[unit].line for unit in results]
        translations = [result.translation for result in results.values()]
        self.faults[target].add(translations, lines)
        if self.request.as_json:
            objects = (json_line(each, line=line, to=target) for each, line in zip(translations, lines, strict=True))
            write_now(sys.stdout.buffer, "".join(objects).encode(errors="backslashreplace"))

    def _report(self, plan: Plan, target: str, texts: dict[Unit, SourceText]) -> None:
        name, left = self.outputs[target].path or target, len(plan.originals) - len(texts)
        fallbacks = sum(text.is_fallback for text in texts.values())
        own = f", {fallbacks:,} of them from their own source text" if fallbacks else ""
        logger.info(f"{name}: translated {len(texts):,} of {len(plan.base.units):,} units{own}.")
        if left:
            logger.warning(f"{name}: {left:,} units stay empty, as they have no text that the model reads.")


def _emptied(message: Message) -> Message:
    return Plural(dict.fromkeys(message.forms, NO_TEXT)) if isinstance(message, Plural) else NO_TEXT


def _completed(unit: Unit, message: Message) -> Message:
    """Keeps the plural forms that a person has begun to fill in."""
    if isinstance(message, Plural) and isinstance(unit.target, Plural):
        return Plural({**message.forms, **{name: text for name, text in unit.target.forms.items() if text.words}})
    return message
