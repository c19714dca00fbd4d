"""Reads and writes `results.json` with the text beside it, and groups scored runs by system."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.files import WrittenFiles
from hf_zeroshot.common.stored import RECIPE_FILE
from hf_zeroshot.data.held_out import TestSet
from hf_zeroshot.evaluation.measures import BY_CHARACTER, LanguageJudge, bleu_tokenizer, measure
from hf_zeroshot.evaluation.records import FORMAT, Results, Row, RowKey, Verdict
from hf_zeroshot.evaluation.results import (
    Output,
    ScoredText,
    by_target,
    read_lines,
    score_outputs,
    summarise,
    text_path,
    with_own_scores,
)
from hf_zeroshot.evaluation.verdict import judge, sound_routes
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.recipe.schema import Recipe, weight_settings

RESULTS_FILE = "results.json"
BASELINE_FOLDER = "baseline"
ROLES = ("sources", "references", "translations")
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


def evaluation_files(folder: Path) -> WrittenFiles:
    """Opens the record of what evaluations have written in the folder."""
    return WrittenFiles(folder, "evaluation")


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

    Format 1 has no verdict, and that of format 2 has no floors, so both are drawn from the saved translations.
    Version 0.1, whose files lack `settings`, also split Japanese, Thai and the like at spaces: such a BLEU is computed
    again, or else dropped.
    """
    if stored["format"] == FORMAT:
        return stored
    at_start = stored["baseline"]["directions"] if stored.get("baseline") else []
    texts = read_texts(map(Row.model_validate, stored["directions"]), folder)
    start = read_texts(map(Row.model_validate, at_start), folder / BASELINE_FOLDER)
    if stored["format"] == 2:
        verdict = _with_floors(Verdict.model_validate(stored["verdict"]), judge(stored["split"], texts))
        return stored | {"format": FORMAT, "verdict": verdict}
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


def _with_floors(stored: Verdict, today: Verdict) -> Verdict:
    """Judges fitness anew. The rest stays, since it may rest on validation data or on text that is gone."""
    changes = {
        (old.test_set, old.source, old.target): {"change": old.change, "after_minus_before": old.after_minus_before}
        for old in stored.directions
    }
    directions = [
        new.model_copy(update=changes.get((new.test_set, new.source, new.target))) for new in today.directions
    ]
    routes = sound_routes([*stored.routes, *today.routes], directions)
    return stored.model_copy(update={"directions": directions, "routes": routes})


def _was_split_at_spaces(text: ScoredText) -> bool:
    signature = dict(text.row).get("signature")
    return "tok:13a" in str(signature) and bleu_tokenizer(text.row.target, text.references) != "13a"


def _rescored(text: ScoredText) -> ScoredText:
    found = measure("bleu", text.translations, text.references, text.row.target) if text.translations else None
    changes = {"bleu": found and found.score, "signature": found and found.signature, "pivot_agreement": None}
    return replace(text, row=text.row.model_copy(update=changes))


class Run:
    """A folder with a `results.json`, and whichever of its texts are still there.

    In a comparison, `texts` has only the sentences that the runs share, while `results` stays as it was stored.
    """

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

    @property
    def rows(self) -> list[Row]:
        return [text.row for run in self.runs for text in run.texts.values()]


def load_systems(folders: Sequence[Path]) -> list[System]:
    """Reads runs, keeps the sentences that they share, and groups the seeds of each system under a unique name."""
    runs = list(map(Run, folders))
    keep_shared_sentences(runs)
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
        routes = {row.key: (row.kind, row.via) for row in run.results.directions}
        return run.results.system, run.settings, run.results.decoding, run.results.training.steps, routes

    is_other_seed = first.results.seed != second.results.seed
    return is_other_seed and first.settings is not None and all_but_the_seed(first) == all_but_the_seed(second)


def scored_sentences(rows: Iterable[Row]) -> int:
    """Counts the pairs of a source and a reference."""
    return sum(row.sentences for row in rows if row.kind != "pivot" and row.score(BY_CHARACTER.name) is not None)


def keep_shared_sentences(runs: Sequence[Run]) -> None:
    """Cuts each run's `texts` to the test pairs that all of them have, in the test sets of the last run."""
    kept: list[dict[RowKey, ScoredText]] = [{} for _ in runs]
    for key, last in runs[-1].texts.items():
        if key.pivoted:
            continue
        is_same = all(key in run.texts and run.texts[key].row.test_hash == last.row.test_hash for run in runs)
        shared = []
        if not is_same:
            places = [_places(run, key) for run in runs]
            shared = [pair for pair in places[-1] if places[-1][pair][0] is last and all(pair in p for p in places)]
        for run, texts in zip(runs, kept, strict=True):
            for route in (key, last.row.pivot_key):
                if is_same and route in run.texts:
                    texts[route] = run.texts[route]
                elif shared and (found := _places(run, route)).keys() >= set(shared):
                    # The first run's kind for all, so that each mean is over the same directions.
                    kind = "pivot" if route.pivoted else places[0][shared[0]][0].row.kind
                    texts[route] = _scored_again(key.test_set, kind, [found[pair] for pair in shared])
    counts = [scored_sentences(run.results.directions) for run in runs]
    if any(counts) and not scored_sentences(text.row for text in kept[0].values()):
        raise UsageError(
            f"{' and '.join(str(run.folder) for run in runs)} were scored on different test sets, and their saved text "
            "has no sentence in common. Evaluate them with the same recipe and split, and compare those folders."
        )
    for run, texts in zip(runs, kept, strict=True):
        run.texts = texts


def _places(run: Run, route: RowKey) -> dict[tuple[str, str], tuple[ScoredText, int]]:
    """Finds the text and the line of each pair that the run translated by this route, in any of its test sets."""
    return {
        pair: (text, line)
        for key, text in run.texts.items()
        if key._replace(test_set=route.test_set) == route and text.translations
        for line, pair in enumerate(zip(text.sources, text.references, strict=False))
    }


def _scored_again(name: str, kind: str, places: Sequence[tuple[ScoredText, int]]) -> ScoredText:
    row = places[0][0].row
    sources, references, lines = ([getattr(text, role)[line] for text, line in places] for role in ROLES)
    output = Output(TestSet(name, row.direction, sources, references), kind, row.via, lines)
    (scored,) = score_outputs([output], LanguageJudge())
    own = {metric: [text.row.sentence_scores[metric][line] for text, line in places] for metric in row.sentence_scores}
    return replace(scored, row=with_own_scores(scored.row, own, row.lower_is_better))
