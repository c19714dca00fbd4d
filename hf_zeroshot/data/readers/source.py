"""What every reader returns."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from hf_zeroshot.errors import UsageError

MAX_LINE_BYTES = 1_000_000


def sentence_of(cell: Any) -> str:
    if isinstance(cell, float):
        cell = None if cell != cell else int(cell) if cell.is_integer() else cell
    text = "" if cell is None else str(cell).strip()
    return text if text.isprintable() or len(text.splitlines()) < 2 else " ".join(text.split())


@dataclass(frozen=True)
class Source:
    name: str
    languages: list[str]
    version: str  # changes whenever the text may have
    cells: Callable[[], Iterable[Iterable[Any]]]

    def rows(self) -> Iterator[list[str]]:
        """One sentence a language; empty where a row lacks it."""
        for number, cells in enumerate(self.cells(), 1):
            row = list(map(sentence_of, cells))
            if max(map(len, row)) > MAX_LINE_BYTES:
                raise UsageError(f"{self.name}, row {number}: a cell is over {MAX_LINE_BYTES:,} characters. Split it.")
            yield row
