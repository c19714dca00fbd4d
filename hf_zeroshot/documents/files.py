"""Translates a file, of lines or of some format, and writes it once for each language."""

import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import cast

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.languages import base_language, parse_code
from hf_zeroshot.common.progress import progress_bar
from hf_zeroshot.common.sources import text_lines
from hf_zeroshot.decoding.text_translator import Translation
from hf_zeroshot.documents.job import Input, Job, Output, TranslateRequest, json_line, write_now
from hf_zeroshot.documents.messages import MessageTranslator, TranslatedMessage, has_prose, is_same, is_unclosed
from hf_zeroshot.formats import FORMATS, format_of
from hf_zeroshot.formats.document import (
    CATEGORIES,
    Conflict,
    Document,
    Draft,
    KeyedDocument,
    Message,
    Plural,
    State,
    Text,
    Unit,
    cldr_rule,
    is_blank,
    names_another_language,
    stated_code,
    texts_of,
)
from hf_zeroshot.formats.po import Catalogue
from hf_zeroshot.readers.names import language_in_name
from hf_zeroshot.text.checks import FAULTS
from hf_zeroshot.text.identification import AUTO, each_language, likelier_language, main_language, other_language
from hf_zeroshot.text.segments import LINE_BREAKS
from hf_zeroshot.text.spans import is_prose, placeholders

logger = logging.getLogger(__name__)

_NEEDS_KEYS = "--source-from is for files with keys: PO, XLIFF, JSON, ARB, .properties and Android's strings."
_TEXT_SUFFIX = re.compile(r"te?xt|src|tgt|ref|hyp|source|target|in|out|tok|train|dev|devtest|valid|test|\d+")
_CODE = re.compile(r"[a-z]{2}(?:[-_][A-Z]\w+)?")
_SAMPLE_TEXTS = 50
_MOST_EQUAL_WORDS = 4  # such as `OK` and `Menu`
# i18next gives each plural form a key, as in `files_one`, and Rails an object.
_FORM_KEY = re.compile(f"(.+[_.])({'|'.join(CATEGORIES)})")
_MOST_MESSAGE_LINES = 200
# Only a line feed ends a line here. Written out again, the others would be more lines to some readers.
_STRAY_BREAK = re.compile(f"[{LINE_BREAKS}]")


def open_job(source: Input, request: TranslateRequest, format_name: str | None = None) -> Job:
    """Returns the job for the named format, or else for the input's suffix. Only a text file is taken for lines."""
    if kind := FORMATS.get(format_name) if format_name else format_of(source.file_name):
        return FileJob(source, request, kind)
    _, dot, suffix = source.file_name.rpartition(".")
    if request.source and request.source != AUTO:
        is_language = base_language(suffix) == base_language(request.source)
    else:
        # Qt's `.ts` is far commoner than text in Tsonga.
        is_language = suffix != "ts" and bool(language_in_name(Path(f"text.{suffix}")))
    if dot and not (format_name or is_language or _TEXT_SUFFIX.fullmatch(suffix)):
        raise UsageError(
            f"{source.name} is in none of the formats ({', '.join(FORMATS)}), so its keys and code would be translated "
            "too. Convert it to one of them, or pass --format lines if it is plain text."
        )
    return LinesJob(source, request)


def _sample(messages: Iterable[Message]) -> str:
    """Joins the starts of the longest texts, which say most about their language. One word says nothing."""
    texts = sorted((text.words for message in messages for text in texts_of(message)), key=len, reverse=True)
    sample = " ".join(text[:200] for text in islice(filter(is_prose, texts), _SAMPLE_TEXTS))
    return "" if sample.isascii() and len(sample.split()) < 2 else sample


def _confirmed(guess: str | None, name: object, messages: Iterable[Message]) -> str:
    """Returns a guess at a file's language, unless its text says otherwise: `docs/hr/` may not mean Croatian."""
    if not guess:
        raise UsageError(f"{name} does not name its language. Pass --from CODE, or --from auto.")
    if other := likelier_language(_sample(messages), guess):
        raise UsageError(f"{name} would be taken for '{guess}', but its text looks like '{other}'. Pass --from CODE.")
    logger.info(f"Taking {name} to be in '{guess}'.")
    return guess


def _held_language(messages: Iterable[Message], path: Path | None, target: str, source: str | None) -> str | None:
    """Finds the language of translations that their file does not label, if its name or their text tells."""
    places = (path, path.with_name("strings")) if path else ()
    named = [language for place in places if (language := language_in_name(place, is_keyed=True))]
    if not all(names_another_language(language, target) for language in named):
        return target
    sample, source = _sample(messages), source if source and source != AUTO else "en"
    if named:
        return other_language(sample, named[0], [target]) or named[0]
    return other_language(sample, target, [source]) or other_language(sample, source, [target])


def _label_translations(document: Document, path: Path | None, target: str, source: str | None) -> None:
    """Sets the language of a bilingual file's translations, where it names none."""
    units = [unit for unit in document.units if not stated_code(unit.target_language)]
    if document.is_bilingual and units:
        held = [unit.target for unit in units if _has_translation(unit)]
        language = _held_language(held, path, target, source)
        for unit in units:
            unit.target_language = language or ""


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
        self._reference: dict[str, Message] = {}
        self._reference_language = ""
        if source_from:
            self._read_reference(source_from, language)
        elif language and self._holds_translations_into(language):
            self._reference, self._reference_language = _finished(document), language
        self.has_reference = bool(self._reference_language)
        is_other = names_another_language(self._reference_language, language or "", by_region=False)
        self._given = language if is_other or not self.has_reference else None
        if document.has_keys_for_ids and not (self.has_reference or language):
            raise UsageError(
                f"The sources in {document.name} look like keys. Name a file with their text, as in --source-from "
                f"en{document.suffixes[0]}. If they are text, pass --from."
            )
        self._has_own_text = not (document.has_keys_for_ids and self.has_reference)
        stated = None if document.is_bilingual else stated_code(document.language)
        self._implied = stated.full if stated else None
        if self._has_own_text and not all(map(self.own, document.units)):
            guess = "en" if isinstance(document, Catalogue) else None
            if path and not document.is_bilingual:
                guess = language_in_name(path, isinstance(document, KeyedDocument))
            if guess or not self.has_reference:
                self._implied = _confirmed(guess, document.name, (x.source for x in document.units if _has_text(x)))

    def detect_languages(self, languages: list[str]) -> None:
        """Settles the languages that were left to be detected. `languages` are those that the model reads."""
        if self._reference_language == AUTO:
            self._reference_language = _detected(self._reference.values(), languages)
        units = [unit for unit in self._document.units if _has_text(unit)]
        is_needed = self._has_own_text and any(unit.key not in self._reference and not self.own(unit) for unit in units)
        if units and (self._given == AUTO or is_needed):
            self._given = _detected((unit.source for unit in units), languages)

    def of(self, unit: Unit, target: str) -> SourceText | None:
        """Returns the text to translate for a unit, which may be in `target` already."""
        is_translated = unit.state is State.FINISHED and _has_translation(unit)
        if is_translated and not names_another_language(unit.target_language, target):
            return SourceText(unit.target, target)
        reference = self._reference.get(unit.key)
        if reference and type(reference) is type(unit.source):
            return SourceText(reference, self._reference_language)
        return self.own(unit)

    def own(self, unit: Unit) -> SourceText | None:
        """Returns the unit's own text, unless it is only a key or its language is unknown."""
        code = stated_code(unit.source_language)
        language = self._given or (code.full if code else self._implied)
        return SourceText(unit.source, language, self.has_reference) if language and self._has_own_text else None

    def _holds_translations_into(self, language: str) -> bool:
        """Says whether `--from` names the language of the document's translations, and not that of its sources."""
        differs = partial(names_another_language, language=language, by_region=False)
        finished = (x for x in self._document.units if x.state is State.FINISHED and stated_code(x.target_language))
        return any(differs(x.source_language or "en") and not differs(x.target_language) for x in finished)

    def _read_reference(self, path: Path, given: str | None) -> None:
        kind, source = type(self._document), Input(path)
        if not isinstance(self._document, KeyedDocument):
            raise UsageError(_NEEDS_KEYS)
        if format_of(source.file_name) not in (kind, None):
            raise UsageError(f"--source-from {path} is not in the format of {self._document.name}. Name one that is.")
        reference = source.read_as(kind)
        self._reference = texts = _finished(reference)
        named = language_in_name(path, is_keyed=True)
        if code := stated_code(reference.language):
            self._reference_language = code.full
        elif given and (not named or other_language(_sample(texts.values()), named, ["en", given])):
            self._reference_language = given
        else:
            self._reference_language = named if named and given else _confirmed(named, path, texts.values())
        if not kind.is_bilingual:
            conflicts = cast(KeyedDocument, reference).with_entries_of(self._document)[1]
            self._reference = {key: text for key, text in texts.items() if not _is_within(key, conflicts)}
        if self._document.units and not any(unit.key in self._reference for unit in self._document.units):
            raise UsageError(
                f"{path} has no finished translation for any entry of {self._document.name}. Check that both are of "
                "the same program."
            )


def _finished(document: Document) -> dict[str, Message]:
    """Returns a bilingual file's finished translations, or another file's texts, by key."""
    if document.is_bilingual:
        return {x.key: x.target for x in document.units if x.state is State.FINISHED and not is_blank(x.target)}
    return {unit.key: unit.source for unit in document.units if _has_text(unit)}


def _detected(messages: Iterable[Message], languages: list[str]) -> str:
    texts = [text.words for message in filter(has_prose, messages) for text in texts_of(message)]
    language = main_language(texts, languages).language
    logger.info(f"Detected the language '{language}'.")
    return language


@dataclass(frozen=True)
class Plan:
    """The file that one language's translations go into, and its units that need one. A person's never do."""

    base: Document
    originals: dict[Unit, Unit]  # for each unit of `base` that needs a translation, the input's unit
    conflicts: Sequence[Conflict] = ()
    kept: dict[Unit, Message] = field(default_factory=dict)  # the translation that it has for each of the input's units


def plan_for(document: Document, existing: KeyedDocument | None, target: str, has_reference: bool) -> Plan:
    """Plans to fill in the existing output, after copying in the entries that it lacks, or else a copy of the input.

    Args:
        document: The input.
        existing: The output, if it exists.
        target: The language wanted.
        has_reference: Whether the text comes from finished translations. Only then may a file that holds another
            language's be the template of a new one.
    """
    is_for_target = document.is_bilingual and _units_for(document, target)
    base = template = document if is_for_target else document.as_template(target)
    conflicts: list[Conflict] = []
    if existing and isinstance(template, KeyedDocument):
        base, conflicts = existing.with_entries_of(template)
    elif (held := next(filter(_has_translation, document.units), None)) and not (is_for_target or has_reference):
        raise UsageError(
            f"{document.name} is for '{held.target_language}', not '{target}'. Name the template or the '{target}' "
            f"file instead. To translate from its translations, pass --source-from {document.name}."
        )
    theirs = {unit.key: unit for unit in document.units if _has_text(unit)}
    if base.is_bilingual:
        originals = {x: x if base is document else theirs.get(x.key, x) for x in _units_for(base, target)}
    else:
        conflicts = [x for x in conflicts if any(_is_within(key, [x]) for key in theirs)]
        theirs |= _plural_keys(base, theirs, has_reference)
        originals = {x: theirs[x.key] for x in base.units if x.key in theirs and not _is_within(x.key, conflicts)}
        _mark_translated(base, existing.units if existing else [], target)
    needed = {unit: old for unit, old in originals.items() if unit.state is State.EMPTY and _has_text(old)}
    if isinstance(base, Catalogue) and base.language:  # where no translation is finished by mistake
        return Plan(base, needed, conflicts)
    kept = {old: unit.target for unit, old in originals.items() if unit.state is State.FINISHED}
    return Plan(base, needed, conflicts, kept)


def _mark_translated(base: Document, existing: Iterable[Unit], target: str) -> None:
    """Gives each unit of a file of one language the text that it had before, as a bilingual file's unit has."""
    held = {unit.key: unit.source for unit in existing}
    for unit in base.units:
        if unit.state is State.EMPTY and unit.key in held:
            unit.target = held[unit.key]
            lacks_form = isinstance(unit.target, Plural) and _needed_forms(target) - unit.target.forms.keys()
            if not lacks_form and all(text.words for text in texts_of(unit.target)):
                unit.state = State.FINISHED


def _needed_forms(language: str) -> set[str]:
    """Returns the plural categories of everyday numbers. People seldom write those of fractions and millions."""
    return {name for name, numbers in cldr_rule(language).items() if numbers and min(numbers) < 1000}


def _plural_keys(base: Document, units: dict[str, Unit], has_reference: bool) -> dict[str, Unit]:
    """Gives the whole plural to each key such as `files_few` that the source lacks, or has only without the count."""
    plurals = {}
    for key in filter(None, (_FORM_KEY.fullmatch(unit.key) for unit in base.units)):
        forms = {x: texts_of(units[key[1] + x].source)[0] for x in CATEGORIES if key[1] + x in units}
        counts = {name: len(placeholders(text.words)) for name, text in forms.items()}
        lacks_count = key[2] == "one" and not has_reference and counts.get("one", 0) < counts.get("other", 0)
        if "other" in forms and (key[2] not in forms or lacks_count):
            plurals[key[0]] = replace(units[f"{key[1]}other"], key=key[0], source=Plural(forms))
    return plurals


def _has_text(unit: Unit) -> bool:
    return unit.state is not State.LOCKED and not unit.is_remark and not is_blank(unit.source)


def _has_translation(unit: Unit) -> bool:
    return unit.state in (State.FINISHED, State.DRAFT) and unit.target != unit.source


def _is_within(key: str, conflicts: Sequence[Conflict]) -> bool:
    return any(not x.key or key == x.key or key.startswith((f"{x.key}.", f"{x.key}/")) for x in conflicts)


def _units_for(document: Document, target: str) -> list[Unit]:
    """Leaves out the units that are for another language, since an XLIFF file may have several."""
    return [unit for unit in document.units if not names_another_language(unit.target_language, target)]


class LinesJob(Job):
    """Works through the input in blocks. A pipe or a terminal gets an answer to whatever it has sent so far."""

    def __init__(self, source: Input, request: TranslateRequest) -> None:
        super().__init__(source, request)
        if request.source_from:
            raise UsageError(_NEEDS_KEYS)
        self._blocks = _blocks(source)
        guess = language_in_name(source.path) if source.path else None
        first = list(islice(self._blocks, 1)) if guess and not (request.source or source.is_pipe) else []
        self._language = request.source or _confirmed(guess, source.name, map(Text, chain(*first)))
        self._blocks = chain(first, self._blocks)
        for output in self.outputs.values():
            if (kind := format_of(output.file_name)) and issubclass(kind, KeyedDocument) and not request.as_json:
                raise UsageError(f"Lines can't be written to {output.path}. Pass --format {kind.format}, or rename it.")
            output.refuse_replacing(source, request.overwrite)

    def run(self, translator: MessageTranslator) -> None:
        source = self._language
        for target in self.outputs:
            translator.check(target if source == AUTO else source, target)
        translator.check_glossary(translator.sources if source == AUTO else [source], self.outputs)
        is_typed = self.input.path is None and sys.stdin.isatty()
        with ExitStack() as stack, progress_bar("Translating", unit="lines", shown=not is_typed) as bar:
            files = {target: stack.enter_context(output.writing()) for target, output in self.outputs.items()}
            for block in self._blocks:
                detected = each_language(block, translator.sources) if source == AUTO else []
                for target, file in files.items():
                    if detected:
                        translations = _from_detected(translator, block, [x.language for x in detected], target)
                    else:
                        translations = translator.translate_texts(block, [source] * len(block), target)
                    lines = list(_lines_of(block, translations))
                    self.faults[target].add(lines)
                    written = (json_line(line) if self.request.as_json else f"{line.text}\n" for line in lines)
                    write_now(file, "".join(written).encode())
                bar.update(len(lines))


def _from_detected(
    translator: MessageTranslator, texts: Sequence[str], languages: Sequence[str], target: str
) -> list[Translation]:
    """Leaves the texts that are in the target language, and those in one that the model can't read, with a fault."""
    foreign = {x for x in set(languages) if not (is_same(x, target) or translator.can_translate(x, target))}
    sources = [None if language in foreign or is_same(language, target) else language for language in languages]
    return [
        Translation(each.text, frozenset({"foreign"}), 0.0) if language in foreign and each.text else each
        for each, language in zip(translator.translate_texts(texts, sources, target), languages, strict=True)
    ]


def _blocks(source: Input) -> Iterator[list[str]]:
    """Yields the lines that have arrived, a block at a time. The lines of one ICU message are one text."""
    with source.open() as file:
        lines = (_STRAY_BREAK.sub(" ", line.rstrip("\r\n")) for line in text_lines(file, source.name))
        while arrived := file.peek():
            block = iter(list(islice(lines, arrived.count(b"\n", 0, -1) + 1)))
            yield [text for line in block for text in _whole_message(line, chain(block, lines))]


def _whole_message(first: str, following: Iterator[str]) -> list[str]:
    """Joins a line that opens an ICU message with the lines up to its end. If it has none, they stay apart."""
    if not is_unclosed(first):
        return [first if first.strip() else ""]
    held, depth = [], 0
    for line in islice(chain([first], following), _MOST_MESSAGE_LINES):
        held.append(line)
        depth += line.count("{") - line.count("}")
        if depth <= 0:
            return ["\n".join(held)]
    return held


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


class FileJob(Job):
    """Fills in a copy of the input or, where the output exists and has keys, the output itself."""

    def __init__(self, source: Input, request: TranslateRequest, kind: type[Document]) -> None:
        super().__init__(source, request)
        self._document = document = source.read_as(kind)
        _label_translations(document, source.path, request.targets[0], request.source)
        is_unlabelled = any(_has_translation(x) and not x.target_language for x in document.units)
        if is_unlabelled and not all(source.is_at(output.path) for output in self.outputs.values()):
            raise UsageError(f"{document.name} does not name the language of its translations. State it in the file.")
        roots = {unit.key.partition(".")[0] if "." in unit.key else "" for unit in document.units}
        if kind.format == "json" and "en" in roots and all(map(parse_code, roots)):
            raise UsageError(f"{document.name} has languages for keys. Give each language a file without that level.")
        self._texts = SourceTexts(document, source.path, request.source, request.source_from)
        self._plans = {
            target: plan_for(document, self._existing(output, target), target, self._texts.has_reference)
            for target, output in self.outputs.items()
        }

    def _existing(self, output: Output, target: str) -> KeyedDocument | None:
        """Reads an output that is to be filled in, and refuses one that may not be replaced."""
        path, kind = output.path, type(self._document)
        if format_of(output.file_name) not in (kind, format_of(self.input.file_name), None):
            raise UsageError(f"--output {path} names another format than that of {self.input.name}. Change its suffix.")
        # A bilingual file may be filled in where it lies.
        is_input = self.input.is_at(path) and not kind.is_bilingual
        if not (path and output.exists and issubclass(kind, KeyedDocument)) or is_input:
            output.refuse_replacing(self.input, self.request.overwrite)
            # With no text to check a guess against, a name counts if it is all code, or a sibling's of a keyed input.
            own = self.input.path if issubclass(kind, KeyedDocument) else None
            if path and (_CODE.fullmatch(path.stem) or (own and (path.name == own.name or path.parent == own.parent))):
                _refuse_other_language(path, _held_language([], path, target, None), target)
            return None
        try:
            existing = Input(path).read_as(kind)
        except UsageError as error:
            raise UsageError(f"{error} The file may hold translations, so it is never replaced.") from None
        if kind.is_bilingual:
            _label_translations(existing, path, target, self.request.source)
            stated = existing.units[0].target_language if existing.units else existing.language
            held = None if _units_for(existing, target) else stated
        else:
            sources = {unit.key: unit.source for unit in self._document.units}
            texts = [unit.source for unit in existing.units if _has_text(unit) and unit.source != sources.get(unit.key)]
            locale = existing.language if kind.format == "arb" else None
            held = locale or _held_language(texts, path, target, self.request.source)
        _refuse_other_language(path, held, target)
        return existing

    def run(self, translator: MessageTranslator) -> None:
        self._texts.detect_languages(translator.sources)
        # Every language is checked before any is written.
        texts = {target: self._source_texts(plan, target, translator) for target, plan in self._plans.items()}
        owns = (self._texts.own(old) for plan in self._plans.values() for old in plan.originals.values())
        used = chain(filter(None, owns), *(each.values() for each in texts.values()))
        translator.check_glossary({text.language for text in used}, texts)
        for target, plan in self._plans.items():
            messages = [text.message for text in texts[target].values()]
            prose = {unit: text for unit, text in texts[target].items() if has_prose(text.message)}
            sources = [
                text.language if unit in prose and not is_same(text.language, target) else None
                for unit, text in texts[target].items()
            ]
            rule, title = plan.base.plural_rule(target), f"Translating into {target}"
            results = translator.translate(messages, sources, target, rule, title)
            self._write(plan, target, dict(zip(texts[target], results, strict=True)))
            self._report(plan, target, texts[target], list(prose.values()))

    def _source_texts(self, plan: Plan, target: str, translator: MessageTranslator) -> dict[Unit, SourceText]:
        """Leaves out the entries that `--source-from` lacks, if the model can't read them and they may stay empty."""
        texts, rule = {}, plan.base.plural_rule(target)
        for unit, old in plan.originals.items():
            text, own = self._texts.of(old, target), self._texts.own(old)
            if own and (known := translator.recall(own.message, old.context, own.language, target, rule)):
                text = SourceText(known, target)
            elif text and own and text != own and text.language != target:
                # A glossary's terms may be only in the language of the unit's own text.
                has_terms = [translator.has_terms(each.message, each.language, target) for each in (own, text)]
                text = own if has_terms == [True, False] else text
            if text:
                texts[unit] = text
        translator.check(target, target)
        for language in {text.language for text in texts.values() if not (text.is_fallback and plan.base.is_bilingual)}:
            translator.check(language, target)
        can_translate = cache(translator.can_translate)
        return {unit: text for unit, text in texts.items() if can_translate(text.language, target)}

    def _write(self, plan: Plan, target: str, results: dict[Unit, TranslatedMessage]) -> None:
        drafts = {}
        for unit, result in results.items():
            faults = [f"{name}: {reason}." for name, reason in FAULTS.items() if name in result.translation.faults]
            drafts[unit] = Draft(_completed(unit, result.message), faults)
        data, output = plan.base.filled(drafts, target), self.outputs[target]
        if not output.holds(data) and (output.path or not self.request.as_json):
            with output.writing() as file:
                write_now(file, data)
        lines = [plan.originals[unit].line for unit in results]
        translations = [result.translation for result in results.values()]
        self.faults[target].add(translations, lines)
        if self.request.as_json:
            objects = (json_line(each, line=line, to=target) for each, line in zip(translations, lines, strict=True))
            write_now(sys.stdout.buffer, "".join(objects).encode(errors="backslashreplace"))

    def _report(self, plan: Plan, target: str, texts: dict[Unit, SourceText], prose: list[SourceText]) -> None:
        name = self.outputs[target].path or target
        total = sum(not unit.is_remark for unit in plan.base.units)
        report = f"{name}: translated {len(prose):,} of {total:,} units"
        if fallbacks := sum(text.is_fallback for text in prose):
            report += f", {fallbacks:,} of them from their own source text"
        if len(prose) < len(texts):
            report += f", and copied {len(texts) - len(prose):,} that are not prose"
        logger.info(f"{report}.")

        unread = [old.line for unit, old in plan.originals.items() if unit not in texts]
        self._note_left(name, "entries stay empty, as the model can read no text for these lines", unread)
        skipped = sorted(self._document.skipped_lines)
        self._note_left(self.input.name, "text in HTML, titles or front matter is left, on these lines", skipped)
        for cause in dict.fromkeys(conflict.cause for conflict in plan.conflicts):
            self._note_left(name, cause, [repr(x.key) for x in plan.conflicts if x.cause == cause])
        copies = [old.line for old in self._copies(plan, target)]
        self._note_left(name, "entries only repeat these lines of the source; empty them to be translated", copies)
        self._note_left(name, f"plurals lack a key that '{target}' needs; add it", _missing_plural_keys(plan, target))
        if other := other_language(_sample(plan.kept.values()), target):
            sources = {text.language for old in plan.kept if (text := self._texts.of(old, target))}
            if all(names_another_language(source, other) for source in sources):
                self._left.append(f"{name}: the translations that it had look like '{other}', not '{target}'.")

    def _copies(self, plan: Plan, target: str) -> list[Unit]:
        """Finds the source's text where it passes for a translation. A few names and short words are rightly equal."""
        copies = {}
        for old, kept in plan.kept.items():
            own = self._texts.own(old) if kept == old.source else None
            if own and names_another_language(own.language, target, by_region=False) and has_prose(kept):
                copies[old] = own.language
        if len(copies) == len(plan.kept) > 1 or len(copies) > max(_MOST_EQUAL_WORDS, len(plan.kept) / 2):
            return list(copies)
        return [old for old, x in copies.items() if other_language(_sample([old.source]), target, [x])]


def _refuse_other_language(path: Path, language: str | None, target: str) -> None:
    if language and names_another_language(language, target):
        raise UsageError(f"{path} is for '{language}', not '{target}'. Choose another --output.")


def _missing_plural_keys(plan: Plan, target: str) -> list[str]:
    """Lists the keys that i18next would look for in vain, as `files_few` beside `files_one` and `files_other`."""
    keys = dict.fromkeys(unit.key for unit in plan.base.units)
    stems = [key.removesuffix("other") for key in keys if re.search("[_.]other$", key) and f"{key[:-5]}one" in keys]
    return [stem + name for stem in stems for name in sorted(_needed_forms(target)) if stem + name not in keys]


def _completed(unit: Unit, message: Message) -> Message:
    """Keeps the plural forms that a person has begun to fill in, and gives a key such as `files_few` its form."""
    if isinstance(message, Plural) and isinstance(unit.source, Text):
        return message.forms.get(re.split("[_.]", unit.key)[-1]) or message.forms["other"]
    if isinstance(message, Plural) and isinstance(unit.target, Plural):
        return Plural({**message.forms, **{name: text for name, text in unit.target.forms.items() if text.words}})
    return message
