"""Tests weights before they are saved or returned, so that a broken model never replaces a good one."""

import math
from collections.abc import Iterable

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.distributed.tensor import DTensor

from hf_zeroshot.runtime.errors import Diverged

# A loss must exceed both of these multiples to count as diverged. Some models start far above guessing.
_TIMES_GUESSING, _TIMES_FIRST = 3, 2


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


def refuse_high_loss(loss: float, first_loss: float, vocabulary: int, step: int) -> None:
    """Stops at a cross-entropy that is far above both that of guessing and that of the run's first step."""
    guessing = math.log(vocabulary)
    if not loss <= max(_TIMES_GUESSING * guessing, _TIMES_FIRST * first_loss):
        raise diverged(
            f"after step {step} the loss is {loss:.3g}, where it began at {first_loss:.3g} and guessing gives "
            f"{guessing:.3g}"
        )
