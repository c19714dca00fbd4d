"""Arrow tables in the data cache, written once and memory-mapped after."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pyarrow
from datasets import Dataset, Features

from hf_zeroshot.data.cache import cached_folder
from hf_zeroshot.runtime.progress import progress_bar

CHUNK_ROWS = 5_000
_PARALLEL_FROM_ROWS = 100_000
_MAX_DEFAULT_WORKERS = 8

Columns = dict[str, list[str]]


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
