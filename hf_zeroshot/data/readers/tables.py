"""Files that hold all their languages, known by their suffix."""

from functools import partial

from hf_zeroshot.data.readers.catalogues import open_catalogue
from hf_zeroshot.data.readers.location import Location
from hf_zeroshot.data.readers.records import RECORD_READERS, open_records
from hf_zeroshot.data.readers.sheets.delimited import open_delimited
from hf_zeroshot.data.readers.sheets.workbooks import open_workbook
from hf_zeroshot.data.readers.source import Source
from hf_zeroshot.data.readers.units import open_units
from hf_zeroshot.data.readers.xml_formats import xml_units
from hf_zeroshot.recipe.schema import Entry
from hf_zeroshot.runtime.errors import UsageError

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
