"""Writes files whole, and keeps the record of what we wrote in a folder. Nothing else there is ever touched."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path, PurePosixPath

import xxhash
from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from hf_zeroshot.common.errors import RunError, UsageError, is_full_disk, reporting_failed_write

# Keeps the record of what we wrote in a folder. Nothing else there is ever replaced or deleted.

# Starts the name of each file that we keep for ourselves in a folder.
PREFIX = ".hf-zeroshot."
_FORMAT = 1
_BLOCK_BYTES = 2**20


class _Record(BaseModel):
    format: int
    # A file has two digests while it is being replaced, so that a kill leaves it ours either way.
    files: dict[str, list[str]] = {}


def digest(path: Path) -> str:
    """Hashes a file's content."""
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            hasher.update(block)
    return hasher.hexdigest()


def files_in(folder: Path, *patterns: str) -> list[str]:
    """Lists the files and links that match, or all of them at any depth, as names relative to the folder."""
    found = {path for pattern in patterns or ("**/*",) for path in folder.glob(pattern)}
    return sorted(path.relative_to(folder).as_posix() for path in found if path.is_symlink() or not path.is_dir())


def flush_to_disk(path: Path) -> None:
    """Writes a file through to the disk, so that a rename which survives a power cut names a file that did too."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def write_whole(path: Path, text: str) -> None:
    """Replaces a small text file by a rename, so that it is the old or the new one whenever the process dies."""
    scratch = path.with_name(f"{PREFIX}scratch")
    with reporting_failed_write(str(path)):
        try:
            scratch.write_text(text, encoding="utf-8")
            flush_to_disk(scratch)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


class WrittenFiles:
    """Writes, replaces and deletes our files of one kind in a folder, and keeps a hash of each.

    A file that was edited since, or is behind a link, is the user's.

    Args:
        folder: It may hold the user's files too, and files of other kinds.
        kind: Names the record, such as `run` or `evaluation`.
        unrecorded: Finds our files in a folder from the release that kept no record.
    """

    def __init__(self, folder: Path, kind: str, unrecorded: Callable[[Path], Iterable[str]] = lambda _: ()) -> None:
        self.folder = folder
        self.record_path = folder / f"{PREFIX}{kind}.json"
        self._unrecorded = unrecorded

    @cached_property
    def _digests(self) -> dict[str, list[str]]:
        if not self.record_path.exists():
            names = self._unrecorded(self.folder)
            return {name: [digest(self.folder / name)] for name in names if self._is_plain_file(name)}
        record = self._record()
        return record.files if record else {}

    def _record(self) -> _Record | None:
        try:
            record = _Record.model_validate_json(self.record_path.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None
        if record.format > _FORMAT:
            raise UsageError(f"{self.folder} was written by a newer hf-zeroshot. Upgrade to use it.")
        return record

    @property
    def recorded(self) -> list[str] | None:
        """Lists the names in the record, or None if there is no record that can be read."""
        record = self._record()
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
            with reporting_failed_write(f"to {self.folder}"):
                staged.mkdir(parents=True)
                yield staged
                self._move_in(staged, outdated)
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def _move_in(self, staged: Path, outdated: Callable[[str], bool]) -> None:
        new = {}
        for name in files_in(staged):
            flush_to_disk(staged / name)
            content, obstacle = digest(staged / name), self.obstacle(name)
            if obstacle is None:
                new[name] = [content]
            elif not (self._is_plain_file(name) and digest(obstacle) == content):
                spare = staged.rename(Path(tempfile.mkdtemp(prefix="unplaced-", dir=self.folder)) / "files")
                raise RunError(
                    f"{obstacle} is not hf-zeroshot's, so it stays as it is. The new files are in {spare}. "
                    "Use them from there, or move that one away and run the same command again."
                )
        earlier = self._digests
        self._save(earlier | {name: earlier.get(name, []) + digests for name, digests in new.items()})
        for name in new:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).replace(self.folder / name)
        stale = {name for name in earlier if name not in new and outdated(name)}
        self._unlink(filter(self.owns, stale))
        self._save({name: digests for name, digests in earlier.items() if name not in stale} | new)

    def record_all(self) -> None:
        """Records every file, in a folder that is new and wholly ours."""
        self._save({name: [digest(self.folder / name)] for name in files_in(self.folder) if PREFIX not in name})

    def delete(self) -> None:
        """Deletes our files, and the subfolders that this empties. An empty record says that the rest is the user's."""
        owned = self.owned()
        if not self.record_path.exists():
            self._save(self._digests)
        self._unlink(owned)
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


# Lets one command at a time write to a folder.


@contextmanager
def writing_alone(folder: Path, setting: str) -> Iterator[None]:
    """Makes the folder and keeps other commands out. If nothing gets written, no trace is left.

    The lock is the operating system's, so it ends with the process, however that ends.

    Args:
        folder: Where the command will write.
        setting: What the user named it with, such as `--output-dir`.
    """
    lock_file = folder / f"{PREFIX}lock"
    with ExitStack() as held:
        try:
            if blocking := next((path for path in (folder, *folder.parents) if path.is_file()), None):
                where = "which" if blocking == folder else f"but {blocking}"
                raise UsageError(f"{setting} is {folder}, {where} is a file. Name a folder.")
            for path in (*reversed(folder.parents), folder):
                if not path.exists():
                    path.mkdir(exist_ok=True)
                    held.callback(_remove_if_empty, path)
            held.enter_context(FileLock(lock_file, timeout=0))
        except Timeout:
            raise UsageError(
                f"{folder} is in use: another hf-zeroshot command is running and writing to it. "
                f"Wait for that one, stop it, or choose another {setting}."
            ) from None
        except OSError as error:
            if is_full_disk(error):
                raise
            raise UsageError(f"Can't write to {folder}: {error.strerror}. Choose another {setting}.") from None
        try:
            yield
        finally:
            # While still held: after the release it may be the next writer's.
            with suppress(OSError):
                lock_file.unlink()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
