"""Scores as tables, and as text for a terminal."""

import shutil
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tabulate import tabulate

from hf_zeroshot.evaluation.findings import findings
from hf_zeroshot.evaluation.measures.scores import METRICS, Metric
from hf_zeroshot.evaluation.records import Results, Row, Scores, Verdict
from hf_zeroshot.evaluation.results import (
    FORM_OF_ADDRESS,
    KINDS,
    ON_TARGET,
    START_AGREEMENT,
    mean_of,
    mean_scores,
    metrics_in,
)

KIND_NAMES = {kind: kind.replace("_", "-") for kind in KINDS}
MEASURE_NAMES = {metric.name: metric.label for metric in (*METRICS, ON_TARGET)}
_WIDEST_TEXT = 120


@dataclass
class Table:
    """Cells of text. The first `text_columns` are aligned left, and the figures after them right."""

    headers: list[str]
    rows: list[list[str]]
    text_columns: int = 1

    def __str__(self) -> str:
        return plain_table(self.rows, self.headers, self.text_columns)


@dataclass(frozen=True)
class Means:
    """The means over one kind's directions. `before` is empty where the starting checkpoint was not scored."""

    name: str
    before: Scores
    after: Scores


def figure(value: float | None, digits: int = 1) -> str:
    return "–" if value is None else f"{value:.{digits}f}"


def printable(text: object) -> str:
    """Replaces the control characters in users' text, which a terminal would act on."""
    return "".join(c if c >= " " and not "\x7f" <= c <= "\x9f" else " " for c in str(text))


def plain_table(rows: Sequence[Sequence[object]], headers: Sequence[str], text_columns: int = 1) -> str:
    alignment = ["left"] * text_columns + ["right"] * (len(headers) - text_columns)
    cells = [list(map(printable, row)) for row in rows]
    return tabulate(cells, list(map(printable, headers)), disable_numparse=True, colalign=alignment if rows else None)


def direction_name(row: Row) -> str:
    return "→".join([row.source, *row.via, row.target])


def columns_of(rows: Sequence[Row]) -> list[Metric]:
    """Lists the measures that at least one of the rows has."""
    measures = [*metrics_in(rows), ON_TARGET, FORM_OF_ADDRESS, START_AGREEMENT]
    return [metric for metric in measures if any(row.score(metric.name) is not None for row in rows)]


def signatures(rows: Iterable[Row]) -> list[str]:
    found = [(metric.label, dict(row).get(metric.signature_key or "")) for row in rows for metric in METRICS]
    return sorted({f"{label} signature: {signature}" for label, signature in found if signature})


def before_and_after(results: Results) -> list[Means]:
    """Averages each kind. Directions that the start was not scored on get a line apart, so that like meets like."""
    rows, metrics = results.directions, metrics_in(results.directions)
    at_start = {row.key: row for row in results.baseline.directions} if results.baseline else {}
    lines = []
    for kind, name in KIND_NAMES.items():
        both = [row for row in rows if row.kind == kind and row.key in at_start]
        after_only = [row for row in rows if row.kind == kind and row.key not in at_start]
        if both:
            before = mean_scores([at_start[row.key] for row in both], metrics)
            lines.append(Means(name, before, mean_scores(both, metrics)))
        if after_only:
            lines.append(Means(f"{name}, the rest" if both else name, {}, mean_scores(after_only, metrics)))
    return lines


def means_table(results: Results, title: str) -> Table:
    """Tabulates each kind's means, as `before → after` where the starting checkpoint was scored."""
    columns = columns_of(results.directions)

    def cell(means: Means, metric: Metric) -> str:
        before, after = means.before.get(metric.name), figure(means.after.get(metric.name), metric.digits)
        return after if before is None else f"{figure(before, metric.digits)} → {after}"

    rows = [[means.name, *(cell(means, metric) for metric in columns)] for means in before_and_after(results)]
    return Table([title, *(metric.label for metric in columns)], rows)


def fault_table(rows: Sequence[Row]) -> Table:
    """Counts each kind's lines with each fault that occurs at all."""
    faults = list(dict.fromkeys(fault for row in rows for fault, count in row.faults.items() if count))
    table = Table(["lines with a fault", "of", *faults], [])
    for kind, name in KIND_NAMES.items() if faults else ():
        if of_kind := [row for row in rows if row.kind == kind]:
            lines = sum(row.sentences for row in of_kind)
            counts = (_frequency([row.faults.get(fault) for row in of_kind], lines) for fault in faults)
            table.rows.append([name, str(lines), *counts])
    return table


def _frequency(counts: Sequence[int | None], lines: int) -> str:
    if None in counts:
        return figure(None)
    count = sum(filter(None, counts))
    return f"{count} ({count / lines:.1%})" if count else "0"


def _directions_table(rows: Sequence[Row]) -> Table:
    columns = columns_of(rows)
    if any(row.pivot_agreement is not None for row in rows):
        columns.append(Metric("pivot_agreement", "agrees with pivot"))
    cells = [
        [
            KIND_NAMES[row.kind],
            direction_name(row),
            row.test_set,
            *(figure(row.score(m.name), m.digits) for m in columns),
        ]
        for row in sorted(rows, key=lambda row: KINDS.index(row.kind))
    ]
    return Table(["kind", "direction", "test set", *(metric.label for metric in columns)], cells, 3)


def verdict_text(verdict: Verdict) -> str:
    """Writes each finding as a paragraph that fits the terminal."""
    width = min(shutil.get_terminal_size((_WIDEST_TEXT, 0)).columns, _WIDEST_TEXT)
    wrapper = textwrap.TextWrapper(width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    return "\n".join(wrapper.fill(printable(finding)) for finding in findings(verdict))


def start_text(results: Results) -> str:
    """Shows the starting checkpoint's means before training."""
    return str(means_table(results, f"before training ({results.split})"))


def closing_text(results: Results) -> str:
    """Shows the means and the verdict, with which a run ends."""
    title = f"{results.system} ({results.split}{', before → after' if results.baseline else ''})"
    return f"{means_table(results, title)}\n\n{verdict_text(results.verdict)}"


def results_text(results: Results) -> str:
    """Shows every direction, the faults and the signatures, and then `closing_text`."""
    notes = signatures(results.directions)
    if results.pairwise_bleu:
        notes.append(f"Pair-wise BLEU: {figure(mean_of(row.bleu for row in results.pairwise_bleu))}")
    if analysis := results.representations:
        notes.append(f"Nearest neighbour is the translation: {figure(analysis.nearest_neighbour)}%")
        notes.append(f"Distance between translations ÷ unrelated sentences: {figure(analysis.relative_distance, 2)}")
    tables = [
        str(table) for table in (_directions_table(results.directions), fault_table(results.directions)) if table.rows
    ]
    return "\n\n".join(filter(None, [*tables, "\n".join(notes), closing_text(results)]))
