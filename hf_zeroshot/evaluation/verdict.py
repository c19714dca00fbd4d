"""Judges a model, and says so in words and tables that are the same wherever they are shown."""

import shutil
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from tabulate import tabulate

from hf_zeroshot.common.directions import Direction
from hf_zeroshot.common.progress import printable
from hf_zeroshot.evaluation.measures import (
    BY_CHARACTER,
    HEADLINE,
    METRICS,
    SIGNATURE_KEYS,
    SIGNIFICANCE,
    Metric,
    measure,
    paired_difference,
    shuffled,
)
from hf_zeroshot.evaluation.records import (
    KIND_NAMES,
    KINDS,
    Age,
    Difference,
    Quality,
    Results,
    Route,
    Row,
    Sample,
    Verdict,
)
from hf_zeroshot.evaluation.results import (
    FORM_OF_ADDRESS,
    ON_TARGET,
    PIVOTED_KINDS,
    START_AGREEMENT,
    ScoredText,
    mean_of,
    mean_scores,
    metrics_in,
)

# A bootstrap of fewer sentences gives intervals that are too narrow to trust.
FEWEST_SENTENCES = 20
# A model that gets only the placeholders and a word or two right is significantly above a floor too. So usable output
# must also cover this fraction of the way from the floor to a perfect score.
_LEAST_CLIMB = 0.1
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
    by_key, at_start = ({text.row.key: text for text in side} for side in (texts, start))
    direct = [text for text in texts if text.row.kind != "pivot"]
    directions = [_quality(text, by_key.get(text.row.pivot_key), at_start.get(text.row.key)) for text in direct]
    compared = [(text, at_start[text.row.key]) for text in direct if text.row.key in at_start]
    by_age = {age: _difference([pair for pair in compared if pair[0].row.age == age]) for age in get_args(Age)}
    return Verdict(
        routes=sound_routes([*_routes("validation", validation), *_routes(split, texts)], directions),
        directions=directions,
        direct_minus_pivot=zero_shot_margins(texts, texts),
        update={age: gain for age, gain in by_age.items() if gain},
        notes=[*_starved(history), *notes],
    )


def _routes(split: str, texts: Sequence[ScoredText]) -> list[Route]:
    """Chooses between the direct and the pivot route of each direction, over all its test sets."""
    by_direction: dict[Direction, list[Pair]] = defaultdict(list)
    for direct, pivot in _beside_pivots(texts, texts, PIVOTED_KINDS):
        by_direction[direct.row.direction].append((direct, pivot))
    return [_route(split, pairs) for pairs in by_direction.values()]


def sound_routes(candidates: Sequence[Route], directions: Sequence[Quality]) -> list[Route]:
    """Takes each direction's first candidate that is decided and not unusable. An unusable direction gets none."""

    def rank(route: Route) -> tuple[bool, bool]:
        judged = [each for each in directions if (each.source, each.target) == (route.source, route.target)]
        usable = [each.pivot_is_usable if route.answer == "pivot" else not each.unusable for each in judged]
        return bool(usable) and not any(usable), route.answer == "not_known"

    by_direction = defaultdict(list)
    for route in candidates:
        by_direction[route.source, route.target].append(route)
    unusable = unusable_directions(directions)
    return [min(routes, key=rank) for direction, routes in by_direction.items() if direction not in unusable]


def unusable_directions(directions: Sequence[Quality], even_by_pivot: bool = True) -> list[Direction]:
    """Lists the directions that are unusable on each of their test sets: by both routes, or at least directly."""
    usable = [each for each in directions if not each.unusable or (even_by_pivot and each.pivot_is_usable)]
    return sorted({(each.source, each.target) for each in directions} - {(each.source, each.target) for each in usable})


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
    direct_fails, pivot_fails = (all(map(_is_unusable, side)) for side in zip(*pairs, strict=True))
    margin = _difference(pairs)
    answer: Literal["direct", "pivot", "too_close", "not_known"]
    # chrF rewards a copy of the source where two languages are alike, so an unusable route loses whatever it scores.
    if direct_fails != pivot_fails:
        answer = "pivot" if direct_fails else "direct"
    elif margin is None:
        answer = "not_known"
    else:
        answer = "too_close" if not margin.is_clear else "direct" if margin.gap > 0 else "pivot"
    row = pairs[0][1].row
    return Route(
        source=row.source, target=row.target, answer=answer, pivot=row.via, chosen_on=split, direct_minus_pivot=margin
    )


def _quality(text: ScoredText, pivot: ScoredText | None, start: ScoredText | None) -> Quality:
    row, gain = text.row, _difference([(text, start)]) if start else None
    above_copying, above_shuffled = _above_floors(text)
    return Quality(
        source=row.source,
        target=row.target,
        test_set=row.test_set,
        on_target=row.on_target,
        unusable=_is_unusable(text),
        pivot_is_usable=pivot is not None and not _is_unusable(pivot),
        above_copying=above_copying,
        above_shuffled=above_shuffled,
        change=_change(gain) if start else None,
        after_minus_before=gain,
    )


def _change(gain: Difference | None) -> Literal["better", "worse", "too_close", "not_known"]:
    if gain is None:
        return "not_known"
    return "too_close" if not gain.is_clear else "better" if gain.gap > 0 else "worse"


def _is_unusable(text: ScoredText) -> bool:
    return any(map(_is_near_floor, _above_floors(text))) or _is_far_off_target(text.row)


def _above_floors(text: ScoredText) -> list[Difference | None]:
    """Compares chrF with that of copying the source, and with that against shuffled references.

    The first floor comes from names, placeholders and related words, and the second from the language's common words.
    """
    score = text.statistics(BY_CHARACTER)
    if score is None or text.row.sentences < FEWEST_SENTENCES:
        return [None, None]
    copying = measure("chrf", text.sources, text.references, text.row.target) if text.sources else None
    unrelated = measure("chrf", text.translations, shuffled(text.references), text.row.target)
    return [paired_difference([(score, floor)]) if floor else None for floor in (copying, unrelated)]


def _is_near_floor(lead: Difference | None) -> bool:
    return lead is not None and (lead.low <= 0 or lead.gap < _LEAST_CLIMB * (100 - lead.second))


def _is_far_off_target(row: Row) -> bool:
    """Tests whether fewer lines are in the right language than a usable model would write, beyond chance."""
    from scipy.special import bdtr

    ceiling = 100 if row.reference_on_target is None else row.reference_on_target
    if row.on_target is None or ceiling < _LOWEST_CEILING:
        return False
    hits = round(row.sentences * row.on_target / 100)
    return bool(bdtr(hits, row.sentences, _USABLE_FRACTION * ceiling / 100) < SIGNIFICANCE)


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


_MOST_LISTED = 12
_SAMPLES = 3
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


def opening(verdict: Verdict) -> str:
    """Says in one sentence which directions are fit to use."""
    named = _named(verdict.directions)
    failed = {name for name, each in named.items() if each.unusable and not each.pivot_is_usable}
    judged = {name: each for name, each in named.items() if each.above_shuffled or name in failed}
    fit = [name for name, each in judged.items() if not each.unusable]
    fit += [f"{name} (through the pivot)" for name, each in judged.items() if each.unusable and name not in failed]
    rest = f", and {len(named) - len(judged)} could not be judged" if len(judged) < len(named) else ""
    if not judged:
        return f"No direction could be judged fit to use, which takes {FEWEST_SENTENCES} sentences with references."
    if not fit:
        return f"No direction is fit to use{rest}."
    if len(fit) == len(named) > 1 and not any(each.unusable for each in verdict.directions):
        return f"{'Both' if len(fit) == 2 else f'All {len(fit)}'} directions are fit to use."
    return f"{_listed(fit)} {'is' if len(fit) == 1 else 'are'} fit to use ({len(fit)} of {len(named)}){rest}."


def findings(verdict: Verdict) -> list[Finding]:
    """Groups the directions by what was found, with the bad news first."""
    named = _named(verdict.directions)
    found = [*_of_unusable(named), *_of_update(verdict.update), *_of_changes(named)]
    found += [*(Finding("Warning", note, is_bad=True) for note in verdict.notes), *_of_routes(verdict.routes)]
    if verdict.routes and (margins := verdict.direct_minus_pivot):
        figures = " and ".join(f"{margins[metric.name]} {metric.label}" for metric in METRICS if metric.name in margins)
        detail = f"{figures}, with 95% intervals, on the same data as the scores."
        found.append(Finding("Direct minus pivot over all zero-shot directions", detail))
    return sorted(found, key=lambda finding: not finding.is_bad)


def _listed(items: Sequence[str]) -> str:
    rest = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def _named(directions: Sequence[Quality]) -> dict[str, Quality]:
    """Names each direction, with its test set where it has several."""
    names = [f"{each.source}→{each.target}" for each in directions]
    test_sets = Counter(names)
    return {
        name if test_sets[name] == 1 else f"{name} on {each.test_set}": each
        for name, each in zip(names, directions, strict=True)
    }


def _of_unusable(named: Mapping[str, Quality]) -> Iterator[Finding]:
    for title, has_way_out in (("Unusable", False), ("Unusable without the pivot", True)):
        near_floor, off_target = [], []
        for name, each in named.items():
            if not each.unusable or each.pivot_is_usable != has_way_out:
                continue
            if lows := [lead for lead in (each.above_copying, each.above_shuffled) if lead and _is_near_floor(lead)]:
                near_floor.append(f"{name} ({lows[0].first:.1f} against {max(lead.second for lead in lows):.1f})")
            else:
                off_target.append(f"{name} ({each.on_target:.0f}%)")
        if near_floor:
            reason = "In chrF, that is no better than copying the source or writing an unrelated sentence, or barely."
            yield Finding(title, f"{_listed(near_floor)}. {reason}", is_bad=True)
        if off_target:
            yield Finding(title, f"{_listed(off_target)}, by how much of the output is in the right language.", True)


def _of_update(gains: Mapping[Age, Difference]) -> Iterator[Finding]:
    parts = []
    for age, gain in gains.items():
        unchanged = "no better" if age == "new" else "no worse"
        parts.append(f"{_change(gain) if gain.is_clear else unchanged} on the {age} data ({_from_to(gain)})")
    if parts:
        is_bad = "worse" in map(_change, gains.values())
        yield Finding("This update", f"{', '.join(parts)}, in mean {BY_CHARACTER.label}.", is_bad)


def _from_to(gain: Difference) -> str:
    return f"{gain.second:.1f} → {gain.first:.1f}"


def _of_changes(named: Mapping[str, Quality]) -> Iterator[Finding]:
    gains = {name: each.after_minus_before for name, each in named.items()}
    ordered = sorted(gains.items(), key=lambda item: item[1].gap if item[1] else 0)
    figures = {name: f"{name} ({_from_to(gain)})" if gain else name for name, gain in ordered}
    for change, title in _CHANGE_TITLES.items():
        if items := [text for name, text in figures.items() if named[name].change == change]:
            ending = f". {_TOO_FEW}" if change == "not_known" else f", in {BY_CHARACTER.label}."
            yield Finding(title, _listed(items) + ending, is_bad=change == "worse")


def _of_routes(routes: Sequence[Route]) -> Iterator[Finding]:
    for answer, title in _ROUTE_TITLES.items():
        if chosen := [route for route in routes if route.answer == answer]:
            splits = " or ".join(sorted({route.chosen_on for route in chosen}))
            evidence = f". The figures are direct minus pivot, in {BY_CHARACTER.label} on {splits} data."
            ending = f". {_TOO_FEW}" if answer == "not_known" else evidence
            yield Finding(title, _listed(list(map(_route_text, chosen))) + ending)


def _route_text(route: Route) -> str:
    name, margin = f"{route.source}→{route.target}", route.direct_minus_pivot
    if route.answer == "not_known":
        return name
    if route.answer == "pivot":
        name += "".join(f" via {language}" for language in route.pivot)
    if margin and (route.answer == "too_close" or (margin.is_clear and (margin.gap > 0) == (route.answer == "direct"))):
        return f"{name} ({margin.gap:+z.1f})"
    return f"{name} (the only usable route)"


def ordinary_samples(texts: Iterable[ScoredText], verdict: Verdict) -> list[Sample]:
    """Quotes a typical sentence of the weakest, a middling and the best direction, by the route that is advised.

    A typical sentence has the median chrF among those of middling length.
    """
    pivots = pivots_to_take(verdict.routes)
    advised = [
        text
        for text in texts
        if text.sources and text.translations and text.row.key.pivoted == bool(pivots.get(text.row.direction))
    ]
    ranked = [text for text in advised if text.references] or advised
    ranked.sort(key=lambda text: text.row.score(BY_CHARACTER.name) or 0)
    places = Counter(round(n * (len(ranked) - 1) / (_SAMPLES - 1)) for n in range(_SAMPLES) if ranked)
    samples = []
    for place, count in places.items():
        text = ranked[place]
        lines = _middle(list(map(len, text.sources)), range(len(text.sources)), max(count, len(text.sources) // 2))
        statistics = text.statistics(BY_CHARACTER)
        for index in _middle(statistics.sentence_scores, lines, count) if statistics else lines[:count]:
            samples.append(text.sample(index, direction_name(text.row), {"output": text}))
    return samples


def _middle(values: Sequence[float], lines: Sequence[int], count: int) -> list[int]:
    """Takes the `count` lines whose values are nearest the median."""
    start = max(0, len(lines) - count) // 2
    return sorted(lines, key=values.__getitem__)[start : start + count]


ABOUT_SAMPLES = 'Ordinary translations, weakest direction first. Even output that is "fit to use" needs review.'
_WIDEST_TEXT = 120
# A rate that rests on fewer lines shows their number.
_MANY_LINES = 100
_SURE_IDENTIFIER = 99


@dataclass
class Table:
    """Cells of text. The first `text_columns` are aligned left, and the figures after them right."""

    headers: list[str]
    rows: list[list[str]]
    text_columns: int = 1

    def __str__(self) -> str:
        alignment = ["left"] * self.text_columns + ["right"] * (len(self.headers) - self.text_columns)
        headers, *rows = (list(map(printable, row)) for row in (self.headers, *self.rows))
        return tabulate(rows, headers, disable_numparse=True, colalign=alignment if rows else None)


def figure(value: float | None, digits: int = 1) -> str:
    return "–" if value is None else f"{value:z.{digits}f}"


def mean_figure(rows: Sequence[Row], metric: Metric, runs: int = 1) -> str:
    """Writes the rows' mean, and for a rate that rests on few lines their number in each of the `runs`."""
    text = figure(mean_scores(rows, [metric])[metric.name], metric.digits)
    counts = {
        ON_TARGET.name: sum(row.sentences for row in rows if row.on_target is not None),
        FORM_OF_ADDRESS.name: sum(row.address_counts.pairs for row in rows if row.address_counts),
    }
    lines = counts.get(metric.name, 0) // runs
    return f"{text} (n={lines})" if 0 < lines < _MANY_LINES else text


def direction_name(row: Row) -> str:
    return "→".join([row.source, *row.via, row.target])


def columns_of(rows: Sequence[Row]) -> list[Metric]:
    """Lists the measures that at least one of the rows has."""
    measures = [*metrics_in(rows), ON_TARGET, FORM_OF_ADDRESS, START_AGREEMENT]
    return [metric for metric in measures if any(row.score(metric.name) is not None for row in rows)]


def signatures(rows: Iterable[Row]) -> list[str]:
    found = [(metric.label, dict(row).get(SIGNATURE_KEYS[metric.name])) for row in rows for metric in METRICS]
    return sorted({f"{label} signature: {signature}" for label, signature in found if signature})


def means_table(results: Results, title: str) -> Table:
    """Tabulates each kind's means, as `before → after` where the starting checkpoint was scored.

    An update's new and old data get a line each, and so do directions that the start was not scored on.
    """
    columns = columns_of(results.directions)
    at_start = {row.key: row for row in results.baseline.directions} if results.baseline else {}
    kinds_at_start = {row.kind for row in results.directions if row.key in at_start}
    # A run that only continues another has nothing but old data, and is no update.
    is_update = bool(at_start) or any(row.age == "new" for row in results.directions)
    lines = defaultdict(list)
    for row in sorted(results.directions, key=lambda row: (KINDS.index(row.kind), row.key not in at_start)):
        name = f"{KIND_NAMES[row.kind]}, {row.age} data" if row.age and is_update else KIND_NAMES[row.kind]
        lines[f"{name}, the rest" if row.kind in kinds_at_start and row.key not in at_start else name].append(row)

    def cell(rows: Sequence[Row], metric: Metric) -> str:
        before = mean_scores([at_start[row.key] for row in rows if row.key in at_start], [metric])[metric.name]
        after = mean_figure(rows, metric)
        return after if before is None else f"{figure(before, metric.digits)} → {after}"

    cells = [[name, *(cell(rows, metric) for metric in columns)] for name, rows in lines.items()]
    return Table([title, *(metric.label for metric in columns)], cells)


def ceiling_note(rows: Sequence[Row]) -> str:
    """Explains an on-target rate that the language identifier holds down, as it does on short sentences."""
    ceiling = mean_of(row.reference_on_target for row in rows)
    if ceiling is None or ceiling >= _SURE_IDENTIFIER:
        return ""
    return f"The language identifier finds only {ceiling:.1f}% of the references on target, so expect no more."


def fault_table(rows: Sequence[Row]) -> Table:
    """Counts each kind's lines with each fault that occurs at all."""
    faults = list(dict.fromkeys(fault for row in rows for fault, count in row.faults.items() if count))
    table = Table(["lines with a fault", "of", *faults], [])
    for kind, name in KIND_NAMES.items():
        if faults and (of_kind := [row for row in rows if row.kind == kind]):
            counts = [sum(row.faults.get(fault) or 0 for row in of_kind) for fault in faults]
            table.rows.append([name, str(sum(row.sentences for row in of_kind)), *map(str, counts)])
    return table


def _directions_table(rows: Sequence[Row]) -> Table:
    columns = columns_of(rows)
    if any(row.pivot_agreement is not None for row in rows):
        columns.append(Metric("pivot_agreement", "agrees with pivot"))
    cells = [
        [KIND_NAMES[row.kind], direction_name(row), row.test_set, *(mean_figure([row], m) for m in columns)]
        for row in sorted(rows, key=lambda row: KINDS.index(row.kind))
    ]
    return Table(["kind", "direction", "test set", *(metric.label for metric in columns)], cells, 3)


def verdict_text(verdict: Verdict) -> str:
    """Writes the opening sentence and each finding as a paragraph that fits the terminal."""
    width = min(shutil.get_terminal_size((_WIDEST_TEXT, 0)).columns, _WIDEST_TEXT)
    wrapper = textwrap.TextWrapper(width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    return "\n".join(wrapper.fill(printable(part)) for part in (opening(verdict), *findings(verdict)))


def sample_text(sample: Sample) -> str:
    texts = {sample.label: sample.source} | {f"  {name}": text for name, text in sample.texts.items()}
    return "\n".join(printable(f"{name:<12} {text}") for name, text in texts.items())


def closing_text(results: Results) -> str:
    """Shows the means, the verdict and some ordinary translations, with which a run ends."""
    title = f"{results.system} ({results.split}{', before → after' if results.baseline else ''})"
    parts = [str(means_table(results, title)), ceiling_note(results.directions), verdict_text(results.verdict)]
    if results.samples:
        parts.append("\n".join([ABOUT_SAMPLES, *map(sample_text, results.samples)]))
    return "\n\n".join(filter(None, parts))


def results_text(results: Results) -> str:
    """Shows every direction, the faults and the signatures, and then `closing_text`."""
    notes = signatures(results.directions)
    if results.pairwise_bleu:
        notes.append(f"Pair-wise BLEU: {figure(mean_of(row.bleu for row in results.pairwise_bleu))}")
    if analysis := results.representations:
        notes.append(
            f"Nearest neighbour is the translation: {figure(analysis.nearest_neighbour)}% of {analysis.sentences}"
        )
        notes.append(f"Distance between translations ÷ unrelated sentences: {figure(analysis.relative_distance, 2)}")
    tables = (_directions_table(results.directions), fault_table(results.directions))
    parts = [*(str(table) for table in tables if table.rows), "\n".join(notes), closing_text(results)]
    return "\n\n".join(filter(None, parts))
