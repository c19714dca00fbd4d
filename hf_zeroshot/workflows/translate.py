"""`translate`"""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from hf_zeroshot.data.readers.location import Location, text_lines
from hf_zeroshot.decoding.translator import Translator
from hf_zeroshot.models.memory import keep_freed_memory

# Lines are sorted by length within a block, so memory does not grow with the file.
_BLOCK_LINES = 4096
_BLOCK_CHARACTERS = 1_000_000


def translate_file(
    model: str,
    file: Path | None,
    source: str,
    target: str,
    via: Sequence[str] | None,
    device: str | None,
    **decoding: Any,
) -> Iterator[list[str]]:
    """Blocks of translated lines. Someone typing gets each line back at once."""
    from_stdin = file is None or str(file) == "-"
    lines = text_lines(sys.stdin.buffer, "stdin") if from_stdin else Location(str(file), ".").lines()
    typed = from_stdin and sys.stdin.isatty()
    keep_freed_memory()
    translator = Translator(model, device)
    # Refuses an unknown language before anything is read.
    translator.translate([], source, target, via, **decoding)
    with tqdm(desc="Translating", unit=" lines", delay=2, disable=typed) as progress:
        for block in _blocks(lines, 1 if typed else _BLOCK_LINES):
            yield translator.translate(block, source, target, via, **decoding)
            progress.update(len(block))


def _blocks(lines: Iterator[str], most_lines: int) -> Iterator[list[str]]:
    block, characters = [], 0
    for line in lines:
        block.append(line)
        characters += len(line)
        if len(block) == most_lines or characters >= _BLOCK_CHARACTERS:
            yield block
            block, characters = [], 0
    if block:
        yield block
