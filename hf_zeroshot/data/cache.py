"""Arrow tables on disk, made once and memory-mapped after."""

import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TypeVar

import datasets
import numpy as np
import pyarrow
import xxhash
from datasets import Dataset, Features
from tqdm.auto import tqdm

from hf_zeroshot.data.readers import Source
from hf_zeroshot.data.readers.location import cache_error
from hf_zeroshot.runtime.errors import UsageError

# Raise it when readers, filters or tokenising would give something else for the same input.
_CACHE_FORMAT = 2
_CHUNK_ROWS = 5_000
_PARALLEL_FROM_ROWS = 100_000
_MAX_DEFAULT_WORKERS = 8
# Work that ends sooner shows no progress bar.
QUIET_SECONDS = 2

Item = TypeVar("Item")
Columns = dict[str, list[str]]


def fingerprint(*parts: object) -> str:
    """The key under which to store what is made from these parts."""
    return xxhash.xxh3_128_hexdigest(repr((_CACHE_FORMAT, parts)).encode())


def cache_path(name: str) -> Path:
    """A place in our folder of the `datasets` cache."""
    folder = Path(datasets.config.HF_DATASETS_CACHE) / "hf_zeroshot"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cache_error(error) from None
    return folder / name


def cached_folder(key: str, fill: Callable[[Path], object]) -> Path:
    """The folder stored under the key. If there is none, `fill` writes one, which gets its name only once whole."""
    folder = cache_path(key)
    if not folder.exists():
        try:
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                unfinished = Path(scratch, key)
                unfinished.mkdir()
                fill(unfinished)
                unfinished.rename(folder)
        except OSError as error:
            # Another process may have got there first.
            if not folder.exists():
                raise cache_error(error) from None
    return folder


def chunks(rows: Iterator[Item], size: int) -> Iterator[list[Item]]:
    """The rows, `size` at a time."""
    return iter(lambda: list(islice(rows, size)), [])


def _write_text(folder: Path, languages: list[str], blocks: Iterable[Iterable[object]]) -> None:
    schema = pyarrow.schema([(language, pyarrow.string()) for language in languages])
    with pyarrow.ipc.new_stream(str(folder / "rows.arrow"), schema) as writer:
        for columns in blocks:
            writer.write_batch(pyarrow.record_batch(list(columns), schema=schema))


def stored_text(source: Source, lines: slice = slice(None)) -> tuple[Dataset, str]:
    """The source's rows within `lines`, one column a language, and the key that they are stored under."""

    def read(folder: Path) -> None:
        rows = tqdm(source.rows(), f"Reading {source.name[-50:]}", unit=" rows", delay=QUIET_SECONDS)
        _write_text(folder, source.languages, (zip(*chunk, strict=True) for chunk in chunks(iter(rows), _CHUNK_ROWS)))
        (folder / "warnings.json").write_text(json.dumps(source.warnings))

    key = fingerprint(source.version, source.languages)
    whole = cached_folder(key, read)
    for warning in json.loads((whole / "warnings.json").read_text()):
        source.warn(warning)
    text = Dataset.from_file(str(whole / "rows.arrow"))
    if not len(text):
        raise UsageError(f"The corpus is empty: {source.name} gave 0 rows. Check that these are the right files.")
    chosen = range(len(text))[lines]
    if not chosen:
        raise UsageError(f"The corpus is empty: `lines` leaves 0 of the {len(text):,} rows of {source.name}. Widen it.")
    if len(chosen) == len(text):
        return text, key

    def cut(folder: Path) -> None:
        starts = tqdm(range(0, len(chosen), _CHUNK_ROWS), "Taking `lines`", delay=QUIET_SECONDS)
        blocks = (np.array(chosen[start : start + _CHUNK_ROWS]) for start in starts)
        columns = text.data.table.columns
        _write_text(folder, source.languages, ([gathered(column, rows) for column in columns] for rows in blocks))

    key = fingerprint(key, chosen)
    return Dataset.from_file(str(cached_folder(key, cut) / "rows.arrow")), key


def gathered(column: pyarrow.ChunkedArray, rows: np.ndarray) -> pyarrow.Array:
    """Some rows of stored text. Arrow's own `take` would first copy the whole column into memory."""
    order = np.argsort(rows)
    chunk_numbers, positions = np.divmod(rows[order], _CHUNK_ROWS)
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
    batch_size: int = _CHUNK_ROWS,
) -> pyarrow.Table:
    """The columns that `function` makes of each batch of the text.

    Args:
        workers: How many processes. By default, one below `parallel_from` rows, and else one a core.
        label: Of the progress bar.
        batch_size: Rows between two moves of the bar.
    """
    if workers is None:
        workers = min(os.cpu_count() or 1, _MAX_DEFAULT_WORKERS) if len(text) >= parallel_from else 1
    # Other processes can't move our bar, and that of `datasets` can't wait to see whether the work is long.
    their_bar = workers > 1 and len(text) >= min(parallel_from, _PARALLEL_FROM_ROWS)

    def fill(folder: Path) -> None:
        our_bar = tqdm(desc=label, total=len(text), unit=" rows", delay=QUIET_SECONDS, disable=workers > 1)

        def counted(batch: Columns) -> Mapping[str, object]:
            columns = function(batch)
            our_bar.update(len(batch[text.column_names[0]]))
            return columns

        with our_bar, _bars_of_datasets(their_bar):
            text.map(
                function if workers > 1 else counted,
                batched=True,
                batch_size=batch_size,
                writer_batch_size=_CHUNK_ROWS,
                remove_columns=text.column_names,
                features=features,
                num_proc=workers if workers > 1 else None,
                cache_file_name=str(folder / "rows.arrow"),
                new_fingerprint=key,
                desc=label,
            )

    shards = sorted(cached_folder(key, fill).glob("rows*.arrow"))
    return pyarrow.concat_tables(pyarrow.ipc.open_stream(pyarrow.memory_map(str(path))).read_all() for path in shards)


@contextmanager
def _bars_of_datasets(shown: bool) -> Iterator[None]:
    hide = not shown and not datasets.are_progress_bars_disabled()
    if hide:
        datasets.disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            datasets.enable_progress_bars()
