"""Deciding what to do with `output_dir`: start, resume, or refuse."""

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from hf_zeroshot.recipe import Recipe, load_recipe
from hf_zeroshot.recipe.files import recipe_from_text
from hf_zeroshot.runs.run_inputs import RunInputs, entry_paths, starting_points
from hf_zeroshot.runs.scoring.evaluation_folder import evaluation_files
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.storage import released
from hf_zeroshot.storage.checkpoint_files import STAGING, checkpoints_in, discard, is_ours, newest_whole_checkpoint
from hf_zeroshot.storage.written_files import PREFIX, WrittenFiles, files_in, write_whole

logger = logging.getLogger(__name__)

RECIPE_FILE = "recipe.yaml"
TRAINING_LOG = "training_log.json"
SETTING = "training.output_dir"
_CARD = "README.md"
_INPUTS = f"{PREFIX}inputs.json"
# Present from the start of a run until its last file is written.
_UNFINISHED = ".unfinished"
_WAY_OUT = f"Choose another {SETTING}, or pass --overwrite to delete that run."
# These may differ when a run is resumed, since they don't change the weights.
_FREE_SETTINGS = re.compile(
    r"name$|format|decoding|data\.workers|evaluation\.(baseline|representation_)"
    r"|training\.(output_dir|hub_|push_to_hub|log|report_to|run_name|disable_tqdm|save_|resume_)"
)
# These may too, where the content behind them is compared.
_PLACES = re.compile(
    r"data\.root|data\.\w+\.\d+\.(files\.|table)|model\.name_or_path|training\.(continue_from|teacher)$"
)


class RunFolder:
    """A run's folder. Only `begin`, `write_card` and `finish` write, and their caller holds the folder's lock.

    Args:
        path: The recipe's `training.output_dir`.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.files = WrittenFiles(self.path, "run", released.run_files)

    @property
    def is_run(self) -> bool:
        """Whether `train` has begun here."""
        marks = (self.path / _UNFINISHED, self.files.record_path)
        return any(mark.exists() for mark in marks) or bool(released.run_files(self.path))

    def checkpoint_to_resume(self, recipe: Recipe, overwrite: bool) -> Path | None:
        """None for a new start. Refuses a folder that this recipe can neither resume nor start in."""
        if not self.is_run:
            taken = [*self._final_names(), *files_in(self.path, RECIPE_FILE, _CARD, "results.json", "report.html")]
            if taken := [*taken, *(path.name for path in checkpoints_in(self.path))]:
                raise UsageError(
                    f"{self.path} is not a run's folder, and a run would replace its {taken[0]}. "
                    f"Choose another {SETTING}."
                )
            return None
        checkpoints = checkpoints_in(self.path)
        if overwrite:
            self._refuse_deleting_inputs(recipe)
            if foreign := [path for path in checkpoints if not is_ours(path)]:
                raise UsageError(
                    f"{foreign[0]} is a link or another trainer's, so --overwrite leaves it, and the new run would "
                    f"take it for its own. Move it away, or choose another {SETTING}."
                )
        elif not (self.path / _UNFINISHED).exists() and (
            files_in(self.path, *released.WEIGHT_FILES) or not checkpoints
        ):
            raise UsageError(f"{self.path} holds a finished run. {_WAY_OUT}")
        resuming = bool(checkpoints) and not overwrite
        if resuming:
            self._refuse_other_settings(recipe)
        names = [*self._final_names(), *[_CARD] * overwrite, *[RECIPE_FILE] * (not self._has_users_copy_of(recipe))]
        self.files.refuse_replacing(names, SETTING)
        if not resuming:
            return None
        if whole := newest_whole_checkpoint(self.path):
            return whole
        raise UsageError(f"Can't resume: no checkpoint in {self.path} is whole. {_WAY_OUT}")

    def _final_names(self) -> list[str]:
        """What is here already, of the files that saving any model might write or loading it might read."""
        patterns = (*released.MODEL_FILES, "chat_template.jinja", TRAINING_LOG)
        return sorted(path.name for pattern in patterns for path in self.path.glob(pattern))

    def _has_users_copy_of(self, recipe: Recipe) -> bool:
        """A user may edit the run's own recipe and train from it. Then it needs no replacing."""
        with suppress(UsageError):
            return bool(self.files.obstacle(RECIPE_FILE)) and not _changed(load_recipe(self.path / RECIPE_FILE), recipe)
        return False

    def _refuse_other_settings(self, recipe: Recipe) -> None:
        inputs = _recorded_inputs(self.path)
        before = recipe_from_text(inputs.recipe, _INPUTS) if inputs else load_recipe(self.path / RECIPE_FILE)
        by_content = inputs is not None and not recipe.data.streaming
        for key, (old, new) in _changed(before, recipe).items():
            if not (by_content and _PLACES.match(key) and old and new):
                raise UsageError(
                    f"{self.path} holds an unfinished run of a different recipe: {key} was {old}, and is now {new}. "
                    f"Put that back to resume. {_WAY_OUT}"
                )

    def refuse_other_inputs(self, inputs: RunInputs, checkpoint: Path) -> None:
        """Holds the data, the starting model and the processes to those of the run that wrote the checkpoint."""
        before = _recorded_inputs(checkpoint.parent)
        if before is None:
            logger.warning(f"{checkpoint} has no record of its data, so a change to that would go unnoticed.")
        elif changes := inputs.changes_since(before):
            is_here = checkpoint.parent.resolve() == self.path.resolve()
            raise UsageError(
                f"Can't resume from {checkpoint}. Changed since that run began: {'; '.join(changes[:5])}. Put that "
                f"back, or train on with the change in another {SETTING}, with training.continue_from={checkpoint}."
                + " --overwrite deletes that run and starts again."
                * is_here
            )

    def _evaluation_folders(self) -> list[Path]:
        """Those inside the run that `train` and `evaluate` write by default, innermost first."""
        inside = self.path.resolve()
        models = [inside, *(path for path in inside.glob("checkpoint-*") if path.name.partition("-")[2].isdecimal())]
        scored = [model / "eval" / split for model in models for split in ("test", "validation")]
        found = [*(folder / "baseline" for folder in (inside, *scored)), *scored]
        return [path for path in found if path.is_dir() and path.resolve() == path]

    def _refuse_deleting_inputs(self, recipe: Recipe) -> None:
        data = recipe.data
        entries = (*data.train, *data.validation, *data.test, *data.monolingual)
        models = [*starting_points(recipe).values(), recipe.training.get("resume_from_checkpoint")]
        needed = [Path(name) for name in models if isinstance(name, str)]
        needed += [path for entry in entries for path in entry_paths(entry, data.root)]
        scored = map(evaluation_files, (self.path, *self._evaluation_folders()))
        doomed = {(files.folder / name).resolve() for files in scored for name in files.owned()}
        doomed |= {path.resolve() for path in (self.path, *checkpoints_in(self.path))}
        for path in needed:
            if path.resolve() in doomed:
                raise UsageError(f"--overwrite would delete {path}, which this run reads. Choose another {SETTING}.")

    def begin(self, recipe: Recipe, inputs: RunInputs, resumed: Path | None, overwrite: bool) -> None:
        """Clears away what this run replaces, and records what it starts from."""
        keeps_recipe, checkpoints = self._has_users_copy_of(recipe), checkpoints_in(self.path)
        (self.path / _UNFINISHED).touch()
        if overwrite:
            self._delete_evaluations()
        # Any after the resumed one are damaged, and would be averaged or counted among those to keep.
        for checkpoint in checkpoints[checkpoints.index(resumed) + 1 :] if resumed in checkpoints else checkpoints:
            discard(checkpoint)
        if overwrite:
            self.files.delete()
        with self.files.staging() as staged:
            if not keeps_recipe:
                (staged / RECIPE_FILE).write_text(inputs.recipe, encoding="utf-8")
        write_whole(self.path / _INPUTS, inputs.model_dump_json(indent=1))

    def _delete_evaluations(self) -> None:
        evaluation_files(self.path).delete()
        for files in map(evaluation_files, self._evaluation_folders()):
            if files.owned():
                files.delete()
                if list(files.folder.iterdir()) == [files.record_path]:
                    files.record_path.unlink()
                    # It stops at the run's folder, which is not empty.
                    with suppress(OSError):
                        for folder in (files.folder, *files.folder.parents):
                            folder.rmdir()

    def write_card(self, card: str) -> None:
        """Unless the user has written one while the run was under way."""
        if self.files.obstacle(_CARD):
            logger.warning(f"{self.path / _CARD} is yours, so it stays and no model card is written.")
            return
        with self.files.staging() as staged:
            (staged / _CARD).write_text(card, encoding="utf-8")

    def finish(self) -> None:
        """From here on, the same command is refused and not resumed."""
        shutil.rmtree(self.path / STAGING, ignore_errors=True)
        (self.path / _UNFINISHED).unlink()


def _recorded_inputs(run: Path) -> RunInputs | None:
    try:
        return RunInputs.model_validate_json((run / _INPUTS).read_bytes())
    except (FileNotFoundError, ValidationError):
        return None


def _changed(before: Recipe, now: Recipe) -> dict[str, tuple[object, object]]:
    old, new = (dict(_flat(recipe.model_dump(mode="json"))) for recipe in (before, now))
    return {
        key: (old.get(key), new.get(key))
        for key in old | new
        if old.get(key) != new.get(key) and not _FREE_SETTINGS.match(key)
    }


def _flat(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flat(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value
