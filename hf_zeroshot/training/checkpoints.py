"""Writes checkpoints that are whole and sound or else absent, and loads their weights and schedule."""

import copy
import json
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import PreTrainedModel, TrainerState
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import load_state_dict
from transformers.trainer import TRAINER_STATE_NAME

from hf_zeroshot.common import stored
from hf_zeroshot.common.errors import Diverged, UsageError, reporting_failed_write
from hf_zeroshot.common.stored import ADAPTER_WEIGHTS, PICKLED_WEIGHT_FILES, WEIGHT_FILES
from hf_zeroshot.models.folders import refuse_unfit_weights
from hf_zeroshot.models.saving import frozen_encoder_weights
from hf_zeroshot.training import sharding
from hf_zeroshot.training_args import ZeroShotTrainingArguments

Weights = dict[str, Tensor]

_PEFT_PREFIX = "base_model.model."
_ADVICE = "Use the model and the LoRA settings of the run that wrote them, or another checkpoint."


def diverged(cause: str) -> Diverged:
    """Returns the error for a run that has to stop, with the fix."""
    return Diverged(
        f"Training diverged: {cause}. Nothing of that state was saved. "
        "Lower learning_rate, or the weight of a term that you added, or use bf16 in place of fp16."
    )


def refuse_non_finite(tensors: Iterable[object], step: int, sharded_over: Accelerator | None) -> None:
    """Stops at NaN or infinity in any of the tensors. For sharded ones, every process must call it."""
    shards = [each.to_local() if isinstance(each, DTensor) else each for each in tensors if isinstance(each, Tensor)]
    # The extremes show any such value, and finding them takes no copy of the tensor.
    extremes = (torch.stack(each.detach().aminmax()) for each in shards if each.is_floating_point() and each.numel())
    count = sum(not each.isfinite().all() for each in extremes)
    if sharded_over:
        count = int(sharded_over.reduce(torch.tensor(count, device=sharded_over.device), "sum"))
    if count:
        raise diverged(f"after step {step}, some weights or their optimiser's state are not finite")


def load_weights(model: nn.Module, checkpoints: Sequence[Path]) -> None:
    """Gives a model the weights of a checkpoint, or the mean of several. Under FSDP every process must call it."""
    mean: Weights = {}
    for count, checkpoint in enumerate(checkpoints, 1):
        for name, weight in _read(checkpoint).items():
            is_averaged = name in mean and weight.is_floating_point()
            mean[name] = mean[name].float().lerp(weight.float(), 1 / count) if is_averaged else weight
    last = checkpoints[-1]
    try:
        if (last / ADAPTER_WEIGHTS).is_file():
            _load_adapter(model, mean, last)
        else:
            _load_whole(model, mean, last)
    except RuntimeError as error:
        refuse_unfit_weights(last, _ADVICE, misshapen=re.findall(r"size mismatch for (\S+):", str(error)))
        raise


def _read(checkpoint: Path) -> Weights:
    for patterns in ([ADAPTER_WEIGHTS], WEIGHT_FILES, PICKLED_WEIGHT_FILES):
        if files := [file for pattern in patterns for file in checkpoint.glob(pattern) if file.suffix != ".json"]:
            return {name: weight for file in files for name, weight in load_state_dict(str(file)).items()}
    raise UsageError(
        f"{checkpoint} holds no whole model. Under FSDP, save one with fsdp_state_dict_type: FULL_STATE_DICT, "
        "and resume with the launch that wrote the checkpoint."
    )


def _load_whole(model: nn.Module, saved: Weights, checkpoint: Path) -> None:
    own = dict(model.named_parameters(remove_duplicate=False))
    weights = {}
    used: set[str] = set()
    for name, like in (dict(model.named_buffers()) | own).items():
        weight, keys = (saved[name], [name]) if name in saved else _under_original_names(model, name, like, saved)
        if weight is not None:
            weights[name] = weight
            used.update(keys)
    # Tied weights are saved once, and fixed sinusoids and a frozen pretrained encoder never.
    never_saved = {*(getattr(model, "_keys_to_ignore_on_save", None) or ()), *frozen_encoder_weights(model)}
    covered = {id(weight) for name, weight in own.items() if name in weights or name in never_saved}
    missing = [name for name in own if id(own[name]) not in covered]
    refuse_unfit_weights(checkpoint, _ADVICE, missing=missing, unexpected=saved.keys() - used)
    if sharding.is_sharded(model):
        sharding.set_whole_weights(model, weights)
    else:
        model.load_state_dict(weights, strict=False)


def _under_original_names(
    model: nn.Module, name: str, like: Tensor, saved: Mapping[str, Tensor]
) -> tuple[Tensor | None, Collection[str]]:
    """Finds a weight that `save_pretrained` renamed or cut up, as it does for Gemma 3 and for experts.

    Returns:
        The weight, or None if it is not there, and the keys that it was saved under.
    """
    if not isinstance(model, PreTrainedModel):
        return None, ()
    blank = torch.empty(like.shape, device="meta")
    parts = revert_weight_conversion(model, {name: blank})
    if not parts.keys() <= saved.keys():
        return None, ()
    if next(iter(parts.values())) is blank:
        return saved[next(iter(parts))], parts.keys()
    # Cutting up the weight's own positions shows where each saved number belongs.
    weight = torch.empty(like.numel(), dtype=like.dtype)
    for key, places in revert_weight_conversion(model, {name: torch.arange(like.numel()).view(like.shape)}).items():
        if places.shape != saved[key].shape:
            return None, ()
        weight[places.flatten()] = saved[key].flatten().to(like.dtype)
    return weight.view(like.shape), parts.keys()


def _load_adapter(model: nn.Module, saved: Weights, checkpoint: Path) -> None:
    if not hasattr(model, "peft_config"):
        raise UsageError(f"{checkpoint} holds a PEFT adapter, and this model has none. Give it the same adapter first.")
    from peft import PeftModel, set_peft_model_state_dict

    if not isinstance(model, PeftModel):
        saved = {name.removeprefix(_PEFT_PREFIX): weight for name, weight in saved.items()}
    result = set_peft_model_state_dict(model, saved)
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    # PEFT loads a learnt prompt by itself, and still reports it.
    missing = [name for name in result.missing_keys if name in trained and not name.startswith("prompt_encoder.")]
    unexpected = set(result.unexpected_keys) - {"prompt_embeddings"}
    refuse_unfit_weights(checkpoint, _ADVICE, missing=missing, unexpected=unexpected)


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
        resumed = stored.newest_whole_checkpoint(self._run) if resume is True else resume
        if resume is True and not (resumed or args.continue_from):
            raise UsageError(f"{args.output_dir} has no whole checkpoint to resume from. Train without resuming.")
        self.continues_another_run = not resumed and bool(args.continue_from)
        self.start = Path(named) if (named := resumed or args.continue_from) else None
        if self.start:
            stored.refuse_partial(self.start)
        self.saved = self._saved_state()
        # The folder's name may not say how many steps were done before this call, as users rename them.
        self.start_step = TrainerState.load_from_json(self.start / TRAINER_STATE_NAME).global_step if self.start else 0
        # The steps that this run has saved on its schedule. A folder may also hold a signal's, or another run's.
        self._scheduled = [] if self.continues_another_run else self.saved.get("scheduled", self._steps_so_far())

    def _steps_so_far(self) -> list[int]:
        """Stands in for the schedule, with a checkpoint that does not list it."""
        found = [path.resolve() for path in stored.checkpoints_in(self._run) if stored.is_ours(path)]
        count = found.index(self.start.resolve()) + 1 if self.start and self.start.resolve() in found else 0
        return [stored.step_of(path) for path in found[:count]]

    def _saved_state(self) -> dict[str, Any]:
        """Reads what the trainer's parts have kept in the checkpoint."""
        if not (self.start and (self.start / stored.STATE_FILE).is_file()):
            return {}
        state = json.loads((self.start / stored.STATE_FILE).read_bytes())
        if state["format"] > stored.STATE_FORMAT:
            raise UsageError(f"{self.start} is from a newer hf-zeroshot. Upgrade to go on from it.")
        if self.continues_another_run:
            kept = ("seconds", "processor_seconds", "rows_read", "first_marked_step")
            state = {key: state[key] for key in kept if key in state}
        return state

    @contextmanager
    def loading(self, optimizer: Optimizer, scheduler: LRScheduler, state: TrainerState) -> Iterator[None]:
        """Keeps this run's learning rate while the block loads the optimiser, and finds the best checkpoint again.

        A run that continues another also keeps its own weight decay and the like, and forgets the other's best score.
        Only a `LambdaLR`, as nearly all the stock schedules are, can be put right.
        """
        is_other_run = self.continues_another_run
        if is_other_run and state.global_step >= state.max_steps:
            raise UsageError(
                f"continue_from is at step {state.global_step}, and this run ends at {state.max_steps}. "
                "max_steps counts both stages: raise it."
            )
        if self.start and state.best_global_step:
            # The run's folder may have been moved, or the checkpoint copied out of it.
            is_start = state.best_global_step == state.global_step
            beside = self.start if is_start else self.start.with_name(f"checkpoint-{state.best_global_step}")
            state.best_model_checkpoint = str(beside) if beside.is_dir() else state.best_model_checkpoint
        if is_other_run or (self._args.load_best_model_at_end and not state.best_model_checkpoint):
            state.best_metric = state.best_model_checkpoint = state.best_global_step = None
        settings = [
            {key: value for key, value in group.items() if key == "initial_lr" or (is_other_run and key != "params")}
            for group in optimizer.param_groups
        ]
        try:
            yield
        except ValueError as error:
            raise UsageError(
                f"The optimiser in {self.start} trained other parameters ({error}). "
                "Use that run's model settings, and its `optim` and `muon`."
            ) from None
        if isinstance(scheduler, LambdaLR):
            scheduler.base_lrs = [wanted["initial_lr"] for wanted in settings]
            for group, wanted, shape in zip(optimizer.param_groups, settings, scheduler.lr_lambdas, strict=True):
                group.update(wanted, lr=wanted["initial_lr"] * shape(scheduler.last_epoch))
            scheduler._last_lr = [group["lr"] for group in optimizer.param_groups]

    @contextmanager
    def saving(
        self, state: TrainerState, accelerator: Accelerator, is_extra: bool, save_parts: Callable[[Path], dict]
    ) -> Iterator[ZeroShotTrainingArguments]:
        """Gives arguments that name a staging folder, and renames that into place. Every process must call it.

        An extra checkpoint, which a signal asked for, is neither averaged nor allowed to push out one that will be.
        So a run that was stopped ends with the weights of one that was not.
        """
        if not is_extra:
            self._scheduled = sorted({*self._scheduled, state.global_step})
        output_dir, name = Path(self._args.output_dir), f"checkpoint-{state.global_step}"
        staging, staging_args = output_dir / stored.STAGING, copy.copy(self._args)
        # Checkpoints stay local, and `publish` rotates them.
        staging_args.output_dir, staging_args.push_to_hub, staging_args.save_total_limit = str(staging), False, None
        if self._args.should_save:
            shutil.rmtree(staging, ignore_errors=True)
        accelerator.wait_for_everyone()
        with reporting_failed_write(str(output_dir / name), staging):
            yield staging_args
            accelerator.wait_for_everyone()
            # A trial of a hyperparameter search has a folder of its own.
            staged = next(staging.rglob(name), staging / name)
            self._run = output_dir / staged.parent.relative_to(staging)
            if state.best_global_step == state.global_step:
                state.best_model_checkpoint = str(self._run / name)
            accelerator.wait_for_everyone()
            if self._args.should_save:
                state.save_to_json(str(staged / TRAINER_STATE_NAME))
                saved = {"format": stored.STATE_FORMAT, "scheduled": self._scheduled, **save_parts(staged)}
                (staged / stored.STATE_FILE).write_text(json.dumps(saved), encoding="utf-8")
                self._run.mkdir(parents=True, exist_ok=True)
                kept = [Path(path).name for path in (*self.to_average(), state.best_model_checkpoint) if path]
                stored.publish(staged, self._run, self._limit, kept)
                shutil.rmtree(staging, ignore_errors=True)
        accelerator.wait_for_everyone()

    def to_average(self) -> list[Path]:
        """Returns the checkpoints that `average_checkpoints` asks for, if the run were to end now."""
        count = self._args.average_checkpoints
        return [self._run / f"checkpoint-{step}" for step in self._scheduled[-count:]] if count else []
