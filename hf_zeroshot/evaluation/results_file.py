"""Reads and writes `results.json` with the text beside it, and groups scored runs by system."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.stored import RECIPE_FILE
from hf_zeroshot.evaluation.measures import BY_CHARACTER, HEADLINE, Texts, bleu_tokenizer, measure
from hf_zeroshot.evaluation.records import FORMAT, Results, Row, RowKey
from hf_zeroshot.evaluation.results import ScoredText, by_target, read_lines, summarise, text_path
from hf_zeroshot.evaluation.verdict import judge
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.recipe.schema import Recipe, weight_settings

# What makes two runs seeds of one system: a digest of how each was trained.

_SEEDS = ("training.seed", "training.data_seed")
_FIRST_STAGE = "training.continue_from"


def stored_recipe(folder: Path) -> Recipe | None:
    """Reads the folder's recipe.yaml, if there is one and it is a recipe of ours."""
    try:
        return load_recipe(folder / RECIPE_FILE)
    except UsageError:
        return None


def training_settings(run: Path, later_stages: tuple[Path, ...] = ()) -> str | None:
    """Digests the settings that decided a run's weights, apart from its seeds. Returns None without its recipe."""
    recipe = stored_recipe(run)
    if recipe is None:
        return None
    settings = {key: value for key, value in weight_settings(recipe).items() if key not in _SEEDS}
    if first_stage := settings.get(_FIRST_STAGE):
        # Each seed continues from a first stage of its own.
        checkpoint = Path(str(first_stage))
        folder = checkpoint if (checkpoint / RECIPE_FILE).is_file() else checkpoint.parent
        if folder not in later_stages and (digest := training_settings(folder, (*later_stages, folder))):
            settings[_FIRST_STAGE] = [digest, checkpoint.relative_to(folder).as_posix()]
    return xxhash.xxh3_64_hexdigest(json.dumps(settings, sort_keys=True, default=str).encode())


# Reading and writing `results.json` with the text beside it, and upgrading its older forms.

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


# Scored runs, read back from their folders and grouped by system.


class Run:
    """A folder with a `results.json`, and whichever of its texts are still there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.results = read_results(folder)

    @cached_property
    def texts(self) -> dict[RowKey, ScoredText]:
        return {text.row.key: text for text in read_texts(self.results.directions, self.folder)}

    @cached_property
    def texts_at_start(self) -> dict[RowKey, ScoredText]:
        rows = self.results.baseline.directions if self.results.baseline else []
        return {text.row.key: text for text in read_texts(rows, self.folder / BASELINE_FOLDER)}

    @cached_property
    def settings(self) -> str | None:
        """Finds the digest of how the model was trained: from the run's recipe, as stored, or from the run above."""
        folder = self.folder.resolve()
        run = folder.parent.parent if folder.parent.name == "eval" else folder
        return training_settings(folder) or self.results.settings or training_settings(run)


@dataclass
class System:
    """Runs of one recipe that differ in their seed."""

    name: str
    runs: list[Run]


def load_systems(folders: Sequence[Path]) -> list[System]:
    """Reads runs that were scored on the same test sets, and groups the seeds of each system under a unique name."""
    runs = list(map(Run, folders))
    refuse_different_test_sets(runs)
    systems: list[System] = []
    for run in runs:
        same = next((system for system in systems if all(_only_seed_differs(run, seed) for seed in system.runs)), None)
        if same:
            same.runs.append(run)
            continue
        name, taken = run.results.system, {system.name for system in systems}
        names = [name, f"{name} ({run.folder.resolve().name})", f"{name} ({run.folder})"]
        systems.append(System(next((n for n in names if n not in taken), f"{name} ({len(systems) + 1})"), [run]))
    return systems


def _only_seed_differs(first: Run, second: Run) -> bool:
    """Says whether two runs are seeds of one system. Runs whose settings are unknown never are."""

    def all_but_the_seed(run: Run) -> tuple[object, ...]:
        results = run.results
        routes = {row.key: (row.kind, row.via) for row in results.directions}
        return results.system, run.settings, results.decoding, results.training.steps, routes

    return (
        first.results.seed != second.results.seed
        and first.settings is not None
        and all_but_the_seed(first) == all_but_the_seed(second)
    )


def refuse_different_test_sets(runs: Sequence[Run]) -> None:
    """Stops unless the runs have references for the same sentences, without which scores can't be compared."""

    def hashes(run: Run) -> dict[tuple[str, str, str], str]:
        scored = (row for row in run.results.directions if row.score(BY_CHARACTER.name) is not None)
        return {(row.test_set, row.source, row.target): row.test_hash for row in scored}

    first = hashes(runs[0])
    for run in runs[1:]:
        other = hashes(run)
        for name, source, target in sorted(first.keys() | other.keys()):
            if first.get((name, source, target)) != other.get((name, source, target)):
                raise UsageError(
                    f"{runs[0].folder} and {run.folder} were scored on different test sets: '{name}' {source}→{target} "
                    "differs, or one lacks it. Evaluate both with the same recipe and split, and compare those folders."
                )
