"""Files that hold all their languages: TSV, CSV, Excel, JSON Lines, Parquet and TMX."""

import json
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any
from xml.etree import ElementTree

import pyarrow
from pyarrow import parquet

from hf_zeroshot.data.readers.grids import open_delimited, open_workbook
from hf_zeroshot.data.readers.location import Location
from hf_zeroshot.data.readers.records import open_records
from hf_zeroshot.data.readers.source import Source
from hf_zeroshot.errors import UsageError
from hf_zeroshot.languages import tidy_code
from hf_zeroshot.recipe import Entry

_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_TMX_MARKUP = ("bpt", "ept", "it", "ph", "ut")


def open_table(entry: Entry, root: str, streaming: bool, fewest: int) -> Source:
    location = Location(entry.table or "", root, streaming)
    suffix = PurePosixPath(location.file_name).suffix
    if suffix in (".tsv", ".tab", ".txt", ".csv"):
        return open_delimited(location, entry.columns, fewest)
    if suffix in (".xlsx", ".xlsm"):
        return open_workbook(location, entry.sheet, entry.columns, fewest)
    readers = {
        ".jsonl": lambda: _json_lines(location),
        ".ndjson": lambda: _json_lines(location),
        ".json": lambda: _json_lines(location),
        ".parquet": lambda: _parquet_rows(location),
        ".tmx": lambda: _translation_units(location, {name.casefold() for name in (entry.columns or {}).values()}),
    }
    if suffix not in readers:
        raise UsageError(
            f"Can't tell what {location.name} is. A table ends in .tsv, .csv, .xlsx, .jsonl, .parquet or .tmx."
        )
    return open_records(location.name, location.version, readers[suffix], entry.columns, fewest)


def _json_lines(location: Location) -> Iterator[dict[str, Any]]:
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


def _parquet_rows(location: Location) -> Iterator[dict[str, Any]]:
    with location.open() as file:
        try:
            for batch in parquet.ParquetFile(file).iter_batches(10_000):
                yield from batch.to_pylist(maps_as_pydicts="strict")
        except pyarrow.ArrowInvalid as error:
            raise UsageError(f"{location.name} is not a whole Parquet file: {error}") from None


def _translation_units(location: Location, exact_names: set[str]) -> Iterator[dict[str, str]]:
    """`de-DE` counts as `de`, unless `columns` asks for it by its whole name."""
    with location.open() as file:
        try:
            body = None
            for event, element in ElementTree.iterparse(file, ("start", "end")):
                if event == "start" and _local_name(element) == "body":
                    body = element
                elif event == "end" and _local_name(element) == "tu" and body is not None:
                    yield _variants(element, exact_names, location.name)
                    body.clear()
        except ElementTree.ParseError as error:
            raise UsageError(f"{location.name} is not valid TMX: {error}. Correct it there.") from None


def _variants(unit: ElementTree.Element, exact_names: set[str], origin: str) -> dict[str, str]:
    texts: dict[str, str] = {}
    spelt: dict[str, str] = {}
    for variant in unit.iterfind("{*}tuv"):
        name = variant.get(_XML_LANG) or variant.get("lang") or ""
        key = name if name.casefold() in exact_names else tidy_code(name).replace("_", "-").partition("-")[0]
        if not exact_names and spelt.setdefault(key, name) != name:
            raise UsageError(f"{origin} has both {spelt[key]} and {name}. Choose, as in columns: {{{key}: {name}, …}}.")
        # In TMX, `id` can only be Indonesian.
        key = "ind" if key == "id" and not exact_names else key
        texts.setdefault(key, "".join(map(_running_text, variant.iterfind("{*}seg"))))
    return texts


def _local_name(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]


def _running_text(element: ElementTree.Element) -> str:
    inner = [
        ("" if _local_name(child) in _TMX_MARKUP else _running_text(child)) + (child.tail or "") for child in element
    ]
    return (element.text or "") + "".join(inner)
