"""The verdict in words, which are the same wherever it is shown."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hf_zeroshot.evaluation.measures.scores import BY_CHARACTER, METRICS
from hf_zeroshot.evaluation.records import Quality, Route, Verdict
from hf_zeroshot.evaluation.verdict import FEWEST_SENTENCES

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
