"""Scored runs, read back from their folders and grouped by system."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_zeroshot.errors import UsageError
from hf_zeroshot.evaluation.outputs import read_lines, text_path
from hf_zeroshot.evaluation.results import Row, read_results

# A test set's name, the source, the target, and whether it went through a pivot.
Key = tuple[str, str, str, bool]


def key_of(row: Row) -> Key:
    return row["test_set"], row["source"], row["target"], row["kind"] == "pivot"


@dataclass
class Run:
    folder: Path
    results: dict[str, Any]

    @property
    def rows(self) -> dict[Key, Row]:
        return {key_of(row): row for row in self.results["directions"]}

    def lines(self, role: str, row: Row) -> list[str] | None:
        """The row's translations, references or sources, if the folder still has them whole."""
        path = text_path(self.folder, role, row["test_set"], (row["source"], row["target"]), row["kind"])
        inside = path.resolve().is_relative_to((self.folder / role).resolve())
        lines = read_lines(path) if inside and path.is_file() else None
        return lines if lines and len(lines) == row["sentences"] else None


@dataclass
class System:
    """Runs of one recipe that differ in their seed."""

    name: str
    runs: list[Run]


def load_systems(folders: Sequence[Path]) -> list[System]:
    runs = [Run(folder, read_results(folder)) for folder in folders]
    _refuse_different_test_sets(runs)
    systems: list[System] = []
    for run in runs:
        name = run.results["system"]
        same = next((system for system in systems if system.name == name), None)
        if same and all(_only_seed_differs(run.results, other.results) for other in same.runs):
            same.runs.append(run)
        else:
            systems.append(System(f"{name} ({run.folder.resolve().name})" if same else name, [run]))
    return systems


def _only_seed_differs(first: dict[str, Any], second: dict[str, Any]) -> bool:
    def setting(results: dict[str, Any]) -> Any:
        return (
            results.get("decoding"),
            results.get("training", {}).get("steps"),
            set(map(key_of, results["directions"])),
        )

    return first.get("seed") != second.get("seed") and setting(first) == setting(second)


def _refuse_different_test_sets(runs: Sequence[Run]) -> None:
    def hashes(run: Run) -> dict[tuple[str, str, str], str]:
        return {key[:3]: row["test_hash"] for key, row in run.rows.items() if row["bleu"] is not None}

    first = hashes(runs[0])
    for run in runs[1:]:
        own = hashes(run)
        for name, source, target in sorted(first.keys() | own.keys()):
            if first.get((name, source, target)) != own.get((name, source, target)):
                raise UsageError(
                    f"{runs[0].folder} and {run.folder} were scored on different test sets: '{name}' {source}→{target} "
                    "differs, or one lacks it. Evaluate both with the same recipe and split, and compare those folders."
                )
