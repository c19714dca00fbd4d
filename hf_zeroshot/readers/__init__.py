"""Opens every kind of recipe entry as rows with one cell a language."""

import os
from collections.abc import Iterator
from functools import partial

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.readers.catalogues import open_catalogue, xml_units
from hf_zeroshot.readers.columns import open_units, rows_of_split
from hf_zeroshot.readers.lines import open_lines
from hf_zeroshot.readers.records import RECORD_READERS, has_keys, open_dataset, open_keyed, open_records
from hf_zeroshot.readers.sheets import open_delimited, open_workbook
from hf_zeroshot.readers.source import Location, Source
from hf_zeroshot.recipe.schema import Entry

# Files that hold all their languages, known by their suffix.

DELIMITED = (".tsv", ".tab", ".txt", ".csv")
WORKBOOKS = (".xlsx", ".xlsm")
_XML = (".tmx", ".xlf", ".xliff", ".sdlxliff", ".mqxliff", ".mxliff", ".xml")
TABLE_SUFFIXES = (*DELIMITED, *WORKBOOKS, *_XML, *RECORD_READERS, ".po")


def open_table(entry: Entry, root: str, streaming: bool, fewest: int) -> Source:
    """Opens the entry's `table`, which must have at least `fewest` languages."""
    location = Location(entry.table or "", root, streaming)
    if location.suffix in DELIMITED:
        return open_delimited(location, entry.columns, fewest)
    if location.suffix in WORKBOOKS:
        return open_workbook(location, entry.sheet, entry.columns, fewest)
    if location.suffix in RECORD_READERS:
        records = partial(RECORD_READERS[location.suffix], location)
        return open_records(location.name, location.version, records, entry.columns, fewest)
    if location.suffix in _XML:
        return open_units(location.name, location.version, partial(xml_units, location), entry.columns)
    if location.suffix == ".po":
        return open_catalogue(location, entry.columns)
    raise UsageError(
        f"Can't tell what {location.name} is. A table ends in .tsv, .csv, .xlsx, .jsonl, .parquet, .tmx, .xlf, .xml "
        "or .po. List files of one language each under `files`."
    )


def open_entry(entry: Entry, root: str, split: str, streaming: bool = False) -> Source:
    """Finds the entry's files and languages, without a pass over its text.

    Args:
        split: The list of the recipe's `data` that the entry is in.
    """
    fewest, wanted_split = (1, "train") if split == "monolingual" else (2, split)
    if entry.files:
        sides = {language: Location(name, root, streaming) for language, name in entry.files.items()}
        source = open_keyed(sides) if any(map(has_keys, sides.values())) else open_lines(sides)
    elif entry.table:
        source = rows_of_split(open_table(entry, root, streaming, fewest), entry.split, wanted_split)
    else:
        source = open_dataset(entry, root, wanted_split, streaming, fewest)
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
