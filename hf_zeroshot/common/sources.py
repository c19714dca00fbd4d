"""Defines what every reader returns, and where a file is: on disk or at a URL, compressed or in an archive.

`translate` reads its input through this module, so `datasets` and the cache are imported only where they are used.
"""

import io
import logging
import lzma
import os
import re
import tarfile
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath
from typing import IO

import fsspec
import zstandard
from fsspec.compression import compr
from fsspec.utils import infer_compression

from hf_zeroshot.common.errors import UsageError, is_full_disk

logger = logging.getLogger(__name__)

MAX_LINE_BYTES = 1_000_000
# How far to look for the languages of records or units.
FIRST_RECORDS = 10_000
_BREAKING_SPACE = re.compile(r"[^\S\u00a0\u2007\u202f]+")

Cells = Sequence[object]
Wanted = Mapping[str, str] | None  # an entry's `columns`


def _text_of(cell: object) -> str:
    if isinstance(cell, float):
        cell = None if cell != cell else int(cell) if cell.is_integer() else cell
    return "" if cell is None else unicodedata.normalize("NFC", str(cell).strip())


def sentence_of(cell: object) -> str:
    """Returns a cell as one line of text, with its accents composed. No-break spaces and joiners inside it stay."""
    text = _text_of(cell)
    return text if text.isprintable() or len(text.splitlines()) < 2 else _BREAKING_SPACE.sub(" ", text)


@dataclass(frozen=True)
class RowWarning:
    """What a reader yields among its rows to have the user warned. Those of one problem make one warning."""

    place: str  # such as "line 7"
    problem: str


@dataclass(frozen=True)
class Source:
    """An opened entry. Its text is read only when `rows` is called."""

    name: str
    languages: list[str]
    version: str  # changes whenever the text may have
    cells: Callable[[], Iterable[Cells | RowWarning]]
    headers: Mapping[str, str] = field(default_factory=dict)  # what a table itself calls each language
    guesses: Sequence[str] = ()  # made in opening it, which the user should hear of
    splits: Callable[[], set[str]] = set  # lists the labels in a table's `split` column
    unknown_columns: Sequence[str] = ()  # those that hold text under a header that is no language
    warnings: list[str] = field(default_factory=list)  # given so far

    def warn(self, message: str) -> None:
        """Gives a warning once, however often the text is read."""
        if message not in self.warnings:
            self.warnings.append(message)
            logger.warning(f"warning: {message}")

    def rows(self, keep_line_breaks: bool = False) -> Iterator[list[str]]:
        """Yields one sentence a language, which is empty where a row lacks it, and warns at the end."""
        first_places: dict[str, str] = {}
        counts: Counter[str] = Counter()
        number = 0
        for cells in self.cells():
            if isinstance(cells, RowWarning):
                first_places.setdefault(cells.problem, cells.place)
                counts[cells.problem] += 1
                continue
            number += 1
            row = list(map(_text_of if keep_line_breaks else sentence_of, cells))
            if max(map(len, row)) > MAX_LINE_BYTES:
                raise UsageError(f"{self.name}, row {number}: a cell is over {MAX_LINE_BYTES:,} characters. Split it.")
            try:
                "".join(row).encode()
            except UnicodeEncodeError as error:
                raise UsageError(
                    f"{self.name}, row {number}: {error.object[error.start]!a} is half of a character (a lone "
                    "surrogate), as when an emoji is cut in two. Remove it."
                ) from None
            yield row
        for problem, count in counts.items():
            others = f" and {count - 1:,} more" if count > 1 else ""
            self.warn(f"{self.name}, {first_places[problem]}{others}: {problem}")


_IN_ARCHIVE = re.compile(r"(?P<archive>.+?\.(?P<kind>zip|tar|tgz|tar\.gz|tar\.bz2|tar\.xz))/(?P<member>.+)", re.I)
_CHAINED = re.compile(r"(?P<kind>zip|tar)://(?P<member>.+?)::(?P<archive>.+)")
_DAMAGED = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError, zstandard.ZstdError)


def resolve(name: str, root: str) -> str:
    """Turns a recipe's name for a file into a whole path or address."""
    name = os.path.expanduser(name)
    return name if "://" in name or os.path.isabs(name) else f"{root.rstrip('/')}/{name}"


class Location:
    """A file that a recipe names. `file_name` is in lower case, without the suffix of its compression."""

    def __init__(self, name: str, root: str, streaming: bool = False) -> None:
        if chained := _CHAINED.fullmatch(name):
            outer, member, kind = resolve(chained["archive"], root), chained["member"], chained["kind"]
        elif (inside := _IN_ARCHIVE.fullmatch(resolve(name, root))) and not os.path.isdir(inside["archive"]):
            outer, member, kind = inside["archive"], inside["member"], inside["kind"].lower()
        else:
            outer, member, kind = resolve(name, root), None, ""
        self.name = f"{outer}/{member}" if member else outer
        file_name = PurePosixPath(self.name.partition("?")[0]).name.lower()
        self._compression = infer_compression(file_name)
        self.file_name = file_name.rpartition(".")[0] if self._compression else file_name
        self.suffix = PurePosixPath(self.file_name).suffix

        if "://" in outer and not streaming:
            from datasets import DownloadManager

            try:
                outer = DownloadManager().download(outer)
            except Exception as error:  # each file system raises its own kinds
                if is_full_disk(error):
                    raise
                raise UsageError(f"Can't download {outer}: {error}. Check the address, or use a local copy.") from None
        if "://" not in outer and not os.path.isfile(outer):
            raise UsageError(f"The file {outer} does not exist. Correct its name, or data.root.")
        self._outer, self._member, self._in_zip = outer, member, kind == "zip"
        self._streaming = streaming

    @cached_property
    def version(self) -> str:
        """Changes when the file's content or its format does."""
        from hf_zeroshot.common.cache import content_hash

        if self._streaming:
            return self.name
        try:
            content = content_hash(self._outer)
        except OSError as error:
            raise UsageError(f"Can't read {self.name}: {error.strerror}. Check its permissions.") from None
        return f"{content}:{self._member}:{self.suffix}"

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Opens the file's bytes, unpacked."""
        try:
            with ExitStack() as opened:
                system, path = fsspec.url_to_fs(self._outer)
                file = opened.enter_context(system.open(path, "rb"))
                if self._member:
                    file = self._member_of(file, self._member, opened)
                # Remote files and Zstandard's reader can't read a line of bounded length by themselves.
                yield io.BufferedReader(compr[self._compression](file, mode="rb"))
        except FileNotFoundError:
            raise UsageError(f"The file {self.name} does not exist. Correct its name, or data.root.") from None
        except _DAMAGED as error:
            raise UsageError(f"Can't read {self.name}: {error}. Replace the file if it is damaged.") from None

    def _member_of(self, file: IO[bytes], name: str, opened: ExitStack) -> IO[bytes]:
        if self._in_zip:
            zipped = opened.enter_context(zipfile.ZipFile(file))
            if name in zipped.namelist():
                return zipped.open(name)
        else:
            archive = opened.enter_context(tarfile.open(fileobj=file))  # noqa: SIM115
            by_name = {os.path.normpath(member.name): member for member in archive if member.isfile()}
            if name in by_name and (member_file := archive.extractfile(by_name[name])):
                return member_file
        raise FileNotFoundError(name)

    def lines(self) -> Iterator[str]:
        """Yields the file's `text_lines`."""
        with self.open() as file:
            yield from text_lines(file, self.name)


def text_lines(file: IO[bytes], name: str) -> Iterator[str]:
    """Yields UTF-8 lines with their ends. Only a line feed ends one: splitting at a stray CR would shift a side."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
        if len(line) > MAX_LINE_BYTES:
            raise UsageError(f"{name}, line {number}: over {MAX_LINE_BYTES:,} bytes. Put one sentence on each line.")
        try:
            text = line.decode().removeprefix("\ufeff")
        except UnicodeDecodeError:
            text = None
        if text is None or "\0" in text:
            raise UsageError(f"{name}, line {number}: this is not UTF-8 text. Save the file as UTF-8.")
        if number == 1 and not text.endswith("\n") and text.count("\r") > 1:
            raise UsageError(f"{name} ends its lines with CR alone. Save it with LF or CRLF line ends.")
        yield text
