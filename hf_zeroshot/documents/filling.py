"""Translates a file of some format, and writes it once for each language."""

import logging
import sys
from functools import cache

from hf_zeroshot.documents.job import Job, TranslateRequest, json_line
from hf_zeroshot.documents.messages import MessageTranslator, TranslatedMessage, is_same
from hf_zeroshot.documents.plans import Plan, plan_for
from hf_zeroshot.documents.source_texts import SourceText, SourceTexts
from hf_zeroshot.documents.streams import Input, Output, write_now
from hf_zeroshot.formats import format_of
from hf_zeroshot.formats.document import NO_TEXT, Document, Draft, KeyedDocument, Message, Unit
from hf_zeroshot.formats.plurals import Plural
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.text.checks import FAULTS

logger = logging.getLogger(__name__)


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
