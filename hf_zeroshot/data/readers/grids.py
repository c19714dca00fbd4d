"""Tables with a header row, as people and spreadsheets save them: TSV, CSV and Excel."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import openpyxl

from hf_zeroshot.data.readers.columns import choose_columns, is_header
from hf_zeroshot.data.readers.location import Location
from hf_zeroshot.data.readers.source import MAX_LINE_BYTES, Source, sentence_of
from hf_zeroshot.errors import UsageError

Grid = Callable[[], Iterator[tuple[int, Sequence[Any]]]]  # rows, each with its line number
Wanted = Mapping[str, str] | None

_HEADER_WITHIN = 30
_CELL_LINES = 30
_OPEN_CELL = re.compile(r'"(?:[^"]|"")*+')
_QUOTED_CELL = re.compile(_OPEN_CELL.pattern + '"')


def open_delimited(location: Location, wanted: Wanted, fewest: int) -> Source:
    first_lines = [line.replace("\r", "") for line in islice(location.lines(), _HEADER_WITHIN)]
    usual = "," if location.file_name.endswith(".csv") else "\t"
    for skipped, line in enumerate(first_lines):
        for delimiter in dict.fromkeys([usual, "\t", ",", ";", "|"]):
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != "\t"), [])
            if is_header(names, wanted, fewest):
                # A TSV has no quoting, unless its header shows that it was written with it.
                unquoted = delimiter == "\t" and '"' not in line
                grid = (
                    partial(_tab_rows, location, skipped, len(line.split("\t")))
                    if unquoted
                    else partial(_csv_rows, location, skipped, delimiter)
                )
                return _open_grid(location.name, location.version, grid, wanted, fewest, refuses_extra_cells=True)
    return _open_grid(
        location.name, "", lambda: enumerate(line.strip().split(usual) for line in first_lines), wanted, fewest
    )


def _tab_rows(location: Location, skipped: int, width: int) -> Iterator[tuple[int, list[str]]]:
    """Spreadsheets still quote a cell that holds a quote or a line break. Any other quote is text."""
    lines = ((number, line.rstrip("\r\n")) for number, line in islice(enumerate(location.lines(), 1), skipped, None))
    ahead = deque(islice(lines, _CELL_LINES))
    while ahead:
        number, line = ahead.popleft()
        cells = line.split("\t")
        if _OPEN_CELL.fullmatch(cells[-1]):
            cells = _take_rest_of_row(line, ahead, width) or cells
        ahead.extend(islice(lines, _CELL_LINES - len(ahead)))
        yield number, [_unquoted(cell) if cell.startswith('"') else cell for cell in cells]


def _take_rest_of_row(text: str, ahead: deque[tuple[int, str]], width: int) -> list[str] | None:
    """The row's cells, if the next lines close its open quote and leave it as wide as the header."""
    for count, (_, line) in enumerate(ahead, 1):
        text += "\n" + line
        cells = text.split("\t")
        if len(cells) > width:
            break
        closed = all(_QUOTED_CELL.fullmatch(cell) for cell in cells if "\n" in cell)
        if len(cells) == width and closed and not _OPEN_CELL.fullmatch(cells[-1]):
            for _ in range(count):
                ahead.popleft()
            return cells
    return None


def _unquoted(cell: str) -> str:
    needed_quotes = ('""' in cell or "\n" in cell) and _QUOTED_CELL.fullmatch(cell)
    return cell[1:-1].replace('""', '"') if needed_quotes else cell


def _csv_rows(location: Location, skipped: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(MAX_LINE_BYTES)
    lines = (line.rstrip().replace("\r", " ") + "\n" for line in islice(location.lines(), skipped, None))
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=delimiter != "\t")
    number = skipped + 1
    try:
        for cells in reader:
            yield number, cells
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f'{location.name}, line {number}: a quote is unbalanced ({error}). Inside a quoted cell, write it as "".'
        ) from None


def open_workbook(location: Location, sheet: str | None, wanted: Wanted, fewest: int) -> Source:
    def rows(title: str) -> Iterator[tuple[int, Sequence[Any]]]:
        with location.open() as file:
            page = openpyxl.load_workbook(file, read_only=True, data_only=True)[title]
            # Some programs record a wrong size, which would cut the sheet short.
            page.reset_dimensions()
            yield from enumerate(page.iter_rows(values_only=True), 1)

    with location.open() as file:
        titles = [page.title for page in openpyxl.load_workbook(file, read_only=True).worksheets]
    if sheet is None:
        fitting = [title for title in titles if _header(partial(rows, title), wanted, fewest)] or titles[:1]
    else:
        fitting = [title for title in titles if title.strip().casefold() == sheet.strip().casefold()]
    if len(fitting) != 1:
        raise UsageError(f"{location.name} has the sheets {', '.join(fitting or titles)}. Choose one with `sheet`.")
    return _open_grid(location.name, location.version + fitting[0], partial(rows, fitting[0]), wanted, fewest)


def _header(grid: Grid, wanted: Wanted, fewest: int) -> tuple[int, Sequence[Any]] | None:
    return next((row for row in islice(grid(), _HEADER_WITHIN) if is_header(row[1], wanted, fewest)), None)


def _open_grid(
    name: str, version: str, grid: Grid, wanted: Wanted, fewest: int, refuses_extra_cells: bool = False
) -> Source:
    top = [row for row in islice(grid(), 2 * _HEADER_WITHIN) if any(map(sentence_of, row[1]))]
    if not top:
        raise UsageError(f"{name} is empty. Check that it is the right file.")
    header_line, names = _header(grid, wanted, fewest) or max(top, key=lambda row: len(row[1]))
    columns = choose_columns(names, wanted, fewest, name)
    if not wanted and "no" in columns and len(columns) > fewest:
        # Over a column of numbers, it is short for "number".
        below = [sentence_of(cell) for line, row in top if line > header_line for cell in row[columns["no"] :][:1]]
        if all(cell.isdecimal() for cell in below if cell):
            del columns["no"]

    def cells() -> Iterator[list[Any]]:
        for line, row in grid():
            if line <= header_line or row == names:
                continue
            if refuses_extra_cells and len(row) > len(names) and any(map(sentence_of, row[len(names) :])):
                raise UsageError(
                    f"{name}, line {line}: {len(row)} cells under a header of {len(names)}. "
                    "A sentence there holds the separator: quote it in a CSV, or remove the tab in a TSV."
                )
            if any(map(sentence_of, row)):
                yield [row[position] if position < len(row) else None for position in columns.values()]

    return Source(name, list(columns), f"{version}{columns}", cells)
