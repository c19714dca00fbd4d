"""TSV and CSV, as people and spreadsheets save them."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, pairwise

from hf_zeroshot.data.readers.location import Location
from hf_zeroshot.data.readers.sheets.grids import (
    HEADER_WITHIN,
    SAMPLE_ROWS,
    Row,
    find_header,
    open_grid,
    wanted_positions,
)
from hf_zeroshot.data.readers.source import MAX_LINE_BYTES, Source, Wanted
from hf_zeroshot.runtime.errors import UsageError

_CELL_LINES = 30
_OPEN_CELL = re.compile(r'"(?:[^"]|"")*+')
_QUOTED_CELL = re.compile(_OPEN_CELL.pattern + '"')
_QUOTED_BETWEEN_TABS = re.compile(r"(?<![^\t\n])" + _QUOTED_CELL.pattern + r"(?![^\t\n])")
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*')


def open_delimited(location: Location, wanted: Wanted, fewest: int) -> Source:
    """Opens a TSV or CSV. Its separator is the one under which a header appears, or else that gives even rows."""
    top = [line.rstrip("\r\n").replace("\r", " ") for line in islice(location.lines(), SAMPLE_ROWS)]
    usual = "," if location.file_name.endswith(".csv") else "\t"
    declared = _SEPARATOR_LINE.fullmatch(top[0]) if top else None
    delimiters = list(dict.fromkeys([usual, "\t", ";", "|", ","]))
    split = {
        delimiter: [_loose_row(n, line, delimiter) for n, line in enumerate(top[:HEADER_WITHIN], 1)][bool(declared) :]
        for delimiter in ([declared[1]] if declared else delimiters)
    }
    headers = {delimiter: row for delimiter, rows in split.items() if (row := find_header(rows, wanted, fewest))}
    if headers:
        # A title such as "English, German" is no header in a file of tabs.
        delimiter = min(
            headers, key=lambda sign: (sign != "\t", headers[sign].split_at is not None, headers[sign].line)
        )
        skipped, width = headers[delimiter].line - 1, len(headers[delimiter].cells)
        quoted = '"' in top[skipped]
    else:
        needed = max((wanted_positions(wanted) or {"": 1}).values()) + 1
        evenness = {delimiter: _evenness(top, delimiter, needed) for delimiter in split}
        has_tabs = usual == "\t" and evenness.get("\t", (0, 0))[0]
        delimiter = "\t" if has_tabs else max(split, key=lambda sign: (evenness[sign][0], -evenness[sign][1]))
        delimiter = delimiter if declared or (evenness[delimiter][0] and needed > 1) else usual
        skipped, width = int(bool(declared)), evenness[delimiter][1]
        quoted = not any(map(str.isalpha, _QUOTED_BETWEEN_TABS.sub("", "\n".join(top[skipped:]))))
    # A TSV has no quoting, unless its header or all its cells show that it was written with it.
    if delimiter == "\t" and not quoted:
        grid = partial(_tab_rows, location, skipped, width, _is_from_spreadsheet(top[skipped:]))
    else:
        grid = partial(_csv_rows, location, skipped, delimiter, width)
    titles = [row for row in split[delimiter] if row.line <= skipped and row.is_filled]
    if headers and headers[delimiter].split_at is not None:
        # A space follows the header's commas too, so it does not mark a title.
        titles = [Row(row.line, row.cells) for row in titles]
    version = f"{location.version}{delimiter}{quoted}"
    return open_grid(location.name, version, grid, wanted, fewest, titles=titles, refuses_extra_cells=True)


def _reader(lines: Iterator[str] | list[str], delimiter: str, **dialect: bool) -> Iterator[list[str]]:
    """Parses rows of CSV. The limit on a cell's size is the whole process's, so it is raised only meanwhile."""
    reader = csv.reader(lines, delimiter=delimiter, **{"skipinitialspace": delimiter != "\t", **dialect})  # type: ignore[arg-type]
    while True:
        limit = csv.field_size_limit(MAX_LINE_BYTES)
        try:
            cells = next(reader, None)
        finally:
            csv.field_size_limit(limit)
        if cells is None:
            return
        yield cells


def _loose_row(number: int, line: str, delimiter: str) -> Row:
    return Row(number, next(_reader([line], delimiter), []), _split_sentence(line, delimiter))


def _evenness(lines: Sequence[str], delimiter: str, needed: int) -> tuple[int, int]:
    """Counts the rows that have the commonest width of at least `needed` cells, and returns that width too."""
    rows = (line.split("\t") for line in lines) if delimiter == "\t" else _reader([f"{x}\n" for x in lines], delimiter)
    widths: Counter[int] = Counter()
    try:
        for cells in rows:
            widths[len(cells)] += len(cells) >= needed
    except csv.Error:
        return 0, needed
    width = max(sorted(+widths), key=widths.__getitem__, default=needed)
    return widths[width], width


def _is_from_spreadsheet(lines: Sequence[str]) -> bool:
    """Tells whether every cell with a comma or a quote is quoted, as Excel does. If not, the quotes are text."""
    bare = _QUOTED_BETWEEN_TABS.sub("", "\n".join(lines))
    if len(lines) == SAMPLE_ROWS:
        # The sample may end inside a cell.
        bare = re.sub(r'(?<![^\t\n])"[^\t]*\Z', "", bare)
    return '"' not in bare and "," not in bare


def _tab_rows(location: Location, skipped: int, width: int, from_spreadsheet: bool) -> Iterator[Row]:
    """Splits lines at tabs, and takes off the quotes that a cell needed. Any other quote is text."""
    lines = ((number, line.rstrip("\r\n")) for number, line in islice(enumerate(location.lines(), 1), skipped, None))
    needs_quotes = re.compile(r'["\n\r\t,;]' if from_spreadsheet else r'["\n\t]')
    ahead = deque(islice(lines, _CELL_LINES))
    while ahead:
        number, line = ahead.popleft()
        cells = line.split("\t")
        if '"' in line:
            cells = _with_quoted_tabs(cells, width)
            if _OPEN_CELL.fullmatch(cells[-1]):
                cells = _take_rest_of_row(line, ahead, width) or cells
            cells = [
                cell[1:-1].replace('""', '"')
                if _QUOTED_CELL.fullmatch(cell) and needs_quotes.search(cell[1:-1])
                else cell
                for cell in cells
            ]
        ahead.extend(islice(lines, _CELL_LINES - len(ahead)))
        yield Row(number, cells)


def _with_quoted_tabs(cells: list[str], width: int) -> list[str]:
    """Rejoins the cells of a row that is too wide because it has tabs inside quotes."""
    if len(cells) <= width:
        return cells
    joined = re.findall(rf"({_QUOTED_CELL.pattern}|[^\t]*)(?:\t|\Z)", "\t".join(cells) + "\t")[:-1]
    return joined if len(joined) == width else cells


def _take_rest_of_row(text: str, ahead: deque[tuple[int, str]], width: int) -> list[str] | None:
    """Returns the row's cells, if the next lines close its open quote and leave it as wide as the header."""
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


def _csv_rows(location: Location, skipped: int, delimiter: str, width: int) -> Iterator[Row]:
    row_lines: list[str] = []

    def lines() -> Iterator[str]:
        for line in islice(location.lines(), skipped, None):
            row_lines.append(line.rstrip().replace("\r", " ") + "\n")
            yield row_lines[-1]

    number, spaced = skipped + 1, None
    try:
        for cells in _reader(lines(), delimiter, strict=True):
            text = "".join(row_lines)
            # Whether the file has a space after each separator, as its first row shows.
            if spaced is None and len(cells) > 1:
                spaced = len(cells) == width and text.count(f"{delimiter} ") == text.count(delimiter)
            if len(row_lines) > 1 and _swallows_rows(cells, delimiter, bool(spaced)):
                raise UsageError(
                    f"{location.name}, line {number}: a quote opens here and closes only on line "
                    f"{number + len(row_lines) - 1}, so these rows would merge. If it is part of the sentence, quote "
                    'the whole cell and write it as "". If this is one cell, remove its line breaks.'
                )
            yield Row(number, cells, None if spaced else _split_sentence(text, delimiter))
            number += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        raise UsageError(
            f'{location.name}, line {number}: a quote is unbalanced ({error}). Inside a quoted cell, write it as "".'
        ) from None


def _swallows_rows(cells: list[str], delimiter: str, spaced: bool) -> bool:
    """Tells whether a cell has a separator for each line break, other than a comma of prose or of a number."""
    broken = [cell for cell in cells if "\n" in cell]
    sign = re.escape(delimiter)
    separator = sign if spaced else rf"(?<!\d){sign}(?=\S)|{sign}(?=[^\s\d])"
    return len(broken) == 1 and len(re.findall(separator, broken[0])) >= len(re.findall(r"\n+", broken[0]))


def _split_sentence(text: str, delimiter: str) -> int | None:
    """Finds the first cell that an unquoted comma seems to have cut off, as in `Hello, world` or `£1,000`."""
    if delimiter == "\t" or not re.search(rf"{re.escape(delimiter)}( |\d\d\d\D)", text):
        return None
    # A quoted cell is whole, whatever it starts with.
    text = re.sub(rf"(?<![^{re.escape(delimiter)}]){_QUOTED_CELL.pattern}", ".", text)
    cells = next(_reader([text.replace("\n", " ")], delimiter, skipinitialspace=False))
    for position, (before, cell) in enumerate(pairwise(cells), 1):
        goes_on = re.match(r' +[^\s"]', cell) and any(map(str.isalpha, before)) and before[-1] not in ".!?"
        if goes_on or (delimiter == "," and re.match(r"\d\d\d\D", cell) and re.search(r"\s\D?\d{1,3}$", before)):
            return position
    return None
