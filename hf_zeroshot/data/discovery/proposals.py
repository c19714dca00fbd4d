"""A reading of some files as one corpus, before its text has been verified."""

from dataclasses import dataclass, field

from hf_zeroshot.runtime.errors import UsageError

SAMPLE_ROWS = 100


@dataclass(frozen=True)
class Proposal:
    """One corpus: a table, or one file a language."""

    tags: dict[str, str]  # each side's file or column, with its language as the files spell it
    table: str | None = None
    sheet: str | None = None
    split: str | None = None  # the value of the table's split column
    needs_columns: bool = False  # whether the table can't be read as proposed without `columns`
    names_own_languages: bool = False  # in each row, so that `columns` can't rename them
    source: str | None = None  # the side that is the source, if only that direction is meant
    notes: list[str] = field(default_factory=list)  # guesses that the user should hear of

    @property
    def files(self) -> list[str]:
        return [self.table] if self.table else list(self.tags)

    @property
    def path(self) -> str:
        """The table or the first side, whose name tells the split. A sheet counts as a file in its workbook."""
        return "/".join(filter(None, (self.files[0], self.sheet)))


def reason_from(error: UsageError, root: str, file: str = "") -> str:
    """Words an error as the reason for skipping a file, with paths relative to the root."""
    message = str(error).replace(f"{root.rstrip('/')}/", "")
    return message.removeprefix(f"Can't read {file}: ").removeprefix(f"{file}: ").removeprefix(f"{file}, ")
