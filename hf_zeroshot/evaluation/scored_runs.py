"""Scored runs, read back from their folders and grouped by system."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import cast

from hf_zeroshot.evaluation.measures.scores import BY_CHARACTER, HEADLINE, Metric, Texts, measure
from hf_zeroshot.evaluation.measures.significance import SentenceStatistics
from hf_zeroshot.evaluation.measures.word_splitting import bleu_tokenizer
from hf_zeroshot.evaluation.outputs import read_lines, text_path
from hf_zeroshot.evaluation.records import Key, Results, Row, key_of, score_of
from hf_zeroshot.evaluation.results import by_target, read_results, summarise
from hf_zeroshot.evaluation.system_digest import training_settings
from hf_zeroshot.runtime.errors import UsageError


class Run:
    """A folder with a `results.json`, and whichever of its texts are still there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.results: Results = read_results(folder)
        self.rows: dict[Key, Row] = {key_of(row): row for row in self.results["directions"]}
        if "settings" not in self.results:
            self._correct_the_first_releases_bleu()

    def lines(self, role: str, row: Row) -> list[str] | None:
        """The row's translations, references or sources, if the folder still has them whole."""
        path = text_path(self.folder, role, row["test_set"], (row["source"], row["target"]), row["kind"])
        inside = path.resolve().is_relative_to((self.folder / role).resolve())
        lines = read_lines(path) if inside and path.is_file() else None
        return lines if lines and len(lines) == row["sentences"] else None

    def statistics(self, metric: Metric, row: Row) -> SentenceStatistics | None:
        """From the row's sentence scores, or else from its texts."""
        if sentence_scores := row.get("sentence_scores", {}).get(metric.name):
            return SentenceStatistics.of_mean(sentence_scores)
        lines, references = (self.lines(role, row) for role in ("translations", "references"))
        return measure(metric, Texts(lines, references, row["target"])) if lines and references else None

    @cached_property
    def settings(self) -> str | None:
        """The first release kept them only in the run's recipe, and `evaluate` wrote to RUN/eval/SPLIT."""
        folder = self.folder.resolve()
        run = folder.parent.parent if folder.parent.name == "eval" else folder
        return training_settings(folder) or self.results.get("settings") or training_settings(run)

    def _correct_the_first_releases_bleu(self) -> None:
        """It split Japanese, Thai and the like at spaces. Such a score is computed again, or else null."""
        wrong = [
            row
            for row in self.rows.values()
            if "tok:13a" in str(row.get("signature"))
            and bleu_tokenizer(row["target"], self.lines("references", row) or []) != "13a"
        ]
        if not wrong:
            return
        for row in wrong:
            statistics = self.statistics(HEADLINE, row)
            corrected = (statistics.score, statistics.signature) if statistics else (None, None)
            cast(dict, row).update(zip((HEADLINE.name, HEADLINE.signature_key), corrected, strict=True))
        results, targets = self.results, {row["target"] for row in wrong}
        for row in results["directions"]:
            if row["target"] in targets and "pivot_agreement" in row:
                row["pivot_agreement"] = None
        results["pairwise_bleu"] = [row for row in results["pairwise_bleu"] if row["target"] not in targets]
        results["summary"], results["by_target"] = summarise(results["directions"]), by_target(results["directions"])
        if baseline := results.get("baseline"):
            for row in baseline["directions"]:
                if row["target"] in targets:
                    cast(dict, row)[HEADLINE.name] = None
            baseline["summary"] = summarise(baseline["directions"])


@dataclass
class System:
    """Runs of one recipe that differ in their seed."""

    name: str
    runs: list[Run]


def load_systems(folders: Sequence[Path]) -> list[System]:
    runs = list(map(Run, folders))
    _refuse_different_test_sets(runs)
    systems: list[System] = []
    for run in runs:
        same = next((system for system in systems if all(_only_seed_differs(run, seed) for seed in system.runs)), None)
        if same:
            same.runs.append(run)
            continue
        name, taken = run.results["system"], {system.name for system in systems}
        names = [name, f"{name} ({run.folder.resolve().name})", f"{name} ({run.folder})"]
        systems.append(System(next((n for n in names if n not in taken), f"{name} ({len(systems) + 1})"), [run]))
    return systems


def _only_seed_differs(first: Run, second: Run) -> bool:
    """Runs whose settings are unknown are never taken for seeds."""

    def all_but_the_seed(run: Run) -> tuple[object, ...]:
        results = run.results
        steps = results["training"].get("steps") if "training" in results else None
        kinds = {key: (row["kind"], row.get("via")) for key, row in run.rows.items()}
        return results["system"], run.settings, results.get("decoding"), steps, kinds

    return (
        first.results.get("seed") != second.results.get("seed")
        and first.settings is not None
        and all_but_the_seed(first) == all_but_the_seed(second)
    )


def _refuse_different_test_sets(runs: Sequence[Run]) -> None:
    def hashes(run: Run) -> dict[tuple[str, str, str], str]:
        scored = {key: row for key, row in run.rows.items() if score_of(row, BY_CHARACTER.name) is not None}
        return {key[:3]: row["test_hash"] for key, row in scored.items()}

    first = hashes(runs[0])
    for run in runs[1:]:
        other = hashes(run)
        for name, source, target in sorted(first.keys() | other.keys()):
            if first.get((name, source, target)) != other.get((name, source, target)):
                raise UsageError(
                    f"{runs[0].folder} and {run.folder} were scored on different test sets: '{name}' {source}→{target} "
                    "differs, or one lacks it. Evaluate both with the same recipe and split, and compare those folders."
                )
