"""Randomness that depends only on the seed, the step and a micro-batch's place in the global batch."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_LEVELS = 2**16


def _mixed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0])


@contextmanager
def seeded(seed: int, step: int, place: int, device: torch.device, own_dropout: bool) -> Iterator[None]:
    """LayerDrop draws on the CPU's generator. Seeded by the step alone, it drops the same layers in every process,
    as FSDP needs. Dropout, which must differ by place, draws elsewhere."""
    if device.type == "cpu" and not own_dropout:
        torch.default_generator.manual_seed(_mixed(seed, step, place))
        yield
    elif device.type == "cpu":
        torch.default_generator.manual_seed(_mixed(seed, step))
        with _fast_dropout(place):
            yield
    else:
        torch.manual_seed(_mixed(seed, step, place))
        torch.default_generator.manual_seed(_mixed(seed, step))
        yield


@contextmanager
def _fast_dropout(place: int) -> Iterator[None]:
    """Torch draws a CPU mask one number at a time, which takes six times as long as 16 raw bits a value."""
    stock = functional.dropout

    def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        dropped = round(p * _LEVELS)
        if not training or inplace or not 0 < dropped < _LEVELS or input.device.type != "cpu":
            return stock(input, p, training, inplace)
        # Seeded from torch's generator, so that gradient checkpointing replays the same mask.
        bits = np.random.SFC64([int(torch.randint(2**62, ())), place]).random_raw((input.numel() + 3) // 4)
        kept = bits.view(np.uint16)[: input.numel()] >= dropped
        mask = torch.from_numpy(kept * np.float32(_LEVELS / (_LEVELS - dropped)))
        return (input * mask.view(input.shape)).to(input.dtype)

    functional.dropout = dropout
    try:
        yield
    finally:
        functional.dropout = stock
