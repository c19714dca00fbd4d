"""The one verdict on a model: which route to take, what is unusable, and what training made better or worse."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from hf_zeroshot.evaluation.measures.scores import BY_CHARACTER, HEADLINE, Metric
from hf_zeroshot.evaluation.measures.significance import SIGNIFICANCE, paired_difference
from hf_zeroshot.evaluation.outputs import PIVOTED_KINDS
from hf_zeroshot.evaluation.records import Difference, Quality, Route, Row, Verdict
from hf_zeroshot.evaluation.results import ScoredText
from hf_zeroshot.languages.directions import Direction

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
