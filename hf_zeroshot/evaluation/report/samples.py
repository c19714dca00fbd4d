"""The sentences that the report quotes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from heapq import nsmallest

from hf_zeroshot.evaluation.measures.address_kept import addressed_lines
from hf_zeroshot.evaluation.measures.scores import BY_CHARACTER
from hf_zeroshot.evaluation.outputs import PIVOTED_KINDS
from hf_zeroshot.evaluation.records import Row, RowKey
from hf_zeroshot.evaluation.results import ScoredText
from hf_zeroshot.evaluation.scored_runs import Run, System
from hf_zeroshot.evaluation.tables import KIND_NAMES, direction_name
from hf_zeroshot.text.address import form_of_address

_SAMPLED_DIRECTIONS = 12
_FIRST_SAMPLES = 2
_WORST_SAMPLES = 2
_ADDRESS_SAMPLES = 6
_FALLS = 12
_FALLS_IN_ONE_DIRECTION = 4


@dataclass(frozen=True)
class Sample:
    """One source sentence with its reference and translations, each under its name."""

    row: Row
    label: str
    line: int
    source: str
    texts: dict[str, str]

    @classmethod
    def of(cls, text: ScoredText, index: int, label: str, columns: Mapping[str, ScoredText | None]) -> "Sample":
        lines = {"reference": text.references} | {name: each.translations for name, each in columns.items() if each}
        shown = {name: column[index] for name, column in lines.items() if len(column) == len(text.sources)}
        return cls(text.row, label, index + 1, text.sources[index], shown)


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
            falls.append((change, Sample.of(new, index, label, {"before": old, "after": new})))
    return [sample for _, sample in nsmallest(_FALLS, falls, key=lambda fall: fall[0])]


def address_samples(run: Run) -> list[Sample]:
    """Takes from each direction the first pair where the two routes differ in form of address, or else its first."""
    direct = [text for text in run.texts.values() if text.row.kind != "pivot" and text.row.address_counts]
    samples = []
    for text in sorted(direct, key=lambda text: text.row.kind not in PIVOTED_KINDS)[:_ADDRESS_SAMPLES]:
        routes = {"direct": text, "by pivot": run.texts.get(text.row.pivot_key)}
        written = [route.translations for route in routes.values() if route and route.translations]
        forms = dict(addressed_lines(text.sources, text.references, text.row.direction))
        if written and forms:
            found = {n: {form_of_address(lines[n], text.row.target, True) for lines in written} - {None} for n in forms}
            index = max(forms, key=lambda n: len(found[n]))
            samples.append(Sample.of(text, index, f"{direction_name(text.row)}, {forms[index]}", routes))
    return samples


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
        samples[title] = [Sample.of(text, index, label, columns) for index, label in chosen.items()]
    return samples
