"""Reads CSV, TSV and Excel, as people and spreadsheets save them."""

import csv
import datetime
import io
import re
import zipfile
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import dropwhile, islice, pairwise
from typing import Any

import openpyxl
from openpyxl.cell.cell import ERROR_CODES
from openpyxl.utils.escape import unescape

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.languages import base_language
from hf_zeroshot.common.sources import MAX_LINE_BYTES, Cells, Location, RowWarning, Wanted, sentence_of
from hf_zeroshot.readers.columns import (
    Columns,
    LanguageLabels,
    Table,
    choose_columns,
    find_columns,
    header_language,
    holds_text,
    is_header,
    language_labels,
    plain_name,
    texts_at,
)
from hf_zeroshot.text.identification import identify_language

HEADER_WITHIN = 30
SAMPLE_ROWS = 1000
_LABELLED_WIDTH = 4
# What a workbook's reader gives for a formula that has no stored value.
UNCOMPUTED = "#UNCOMPUTED!"
_NOT_TEXT = {UNCOMPUTED: "a formula was never computed, and is read as an empty cell. Open the workbook and save it."}
_NOT_TEXT |= dict.fromkeys(
    [*ERROR_CODES, "#SPILL!", "#CALC!", "#ERROR!"], "a spreadsheet's error, such as #N/A, is read as an empty cell."
)
_SIDE_NAMES = frozenset(["source", "target", "src", "tgt", "trg", "original", "translation", "reference", "text"])
_SHIFTED = (
    "a comma inside a sentence seems to have split it, which shifts the cells after it. Put such a sentence in quotes."
)
_MERGED = (
    "a quoted cell runs over lines that each look like a row, and is read as one cell. If the quote is part of a "
    'sentence, quote the whole cell and write it as "".'
)


@dataclass(frozen=True, slots=True)
class Row:
    """One row of a grid."""

    line: int
    cells: Cells
    split_at: int | None = None  # the first cell that looks like the rest of the one before
    may_be_several: bool = False  # whether each of its lines looks like a row
    is_delimited: bool = True  # whether a separator parts its cells, which a sentence may hold too

    @property
    def is_filled(self) -> bool:
        """Whether any cell holds something."""
        return any(map(sentence_of, self.cells))

    def texts(self, positions: Sequence[int]) -> list[str]:
        """Takes the text of some cells. It is empty where the row is too short."""
        return texts_at(self.cells, positions)


Grid = Callable[[], Iterator[Row]]


def _wanted_positions(wanted: Wanted) -> dict[str, int] | None:
    """Returns each language's position from 0, if `columns` holds nothing but numbers from 1."""
    if wanted and all(column.isdecimal() and int(column) > 0 for column in wanted.values()):
        return {language: int(column) - 1 for language, column in wanted.items()}
    return None


def _find_header(top: Sequence[Row], wanted: Wanted, fewest: int) -> Row | None:
    """Finds the first of the top rows that names the columns, or the first of rows that name their own languages."""
    top = [row for row in top if row.line <= HEADER_WITHIN and row.is_filled]
    labelled, labels = _labelled_rows(top)
    if labels and not wanted:
        return labelled[0]
    positions = _wanted_positions(wanted)
    if positions and any(len(row.cells) > max(positions.values()) for row in top):
        # Numbers are names only in the table's first full row, and only above text: else they are row numbers.
        top = [row for row in top if sum(map(bool, map(sentence_of, row.cells))) >= len(wanted or ())]
        if not top or not is_header(top[0].cells, wanted, fewest):
            return None
        named = [found[0] for found in find_columns(top[0].cells, wanted).values()]
        below = [text for row in top[1:] for text in row.texts(named)]
        return top[0] if any(map(str.isalpha, "".join(below))) else None
    return next((row for row in top if is_header(row.cells, wanted, fewest)), None)


def _grid_table(name: str, version: str, grid: Grid, wanted: Wanted, fewest: int, titles: Sequence[Row] = ()) -> Table:
    """Finds a grid's header and its languages. `titles` are rows above the header that the grid leaves out."""
    top = [row for row in islice(grid(), SAMPLE_ROWS) if row.is_filled]
    if not top:
        raise UsageError(f"{name} is empty. Check that it is the right file.")
    labelled, labels = _labelled_rows(top)
    header = _find_header(top, wanted, fewest)
    if labels and not wanted:
        header = labelled[0] if labels.has_header else Row(labelled[0].line - 1, ())
        sample = [row.cells for row in top if row.line > header.line]
        return Table(name, version, header.cells, sample, labels, partial(_cells_at, name, grid, header, None))
    if header is None and (positions := _wanted_positions(wanted)):
        layout, width = Columns(positions), _usual_width(top, max(positions.values()) + 1, name)
        header = top[0] if _names_these_columns(top[0], positions, name) else Row(0, ())
    else:
        header = header or max(top[:HEADER_WITHIN], key=lambda row: len(row.cells))
        below = [row for row in top if row.line > header.line]
        languages = find_columns(header.cells, None).keys()
        if not wanted and languages and below and find_columns(below[0].cells, None).keys() == languages:
            # A header of two rows: names, and then codes.
            header = below.pop(0)
        layout = choose_columns(name, header.cells, [row.cells for row in below], wanted, fewest)
        width = len(header.cells)
        if not wanted:
            above = [*titles, *(row for row in top if row.line < header.line)]
            layout.guesses.extend(_check_rows_above(name, above, header, below, layout))
    sample = [row.cells for row in top if row.line > header.line]
    cells_at = partial(_cells_at, name, grid, header, width)
    return Table(name, f"{version}{header.line}", header.cells, sample, layout, cells_at)


def _cells_at(
    name: str, grid: Grid, header: Row, width: int | None, positions: Sequence[int]
) -> Iterator[list[str] | RowWarning]:
    """Reads some columns of the rows below the header, and stops at a row that is split into over `width` cells."""
    for row in grid():
        if row.line <= header.line or row.cells == header.cells:
            continue
        if width and row.is_delimited and any(map(sentence_of, row.cells[width:])):
            raise UsageError(
                f"{name}, line {row.line}: {len(row.cells)} cells in a table of {width} columns. "
                "A sentence there holds the separator: quote it in a CSV, or remove the tab in a TSV."
            )
        if row.split_at is not None and row.split_at <= max(positions) + 1:
            yield RowWarning(f"line {row.line}", _SHIFTED)
        if row.may_be_several:
            yield RowWarning(f"line {row.line}", _MERGED)
        texts = row.texts(positions)
        if errors := [text for text in texts if text in _NOT_TEXT]:
            yield RowWarning(f"line {row.line}", _NOT_TEXT[errors[0]])
            texts = ["" if text in _NOT_TEXT else text for text in texts]
        if any(texts) or row.is_filled:
            yield texts


def _labelled_rows(top: Sequence[Row]) -> tuple[Sequence[Row], LanguageLabels | None]:
    """Recognises rows that name their own languages, and returns them less any narrower title rows above."""
    rows = list(dropwhile(lambda row: sum(map(bool, row.cells)) < _LABELLED_WIDTH, top))
    return rows, language_labels([row.cells for row in rows]) if rows else None


def _usual_width(top: Sequence[Row], needed: int, name: str) -> int:
    widths = Counter(len(row.cells) for row in top if len(row.cells) >= needed)
    if not widths:
        raise UsageError(
            f"{name} has no column {needed}: its widest row has {max(len(row.cells) for row in top)}. "
            "Correct `columns`, whose positions count from 1."
        )
    return max(sorted(widths), key=widths.__getitem__)


def _names_these_columns(row: Row, positions: dict[str, int], name: str) -> bool:
    """Tells whether a table read by position has a header after all."""
    texts = row.texts(list(positions.values()))
    named = [base_language(header_language(text) or "") for text in texts]
    asked = list(map(base_language, positions))
    if named != asked and sorted(named) == sorted(asked):
        raise UsageError(
            f"{name}, line {row.line}: the header gives the languages in another order. Correct `columns`."
        )
    return named == asked or _SIDE_NAMES.issuperset(map(plain_name, texts))


def _check_rows_above(
    name: str, above: Sequence[Row], header: Row, below: Sequence[Row], columns: Columns
) -> list[str]:
    """Warns of pairs above the header, or stops if the header may itself be a pair, as `it,es` is in a word list."""
    chosen = list(columns.positions.values())

    def is_pair(row: Row) -> bool:
        texts = [text for text in row.texts(chosen) if text]
        is_title = row.split_at is not None or any(text.startswith("#") or text.endswith(":") for text in texts)
        is_other_header = all(header_language(text) or plain_name(text) in _SIDE_NAMES for text in texts)
        # In a table of one language, a title looks like any row, so only their number tells.
        is_full = len(texts) > 1 or (len(texts) == len(chosen) and len(above) > 2)
        return is_full and all(holds_text([text]) for text in texts) and not is_title and not is_other_header

    pair = next(filter(is_pair, above), None)
    if pair is None:
        return []
    samples = [" ".join(row.texts([position])[0] for row in below[:100]) for position in chosen]
    spelt_out = len(above) == 1 and all(len(text) > 3 for text in header.texts(chosen))
    set_apart = above[-1].line < header.line - 1 and len(above) < min(3, len(below))
    if spelt_out or set_apart or [identify_language(s, columns.positions) for s in samples] == list(columns.positions):
        return [f"{name}: line {header.line} is read as the header, and the rows above it are left out."]
    by_name = ", ".join(f"{language}: {header.cells[n]}" for language, n in columns.positions.items())
    raise UsageError(
        f"{name}: line {header.line} could be a header, but line {pair.line} above it looks like a pair. If it is the "
        f"header, say columns: {{{by_name}}}. If there is none, give positions, as in columns: {{en: 1, de: 2}}."
    )


# TSV and CSV, as people and spreadsheets save them.

_CELL_LINES = 30
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_QUOTED_BETWEEN_TABS = re.compile(r"(?<![^\t\n])" + _QUOTED_CELL.pattern + r"(?![^\t\n])")
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*')


def delimited_table(location: Location, wanted: Wanted, fewest: int) -> Table:
    """Opens a TSV or CSV. Its separator is the one under which a header appears, or else that gives even rows."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    top = [line.rstrip("\r\n").replace("\r", " ") for line in islice(location.lines(), SAMPLE_ROWS)]
    usual = "," if location.file_name.endswith(".csv") else "\t"
    declared = _SEPARATOR_LINE.fullmatch(top[0]) if top else None
    is_plain = usual == "," and _is_even_csv(top, wanted, fewest)
    delimiters = [","] if is_plain else list(dict.fromkeys([usual, "\t", ";", "|", ","]))
    split = {
        delimiter: [_loose_row(n, line, delimiter) for n, line in enumerate(top[:HEADER_WITHIN], 1)][bool(declared) :]
        for delimiter in ([declared[1]] if declared else delimiters)
    }
    headers = {delimiter: row for delimiter, rows in split.items() if (row := _find_header(rows, wanted, fewest))}
    if headers:
        # A title such as "English, German" is no header in a file of tabs.
        delimiter = min(
            headers, key=lambda sign: (sign != "\t", headers[sign].split_at is not None, headers[sign].line)
        )
        skipped, width = headers[delimiter].line - 1, len(headers[delimiter].cells)
        quoted = '"' in top[skipped]
    else:
        needed = max((_wanted_positions(wanted) or {"": 1}).values()) + 1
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
        grid = partial(_csv_rows, location, skipped, delimiter, width, _skips_spaces(top[skipped:], delimiter))
    titles = [row for row in split[delimiter] if row.line <= skipped and row.is_filled]
    if headers and headers[delimiter].split_at is not None:
        # A space follows the header's commas too, so it does not mark a title.
        titles = [Row(row.line, row.cells) for row in titles]
    version = f"{location.version}{delimiter}{quoted}"
    return _grid_table(location.name, version, grid, wanted, fewest, titles)


def _is_even_csv(top: Sequence[str], wanted: Wanted, fewest: int) -> bool:
    """Tells whether `csv` reads an even table with a header or a quoted cell. No other separator is then tried."""
    rows: list[list[str]] = []
    reader = csv.reader((f"{line}\n" for line in top), strict=True)
    try:
        rows.extend(filter(None, reader))
    except csv.Error:
        # The sample may end inside a cell.
        if reader.line_num < SAMPLE_ROWS:
            return False
    is_even = len(set(map(len, rows))) == 1 and len(rows[0]) > 1
    return is_even and (is_header(rows[0], wanted, fewest) or any(re.search('(^|,)"', line) for line in top))


def _loose_row(number: int, line: str, delimiter: str) -> Row:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != "\t"), [])
    return Row(number, cells, _split_sentence(line, delimiter))


def _evenness(
    lines: Sequence[str], delimiter: str, needed: int, strict: bool = False, skips_spaces: bool = True
) -> tuple[int, int]:
    """Counts the rows that have the commonest width of at least `needed` cells, and returns that width too."""
    parsed = csv.reader(
        (f"{line.rstrip()}\n" for line in lines), delimiter=delimiter, strict=strict, skipinitialspace=skips_spaces
    )
    widths: Counter[int] = Counter()
    # The lines may end inside a cell.
    with suppress(csv.Error):
        for cells in (line.split("\t") for line in lines) if delimiter == "\t" else parsed:
            widths[len(cells)] += len(cells) >= needed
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
    """Splits lines at tabs. Quotes are text, except in a row that is just as a spreadsheet or `csv` would write it."""
    lines = ((number, line.rstrip("\r\n")) for number, line in islice(enumerate(location.lines(), 1), skipped, None))
    needs_quotes = re.compile(r'["\n\r\t,;]' if from_spreadsheet else r'["\n\t]')
    ahead = deque(islice(lines, _CELL_LINES))
    while ahead:
        number, line = ahead[0]
        quoted = _quoted_row([text for _, text in ahead], width, needs_quotes) if '"' in line else None
        cells = quoted or line.split("\t")
        for _ in range(1 + sum(cell.count("\n") for cell in cells)):
            ahead.popleft()
        ahead.extend(islice(lines, _CELL_LINES - len(ahead)))
        yield Row(number, cells)


def _quoted_row(lines: Sequence[str], width: int, needs_quotes: re.Pattern[str]) -> list[str] | None:
    """Returns the first row as `csv` reads it, if it fits the table and each quoted cell needed its quotes."""
    try:
        cells = next(csv.reader((f"{line}\n" for line in lines), delimiter="\t", strict=True))
    except csv.Error:
        return None
    text = "\n".join(lines[: 1 + sum(cell.count("\n") for cell in cells)])
    were_needed = all(needs_quotes.search(cell[1:-1]) for cell in _QUOTED_BETWEEN_TABS.findall(text))
    is_even = len(cells) == width and not any("\t" in cell and "\n" in cell for cell in cells)
    return cells if were_needed and (is_even or not re.search("[\t\n]", "".join(cells))) else None


def _skips_spaces(top: Sequence[str], delimiter: str) -> bool:
    """Tells whether a quote after a separator and a space opens a cell, as in `a, "b, c"`. To `csv` it is text."""
    has_such_quotes = any(re.search(f'(^|{re.escape(delimiter)}) +"', line) for line in top)
    if delimiter == "\t" or not has_such_quotes:
        return False
    skipping, plain = (_evenness(top, delimiter, 1, strict=True, skips_spaces=skips)[0] for skips in (True, False))
    return skipping >= plain


def _csv_rows(location: Location, skipped: int, delimiter: str, width: int, skips_spaces: bool) -> Iterator[Row]:
    row_lines: list[str] = []

    def lines() -> Iterator[str]:
        for line in islice(location.lines(), skipped, None):
            row_lines.append(line.rstrip().replace("\r", " ") + "\n")
            yield row_lines[-1]

    number, spaced = skipped + 1, None
    try:
        for cells in csv.reader(lines(), delimiter=delimiter, strict=True, skipinitialspace=skips_spaces):
            text = "".join(row_lines)
            # Whether the file has a space after each separator, as its first row shows.
            if spaced is None and len(cells) > 1:
                spaced = len(cells) == width and text.count(f"{delimiter} ") == text.count(delimiter)
            may_be_several = len(row_lines) > 1 and _look_like_rows(row_lines, delimiter, width)
            yield Row(number, cells, None if spaced else _split_sentence(text, delimiter), may_be_several)
            number += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        raise UsageError(
            f'{location.name}, line {number}: a quote is unbalanced ({error}). Inside a quoted cell, write it as "".'
        ) from None


def _look_like_rows(lines: Sequence[str], delimiter: str, width: int) -> bool:
    """Tells whether each line has a row's separators and no more. One before a space is taken for prose."""
    return all(len(re.findall(rf"{re.escape(delimiter)}\S", line)) == width - 1 > 0 for line in lines)


def _split_sentence(text: str, delimiter: str) -> int | None:
    """Finds the first cell that an unquoted comma seems to have cut off, as in `Hello, world` or `£1,000`."""
    if delimiter == "\t" or not re.search(rf"{re.escape(delimiter)}( |\d\d\d\D)", text):
        return None
    # A quoted cell is whole, whatever it starts with.
    text = re.sub(rf"(?<![^{re.escape(delimiter)}]){_QUOTED_CELL.pattern}", ".", text)
    cells = next(csv.reader([text.replace("\n", " ")], delimiter=delimiter))
    for position, (before, cell) in enumerate(pairwise(cells), 1):
        goes_on = re.match(r' +[^\s"]', cell) and any(map(str.isalpha, before)) and before[-1] not in ".!?"
        if goes_on or (delimiter == "," and re.match(r"\d\d\d\D", cell) and re.search(r"\s\D?\d{1,3}$", before)):
            return position
    return None


# Excel workbooks.

_MAX_UNPACKED_BYTES = 1_000_000_000
# Text packs to about a fifth, and empty formatted cells to a thirtieth. A small workbook may pack as it likes.
_MAX_PACKING, _SMALL_BYTES = 100, 10_000_000
_MAX_COLUMNS = 500
_MAX_ROWS = 1_048_576  # Excel's own limit


class _Workbook:
    """A workbook, loaded once for all its sheets. Their cells are parsed only as they are read."""

    def __init__(self, location: Location) -> None:
        self._name = location.name
        with location.open() as file, self._reading():
            self._packed = file.read(_MAX_UNPACKED_BYTES + 1)
            size = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(self._packed)).infolist())
            if size > min(_MAX_UNPACKED_BYTES, max(_SMALL_BYTES, _MAX_PACKING * len(self._packed))):
                raise UsageError(
                    f"{location.name} unpacks to {size / 1e6:,.0f} MB, and a workbook may unpack to 1,000 MB and "
                    f"{_MAX_PACKING} times its size. Save the sheet as CSV."
                )
            self._book = openpyxl.load_workbook(io.BytesIO(self._packed), read_only=True, keep_links=False)
        self.tops = {
            sheet.title: list(islice(self.rows(sheet.title, _MAX_COLUMNS, SAMPLE_ROWS), HEADER_WITHIN))
            for sheet in self._book.worksheets
        }

    @cached_property
    def _results(self) -> openpyxl.Workbook:
        """The same with the formulas' results, since the library shows either those or the formulas."""
        return openpyxl.load_workbook(io.BytesIO(self._packed), read_only=True, data_only=True, keep_links=False)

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
        results: Iterator[tuple[int, Any]] | None = None
        with self._reading():
            for number, cells in enumerate(self._book[title].iter_rows(**bounds), 1):
                # One object stands for every row of a gap, of which there may be a million.
                if cells is blank:
                    continue
                computed = cells
                if any(cell.data_type == "f" for cell in cells):
                    results = results or enumerate(self._results[title].iter_rows(**bounds), 1)
                    computed = next(row for its_number, row in results if its_number == number)
                values = list(map(_cell_value, cells, computed))
                while values and values[-1] is None:
                    values.pop()
                if values:
                    yield Row(number, values, is_delimited=False)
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


def workbook_table(location: Location, sheet: str | None, wanted: Wanted, fewest: int) -> Table:
    """Opens the sheet of that name, or else the only one that has the columns, with a warning of the others."""
    tops, positions = _load(location).tops, list((_wanted_positions(wanted) or {}).values())

    def fits(title: str) -> bool:
        by_position = positions and any(all(row.texts(positions)) for row in tops[title])
        return bool(by_position or _find_header(tops[title], wanted, fewest))

    if sheet is None:
        fitting = list(filter(fits, tops)) or filled_sheets(location)[:1] or list(tops)[:1]
    else:
        fitting = [title for title in tops if title.strip().casefold() == sheet.strip().casefold()]
    if len(fitting) != 1:
        raise UsageError(f"{location.name} has the sheets {', '.join(fitting or tops)}. Choose one with `sheet`.")
    title = fitting[0]
    width = min(_MAX_COLUMNS, max([1, *(len(row.cells) for row in tops[title]), *(n + 1 for n in positions)]))
    name = location.name if sheet is None else f"{location.name} (sheet {title})"
    table = _grid_table(name, location.version + title, lambda: _load(location).rows(title, width), wanted, fewest)
    if sheet is None and (others := ", ".join(other for other in filled_sheets(location) if other != title)):
        table.layout.guesses.append(
            f"{name}: only the sheet {title} is read, and not {others}. Name each to read in `sheet`."
        )
    return table


def _cell_value(cell: Any, computed: Any) -> object:
    # Programs that write formulas without computing them store no value, or 0. Empty text has another type.
    if cell.data_type == "f" and computed.data_type == "n" and not computed.value:
        return UNCOMPUTED
    return None if computed.value is None else _as_shown(computed.value, computed.number_format)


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
