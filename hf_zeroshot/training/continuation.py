"""Going on from another run's checkpoint: its optimiser and step, with this run's schedule."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import TrainerState

from hf_zeroshot.runtime.errors import UsageError


@contextmanager
def keeping_schedule(optimizer: Optimizer, scheduler: LRScheduler, state: TrainerState) -> Iterator[None]:
    """Around loading the other run's optimiser and scheduler."""
    if state.global_step >= state.max_steps:
        raise UsageError(
            f"continue_from is at step {state.global_step}, and this run ends at {state.max_steps}. "
            "max_steps counts both stages: raise it."
        )
    state.best_metric = state.best_model_checkpoint = state.best_global_step = None
    settings = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    yield
    if isinstance(scheduler, LambdaLR):
        scheduler.base_lrs = [wanted["initial_lr"] for wanted in settings]
        for group, wanted, shape in zip(optimizer.param_groups, settings, scheduler.lr_lambdas, strict=True):
            group.update(wanted, lr=wanted["initial_lr"] * shape(scheduler.last_epoch))
        scheduler._last_lr = [group["lr"] for group in optimizer.param_groups]
