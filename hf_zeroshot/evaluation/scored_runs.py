"""Scored runs, read back from their folders and grouped by system."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hf_zeroshot.evaluation.measures.scores import BY_CHARACTER
from hf_zeroshot.evaluation.records import RowKey
from hf_zeroshot.evaluation.results import ScoredText
from hf_zeroshot.evaluation.results_file import BASELINE_FOLDER, read_results, read_texts
from hf_zeroshot.evaluation.system_digest import training_settings
from hf_zeroshot.runtime.errors import UsageError


class Run:
    """A folder with a `results.json`, and whichever of its texts are still there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.results = read_results(folder)

    @cached_property
    def texts(self) -> dict[RowKey, ScoredText]:
        return {text.row.key: text for text in read_texts(self.results.directions, self.folder)}

    @cached_property
    def texts_at_start(self) -> dict[RowKey, ScoredText]:
        rows = self.results.baseline.directions if self.results.baseline else []
        return {text.row.key: text for text in read_texts(rows, self.folder / BASELINE_FOLDER)}

    @cached_property
    def settings(self) -> str | None:
        """Finds the digest of how the model was trained: from the run's recipe, as stored, or from the run above."""
        folder = self.folder.resolve()
        run = folder.parent.parent if folder.parent.name == "eval" else folder
        return training_settings(folder) or self.results.settings or training_settings(run)


@dataclass
class System:
    """Runs of one recipe that differ in their seed."""

    name: str
    runs: list[Run]


def load_systems(folders: Sequence[Path]) -> list[System]:
    """Reads runs that were scored on the same test sets, and groups the seeds of each system under a unique name."""
    runs = list(map(Run, folders))
    refuse_different_test_sets(runs)
    systems: list[System] = []
    for run in runs:
        same = next((system for system in systems if all(_only_seed_differs(run, seed) for seed in system.runs)), None)
        if same:
            same.runs.append(run)
            continue
        name, taken = run.results.system, {system.name for system in systems}
        names = [name, f"{name} ({run.folder.resolve().name})", f"{name} ({run.folder})"]
        systems.append(System(next((n for n in names if n not in taken), f"{name} ({len(systems) + 1})"), [run]))
    return systems


def _only_seed_differs(first: Run, second: Run) -> bool:
    """Says whether two runs are seeds of one system. Runs whose settings are unknown never are."""

    def all_but_the_seed(run: Run) -> tuple[object, ...]:
        results = run.results
        routes = {row.key: (row.kind, row.via) for row in results.directions}
        return results.system, run.settings, results.decoding, results.training.steps, routes

    return (
        first.results.seed != second.results.seed
        and first.settings is not None
        and all_but_the_seed(first) == all_but_the_seed(second)
    )


def refuse_different_test_sets(runs: Sequence[Run]) -> None:
    """Stops unless the runs have references for the same sentences, without which scores can't be compared."""

    def hashes(run: Run) -> dict[tuple[str, str, str], str]:
        scored = (row for row in run.results.directions if row.score(BY_CHARACTER.name) is not None)
        return {(row.test_set, row.source, row.target): row.test_hash for row in scored}

    first = hashes(runs[0])
    for run in runs[1:]:
        other = hashes(run)
        for name, source, target in sorted(first.keys() | other.keys()):
            if first.get((name, source, target)) != other.get((name, source, target)):
                raise UsageError(
                    f"{runs[0].folder} and {run.folder} were scored on different test sets: '{name}' {source}→{target} "
                    "differs, or one lacks it. Evaluate both with the same recipe and split, and compare those folders."
                )
