"""Rows that come as mappings: JSON Lines, Parquet, TMX and datasets."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import islice
from typing import Any

from hf_zeroshot.data.readers.columns import choose_columns, find_columns, flattened
from hf_zeroshot.data.readers.source import Source
from hf_zeroshot.errors import UsageError

Records = Callable[[], Iterable[Mapping[str, Any]]]

# How far to look for the languages.
_FIRST_RECORDS = 10_000


def open_records(name: str, version: str, records: Records, wanted: Mapping[str, str] | None, fewest: int) -> Source:
    keys = dict.fromkeys(key for record in islice(records(), _FIRST_RECORDS) for key in flattened(record))
    if not keys:
        raise UsageError(f"{name} is empty. Check that it is the right file.")
    one_spelling = list({key.strip().casefold(): key for key in keys}.values())
    languages = list(choose_columns(one_spelling, wanted, fewest, name))

    @cache
    def language_of(key: str) -> str | None:
        language = next(iter(find_columns([key], wanted)), None)
        if language is None:
            return None
        for known in languages:
            if known.casefold() == language.casefold():
                return known
        raise UsageError(f"{name} has '{key}' only after row {_FIRST_RECORDS:,}. List its languages in `columns`.")

    def cells() -> Iterator[list[Any]]:
        for number, record in enumerate(records(), 1):
            by_language = {language_of(key): value for key, value in flattened(record).items()}
            row = [by_language.get(language) for language in languages]
            if any(isinstance(cell, list | dict) for cell in row):
                raise UsageError(f"{name}, row {number}: a language's cell holds a list or an object. Make it text.")
            yield row

    return Source(name, languages, f"{version}{wanted}", cells)
