"""Excel workbooks."""

import datetime
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from xml.etree.ElementTree import ParseError

import openpyxl
from openpyxl.utils.escape import unescape

from hf_zeroshot.data.readers.grids import HEADER_WITHIN, Row, find_header, open_grid, wanted_positions
from hf_zeroshot.data.readers.location import Location
from hf_zeroshot.data.readers.source import Source, Wanted
from hf_zeroshot.runtime.errors import UsageError


def open_workbook(location: Location, sheet: str | None, wanted: Wanted, fewest: int) -> Source:
    """The sheet of that name, or else the only one that has the columns."""

    def rows(title: str) -> Iterator[Row]:
        with _workbook(location) as book:
            # Some programs record a wrong size, which would cut the sheet short.
            book[title].reset_dimensions()
            for number, cells in enumerate(book[title].iter_rows(), 1):
                yield Row(number, [_as_shown(cell.value, cell.number_format) for cell in cells])

    def fits(title: str) -> bool:
        top = list(islice(rows(title), HEADER_WITHIN))
        positions = list((wanted_positions(wanted) or {}).values())
        return bool(find_header(top, wanted, fewest) or (positions and any(all(row.texts(positions)) for row in top)))

    with _workbook(location) as book:
        titles = [page.title for page in book.worksheets]
    if sheet is None:
        fitting = list(filter(fits, titles)) or titles[:1]
    else:
        fitting = [title for title in titles if title.strip().casefold() == sheet.strip().casefold()]
    if len(fitting) != 1:
        raise UsageError(f"{location.name} has the sheets {', '.join(fitting or titles)}. Choose one with `sheet`.")
    return open_grid(location.name, location.version + fitting[0], partial(rows, fitting[0]), wanted, fewest)


@contextmanager
def _workbook(location: Location) -> Iterator[openpyxl.Workbook]:
    with location.open() as file:
        try:
            yield openpyxl.load_workbook(file, read_only=True, data_only=True)
        except (KeyError, ValueError, ParseError) as error:
            raise UsageError(f"Can't read {location.name} as a workbook: {error}. Save it again as .xlsx.") from None


def _as_shown(value: object, number_format: str | None) -> object:
    """What the cell shows, but for dates, which are written as in 2024-05-01."""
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
