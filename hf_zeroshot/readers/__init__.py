"""Opens every kind of recipe entry as rows with one cell a language.

Each reader is imported when its kind of file is met, so that `translate` loads none of them.
"""

import os
from collections.abc import Iterator
from functools import partial

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.sources import Location, Source
from hf_zeroshot.recipe.schema import Entry

DELIMITED = (".tsv", ".tab", ".txt", ".csv")
WORKBOOKS = (".xlsx", ".xlsm")
_RECORDS = (".jsonl", ".ndjson", ".json", ".parquet")
_XML = (".tmx", ".xlf", ".xliff", ".sdlxliff", ".mqxliff", ".mxliff", ".xml")
_CATALOGUES = (".po", ".mo")
TABLE_SUFFIXES = (*DELIMITED, *WORKBOOKS, *_RECORDS, *_XML, *_CATALOGUES)


def _open_table(location: Location, entry: Entry, split: str, fewest: int) -> Source:
    """Opens the entry's `table`, which must have at least `fewest` languages."""
    from hf_zeroshot.readers import catalogues, columns, records, sheets

    if location.suffix in (*_XML, *_CATALOGUES):
        columns.refuse_split(location.name, entry.split)
        if location.suffix in _CATALOGUES:
            return catalogues.open_catalogue(location, entry.columns)
        units = partial(catalogues.xml_units, location)
        return columns.open_units(location.name, location.version, units, entry.columns)
    if location.suffix in DELIMITED:
        table = sheets.delimited_table(location, entry.columns, fewest)
    elif location.suffix in WORKBOOKS:
        table = sheets.workbook_table(location, entry.sheet, entry.columns, fewest)
    elif location.suffix in _RECORDS:
        rows = partial(records.RECORD_READERS[location.suffix], location)
        table = records.record_table(location.name, location.version, rows, entry.columns, fewest)
    else:
        raise UsageError(
            f"Can't tell what {location.name} is. A table ends in .tsv, .csv, .xlsx, .jsonl, .parquet, .tmx, .xlf, "
            ".xml, .po or .mo. List files of one language each under `files`."
        )
    return columns.open_table(table, entry.split, split)


def open_entry(entry: Entry, root: str, split: str, streaming: bool = False) -> Source:
    """Finds the entry's files and languages, without a pass over its text.

    Args:
        split: The list of the recipe's `data` that the entry is in.
    """
    from hf_zeroshot.readers import lines, records

    fewest, wanted_split = (1, "train") if split == "monolingual" else (2, split)
    if entry.files:
        sides = {language: Location(name, root, streaming) for language, name in entry.files.items()}
        source = records.open_keyed(sides) if any(map(records.has_keys, sides.values())) else lines.open_lines(sides)
    elif entry.table:
        source = _open_table(Location(entry.table, root, streaming), entry, wanted_split, fewest)
    else:
        source = records.open_dataset(entry, root, wanted_split, streaming, fewest)
    if len(source.languages) < fewest:
        raise UsageError(f"{source.name} gives only {source.languages}. An entry in data.{split} needs two languages.")
    for language in {language for direction in entry.directions or () for language in direction}:
        if language not in source.languages:
            raise UsageError(
                f"directions names '{language}', but {source.name} has only {', '.join(source.languages)}. Correct it."
            )
    return source


def table_rows(path: str | os.PathLike[str]) -> Iterator[dict[str, str]]:
    """Yields the rows of any table that names its languages, as text by language code, without cleaning them."""
    source = open_entry(Entry(table=os.path.abspath(os.path.expanduser(path)), split="all"), ".", "train")
    for row in source.rows(keep_line_breaks=True):
        yield {language: text for language, text in zip(source.languages, row, strict=True) if text}
