"""Keeps this run's learning rate while a checkpoint's optimiser is loaded."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler


@contextmanager
def keeping_schedule(optimizer: Optimizer, scheduler: LRScheduler, keeps_all_settings: bool) -> Iterator[None]:
    """Undoes what loading does to the learning rate, which would otherwise be the checkpoint's whatever is asked for.

    Args:
        optimizer: Is loaded inside the block.
        scheduler: Likewise. Only a `LambdaLR`, as nearly all the stock schedules are, can be put right.
        keeps_all_settings: Also keep the optimiser's other settings, such as its weight decay.
    """
    settings = [
        {key: value for key, value in group.items() if key == "initial_lr" or (keeps_all_settings and key != "params")}
        for group in optimizer.param_groups
    ]
    yield
    if isinstance(scheduler, LambdaLR):
        scheduler.base_lrs = [wanted["initial_lr"] for wanted in settings]
        for group, wanted, shape in zip(optimizer.param_groups, settings, scheduler.lr_lambdas, strict=True):
            group.update(wanted, lr=wanted["initial_lr"] * shape(scheduler.last_epoch))
        scheduler._last_lr = [group["lr"] for group in optimizer.param_groups]
