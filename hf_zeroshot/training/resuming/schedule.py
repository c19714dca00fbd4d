"""Keeps this run's schedule while a checkpoint's optimiser is loaded."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import TrainerState

from hf_zeroshot.runtime.errors import UsageError


@contextmanager
def keeping_schedule(
    optimizer: Optimizer, scheduler: LRScheduler, state: TrainerState, checkpoint: str | None, is_other_run: bool
) -> Iterator[None]:
    """Undoes what loading does to the learning rate, which would otherwise be the checkpoint's whatever is asked for.

    Args:
        optimizer: Is loaded inside the block.
        scheduler: Likewise. Only a `LambdaLR`, as nearly all the stock schedules are, can be put right.
        state: The checkpoint's, with this run's `max_steps`.
        checkpoint: For messages.
        is_other_run: Also keep the optimiser's other settings, such as its weight decay, and forget the best score.
    """
    if is_other_run:
        if state.global_step >= state.max_steps:
            raise UsageError(
                f"continue_from is at step {state.global_step}, and this run ends at {state.max_steps}. "
                "max_steps counts both stages: raise it."
            )
        state.best_metric = state.best_model_checkpoint = state.best_global_step = None
    settings = [
        {key: value for key, value in group.items() if key == "initial_lr" or (is_other_run and key != "params")}
        for group in optimizer.param_groups
    ]
    try:
        yield
    except ValueError as error:
        raise UsageError(
            f"The optimiser in {checkpoint} trained other parameters ({error}). "
            "Use that run's model settings, and its `optim` and `muon`."
        ) from None
    if isinstance(scheduler, LambdaLR):
        scheduler.base_lrs = [wanted["initial_lr"] for wanted in settings]
        for group, wanted, shape in zip(optimizer.param_groups, settings, scheduler.lr_lambdas, strict=True):
            group.update(wanted, lr=wanted["initial_lr"] * shape(scheduler.last_epoch))
        scheduler._last_lr = [group["lr"] for group in optimizer.param_groups]
