"""Scoring translations: a row for each direction, and means over rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from hf_zeroshot.data.entries import TestSet
from hf_zeroshot.evaluation.measures.address_kept import count_address, share_kept
from hf_zeroshot.evaluation.measures.on_target import LanguageJudge
from hf_zeroshot.evaluation.measures.scores import (
    BY_CHARACTER,
    METRICS,
    Metric,
    Texts,
    corpus_score,
    corpus_scores,
    measure,
    mutual_bleu,
)
from hf_zeroshot.evaluation.measures.significance import SentenceStatistics, compare_shares
from hf_zeroshot.evaluation.outputs import PIVOTED_KINDS, Output
from hf_zeroshot.evaluation.records import Row, Scores, Summary
from hf_zeroshot.runtime.progress import progress_bar
from hf_zeroshot.text.checks import FAULTS, TEXT_FAULTS, find_faults

KINDS = ("supervised", "zero_shot", "joined", "pivot", "retained")
_KINDS_ALWAYS_LISTED = ("supervised", "zero_shot", "pivot")
ON_TARGET = Metric("on_target", "on target %", paired_test=compare_shares)
START_AGREEMENT = Metric("start_agreement", f"{BY_CHARACTER.label} against the start")
FORM_OF_ADDRESS = Metric("form_of_address", "address kept %")
MEASURES = (*(metric.name for metric in METRICS), ON_TARGET.name)


@dataclass(frozen=True)
class ScoredText:
    """A row with the text behind it. A list is empty where there is no such text, or its file is gone."""

    row: Row
    sources: Sequence[str] = ()
    references: Sequence[str] = ()
    translations: Sequence[str] = ()

    @property
    def test_set(self) -> TestSet:
        return TestSet(self.row.test_set, self.row.direction, list(self.sources), list(self.references))

    def statistics(self, metric: Metric) -> SentenceStatistics | None:
        """Measures each sentence, from what the row keeps or else from the text. Returns None if neither tells."""
        row = self.row
        if row.score(metric.name) is None:
            return None
        if metric is ON_TARGET:
            hits = round((row.on_target or 0) * row.sentences / 100)
            return SentenceStatistics.of_mean([100.0] * hits + [0.0] * (row.sentences - hits))
        if metric.name in row.sentence_scores:
            return SentenceStatistics.of_mean(row.sentence_scores[metric.name])
        if not self.translations:
            return None
        return measure(metric, Texts(self.translations, self.references, row.target, self.sources))


def mean_of(values: Iterable[float | None]) -> float | None:
    measured = [value for value in values if value is not None]
    return fmean(measured) if measured else None


def metrics_in(rows: Iterable[Row]) -> list[Metric]:
    """Lists the built-in metrics, and then the user's own that the rows hold."""
    own = {name: name not in row.lower_is_better for row in rows for name in row.sentence_scores}
    return [*METRICS, *(Metric(name, name, digits=3, higher_is_better=higher) for name, higher in own.items())]


def score_outputs(
    outputs: Sequence[Output], judge: LanguageJudge, extra_metrics: Sequence[Metric] = ()
) -> list[ScoredText]:
    """Scores each output. Rows keep the sentence scores of `extra_metrics`, since `compare` can't compute those."""
    pivots = {(o.test_set.name, o.test_set.direction): o.lines for o in outputs if o.kind == "pivot"}
    scored = []
    with progress_bar("Scoring", len(outputs), "directions") as bar:
        for output in outputs:
            test_set = output.test_set
            pivoted = pivots.get((test_set.name, test_set.direction)) if output.kind in PIVOTED_KINDS else None
            row = _row(output, pivoted, judge, extra_metrics)
            scored.append(ScoredText(row, test_set.sources, test_set.references, output.lines))
            bar.update()
    return scored


def _row(output: Output, pivoted: list[str] | None, judge: LanguageJudge, extra_metrics: Sequence[Metric]) -> Row:
    test_set, lines = output.test_set, output.lines
    source, target = test_set.direction
    texts = Texts(lines, test_set.references, target, test_set.sources)
    extras = {metric.name: measure(metric, texts) for metric in extra_metrics}
    address = count_address(test_set.sources, lines, test_set.references, test_set.direction)
    return Row.model_validate(
        {
            "source": source,
            "target": target,
            "kind": output.kind,
            "via": output.via,
            "test_set": test_set.name,
            "test_hash": test_set.hash,
            "sentences": len(lines),
            **corpus_scores(lines, test_set.references, target, test_set.sources),
            **{name: found.score if found else None for name, found in extras.items()},
            **judge.judge(lines, test_set.references, test_set.direction),
            "pivot_agreement": mutual_bleu(lines, pivoted, target) if pivoted else None,
            "start_agreement": corpus_score(BY_CHARACTER, Texts(lines, output.lines_at_start, target)),
            "form_of_address": share_kept([address]),
            "address_counts": address,
            "faults": _count_faults(output),
            "sentence_scores": {name: found.sentence_scores if found else [] for name, found in extras.items()},
            "lower_is_better": [metric.name for metric in extra_metrics if not metric.higher_is_better],
        }
    )


def _count_faults(output: Output) -> dict[str, int | None]:
    """Counts the lines with each fault. A count is None if only the translator could have known it."""
    pairs = zip(output.test_set.sources, output.lines, strict=True)
    by_line = output.faults or [find_faults(source, line, *output.test_set.direction) for source, line in pairs]
    known = FAULTS if output.faults else TEXT_FAULTS
    return {fault: sum(fault in faults for faults in by_line) if fault in known else None for fault in FAULTS}


def mean_scores(rows: Sequence[Row], metrics: Sequence[Metric]) -> Scores:
    """Averages each measure over the rows. The form of address pools their pairs instead."""
    names = [metric.name for metric in (*metrics, ON_TARGET)]
    names += [START_AGREEMENT.name] if any(row.kind == "retained" for row in rows) else []
    means = {name: mean_of(row.score(name) for row in rows) for name in names}
    return means | {FORM_OF_ADDRESS.name: share_kept([row.address_counts for row in rows])}


def summarise(rows: Sequence[Row]) -> Summary:
    """Averages over each kind's directions."""
    by_kind = {kind: [row for row in rows if row.kind == kind] for kind in KINDS}
    metrics = metrics_in(rows)
    return {
        kind: mean_scores(of_kind, metrics)
        for kind, of_kind in by_kind.items()
        if of_kind or kind in _KINDS_ALWAYS_LISTED
    }


def by_target(rows: Sequence[Row]) -> dict[str, Summary]:
    """Summarises the directions into each language."""
    targets = sorted({row.target for row in rows})
    return {target: summarise([row for row in rows if row.target == target]) for target in targets}
