"""Systems side by side: means over seeds, intervals, and what got worse than the first."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import stdev
from typing import Any

import numpy as np

from hf_zeroshot.evaluation.results import KINDS, Row, mean_of
from hf_zeroshot.evaluation.runs import Key, Run, System
from hf_zeroshot.evaluation.significance import SIGNIFICANCE, half_interval, paired_p_value, resampled_bleu
from hf_zeroshot.evaluation.tables import KIND_NAMES, direction_name, figure

WORSE, BETTER = "▼", "▲"


@dataclass
class Table:
    headers: list[str]
    rows: list[list[str]]
    text_columns: int = 1


@dataclass
class Estimate:
    per_seed: list[float]
    resampled: np.ndarray | None  # the mean over seeds on each resample, where the translations are at hand

    @property
    def mean(self) -> float:
        return float(np.mean(self.per_seed))

    def __str__(self) -> str:
        interval = "" if self.resampled is None else f" ±{half_interval(self.resampled):.1f}"
        return f"{self.mean:.1f}{interval}" + (f" (sd {stdev(self.per_seed):.1f})" if len(self.per_seed) > 1 else "")


def _averaged(estimates: Sequence[Estimate]) -> Estimate | None:
    if not estimates:
        return None
    resampled = [estimate.resampled for estimate in estimates if estimate.resampled is not None]
    per_seed = np.mean([estimate.per_seed for estimate in estimates], axis=0).tolist()
    return Estimate(per_seed, np.mean(resampled, axis=0) if len(resampled) == len(estimates) else None)


def _texts(run: Run, key: Key) -> tuple[list[str], list[str]] | None:
    lines, references = (run.lines(role, run.rows[key]) for role in ("translations", "references"))
    return (lines, references) if lines and references else None


def mean_over_seeds(system: System, *path: str) -> float | None:
    """Of the value at that path in each run's results."""
    values: list[Any] = [run.results for run in system.runs]
    for step in path:
        values = [(value or {}).get(step) for value in values]
    return mean_of(values)


class Comparison:
    def __init__(self, systems: Sequence[System]) -> None:
        self.systems = systems
        self.rows: dict[Key, Row] = {key: row for system in systems[::-1] for key, row in system.runs[0].rows.items()}
        self._bleu = [
            {key: self._estimate(system, key) for key, row in system.runs[0].rows.items() if row["bleu"] is not None}
            for system in systems
        ]
        self._p_values = [
            {key: self._p_value(system, key) for key in own} for system, own in zip(systems, self._bleu, strict=True)
        ]

    @staticmethod
    def _estimate(system: System, key: Key) -> Estimate:
        texts = [_texts(run, key) for run in system.runs]
        resampled = [resampled_bleu(*own, key[2]) for own in texts if own]
        return Estimate(
            [run.rows[key]["bleu"] for run in system.runs], np.mean(resampled, axis=0) if all(texts) else None
        )

    def _p_value(self, system: System, key: Key) -> float | None:
        """With several seeds, each run meets a run of the baseline, and the weakest evidence counts."""
        baseline = self.systems[0]
        if system is baseline or key not in baseline.runs[0].rows:
            return None
        p_values, signs = [], set()
        for number, run in enumerate(system.runs):
            same_seed = (other for other in baseline.runs if other.results.get("seed") == run.results.get("seed"))
            rival = next(same_seed, baseline.runs[number % len(baseline.runs)])
            theirs, ours = _texts(rival, key), _texts(run, key)
            if not (theirs and ours):
                return None
            p_values.append(paired_p_value(theirs[0], *ours, key[2]))
            signs.add(run.rows[key]["bleu"] > rival.rows[key]["bleu"])
        return max(p_values) if len(signs) == 1 else 1.0

    def _mark(self, index: int, key: Key) -> str:
        p_value = self._p_values[index].get(key)
        if p_value is None or p_value >= SIGNIFICANCE:
            return ""
        return WORSE if self._bleu[index][key].mean < self._bleu[0][key].mean else BETTER

    def bleu(self, index: int, kind: str) -> Estimate | None:
        rows = self.systems[index].runs[0].rows
        return _averaged([estimate for key, estimate in self._bleu[index].items() if rows[key]["kind"] == kind])

    def margin_over_pivot(self, index: int) -> tuple[Estimate, Estimate, float | None] | None:
        """Direct and pivot BLEU on the directions that have both, and half the interval of their difference."""
        own = self._bleu[index]
        direct_keys = [key for key in own if not key[3] and (*key[:3], True) in own]
        direct, pivot = (
            _averaged([own[key[0], key[1], key[2], pivoted] for key in direct_keys]) for pivoted in (False, True)
        )
        if direct is None or pivot is None:
            return None
        paired = direct.resampled is not None and pivot.resampled is not None
        return direct, pivot, half_interval(np.subtract(direct.resampled, pivot.resampled)) if paired else None  # type: ignore[arg-type]

    def summary(self) -> Table:
        kinds = [kind for kind in KINDS if any(row["kind"] == kind for row in self.rows.values())]
        base_seconds = mean_over_seeds(self.systems[0], "training", "seconds")
        rows = []
        for index, system in enumerate(self.systems):
            seconds = mean_over_seeds(system, "training", "seconds")
            consistency = mean_of(row["bleu"] for run in system.runs for row in run.results.get("pairwise_bleu") or ())
            worse = [direction_name(self.rows[key]) for key in self._bleu[index] if self._mark(index, key) == WORSE]
            rows.append(
                [
                    system.name,
                    str(len(system.runs)),
                    *(str(self.bleu(index, kind) or "–") for kind in kinds),
                    figure(mean_over_seeds(system, "summary", "zero_shot", "chrf")),
                    figure(mean_over_seeds(system, "summary", "zero_shot", "on_target")),
                    figure(consistency),
                    f"{seconds / base_seconds:.2f}×" if seconds and base_seconds else "–",
                    str(len(worse)) if index else "–",
                ]
            )
        headers = [
            "system",
            "seeds",
            *(f"{KIND_NAMES[kind]} BLEU" for kind in kinds),
            "zero-shot chrF",
            "zero-shot on target %",
        ]
        return Table([*headers, "pair-wise BLEU", "training time", f"directions {WORSE}"], rows)

    def directions(self) -> Table:
        def cell(index: int, key: Key) -> str:
            p_value = self._p_values[index].get(key)
            test = "" if p_value is None else f" p={p_value:.3f} {self._mark(index, key)}"
            return f"{self._bleu[index].get(key, '–')}{test}".strip()

        rows = [
            [
                KIND_NAMES[row["kind"]],
                direction_name(row),
                row["test_set"],
                *(cell(n, key) for n in range(len(self.systems))),
            ]
            for key, row in sorted(self.rows.items(), key=lambda item: (KINDS.index(item[1]["kind"]), item[0]))
        ]
        return Table(["kind", "direction", "test set", *(system.name for system in self.systems)], rows, 3)

    def legend(self) -> str:
        text = "± is half of a 95% bootstrap interval over test sentences."
        if any(len(system.runs) > 1 for system in self.systems):
            text += " sd is the standard deviation over seeds."
        if len(self.systems) > 1:
            text += (
                f" p is from sacreBLEU's paired bootstrap against {self.systems[0].name}: {WORSE} marks a direction "
                f"that got significantly worse (p < {SIGNIFICANCE}), and {BETTER} one that got better."
            )
        if any(estimate.resampled is None for own in self._bleu for estimate in own.values()):
            text += " A score without an interval lacks its translations or references, and was not tested."
        return text
