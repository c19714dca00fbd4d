"""Checkpoints that are whole or absent, whenever the process dies."""

import copy
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

import torch
from accelerate import Accelerator
from safetensors.torch import load_file
from transformers import PreTrainedModel, TrainerState

from hf_zeroshot.runtime.errors import RunError, UsageError
from hf_zeroshot.storage import checkpoint_files as files
from hf_zeroshot.synthetic.pool import SavedPool
from hf_zeroshot.training.sharding import set_whole_weights
from hf_zeroshot.training_args import ZeroShotTrainingArguments


class SavedState(TypedDict, total=False):
    """What the trainer's parts keep in a checkpoint."""

    seconds: float
    synthetic: SavedPool
    retention: SavedPool
    rows_read: list[int]


def without_secrets(args: ZeroShotTrainingArguments) -> ZeroShotTrainingArguments:
    """A copy that is fit to be pickled beside the model."""
    args = copy.copy(args)
    args.hub_token = None
    # A function given in Python may not be picklable.
    args.extra_losses = args.extra_losses and json.loads(json.dumps(args.extra_losses, default=repr))
    return args


class Checkpoints:
    """Those of one call of `train`: the one that it starts from, and those that it writes."""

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

    def _saved_state(self) -> SavedState:
        if not (self.start and (self.start / files.STATE_FILE).is_file()):
            return {}
        state = json.loads((self.start / files.STATE_FILE).read_bytes())
        if state["format"] > files.STATE_FORMAT:
            raise UsageError(f"{self.start} is from a newer hf-zeroshot. Upgrade to go on from it.")
        if self.continues_another_run:
            state.pop("synthetic", None)
            state.pop("retention", None)
        return state

    def save(
        self,
        stock_save: Callable[[ZeroShotTrainingArguments], None],
        save_parts: Callable[[Path], SavedState],
        state: TrainerState,
        accelerator: Accelerator,
    ) -> None:
        """The stock trainer writes to a staging folder, which is renamed into place. Every process must call it."""
        output_dir, name = Path(self._args.output_dir), f"checkpoint-{state.global_step}"
        staging, staging_args = output_dir / files.STAGING, copy.copy(self._args)
        # Checkpoints stay local, and `publish` rotates them.
        staging_args.output_dir, staging_args.push_to_hub, staging_args.save_total_limit = str(staging), False, None
        if self._args.should_save:
            shutil.rmtree(staging, ignore_errors=True)
        accelerator.wait_for_everyone()
        with files.reporting_failed_write(str(output_dir / name), staging):
            stock_save(staging_args)
            accelerator.wait_for_everyone()
            # A trial of a hyperparameter search has a folder of its own.
            staged = next(staging.rglob(name), staging / name)
            self._run = output_dir / staged.parent.relative_to(staging)
            if state.best_global_step == state.global_step:
                state.best_model_checkpoint = str(self._run / name)
            accelerator.wait_for_everyone()
            if self._args.should_save:
                state.save_to_json(str(staged / "trainer_state.json"))
                saved = {"format": files.STATE_FORMAT, **save_parts(staged)}
                (staged / files.STATE_FILE).write_text(json.dumps(saved), encoding="utf-8")
                self._run.mkdir(parents=True, exist_ok=True)
                files.publish(staged, self._run, self._limit, state.best_model_checkpoint)
                shutil.rmtree(staging, ignore_errors=True)
        accelerator.wait_for_everyone()

    def average_into(self, model: PreTrainedModel, count: int, is_sharded: bool) -> None:
        """Gives the model the mean weights of the last checkpoints."""
        is_adapter = hasattr(model, "get_base_model")
        pattern = "adapter_model.safetensors" if is_adapter else "model*.safetensors"
        chosen = list(filter(files.is_ours, files.checkpoints_in(self._run)))[-count:]
        mean: dict[str, torch.Tensor] = {}
        for file in (file for checkpoint in chosen for file in checkpoint.glob(pattern)):
            for name, weight in load_file(file).items():
                mean[name] = weight.float() / len(chosen) + mean.get(name, 0)
        if not mean:
            raise RunError("The checkpoints hold no whole model to average. Unset average_checkpoints and run again.")
        if is_adapter:
            from peft import set_peft_model_state_dict

            set_peft_model_state_dict(model, mean)
        elif is_sharded:
            set_whole_weights(model, mean)
        else:
            model.load_state_dict(mean, strict=False)
