"""Computes the rival terms that align one mean-pooled vector a sentence: SRA and the contrastive term."""

import torch
from torch import Tensor
from torch.nn import functional

from hf_zeroshot.losses.chunked import without_padding

CONTRASTIVE_TEMPERATURE = 0.1


def mean_pooled(states: Tensor, mask: Tensor) -> Tensor:
    """Averages each sentence's real states: (B,n,d) (B,n) -> (B,d)."""
    return without_padding(states, mask).sum(1) / mask.sum(1, keepdim=True).clamp_min(1)


def at_unit_scale(states: Tensor, mask: Tensor) -> Tensor:
    """Scales each sentence's states to a mean norm of 1, which takes the model's width out of their distances."""
    # The gradient goes through the scale too, or a distance would reward shrinking every state.
    states = without_padding(states, mask)
    return states / mean_pooled(states.norm(dim=-1, keepdim=True), mask)[:, None]


def cosine_distance(x: Tensor, y: Tensor) -> Tensor:
    """Computes 1 − cos(x, y): (B,d) (B,d) -> (B,)."""
    return 1 - functional.cosine_similarity(x, y, dim=-1)


def contrastive_loss(x: Tensor, candidates: Tensor, first: int = 0) -> Tensor:
    """Computes InfoNCE on cosine ÷ 0.1: (B,d) (N,d) -> (B,). The translation of row i is candidate `first + i`."""
    with torch.autocast(x.device.type, enabled=False):
        similarity = functional.normalize(x, dim=-1) @ functional.normalize(candidates, dim=-1).T
        translations = torch.arange(first, first + len(x), device=x.device)
        return functional.cross_entropy(similarity / CONTRASTIVE_TEMPERATURE, translations, reduction="none")


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(_: object, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context: object, *gradients: Tensor) -> Tensor:
        return _SumOverProcesses.forward(context, gradients[0])


def from_all_processes(rows: Tensor) -> tuple[Tensor, int]:
    """Gathers every process's rows, with their gradients, and returns them with the index of this process's first."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return rows, 0
    rank = torch.distributed.get_rank()
    counts = torch.zeros(torch.distributed.get_world_size(), dtype=torch.long, device=rows.device)
    counts[rank] = len(rows)
    torch.distributed.all_reduce(counts)
    before, after = int(counts[:rank].sum()), int(counts[rank + 1 :].sum())
    return _SumOverProcesses.apply(functional.pad(rows, (0, 0, before, after))), before
