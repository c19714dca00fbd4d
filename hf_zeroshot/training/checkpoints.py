"""Writes checkpoints that are whole or absent, whenever the process dies, and finds the one to resume."""

import copy
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypedDict

from accelerate import Accelerator
from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from hf_zeroshot.runtime.errors import UsageError, reporting_failed_write
from hf_zeroshot.storage import checkpoint_files as files
from hf_zeroshot.synthetic.pool import SavedPool
from hf_zeroshot.training_args import ZeroShotTrainingArguments


class SavedState(TypedDict, total=False):
    """Holds what the trainer's parts keep in a checkpoint."""

    seconds: float
    synthetic: SavedPool
    retention: SavedPool
    formality: SavedPool
    first_marked_step: int
    rows_read: list[int]
    first_loss: float
    scheduled: list[int]


def without_secrets(args: ZeroShotTrainingArguments) -> ZeroShotTrainingArguments:
    """Returns a copy that is fit to be pickled beside the model."""
    args = copy.copy(args)
    args.hub_token = None
    # A function given in Python may not be picklable.
    args.extra_losses = args.extra_losses and json.loads(json.dumps(args.extra_losses, default=repr))
    return args


class Checkpoints:
    """Keeps track of one call of `train`: the checkpoint that it starts from, and those that it writes."""

    def __init__(self, args: ZeroShotTrainingArguments, resume: str | bool | None = None) -> None:
        self._args = args
        self._limit = args.save_total_limit
        self._run = Path(args.output_dir)
        resumed = files.newest_whole_checkpoint(self._run) if resume is True else resume
        if resume is True and not (resumed or args.continue_from):
            raise UsageError(f"{args.output_dir} has no whole checkpoint to resume from. Train without resuming.")
        self.continues_another_run = not resumed and bool(args.continue_from)
        self.start = Path(named) if (named := resumed or args.continue_from) else None
        if self.start:
            files.refuse_partial(self.start)
        self.saved = self._saved_state()
        # The steps that this run has saved on its schedule. A folder may also hold a signal's, or another run's.
        self._scheduled = [] if self.continues_another_run else self.saved.get("scheduled", self._steps_so_far())

    @property
    def start_step(self) -> int:
        """Counts the steps that were done before this call. The folder's name may not say, as users rename them."""
        return TrainerState.load_from_json(str(self.start / TRAINER_STATE_NAME)).global_step if self.start else 0

    def _steps_so_far(self) -> list[int]:
        """Stands in for the schedule, with a checkpoint that does not list it."""
        found = [path.resolve() for path in files.checkpoints_in(self._run) if files.is_ours(path)]
        count = found.index(self.start.resolve()) + 1 if self.start and self.start.resolve() in found else 0
        return [files.step_of(path) for path in found[:count]]

    def _saved_state(self) -> SavedState:
        if not (self.start and (self.start / files.STATE_FILE).is_file()):
            return {}
        state = json.loads((self.start / files.STATE_FILE).read_bytes())
        if state["format"] > files.STATE_FORMAT:
            raise UsageError(f"{self.start} is from a newer hf-zeroshot. Upgrade to go on from it.")
        if self.continues_another_run:
            state = {key: state[key] for key in ("seconds", "rows_read", "first_marked_step") if key in state}
        return state

    def save(
        self,
        stock_save: Callable[[ZeroShotTrainingArguments], None],
        save_parts: Callable[[Path], Mapping[str, object]],
        state: TrainerState,
        accelerator: Accelerator,
        is_extra: bool,
    ) -> None:
        """Lets the stock trainer write to a staging folder, and renames that into place. Every process must call it.

        An extra checkpoint, which a signal asked for, is neither averaged nor allowed to push out one that will be.
        So a run that was stopped ends with the weights of one that was not.
        """
        if not is_extra:
            self._scheduled = sorted({*self._scheduled, state.global_step})
        output_dir, name = Path(self._args.output_dir), f"checkpoint-{state.global_step}"
        staging, staging_args = output_dir / files.STAGING, copy.copy(self._args)
        # Checkpoints stay local, and `publish` rotates them.
        staging_args.output_dir, staging_args.push_to_hub, staging_args.save_total_limit = str(staging), False, None
        if self._args.should_save:
            shutil.rmtree(staging, ignore_errors=True)
        accelerator.wait_for_everyone()
        with reporting_failed_write(str(output_dir / name), staging):
            stock_save(staging_args)
            accelerator.wait_for_everyone()
            # A trial of a hyperparameter search has a folder of its own.
            staged = next(staging.rglob(name), staging / name)
            self._run = output_dir / staged.parent.relative_to(staging)
            if state.best_global_step == state.global_step:
                state.best_model_checkpoint = str(self._run / name)
            accelerator.wait_for_everyone()
            if self._args.should_save:
                state.save_to_json(str(staged / TRAINER_STATE_NAME))
                saved = {"format": files.STATE_FORMAT, "scheduled": self._scheduled, **save_parts(staged)}
                (staged / files.STATE_FILE).write_text(json.dumps(saved), encoding="utf-8")
                self._run.mkdir(parents=True, exist_ok=True)
                kept = [Path(path).name for path in (*self.to_average(), state.best_model_checkpoint) if path]
                files.publish(staged, self._run, self._limit, kept)
                shutil.rmtree(staging, ignore_errors=True)
        accelerator.wait_for_everyone()

    def to_average(self) -> list[Path]:
        """Returns the checkpoints that `average_checkpoints` asks for, if the run were to end now."""
        count = self._args.average_checkpoints
        return [self._run / f"checkpoint-{step}" for step in self._scheduled[-count:]] if count else []
