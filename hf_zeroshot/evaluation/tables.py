"""Scores as tables for a terminal."""

from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from hf_zeroshot.evaluation.results import KINDS, MEASURES, Row, mean_of

KIND_NAMES = {"supervised": "supervised", "zero_shot": "zero-shot", "pivot": "pivot", "retained": "retained"}
MEASURE_NAMES = {"bleu": "BLEU", "chrf": "chrF", "on_target": "on target %"}


def figure(value: float | None, digits: int = 1) -> str:
    return "–" if value is None else f"{value:.{digits}f}"


def printable(text: Any) -> str:
    """Users' text without the control characters that a terminal would act on."""
    return "".join(c if c >= " " and not "\x7f" <= c <= "\x9f" else " " for c in str(text))


def plain_table(rows: Sequence[Sequence[Any]], headers: Sequence[str], text_columns: int = 1) -> str:
    alignment = ["left"] * text_columns + ["right"] * (len(headers) - text_columns)
    cells = [list(map(printable, row)) for row in rows]
    return tabulate(cells, list(map(printable, headers)), disable_numparse=True, colalign=alignment if rows else None)


def direction_name(row: Row) -> str:
    return "→".join([row["source"], *row.get("via", ()), row["target"]])


def _figures(scores: Row) -> list[str]:
    return [figure(scores.get(measure)) for measure in MEASURES]


def _measured(summary: dict[str, Row]) -> list[str]:
    return [kind for kind in KINDS if any(value is not None for value in summary.get(kind, {}).values())]


def results_text(results: dict[str, Any]) -> str:
    names = list(MEASURE_NAMES.values())
    rows = sorted(results["directions"], key=lambda row: KINDS.index(row["kind"]))
    directions = [
        [
            KIND_NAMES[row["kind"]],
            direction_name(row),
            row["test_set"],
            row["identifier"] or "–",
            *_figures(row),
            figure(row.get("pivot_agreement")),
        ]
        for row in rows
    ]
    targets = [
        [target, KIND_NAMES[kind], *_figures(summary[kind])]
        for target, summary in results["by_target"].items()
        for kind in _measured(summary)
    ]
    baseline = results.get("baseline")
    summary = [
        [
            KIND_NAMES[kind],
            *_figures(results["summary"][kind]),
            *(_figures(baseline["summary"].get(kind, {})) if baseline else ()),
        ]
        for kind in _measured(results["summary"])
    ]
    notes = [
        f"BLEU signature: {signature}" for signature in dict.fromkeys(row["signature"] for row in rows) if signature
    ]
    notes += [
        f"chrF signature: {signature}"
        for signature in dict.fromkeys(row["chrf_signature"] for row in rows)
        if signature
    ]
    if results["pairwise_bleu"]:
        notes.append(f"Pair-wise BLEU: {figure(mean_of(row['bleu'] for row in results['pairwise_bleu']))}")
    if analysis := results["representations"]:
        notes.append(f"Nearest neighbour is the translation: {figure(analysis['nearest_neighbour'])}%")
        notes.append(f"Distance between translations ÷ unrelated sentences: {figure(analysis['relative_distance'], 2)}")
    parts = [
        plain_table(directions, ["kind", "direction", "test set", "identifier", *names, "agrees with pivot"], 4),
        plain_table(targets, ["target", "kind", *names], 2),
        "\n".join(notes),
        plain_table(
            summary,
            [f"{results['system']} ({results['split']})", *names, *(f"baseline {name}" for name in names if baseline)],
        ),
    ]
    return "\n\n".join(part for part in parts if part)
