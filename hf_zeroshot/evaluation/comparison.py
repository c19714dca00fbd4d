"""Puts systems side by side: means over seeds, intervals and what got worse, as text, Markdown and LaTeX."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import stdev

import numpy as np

from hf_zeroshot.common.progress import progress_bar
from hf_zeroshot.evaluation.measures import (
    BY_CHARACTER,
    HEADLINE,
    SIGNIFICANCE,
    Metric,
    SentenceStatistics,
    half_interval,
    paired_difference,
)
from hf_zeroshot.evaluation.records import Difference, Results, RowKey
from hf_zeroshot.evaluation.results import FORM_OF_ADDRESS, KINDS, ON_TARGET, PIVOTED_KINDS, mean_of, metrics_in
from hf_zeroshot.evaluation.results_file import Run, System, keep_shared_sentences, scored_sentences
from hf_zeroshot.evaluation.verdict import (
    FEWEST_SENTENCES,
    KIND_NAMES,
    Table,
    direction_name,
    figure,
    mean_figure,
    printable,
    zero_shot_margins,
)

WORSE, BETTER = "▼", "▲"
_Pair = tuple[SentenceStatistics, SentenceStatistics]  # a system's, and the baseline's


def margin_over_pivot(run: Path, pivot_run: Path | None = None) -> dict[str, Difference]:
    """Measures a run's direct translations against its own pivot, or another run's, over all zero-shot directions.

    Args:
        run: A folder with a `results.json` and its translations.
        pivot_run: Another such folder, whose pivot is the rival on the sentences that the two share.

    Returns:
        Direct minus pivot, with the paired test's interval, under `bleu` and `chrf`.
    """
    direct, pivoted = Run(run), Run(pivot_run or run)
    keep_shared_sentences([direct, pivoted])
    return zero_shot_margins(list(direct.texts.values()), list(pivoted.texts.values()))


@dataclass(frozen=True)
class Estimate:
    """One system's score, with its spread over sentences and seeds, and its test against the first system."""

    per_seed: list[float]
    resampled: np.ndarray | None  # the mean over seeds on each resample, where the translations are at hand
    digits: int = 1
    p_value: float | None = None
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


def mean_over_seeds(system: System, value: Callable[[Results], float | None]) -> float | None:
    return mean_of(value(run.results) for run in system.runs)


@dataclass(frozen=True)
class _Measured:
    """One run's score in one direction."""

    seed: int | None
    score: float
    statistics: SentenceStatistics | None


def _measured(system: System, metric: Metric, key: RowKey) -> list[_Measured]:
    """Collects each seed's score, or nothing unless every seed has it."""
    found = [
        _Measured(run.results.seed, score, text.statistics(metric))
        for run in system.runs
        if (text := run.texts.get(key)) and (score := text.row.score(metric.name)) is not None
    ]
    return found if len(found) == len(system.runs) else []


def _paired(system: Sequence[_Measured], baseline: Sequence[_Measured]) -> list[_Pair]:
    """Pairs each seed with a run of the baseline, or none of them where one lacks its text."""
    by_seed = {run.seed: run for run in baseline}
    rivals = [by_seed.get(run.seed, baseline[number % len(baseline)]) for number, run in enumerate(system) if baseline]
    pairs = [
        (a.statistics, b.statistics) for a, b in zip(system, rivals, strict=False) if a.statistics and b.statistics
    ]
    return pairs if len(pairs) == len(system) else []


def _p_value(metric: Metric, pairs: Sequence[_Pair]) -> float | None:
    """Tests each seed, and returns the weakest evidence."""
    if len({ours.score > theirs.score for ours, theirs in pairs}) > 1:
        return 1.0
    return max((metric.paired_test(theirs, ours) for ours, theirs in pairs), default=None)


def _estimate(metric: Metric, runs: Sequence[_Measured], baseline: Sequence[_Measured]) -> Estimate:
    scores, mark = [run.score for run in runs], ""
    resampled = [run.statistics.resampled for run in runs if run.statistics]
    p_value = _p_value(metric, _paired(runs, baseline))
    if p_value is not None and p_value < SIGNIFICANCE:
        rose = np.mean(scores) > np.mean([run.score for run in baseline])
        mark = BETTER if rose == metric.higher_is_better else WORSE
    mean_resampled = np.mean(resampled, axis=0) if len(resampled) == len(runs) else None
    return Estimate(scores, mean_resampled, metric.digits, p_value, mark)


def _fell(estimates: dict[str, dict[RowKey, Estimate]]) -> set[RowKey]:
    return {key for by_key in estimates.values() for key, estimate in by_key.items() if estimate.mark == WORSE}


class Comparison:
    """Estimates every metric of every direction for each system, and tests each against the first system."""

    def __init__(self, systems: Sequence[System]) -> None:
        self.systems = systems
        self.rows = {row.key: row for system in systems[::-1] for row in system.rows}
        self._shared_sentences = scored_sentences(self.rows.values())
        self._own_sentences = [scored_sentences(run.results.directions) for run in self.runs().values()]
        metrics = metrics_in(row for system in systems for row in system.rows)
        # One system's on-target rates are in the report's heat map. Only a comparison has something to test.
        if len(systems) > 1:
            metrics.append(ON_TARGET)
        self._estimates: list[dict[str, dict[RowKey, Estimate]]] = [{m.name: {} for m in metrics} for _ in systems]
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

    def runs(self) -> dict[str, Run]:
        """Gives each run under its system's name and, among several runs, its seed."""
        return {
            system.name if len(system.runs) == 1 else f"{system.name}, seed {run.results.seed}": run
            for system in self.systems
            for run in system.runs
        }

    def conclusions(self) -> list[str]:
        """Says on what the runs were compared, whether each system beats the first, and which route is best."""
        shared, counts = self._shared_sentences, self._own_sentences
        if len(counts) == 1:
            return []
        basis = f"The runs are compared on the {shared:,} test sentences that they share"
        if set(counts) != {shared}:
            basis += f", of {' and '.join(f'{count:,}' for count in counts)}. Each verdict is on all of its run's own"
        return list(filter(None, [f"{basis}.", *map(self._against_first, self.systems[1:]), self._best_route()]))

    def _against_first(self, system: System) -> str:
        """Tests the mean BLEU and chrF of the zero-shot directions, or of all directions if there are none."""
        first = self.systems[0]
        direct = [row for row in self.rows.values() if row.kind != "pivot" and row.sentences >= FEWEST_SENTENCES]
        zero_shot = [row for row in direct if row.kind in PIVOTED_KINDS]
        figures = []
        ahead: list[str] = []
        behind: list[str] = []
        for metric in (HEADLINE, BY_CHARACTER):
            found = [_paired(*(_measured(s, metric, row.key) for s in (system, first))) for row in zero_shot or direct]
            if by_seed := list(zip(*filter(None, found), strict=True)):
                gain = paired_difference([pair for pairs in by_seed for pair in pairs])
                figures.append(f"{gain} {metric.label}, p={gain.p_value:.3f}")
                if gain.is_clear and all(paired_difference(pairs).gap * gain.gap > 0 for pairs in by_seed):
                    (ahead if gain.gap > 0 else behind).append(metric.label)
        if not figures:
            return f"To tell if {system.name} beats {first.name} takes {FEWEST_SENTENCES} shared lines of a direction."
        winner, loser = (first, system) if behind else (system, first)
        if ahead and behind:
            outcome = f"{system.name} is ahead of {first.name} in {ahead[0]}, and behind in {behind[0]}"
        elif ahead or behind:
            outcome = f"{winner.name} beats {loser.name} in {' and '.join(ahead or behind)}"
        else:
            outcome = f"Neither {system.name} nor {first.name} clearly beats the other"
        over = "the zero-shot" if zero_shot else "all"
        return f"{outcome}. Over {over} directions, {system.name} minus {first.name} is {', and '.join(figures)}."

    def _best_route(self) -> str | None:
        """Names the system and route with the best zero-shot mean, since a weak pivot of one's own is easy to beat."""
        scores: dict[str, float] = {}
        for index, system in enumerate(self.systems):
            direct, pivot = self._headline(index, "zero_shot"), self._headline(index, "pivot")
            shared = {key: twin for key in direct if (twin := key._replace(pivoted=True)) in pivot}
            if not shared or len(shared) < len(direct):
                continue
            scores[f"{system.name}, directly"] = float(np.mean([direct[key].mean for key in shared]))
            scores[f"{system.name}, by pivot"] = float(np.mean([pivot[key].mean for key in shared.values()]))
        if len(scores) <= 2:
            return None
        best = max(scores, key=scores.__getitem__)
        return f"The highest mean {HEADLINE.label} in zero-shot directions is {scores[best]:.1f}, from {best}."

    def _headline(self, index: int, kind: str) -> dict[RowKey, Estimate]:
        texts = self.systems[index].runs[0].texts
        return {key: each for key, each in self._estimates[index][HEADLINE.name].items() if texts[key].row.kind == kind}

    def summary(self) -> Table:
        """Tabulates each system's means, and counts its directions that fell in any metric."""
        systems, numbers = self.systems, range(len(self.systems))
        columns = {"system": [system.name for system in systems]}
        if any(len(system.runs) > 1 for system in systems):
            columns["seeds"] = [str(len(system.runs)) for system in systems]
        kinds = [kind for kind in KINDS if any(row.kind == kind for row in self.rows.values())]
        for kind in kinds:
            means = [_averaged(list(self._headline(number, kind).values())) for number in numbers]
            columns[f"{KIND_NAMES[kind]} {HEADLINE.label}"] = [str(mean or "–") for mean in means]
        others = [(kind, metric) for kind in PIVOTED_KINDS for metric in (*self.metrics[1:], ON_TARGET)]
        for kind, metric in [*others, *((kind, FORM_OF_ADDRESS) for kind in (*PIVOTED_KINDS, "pivot"))]:
            columns[f"{KIND_NAMES[kind]} {metric.label}"] = [
                mean_figure([row for row in system.rows if row.kind == kind], metric, len(system.runs))
                for system in systems
            ]
        if set(self._own_sentences) == {self._shared_sentences}:
            alike = [mean_of(row.bleu for run in s.runs for row in run.results.pairwise_bleu) for s in systems]
            columns["pair-wise BLEU"] = list(map(figure, alike))
        if len(systems) > 1:
            times = [mean_over_seeds(system, lambda results: results.training.processor_seconds) for system in systems]
            columns["processor time"] = [f"{time / times[0]:.2f}×" if time and times[0] else "–" for time in times]
            columns[f"directions {WORSE}"] = ["–", *(str(len(_fell(found))) for found in self._estimates[1:])]
        shown = {header: cells for header, cells in columns.items() if set(cells) != {"–"}}
        return Table(list(shown), list(map(list, zip(*shown.values(), strict=True))))

    def directions(self, only: Metric | None = None) -> Table:
        """Tabulates each direction's scores in one metric, or in each in turn."""
        ordered = sorted(self.rows.values(), key=lambda row: (KINDS.index(row.kind), row.key))
        rows = [
            [KIND_NAMES[row.kind], direction_name(row), row.test_set, metric.label]
            + [str(estimates[metric.name].get(row.key, "–")) for estimates in self._estimates]
            for metric in ([only] if only else self.metrics)
            for row in ordered
            if metric is HEADLINE or any(row.key in estimates[metric.name] for estimates in self._estimates)
        ]
        return Table(["kind", "direction", "test set", "metric", *(system.name for system in self.systems)], rows, 4)

    def legend(self) -> str:
        """Explains the signs in the tables."""
        text = "± is half of a 95% bootstrap interval over test sentences."
        if any(len(system.runs) > 1 for system in self.systems):
            text += " sd is the standard deviation over seeds."
        if len(self.systems) > 1:
            text += (
                f" p is from a test against {self.systems[0].name}: {WORSE} marks a score that got significantly "
                f"worse (p < {SIGNIFICANCE}), and {BETTER} one that got better. The last column of the means counts "
                "the directions that got worse in any metric."
            )
        if errors := [metric.label for metric in self.metrics if not metric.higher_is_better]:
            text += f" Lower is better for {', '.join(errors)}."
        estimates = (found for system in self._estimates for by_key in system.values() for found in by_key.values())
        if any(estimate.resampled is None for estimate in estimates):
            text += " A score without an interval lacks its translations or references, and was not tested."
        return text


_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "–": "--", "±": r"$\pm$", "×": r"$\times$"},
    **{"→": r"$\rightarrow$", WORSE: r"$\downarrow$", BETTER: r"$\uparrow$"},
}


def markdown_text(text: str) -> str:
    escaped = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;")


def markdown_table(table: Table) -> str:
    rule = ["---"] * table.text_columns + ["---:"] * (len(table.headers) - table.text_columns)
    rows = [list(map(markdown_text, table.headers)), rule, *(list(map(markdown_text, row)) for row in table.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _latex_text(text: str) -> str:
    return printable(text).translate(str.maketrans(_LATEX))


def latex_table(table: Table, caption: str) -> str:
    """Writes a table for LaTeX's booktabs package."""
    header, *rows = (" & ".join(map(_latex_text, row)) + r" \\" for row in (table.headers, *table.rows))
    columns = "l" * table.text_columns + "r" * (len(table.headers) - table.text_columns)
    return "\n".join(
        [
            r"\begin{table*}\centering\small",
            rf"\begin{{tabular}}{{{columns}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}",
            rf"\caption{{{_latex_text(caption)}}}",
            r"\end{table*}",
        ]
    )
