"""The data cache: folders that are made once, named by a hash of what they were made from, and removed when stale."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import datasets
import xxhash
from filelock import FileLock

from hf_zeroshot.runtime.errors import RunError

# Raise it when readers, filters or tokenising would give something else for the same input.
_CACHE_FORMAT = 3
_KEPT_SECONDS = 30 * 24 * 3600
_UNFINISHED = ".unfinished"
_HASHED_AT_ONCE = 1 << 20
# A smaller file is hashed sooner than its hash could be looked up.
_REMEMBERED_FROM_BYTES = 50_000_000


def cache_error(error: BaseException) -> RunError:
    """Returns the error to raise when the cache can't be written."""
    return RunError(
        f"Can't write to the data cache, {datasets.config.HF_DATASETS_CACHE}: {error}. Nothing half-written will be "
        "used. Make room there, or set HF_DATASETS_CACHE to another folder, and run the command again."
    )


def fingerprint(*parts: object) -> str:
    """Returns the key under which to store what is made from these parts."""
    return xxhash.xxh3_128_hexdigest(repr((_CACHE_FORMAT, parts)).encode())


def content_hash(path: str) -> str:
    """Hashes a file's bytes, so that touching, copying or moving it changes no key.

    A large file's hash is remembered for as long as its size and times stay the same.
    """

    def hashed() -> str:
        hasher = xxhash.xxh3_128()
        with open(path, "rb") as file:
            while block := file.read(_HASHED_AT_ONCE):
                hasher.update(block)
        return hasher.hexdigest()

    status = os.stat(path)
    if status.st_size < _REMEMBERED_FROM_BYTES:
        return hashed()
    key = fingerprint(os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return (cached_folder(key, lambda folder: (folder / "hash").write_text(hashed())) / "hash").read_text()


def cache_path(name: str) -> Path:
    """Returns a place in our folder of the `datasets` cache, and notes that whatever is there is still in use."""
    folder = Path(datasets.config.HF_DATASETS_CACHE) / "hf_zeroshot"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cache_error(error) from None
    with suppress(OSError):
        os.utime(folder / name)
    _sweep_once(folder)
    return folder / name


def cached_folder(key: str, fill: Callable[[Path], object]) -> Path:
    """Returns the folder stored under the key. If there is none, `fill` writes one, which is named only once whole."""
    folder = cache_path(key)
    if folder.exists():
        return folder
    unfinished = folder.with_name(key + _UNFINISHED)
    try:
        with _lock(unfinished):
            # Another process may have made it while this one waited.
            if not folder.exists():
                try:
                    shutil.rmtree(unfinished, ignore_errors=True)
                    unfinished.mkdir()
                    fill(unfinished)
                    unfinished.rename(folder)
                finally:
                    shutil.rmtree(unfinished, ignore_errors=True)
    except OSError as error:
        raise cache_error(error) from None
    return folder


@contextmanager
def _lock(unfinished: Path, timeout: float = -1) -> Iterator[None]:
    """Holds the lock of a folder's writer. The system releases it if the writer is killed."""
    path = unfinished.with_suffix(".lock")
    with FileLock(path, timeout=timeout):
        try:
            yield
        finally:
            # A waiting process notices that the file is gone, and makes another.
            with suppress(OSError):
                path.unlink()


def sweep(folder: Path) -> None:
    """Removes what killed runs left half-written, and whatever no run has used for thirty days."""
    for path in folder.iterdir():
        # Another process may be writing it or sweeping too. `Timeout` is an OSError.
        with suppress(OSError):
            if path.suffix == _UNFINISHED:
                with _lock(path, timeout=0):
                    shutil.rmtree(path)
            elif time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                _remove(path)


def _remove(path: Path) -> None:
    if path.is_dir():
        # Renamed first, so that a half-removed folder is never taken for a whole one.
        shutil.rmtree(path.rename(path.with_name(path.name + _UNFINISHED)))
    else:
        path.unlink()


_sweep_once = cache(sweep)
