"""Puts systems side by side: means over seeds, intervals and what got worse, as text, Markdown and LaTeX."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, product
from pathlib import Path
from statistics import fmean, stdev

import numpy as np

from hf_zeroshot.common.progress import printable, progress_bar
from hf_zeroshot.evaluation.measures import (
    BY_CHARACTER,
    HEADLINE,
    SIGNIFICANCE,
    Metric,
    SentenceStatistics,
    half_interval,
    paired_difference,
)
from hf_zeroshot.evaluation.records import KIND_NAMES, KINDS, Difference, RowKey
from hf_zeroshot.evaluation.results import FORM_OF_ADDRESS, ON_TARGET, PIVOTED_KINDS, mean_of, metrics_in
from hf_zeroshot.evaluation.results_file import Run, System, keep_shared_sentences, scored_sentences
from hf_zeroshot.evaluation.verdict import (
    FEWEST_SENTENCES,
    Table,
    direction_name,
    figure,
    mean_figure,
    zero_shot_margins,
)

WORSE, BETTER = "▼", "▲"
_Pair = tuple[SentenceStatistics, SentenceStatistics]  # a system's, and the baseline's


def margin_over_pivot(run: Path, pivot_run: Path | None = None) -> dict[str, Difference]:
    """Measures a run's zero-shot BLEU and chrF against its own pivot, or another run's on the sentences they share."""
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

    def __str__(self) -> str:
        text = figure(fmean(self.per_seed), self.digits)
        text += "" if self.resampled is None else f" ±{figure(half_interval(self.resampled), self.digits)}"
        text += f" (sd {figure(stdev(self.per_seed), self.digits)})" if len(self.per_seed) > 1 else ""
        return text if self.p_value is None else f"{text} p={self.p_value:.3f} {self.mark}".strip()


_Estimates = dict[tuple[Metric, RowKey], Estimate]


def _mean_headline(system: System, estimates: _Estimates, kind: str) -> str:
    """Averages the headline metric over the system's directions of one kind."""
    keys = [key for key, text in system.runs[0].texts.items() if text.row.kind == kind]
    found = [estimates[HEADLINE, key] for key in keys if (HEADLINE, key) in estimates]
    if not found:
        return figure(None)
    resampled = [estimate.resampled for estimate in found if estimate.resampled is not None]
    per_seed = np.mean([estimate.per_seed for estimate in found], axis=0).tolist()
    return str(Estimate(per_seed, np.mean(resampled, axis=0) if len(resampled) == len(found) else None))


def _statistics(run: Run, metric: Metric, key: RowKey) -> SentenceStatistics | None:
    return run.texts[key].statistics(metric) if key in run.texts else None


def _paired(system: System, baseline: System, metric: Metric, key: RowKey) -> list[_Pair]:
    """Pairs each seed with a run of the baseline, or none of them where one lacks its text."""
    by_seed, pairs = {run.results.seed: run for run in baseline.runs}, []
    for run, in_turn in zip(system.runs, cycle(baseline.runs)):
        ours, theirs = _statistics(run, metric, key), _statistics(by_seed.get(run.results.seed, in_turn), metric, key)
        if not (ours and theirs):
            return []
        pairs.append((ours, theirs))
    return pairs


def _p_value(metric: Metric, pair: _Pair) -> float:
    """Tests by paired bootstrap, or by Fisher's test for a rate of which we know how many lines count but not which."""
    from scipy.stats import fisher_exact

    if metric is not ON_TARGET:
        return paired_difference([pair]).p_value
    return float(fisher_exact([np.bincount(side.counts[:, 0] > 0, minlength=2) for side in pair]).pvalue)


def _estimate(system: System, baseline: System, metric: Metric, key: RowKey) -> Estimate | None:
    """Estimates a score that every seed has. Each seed is tested, and the weakest evidence counts."""
    rows = [run.texts[key].row for run in system.runs if key in run.texts]
    scores = [score for row in rows if (score := row.score(metric.name)) is not None]
    if len(scores) < len(system.runs):
        return None
    each = [found.resampled for run in system.runs if (found := _statistics(run, metric, key))]
    estimate = Estimate(scores, np.mean(each, axis=0) if len(each) == len(scores) else None, metric.digits)
    if system is baseline or not (pairs := _paired(system, baseline, metric, key)):
        return estimate
    rose = {ours.score > theirs.score for ours, theirs in pairs}
    p_value = max(_p_value(metric, pair) for pair in pairs) if len(rose) == 1 else 1.0
    mark = "" if p_value >= SIGNIFICANCE else BETTER if metric.higher_is_better in rose else WORSE
    return replace(estimate, p_value=p_value, mark=mark)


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
        self._estimates: list[_Estimates] = [{} for _ in systems]
        with progress_bar("Resampling", len(self.rows), "directions") as bar:
            for key in self.rows:
                for metric, (system, found) in product(metrics, zip(systems, self._estimates, strict=True)):
                    if estimate := _estimate(system, systems[0], metric, key):
                        found[metric, key] = estimate
                bar.update()
        measured = {metric for found in self._estimates for metric, _ in found}
        self.metrics = [metric for metric in metrics if metric is HEADLINE or metric in measured]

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
            found = [_paired(system, first, metric, row.key) for row in zero_shot or direct]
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
        for system in self.systems:
            direct = [row for row in system.rows if row.kind == "zero_shot" and row.score(HEADLINE.name) is not None]
            twins = {row.pivot_key for row in direct}
            pivoted = [row for row in system.rows if row.key in twins]
            if direct and len(pivoted) == len(direct):
                for route, rows in (("directly", direct), ("by pivot", pivoted)):
                    scores[f"{system.name}, {route}"] = mean_of(row.score(HEADLINE.name) for row in rows) or 0
        if len(scores) <= 2:
            return None
        best = max(scores, key=scores.__getitem__)
        return f"The highest mean {HEADLINE.label} in zero-shot directions is {scores[best]:.1f}, from {best}."

    def summary(self) -> Table:
        """Tabulates each system's means, and counts its directions that fell in any metric."""
        systems = self.systems
        columns = {"system": [system.name for system in systems]}
        if any(len(system.runs) > 1 for system in systems):
            columns["seeds"] = [str(len(system.runs)) for system in systems]
        for kind, name in KIND_NAMES.items():
            columns[f"{name} {HEADLINE.label}"] = [
                _mean_headline(system, found, kind) for system, found in zip(systems, self._estimates, strict=True)
            ]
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
            times = [mean_of(run.results.training.processor_seconds for run in system.runs) for system in systems]
            columns["processor time"] = [f"{time / times[0]:.2f}×" if time and times[0] else "–" for time in times]
            fell = [{key for (_, key), each in found.items() if each.mark == WORSE} for found in self._estimates[1:]]
            columns[f"directions {WORSE}"] = ["–", *(str(len(keys)) for keys in fell)]
        shown = {header: cells for header, cells in columns.items() if set(cells) != {"–"}}
        return Table(list(shown), list(map(list, zip(*shown.values(), strict=True))))

    def directions(self, only: Metric | None = None) -> Table:
        """Tabulates each direction's scores in one metric, or in each in turn."""
        ordered = sorted(self.rows.values(), key=lambda row: (KINDS.index(row.kind), row.key))
        rows = [
            [KIND_NAMES[row.kind], direction_name(row), row.test_set, metric.label]
            + [str(estimates.get((metric, row.key), "–")) for estimates in self._estimates]
            for metric in ([only] if only else self.metrics)
            for row in ordered
            if metric is HEADLINE or any((metric, row.key) in estimates for estimates in self._estimates)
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
        if any(estimate.resampled is None for found in self._estimates for estimate in found.values()):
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
    lines = [r"\begin{table*}\centering\small", rf"\begin{{tabular}}{{{columns}}}"]
    lines += [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    lines += [r"\end{tabular}", rf"\caption{{{_latex_text(caption)}}}", r"\end{table*}"]
    return "\n".join(lines)
