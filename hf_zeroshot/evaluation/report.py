"""Writes the report on one run or several: an HTML page that works offline, and for `compare` two tables more."""

import base64
import io
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from heapq import nsmallest
from itertools import cycle, product
from pathlib import Path
from typing import Any, cast

from jinja2 import Environment, PackageLoader
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hf_zeroshot.common.directions import Direction
from hf_zeroshot.common.files import WrittenFiles, writing_alone
from hf_zeroshot.common.progress import printable, progress_bar
from hf_zeroshot.evaluation.comparison import Comparison, latex_table, markdown_table, markdown_text
from hf_zeroshot.evaluation.measures import BY_CHARACTER, HEADLINE, MISSES
from hf_zeroshot.evaluation.records import KIND_NAMES, RowKey, Sample, Verdict
from hf_zeroshot.evaluation.results import ON_TARGET, PIVOTED_KINDS, ScoredText, mean_of
from hf_zeroshot.evaluation.results_file import Run, System, load_systems
from hf_zeroshot.evaluation.verdict import (
    ABOUT_SAMPLES,
    Table,
    ceiling_note,
    direction_name,
    fault_table,
    figure,
    findings,
    means_table,
    opening,
    ordinary_samples,
    signatures,
    verdict_text,
)

logger = logging.getLogger(__name__)

# Text stays text, for the browser's fonts to draw, and a $ in a name is no formula.
_STYLE: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False, "font.size": 9}
_STYLE |= {"legend.columnspacing": 0.8, "legend.handletextpad": 0.3}
_LOOKS = list(product("o^sD", (f"C{number}" for number in range(10))))
_SAMPLED_DIRECTIONS = 12
_FIRST_SAMPLES = 2
_WORST_SAMPLES = 2
_FALLS = 12
_FALLS_IN_ONE_DIRECTION = 4

# What the template is given for one part of the page.
Part = dict[str, object]


def _image(axes: Axes, labels: Sequence[str], columns: int) -> str:
    """Puts a legend under the drawing, and returns it all as a data address."""
    below, image = (0.5, -0.14 if axes.axison else 0), io.BytesIO()
    handles = [*axes.lines, *axes.collections]
    axes.legend(handles, labels, loc="upper center", bbox_to_anchor=below, ncols=columns, frameon=False)
    canvas = cast(Figure, axes.figure)
    canvas.savefig(image, format="svg", bbox_inches="tight", dpi=150, metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _scatter(points: Mapping[str, Sequence[Sequence[float]]]) -> str:
    axes = Figure((3.4, 3.4)).subplots()
    axes.set_axis_off()
    for of_language, (marker, colour) in zip(points.values(), cycle(_LOOKS)):
        xs, ys = zip(*of_language, strict=True)
        axes.scatter(xs, ys, 12, color=colour, marker=marker, alpha=0.6, linewidths=0, rasterized=True)
    return _image(axes, list(points), 6)


def _plot(systems: Sequence[System], key: str) -> str:
    """Plots one value of the training log by step. A system has the same colour in every plot."""
    axes, names = Figure((3.6, 2.3)).subplots(), []
    axes.spines[["top", "right"]].set_visible(False)
    axes.locator_params(nbins=4)
    axes.set_xlabel("step", loc="right", labelpad=0)
    for system, (_, colour) in zip(systems, cycle(_LOOKS)):
        points: dict[Any, Any] = {e["step"]: e[key] for e in system.runs[0].results.history if key in e}
        if points:
            marker = "." if len(points) < 10 else None
            axes.plot(list(points), list(points.values()), color=colour, linewidth=1.2, marker=marker)
            names.append(system.name)
    return _image(axes, names, 4)


def worst_falls(before: Mapping[RowKey, ScoredText], after: Mapping[RowKey, ScoredText]) -> list[Sample]:
    """Finds the direct translations whose chrF fell furthest, and shows each before and after."""
    falls = []
    for key, new in after.items():
        old = before.get(key)
        if key.pivoted or not (old and new.sources) or old.row.test_hash != new.row.test_hash:
            continue
        if not ((was := old.statistics(BY_CHARACTER)) and (now := new.statistics(BY_CHARACTER))):
            continue
        scores = enumerate(zip(was.sentence_scores, now.sentence_scores, strict=True))
        changes = [(second - first, index, first, second) for index, (first, second) in scores if second < first]
        for change, index, first, second in nsmallest(_FALLS_IN_ONE_DIRECTION, changes):
            label = f"{direction_name(new.row)}, {first:.0f} → {second:.0f}"
            falls.append((change, new.sample(index, label, {"before": old, "after": new})))
    return [sample for _, sample in nsmallest(_FALLS, falls, key=lambda fall: fall[0])]


def weakest_directions(systems: Sequence[System]) -> dict[str, list[Sample]]:
    """Takes the first sentences and the worst from the last system's weakest directions, untrained ones first."""
    last = systems[-1].runs[0]

    def order(text: ScoredText) -> tuple[bool, bool, float]:
        return text.row.kind == "supervised", text.row.kind == "retained", text.row.score(BY_CHARACTER.name) or 0

    direct = [text for text in last.texts.values() if text.row.kind != "pivot" and text.sources and text.translations]
    samples = {}
    for text in sorted(direct, key=order)[:_SAMPLED_DIRECTIONS]:
        row = text.row
        columns = {system.name: system.runs[0].texts.get(row.key) for system in systems}
        columns[f"{systems[-1].name}, by pivot"] = last.texts.get(row.pivot_key)
        chosen = dict.fromkeys(range(min(_FIRST_SAMPLES, row.sentences)), "first")
        if statistics := text.statistics(BY_CHARACTER):
            worst = nsmallest(_WORST_SAMPLES, range(row.sentences), key=statistics.sentence_scores.__getitem__)
            chosen |= dict.fromkeys(worst, "worst")
        title = f"{direction_name(row)} · {KIND_NAMES[row.kind]} · {row.test_set}"
        samples[title] = [text.sample(index, label, columns) for index, label in chosen.items()]
    return samples


def report_page(comparison: Comparison) -> str:
    """Draws the page. Sentences that got worse are measured against the first system, or one run's own start."""
    systems, last = comparison.systems, comparison.systems[-1].runs[0]
    is_alone = len(systems) == 1
    environment = Environment(loader=PackageLoader("hf_zeroshot.evaluation", "."), autoescape=True, trim_blocks=True)
    with progress_bar("Drawing the report"), rc_context(_STYLE):
        return environment.get_template("report.html.jinja").render(
            comparison=comparison,
            names=[system.name for system in systems],
            results=systems[0].runs[0].results,
            verdicts={name: _verdict(name, run) for name, run in comparison.runs().items()},
            before="the starting checkpoint" if is_alone else systems[0].name,
            falls=worst_falls(last.texts_at_start if is_alone else systems[0].runs[0].texts, last.texts),
            heat_maps=[(system.name, _heat_maps(system)) for system in systems],
            misses=[row for system in systems for row in _misses(system)],
            maps=[found for system in systems if (found := _map(system))],
            curves=_curves(systems),
            faults=[(system.name, table) for system in systems if (table := fault_table(system.rows)).rows],
            samples=weakest_directions(systems),
            signatures=signatures(comparison.rows.values()),
            ranked_by=BY_CHARACTER.label,
            about_samples=ABOUT_SAMPLES,
            figure=figure,
        )


def _verdict(name: str, run: Run) -> Part:
    verdict = run.results.verdict
    return {
        "opening": opening(verdict),
        "findings": findings(verdict),
        "samples": ordinary_samples(run.texts.values(), verdict),
        "means": means_table(run.results, f"{name}, before → after" if run.results.baseline else name),
        "ceiling": ceiling_note(run.results.directions),
        "evidence": _evidence(verdict),
    }


def _evidence(verdict: Verdict) -> Table:
    """Tabulates the verdict for every direction, with the intervals that its sentences leave out."""
    routes = {(route.source, route.target): route for route in verdict.routes}
    rows = []
    for each in verdict.directions:
        route = routes.get((each.source, each.target))
        words = [route and route.answer, route and route.chosen_on, each.change, each.unusable and "unusable"]
        figures = [each.above_copying, each.above_shuffled, route and route.direct_minus_pivot, each.after_minus_before]
        cells = [str(cell or "–").replace("_", " ") for cell in (*words, *figures)]
        rows.append([f"{each.source}→{each.target}", each.test_set, *cells])
    headers = ["direction", "test set", "route", "chosen on", "against the start", "direct output"]
    gaps = ("above copying", "above shuffled references", "direct minus pivot", "after minus before")
    return Table([*headers, *(f"{gap}, {BY_CHARACTER.label}" for gap in gaps)], rows, len(headers))


def _heat_maps(system: System) -> list[Part]:
    rows = system.rows

    def layer(name: str, pivoted: bool = False) -> dict[Direction, float]:
        scores = defaultdict(list)
        for row in rows:
            if row.key.pivoted == pivoted:
                scores[row.direction].append(row.score(name))
        return {direction: mean for direction, each in scores.items() if (mean := mean_of(each)) is not None}

    direct, pivot = layer(BY_CHARACTER.name), layer(BY_CHARACTER.name, pivoted=True)
    gaps = {direction: direct[direction] - pivot[direction] for direction in pivot.keys() & direct.keys()}
    trained = {row.direction for row in rows if row.kind in ("supervised", "joined")}
    # Fixed scales, so that a colour means the same for every system.
    layers = (
        (HEADLINE.label, layer(HEADLINE.name), 50),
        ("On target %", layer(ON_TARGET.name), 100),
        (f"Direct minus pivot, {BY_CHARACTER.label}", gaps, 10),
    )
    return [
        {"title": title, "cells": cells, "scale": scale, "trained": trained} for title, cells, scale in layers if cells
    ]


def _misses(system: System) -> list[Part]:
    by_target = defaultdict(list)
    for row in system.rows:
        if row.kind == "zero_shot" and row.off_target:
            by_target[row.target].append(row)
    return [
        {
            "system": system.name,
            "target": target,
            "lines": sum(row.sentences for row in rows) // len(system.runs),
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
        "sentences": analyses[0].sentences,
        "image": _scatter(analyses[0].map),
        "nearest_neighbour": mean_of(each.nearest_neighbour for each in analyses),
        "relative_distance": mean_of(each.relative_distance for each in analyses),
    }


def _curves(systems: Sequence[System]) -> dict[str, str]:
    plotted = ("_loss", *(f"{kind}_{HEADLINE.name}" for kind in ("supervised", *PIVOTED_KINDS)), "zero_shot_on_target")
    logged = {key for system in systems for entry in system.runs[0].results.history for key in entry}
    keys = sorted((key for key in logged if key.endswith(plotted)), key=lambda key: (key.startswith("eval_"), key))
    return {key: _plot(systems, key) for key in keys}


def compare_runs(folders: Sequence[Path], output_dir: Path) -> str:
    """Writes the comparison as HTML, Markdown and LaTeX, and returns it as text.

    Args:
        folders: Each has a `results.json`. The first is the baseline.
        output_dir: It may hold the user's files too.
    """
    with writing_alone(output_dir, "--output-dir"):
        files = WrittenFiles(output_dir, "comparison")
        files.refuse_replacing(("comparison.html", "comparison.md", "comparison.tex"), "--output-dir")
        comparison = Comparison(load_systems(folders))
        conclusions = comparison.conclusions()
        tables, legend = (comparison.summary(), comparison.directions()), comparison.legend()
        texts = {
            "comparison.html": [report_page(comparison)],
            "comparison.md": [*map(markdown_table, tables), *map(markdown_text, [legend, *conclusions])],
            "comparison.tex": [r"% Needs \usepackage{booktabs}", *(latex_table(table, legend) for table in tables)],
        }
        with files.staging() as staged:
            for name, parts in texts.items():
                (staged / name).write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    logger.info(f"Wrote comparison.html, comparison.md and comparison.tex to {output_dir}.")
    runs = comparison.runs().items()
    verdicts = [f"Verdict on {printable(name)}\n{verdict_text(run.results.verdict)}" for name, run in runs]
    return "\n\n".join([*map(str, tables[::-1]), printable(legend), *verdicts, *map(printable, conclusions)])
