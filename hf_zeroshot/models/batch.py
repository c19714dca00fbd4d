"""Holds one micro-batch, and pads rows of token ids into tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hf_zeroshot.common.devices import to_device
from hf_zeroshot.models.tokenizer import Example, Sentence


def pad_rows(rows: Sequence[Sequence[int]], value: int) -> tuple[Tensor, Tensor]:
    """Pads the rows on the right, and returns them with a mask that is true at their own tokens."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, value, np.int64)
    ids[mask] = np.fromiter(chain.from_iterable(rows), np.int64)
    return torch.from_numpy(ids), torch.from_numpy(mask)


def stacked(parts: Sequence[Tensor], padding: int = 0) -> Tensor:
    """Joins the rows of tensors (B,n,…), and pads each on the right to the largest n."""
    width, inner = max(part.size(1) for part in parts), (0, 0) * (parts[0].ndim - 2)
    return torch.cat([functional.pad(part, (*inner, 0, width - part.size(1)), value=padding) for part in parts])


REAL = "real"
# Where the dictionary that the stock loop hands around carries the batch.
BATCH_KEY = "zeroshot_batch"
_MODEL_INPUTS = ("input_ids", "attention_mask", "labels", "decoder_input_ids", "decoder_attention_mask")

# A user's collator may put anything in it.
Inputs = dict[str, Any]


@dataclass(frozen=True)
class StepShare:
    """A micro-batch's place in its step, and the real tokens and rows of that whole step, over all processes."""

    place: int
    tokens: Tensor | float
    rows: Tensor | float


@dataclass(frozen=True)
class Batch:
    """The tensors of one micro-batch, and what the loss must know of its rows."""

    input_ids: Tensor  # (B,n)
    attention_mask: Tensor  # (B,n), 1 at real tokens
    labels: Tensor  # (B,k), -100 at padding
    decoder_input_ids: Tensor  # (B,k)
    # (N,): where the real labels are, flattened. They are found ahead, as a search on a GPU makes the host wait.
    label_positions: Tensor
    decoder_attention_mask: Tensor | None = None
    examples: Sequence[Example] = ()  # each row's sentences and languages; for a user's rows, only if a term needs them
    teacher_sources: Sequence[Sentence] = ()  # what the teacher reads in place of each source
    origin: str = REAL  # or a kind of synthetic pair
    soft_target_weight: float = 0.0  # how much of each target is the teacher's distribution
    share: StepShare | None = None

    @property
    def tokens(self) -> int:
        return len(self.label_positions)

    @property
    def rows(self) -> int:
        return len(self.labels)

    def to(self, device: torch.device) -> Self:
        """Copies the tensors to a device, without waiting for it where that is safe."""
        moved: Inputs = {
            name: to_device(value.pin_memory() if device.type == "cuda" and value.is_cpu else value, device)
            for name, value in vars(self).items()
            if isinstance(value, Tensor)
        }
        return replace(self, **moved)

    def as_inputs(self) -> Inputs:
        """Returns the form that the stock loop, and a subclass's `compute_loss`, expect."""
        return {name: getattr(self, name) for name in _MODEL_INPUTS if getattr(self, name) is not None} | {
            BATCH_KEY: self
        }

    def with_tensors_of(self, inputs: Inputs) -> Self:
        """Takes the tensors of `inputs`, which a subclass of the trainer may have replaced since `as_inputs`."""
        return replace(self, **{name: inputs[name] for name in _MODEL_INPUTS if name in inputs})
