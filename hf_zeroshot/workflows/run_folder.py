"""Deciding what to do with `output_dir`: start, resume, or refuse."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_zeroshot.errors import UsageError
from hf_zeroshot.models.files import MODEL_FILES
from hf_zeroshot.recipe import Recipe, dump_recipe, load_recipe
from hf_zeroshot.training.checkpoint_files import STAGING, checkpoints_in, missing_part

RECIPE_FILE = "recipe.yaml"
TRAINING_LOG = "training_log.json"
# Present from the start of a run until its last file is written.
_UNFINISHED = ".unfinished"
_RUN_FILES = (
    *MODEL_FILES,
    *(RECIPE_FILE, TRAINING_LOG, STAGING, "README.md", "results.json", "report.html", "training_args.bin"),
    *("checkpoint-[0-9]*", "translations", "references", "sources", "baseline", "eval"),
)
# These may differ when a run is resumed, since they don't change the weights.
_FREE_SETTINGS = (
    "training.output_dir",
    "training.hub_",
    "training.push_to_hub",
    "training.log",
    "training.report_to",
    "training.disable_tqdm",
    "training.save_",
    "training.resume_",
    "data.workers",
    "name",
)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def _own_files(self) -> list[Path]:
        return sorted({path for pattern in _RUN_FILES for path in self.path.glob(pattern)})

    def checkpoint_to_resume(self, recipe: Recipe, overwrite: bool) -> Path | None:
        """Reads only."""
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"training.output_dir is {self.path}, which is a file. Name a folder.")
        is_run = (self.path / _UNFINISHED).exists() or (self.path / TRAINING_LOG).exists()
        if self._own_files() and not is_run:
            raise UsageError(
                f"{self.path} is not a run's folder, and a run would replace its {self._own_files()[0].name}. "
                "Choose another training.output_dir."
            )
        if overwrite or not is_run:
            return None
        way_out = "Choose another training.output_dir, or pass --overwrite to delete that run."
        if not (self.path / _UNFINISHED).exists() and any(self.path.glob("model*.safetensors")):
            raise UsageError(f"{self.path} holds a finished run. {way_out}")
        if not checkpoints_in(self.path):
            return None
        before, now = (
            dict(_flat(own.model_dump(mode="json"))) for own in (load_recipe(self.path / RECIPE_FILE), recipe)
        )
        changed = [
            key for key in before | now if before.get(key) != now.get(key) and not key.startswith(_FREE_SETTINGS)
        ]
        if changed:
            raise UsageError(
                f"{self.path} holds an unfinished run of a different recipe: {changed[0]} was "
                f"{before.get(changed[0])}, and is now {now.get(changed[0])}. Use its {RECIPE_FILE} to resume. "
                f"{way_out}"
            )
        whole = [path for path in checkpoints_in(self.path) if not missing_part(path)]
        if not whole:
            last = checkpoints_in(self.path)[-1]
            raise UsageError(f"Can't resume: {last} has no {missing_part(last)}. {way_out}")
        return whole[-1]

    def refuse_deleting(self, *inputs: str | None) -> None:
        for needed in (Path(name).resolve() for name in inputs if name):
            if needed == self.path.resolve() or any(needed.is_relative_to(own.resolve()) for own in self._own_files()):
                raise UsageError(
                    f"--overwrite would delete {needed}, which this run starts from. Choose another output_dir."
                )

    def begin(self, recipe: Recipe, overwrite: bool) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / _UNFINISHED).touch()
        except OSError as error:
            raise UsageError(
                f"Can't write to {self.path}: {error.strerror}. Choose another training.output_dir."
            ) from None
        for path in self._own_files() if overwrite else ():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        scratch = self.path / f".{RECIPE_FILE}"
        scratch.write_text(dump_recipe(recipe), encoding="utf-8")
        scratch.replace(self.path / RECIPE_FILE)

    def finish(self) -> None:
        shutil.rmtree(self.path / STAGING, ignore_errors=True)
        (self.path / _UNFINISHED).unlink()


def _flat(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flat(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value
