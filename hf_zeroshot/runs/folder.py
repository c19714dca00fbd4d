"""Owns a run's folder: decides whether to start, resume or refuse, and records what the weights depend on."""

import json
import logging
import os
import re
import shutil
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import xxhash
from pydantic import BaseModel
from transformers import PreTrainedModel

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.files import PREFIX, files_in, read_record, write_whole
from hf_zeroshot.common.sources import resolve
from hf_zeroshot.common.stored import (
    CARD,
    MODEL_FILES,
    RECIPE_FILE,
    STAGING,
    TRAINING_LOG,
    UNFINISHED,
    WEIGHT_FILES,
    checkpoints_in,
    discard,
    is_ours,
    model_identity,
    newest_whole_checkpoint,
    run_files,
    unrecorded_run_files,
)
from hf_zeroshot.data.entries import Entries, StoredEntry
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.evaluation.records import TrainingLog
from hf_zeroshot.evaluation.results_file import BASELINE_FOLDER, evaluation_files
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.saving import save_model, update_metadata
from hf_zeroshot.recipe.files import dump_recipe, load_recipe, parse_recipe, recipe_from_text, stated_keys, upgrade
from hf_zeroshot.recipe.schema import FORMAT, SCORED_SPLITS, SPLITS, Entry, Recipe, training_settings, weight_settings
from hf_zeroshot.runs.arguments import resolved, with_every_default, with_stock_defaults
from hf_zeroshot.training_args import ZeroShotTrainingArguments

logger = logging.getLogger(__name__)

SETTING = "training.output_dir"
_INPUTS = f"{PREFIX}inputs.json"
_WAY_OUT = f"Choose another {SETTING}, or pass --overwrite to replace that run."
# These may differ when a run is resumed, since the content behind them is compared.
_PLACES = re.compile(
    r"data\.root|data\.\w+\.\d+\.(files\.|table)|model\.name_or_path|training\.(continue_from|teacher)$"
)
_ROWS_AT_ONCE = 10_000
_STREAMED_ROWS = 10_000


class Content(BaseModel):
    """One input: where it was read from, for messages, and a hash of what it held."""

    origin: str
    digest: str


class RunInputs(BaseModel):
    """What a run began with. It is stored in the run's folder."""

    format: int = 1
    recipe: str  # resolved, as YAML
    chosen: dict[str, Any] = {}  # the values in it that the user's recipe left open
    method: str | None = None  # the user's `training.method`: empty for none, and None in a record of 0.3
    recipe_format: int = 1  # the one whose defaults the user's recipe had when the run began
    processes: int
    contents: dict[str, Content]  # of each piece of data and each file of a model, by its role

    def changes(self, processes: int, contents: dict[str, Content]) -> list[str]:
        """Lists in words what differs now, apart from the recipe's settings."""
        changes = []
        if processes != self.processes:
            changes.append(f"the number of processes (was {self.processes}, is {processes})")
        for role, content in self.contents.items():
            now = contents.get(role)
            # A run no longer needs the checkpoint that it continued from, which its own run may have dropped.
            if now is None and role.startswith("training.continue_from"):
                continue
            if now is None or now.digest != content.digest:
                changes.append(f"{role} ({(now or content).origin})")
        return changes


def _input_contents(recipe: Recipe, entries: Entries) -> dict[str, Content]:
    """Hashes the data and the models that a recipe reads. The models must have been downloaded."""
    contents = {}
    for split in SPLITS:
        for index, (entry, source) in enumerate(zip(getattr(recipe.data, split), entries.sources(split), strict=True)):
            paths = _entry_paths(entry, recipe.data.root)
            if split == "train" and recipe.data.streaming:
                # A stream is never read whole.
                start = [*islice(source.rows(), _STREAMED_ROWS)], [path.stat().st_size for path in paths]
                digest = xxhash.xxh3_128_hexdigest(repr(start).encode())
            else:
                digest = _text_digest(entries.stored(split)[index])
            contents[f"data.{split}.{index}"] = Content(origin=", ".join(map(str, paths)) or source.name, digest=digest)
    for role, name in _starting_points(recipe).items():
        for file, digest in model_identity(name).items():
            contents[f"{role}'s {file}"] = Content(origin=name, digest=digest)
    return contents


def _starting_points(recipe: Recipe) -> dict[str, str]:
    """Returns the models that the recipe reads, by the setting that names each."""
    named = {f"training.{key}": recipe.training.get(key) for key in ("continue_from", "teacher")}
    named["model.name_or_path"] = recipe.model.name_or_path
    return {role: str(name) for role, name in named.items() if name}


def _entry_paths(entry: Entry, root: str) -> list[Path]:
    """Returns the entry's local files."""
    return [path for name in entry.file_names if (path := Path(resolve(name, root))).is_file()]


def _text_digest(stored: StoredEntry) -> str:
    """Hashes the sentences that the entry gives, so that other line ends, or rows outside `lines`, are no change."""
    hasher, rows = xxhash.xxh3_128(), stored.rows()
    for language in stored.languages:
        hasher.update(f"{language} {len(rows)}\n".encode())
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            hasher.update("\n".join([*stored.original(language, rows[start : start + _ROWS_AT_ONCE]), ""]).encode())
    return hasher.hexdigest()


class RunFolder:
    """Reads and writes the run in `training.output_dir`. Whoever calls a method that writes holds the folder's lock.

    A finished model stays, with its recipe, scores and card, until `save_model` has another to put in its place.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._files = run_files(self.path)

    @property
    def is_run(self) -> bool:
        """Tells whether `train` has begun here."""
        marks = (self.path / UNFINISHED, self._files.record_path)
        return any(mark.exists() for mark in marks) or bool(unrecorded_run_files(self.path))

    @property
    def _has_model(self) -> bool:
        return bool(files_in(self.path, *WEIGHT_FILES))

    def _inputs(self) -> RunInputs | None:
        return read_record(self.path / _INPUTS, RunInputs)

    def was_stopped_in(self, recipe: Recipe, processes: int) -> bool:
        """Tells whether this is an unfinished run of the same recipe and inputs, with a checkpoint to go on from."""
        inputs = self._inputs()
        if not (inputs and (self.path / UNFINISHED).exists() and newest_whole_checkpoint(self.path)):
            return False
        if self._other_settings(recipe):
            return False
        recipe = self.as_begun(recipe)
        # A model that is yet to be downloaded again has not changed.
        return not inputs.changes(processes, inputs.contents | _input_contents(recipe, TrainingData(recipe).entries))

    def checkpoint_to_resume(self, recipe: Recipe, overwrite: bool) -> Path | None:
        """Returns None for a new start. Refuses a folder that this recipe can neither resume nor start in."""
        checkpoints = checkpoints_in(self.path)
        names = files_in(self.path, *MODEL_FILES, TRAINING_LOG)
        if not self.is_run:
            others = files_in(self.path, RECIPE_FILE, CARD, "results.json", "report.html")
            if taken := [*names, *others, *(path.name for path in checkpoints)]:
                raise UsageError(
                    f"{self.path} is not a run's folder, and a run would replace its {taken[0]}. "
                    f"Choose another {SETTING}."
                )
            return None
        is_unfinished = (self.path / UNFINISHED).exists()
        resuming = bool(checkpoints) and not overwrite and (is_unfinished or not self._has_model)
        if overwrite:
            self._refuse_deleting(recipe, checkpoints)
        elif resuming and (changes := self._other_settings(recipe)):
            raise UsageError(
                f"{self.path} holds an unfinished run of a different recipe: {changes[0]}. "
                f"Put that back to resume. {_WAY_OUT}"
            )
        elif not resuming and (self._has_model or not is_unfinished):
            raise UsageError(f"{self.path} holds a finished run. {_WAY_OUT}")
        if overwrite:
            names.append(CARD)
        if not self._has_users_copy_of(recipe):
            names.append(RECIPE_FILE)
        self._files.refuse_replacing(names, SETTING)
        if not resuming:
            return None
        if whole := newest_whole_checkpoint(self.path):
            return whole
        raise UsageError(f"Can't resume: no checkpoint in {self.path} is whole. {_WAY_OUT}")

    def as_begun(self, recipe: Recipe) -> Recipe:
        """Gives the settings that a recipe leaves open the values that they had when this run began.

        So a resumed run chooses nothing anew, on another machine or under a later version with other defaults.
        """
        if not self.is_run:
            return recipe
        inputs = self._inputs()
        if recipe.format is None:
            recipe = parse_recipe(upgrade(stated_keys(recipe), inputs.recipe_format if inputs else 1), recipe.name)
        chosen = inputs.chosen if inputs else {}
        if inputs and inputs.method not in (None, training_settings(recipe).get("method", "")):
            # The method was added or removed, so what it would choose has to be compared too.
            decoding = {key: value for key, value in chosen.items() if key.startswith("decoding.")}
            return resolved(recipe, decoding) if inputs.method else recipe
        return resolved(recipe, chosen)

    def _has_users_copy_of(self, recipe: Recipe) -> bool:
        """Tells whether the user has edited the run's own recipe and trains from it. Then it stays."""
        with suppress(UsageError):
            is_users = self._files.obstacle(RECIPE_FILE)
            return bool(is_users) and not _changed(load_recipe(self.path / RECIPE_FILE), recipe)
        return False

    def _other_settings(self, recipe: Recipe) -> list[str]:
        """Lists in words the settings that differ from those that this run began with."""
        inputs, changes = self._inputs(), []
        before = recipe_from_text(inputs.recipe, _INPUTS) if inputs else load_recipe(self.path / RECIPE_FILE)
        by_content = inputs is not None and not recipe.data.streaming
        for key, (old, new) in _changed(before, self.as_begun(recipe)).items():
            if not (by_content and _PLACES.match(key) and old and new):
                old, new = ("not set" if value is None else value for value in (old, new))
                changes.append(f"{key} was {old}, and is now {new}")
        return changes

    def _refuse_deleting(self, recipe: Recipe, checkpoints: list[Path]) -> None:
        """Refuses an `--overwrite` that would delete what the new run reads, or that can't clear the checkpoints."""
        models = [*_starting_points(recipe).values(), recipe.training.get("resume_from_checkpoint")]
        needed = [Path(name) for name in models if isinstance(name, str)]
        needed += [path for entry in recipe.data.entries for path in _entry_paths(entry, recipe.data.root)]
        scored = [self.path, self.path / BASELINE_FOLDER, *_later_evaluations(self.path, *checkpoints)]
        doomed = {(folder / name).resolve() for folder in scored for name in evaluation_files(folder).owned()}
        doomed |= {path.resolve() for path in (self.path, *checkpoints)}
        for path in needed:
            if path.resolve() in doomed:
                raise UsageError(f"--overwrite would delete {path}, which this run reads. Choose another {SETTING}.")
        if foreign := [path for path in checkpoints if not is_ours(path)]:
            raise UsageError(
                f"{foreign[0]} is a link or another trainer's, so --overwrite leaves it, and the new run would "
                f"take it for its own. Move it away, or choose another {SETTING}."
            )

    def _refuse_other_inputs(self, inputs: RunInputs, before: RunInputs | None, checkpoint: Path) -> None:
        if before is None:
            logger.warning(f"{checkpoint} has no record of its data, so a change to that would go unnoticed.")
        elif changes := before.changes(inputs.processes, inputs.contents):
            is_here = checkpoint.parent.resolve() == self.path.resolve()
            raise UsageError(
                f"Can't resume from {checkpoint}. Changed since that run began: {'; '.join(changes[:5])}. Put that "
                f"back, or train on with the change in another {SETTING}, with training.continue_from={checkpoint}."
                + (" --overwrite starts that run again." if is_here else "")
            )

    def begin(
        self,
        recipe: Recipe,
        args: ZeroShotTrainingArguments,
        chosen: dict[str, Any],
        data: TrainingData,
        resumed: Path | None,
    ) -> None:
        """Records what the run starts from, and deletes the checkpoints that it can't use.

        First it refuses to resume with other data, another starting model or another number of processes.

        Args:
            recipe: The resolved recipe.
            args: Those of the user's recipe.
            chosen: The values that the user's recipe left open.
            resumed: The checkpoint to go on from, which may be another run's.
        """
        inputs = RunInputs(
            recipe=dump_recipe(with_stock_defaults(recipe)),
            method=args.method or "",
            chosen=chosen,
            recipe_format=FORMAT,
            processes=args.world_size,
            contents=_input_contents(recipe, data.entries),
        )
        if resumed:
            begun = RunFolder(resumed.parent)
            before = begun._inputs()
            self._refuse_other_inputs(inputs, before, resumed)
            if before:
                inputs.chosen, inputs.method = before.chosen | chosen, before.method
                inputs.recipe_format = before.recipe_format
            elif begun.is_run:
                inputs.recipe_format = 1  # Only the releases of that format kept no record.
        checkpoints = checkpoints_in(self.path)
        (self.path / UNFINISHED).touch()
        # Any after the resumed one are damaged, and would be averaged or counted among those to keep.
        for checkpoint in checkpoints[checkpoints.index(resumed) + 1 :] if resumed in checkpoints else checkpoints:
            self._delete_evaluations(_later_evaluations(checkpoint))
            discard(checkpoint)
        if not self._has_model:
            with self._files.staging() as staged:
                self._stage_origin(staged, inputs.recipe, data)
        write_whole(self.path / _INPUTS, inputs.model_dump_json(indent=1))

    def _stage_origin(self, staged: Path, recipe_text: str, data: TrainingData) -> None:
        """Writes the recipe, and what the data held, which a later update has to know."""
        data.write_history(staged)
        if not self._files.obstacle(RECIPE_FILE):
            (staged / RECIPE_FILE).write_text(recipe_text, encoding="utf-8")

    def save_model(
        self, model: PreTrainedModel, family: Family, recipe: Recipe, data: TrainingData, log: TrainingLog
    ) -> None:
        """Puts the trained model in place of any earlier one, whose scores and card go with it."""
        with self._files.staging(outdated=lambda _: True) as staged:
            save_model(model, family.tokenizer, staged)
            self._stage_origin(staged, dump_recipe(with_stock_defaults(recipe)), data)
            (staged / TRAINING_LOG).write_text(json.dumps(log, allow_nan=False), encoding="utf-8")
        baseline = [] if recipe.evaluation.baseline or recipe.data.retain else [self.path / BASELINE_FOLDER]
        self._delete_evaluations([self.path, *baseline, *_later_evaluations(self.path)])

    def store_verdict(self, **metadata: Any) -> None:
        """Stores in the saved model what scoring found, such as the routes that `--via auto` takes."""
        with self._files.staging() as staged:
            shutil.copy(self.path / "config.json", staged)
            update_metadata(staged, **metadata)

    def _delete_evaluations(self, folders: list[Path]) -> None:
        for folder in folders:
            files = evaluation_files(folder)
            is_linked = folder.resolve() != self.path.resolve() / folder.relative_to(self.path)
            if not is_linked and files.record_path.exists():
                files.delete()
                files.record_path.unlink()
                with suppress(OSError):
                    os.removedirs(folder)  # It stops at the first folder that is not empty.

    def finish(self, card: str) -> None:
        """Writes the model card and marks the run as finished. From here on, the same command is refused."""
        if self._files.obstacle(CARD):
            logger.warning(f"{self.path / CARD} is yours, so it stays and no model card is written.")
        else:
            with self._files.staging() as staged:
                (staged / CARD).write_text(card, encoding="utf-8")
        shutil.rmtree(self.path / STAGING, ignore_errors=True)
        (self.path / UNFINISHED).unlink()


def _later_evaluations(*models: Path) -> list[Path]:
    """Lists the folders that `evaluate` writes by default for these models, innermost first."""
    scored = [model / "eval" / split for model in models for split in SCORED_SPLITS]
    return [*(folder / BASELINE_FOLDER for folder in scored), *scored]


def _changed(before: Recipe, now: Recipe) -> dict[str, tuple[object, object]]:
    old, new = (weight_settings(with_every_default(recipe)) for recipe in (before, now))
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}
