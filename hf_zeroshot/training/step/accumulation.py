"""Adds up a step's gradient, in smaller pieces when memory runs out, and averages it over the processes."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from itertools import compress, count, pairwise
from typing import cast

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from hf_zeroshot.models.backbones.base import IGNORED_LABEL
from hf_zeroshot.models.batch import BATCH_KEY, Batch, Inputs
from hf_zeroshot.runtime.devices import release_memory
from hf_zeroshot.runtime.errors import RunError, is_out_of_memory

logger = logging.getLogger(__name__)

Passes = Callable[[nn.Module], Tensor]


class GradientAccumulator:
    """Runs the micro-batches of each step in turn.

    A backward pass that fails leaves part of its gradient behind. So when memory runs out, the step's gradient is
    cleared and all its micro-batches so far run again, cut into pieces of half the size. Each piece's loss is divided
    by the whole step's tokens, so the gradient is the same.

    Under DDP the passes bypass the wrapper, and the gradients are averaged once, after the step's last micro-batch.
    Processes then don't talk during a pass, so one can repeat its work while the others wait.

    Args:
        device: Where it trains.
        can_repeat: False where processes talk during a pass anyway, as under FSDP.
        on_repeat: Forgets whatever else the step's passes have recorded.
    """

    def __init__(self, device: torch.device, can_repeat: bool, on_repeat: Callable[[], None]) -> None:
        self._device, self._can_repeat, self._on_repeat = device, can_repeat, on_repeat
        self._step: list[Passes] = []
        self._most_tokens = math.inf
        self._piece_rows = self._piece_tokens = 0
        self._unfitting_tokens = 0  # of a single row that ran out of memory

    def pieces(self, inputs: Inputs) -> Iterator[Inputs]:
        """Yields a micro-batch whole, or in pieces smaller than any that has run out of memory."""
        batch = inputs[BATCH_KEY]
        row_tokens = batch.input_ids.size(1) + batch.labels.size(1)
        parts = math.ceil(batch.rows / max(1, int(min(batch.rows, self._most_tokens / row_tokens))))
        for start, end in pairwise(batch.rows * number // parts for number in range(parts + 1)):
            self._piece_rows, self._piece_tokens = end - start, (end - start) * row_tokens
            yield inputs if parts == 1 else _rows_of(inputs, slice(start, end))

    def fitting(self, work: Callable[[], Tensor | int]) -> Tensor | int | None:
        """Repeats work on ever smaller `pieces` until it fits. Returns None if a single row does not."""
        while not self._unfitting_tokens:
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self._shrink()
            # Only now has the error let go of the failed pass's tensors.
            release_memory(self._device)
        return None

    def add(self, wrapped: nn.Module, passes: Passes, ends_step: bool) -> Tensor:
        """Runs one micro-batch, and returns its loss. Every process must call it.

        Args:
            wrapped: The model as the stock loop has wrapped it.
            passes: Runs the forward and backward passes of each of `pieces`, on the model that it is given.
            ends_step: Whether this is the step's last micro-batch.
        """
        ddp = getattr(wrapped, "_orig_mod", wrapped)
        ddp = ddp if isinstance(ddp, DistributedDataParallel) else None
        model, attempts = ddp.module if ddp else wrapped, count()
        self._step.append(passes)

        def attempt() -> Tensor:
            if next(attempts):
                model.zero_grad()
                self._on_repeat()
                for earlier in self._step[:-1]:
                    earlier(model)
            return passes(model)

        loss = self.fitting(attempt)
        if ends_step:
            self._step = []
            self._refuse_unfitting(self._average_gradients(ddp) if ddp else self._unfitting_tokens)
        return torch.as_tensor(0.0 if loss is None else loss, device=self._device)

    def _shrink(self) -> None:
        if not self._can_repeat:
            raise RunError(
                "Out of memory. Under FSDP, or with cl_weight in several processes, one process can't split a batch "
                "by itself. Halve max_tokens_per_batch, and double gradient_accumulation_steps."
            )
        if self._piece_rows <= 1:
            self._unfitting_tokens = max(1, self._piece_tokens)
            return
        if self._most_tokens == math.inf:
            logger.warning("Out of memory, so micro-batches are now split. It is slower, with the same gradient.")
        self._most_tokens = self._piece_tokens // self._piece_rows * math.ceil(self._piece_rows / 2)

    def _refuse_unfitting(self, tokens: int) -> None:
        if tokens:
            raise RunError(
                f"Out of memory for a single sentence pair, padded to {tokens} tokens. "
                "Set activation_checkpointing, train with LoRA (model.lora), drop long pairs "
                "(data.filters.max_tokens), or use a smaller model."
            )

    def _average_gradients(self, ddp: DistributedDataParallel) -> int:
        """Returns the length of a row that did not fit in some process, or else 0."""
        weights = [weight for weight in ddp.module.parameters() if weight.requires_grad]
        # LayerDrop may leave a weight without a gradient in some processes, or in all.
        flags = torch.tensor([self._unfitting_tokens, *(w.grad is not None for w in weights)], device=self._device)
        distributed.all_reduce(flags, distributed.ReduceOp.MAX, ddp.process_group)
        unfitting, *is_used = flags.tolist()
        requests = []
        for weight in () if unfitting else compress(weights, is_used):
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            weight.grad.div_(distributed.get_world_size(ddp.process_group))
            requests.append(distributed.all_reduce(weight.grad, group=ddp.process_group, async_op=True))
        for request in requests:
            request.wait()
        return unfitting


def _rows_of(inputs: Inputs, rows: slice) -> Inputs:
    batch: Batch = inputs[BATCH_KEY]

    def cut(value: object) -> object:
        has_rows = value.ndim > 0 if isinstance(value, Tensor) else isinstance(value, list | tuple)
        return cast(Sequence, value)[rows] if has_rows and len(cast(Sequence, value)) == batch.rows else value

    parts: Inputs = {field.name: cut(getattr(batch, field.name)) for field in fields(batch)}
    parts["label_positions"] = (parts["labels"].flatten() != IGNORED_LABEL).nonzero()[:, 0]
    return {name: cut(value) for name, value in inputs.items()} | {BATCH_KEY: replace(batch, **parts)}
