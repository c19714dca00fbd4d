"""Keeps the data cache: folders and Arrow tables that are made once, and named by a hash of their inputs."""

import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import xxhash
from datasets import Dataset, Features

from hf_zeroshot.common.errors import RunError
from hf_zeroshot.common.files import digest, locked
from hf_zeroshot.common.progress import progress_bar

# Raise it when readers, filters or tokenising would give something else for the same input.
_CACHE_FORMAT = 5
_KEPT_SECONDS = 30 * 24 * 3600
_UNFINISHED = ".unfinished"
# A smaller file is hashed sooner than its hash could be looked up.
_REMEMBERED_FROM_BYTES = 50_000_000
CHUNK_ROWS = 5_000
_PARALLEL_FROM_ROWS = 100_000
_MAX_DEFAULT_WORKERS = 8

Columns = dict[str, list[str]]


def _cache_error(error: BaseException) -> RunError:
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
    status = os.stat(path)
    if status.st_size < _REMEMBERED_FROM_BYTES:
        return digest(Path(path))
    key = fingerprint(os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return (cached_folder(key, lambda folder: (folder / "hash").write_text(digest(Path(path)))) / "hash").read_text()


def cache_path(name: str) -> Path:
    """Returns a place in our folder of the `datasets` cache, and notes that whatever is there is still in use."""
    folder = Path(datasets.config.HF_DATASETS_CACHE) / "hf_zeroshot"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _cache_error(error) from None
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
        with locked(unfinished.with_suffix(".lock")), ExitStack() as cleaning:
            # Another process may have made it while this one waited.
            if not folder.exists():
                shutil.rmtree(unfinished, ignore_errors=True)
                cleaning.callback(shutil.rmtree, unfinished, ignore_errors=True)
                unfinished.mkdir()
                fill(unfinished)
                unfinished.rename(folder)
    except OSError as error:
        raise _cache_error(error) from None
    return folder


def sweep(folder: Path) -> None:
    """Removes what killed runs left half-written, and whatever no run has used for thirty days."""
    for path in folder.iterdir():
        # Another process may be writing it or sweeping too. `Timeout` is an OSError.
        with suppress(OSError):
            is_old = time.time() - path.stat().st_mtime > _KEPT_SECONDS
            if path.suffix == _UNFINISHED:
                with locked(path.with_suffix(".lock"), timeout=0):
                    shutil.rmtree(path)
            elif is_old and path.is_dir():
                # Renamed first, so that a half-removed folder is never taken for a whole one.
                shutil.rmtree(path.rename(path.with_name(path.name + _UNFINISHED)))
            elif is_old:
                path.unlink()


_sweep_once = cache(sweep)


def in_chunks(rows: Iterable[Sequence[str]]) -> Iterator[Iterable[Sequence[str]]]:
    """Turns rows into the columns of `CHUNK_ROWS` rows at a time."""
    rows = iter(rows)
    while chunk := list(islice(rows, CHUNK_ROWS)):
        yield zip(*chunk, strict=True)


def write_text(folder: Path, languages: Sequence[str], chunks: Iterable[Iterable[object]]) -> None:
    """Writes a table with a column of text for each language. Every chunk but the last must have `CHUNK_ROWS` rows."""
    schema = pyarrow.schema([(language, pyarrow.string()) for language in languages])
    with pyarrow.ipc.new_stream(str(folder / "rows.arrow"), schema) as writer:
        for columns in chunks:
            writer.write_batch(pyarrow.record_batch(list(columns), schema=schema))


def text_table(languages: Sequence[str], rows: Sequence[Sequence[str]]) -> pyarrow.Table:
    """Makes a table in memory of at most `CHUNK_ROWS` rows."""
    return pyarrow.table({code: pyarrow.array([row[n] for row in rows], "string") for n, code in enumerate(languages)})


def text_in(folder: Path) -> Dataset:
    """Maps the table that `write_text` wrote."""
    return Dataset.from_file(str(folder / "rows.arrow"))


def gathered(column: pyarrow.ChunkedArray, rows: np.ndarray) -> pyarrow.Array:
    """Takes some rows of stored text. Arrow's own `take` would first copy the whole column into memory."""
    order = np.argsort(rows)
    chunk_numbers, positions = np.divmod(rows[order], CHUNK_ROWS)
    needed, starts = np.unique(chunk_numbers, return_index=True)
    pieces = [column.chunk(n).take(at) for n, at in zip(needed.tolist(), np.split(positions, starts[1:]), strict=False)]
    return pyarrow.concat_arrays(pieces or [pyarrow.array([], column.type)]).take(np.argsort(order))


def cached_map(
    text: Dataset,
    function: Callable[[Columns], Mapping[str, object]],
    features: Features,
    key: str,
    workers: int | None,
    label: str,
    *,
    parallel_from: int = _PARALLEL_FROM_ROWS,
) -> pyarrow.Table:
    """Returns the columns that `function` makes of each chunk of the text, from the cache if the key is there.

    Args:
        workers: How many processes. By default, one below `parallel_from` rows, and else one a core.
        label: The title of the progress bar.
    """
    if workers is None:
        workers = min(os.cpu_count() or 1, _MAX_DEFAULT_WORKERS) if len(text) >= parallel_from else 1

    def fill(folder: Path) -> None:
        # Other processes can't move the bar, so it then shows only the time.
        with progress_bar(label, len(text) if workers == 1 else None, "rows") as bar, without_bars_of_datasets():

            def counted(batch: Columns) -> Mapping[str, object]:
                columns = function(batch)
                bar.update(len(batch[text.column_names[0]]))
                return columns

            text.map(
                function if workers > 1 else counted,
                batched=True,
                batch_size=CHUNK_ROWS,
                writer_batch_size=CHUNK_ROWS,
                remove_columns=text.column_names,
                features=features,
                num_proc=workers if workers > 1 else None,
                cache_file_name=str(folder / "rows.arrow"),
                new_fingerprint=key,
            )

    shards = sorted(cached_folder(key, fill).glob("rows*.arrow"))
    return pyarrow.concat_tables(pyarrow.ipc.open_stream(pyarrow.memory_map(str(path))).read_all() for path in shards)


@contextmanager
def without_bars_of_datasets() -> Iterator[None]:
    """Hides the library's bars, which appear however short the work is."""
    were_shown = not datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if were_shown:
            datasets.enable_progress_bars()
