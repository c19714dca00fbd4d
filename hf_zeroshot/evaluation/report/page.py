"""One HTML page, for one run or several, that works offline."""

from collections import defaultdict
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader

from hf_zeroshot.evaluation.comparison import Comparison, mean_over_seeds
from hf_zeroshot.evaluation.findings import findings
from hf_zeroshot.evaluation.measures.on_target import MISSES
from hf_zeroshot.evaluation.measures.scores import BY_CHARACTER, HEADLINE
from hf_zeroshot.evaluation.outputs import PIVOTED_KINDS
from hf_zeroshot.evaluation.records import Row, Verdict
from hf_zeroshot.evaluation.report import plots, samples
from hf_zeroshot.evaluation.results import ON_TARGET, mean_of
from hf_zeroshot.evaluation.scored_runs import System
from hf_zeroshot.evaluation.tables import KIND_NAMES, Table, fault_table, figure, means_table, signatures
from hf_zeroshot.languages.directions import Direction
from hf_zeroshot.runtime.progress import progress_bar

# What the template is given for one part of the page.
Part = dict[str, object]


def report_page(comparison: Comparison) -> str:
    """Draws the page. Sentences that got worse are measured against the first system, or one run's own start."""
    systems, last = comparison.systems, comparison.systems[-1].runs[0]
    is_alone = len(systems) == 1
    environment = Environment(
        loader=PackageLoader("hf_zeroshot.evaluation.report", "."), autoescape=True, trim_blocks=True
    )
    with progress_bar("Drawing the report"):
        return environment.get_template("report.html.jinja").render(
            names=[system.name for system in systems],
            results=systems[0].runs[0].results,
            verdicts=[(name, findings(each), _evidence(each)) for name, each in comparison.verdicts().items()],
            best_route=comparison.best_route(),
            summary=comparison.summary(),
            directions=[(metric.label, comparison.directions(metric)) for metric in comparison.metrics],
            legend=comparison.legend(),
            baselines=[
                means_table(run.results, f"{name}, before → after")
                for name, run in zip(comparison.verdicts(), (r for s in systems for r in s.runs), strict=True)
                if run.results.baseline
            ],
            before="the starting checkpoint" if is_alone else systems[0].name,
            falls=samples.worst_falls(last.texts_at_start if is_alone else systems[0].runs[0].texts, last.texts),
            heat_maps=[(system.name, _heat_maps(system)) for system in systems],
            misses=[row for system in systems for row in _misses(system)],
            maps=[found for system in systems if (found := _map(system))],
            curves=_curves(systems),
            speed=_speed(systems),
            faults=[(system.name, table) for system in systems if (table := fault_table(_rows(system))).rows],
            address=_address(systems),
            address_samples=samples.address_samples(last),
            samples=samples.weakest_directions(systems),
            signatures=signatures(comparison.rows.values()),
            ranked_by=BY_CHARACTER.label,
            figure=figure,
        )


def _rows(system: System) -> list[Row]:
    return [row for run in system.runs for row in run.results.directions]


def _evidence(verdict: Verdict) -> Table:
    """Tabulates the verdict for every direction, with the intervals that its sentences leave out."""
    routes = {(route.source, route.target): route for route in verdict.routes}
    rows = []
    for each in verdict.directions:
        route = routes.get((each.source, each.target))
        words = [route and route.answer, route and route.chosen_on, each.change, each.unusable and "unusable"]
        figures = [route and route.direct_minus_pivot, each.after_minus_before]
        cells = [str(cell or "–").replace("_", " ") for cell in (*words, *figures)]
        rows.append([f"{each.source}→{each.target}", each.test_set, *cells, figure(each.on_target)])
    headers = ["direction", "test set", "route", "chosen on", "against the start", "direct output"]
    headers += [f"{what}, {BY_CHARACTER.label}" for what in ("direct minus pivot", "after minus before")]
    return Table([*headers, ON_TARGET.label], rows, 6)


def _heat_maps(system: System) -> list[Part]:
    rows = _rows(system)

    def layer(name: str, pivoted: bool = False) -> dict[Direction, float]:
        scores = defaultdict(list)
        for row in rows:
            if row.key.pivoted == pivoted:
                scores[row.direction].append(row.score(name))
        return {direction: mean for direction, each in scores.items() if (mean := mean_of(each)) is not None}

    direct, pivot = layer(BY_CHARACTER.name), layer(BY_CHARACTER.name, pivoted=True)
    gaps = {direction: direct[direction] - pivot[direction] for direction in pivot.keys() & direct.keys()}
    shared = {
        "languages": sorted({language for row in rows for language in row.direction}),
        "trained": {row.direction for row in rows if row.kind in ("supervised", "joined")},
    }
    # Fixed scales, so that a colour means the same for every system.
    layers = (
        (HEADLINE.label, layer(HEADLINE.name), 50),
        ("On target %", layer(ON_TARGET.name), 100),
        (f"Direct minus pivot, {BY_CHARACTER.label}", gaps, 10),
    )
    return [{"title": title, "cells": cells, "scale": scale, **shared} for title, cells, scale in layers if cells]


def _misses(system: System) -> list[Part]:
    by_target = defaultdict(list)
    for row in _rows(system):
        if row.kind == "zero_shot" and row.off_target:
            by_target[row.target].append(row)
    return [
        {
            "system": system.name,
            "target": target,
            "shares": {"target": mean_of(row.on_target for row in rows)}
            | {place: mean_of((row.off_target or {}).get(place) for row in rows) for place in MISSES},
            "ceiling": mean_of(row.reference_on_target for row in rows),
            "identifiers": ", ".join(sorted({str(row.identifier) for row in rows})),
        }
        for target, rows in sorted(by_target.items())
    ]


def _map(system: System) -> Part | None:
    analyses = [found for run in system.runs if (found := run.results.representations)]
    if not analyses:
        return None
    return {
        "system": system.name,
        "image": plots.representation_map(analyses[0].map),
        "nearest_neighbour": mean_of(each.nearest_neighbour for each in analyses),
        "relative_distance": mean_of(each.relative_distance for each in analyses),
    }


def _curves(systems: Sequence[System]) -> dict[str, str]:
    plotted = ("_loss", *(f"{kind}_{HEADLINE.name}" for kind in ("supervised", *PIVOTED_KINDS)), "zero_shot_on_target")
    lines = defaultdict(list)
    for number, system in enumerate(systems):
        history = system.runs[0].results.history
        for key in dict.fromkeys(key for entry in history for key in entry if key.endswith(plotted)):
            points = {entry["step"]: entry[key] for entry in history if key in entry}
            lines[key].append(plots.Curve(system.name, number, points))
    return {key: plots.curves(lines[key]) for key in sorted(lines, key=lambda key: key.startswith("eval_"))}


def _speed(systems: Sequence[System]) -> Table:
    rows = []
    for system in systems:
        steps = mean_over_seeds(system, lambda results: results.training.steps)
        seconds = mean_over_seeds(system, lambda results: results.training.seconds)
        if steps and seconds:
            rows.append([system.name, f"{steps:,.0f}", figure(seconds / 60), figure(steps / seconds, 2)])
    return Table(["system", "steps", "minutes", "steps a second"], rows)


def _address(systems: Sequence[System]) -> Table:
    rows = []
    for system in systems:
        for kind, name in KIND_NAMES.items():
            if counts := [row.address_counts for row in _rows(system) if row.kind == kind and row.address_counts]:
                pairs = sum(count.pairs for count in counts)
                parts = zip(*((count.polite_pairs, count.kept, count.switched) for count in counts), strict=True)
                shares = [figure(100 * sum(part) / pairs) for part in parts]
                rows.append([system.name, name, str(pairs // len(system.runs)), *shares])
    return Table(["system", "directions", "pairs", "formal %", "kept %", "switched %"], rows, 2)
