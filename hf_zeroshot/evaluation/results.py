"""From translations to the rows and summaries of `results.json`, and the file itself."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import cast

from hf_zeroshot.evaluation.measures.address_kept import count_address, share_kept
from hf_zeroshot.evaluation.measures.on_target import LanguageJudge
from hf_zeroshot.evaluation.measures.scores import (
    BY_CHARACTER,
    HEADLINE,
    METRICS,
    Metric,
    Texts,
    corpus_score,
    corpus_scores,
    measure,
    mutual_bleu,
)
from hf_zeroshot.evaluation.outputs import PIVOTED_KINDS, Output
from hf_zeroshot.evaluation.records import Results, Row, Scores, Summary, score_of
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.runtime.progress import progress_bar
from hf_zeroshot.text.checks import FAULTS, faults_of

FORMAT = 1
RESULTS_FILE = "results.json"
KINDS = ("supervised", "zero_shot", "joined", "pivot", "retained")
_KINDS_ALWAYS_LISTED = ("supervised", "zero_shot", "pivot")
_FAULTS_SEEN_IN_TEXT = ("loop", "empty", "length", "numbers")
ON_TARGET = Metric("on_target", "on target %")
START_AGREEMENT = Metric("start_agreement", f"{BY_CHARACTER.label} against the start")
FORM_OF_ADDRESS = Metric("form_of_address", "address kept %")
MEASURES = (*(metric.name for metric in METRICS), ON_TARGET.name)


def mean_of(values: Iterable[float | None]) -> float | None:
    measured = [value for value in values if value is not None]
    return fmean(measured) if measured else None


def metrics_in(rows: Iterable[Row]) -> list[Metric]:
    """The table's metrics, then those whose sentence scores the rows keep."""
    kept = dict.fromkeys(name for row in rows for name in row.get("sentence_scores", ()))
    return [*METRICS, *(Metric(name, name, digits=3) for name in kept)]


def score_outputs(
    outputs: Sequence[Output], judge: LanguageJudge, progress: bool = True, extra_metrics: Sequence[Metric] = ()
) -> list[Row]:
    """A row for each output. The sentence scores of `extra_metrics` are kept, since `compare` can't compute them."""
    pivots = {id(output.test_set): output.lines for output in outputs if output.kind == "pivot"}
    rows = []
    with progress_bar("Scoring", len(outputs), "directions", progress) as bar:
        for output in outputs:
            row, target = _row(output, judge, extra_metrics), output.test_set.direction[1]
            if output.kind in PIVOTED_KINDS:
                pivoted = pivots.get(id(output.test_set))
                row["pivot_agreement"] = mutual_bleu(output.lines, pivoted, target) if pivoted else None
            if output.kind == "retained":
                row["start_agreement"] = corpus_score(BY_CHARACTER, Texts(output.lines, output.lines_at_start, target))
            rows.append(row)
            bar.update()
    return rows


def _row(output: Output, judge: LanguageJudge, extra_metrics: Sequence[Metric]) -> Row:
    test_set = output.test_set
    source, target = test_set.direction
    row: dict[str, object] = {"source": source, "target": target, "kind": output.kind, "via": output.via}
    row |= {"test_set": test_set.name, "test_hash": test_set.hash, "sentences": len(output.lines)}
    row |= corpus_scores(output.lines, test_set.references, target)
    texts = Texts(output.lines, test_set.references, target, test_set.sources)
    extras = {metric.name: measure(metric, texts) for metric in extra_metrics}
    row |= {name: statistics.score if statistics else None for name, statistics in extras.items()}
    row |= judge.judge(output.lines, test_set.references, test_set.direction)
    address = count_address(test_set.sources, output.lines, test_set.references, test_set.direction)
    row |= {FORM_OF_ADDRESS.name: share_kept([address]), "address_counts": address}
    row["faults"] = _count_faults(output)
    if extras:
        row["sentence_scores"] = {name: found.sentence_scores if found else [] for name, found in extras.items()}
    return cast(Row, row)


def _count_faults(output: Output) -> dict[str, int | None]:
    """The lines with each fault. Null for one that only the translator could have seen, if it did not say."""
    by_line = output.faults or list(map(faults_of, output.test_set.sources, output.lines))
    known = FAULTS if output.faults else _FAULTS_SEEN_IN_TEXT
    return {fault: sum(fault in faults for faults in by_line) if fault in known else None for fault in FAULTS}


def mean_scores(rows: Sequence[Row], metrics: Sequence[Metric]) -> Scores:
    """The plain mean over the rows, but for the form of address."""
    names = [metric.name for metric in (*metrics, ON_TARGET)]
    names += [START_AGREEMENT.name] if any(START_AGREEMENT.name in row for row in rows) else []
    means = {name: mean_of(score_of(row, name) for row in rows) for name in names}
    return means | {FORM_OF_ADDRESS.name: share_kept([row.get("address_counts") for row in rows])}


def summarise(rows: Sequence[Row]) -> Summary:
    """The means over each kind's directions."""
    by_kind = {kind: [row for row in rows if row["kind"] == kind] for kind in KINDS}
    metrics = metrics_in(rows)
    return {
        kind: mean_scores(of_kind, metrics)
        for kind, of_kind in by_kind.items()
        if of_kind or kind in _KINDS_ALWAYS_LISTED
    }


def by_target(rows: Sequence[Row]) -> dict[str, Summary]:
    return {
        target: summarise([row for row in rows if row["target"] == target])
        for target in sorted({row["target"] for row in rows})
    }


def write_results(results: Results, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    scratch = folder / f".{RESULTS_FILE}"
    scratch.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    scratch.replace(folder / RESULTS_FILE)


def read_results(folder: Path) -> Results:
    path = folder / RESULTS_FILE
    if not path.is_file():
        raise UsageError(f"{folder} has no {RESULTS_FILE}. Name a finished run, or a folder that `evaluate` wrote.")
    in_every_release = {"source", "target", "kind", HEADLINE.name, BY_CHARACTER.name, ON_TARGET.name}
    try:
        results = json.loads(path.read_bytes())
        is_newer = results["format"] > FORMAT
        whole = is_newer or all(row.keys() >= in_every_release for row in results["directions"])
    except (ValueError, KeyError, TypeError, AttributeError):
        whole = False
    if not whole:
        raise UsageError(f"{path} is not a results file that hf-zeroshot wrote. Run `evaluate` again.")
    if is_newer:
        raise UsageError(f"{path} is in format {results['format']}, from a newer hf-zeroshot. Upgrade to open it.")
    return results
