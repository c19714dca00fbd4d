"""Rows of cells, from a spreadsheet or a text file: which row is the header, and which columns to read."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile, islice

from openpyxl.cell.cell import ERROR_CODES

from hf_zeroshot.data.readers.columns import (
    Columns,
    choose_columns,
    find_columns,
    header_language,
    holds_text,
    is_header,
    plain_name,
)
from hf_zeroshot.data.readers.labels import (
    LanguageLabels,
    language_labels,
    open_labelled,
    split_column,
    split_label,
    texts_at,
)
from hf_zeroshot.data.readers.source import Doubt, Source, SplitLabel, Wanted, sentence_of
from hf_zeroshot.languages.codes import base_language
from hf_zeroshot.runtime.errors import UsageError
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


@dataclass(frozen=True, slots=True)
class Row:
    """One row of a grid."""

    line: int
    cells: Sequence[object]
    split_at: int | None = None  # the first cell that looks like the rest of the one before

    @property
    def is_filled(self) -> bool:
        """Whether any cell holds something."""
        return any(map(sentence_of, self.cells))

    def texts(self, positions: Sequence[int]) -> list[str]:
        """Takes the text of some cells. It is empty where the row is too short."""
        return texts_at(self.cells, positions)


Grid = Callable[[], Iterator[Row]]


def wanted_positions(wanted: Wanted) -> dict[str, int] | None:
    """Returns each language's position from 0, if `columns` holds nothing but numbers from 1."""
    if wanted and all(column.isdecimal() and int(column) > 0 for column in wanted.values()):
        return {language: int(column) - 1 for language, column in wanted.items()}
    return None


def find_header(top: Sequence[Row], wanted: Wanted, fewest: int) -> Row | None:
    """Finds the first of the top rows that names the columns, or the first of rows that name their own languages."""
    top = [row for row in top if row.line <= HEADER_WITHIN and row.is_filled]
    labelled, labels = _labelled_rows(top)
    if labels and not wanted:
        return labelled[0]
    positions = wanted_positions(wanted)
    if positions and any(len(row.cells) > max(positions.values()) for row in top):
        # Numbers are names only in the table's first full row, and only above text: else they are row numbers.
        top = [row for row in top if sum(map(bool, map(sentence_of, row.cells))) >= len(wanted or ())]
        if not top or not is_header(top[0].cells, wanted, fewest):
            return None
        named = [found[0] for found in find_columns(top[0].cells, wanted).values()]
        below = [text for row in top[1:] for text in row.texts(named)]
        return top[0] if any(map(str.isalpha, "".join(below))) else None
    return next((row for row in top if is_header(row.cells, wanted, fewest)), None)


def open_grid(
    name: str,
    version: str,
    grid: Grid,
    wanted: Wanted,
    fewest: int,
    *,
    titles: Sequence[Row] = (),
    refuses_extra_cells: bool = False,
) -> Source:
    """Opens the grid's languages.

    Args:
        titles: Rows above the header that the grid already leaves out.
        refuses_extra_cells: Whether a row wider than the header means that a sentence holds the separator.
    """
    top = [row for row in islice(grid(), SAMPLE_ROWS) if row.is_filled]
    if not top:
        raise UsageError(f"{name} is empty. Check that it is the right file.")
    if not wanted and (labelled := _open_if_labelled(name, version, grid, top)):
        return labelled
    header = find_header(top, wanted, fewest)
    if header is None and (positions := wanted_positions(wanted)):
        columns, headers = Columns(positions), dict(wanted or {})
        width = _usual_width(top, max(positions.values()) + 1, name)
        header = top[0] if _names_these_columns(top[0], positions, name) else Row(0, ())
    else:
        header = header or max(top[:HEADER_WITHIN], key=lambda row: len(row.cells))
        below = [row for row in top if row.line > header.line]
        languages = find_columns(header.cells, None).keys()
        if not wanted and languages and below and find_columns(below[0].cells, None).keys() == languages:
            # A header of two rows: names, and then codes.
            header = below.pop(0)
        columns = choose_columns(header.cells, [row.cells for row in below], wanted, fewest, name)
        headers = {language: sentence_of(header.cells[n]) for language, n in columns.positions.items()}
        width = len(header.cells)
        if not wanted:
            above = [*titles, *(row for row in top if row.line < header.line)]
            columns.guesses.extend(_check_rows_above(name, above, header, below, columns))
    chosen = list(columns.positions.values())
    split_at = split_column(header.cells, [row.cells for row in top if row.line > header.line])

    def cells() -> Iterator[list[str] | Doubt | SplitLabel]:
        for row in grid():
            if row.line <= header.line or row.cells == header.cells:
                continue
            if split_at is not None and row.is_filled:
                yield split_label(row.cells, split_at)
            if refuses_extra_cells and len(row.cells) > width and any(map(sentence_of, row.cells[width:])):
                raise UsageError(
                    f"{name}, line {row.line}: {len(row.cells)} cells in a table of {width} columns. "
                    "A sentence there holds the separator: quote it in a CSV, or remove the tab in a TSV."
                )
            if row.split_at is not None and row.split_at <= max(chosen) + 1:
                yield Doubt(f"line {row.line}", _SHIFTED)
            texts = row.texts(chosen)
            if errors := [text for text in texts if text in _NOT_TEXT]:
                yield Doubt(f"line {row.line}", _NOT_TEXT[errors[0]])
                texts = ["" if text in _NOT_TEXT else text for text in texts]
            if any(texts) or row.is_filled:
                yield texts

    version = f"{version}{header.line}{columns.positions}"
    return Source(name, list(columns.positions), version, cells, headers, columns.guesses, split_at is not None)


def _labelled_rows(top: Sequence[Row]) -> tuple[Sequence[Row], LanguageLabels | None]:
    """Recognises rows that name their own languages, and returns them less any narrower title rows above."""
    rows = list(dropwhile(lambda row: sum(map(bool, row.cells)) < _LABELLED_WIDTH, top))
    return rows, language_labels([row.cells for row in rows]) if rows else None


def _open_if_labelled(name: str, version: str, grid: Grid, top: Sequence[Row]) -> Source | None:
    top, labels = _labelled_rows(top)
    if labels is None:
        return None
    first_line = top[0].line + labels.has_header
    split_at = split_column(top[0].cells, [row.cells for row in top[1:]]) if labels.has_header else None
    return open_labelled(
        name,
        version,
        lambda: (row.cells for row in grid() if row.line >= first_line and row.is_filled),
        labels,
        split_at,
    )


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
