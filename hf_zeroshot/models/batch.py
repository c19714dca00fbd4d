"""Holds one micro-batch, and pads rows of token ids into tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hf_zeroshot.common.devices import to_device
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.templates import IGNORED_LABEL
from hf_zeroshot.models.tokenizer import Example, Sentence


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


def with_own_labels(family: Family, inputs: Inputs, targets: Sequence[str | None]) -> Inputs:
    """Spells a collator's labels anew for a decoder that writes only some tokens, and puts each row's tag first.

    A script's tokenizer knows nothing of that decoder. For any other model, the inputs come back as they are.
    """
    if not family.text_tokenizer.written or "labels" not in inputs:
        return inputs
    rows = []
    for labels, target in zip(inputs["labels"].tolist(), targets, strict=True):
        if target is None:
            raise UsageError(
                "This model's decoder starts from the target's tag, so each tokenised row must name that language. "
                "Add a `tgt_lang` column, or give text in a `translation` column."
            )
        y = family.text_tokenizer.sentence(
            [token for token in labels if token != IGNORED_LABEL], target, is_target=True
        )
        rows.append(family.template.prompt(target) + family.template.labels(y)[: family.max_positions])
    others = {name: value for name, value in inputs.items() if not name.startswith("decoder_")}
    return others | {"labels": pad_rows(rows, IGNORED_LABEL)[0].to(inputs["labels"].device)}
