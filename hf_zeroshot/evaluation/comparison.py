"""Systems side by side: means over seeds, intervals, and what got worse than the first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import stdev
from typing import cast

import numpy as np

from hf_zeroshot.evaluation.measures.scores import HEADLINE, Metric
from hf_zeroshot.evaluation.measures.significance import SIGNIFICANCE, SentenceStatistics, half_interval
from hf_zeroshot.evaluation.outputs import PIVOTED_KINDS
from hf_zeroshot.evaluation.records import Key, Row, score_of
from hf_zeroshot.evaluation.results import FORM_OF_ADDRESS, KINDS, ON_TARGET, mean_of, metrics_in
from hf_zeroshot.evaluation.scored_runs import System
from hf_zeroshot.evaluation.tables import KIND_NAMES, Table, direction_name, figure
from hf_zeroshot.runtime.progress import progress_bar

WORSE, BETTER = "▼", "▲"


@dataclass
class Estimate:
    per_seed: list[float]
    resampled: np.ndarray | None  # the mean over seeds on each resample, where the translations are at hand
    digits: int = 1
    p_value: float | None = None  # against the first system
    mark: str = ""

    @property
    def mean(self) -> float:
        return float(np.mean(self.per_seed))

    def __str__(self) -> str:
        text = figure(self.mean, self.digits)
        text += "" if self.resampled is None else f" ±{figure(half_interval(self.resampled), self.digits)}"
        text += f" (sd {figure(stdev(self.per_seed), self.digits)})" if len(self.per_seed) > 1 else ""
        return text if self.p_value is None else f"{text} p={self.p_value:.3f} {self.mark}".strip()


def _averaged(estimates: Sequence[Estimate]) -> Estimate | None:
    if not estimates:
        return None
    resampled = [estimate.resampled for estimate in estimates if estimate.resampled is not None]
    per_seed = np.mean([estimate.per_seed for estimate in estimates], axis=0).tolist()
    return Estimate(per_seed, np.mean(resampled, axis=0) if len(resampled) == len(estimates) else None)


def mean_over_seeds(system: System, *path: str) -> float | None:
    """Of the value at that path in each run's results."""
    values: list[object] = [run.results for run in system.runs]
    for step in path:
        values = [value.get(step) if isinstance(value, Mapping) else None for value in values]
    return mean_of(cast(list[float | None], values))


@dataclass
class _Measured:
    """One run's score in one direction."""

    seed: int | None
    score: float
    statistics: SentenceStatistics | None


def _measured(system: System, metric: Metric, key: Key) -> list[_Measured]:
    """Empty unless every seed has the score."""
    scores = [(run, score_of(run.rows.get(key, {}), metric.name)) for run in system.runs]
    if any(score is None for _, score in scores):
        return []
    return [
        _Measured(run.results.get("seed"), cast(float, score), run.statistics(metric, run.rows[key]))
        for run, score in scores
    ]


def _p_value(metric: Metric, baseline: Sequence[_Measured], system: Sequence[_Measured]) -> float | None:
    """With several seeds, each run meets a run of the baseline, and the weakest evidence counts."""
    p_values, signs = [], set()
    for number, run in enumerate(system):
        rival = next((other for other in baseline if other.seed == run.seed), baseline[number % len(baseline)])
        if not (rival.statistics and run.statistics):
            return None
        p_values.append(metric.paired_test(rival.statistics, run.statistics))
        signs.add(run.score > rival.score)
    return max(p_values) if len(signs) == 1 else 1.0


def _estimate(metric: Metric, runs: Sequence[_Measured], baseline: Sequence[_Measured]) -> Estimate:
    resampled = [run.statistics.resampled for run in runs if run.statistics]
    mean_resampled = np.mean(resampled, axis=0) if len(resampled) == len(runs) else None
    estimate = Estimate([run.score for run in runs], mean_resampled, metric.digits)
    if baseline:
        estimate.p_value = _p_value(metric, baseline, runs)
    if estimate.p_value is not None and estimate.p_value < SIGNIFICANCE:
        estimate.mark = WORSE if estimate.mean < np.mean([run.score for run in baseline]) else BETTER
    return estimate


class Comparison:
    """Every metric of every direction, for each system, tested against the first system."""

    def __init__(self, systems: Sequence[System]) -> None:
        self.systems = systems
        self.rows: dict[Key, Row] = {key: row for system in systems[::-1] for key, row in system.runs[0].rows.items()}
        metrics = metrics_in(row for system in systems for row in system.runs[0].rows.values())
        self._estimates: list[dict[str, dict[Key, Estimate]]] = [{m.name: {} for m in metrics} for _ in systems]
        with progress_bar("Resampling", len(self.rows), "directions") as bar:
            for key in self.rows:
                for metric in metrics:
                    measured = [_measured(system, metric, key) for system in systems]
                    for index, runs in enumerate(measured):
                        if runs:
                            baseline = measured[0] if index else []
                            self._estimates[index][metric.name][key] = _estimate(metric, runs, baseline)
                bar.update()
        self.metrics = [m for m in metrics if m is HEADLINE or any(found[m.name] for found in self._estimates)]

    def _headline(self, index: int, kind: str) -> dict[Key, Estimate]:
        rows = self.systems[index].runs[0].rows
        return {key: found for key, found in self._estimates[index][HEADLINE.name].items() if rows[key]["kind"] == kind}

    def margin_over_pivot(self, index: int, kind: str) -> tuple[Estimate, Estimate, float | None] | None:
        """Direct and pivot on the kind's directions that have both, and half the interval of their difference."""
        direct_by_key, pivot_by_key = self._headline(index, kind), self._headline(index, "pivot")
        shared = [key[:3] for key in direct_by_key if (*key[:3], True) in pivot_by_key]
        direct = _averaged([direct_by_key[*key, False] for key in shared])
        pivot = _averaged([pivot_by_key[*key, True] for key in shared])
        if direct is None or pivot is None:
            return None
        if direct.resampled is None or pivot.resampled is None:
            return direct, pivot, None
        return direct, pivot, half_interval(direct.resampled - pivot.resampled)

    def summary(self) -> Table:
        kinds = [kind for kind in KINDS if any(row["kind"] == kind for row in self.rows.values())]
        others = [
            (kind, metric)
            for kind in [kind for kind in PIVOTED_KINDS if kind in kinds] or PIVOTED_KINDS[:1]
            for metric in (*self.metrics[1:], ON_TARGET)
        ]
        addressed = {row["kind"] for row in self.rows.values() if row.get("address_counts")}
        others += [(kind, FORM_OF_ADDRESS) for kind in (*PIVOTED_KINDS, "pivot") if kind in addressed]
        base_seconds = mean_over_seeds(self.systems[0], "training", "seconds")
        rows = []
        for index, system in enumerate(self.systems):
            seconds = mean_over_seeds(system, "training", "seconds")
            consistency = mean_of(row["bleu"] for run in system.runs for row in run.results.get("pairwise_bleu") or ())
            worse = sum(estimate.mark == WORSE for estimate in self._estimates[index][HEADLINE.name].values())
            rows.append(
                [
                    system.name,
                    str(len(system.runs)),
                    *(str(_averaged(list(self._headline(index, kind).values())) or "–") for kind in kinds),
                    *(figure(mean_over_seeds(system, "summary", kind, m.name), m.digits) for kind, m in others),
                    figure(consistency),
                    f"{seconds / base_seconds:.2f}×" if seconds and base_seconds else "–",
                    str(worse) if index else "–",
                ]
            )
        scores = [f"{KIND_NAMES[kind]} {m.label}" for kind, m in (*((kind, HEADLINE) for kind in kinds), *others)]
        return Table(["system", "seeds", *scores, "pair-wise BLEU", "training time", f"directions {WORSE}"], rows)

    def directions(self, only: Metric | None = None) -> Table:
        """Of one metric, or of each in turn."""
        ordered = sorted(self.rows.items(), key=lambda item: (KINDS.index(item[1]["kind"]), item[0]))
        rows = [
            [
                *(KIND_NAMES[row["kind"]], direction_name(row), row["test_set"], metric.label),
                *(str(estimates[metric.name].get(key, "–")) for estimates in self._estimates),
            ]
            for metric in ([only] if only else self.metrics)
            for key, row in ordered
            if metric is HEADLINE or any(key in estimates[metric.name] for estimates in self._estimates)
        ]
        return Table(["kind", "direction", "test set", "metric", *(system.name for system in self.systems)], rows, 4)

    def legend(self) -> str:
        text = "± is half of a 95% bootstrap interval over test sentences."
        if any(len(system.runs) > 1 for system in self.systems):
            text += " sd is the standard deviation over seeds."
        if len(self.systems) > 1:
            text += (
                f" p is from a paired bootstrap against {self.systems[0].name}: {WORSE} marks a score that got "
                f"significantly worse (p < {SIGNIFICANCE}), and {BETTER} one that got better. The count is by "
                f"{HEADLINE.label}."
            )
        estimates = (found for system in self._estimates for by_key in system.values() for found in by_key.values())
        if any(estimate.resampled is None for estimate in estimates):
            text += " A score without an interval lacks its translations or references, and was not tested."
        return text
