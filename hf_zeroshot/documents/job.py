"""Holds what the `translate` command was asked for, with its input and output: a file or a standard stream."""

import bz2
import gzip
import io
import json
import logging
import lzma
import os
import re
import stat
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

import zstandard

from hf_zeroshot.common.errors import RunError, UsageError
from hf_zeroshot.common.files import replacing
from hf_zeroshot.common.progress import ProgressBar
from hf_zeroshot.common.sources import Location
from hf_zeroshot.decoding.text_translator import FaultSummary, Translation
from hf_zeroshot.documents.messages import MessageTranslator
from hf_zeroshot.formats.document import Document, language_tag

logger = logging.getLogger(__name__)

# Lines are sorted by length within a block, so memory does not grow with the file.
_BLOCK_BYTES = 2**18
_Document = TypeVar("_Document", bound=Document)
_MOST_LABELS = 10
_COMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": lambda file: gzip.GzipFile("", "wb", fileobj=file),  # or it would record the scratch file's name
    ".bz2": partial(bz2.open, mode="wb"),
    ".xz": partial(lzma.open, mode="wb"),
    ".zst": partial(zstandard.open, mode="wb"),
}
_BINARY_SUFFIXES = (".zip", ".tar", ".tgz", ".7z", ".lz4", ".lzma", ".mo", ".qm", ".docx", ".xlsx", ".pdf")
# Java, Flutter, gettext and browsers find a locale's file only under a name such as pt_BR.
_UNDERSCORED = re.compile(r"\{lang\}\.(?:properties|arb)|\{lang\}/LC_MESSAGES|_locales/\{lang\}")


class Input:
    """What is to be translated: a file, which may be compressed or lie within an archive, or a pipe, or stdin."""

    def __init__(self, path: Path | None) -> None:
        self.path = None if path is None or str(path) in ("-", "/dev/stdin") else path.expanduser()
        self.name = str(self.path or "stdin")
        self._status = _status(self.path or sys.stdin)
        self.is_pipe = self._status is not None and not stat.S_ISREG(self._status.st_mode)
        if self.path and self.path.is_dir():
            raise UsageError(f"{self.path} is a folder. Name a file.")
        if self.path and not self._status and not any(map(Path.is_file, self.path.parents)):
            raise UsageError(f"The file {self.path} does not exist. Correct its name.")
        self._location = Location(self.name, ".") if self.path and not self.is_pipe else None
        self.file_name = self._location.file_name if self._location else Path(self.name).name
        if not self.is_pipe and self.is_at(sys.stdout):
            raise UsageError(f"{self.name} is also where the output goes. Write to another file.")

    def is_at(self, place: Path | IO[Any] | None) -> bool:
        """Says whether that path or stream is the same file."""
        other = place and _status(place)
        return bool(self._status and other and os.path.samestat(self._status, other))

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        """Opens its bytes. `peek` gives a block of a file, and of a pipe whatever has arrived, without waiting."""
        with ExitStack() as stack:
            file: Any
            if self.path:
                file = stack.enter_context(self._location.open() if self._location else self.path.open("rb", 0))
            else:
                file = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
            yield io.BufferedReader(file, _BLOCK_BYTES)

    def read_as(self, kind: type[_Document]) -> _Document:
        with self.open() as file:
            return kind.read(file, self.name)


class Output:
    """Where one language's translation goes: a file, or stdout, for which `path` is None."""

    def __init__(self, path: Path) -> None:
        self.path = None if str(path) in ("-", "/dev/stdout") else path
        self._status = _status(self.path) if self.path else None
        self.file_name = self.path.name.lower() if self.path else ""  # without the suffix of its compression
        self._compression = next(filter(self.file_name.endswith, _COMPRESSORS), "")
        self.file_name = self.file_name.removesuffix(self._compression)
        if self.path is None:
            return
        if self.file_name.endswith(_BINARY_SUFFIXES):
            raise UsageError(f"--output {self.path} names a kind of file that can't be written. Change its suffix.")
        if self.path.is_dir():
            raise UsageError(f"--output {self.path} is a folder. Name a file, as in {self.path / '{lang}.po'}.")
        nearest = next(place for place in (self.path, *self.path.absolute().parents) if place.exists())
        if not os.access(nearest, os.W_OK) or not (nearest == self.path or nearest.is_dir()):
            raise UsageError(f"Can't write to {self.path}. Check that path and its permissions.")

    @property
    def exists(self) -> bool:
        """Whether there is a file with something in it, which writing would replace."""
        return self._status is not None and stat.S_ISREG(self._status.st_mode) and self._status.st_size > 0

    def holds(self, data: bytes) -> bool:
        """Says whether writing these bytes would change nothing."""
        return bool(self.path and self.exists and self.path.read_bytes() == data)

    def refuse_replacing(self, source: Input, overwrite: bool) -> None:
        if self.exists and source.is_at(self.path):
            raise UsageError(f"--output {self.path} is the file to translate. Write to another file.")
        if self.exists and not overwrite:
            raise UsageError(f"{self.path} exists. Choose another --output, or pass --overwrite to replace it.")

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        """Opens a scratch file, which takes the file's place if the block ends well and nobody has changed that."""
        if self.path is None or (self._status and not stat.S_ISREG(self._status.st_mode)):
            with self.path.open("wb") if self.path else nullcontext(sys.stdout.buffer) as stream:
                yield stream
            return
        path = self.path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            with scratch.open("wb") as file, _COMPRESSORS.get(self._compression, nullcontext)(file) as packed:
                yield packed
            if _version(_status(path)) != _version(self._status):
                raise RunError(f"{self.path} changed during the translation, so it is left as it is. Run again.")


def outputs_for(pattern: str, targets: Sequence[str]) -> dict[str, Output]:
    """Returns each target's output, with its code in place of `{lang}`."""
    if len(targets) > 1 and "{lang}" not in pattern:
        raise UsageError("Several --to need a file each. Put {lang} in --output, as in --output 'out.{lang}.txt'.")
    return {x: Output(Path(pattern.replace("{lang}", _locale_name(x, pattern))).expanduser()) for x in targets}


def _locale_name(language: str, pattern: str) -> str:
    """Spells a language as the platform that the path belongs to needs it, and otherwise as it was typed."""
    is_android = "values-{lang}" in pattern
    if not (is_android or _UNDERSCORED.search(pattern)):
        return language
    is_platforms = re.fullmatch(r"[a-z]{2}(?:[-_][A-Z][a-z]{3})?(?:[-_](?!XX)[A-Z]{2})?", language)
    subtags = re.split("[-_]", language if is_platforms else language_tag(language))
    if not is_android:
        return "_".join(subtags)
    return "-r".join(subtags) if all(len(subtag) == 2 for subtag in subtags[1:]) else "+".join(["b", *subtags])


def write_now(file: IO[bytes], data: bytes) -> None:
    """Writes for a reader who may be waiting, on a terminal that may show a progress bar."""
    with ProgressBar.external_write_mode(nolock=True):
        file.write(data)
        file.flush()


def _status(place: Path | IO[Any]) -> os.stat_result | None:
    with suppress(OSError, ValueError):
        return os.stat(place if isinstance(place, Path) else place.fileno())
    return None


def _version(status: os.stat_result | None) -> tuple[int, ...]:
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status else ()


@dataclass(frozen=True)
class TranslateRequest:
    """The command's options that say what to read and write."""

    targets: Sequence[str]
    source: str | None = None  # a code, or `auto`
    output: str | None = None
    overwrite: bool = False
    source_from: Path | None = None
    as_json: bool = False


class Job(ABC):
    """One input and its outputs. Making it finds every mistake that can be found before the model is loaded."""

    def __init__(self, source: Input, request: TranslateRequest) -> None:
        self.input, self.request = source, request
        self.outputs = outputs_for(request.output or "-", list(dict.fromkeys(request.targets)))
        self.faults = {target: FaultSummary() for target in self.outputs}
        self._left: list[str] = []

    @property
    def has_faults(self) -> bool:
        """Whether a translation has a fault, or text was left untranslated."""
        return any(self.faults.values()) or bool(self._left)

    def log_faults(self) -> None:
        """Logs one warning for each kind of fault, and for each cause of text that was left."""
        for target, summary in self.faults.items():
            summary.log(f"into {target}" if len(self.faults) > 1 else "")
        for warning in dict.fromkeys(self._left):
            logger.warning(f"warning: {warning}")

    def _note_left(self, name: object, what: str, labels: Sequence[object]) -> None:
        """Notes text that was not translated. `labels` are its keys or its lines."""
        if unique := list(dict.fromkeys(map(str, labels))):
            listed = ", ".join(unique[:_MOST_LABELS]) + (", …" if len(unique) > _MOST_LABELS else "")
            self._left.append(f"{name}: {what} ({len(labels):,} in all): {listed}")

    @abstractmethod
    def run(self, translator: MessageTranslator) -> None:
        """Writes the outputs, and notes their faults and what was left."""


def json_line(translation: Translation, **place: object) -> str:
    """Returns a translation as `--json` writes it."""
    fields = {"text": translation.text, "faults": sorted(translation.faults), "confidence": translation.confidence}
    return json.dumps({**place, **fields}, ensure_ascii=False) + "\n"
