"""Randomness that depends only on the seed, the step and a micro-batch's place in the global batch."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import nn

from hf_zeroshot.losses.step import StepSeed


def seed_micro_batch(seed: StepSeed, stacks: Iterable[nn.Module]) -> None:
    """Seeds dropout and LayerDrop, so that a resumed or distributed run draws what a plain one does.

    LayerDrop draws on the CPU's generator. For a model that uses it, that generator is seeded by the step alone, so
    that every process drops the same layers, as FSDP needs.
    """
    torch.manual_seed(_mixed(seed.seed, seed.step, seed.place))
    if any(getattr(stack, "layerdrop", 0) for stack in stacks):
        torch.default_generator.manual_seed(_mixed(seed.seed, seed.step))


def _mixed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0])
