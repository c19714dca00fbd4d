"""Reads rows that come as mappings or are paired by key: JSON Lines, Parquet and datasets."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice

import pyarrow
from datasets import Dataset, IterableDataset, load_dataset, load_dataset_builder
from pyarrow import parquet

from hf_zeroshot.common.cache import cache_path, fingerprint
from hf_zeroshot.common.errors import UsageError, is_full_disk
from hf_zeroshot.common.sources import FIRST_RECORDS, Location, Source, Wanted, resolve, sentence_of
from hf_zeroshot.readers.catalogues import is_keyed, texts_by_key
from hf_zeroshot.readers.columns import (
    ONLY_LATE,
    SPLIT_HEADERS,
    Table,
    choose_columns,
    header_language,
    holds_text,
    language_labels,
    open_table,
    plain_name,
)
from hf_zeroshot.recipe.schema import Entry

Record = Mapping[str, object]

TEXT_COLUMNS = ("text", "sentence")
_LABELLED_SAMPLE = 1000


def record_table(
    name: str, version: str, records: Callable[[], Iterable[Record]], wanted: Wanted, fewest: int
) -> Table:
    """Takes the records' keys for a table's columns. A key is the same in any case."""
    first, plain = list(islice(records(), FIRST_RECORDS)), cache(plain_name)
    spelt = {plain(key): key for record in first for key in flattened(record)}
    if not spelt:
        raise UsageError(f"{name} is empty. Check that it is the right file.")
    keys, header = list(spelt), list(spelt.values())

    def by_plain_key(record: Record) -> dict[str, object]:
        return {plain(key): value for key, value in flattened(record).items()}

    def cells_at(positions: Sequence[int]) -> Iterator[list[object]]:
        for number, values in enumerate(map(by_plain_key, records()), 1):
            for key in values.keys() - spelt.keys():
                if not wanted and header_language(key) and holds_text([sentence_of(values[key])]):
                    raise UsageError(f"{name} has '{key}' {ONLY_LATE}")
            row = [values.get(keys[position]) for position in positions]
            if any(isinstance(cell, list | dict | bytes) for cell in row):
                raise UsageError(f"{name}, row {number}: a language's cell holds a list or an object. Make it text.")
            yield row

    sample = [list(map(values.get, keys)) for values in map(by_plain_key, first)]
    is_nested = all(flattened(record) is not record for record in first)
    labels = None if wanted or is_nested else language_labels([header, *sample[:_LABELLED_SAMPLE]])
    layout = labels or choose_columns(name, header, sample, wanted, fewest, all_languages=is_nested)
    return Table(name, f"{version}{keys}", header, sample, layout, cells_at)


def flattened(record: Record) -> Record:
    """Returns a record with the languages of its `translation` column as columns of their own, beside its split."""
    nested = next((value for key, value in record.items() if key.strip().casefold() == "translation"), None)
    if not isinstance(nested, Mapping):
        return record
    if isinstance(nested.get("language"), list) and isinstance(nested.get("translation"), list):
        nested = dict(zip(nested["language"], nested["translation"], strict=False))
    return {**nested, **{key: value for key, value in record.items() if key.strip().casefold() in SPLIT_HEADERS}}


def json_lines(location: Location) -> Iterator[Record]:
    """Reads an object from each line. Numbers stay as they were written."""
    for number, line in enumerate(location.lines(), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line, strict=False, parse_int=str, parse_float=str)
        except (json.JSONDecodeError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise UsageError(f"{location.name}, line {number}: not a JSON object. JSON Lines has one on each line.")
        yield record


def parquet_rows(location: Location) -> Iterator[Record]:
    """Reads the records, a batch at a time."""
    with location.open() as file:
        try:
            for batch in parquet.ParquetFile(file).iter_batches(10_000):
                yield from batch.to_pylist(maps_as_pydicts="strict")
        except (pyarrow.ArrowInvalid, UnicodeDecodeError) as error:
            raise UsageError(f"{location.name} is not a whole Parquet file of UTF-8 text: {error}") from None


RECORD_READERS = {".jsonl": json_lines, ".ndjson": json_lines, ".json": json_lines, ".parquet": parquet_rows}


def has_keys(location: Location) -> bool:
    """Tells whether a file in `files` is of a format that is paired by key."""
    return location.suffix in (".po", ".properties", *RECORD_READERS) or (
        location.suffix == ".xml" and is_keyed(location)
    )


def text_column(location: Location) -> str | None:
    """Returns the column with the text, if the file holds records of one language, as those of FLORES+ do."""
    if location.suffix not in RECORD_READERS:
        return None
    try:
        first = list(islice(RECORD_READERS[location.suffix](location), 2))
    except UsageError:
        if location.suffix == ".json":
            return None
        raise
    # A .json file of one line is an object of messages, which may well have a key called "text".
    if len(first) < (2 if location.suffix == ".json" else 1):
        return None
    return next((column for column in TEXT_COLUMNS if isinstance(first[0].get(column), str)), None)


def open_keyed(sides: Mapping[str, Location]) -> Source:
    """Opens one file a language, whose texts are paired by key. A key that a file lacks leaves its cell empty."""
    if lines := [side.name for side in sides.values() if not has_keys(side)]:
        raise UsageError(f"{lines[0]} has lines of text, and another side has keys. Give all sides in one format.")

    def texts_of(language: str, side: Location) -> Mapping[str, object]:
        if column := text_column(side):
            return _texts_by_id(RECORD_READERS[side.suffix](side), column, side.name)
        if side.suffix in RECORD_READERS and side.suffix != ".json":
            raise UsageError(f"{side.name} has no column `text`. If it holds several languages, list it as a `table`.")
        return texts_by_key(side, language)

    name = " and ".join(side.name for side in sides.values())
    version = repr(["by key", *(side.version for side in sides.values())])
    return Source(name, list(sides), version, lambda: _paired_by_key(list(map(texts_of, sides, sides.values())), name))


def _texts_by_id(records: Iterable[Record], column: str, name: str) -> dict[str, object]:
    """Maps each record's `id`, or else its number, to its text."""
    texts: dict[str, object] = {}
    for number, record in enumerate(records):
        if (key := str(record.get("id", number))) in texts:
            raise UsageError(f"{name} repeats an id, {key}, so its rows can't be aligned. Give each row its own.")
        texts[key] = record.get(column)
    return texts


def _paired_by_key(sides: list[Mapping[str, object]], name: str) -> Iterator[list[object]]:
    """Yields a row for each key that any side has, in the order of the first side."""
    keys = dict.fromkeys(key for texts in sides for key in texts)
    if len(sides) > 1 and len(keys) == sum(map(len, sides)):
        raise UsageError(f"{name} share no key, so nothing can be paired. Check that they translate the same messages.")
    return ([texts.get(key) for texts in sides] for key in keys)


def open_dataset(entry: Entry, root: str, split: str, streaming: bool, fewest: int) -> Source:
    """Opens the entry's `dataset`. `split` is the one to read if the entry names none."""
    name = entry.dataset or ""
    if os.path.isdir(resolve(name, root)):
        name = resolve(name, root)
    split = entry.split or split
    if entry.configs:
        sides = {code: _load(name, config, split, entry.revision, False) for code, config in entry.configs.items()}
        return _joined_by_id(f"{name} ({split})", sides, entry.columns or {})
    dataset = _load(name, entry.config, split, entry.revision, streaming)
    return open_loaded(f"{name} ({entry.config or 'default'}, {split})", dataset, entry.columns, fewest)


def open_loaded(name: str, dataset: Dataset | IterableDataset, wanted: Wanted = None, fewest: int = 2) -> Source:
    """Opens a dataset that is already loaded."""
    table = record_table(name, getattr(dataset, "_fingerprint", name), lambda: _records(dataset), wanted, fewest)
    return open_table(table, "all", "train")


def _records(dataset: Dataset | IterableDataset) -> Iterator[Record]:
    for batch in dataset.iter(1000):
        yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def _load(
    name: str, config: str | None, split: str, revision: str | None, streaming: bool
) -> Dataset | IterableDataset:
    try:
        if streaming or "train" in split:
            return load_dataset(name, config, split=split, revision=revision, streaming=streaming)
        return _load_alone(name, config, split, revision)
    except Exception as error:  # network, access, format and naming errors share no base class
        if is_full_disk(error):
            raise
        version = f", revision {revision}" if revision else ""
        raise UsageError(
            f"Can't open the dataset {name} (config {config}, split {split}{version}): "
            f"{error} Check those names. For a gated dataset, accept its terms and run `hf auth login`."
        ) from None


def _load_alone(name: str, config: str | None, split: str, revision: str | None) -> Dataset:
    """Fetches only the files of this split, where `load_dataset` would fetch and convert those of all.

    It has a cache of its own, so that the library never takes it for the whole dataset, and yet finds it offline.
    """
    folder = cache_path(fingerprint("dataset", name, split, revision))
    builder = load_dataset_builder(name, config, revision=revision, cache_dir=str(folder))
    files, named = builder.config.data_files or {}, re.findall(r"[\w.]+", split)
    if any(other in named for other in files):
        for other in [other for other in files if other not in named]:
            del files[other]
    builder.download_and_prepare(verification_mode="no_checks")
    return builder.as_dataset(split)


def _joined_by_id(name: str, sides: Mapping[str, Dataset], columns: Mapping[str, str]) -> Source:
    """Opens one config a language, as FLORES+ has."""
    text_columns = {}
    for language, dataset in sides.items():
        candidates = [columns[language]] if language in columns else TEXT_COLUMNS
        present = [column for column in candidates if column in dataset.column_names]
        if not present or "id" not in dataset.column_names:
            raise UsageError(
                f"The '{language}' config of {name} needs the columns id and {candidates[0]}, and has "
                f"{', '.join(dataset.column_names)}. Name the text's column in `columns`."
            )
        text_columns[language] = present[0]

    def cells() -> Iterator[list[object]]:
        return _paired_by_key([_texts_by_id(_records(sides[code]), text_columns[code], name) for code in sides], name)

    return Source(name, list(sides), repr([text_columns, [side._fingerprint for side in sides.values()]]), cells)
