"""One HTML page, for one run or several, that works offline."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from jinja2 import Environment, PackageLoader

from hf_zeroshot.evaluation.comparison import Comparison, mean_over_seeds
from hf_zeroshot.evaluation.measures.address_kept import addressed_lines, form_of_address
from hf_zeroshot.evaluation.measures.on_target import MISSES
from hf_zeroshot.evaluation.measures.scores import BY_CHARACTER, HEADLINE, Texts, measure
from hf_zeroshot.evaluation.outputs import PIVOTED_KINDS
from hf_zeroshot.evaluation.records import Row, score_of
from hf_zeroshot.evaluation.report import plots
from hf_zeroshot.evaluation.results import ON_TARGET, mean_of
from hf_zeroshot.evaluation.scored_runs import Run, System
from hf_zeroshot.evaluation.tables import (
    KIND_NAMES,
    Table,
    before_and_after,
    columns_of,
    direction_name,
    fault_table,
    figure,
    signatures,
)
from hf_zeroshot.runtime.progress import progress_bar

_SAMPLED_DIRECTIONS = 12
_FIRST_SAMPLES = 2
_WORST_SAMPLES = 2
_ADDRESS_SAMPLES = 6


# What the template is given for one part of the page.
Part = dict[str, object]


class Verdict(TypedDict):
    system: str
    answer: str
    detail: str


def write_report(comparison: Comparison, path: Path) -> None:
    with progress_bar("Writing the report"):
        path.write_text(_page(comparison), encoding="utf-8")


def _page(comparison: Comparison) -> str:
    systems = comparison.systems
    environment = Environment(
        loader=PackageLoader("hf_zeroshot.evaluation.report", "."), autoescape=True, trim_blocks=True
    )
    return environment.get_template("report.html.jinja").render(
        title=" · ".join(system.name for system in systems),
        results=systems[0].runs[0].results,
        verdicts=[verdict(comparison, index) for index in range(len(systems))],
        summary=comparison.summary(),
        directions=[(metric.label, comparison.directions(metric)) for metric in comparison.metrics],
        legend=comparison.legend(),
        baselines=_baselines(systems),
        heat_maps=[(system.name, _heat_maps(system)) for system in systems],
        misses=[row for system in systems for row in _misses(system)],
        maps=[
            _map(system, found["map"]) for system in systems if (found := system.runs[0].results.get("representations"))
        ],
        curves=_curves(systems),
        speed=_speed(systems),
        faults=[(system.name, table) for system in systems if (table := _faults(system)).rows],
        address=_address(systems),
        address_samples=_address_samples(systems[-1].runs[0]),
        samples=_samples(comparison),
        signatures=signatures(comparison.rows.values()),
        ranked_by=BY_CHARACTER.label,
        figure=figure,
    )


def verdict(comparison: Comparison, index: int) -> Verdict:
    """Does direct translation beat pivoting? By the zero-shot directions, or without any by the joined ones."""
    system = comparison.systems[index]
    margins = {kind: found for kind in PIVOTED_KINDS if (found := comparison.margin_over_pivot(index, kind))}
    kind, margin = next(iter(margins.items()), (PIVOTED_KINDS[0], None))
    on_target = mean_over_seeds(system, "summary", kind, ON_TARGET.name)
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
    route = "Direct" if kind == PIVOTED_KINDS[0] else f"Direct ({KIND_NAMES[kind]})"
    detail = f"{route} {direct.mean:.1f} {HEADLINE.label}, pivot {pivot.mean:.1f}: a difference of {gap:+.1f}{spread}."
    detail += language
    for other_kind, (other_direct, other_pivot, _) in list(margins.items())[1:]:
        detail += f" In {KIND_NAMES[other_kind]} directions: {other_direct.mean:.1f} against {other_pivot.mean:.1f}."
    pivots = {
        rival.name: mean_over_seeds(rival, "summary", "pivot", HEADLINE.name) or 0.0 for rival in comparison.systems
    }
    strongest = max(pivots, key=pivots.__getitem__)
    if answer != "No" and pivots[strongest] > max(direct.mean, pivots[system.name]):
        detail += f" Pivoting through {strongest} does better, at {pivots[strongest]:.1f}."
    return {"system": system.name, "answer": answer, "detail": detail}


def _baselines(systems: Sequence[System]) -> Table:
    with_start = [system for system in systems if "baseline" in system.runs[0].results]
    columns = columns_of([row for system in with_start for row in system.runs[0].rows.values()])
    rows = []
    for system in with_start:
        by_seed = [line for run in system.runs for line in before_and_after(run.results) if line[1]]
        for name in dict.fromkeys(name for name, _, _ in by_seed):
            for side, moment in enumerate(("the starting checkpoint", "after training")):
                seeds = [sides[side] for other, *sides in by_seed if other == name]
                means = [figure(mean_of(scores.get(m.name) for scores in seeds), m.digits) for m in columns]
                rows.append([system.name, name, moment, *means])
    return Table(["system", "directions", "model", *(metric.label for metric in columns)], rows, 3)


def _heat_maps(system: System) -> list[Part]:
    groups: dict[tuple[str, str, bool], list[Row]] = defaultdict(list)
    for run in system.runs:
        for key, row in run.rows.items():
            groups[key[1:]].append(row)

    def layer(name: str, pivoted: bool = False) -> dict[tuple[str, str], float]:
        means = {
            key[:2]: mean_of(score_of(row, name) for row in rows) for key, rows in groups.items() if key[2] == pivoted
        }
        return {direction: mean for direction, mean in means.items() if mean is not None}

    direct, pivot = layer(HEADLINE.name), layer(HEADLINE.name, pivoted=True)
    gaps = {direction: direct[direction] - pivot[direction] for direction in pivot.keys() & direct.keys()}
    shared = {
        "languages": sorted({language for key in groups for language in key[:2]}),
        "trained": {key[:2] for key, rows in groups.items() if rows[0]["kind"] in ("supervised", "joined")},
    }
    # Fixed scales, so that a colour means the same for every system.
    layers = (
        (HEADLINE.label, direct, 50),
        ("On target %", layer(ON_TARGET.name), 100),
        (f"Direct minus pivot, {HEADLINE.label}", gaps, 10),
    )
    return [{"title": title, "cells": cells, "scale": scale, **shared} for title, cells, scale in layers if cells]


def _misses(system: System) -> list[Part]:
    by_target = defaultdict(list)
    for row in (row for run in system.runs for row in run.rows.values()):
        if row["kind"] == "zero_shot" and row.get("off_target"):
            by_target[row["target"]].append(row)
    return [
        {
            "system": system.name,
            "target": target,
            "shares": {"target": mean_of(row["on_target"] for row in rows)}
            | {place: mean_of((row["off_target"] or {}).get(place) for row in rows) for place in MISSES},
            "ceiling": mean_of(row["reference_on_target"] for row in rows),
            "identifiers": ", ".join(sorted({str(row["identifier"]) for row in rows})),
        }
        for target, rows in sorted(by_target.items())
    ]


def _map(system: System, points: dict[str, list[list[float]]]) -> Part:
    numbers = {
        key: mean_over_seeds(system, "representations", key) for key in ("nearest_neighbour", "relative_distance")
    }
    return {
        "system": system.name,
        "image": plots.representation_map(points),
        **numbers,
    }


def _curves(systems: Sequence[System]) -> dict[str, str]:
    plotted = ("_loss", *(f"{kind}_{HEADLINE.name}" for kind in ("supervised", *PIVOTED_KINDS)), "zero_shot_on_target")
    lines = defaultdict(list)
    for number, system in enumerate(systems):
        points = defaultdict(list)
        for entry in system.runs[0].results.get("history") or ():
            for key in entry:
                if key.endswith(plotted):
                    points[key].append((entry["step"], entry[key]))
        for key, curve in points.items():
            lines[key].append((number, system.name, ([step for step, _ in curve], [value for _, value in curve])))
    return {key: plots.curves(lines[key]) for key in sorted(lines, key=lambda key: key.startswith("eval_"))}


def _speed(systems: Sequence[System]) -> Table:
    rows = []
    for system in systems:
        steps, seconds = (mean_over_seeds(system, "training", key) for key in ("steps", "seconds"))
        if steps and seconds:
            rows.append([system.name, f"{steps:,.0f}", figure(seconds / 60), figure(steps / seconds, 2)])
    return Table(["system", "steps", "minutes", "steps a second"], rows)


def _faults(system: System) -> Table:
    return fault_table([row for run in system.runs for row in run.rows.values()])


def _address(systems: Sequence[System]) -> Table:
    rows = []
    for system in systems:
        for kind, name in KIND_NAMES.items():
            scored = [row for run in system.runs for row in run.rows.values() if row["kind"] == kind]
            if counts := [count for row in scored if (count := row.get("address_counts"))]:
                pairs = sum(count["pairs"] for count in counts)
                parts = zip(
                    *((count["polite_pairs"], count["kept"], count["switched"]) for count in counts), strict=True
                )
                shares = [figure(100 * sum(part) / pairs) for part in parts]
                rows.append([system.name, name, str(pairs // len(system.runs)), *shares])
    return Table(["system", "directions", "pairs", "polite %", "kept %", "switched %"], rows, 2)


def _address_samples(run: Run) -> list[Part]:
    """From each direction, its first pair where the two routes differ in form, whichever is right; else its first."""
    addressed = [(key, row) for key, row in run.rows.items() if row["kind"] != "pivot" and row.get("address_counts")]
    samples: list[Part] = []
    for key, row in sorted(addressed, key=lambda item: item[1]["kind"] not in PIVOTED_KINDS)[:_ADDRESS_SAMPLES]:
        sources, references = (run.lines(role, row) or [] for role in ("sources", "references"))
        routes = {"direct": row, "by pivot": run.rows.get((*key[:3], True))}
        texts = {name: lines for name, route in routes.items() if route and (lines := run.lines("translations", route))}
        forms = dict(addressed_lines(sources, references, (row["source"], row["target"])))
        if texts and forms:
            written = {n: {form_of_address(lines[n], row["target"], True) for lines in texts.values()} for n in forms}
            n = max(forms, key=lambda position: len(written[position] - {None}))
            shown = {name: lines[n] for name, lines in ({"reference": references} | texts).items()}
            label = f"{direction_name(row)}, {forms[n]}"
            samples.append({"row": row, "label": label, "line": n + 1, "source": sources[n], "texts": shown})
    return samples


def _samples(comparison: Comparison) -> list[Part]:
    """The first sentences and the last system's worst, in its weakest untrained directions."""
    last = comparison.systems[-1].runs[0]
    direct = [(key, row) for key, row in last.rows.items() if row["kind"] != "pivot"]
    direct.sort(
        key=lambda item: (
            item[1]["kind"] == "supervised",
            item[1]["kind"] == "retained",
            score_of(item[1], BY_CHARACTER.name) or 0,
        )
    )
    samples: list[Part] = []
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
        if statistics := measure(BY_CHARACTER, Texts(lines, references or [], row["target"])):
            scores = statistics.sentence_scores
            chosen |= dict.fromkeys(sorted(range(len(lines)), key=scores.__getitem__)[:_WORST_SAMPLES], "worst")
        sentences = [
            {
                "label": label,
                "line": n + 1,
                "source": sources[n],
                "texts": {name: column[n] for name, column in columns.items() if column},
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
