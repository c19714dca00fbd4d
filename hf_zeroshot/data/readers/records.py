"""Rows that come as mappings: JSON Lines, Parquet and datasets."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import islice

import pyarrow
from pyarrow import parquet

from hf_zeroshot.data.readers.columns import choose_columns, flattened, header_language, holds_text, plain_name
from hf_zeroshot.data.readers.labels import language_labels, open_labelled, split_column, split_label
from hf_zeroshot.data.readers.location import Location
from hf_zeroshot.data.readers.source import FIRST_RECORDS, Source, SplitLabel, Wanted, sentence_of
from hf_zeroshot.runtime.errors import UsageError

Record = Mapping[str, object]

_LABELLED_SAMPLE = 1000


def open_records(
    name: str, version: str, records: Callable[[], Iterable[Record]], wanted: Wanted, fewest: int
) -> Source:
    """Opens the records' languages. A key is the same in any case."""
    first = list(islice(records(), FIRST_RECORDS))
    keys = dict.fromkeys(key for record in first for key in flattened(record))
    if not keys:
        raise UsageError(f"{name} is empty. Check that it is the right file.")
    plain = cache(plain_name)
    spelt = {plain(key): key for key in keys}

    def by_plain_key(record: Record) -> dict[str, object]:
        return {plain(key): value for key, value in flattened(record).items()}

    def values_of(record: Record) -> list[object]:
        return list(map(by_plain_key(record).get, spelt))

    sample = [] if wanted else list(map(values_of, first))
    nested = all(flattened(record) is not record for record in first)
    names = list(spelt.values())
    split_key = next((key for key in first[0] if split_column([key], [[r.get(key)] for r in first]) is not None), None)
    if not (wanted or nested) and (labels := language_labels([names, *sample[:_LABELLED_SAMPLE]])):
        split_at = None if split_key is None else list(spelt).index(plain(split_key))
        return open_labelled(name, version, lambda: map(values_of, records()), labels, split_at)
    columns = choose_columns(names, sample, wanted, fewest, name, all_languages=nested)
    headers = {language: names[position] for language, position in columns.positions.items()}
    chosen = list(map(plain, headers.values()))

    def cells() -> Iterator[list[object] | SplitLabel]:
        for number, record in enumerate(records(), 1):
            values = by_plain_key(record)
            for key in () if wanted else values.keys() - spelt.keys():
                if header_language(key) and holds_text([sentence_of(values[key])]):
                    raise UsageError(
                        f"{name} has '{key}' only after row {FIRST_RECORDS:,}. List the languages to read in `columns`."
                    )
            row = list(map(values.get, chosen))
            if any(isinstance(cell, list | dict | bytes) for cell in row):
                raise UsageError(f"{name}, row {number}: a language's cell holds a list or an object. Make it text.")
            if split_key is not None:
                yield split_label([record.get(split_key)], 0)
            yield row

    return Source(
        name, list(headers), f"{version}{headers}", cells, headers, columns.guesses, has_splits=split_key is not None
    )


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
        except pyarrow.ArrowInvalid as error:
            raise UsageError(f"{location.name} is not a whole Parquet file: {error}") from None
        except UnicodeDecodeError as error:
            raise UsageError(
                f"{location.name} holds text that is not UTF-8: {error.object[:60]!r}. Correct it."
            ) from None


RECORD_READERS = {".jsonl": json_lines, ".ndjson": json_lines, ".json": json_lines, ".parquet": parquet_rows}
