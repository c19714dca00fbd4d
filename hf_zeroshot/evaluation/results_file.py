"""Reading and writing `results.json` with the text beside it, and upgrading its older forms."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hf_zeroshot.evaluation.measures.scores import HEADLINE, Texts, measure
from hf_zeroshot.evaluation.measures.word_splitting import bleu_tokenizer
from hf_zeroshot.evaluation.outputs import read_lines, text_path
from hf_zeroshot.evaluation.records import FORMAT, Results, Row
from hf_zeroshot.evaluation.results import ScoredText, by_target, summarise
from hf_zeroshot.evaluation.verdict import judge
from hf_zeroshot.runtime.errors import UsageError

RESULTS_FILE = "results.json"
BASELINE_FOLDER = "baseline"
ROLES = ("sources", "references", "translations")


def write_results(results: Results, folder: Path) -> None:
    text = json.dumps(results.model_dump(), indent=1, ensure_ascii=False)
    (folder / RESULTS_FILE).write_text(f"{text}\n", encoding="utf-8")


def write_texts(texts: Iterable[ScoredText], folder: Path, roles: Sequence[str] = ROLES) -> None:
    """Writes the translations with their sources and references, so that `compare` needs no recipe."""
    for text in texts:
        for role in roles:
            if lines := getattr(text, role):
                path = _path(folder, role, text.row)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", newline="\n")


def read_texts(rows: Iterable[Row], folder: Path) -> list[ScoredText]:
    """Reads whichever of the rows' files the folder still has whole."""

    def lines(role: str, row: Row) -> list[str]:
        path = _path(folder, role, row)
        is_inside = path.resolve().is_relative_to((folder / role).resolve())
        found = read_lines(path) if is_inside and path.is_file() else []
        return found if len(found) == row.sentences else []

    return [ScoredText(row, *(lines(role, row) for role in ROLES)) for row in rows]


def _path(folder: Path, role: str, row: Row) -> Path:
    return text_path(folder, role, row.test_set, row.direction, row.kind)


def read_results(folder: Path) -> Results:
    """Reads the folder's `results.json`, of this release or any earlier one."""
    path = folder / RESULTS_FILE
    if not path.is_file():
        raise UsageError(f"{folder} has no {RESULTS_FILE}. Name a finished run, or a folder that `evaluate` wrote.")
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] <= FORMAT:
            return Results.model_validate(upgrade(stored, folder))
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{path} is not a results file that hf-zeroshot wrote. Run `evaluate` again.") from None
    raise UsageError(f"{path} is in format {stored['format']}, from a newer hf-zeroshot. Upgrade to open it.")


def upgrade(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Brings stored results to today's format. Nothing else knows the older ones, and the file is left as it is.

    Format 1 has no verdict, so one is drawn from the saved translations. Version 0.1, whose files lack `settings`,
    also split Japanese, Thai and the like at spaces: such a BLEU is computed again, or else dropped.
    """
    if stored["format"] == FORMAT:
        return stored
    at_start = stored["baseline"]["directions"] if "baseline" in stored else []
    texts = read_texts(map(Row.model_validate, stored["directions"]), folder)
    start = read_texts(map(Row.model_validate, at_start), folder / BASELINE_FOLDER)
    wrong = set() if "settings" in stored else {text.row.target for text in texts if _was_split_at_spaces(text)}
    texts, start = ([_rescored(t) if t.row.target in wrong else t for t in side] for side in (texts, start))
    rows, rows_at_start = ([text.row for text in side] for side in (texts, start))
    return stored | {
        "format": FORMAT,
        "verdict": judge(stored["split"], texts, start, history=stored["history"]),
        "summary": summarise(rows),
        "directions": rows,
        "by_target": by_target(rows),
        "pairwise_bleu": [row for row in stored["pairwise_bleu"] if row["target"] not in wrong],
        "baseline": {"summary": summarise(rows_at_start), "directions": rows_at_start} if start else None,
    }


def _was_split_at_spaces(text: ScoredText) -> bool:
    signature = dict(text.row).get("signature")
    return "tok:13a" in str(signature) and bleu_tokenizer(text.row.target, text.references) != "13a"


def _rescored(text: ScoredText) -> ScoredText:
    found = measure(HEADLINE, Texts(text.translations, text.references, text.row.target)) if text.translations else None
    changes = {"bleu": found and found.score, "signature": found and found.signature, "pivot_agreement": None}
    return ScoredText(text.row.model_copy(update=changes), text.sources, text.references, text.translations)
