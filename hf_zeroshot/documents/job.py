"""Holds what the `translate` command was asked for, with its input and output: a file or a standard stream."""

import io
import json
import os
import re
import shutil
import stat
import sys
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

from hf_zeroshot.common.errors import RunError, UsageError, reporting_failed_write
from hf_zeroshot.common.progress import clear_bar
from hf_zeroshot.decoding.text_translator import FaultSummary, Translation
from hf_zeroshot.documents.messages import MessageTranslator
from hf_zeroshot.readers.source import Location

# The command's input and output: a file or a standard stream. A file is written whole or not at all.

LANGUAGE_FIELD = "{lang}"
_CHUNK_BYTES = 2**20


class Input(io.RawIOBase):
    """A file, which may be compressed, or a pipe, or stdin. It hands on whatever has arrived, without waiting for more.

    A file is read only up to the size that it had at the start, so the command ends even if its output is added to it.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = None if path is None or str(path) in ("-", "/dev/stdin") else path.expanduser()
        self.name = str(self.path or "stdin")
        self.line_breaks = 0  # handed on so far
        self._status = _status(self.path or sys.stdin)
        self.is_pipe = self._status is not None and not stat.S_ISREG(self._status.st_mode)
        if self.path and self.path.is_dir():
            raise UsageError(f"{self.path} is a folder. Name a file.")
        # A file may lie within an archive.
        if self.path and not self._status and not any(map(Path.is_file, self.path.parents)):
            raise UsageError(f"The file {self.path} does not exist. Correct its name.")
        self._location = Location(self.name, ".") if self.path and not self.is_pipe else None
        self.file_name = self._location.file_name if self._location else self.name
        if not self.is_pipe and self.is_at(sys.stdout):
            raise UsageError(f"{self.name} is also where the output goes. Write to another file.")
        self._wanted = 0
        self._chunks = self._read_chunks()

    def is_at(self, place: Path | IO[Any]) -> bool:
        """Says whether that path or stream is the same file."""
        other = _status(place)
        return bool(self._status and other and os.path.samestat(self._status, other))

    def readable(self) -> bool:
        return True

    def buffered(self) -> IO[bytes]:
        return io.BufferedReader(self, _CHUNK_BYTES)

    def readinto(self, buffer: Any) -> int:
        self._wanted = len(buffer)
        chunk = next(self._chunks, b"")
        buffer[: len(chunk)] = chunk
        self.line_breaks += chunk.count(b"\n")
        return len(chunk)

    def _read_chunks(self) -> Iterator[bytes]:
        is_plain = self.path is None or self.file_name == self.path.name.lower()
        left = self._status.st_size if self._status and is_plain and not self.is_pipe else sys.maxsize
        opened: AbstractContextManager[Any]
        if self._location:
            opened = self._location.open()
        else:
            opened = self.path.open("rb") if self.path else nullcontext(sys.stdin.buffer)
        with opened as file:
            while chunk := cast(io.BufferedIOBase, file).read1(min(left, self._wanted)):
                left -= len(chunk)
                yield chunk


class Output:
    """Where one language's translation goes: a file, or stdout if `path` is None."""

    def __init__(self, path: Path | None) -> None:
        self.path = None if str(path) in ("-", "/dev/stdout") else path
        self._status = _status(self.path) if self.path else None
        if self.path is None:
            return
        if self.path.is_dir():
            raise UsageError(f"--output {self.path} is a folder. Name a file, as in {self.path / '{lang}.po'}.")
        nearest = next(place for place in (self.path, *self.path.absolute().parents) if place.exists())
        if not os.access(nearest, os.W_OK) or not (nearest == self.path or nearest.is_dir()):
            raise UsageError(f"Can't write to {self.path}. Check that path and its permissions.")

    @property
    def exists(self) -> bool:
        """Whether there is a file with something in it, which writing would replace."""
        return self._status is not None and stat.S_ISREG(self._status.st_mode) and self._status.st_size > 0

    def refuse_replacing(self, source: Input, overwrite: bool) -> None:
        if self.path and self.exists and source.is_at(self.path):
            raise UsageError(f"--output {self.path} is the file to translate. Write to another file.")
        if self.exists and not overwrite:
            raise UsageError(f"{self.path} exists. Choose another --output, or pass --overwrite to replace it.")

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        """Opens a scratch file, which takes the file's place if the block ends well and nobody has changed that."""
        if self.path is None:
            yield sys.stdout.buffer
            return
        if self._status and not stat.S_ISREG(self._status.st_mode):
            with self.path.open("wb") as device:
                yield device
            return
        path = self.path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = path.with_name(f".hf-zeroshot.{uuid.uuid4().hex}")
        try:
            with scratch.open("xb") as file:
                yield file
                with reporting_failed_write(str(self.path)):
                    file.flush()
                    os.fsync(file.fileno())
            if _version(_status(path)) != _version(self._status):
                raise RunError(f"{self.path} changed during the translation, so it is left as it is. Run again.")
            if self._status:
                shutil.copymode(path, scratch)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


def outputs_for(pattern: str | None, targets: Sequence[str]) -> dict[str, Output]:
    """Returns each target's output, with its code in place of `{lang}`."""
    if len(targets) > 1 and LANGUAGE_FIELD not in (pattern or ""):
        raise UsageError("Several --to need a file each. Put {lang} in --output, as in --output 'out.{lang}.txt'.")
    if pattern is None:
        return {target: Output(None) for target in targets}
    # Android names a region's folder values-pt-rBR.
    is_android = f"values-{LANGUAGE_FIELD}" in pattern
    names = {target: re.sub("[-_](?=[A-Z]{2}$)", "-r", target) if is_android else target for target in targets}
    return {target: Output(Path(pattern.replace(LANGUAGE_FIELD, name)).expanduser()) for target, name in names.items()}


def write_now(file: IO[bytes], data: bytes) -> None:
    """Writes for a reader who may be waiting, on a terminal that may show a progress bar."""
    clear_bar()
    file.write(data)
    file.flush()


def _status(place: Path | IO[Any]) -> os.stat_result | None:
    with suppress(OSError, ValueError):
        return os.stat(place if isinstance(place, Path) else place.fileno())
    return None


def _version(status: os.stat_result | None) -> tuple[int, ...]:
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status else ()


# What the `translate` command was asked for, and what its two kinds of job share.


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
        self.outputs = outputs_for(request.output, list(dict.fromkeys(request.targets)))
        self.faults = {target: FaultSummary() for target in self.outputs}

    @abstractmethod
    def run(self, translator: MessageTranslator) -> None:
        """Writes the outputs, and notes the doubtful translations in `faults`."""


def json_line(translation: Translation, **place: object) -> str:
    """Returns a translation as `--json` writes it."""
    fields = {"text": translation.text, "faults": sorted(translation.faults), "confidence": translation.confidence}
    return json.dumps({**place, **fields}, ensure_ascii=False) + "\n"
