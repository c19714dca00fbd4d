"""Files that hold all their languages, known by their suffix."""

from functools import partial
from pathlib import PurePosixPath

from hf_zeroshot.data.readers.catalogues import open_catalogue
from hf_zeroshot.data.readers.delimited import open_delimited
from hf_zeroshot.data.readers.location import Location
from hf_zeroshot.data.readers.records import json_lines, open_records, parquet_rows
from hf_zeroshot.data.readers.source import Source
from hf_zeroshot.data.readers.units import open_units
from hf_zeroshot.data.readers.workbooks import open_workbook
from hf_zeroshot.data.readers.xml_formats import xml_units
from hf_zeroshot.recipe import Entry
from hf_zeroshot.runtime.errors import UsageError

DELIMITED = (".tsv", ".tab", ".txt", ".csv")
WORKBOOKS = (".xlsx", ".xlsm")
_XML = (".tmx", ".xlf", ".xliff", ".xml")
_RECORDS = {".jsonl": json_lines, ".ndjson": json_lines, ".json": json_lines, ".parquet": parquet_rows}
TABLE_SUFFIXES = (*DELIMITED, *WORKBOOKS, *_XML, *_RECORDS, ".po")


def open_table(entry: Entry, root: str, streaming: bool, fewest: int) -> Source:
    """The entry's `table`, which must have at least `fewest` languages."""
    location = Location(entry.table or "", root, streaming)
    suffix = PurePosixPath(location.file_name).suffix
    if suffix in DELIMITED:
        return open_delimited(location, entry.columns, fewest)
    if suffix in WORKBOOKS:
        return open_workbook(location, entry.sheet, entry.columns, fewest)
    if suffix in _RECORDS:
        return open_records(location.name, location.version, partial(_RECORDS[suffix], location), entry.columns, fewest)
    if suffix in _XML:
        return open_units(location.name, location.version, partial(xml_units, location), entry.columns)
    if suffix == ".po":
        return open_catalogue(location, entry.columns)
    raise UsageError(
        f"Can't tell what {location.name} is. A table ends in .tsv, .csv, .xlsx, .jsonl, .parquet, .tmx, .xlf, .xml "
        "or .po."
    )
