"""Rows of token ids as tensors."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor


def pad_rows(rows: Sequence[Sequence[int]], value: int) -> tuple[Tensor, Tensor]:
    """Pads the rows on the right, and returns them with a mask that is true at their own tokens."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, value, np.int64)
    ids[mask] = np.fromiter(chain.from_iterable(rows), np.int64)
    return torch.from_numpy(ids), torch.from_numpy(mask)


def by_length(lengths: Sequence[int], most_tokens: int, most_rows: int) -> Iterator[list[int]]:
    """Groups the indices of rows of like length into batches, the longest first."""
    order = sorted(range(len(lengths)), key=lambda position: -lengths[position])
    start = 0
    while start < len(order):
        size = max(1, min(most_rows, most_tokens // (lengths[order[start]] + 2)))
        yield order[start : start + size]
        start += size
