"""Translates plain text, with one line out for each line in."""

import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from hf_zeroshot.data.readers.location import text_lines
from hf_zeroshot.decoding.text_translator import Translation
from hf_zeroshot.documents import icu
from hf_zeroshot.documents.job import Job, TranslateRequest, json_line
from hf_zeroshot.documents.messages import MessageTranslator, is_same
from hf_zeroshot.documents.source_language import AUTO, each_language, language_in_name
from hf_zeroshot.documents.source_texts import NEEDS_KEYS
from hf_zeroshot.documents.streams import Input, write_now
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.runtime.progress import progress_bar
from hf_zeroshot.text.segments import LINE_BREAKS

logger = logging.getLogger(__name__)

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
        if not held and not icu.is_unclosed(line):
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
