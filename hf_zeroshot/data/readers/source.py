"""What every reader returns."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from hf_zeroshot.runtime.errors import UsageError

logger = logging.getLogger(__name__)

MAX_LINE_BYTES = 1_000_000
# How far to look for the languages of records or units.
FIRST_RECORDS = 10_000
_BREAKING_SPACE = re.compile(r"[^\S\u00a0\u2007\u202f]+")

Wanted = Mapping[str, str] | None  # an entry's `columns`


def _text_of(cell: object) -> str:
    if isinstance(cell, float):
        cell = None if cell != cell else int(cell) if cell.is_integer() else cell
    return "" if cell is None else unicodedata.normalize("NFC", str(cell).strip())


def sentence_of(cell: object) -> str:
    """Returns a cell as one line of text, with its accents composed. No-break spaces and joiners inside it stay."""
    text = _text_of(cell)
    return text if text.isprintable() or len(text.splitlines()) < 2 else _BREAKING_SPACE.sub(" ", text)


@dataclass(frozen=True)
class Doubt:
    """What a reader yields among its rows to have the user warned. Those of one problem make one warning."""

    place: str  # such as "line 7"
    problem: str


@dataclass(frozen=True)
class SplitLabel:
    """What a reader yields before each row of a table that has a `split` column."""

    name: str


@dataclass(frozen=True)
class Source:
    """An opened entry. Its text is read only when `rows` is called."""

    name: str
    languages: list[str]
    version: str  # changes whenever the text may have
    cells: Callable[[], Iterable[Sequence[object] | Doubt | SplitLabel]]
    headers: Mapping[str, str] = field(default_factory=dict)  # what a table itself calls each language
    guesses: Sequence[str] = ()  # made in opening it, which the user should hear of
    has_splits: bool = False  # whether `cells` yields split labels
    warnings: list[str] = field(default_factory=list)  # given so far

    def warn(self, message: str) -> None:
        """Gives a warning once, however often the text is read."""
        if message not in self.warnings:
            self.warnings.append(message)
            logger.warning(f"warning: {message}")

    def rows(self, keep_line_breaks: bool = False) -> Iterator[list[str]]:
        """Yields one sentence a language, which is empty where a row lacks it, and warns of doubts at the end."""
        first_places: dict[str, str] = {}
        counts: Counter[str] = Counter()
        number = 0
        for cells in self.cells():
            if isinstance(cells, SplitLabel):
                continue
            if isinstance(cells, Doubt):
                first_places.setdefault(cells.problem, cells.place)
                counts[cells.problem] += 1
                continue
            number += 1
            row = list(map(_text_of if keep_line_breaks else sentence_of, cells))
            if max(map(len, row)) > MAX_LINE_BYTES:
                raise UsageError(f"{self.name}, row {number}: a cell is over {MAX_LINE_BYTES:,} characters. Split it.")
            try:
                "".join(row).encode()
            except UnicodeEncodeError as error:
                raise UsageError(
                    f"{self.name}, row {number}: {error.object[error.start]!a} is half of a character (a lone "
                    "surrogate), as when an emoji is cut in two. Remove it."
                ) from None
            yield row
        for problem, count in counts.items():
            others = f" and {count - 1:,} more" if count > 1 else ""
            self.warn(f"{self.name}, {first_places[problem]}{others}: {problem}")
