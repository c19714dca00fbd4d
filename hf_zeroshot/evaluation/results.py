"""`results.json`"""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm.auto import tqdm

from hf_zeroshot.errors import UsageError
from hf_zeroshot.evaluation.on_target import LanguageJudge
from hf_zeroshot.evaluation.outputs import Output
from hf_zeroshot.evaluation.scores import corpus_scores, mutual_bleu

FORMAT = 1
RESULTS_FILE = "results.json"
KINDS = ("supervised", "zero_shot", "pivot", "retained")
MEASURES = ("bleu", "chrf", "on_target")

Row = dict[str, Any]


def mean_of(values: Iterable[float | None]) -> float | None:
    measured = [value for value in values if value is not None]
    return fmean(measured) if measured else None


def score_outputs(outputs: Sequence[Output], judge: LanguageJudge, progress: bool = True) -> list[Row]:
    pivots = {id(output.test_set): output.lines for output in outputs if output.kind == "pivot"}
    rows = []
    for output in tqdm(outputs, "Scoring", unit=" directions", disable=not progress):
        own = output.test_set
        source, target = own.direction
        row = {"source": source, "target": target, "kind": output.kind, "via": output.via}
        row |= {"test_set": own.name, "test_hash": own.hash, "sentences": len(output.lines)}
        row |= corpus_scores(output.lines, own.references, target) | judge.judge(
            output.lines, own.references, own.direction
        )
        if output.kind == "zero_shot":
            row["pivot_agreement"] = mutual_bleu(output.lines, pivots[id(own)], target) if id(own) in pivots else None
        rows.append(row)
    return rows


def summarise(rows: Sequence[Row]) -> dict[str, Row]:
    """The plain mean over each kind's directions."""
    kinds = [kind for kind in KINDS if kind != "retained" or any(row["kind"] == kind for row in rows)]
    return {
        kind: {measure: mean_of(row[measure] for row in rows if row["kind"] == kind) for measure in MEASURES}
        for kind in kinds
    }


def by_target(rows: Sequence[Row]) -> dict[str, dict[str, Row]]:
    return {
        target: summarise([row for row in rows if row["target"] == target])
        for target in sorted({row["target"] for row in rows})
    }


def write_results(results: dict[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    scratch = folder / f".{RESULTS_FILE}"
    scratch.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    scratch.replace(folder / RESULTS_FILE)


def read_results(folder: Path) -> dict[str, Any]:
    path = folder / RESULTS_FILE
    if not path.is_file():
        raise UsageError(f"{folder} has no {RESULTS_FILE}. Name a finished run, or a folder that `evaluate` wrote.")
    try:
        results = json.loads(path.read_bytes())
        is_newer = results["format"] > FORMAT
        whole = is_newer or all(row.keys() >= {"source", "target", "kind", *MEASURES} for row in results["directions"])
    except (ValueError, KeyError, TypeError, AttributeError):
        whole = False
    if not whole:
        raise UsageError(f"{path} is not a results file that hf-zeroshot wrote. Run `evaluate` again.")
    if is_newer:
        raise UsageError(f"{path} is in format {results['format']}, from a newer hf-zeroshot. Upgrade to open it.")
    return results
