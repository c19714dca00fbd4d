"""Computes losses over the vocabulary a few positions at a time, so that the logits never exist whole.

A kernel takes the logits of some positions, one tensor for each decoder pass, and may overwrite them. It returns their
summed loss and its gradient for each pass.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_zeroshot.common.devices import to_device
from hf_zeroshot.models.backbones import OutputHead

Kernel = Callable[[list[Tensor], slice], tuple[Tensor, Sequence[Tensor]]]

# Logits in a chunk: within a CPU's cache, or enough to keep a GPU busy.
CPU_CHUNK = 2**20
ACCELERATOR_CHUNK = 2**26
# Each chunk reads and writes the whole weight, which fewer positions would not pay for.
MIN_POSITIONS = 256


def at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def without_padding(values: Tensor, mask: Tensor) -> Tensor:
    """Returns (B,n,d) values in at least float32, with zeros wherever the (B,n) mask is false, even over NaN."""
    return at_least_float32(values).masked_fill(~mask.bool().unsqueeze(-1), 0)


def cross_entropy(labels: Tensor, smoothing: float) -> Kernel:
    """Returns the kernel of cross-entropy with label smoothing."""

    def kernel(logits: list[Tensor], positions: slice) -> tuple[Tensor, Sequence[Tensor]]:
        (scores,), wanted = logits, labels[positions, None]
        expected = (1 - smoothing) * scores.gather(1, wanted).sum()
        if smoothing:
            expected += smoothing * scores.mean(1).sum()
        p, normaliser = _softmax(scores, out=scores)
        loss = normaliser.sum() - expected
        if smoothing:
            p -= smoothing / p.size(1)
        return loss, [p.scatter_add_(1, wanted, p.new_full(wanted.shape, smoothing - 1))]

    return kernel


def soft_cross_entropy(labels: Tensor, teacher_logits: Callable[[slice], Tensor], soft_weight: float) -> Kernel:
    """Returns the kernel of cross-entropy against a blend of the labels and a teacher's distribution."""

    def kernel(logits: list[Tensor], positions: slice) -> tuple[Tensor, Sequence[Tensor]]:
        (scores,), wanted = logits, labels[positions, None]
        p, normaliser = _softmax(scores)
        blend = teacher_logits(positions).softmax(1, dtype=p.dtype).mul_(soft_weight)
        blend.scatter_add_(1, wanted, p.new_full(wanted.shape, 1 - soft_weight))
        return normaliser.sum() - scores.mul_(blend).sum(), [p.sub_(blend)]

    return kernel


def divergence(logits: list[Tensor], _: slice) -> tuple[Tensor, Sequence[Tensor]]:
    """Computes KL(p‖q) for the logits of p and of q."""
    (p, p_normaliser), (q, q_normaliser) = map(_softmax, logits)
    p_gap = logits[0].sub_(logits[1]).mul_(p)
    mean = p_gap.sum(1, keepdim=True)
    return (mean[:, 0] - p_normaliser + q_normaliser).sum(), [p_gap.addcmul_(p, -mean), q.sub_(p)]


def _softmax(scores: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns the probabilities and the log of their normaliser, from one round of exponentials."""
    highest = scores.amax(1)
    p = torch.softmax(scores, 1, out=out)
    return p, highest - p.amax(1).log()


def vocabulary_loss(head: OutputHead, kernel: Kernel, *states: Tensor, loss_scale: Tensor | None = None) -> Tensor:
    """Sums the kernel's loss over the decoder states (N,d) of real positions, given as one tensor for each pass.

    The head's products are taken in autocast's type, and everything else in float32. In float16 the gradients must be
    scaled before those products, or small ones would vanish: `loss_scale` is what the result will be multiplied by.
    """
    if not head.is_plain:
        return _OnLogits.apply(kernel, *head(torch.cat(states)).chunk(len(states)))
    kernel = _soft_capped(kernel, head.soft_cap) if head.soft_cap else kernel
    return _OnStates.apply(kernel, head, loss_scale, head.weight, *map(head.scaled, states))


def sampled_tokens(labels: Sequence[Tensor], vocabulary: int, count: int, random: np.random.Generator) -> Tensor:
    """Chooses the tokens of a sampled softmax (Jean et al. 2015): all labels, and `count` of the others.

    Returns:
        For each token (V,), the number of tokens that it stands for in the softmax's sum. Most are 0.
    """
    weights = np.zeros(vocabulary, np.float32)
    for part in labels:
        weights[part.cpu().numpy()] = 1
    others = np.flatnonzero(weights == 0)
    weights[random.permutation(others)[:count]] = max(1, len(others) / count)
    return torch.from_numpy(weights)


class SampledHead(OutputHead):
    """Stands in for a plain head, with only the rows that `sampled_tokens` chose."""

    bias: Tensor

    def __init__(self, head: OutputHead, weights: Tensor) -> None:
        vars(self).update(vars(head), learning_rows=None)
        rows, device = weights.nonzero()[:, 0], head.weight.device
        self.rows, offsets = to_device(rows, device), to_device(weights[None, rows].log(), device)
        self.bias = offsets if head.bias is None else offsets + head.bias[:, self.rows]

    @cached_property
    def weight(self) -> Tensor:
        return self.projection.weight.index_select(0, self.rows)

    def __call__(self, states: Tensor) -> Tensor:
        return self.scaled(states) @ self.weight.T + self.bias


def _soft_capped(kernel: Kernel, cap: float) -> Kernel:
    """Returns the kernel applied to cap × tanh(logits ÷ cap)."""

    def capped(logits: list[Tensor], positions: slice) -> tuple[Tensor, Sequence[Tensor]]:
        squashed = [scores.div_(cap).tanh_() for scores in logits]
        loss, gradients = kernel([scores * cap for scores in squashed], positions)
        return loss, [g.mul_(scores.square_().neg_().add_(1)) for g, scores in zip(gradients, squashed, strict=True)]

    return capped


class _OnLogits(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernel: Kernel, *logits: Tensor) -> Tensor:
        with torch.autocast(logits[0].device.type, enabled=False):
            loss, gradients = kernel([at_least_float32(scores).clone() for scores in logits], slice(None))
        context.save_for_backward(*gradients)
        return loss

    @staticmethod
    def backward(context: Any, *scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(gradient * scale[0] for gradient in context.saved_tensors)


class _OnStates(torch.autograd.Function):
    """Works out the gradients along with the loss, so that no logits are kept for the backward pass."""

    @staticmethod
    def forward(context: Any, kernel: Kernel, head: OutputHead, scale: Tensor | None, *inputs: Tensor) -> Tensor:
        weight, device = inputs[0], inputs[0].device.type
        working = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        if working == torch.float16 and scale is None:
            working = torch.float32
        context.compute = partial(_loss_and_gradients, kernel, head, working, scale, context.needs_input_grad[3])
        context.scale = scale
        context.save_for_backward(*inputs)
        total, context.gradients = context.compute(*inputs)
        return total

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        # The weight's gradient is too large to copy, so it is given away, and a second backward pass computes it anew.
        gradients, context.gradients = context.gradients or context.compute(*context.saved_tensors)[1], None
        factor = outer[0] if context.scale is None else outer[0] / context.scale
        return None, None, None, *(None if gradient is None else gradient.mul_(factor) for gradient in gradients)


def _loss_and_gradients(
    kernel: Kernel,
    head: OutputHead,
    working: torch.dtype,
    scale: Tensor | None,
    trains_weight: bool,
    weight: Tensor,
    *states: Tensor,
) -> tuple[Tensor, list[Tensor | None]]:
    """Returns the loss, and its scaled gradient for the weight and each pass. Products are in the `working` type."""
    device, exact = weight.device.type, torch.promote_types(weight.dtype, torch.float32)
    projection = weight.to(working)
    learning = None if head.learning_rows is None else to_device(torch.tensor(head.learning_rows), weight.device)
    size = max(MIN_POSITIONS, (CPU_CHUNK if device == "cpu" else ACCELERATOR_CHUNK) // len(weight))
    total = weight.new_zeros((), dtype=exact)
    for_states = [torch.zeros_like(rows, dtype=exact) for rows in states]
    for_weight: Tensor | None = None
    # Every chunk uses the same memory, since fresh pages cost a CPU more than the softmax does.
    buffers = [projection.new_empty(min(size, len(rows)), len(weight)) for rows in states]

    with torch.autocast(device, enabled=False):
        for start in range(0, len(states[0]), size):
            positions = slice(start, start + size)
            chunks = [rows[positions].to(working) for rows in states]
            logits = [
                torch.mm(chunk, projection.T, out=buffer[: len(chunk)]).to(exact)
                for chunk, buffer in zip(chunks, buffers, strict=True)
            ]
            loss, gradients = kernel(logits if head.bias is None else [x.add_(head.bias[0]) for x in logits], positions)
            total += loss
            for chunk, gradient, for_rows in zip(chunks, gradients, for_states, strict=True):
                gradient = (gradient if scale is None else gradient.mul_(scale)).to(working)
                for_rows[positions] = gradient @ projection
                if not trains_weight:
                    continue
                gradient = gradient.T if learning is None else gradient[:, learning].T
                if for_weight is None:
                    for_weight = (gradient @ chunk).to(exact)
                elif working == exact:
                    for_weight.addmm_(gradient, chunk)
                else:
                    for_weight += gradient @ chunk
            del logits, gradients, gradient
    if trains_weight and (for_weight is None or learning is not None):
        for_learning, for_weight = for_weight, torch.zeros_like(weight, dtype=exact)
        if for_learning is not None:
            for_weight[learning] = for_learning
    return total, [for_weight, *for_states]
