"""Writes files whole, and keeps the record of what we wrote in a folder. Nothing else there is ever touched."""

import hashlib
import itertools
import json
import logging
import os
import shutil
import signal
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TypeVar

import xxhash
from filelock import FileLock, Timeout
from pydantic import BaseModel

from hf_zeroshot.common.changes import handling
from hf_zeroshot.common.errors import UsageError, is_full_disk, reporting_failed_write

logger = logging.getLogger(__name__)

# Starts the name of each file that we keep for ourselves in a folder.
PREFIX = ".hf-zeroshot."
_FORMAT = 1
_Stored = TypeVar("_Stored", bound=BaseModel)


class _Record(BaseModel):
    format: int
    # A file has two digests while it is being replaced, so that a kill leaves it ours either way.
    files: dict[str, list[str]] = {}


def digest(path: str | Path) -> str:
    """Hashes a file's content."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def read_record(path: Path, kind: type[_Stored]) -> _Stored | None:
    """Reads one of our `.hf-zeroshot.*.json` files, or returns None if it is missing or damaged.

    One in a newer format is refused, whatever else it holds.
    """
    try:
        stored = json.loads(path.read_bytes())
        is_newer = stored["format"] > _FORMAT
        record = None if is_newer else kind.model_validate(stored)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    if is_newer:
        raise UsageError(f"{path} was written by a newer hf-zeroshot. Upgrade to use {path.parent}.")
    return record


def files_in(folder: Path, *patterns: str) -> list[str]:
    """Lists the files and links that match, or all of them at any depth, as names relative to the folder."""
    found = {path for pattern in patterns or ("**/*",) for path in folder.glob(pattern)}
    return sorted(path.relative_to(folder).as_posix() for path in found if path.is_symlink() or not path.is_dir())


def _flush_to_disk(path: Path) -> None:
    """Writes a file through to the disk, so that a rename which survives a power cut names a file that did too."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _unwind(number: int, _: object) -> None:
    """Turns a signal into an exit that runs `finally` blocks."""
    raise SystemExit(128 + number)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives an empty scratch file, which takes the place of `path` if the block ends well, and is deleted if not.

    So `path` is the old file or the new one, whenever the process dies. The new one gets the old one's permissions,
    and until then only its owner can read it.
    """
    scratch = path.with_name(f"{PREFIX}scratch.{uuid.uuid4().hex}")
    with handling(signal.SIGTERM, _unwind):
        try:
            scratch.touch(0o600 if path.exists() else 0o666, exist_ok=False)
            yield scratch
            with reporting_failed_write(str(path)):
                _flush_to_disk(scratch)
                if path.exists():
                    shutil.copymode(path, scratch)
                os.replace(scratch, path)
        finally:
            scratch.unlink(missing_ok=True)


def write_whole(path: Path, text: str) -> None:
    """Writes a text file, whole or not at all."""
    with reporting_failed_write(str(path)), replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def make_way(path: Path) -> None:
    """Renames a file of the user's whose name we need. Stopping would lose our work, and replacing it theirs."""
    names = (path.with_name(f"{path.name}.kept-{number}") for number in itertools.count(1))
    kept = path.rename(next(name for name in names if not os.path.lexists(name)))
    logger.warning(f"{path} was in the way, and not as hf-zeroshot wrote it. It is now {kept.name}.")


class WrittenFiles:
    """Writes, replaces and deletes our files of one kind in a folder, and keeps a hash of each.

    A file that was edited since, or is behind a link, is the user's.

    Args:
        folder: It may hold the user's files too, and files of other kinds.
        kind: Names the record, such as `run` or `evaluation`.
        unrecorded: The names that count as ours if there is no record, since version 0.1 kept none.
    """

    def __init__(self, folder: Path, kind: str, unrecorded: Iterable[str] = ()) -> None:
        self.folder = folder
        self.record_path = folder / f"{PREFIX}{kind}.json"
        self._unrecorded = unrecorded

    @cached_property
    def _digests(self) -> dict[str, list[str]]:
        if not self.record_path.exists():
            return {name: [digest(self.folder / name)] for name in self._unrecorded if self._is_plain_file(name)}
        record = read_record(self.record_path, _Record)
        return record.files if record else {}

    @property
    def recorded(self) -> list[str] | None:
        """Lists the names in the record, or None if there is no record that can be read."""
        record = read_record(self.record_path, _Record)
        return list(record.files) if record else None

    def _is_plain_file(self, name: str) -> bool:
        path = self.folder.resolve() / name
        # Resolving changes a path that has a link or a `..` in it.
        return path.is_file() and path.resolve() == path and path.is_relative_to(self.folder.resolve())

    def matches(self, name: str) -> bool:
        """Tells whether reading that name gives what we wrote."""
        path = self.folder / name
        return name in self._digests and path.is_file() and digest(path) in self._digests[name]

    def owns(self, name: str) -> bool:
        """Tells whether that file is ours to replace or delete."""
        return self._is_plain_file(name) and self.matches(name)

    def owned(self) -> list[str]:
        """Lists every file that is still ours."""
        return list(filter(self.owns, self._digests))

    def obstacle(self, name: str) -> Path | None:
        """Returns the user's file that would be lost, or written through, by writing that name."""
        for parent in reversed(PurePosixPath(name).parents[:-1]):
            path = self.folder / parent
            if path.is_symlink() or path.is_file():
                return path
        return self.folder / name if os.path.lexists(self.folder / name) and not self.owns(name) else None

    def refuse_replacing(self, names: Iterable[str], setting: str) -> None:
        """Refuses names that are taken by the user's files. `setting` is what the user named the folder with."""
        for name in names:
            if path := self.obstacle(name):
                why = "has changed since hf-zeroshot wrote it" if name in self._digests else "is not hf-zeroshot's"
                raise UsageError(
                    f"{path} {'is a link' if path.is_symlink() else why}, and this command would replace it. "
                    f"Move it away, or choose another {setting}."
                )

    @contextmanager
    def staging(self, outdated: Callable[[str], bool] = lambda _: False) -> Iterator[Path]:
        """Gives an empty folder to write in. Its files move into place once all are written.

        Args:
            outdated: Says which of our earlier files to delete, of those that were not written again.
        """
        staged = self.folder / f"{PREFIX}staging"
        shutil.rmtree(staged, ignore_errors=True)
        try:
            with handling(signal.SIGTERM, _unwind), reporting_failed_write(f"to {self.folder}"):
                staged.mkdir(parents=True)
                yield staged
                self.move_in(staged, outdated)
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def move_in(self, staged: Path, outdated: Callable[[str], bool]) -> None:
        """Moves the files of another folder into this one, and deletes those of ours that are outdated."""
        new = {}
        for name in files_in(staged):
            _flush_to_disk(staged / name)
            content, obstacle = digest(staged / name), self.obstacle(name)
            if obstacle and self._is_plain_file(name) and digest(obstacle) == content:
                continue  # The user's copy serves, and stays theirs.
            if obstacle:
                make_way(obstacle)
            new[name] = [content]
        earlier = self._digests
        self._save(earlier | {name: earlier.get(name, []) + digests for name, digests in new.items()})
        for name in new:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(staged / name, self.folder / name)
        stale = {name for name in earlier if name not in new and outdated(name)}
        self._unlink(filter(self.owns, stale))
        self._save({name: digests for name, digests in earlier.items() if name not in stale} | new)

    def record_all(self) -> None:
        """Records every file, in a folder that is new and wholly ours."""
        names = [name for name in files_in(self.folder) if PREFIX not in name]
        for name in names:
            _flush_to_disk(self.folder / name)
        self._save({name: [digest(self.folder / name)] for name in names})

    def delete(self) -> None:
        """Deletes our files, and the subfolders that this empties. An empty record says that the rest is the user's."""
        self._unlink(self.owned())
        self._save({})

    def _unlink(self, names: Iterable[str]) -> None:
        for name in names:
            (self.folder / name).unlink()
            with suppress(OSError):
                for parent in PurePosixPath(name).parents[:-1]:
                    (self.folder / parent).rmdir()

    def _save(self, digests: dict[str, list[str]]) -> None:
        write_whole(self.record_path, json.dumps({"format": _FORMAT, "files": digests}, indent=1))
        self._digests = digests


@contextmanager
def locked(path: Path, timeout: float = -1) -> Iterator[None]:
    """Holds a lock file, or raises filelock's `Timeout`. The system releases it however the process ends."""
    with FileLock(path, timeout=timeout):
        try:
            yield
        finally:
            # While it is still held. A waiting process notices that the file is gone, and makes another.
            with suppress(OSError):
                path.unlink()


@contextmanager
def writing_alone(folder: Path, setting: str) -> Iterator[None]:
    """Makes the folder and keeps other commands out. If nothing gets written, no trace is left.

    Args:
        folder: Where the command will write.
        setting: What the user named it with, such as `--output-dir`.
    """
    with ExitStack() as held:
        try:
            if blocking := next((path for path in (folder, *folder.parents) if path.is_file()), None):
                where = "which" if blocking == folder else f"but {blocking}"
                raise UsageError(f"{setting} is {folder}, {where} is a file. Name a folder.")
            for path in (*reversed(folder.parents), folder):
                if not path.exists():
                    path.mkdir(exist_ok=True)
                    held.callback(_remove_if_empty, path)
            held.enter_context(locked(folder / f"{PREFIX}lock", timeout=0))
        except Timeout:
            raise UsageError(
                f"{folder} is in use: another hf-zeroshot command is running and writing to it. "
                f"Wait for that one, stop it, or choose another {setting}."
            ) from None
        except OSError as error:
            if is_full_disk(error):
                raise
            raise UsageError(f"Can't write to {folder}: {error.strerror}. Choose another {setting}.") from None
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
