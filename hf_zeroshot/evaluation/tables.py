"""Scores as tables for a terminal."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tabulate import tabulate

from hf_zeroshot.evaluation.measures.scores import METRICS, Metric
from hf_zeroshot.evaluation.outputs import PIVOTED_KINDS
from hf_zeroshot.evaluation.records import Results, Row, Scores, Summary, key_of, score_of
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
# Without references, a pivot is advised where it is in the right language this many points more often.
_ON_TARGET_MARGIN = 5


@dataclass
class Table:
    headers: list[str]
    rows: list[list[str]]
    text_columns: int = 1


def figure(value: float | None, digits: int = 1) -> str:
    return "–" if value is None else f"{value:.{digits}f}"


def printable(text: object) -> str:
    """Users' text without the control characters that a terminal would act on."""
    return "".join(c if c >= " " and not "\x7f" <= c <= "\x9f" else " " for c in str(text))


def plain_table(rows: Sequence[Sequence[object]], headers: Sequence[str], text_columns: int = 1) -> str:
    alignment = ["left"] * text_columns + ["right"] * (len(headers) - text_columns)
    cells = [list(map(printable, row)) for row in rows]
    return tabulate(cells, list(map(printable, headers)), disable_numparse=True, colalign=alignment if rows else None)


def direction_name(row: Row) -> str:
    return "→".join([row["source"], *row.get("via", ()), row["target"]])


def columns_of(rows: Sequence[Row]) -> list[Metric]:
    """The measures that a table of these rows shows. The rarer ones are left out where no row has them."""
    rarer = [m for m in (FORM_OF_ADDRESS, START_AGREEMENT) if any(score_of(row, m.name) is not None for row in rows)]
    return [*metrics_in(rows), ON_TARGET, *rarer]


def signatures(rows: Iterable[Mapping[str, object]]) -> list[str]:
    found = [(metric.label, row.get(metric.signature_key or "")) for row in rows for metric in METRICS]
    return sorted({f"{label} signature: {signature}" for label, signature in found if signature})


def _figures(scores: Mapping[str, object], columns: Sequence[Metric]) -> list[str]:
    return [figure(score_of(scores, metric.name), metric.digits) for metric in columns]


def _measured(summary: Summary) -> list[str]:
    return [kind for kind in KINDS if any(value is not None for value in summary.get(kind, {}).values())]


def before_and_after(results: Results) -> list[tuple[str, Scores, Scores]]:
    """Each kind's name and means. Directions that the start was not scored on get a line apart, with no `before`."""
    rows, metrics = results["directions"], metrics_in(results["directions"])
    at_start = {key_of(row): row for row in results["baseline"]["directions"]} if "baseline" in results else {}
    lines = []
    for kind, name in KIND_NAMES.items():
        both = [row for row in rows if row["kind"] == kind and key_of(row) in at_start]
        after_only = [row for row in rows if row["kind"] == kind and key_of(row) not in at_start]
        if both:
            before = mean_scores([at_start[key_of(row)] for row in both], metrics)
            lines.append((name, before, mean_scores(both, metrics)))
        if after_only:
            lines.append((f"{name}, the rest" if both else name, {}, mean_scores(after_only, metrics)))
    return lines


def fault_table(rows: Sequence[Row]) -> Table:
    """How many of each kind's lines show each fault."""
    counted = [row for row in rows if "faults" in row]
    faults = list(dict.fromkeys(fault for row in counted for fault in row["faults"]))
    table = Table(["lines with a fault", "of", *faults], [])
    for kind, name in KIND_NAMES.items():
        if of_kind := [row for row in counted if row["kind"] == kind]:
            lines = sum(row["sentences"] for row in of_kind)
            table.rows.append(
                [name, str(lines), *(_frequency([r["faults"].get(f) for r in of_kind], lines) for f in faults)]
            )
    return table


def _frequency(counts: Sequence[int | None], lines: int) -> str:
    if None in counts:
        return figure(None)
    count = sum(filter(None, counts))
    return f"{count} ({count / lines:.1%})" if count else "0"


def results_text(results: Results) -> str:
    """Every direction, each target language and the faults, and then `closing_text`."""
    rows = sorted(results["directions"], key=lambda row: KINDS.index(row["kind"]))
    columns = columns_of(rows)
    labels = [metric.label for metric in columns]
    directions = [
        [
            *(KIND_NAMES[row["kind"]], direction_name(row), row["test_set"], row["identifier"] or "–"),
            *_figures(row, columns),
            figure(row.get("pivot_agreement")),
        ]
        for row in rows
    ]
    targets = [
        [target, KIND_NAMES[kind], *_figures(summary[kind], columns)]
        for target, summary in results["by_target"].items()
        for kind in _measured(summary)
    ]
    notes = signatures(rows)
    if results["pairwise_bleu"]:
        notes.append(f"Pair-wise BLEU: {figure(mean_of(row['bleu'] for row in results['pairwise_bleu']))}")
    if analysis := results["representations"]:
        notes.append(f"Nearest neighbour is the translation: {figure(analysis['nearest_neighbour'])}%")
        notes.append(f"Distance between translations ÷ unrelated sentences: {figure(analysis['relative_distance'], 2)}")
    faults = fault_table(rows)
    parts = [
        plain_table(directions, ["kind", "direction", "test set", "identifier", *labels, "agrees with pivot"], 4),
        plain_table(targets, ["target", "kind", *labels], 2),
        plain_table(faults.rows, faults.headers) if faults.rows else "",
        "\n".join(notes),
        closing_text(results),
    ]
    return "\n\n".join(part for part in parts if part)


def start_text(results: Results) -> str:
    """The starting checkpoint's means, from `Evaluator.score_start`."""
    columns = columns_of(results["directions"])
    rows = [[name, *_figures(scores, columns)] for name, _, scores in before_and_after(results)]
    return plain_table(rows, [f"before training ({results['split']})", *(metric.label for metric in columns)])


def closing_text(results: Results) -> str:
    """The means, as `before → after` where the start was scored, and whether to translate directly."""
    columns = columns_of(results["directions"])
    rows = []
    for name, before, after in before_and_after(results):
        pairs = zip(_figures(before, columns), _figures(after, columns), strict=True)
        rows.append([name, *(new if old == figure(None) else f"{old} → {new}" for old, new in pairs)])
    title = f"{results['system']} ({results['split']}{', before → after' if 'baseline' in results else ''})"
    advice = "\n".join(printable(line) for kind in PIVOTED_KINDS if (line := _advice(results["directions"], kind)))
    return f"{plain_table(rows, [title, *(metric.label for metric in columns)])}\n\n{advice}".rstrip()


def _advice(rows: Sequence[Row], kind: str) -> str | None:
    """By the first metric that both routes have; without references, by how often each is in the right language."""
    pivots = {key_of(row)[:3]: row for row in rows if row["kind"] == "pivot"}
    routes = [(row, pivots[key_of(row)[:3]]) for row in rows if row["kind"] == kind and key_of(row)[:3] in pivots]
    if not routes:
        return None
    chains = {" ".join(f"--via {language}" for language in pivot["via"]) for _, pivot in routes}
    through = f"through a pivot ({chains.pop() if len(chains) == 1 else '--via'})"
    for metric in (*METRICS, ON_TARGET):
        found = [(row, score_of(row, metric.name), score_of(pivot, metric.name)) for row, pivot in routes]
        scored = [(row, direct, pivot) for row, direct, pivot in found if direct is not None and pivot is not None]
        if not scored:
            continue
        direct, pivot = (sum(scores[side] for _, *scores in scored) / len(scored) for side in (0, 1))
        evidence = f"{metric.label} is {direct:.1f} directly and {pivot:.1f} by pivot"
        if metric is ON_TARGET and pivot - direct < _ON_TARGET_MARGIN:
            return f"No references tell whether to translate {KIND_NAMES[kind]} directions {through}: {evidence}."
        # A tie goes to the direct route, which takes half the time.
        route = "directly" if round(direct, 1) >= round(pivot, 1) else through
        return f"Translate {KIND_NAMES[kind]} directions {route}: {evidence}."
    return f"No references tell whether to translate {KIND_NAMES[kind]} directions {through}."
