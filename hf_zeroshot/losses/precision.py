"""Inputs made safe for a loss."""

import torch
from torch import Tensor


def at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def without_padding(values: Tensor, mask: Tensor) -> Tensor:
    """Returns (B,n,d) values in at least float32, with zeros wherever the (B,n) mask is false, even over NaN."""
    return at_least_float32(values).masked_fill(~mask.bool().unsqueeze(-1), 0)
