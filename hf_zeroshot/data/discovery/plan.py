"""The plan that `init` prints: what each file is used for, or why it is not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tabulate import tabulate

_NAMED_FOR_ONE_REASON = 30


@dataclass(frozen=True)
class UsedFile:
    """One line of the plan."""

    name: str
    languages: Sequence[str]
    split: str
    rows: int


def plan_text(root: str, used: Sequence[UsedFile], skipped: Mapping[str, str], notes: Sequence[str]) -> str:
    """Lays out the files that are used as a table, with the guesses and the skipped files under it."""
    rows = [[_one_line(file.name), ", ".join(file.languages), file.split, f"{file.rows:,}"] for file in used]
    headers, alignment = ["file", "language", "split", "rows"], ["left", "left", "left", "right"]
    table = tabulate(rows, headers, "plain", colalign=alignment, disable_numparse=True)
    lines = [f"Found in {_one_line(root)}:", *(f"  {line}" for line in table.splitlines())]
    return "\n".join([*lines, *map(_one_line, notes), *skipped_lines(skipped)])


def skipped_lines(skipped: Mapping[str, str]) -> list[str]:
    """Words one line for each reason, with the files that it applies to."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in sorted(skipped.items()):
        by_reason.setdefault(reason, []).append(name)
    lines = []
    for reason, names in by_reason.items():
        more = len(names) - _NAMED_FOR_ONE_REASON
        lines.append(
            f"Skipped {', '.join(names[:_NAMED_FOR_ONE_REASON])}{f' and {more:,} more' * (more > 0)}: {reason}"
        )
    return list(map(_one_line, lines))


def _one_line(text: str) -> str:
    """Keeps a file's name from holding line breaks or a terminal's escape codes."""
    return "".join(character if character.isprintable() else " " for character in text)
