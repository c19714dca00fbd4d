"""One HTML page, for one run or several, that works offline."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from sacrebleu.metrics import CHRF

from hf_zeroshot.evaluation import plots
from hf_zeroshot.evaluation.comparison import Comparison, Table, mean_over_seeds
from hf_zeroshot.evaluation.on_target import MISSES
from hf_zeroshot.evaluation.results import Row, mean_of
from hf_zeroshot.evaluation.runs import System
from hf_zeroshot.evaluation.tables import KIND_NAMES, direction_name, figure

_SAMPLED_DIRECTIONS = 12
_FIRST_SAMPLES = 2
_WORST_SAMPLES = 2


def write_report(comparison: Comparison, path: Path) -> None:
    systems = comparison.systems
    environment = Environment(loader=PackageLoader("hf_zeroshot.evaluation", "."), autoescape=True, trim_blocks=True)
    page = environment.get_template("report.html.jinja").render(
        title=" · ".join(system.name for system in systems),
        results=systems[0].runs[0].results,
        verdicts=[verdict(comparison, index) for index in range(len(systems))],
        summary=comparison.summary(),
        directions=comparison.directions(),
        legend=comparison.legend(),
        baselines=_baselines(systems),
        heat_maps=[(system.name, _heat_maps(system)) for system in systems],
        misses=[row for system in systems for row in _misses(system)],
        maps=[_map(system) for system in systems if system.runs[0].results.get("representations")],
        curves=_curves(systems),
        speed=_speed(systems),
        samples=_samples(comparison),
        signatures=sorted(
            {row[key] for row in comparison.rows.values() for key in ("signature", "chrf_signature") if row.get(key)}
        ),
        figure=figure,
    )
    path.write_text(page, encoding="utf-8")


def verdict(comparison: Comparison, index: int) -> dict[str, str]:
    """Does direct translation beat pivoting?"""
    system, margin = comparison.systems[index], comparison.margin_over_pivot(index)
    on_target = mean_over_seeds(system, "summary", "zero_shot", "on_target")
    language = "" if on_target is None else f" {on_target:.1f}% of direct output is in the right language."
    if margin is None:
        agreement = mean_of(row.get("pivot_agreement") for run in system.runs for row in run.rows.values())
        alike = "" if agreement is None else f" It agrees with the pivot's at {agreement:.1f} BLEU."
        detail = f"No zero-shot direction has both references and a pivot.{language}{alike}"
        return {"system": system.name, "answer": "Unknown", "detail": detail}
    direct, pivot, interval = margin
    gap = direct.mean - pivot.mean
    answer = "Too close to call" if abs(gap) <= (interval or 0) else "Yes" if gap > 0 else "No"
    spread = "" if interval is None else f" ±{interval:.1f}"
    detail = f"Direct {direct.mean:.1f} BLEU, pivot {pivot.mean:.1f}: a difference of {gap:+.1f}{spread}.{language}"
    pivots = {own.name: mean_over_seeds(own, "summary", "pivot", "bleu") or 0.0 for own in comparison.systems}
    strongest = max(pivots, key=pivots.__getitem__)
    if answer != "No" and pivots[strongest] > max(direct.mean, pivots[system.name]):
        detail += f" Pivoting through {strongest} does better, at {pivots[strongest]:.1f}."
    return {"system": system.name, "answer": answer, "detail": detail}


def _baselines(systems: Sequence[System]) -> Table:
    rows = []
    for system in systems:
        for kind, name in KIND_NAMES.items():
            before, after = (
                mean_over_seeds(system, *place, kind, "bleu") for place in (["baseline", "summary"], ["summary"])
            )
            if before is not None:
                rows.append([system.name, name, figure(before), figure(after)])
    return Table(["system", "directions", "BLEU of the starting checkpoint", "BLEU after training"], rows, 2)


def _heat_maps(system: System) -> list[dict[str, Any]]:
    groups: dict[tuple[str, str, bool], list[Row]] = defaultdict(list)
    for run in system.runs:
        for key, row in run.rows.items():
            groups[key[1:]].append(row)

    def layer(measure: str, pivoted: bool = False) -> dict[tuple[str, str], float]:
        means = {key[:2]: mean_of(row[measure] for row in rows) for key, rows in groups.items() if key[2] == pivoted}
        return {direction: mean for direction, mean in means.items() if mean is not None}

    bleu, pivot = layer("bleu"), layer("bleu", pivoted=True)
    gaps = {direction: bleu[direction] - pivot[direction] for direction in pivot.keys() & bleu.keys()}
    shared = {
        "languages": sorted({language for key in groups for language in key[:2]}),
        "trained": {key[:2] for key, rows in groups.items() if rows[0]["kind"] == "supervised"},
    }
    # Fixed scales, so that a colour means the same for every system.
    layers = (("BLEU", bleu, 50), ("On target %", layer("on_target"), 100), ("Direct minus pivot, BLEU", gaps, 10))
    return [{"title": title, "cells": cells, "scale": scale, **shared} for title, cells, scale in layers if cells]


def _misses(system: System) -> list[dict[str, Any]]:
    by_target = defaultdict(list)
    for row in (row for run in system.runs for row in run.rows.values()):
        if row["kind"] == "zero_shot" and row.get("off_target"):
            by_target[row["target"]].append(row)
    return [
        {
            "system": system.name,
            "target": target,
            "shares": {"target": mean_of(row["on_target"] for row in rows)}
            | {place: mean_of(row["off_target"][place] for row in rows) for place in MISSES},
            "ceiling": mean_of(row["reference_on_target"] for row in rows),
            "identifiers": ", ".join(sorted({row["identifier"] for row in rows})),
        }
        for target, rows in sorted(by_target.items())
    ]


def _map(system: System) -> dict[str, Any]:
    numbers = {
        key: mean_over_seeds(system, "representations", key) for key in ("nearest_neighbour", "relative_distance")
    }
    return {
        "system": system.name,
        "image": plots.representation_map(system.runs[0].results["representations"]["map"]),
        **numbers,
    }


def _curves(systems: Sequence[System]) -> dict[str, str]:
    lines = defaultdict(list)
    for number, system in enumerate(systems):
        points = defaultdict(list)
        for entry in system.runs[0].results.get("history") or ():
            for key in entry:
                if key.endswith(("_loss", "supervised_bleu", "zero_shot_bleu", "zero_shot_on_target")):
                    points[key].append((entry["step"], entry[key]))
        for key, own in points.items():
            lines[key].append((number, system.name, ([step for step, _ in own], [value for _, value in own])))
    return {key: plots.curves(lines[key]) for key in sorted(lines, key=lambda key: key.startswith("eval_"))}


def _speed(systems: Sequence[System]) -> Table:
    rows = []
    for system in systems:
        steps, seconds = (mean_over_seeds(system, "training", key) for key in ("steps", "seconds"))
        if steps and seconds:
            rows.append([system.name, f"{steps:,.0f}", figure(seconds / 60), figure(steps / seconds, 2)])
    return Table(["system", "steps", "minutes", "steps a second"], rows)


def _samples(comparison: Comparison) -> list[dict[str, Any]]:
    """The first sentences and the last system's worst, in its weakest untrained directions."""
    last = comparison.systems[-1].runs[0]
    direct = [(key, row) for key, row in last.rows.items() if row["kind"] != "pivot"]
    direct.sort(key=lambda item: (item[1]["kind"] == "supervised", item[1]["chrf"] or 0))
    samples = []
    for key, row in direct[:_SAMPLED_DIRECTIONS]:
        sources, references, lines = (last.lines(role, row) for role in ("sources", "references", "translations"))
        if not (sources and lines):
            continue
        columns = {"reference": references}
        for system in comparison.systems:
            run = system.runs[0]
            columns[system.name] = run.lines("translations", run.rows[key]) if key in run.rows else None
        if pivot := last.rows.get((key[0], key[1], key[2], True)):
            columns[f"{comparison.systems[-1].name}, by pivot"] = last.lines("translations", pivot)
        chosen = dict.fromkeys(range(min(_FIRST_SAMPLES, len(lines))), "first")
        if references:
            chrf = CHRF()
            scores = [
                chrf.sentence_score(line, [reference]).score for line, reference in zip(lines, references, strict=True)
            ]
            chosen |= dict.fromkeys(sorted(range(len(lines)), key=scores.__getitem__)[:_WORST_SAMPLES], "worst")
        sentences = [
            {
                "label": label,
                "line": n + 1,
                "source": sources[n],
                "texts": {name: own[n] for name, own in columns.items() if own},
            }
            for n, label in chosen.items()
        ]
        samples.append(
            {
                "title": f"{direction_name(row)} · {KIND_NAMES[row['kind']]} · {row['test_set']}",
                "row": row,
                "sentences": sentences,
            }
        )
    return samples
