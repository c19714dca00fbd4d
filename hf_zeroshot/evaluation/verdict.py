"""Judges a model, and says so in words and tables that are the same wherever they are shown."""

import shutil
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from tabulate import tabulate

from hf_zeroshot.common.directions import Direction
from hf_zeroshot.evaluation.measures import BY_CHARACTER, HEADLINE, METRICS, SIGNIFICANCE, Metric, paired_difference
from hf_zeroshot.evaluation.records import Difference, Quality, Results, Route, Row, Scores, Verdict
from hf_zeroshot.evaluation.results import (
    FORM_OF_ADDRESS,
    KINDS,
    ON_TARGET,
    PIVOTED_KINDS,
    START_AGREEMENT,
    ScoredText,
    mean_of,
    mean_scores,
    metrics_in,
)

# The one verdict on a model: which route to take, what is unusable, and what training made better or worse.

# A bootstrap of fewer sentences gives intervals that are too narrow to trust.
FEWEST_SENTENCES = 20
# Output is far off target below this fraction of the references' own on-target rate.
_USABLE_FRACTION = 2 / 3
# An identifier that accepts a smaller percentage of the references can't judge the output.
_LOWEST_CEILING = 50
_KEPT = "synthetic_kept"
_NEXT_TO_NOTHING = 0.02

Pair = tuple[ScoredText, ScoredText]


def judge(
    split: str,
    texts: Sequence[ScoredText],
    start: Sequence[ScoredText] = (),
    validation: Sequence[ScoredText] = (),
    history: Sequence[Mapping[str, object]] = (),
    notes: Sequence[str] = (),
) -> Verdict:
    """Draws the conclusions that the terminal, the report, `results.json` and the card all show.

    Args:
        split: Names the data of `texts` and `start`.
        texts: The model's scored translations.
        start: The starting checkpoint's.
        validation: The model's on validation data. They choose each route, unless they can't tell.
        history: The training log, which says how many synthetic pairs were kept.
        notes: Warnings about the data.
    """
    routes = {(route.source, route.target): route for route in choose_routes(split, texts)}
    for route in choose_routes("validation", validation):
        if route.answer != "not_known" or (route.source, route.target) not in routes:
            routes[route.source, route.target] = route
    rows, at_start = {text.row.key: text.row for text in texts}, {text.row.key: text for text in start}
    return Verdict(
        routes=list(routes.values()),
        directions=[
            _quality(text, rows.get(text.row.pivot_key), at_start.get(text.row.key))
            for text in texts
            if text.row.kind != "pivot"
        ],
        direct_minus_pivot=zero_shot_margins(texts, texts),
        notes=[*_starved(history), *notes],
    )


def choose_routes(split: str, texts: Sequence[ScoredText]) -> list[Route]:
    """Chooses between the direct and the pivot route of each direction, over all its test sets."""
    by_direction: dict[Direction, list[Pair]] = defaultdict(list)
    for direct, pivot in _beside_pivots(texts, texts, PIVOTED_KINDS):
        by_direction[direct.row.direction].append((direct, pivot))
    return [_route(split, pairs) for pairs in by_direction.values()]


def pivots_to_take(routes: Iterable[Route]) -> dict[Direction, tuple[str, ...]]:
    """Gives the chain that `--via auto` follows in each decided direction. A tie goes to the faster, direct route."""
    return {
        (route.source, route.target): tuple(route.pivot) if route.answer == "pivot" else ()
        for route in routes
        if route.answer != "not_known"
    }


def zero_shot_margins(direct: Sequence[ScoredText], pivoted: Sequence[ScoredText]) -> dict[str, Difference]:
    """Measures direct minus pivot over all zero-shot directions, for BLEU and chrF, where the sentences suffice."""
    pairs = _beside_pivots(direct, pivoted, ["zero_shot"])
    return {metric.name: found for metric in (HEADLINE, BY_CHARACTER) if (found := _difference(pairs, metric))}


def _beside_pivots(direct: Sequence[ScoredText], pivoted: Sequence[ScoredText], kinds: Sequence[str]) -> list[Pair]:
    by_key = {text.row.key: text for text in pivoted}
    return [
        (text, by_key[text.row.pivot_key]) for text in direct if text.row.kind in kinds and text.row.pivot_key in by_key
    ]


def _difference(pairs: Sequence[Pair], metric: Metric = BY_CHARACTER) -> Difference | None:
    measured = [
        (ours, theirs)
        for first, second in pairs
        if first.row.sentences >= FEWEST_SENTENCES and first.row.test_hash == second.row.test_hash
        if (ours := first.statistics(metric)) and (theirs := second.statistics(metric))
    ]
    return paired_difference(measured) if measured else None


def _route(split: str, pairs: Sequence[Pair]) -> Route:
    directs, pivots = ([text.row for text in side] for side in zip(*pairs, strict=True))
    margin, direct_fails = _difference(pairs), _is_far_off_target(directs)
    answer: Literal["direct", "pivot", "too_close", "not_known"]
    # chrF rewards a copy of the source where two languages are alike, so the wrong language loses whatever it scores.
    if direct_fails != _is_far_off_target(pivots):
        answer = "pivot" if direct_fails else "direct"
    elif margin is None:
        answer = "not_known"
    else:
        answer = "too_close" if not margin.is_clear else "direct" if margin.gap > 0 else "pivot"
    row = pivots[0]
    return Route(
        source=row.source, target=row.target, answer=answer, pivot=row.via, chosen_on=split, direct_minus_pivot=margin
    )


def _quality(text: ScoredText, pivot: Row | None, start: ScoredText | None) -> Quality:
    row, gain = text.row, _difference([(text, start)]) if start else None
    change: Literal["better", "worse", "too_close", "not_known"] | None
    if gain is None:
        change = "not_known" if start else None
    else:
        change = "too_close" if not gain.is_clear else "better" if gain.gap > 0 else "worse"
    return Quality(
        source=row.source,
        target=row.target,
        test_set=row.test_set,
        on_target=row.on_target,
        unusable=_is_far_off_target([row]),
        pivot_is_usable=pivot is not None and not _is_far_off_target([pivot]),
        change=change,
        after_minus_before=gain,
    )


def _is_far_off_target(rows: Sequence[Row]) -> bool:
    """Tests whether fewer lines are in the right language than a usable model would write, beyond chance."""
    from scipy.special import bdtr

    sentences = hits = possible = 0.0
    for row in rows:
        ceiling = 100 if row.reference_on_target is None else row.reference_on_target
        if row.on_target is not None and ceiling >= _LOWEST_CEILING:
            sentences += row.sentences
            hits += row.sentences * row.on_target / 100
            possible += row.sentences * ceiling / 100
    return bool(sentences and bdtr(round(hits), int(sentences), _USABLE_FRACTION * possible / sentences) < SIGNIFICANCE)


def _starved(history: Sequence[Mapping[str, object]]) -> list[str]:
    """Says where the filters dropped nearly every synthetic pair, in every round of training."""
    most_kept: dict[str, float] = defaultdict(float)
    for entry in history:
        for key, share in entry.items():
            if key.startswith(_KEPT) and isinstance(share, int | float):
                name = key.removeprefix(_KEPT)[1:].replace("-", "→")
                most_kept[name] = max(most_kept[name], share)
    starved = [name for name, share in most_kept.items() if share < _NEXT_TO_NOTHING]
    if not starved:
        return []
    where = "" if "" in starved else f" for {', '.join(starved)}"
    return [
        f"The filters kept next to none of the synthetic pairs{where}, so the method had nothing to train on. "
        "Let the model learn from real pairs for longer first, or name a better model in training.teacher."
    ]


# The verdict in words, which are the same wherever it is shown.

_MOST_LISTED = 12
_TOO_FEW = f"That takes {FEWEST_SENTENCES} sentences with references."
_ROUTE_TITLES = {
    "pivot": "The pivot is better",
    "direct": "Direct translation is better",
    "too_close": "Too close to call, and direct is faster",
    "not_known": "Whether to pivot is not known",
}
_CHANGE_TITLES = {
    "worse": "Worse than the starting checkpoint",
    "better": "Better than the starting checkpoint",
    "too_close": "No clear change from the starting checkpoint",
    "not_known": "The change from the starting checkpoint is not known",
}


@dataclass(frozen=True)
class Finding:
    """One line of the verdict: a conclusion, and the directions and figures behind it."""

    title: str
    detail: str
    is_bad: bool = False

    def __str__(self) -> str:
        return f"{self.title}: {self.detail}"


def findings(verdict: Verdict) -> list[Finding]:
    """Groups the directions by what was found, with the bad news first."""
    notes = [Finding("Warning", note, is_bad=True) for note in verdict.notes]
    found = [*_of_directions(verdict.directions), *notes, *_of_routes(verdict.routes)]
    if margins := verdict.direct_minus_pivot:
        figures = " and ".join(f"{margins[metric.name]} {metric.label}" for metric in METRICS if metric.name in margins)
        found.append(Finding("Direct minus pivot over all zero-shot directions", f"{figures}, with 95% intervals."))
    if not found:
        judged = "No direction is far off target. " * all(each.on_target is not None for each in verdict.directions)
        found.append(Finding("Nothing to compare", f"{judged}No pivot and no starting checkpoint was scored."))
    return sorted(found, key=lambda finding: not finding.is_bad)


def _listed(items: Sequence[str]) -> str:
    rest = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def _of_directions(directions: Sequence[Quality]) -> Iterator[Finding]:
    test_sets = Counter((each.source, each.target) for each in directions)

    def name(each: Quality) -> str:
        return f"{each.source}→{each.target}" + f" on {each.test_set}" * (test_sets[each.source, each.target] > 1)

    unusable = sorted((each for each in directions if each.unusable), key=lambda each: each.on_target or 0)
    for title, has_way_out in (("Unusable", False), ("Unusable without the pivot", True)):
        items = [f"{name(each)} ({each.on_target:.0f}%)" for each in unusable if each.pivot_is_usable == has_way_out]
        if items:
            yield Finding(title, f"{_listed(items)}, by how much of the output is in the right language.", is_bad=True)
    by_gain = sorted(directions, key=lambda each: each.after_minus_before.gap if each.after_minus_before else 0)
    for change, title in _CHANGE_TITLES.items():
        items = [
            name(each) + (f" ({gain.second:.1f} → {gain.first:.1f})" if (gain := each.after_minus_before) else "")
            for each in by_gain
            if each.change == change
        ]
        if items:
            ending = f". {_TOO_FEW}" if change == "not_known" else f", in {BY_CHARACTER.label}."
            yield Finding(title, _listed(items) + ending, is_bad=change == "worse")


def _of_routes(routes: Sequence[Route]) -> Iterator[Finding]:
    for answer, title in _ROUTE_TITLES.items():
        chosen = [route for route in routes if route.answer == answer]
        if not chosen:
            continue
        items = [
            f"{route.source}→{route.target}"
            + "".join(f" via {language}" for language in route.pivot if answer == "pivot")
            + (f" ({route.direct_minus_pivot.gap:+.1f})" if route.direct_minus_pivot else "")
            for route in chosen
        ]
        splits = " or ".join(sorted({route.chosen_on for route in chosen}))
        has_figures = any(route.direct_minus_pivot for route in chosen)
        evidence = f"by direct minus pivot in {BY_CHARACTER.label}" if has_figures else "by the output's language"
        ending = f". {_TOO_FEW}" if answer == "not_known" else f", {evidence} on {splits} data."
        yield Finding(title, _listed(items) + ending)


# Scores as tables, and as text for a terminal.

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
