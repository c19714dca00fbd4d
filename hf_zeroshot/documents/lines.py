"""`translate`"""

import re
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from tqdm.auto import tqdm

from hf_zeroshot.data.readers.location import Location, text_lines
from hf_zeroshot.decoding.text_translator import warn_of_faults
from hf_zeroshot.decoding.translator import Translator
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.text.protection import compiled_patterns
from hf_zeroshot.text.segments import LINE_BREAKS

# Lines are sorted by length within a block, so memory does not grow with the file.
_BLOCK_LINES = 4096
_BLOCK_CHARACTERS = 1_000_000
# Only a line feed ends a line here. Written out again, the others would be more lines to some readers.
_STRAY_BREAK = re.compile(f"[{LINE_BREAKS}]")


def translate_file(
    model: str,
    file: Path | None,
    source: str,
    target: str,
    via: Sequence[str] | None,
    device: str | None,
    *,
    keep: Sequence[str] | None = None,
    beams: int | None = None,
    language_contrast: float | None = None,
) -> Iterator[list[str]]:
    """Blocks of translated lines, with a warning for each doubtful one. Someone typing gets each line back at once.

    Args:
        model: A folder or a Hub id.
        file: A file, a pipe, or None for stdin.
        source: The lines' language.
        target: The language wanted.
        via: Pivot languages.
        device: By default, a GPU if there is one.
        keep: Regular expressions whose matches are left as they are.
        beams: By default, the model's own.
        language_contrast: By default, the model's own.

    Example:
        >>> next(translate_file("google-t5/t5-small", Path("in.txt"), "en", "de", None, None))
    """
    from_stdin = file is None or str(file) in ("-", "/dev/stdin")
    lines = text_lines(sys.stdin.buffer, "stdin") if from_stdin or file is None else _lines_of(file)
    typed = from_stdin and sys.stdin.isatty()
    # Before the model is fetched.
    compiled_patterns(keep)
    translate = partial(
        Translator(model, device).translate_checked,
        src_lang=source,
        tgt_lang=target,
        via=via,
        keep=keep,
        beams=beams,
        language_contrast=language_contrast,
    )
    # Refuses an unknown language before anything is read.
    translate([])
    next_line = 1
    with tqdm(desc="Translating", unit=" lines", delay=2, disable=typed) as progress:
        for block in _blocks(lines, 1 if typed else _BLOCK_LINES):
            translations = translate([_STRAY_BREAK.sub(" ", line.rstrip("\r\n")) for line in block])
            progress.clear()
            warn_of_faults(translations, next_line)
            yield [translation.text for translation in translations]
            next_line += len(block)
            progress.update(len(block))


def _lines_of(file: Path) -> Iterator[str]:
    if file.is_dir():
        raise UsageError(f"{file} is a folder. Name a text file.")
    return _piped_lines(file) if file.is_fifo() or file.is_char_device() else Location(str(file), ".").lines()


def _piped_lines(pipe: Path) -> Iterator[str]:
    with pipe.open("rb") as opened:
        yield from text_lines(opened, str(pipe))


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
