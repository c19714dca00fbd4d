"""Checkpoints that are whole or absent, whenever the process dies."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import Seq2SeqTrainer

from hf_zeroshot.errors import RunError, UsageError
from hf_zeroshot.training.checkpoint_files import (
    STAGING,
    STATE_FILE,
    STATE_FORMAT,
    checkpoints_in,
    publish,
    reporting_failed_write,
)
from hf_zeroshot.training.sharding import set_whole_weights


def mean_weights(checkpoints: list[Path]) -> dict[str, torch.Tensor]:
    total: dict[str, torch.Tensor] = {}
    for checkpoint in checkpoints:
        for file in checkpoint.glob("model*.safetensors"):
            for name, weight in load_file(file).items():
                total[name] = weight.float() / len(checkpoints) + total.get(name, 0)
    if not total:
        raise RunError("The checkpoints hold no whole model to average. Unset average_checkpoints and run again.")
    return total


class CheckpointingTrainer(Seq2SeqTrainer):
    """Writes each checkpoint to a staging folder and renames it into place, and keeps secrets out of it."""

    args: Any
    _staging: Path | None = None
    _continuing = False

    def _own_state(self) -> dict[str, Any]:
        raise NotImplementedError

    def _save_own_files(self, checkpoint: Path) -> None:
        raise NotImplementedError

    def _read_own_state(self, checkpoint: Path) -> dict[str, Any]:
        if not (checkpoint / STATE_FILE).is_file():
            return {}
        state = json.loads((checkpoint / STATE_FILE).read_text(encoding="utf-8"))
        if state["format"] > STATE_FORMAT:
            raise UsageError(f"{checkpoint} is from a newer hf-zeroshot. Upgrade to go on from it.")
        return state

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging or super()._get_output_dir(trial))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        run = Path(self._get_output_dir(trial))
        staging, name = run / STAGING, f"checkpoint-{self.state.global_step}"
        if self.args.should_save:
            shutil.rmtree(staging, ignore_errors=True)
        self.accelerator.wait_for_everyone()
        with reporting_failed_write(str(run / name), staging):
            self._staging = staging
            try:
                super()._save_checkpoint(model, trial)
            finally:
                self._staging = None
            if self.state.best_global_step == self.state.global_step:
                self.state.best_model_checkpoint = str(run / name)
            self.accelerator.wait_for_everyone()
            if self.args.should_save:
                self._publish(staging / name, run)
        self.accelerator.wait_for_everyone()

    def _publish(self, staged: Path, run: Path) -> None:
        self.state.save_to_json(str(staged / "trainer_state.json"))
        (staged / STATE_FILE).write_text(json.dumps({"format": STATE_FORMAT, **self._own_state()}), encoding="utf-8")
        self._save_own_files(staged)
        publish(staged, run, self.args.save_total_limit, self.state.best_model_checkpoint)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        given = self.args
        self.args = copy.copy(given)
        self.args.hub_token = None
        # A function given in Python may not be picklable.
        self.args.extra_losses = given.extra_losses and json.loads(json.dumps(given.extra_losses, default=repr))
        try:
            super()._save(output_dir, state_dict)
        finally:
            self.args = given

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        # Tied and sinusoidal weights are never saved.
        unsaved = ("embed_tokens.weight", "embed_positions.weight", "lm_head.weight")
        missing = [key for key in load_result.missing_keys if not key.endswith(unsaved)]
        super()._issue_warnings_after_load(load_result._replace(missing_keys=missing))

    def _init_training_state(self, max_steps: int, *rest: Any) -> tuple[int, int]:
        position = super()._init_training_state(max_steps, *rest)
        self.state.compute_steps(self.args, max_steps)
        if self._continuing:
            self.state.best_metric = self.state.best_model_checkpoint = self.state.best_global_step = None
            if self.state.global_step >= max_steps:
                raise UsageError(
                    f"continue_from is at step {self.state.global_step}, and this run ends at {max_steps}. "
                    "max_steps counts both stages: raise it."
                )
        return position

    def _run_epoch(self, *arguments: Any, **keywords: Any) -> None:
        # Resumed from its last step, the stock loop would take one more.
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*arguments, **keywords)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        own_groups = [{k: v for k, v in group.items() if k != "params"} for group in self.optimizer.param_groups]
        try:
            super()._load_optimizer_and_scheduler(checkpoint)
        except ValueError as error:
            raise UsageError(
                f"The optimiser in {checkpoint} trained other parameters ({error}). "
                "Use that run's model settings, and its `optim` and `muon`."
            ) from None
        if self._continuing and hasattr(self.lr_scheduler, "lr_lambdas"):
            self.lr_scheduler.base_lrs = [own["initial_lr"] for own in own_groups]
            for group, own, shape in zip(
                self.optimizer.param_groups, own_groups, self.lr_scheduler.lr_lambdas, strict=True
            ):
                group.update(own, lr=own["initial_lr"] * shape(self.lr_scheduler.last_epoch))
            self.lr_scheduler._last_lr = [group["lr"] for group in self.optimizer.param_groups]

    def _average_checkpoints(self) -> None:
        weights: dict[str, Any] = mean_weights(checkpoints_in(self.args.output_dir)[-self.args.average_checkpoints :])
        if self.is_fsdp_enabled:
            set_whole_weights(self.model, weights)
        else:
            self.model.load_state_dict(weights, strict=False)
