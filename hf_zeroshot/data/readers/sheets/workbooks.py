"""Excel workbooks."""

import datetime
import io
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice, repeat
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from hf_zeroshot.data.readers.location import Location
from hf_zeroshot.data.readers.sheets.grids import (
    HEADER_WITHIN,
    SAMPLE_ROWS,
    UNCOMPUTED,
    Row,
    find_header,
    open_grid,
    wanted_positions,
)
from hf_zeroshot.data.readers.source import Source, Wanted
from hf_zeroshot.runtime.errors import UsageError

_MAX_UNPACKED_BYTES = 1_000_000_000
# Text packs to about a fifth, and empty formatted cells to a thirtieth. A small workbook may pack as it likes.
_MAX_PACKING, _SMALL_BYTES = 100, 10_000_000
_MAX_COLUMNS = 500
_MAX_ROWS = 1_048_576  # Excel's own limit
# Programs that write formulas without computing them store no value, or 0.
_FORMULA_WITHOUT_VALUE = re.compile(rb"(?:</f>|<f [^<>]{0,200}/>)\s{0,20}(?:</c>|<v ?/>|<v>0?</v>)")
_SCANNED_AT_ONCE, _OVERLAP = 1 << 20, 300


class _Workbook:
    """A workbook, loaded once for all its sheets. Their cells are parsed only as they are read."""

    def __init__(self, location: Location) -> None:
        self._name = location.name
        with location.open() as file, self._reading():
            packed = file.read(_MAX_UNPACKED_BYTES + 1)
            archive = zipfile.ZipFile(io.BytesIO(packed))
            size = sum(member.file_size for member in archive.infolist())
            if size > min(_MAX_UNPACKED_BYTES, max(_SMALL_BYTES, _MAX_PACKING * len(packed))):
                raise UsageError(
                    f"{location.name} unpacks to {size / 1e6:,.0f} MB, and a workbook may unpack to 1,000 MB and "
                    f"{_MAX_PACKING} times its size. Save the sheet as CSV."
                )
            self._values = openpyxl.load_workbook(io.BytesIO(packed), read_only=True, data_only=True, keep_links=False)
            # The library shows either values or formulas, so finding the missing values takes a second reading.
            self._formulas = None
            if _may_lack_values(archive):
                self._formulas = openpyxl.load_workbook(io.BytesIO(packed), read_only=True, keep_links=False)
        self.tops = {
            sheet.title: list(islice(self.rows(sheet.title, _MAX_COLUMNS, SAMPLE_ROWS), HEADER_WITHIN))
            for sheet in self._values.worksheets
        }

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        # XML parsers' errors are SyntaxErrors.
        except (LookupError, ValueError, TypeError, SyntaxError, zipfile.BadZipFile) as error:
            raise UsageError(f"Can't read {self._name} as a workbook: {error}. Save it again as .xlsx.") from None

    def rows(self, title: str, width: int, last: int = _MAX_ROWS) -> Iterator[Row]:
        """Yields the rows up to `last` that are not blank, each cut after its last filled cell within `width`."""
        # Given bounds, the library ignores the size that the file records, which is often wrong.
        bounds, blank = {"max_col": width, "max_row": last}, None
        with self._reading():
            formula_rows = self._formulas[title].iter_rows(**bounds) if self._formulas else repeat(None)
            rows = zip(self._values[title].iter_rows(**bounds), formula_rows, strict=False)
            for number, (cells, formulas) in enumerate(rows, 1):
                # One object stands for every row of a gap, of which there may be a million.
                if cells is not blank and (values := _shown(cells, formulas)):
                    yield Row(number, values)
                else:
                    blank = cells


_last_loaded: dict[tuple[str, str], _Workbook] = {}


def _load(location: Location) -> _Workbook:
    """Loads a workbook unless it was the last one loaded, so that entries for many of its sheets share the work."""
    key = (location.name, location.version)
    if key not in _last_loaded:
        _last_loaded.clear()
        _last_loaded[key] = _Workbook(location)
    return _last_loaded[key]


def filled_sheets(location: Location) -> list[str]:
    """Lists the titles of the sheets that hold anything."""
    return [title for title, top in _load(location).tops.items() if top]


def open_workbook(location: Location, sheet: str | None, wanted: Wanted, fewest: int) -> Source:
    """Opens the sheet of that name, or else the only one that has the columns, with a warning of the others."""
    tops, positions = _load(location).tops, list((wanted_positions(wanted) or {}).values())

    def fits(title: str) -> bool:
        by_position = positions and any(all(row.texts(positions)) for row in tops[title])
        return bool(by_position or find_header(tops[title], wanted, fewest))

    if sheet is None:
        fitting = list(filter(fits, tops)) or filled_sheets(location)[:1] or list(tops)[:1]
    else:
        fitting = [title for title in tops if title.strip().casefold() == sheet.strip().casefold()]
    if len(fitting) != 1:
        raise UsageError(f"{location.name} has the sheets {', '.join(fitting or tops)}. Choose one with `sheet`.")
    title = fitting[0]
    width = min(_MAX_COLUMNS, max([1, *(len(row.cells) for row in tops[title]), *(n + 1 for n in positions)]))
    name = location.name if sheet is None else f"{location.name} (sheet {title})"
    source = open_grid(name, location.version + title, partial(_rows, location, title, width), wanted, fewest)
    if sheet is None and (others := [other for other in filled_sheets(location) if other != title]):
        guess = f"{name}: only the sheet {title} is read, and not {', '.join(others)}. Name each to read in `sheet`."
        return replace(source, guesses=[*source.guesses, guess])
    return source


def _rows(location: Location, title: str, width: int) -> Iterator[Row]:
    return _load(location).rows(title, width)


def _may_lack_values(archive: zipfile.ZipFile) -> bool:
    for name in archive.namelist():
        if "worksheets/" in name:
            with archive.open(name) as sheet:
                block = b""
                while more := sheet.read(_SCANNED_AT_ONCE):
                    if _FORMULA_WITHOUT_VALUE.search(block := block[-_OVERLAP:] + more):
                        return True
    return False


def _shown(cells: Sequence[Any], formulas: Sequence[Any] | None) -> list[object]:
    values = [None if cell.value is None else _as_shown(cell.value, cell.number_format) for cell in cells]
    for position, formula in enumerate(formulas or ()):
        # A formula that was computed to empty text has another type.
        if formula.data_type == "f" and cells[position].data_type == "n" and not cells[position].value:
            values[position] = UNCOMPUTED
    while values and values[-1] is None:
        values.pop()
    return values


def _as_shown(value: object, number_format: str | None) -> object:
    """Returns what the cell shows, but for dates, which are written as in 2024-05-01."""
    if isinstance(value, str):
        # A character beyond U+FFFF is escaped as two halves.
        return unescape(value).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime | datetime.time):
        return str(value).removesuffix(" 00:00:00").removesuffix(":00")
    if isinstance(value, int | float):
        if shape := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", number_format or ""):
            digits, decimals, percent = len(shape[1]), len(shape[2] or ""), shape[3]
            return f"{value * (100 if percent else 1):.{decimals}f}".zfill(digits) + percent
        return f"{value:.15g}"
    return value
