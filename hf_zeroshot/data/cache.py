"""Arrow tables on disk, made once and memory-mapped after."""

import os
import tempfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import xxhash
from datasets import Dataset, Features
from tqdm.auto import tqdm

from hf_zeroshot.data.readers import Source
from hf_zeroshot.errors import UsageError

# Raise it when readers, filters or tokenising would give something else for the same input.
_CACHE_FORMAT = 1
_CHUNK_ROWS = 5_000
_PARALLEL_FROM_ROWS = 100_000
_MAX_DEFAULT_WORKERS = 8


def fingerprint(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(repr((_CACHE_FORMAT, parts)).encode())


def cache_path(name: str) -> Path:
    folder = Path(datasets.config.HF_DATASETS_CACHE) / "hf_zeroshot"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name


def chunks(rows: Iterator[Any], size: int) -> Iterator[list[Any]]:
    return iter(lambda: list(islice(rows, size)), [])


def stored_text(source: Source) -> tuple[Dataset, str]:
    """The source's rows, one column a language, and the key that they are stored under."""
    key = fingerprint(source.version, source.languages)
    path = cache_path(f"{key}.arrow")
    if not path.exists():
        schema = pyarrow.schema([(language, pyarrow.string()) for language in source.languages])
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            rows = tqdm(source.rows(), f"Reading {source.name[-50:]}", unit=" rows", delay=1)
            with pyarrow.ipc.new_stream(f"{scratch}/rows", schema) as writer:
                for chunk in chunks(iter(rows), _CHUNK_ROWS):
                    writer.write_batch(pyarrow.record_batch(list(zip(*chunk, strict=True)), schema=schema))
            os.replace(f"{scratch}/rows", path)
    text = Dataset.from_file(str(path))
    if not len(text):
        raise UsageError(f"The corpus is empty: {source.name} gave 0 rows. Check that these are the right files.")
    return text, key


def cached_map(
    text: Dataset, function: Callable[..., Any], features: Features, key: str, workers: int | None, label: str
) -> pyarrow.Table:
    if workers is None:
        workers = min(os.cpu_count() or 1, _MAX_DEFAULT_WORKERS) if len(text) >= _PARALLEL_FROM_ROWS else 1
    return text.map(
        function,
        batched=True,
        batch_size=_CHUNK_ROWS,
        writer_batch_size=_CHUNK_ROWS,
        remove_columns=text.column_names,
        features=features,
        num_proc=workers if workers > 1 else None,
        cache_file_name=str(cache_path(f"{key}.arrow")),
        new_fingerprint=key,
        desc=label,
    ).data.table
