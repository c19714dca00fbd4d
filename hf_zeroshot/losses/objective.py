"""The terms of the loss, each as a sum over one micro-batch."""

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from hf_zeroshot.losses import chunked
from hf_zeroshot.losses.agreement import mixed_sequence
from hf_zeroshot.losses.pooled import contrastive_loss, cosine_distance, from_all_processes, mean_pooled
from hf_zeroshot.losses.precision import without_padding
from hf_zeroshot.losses.step import Step
from hf_zeroshot.losses.transport import state_movers_distance
from hf_zeroshot.models.padding import pad_rows


@dataclass(frozen=True)
class Term:
    """One weighted part of the loss."""

    name: str
    weight: float
    per: Literal["token", "sentence"]  # what its sum is divided by, counted over the whole global batch
    total: Callable[[Step], Tensor]
    learns_from_h_y: bool = False


def cross_entropy(step: Step, smoothing: float) -> Tensor:
    return chunked.vocabulary_loss(step.head, chunked.cross_entropy(step.labels, smoothing), step.translation_states)


def soft_cross_entropy(step: Step, soft_weight: float) -> Tensor:
    """Takes the cross-entropy against a blend of the labels and the teacher's distribution."""
    kernel = chunked.soft_cross_entropy(step.labels, step.teacher_logits(), soft_weight)
    return chunked.vocabulary_loss(step.head, kernel, step.translation_states)


def transport(step: Step, solver: str) -> Tensor:
    return state_movers_distance(step.h_x, step.h_y, step.mask_x, step.mask_y, solver).sum()


def relative_transport(step: Step, solver: str) -> Tensor:
    """Takes the distance once each sentence's states have a mean norm of 1, which takes out the model's width."""
    h_x, h_y = _at_unit_scale(step.h_x, step.mask_x), _at_unit_scale(step.h_y, step.mask_y)
    return state_movers_distance(h_x, h_y, step.mask_x, step.mask_y, solver).sum()


def _at_unit_scale(states: Tensor, mask: Tensor) -> Tensor:
    # The gradient goes through the scale too, or the term would reward shrinking every state.
    states = without_padding(states, mask)
    return states / mean_pooled(states.norm(dim=-1, keepdim=True), mask)[:, None]


def agreement(step: Step, fraction: float) -> Tensor:
    rows = agreement_rows(step, fraction)
    over_x, over_y = step.states_over_both(rows, *draw_mixed_sequence(step, rows))
    total = chunked.vocabulary_loss(step.head, chunked.symmetric_divergence, over_x, over_y)
    return total * (len(step.examples) / len(rows))


def agreement_rows(step: Step, fraction: float) -> Tensor:
    # Never none: under FSDP every process must make the same passes.
    count = max(1, math.floor(fraction * len(step.examples) + 0.5))
    shuffled = np.random.default_rng(astuple(step.seed)).permutation(len(step.examples))
    return torch.from_numpy(np.sort(shuffled[:count]))


def draw_mixed_sequence(step: Step, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Mixes x and y in the given rows. A row's mix depends on the step and its tokens, not on the rest of the batch."""
    family = step.family
    examples = [step.examples[row] for row in rows.tolist()]
    x, mask_x = pad_rows([family.template.decoder_input(example.x) for example in examples], family.pad_id)
    y, mask_y = pad_rows([family.template.decoder_input(example.y) for example in examples], family.pad_id)
    width = min(x.size(1), y.size(1))
    keys = [hash((*example.x.as_source, -2, *example.y.as_target)) % 2**63 for example in examples]
    draws = [np.random.default_rng([step.seed.seed, step.seed.step, key]).random(width) for key in keys]
    return mixed_sequence(x, y, mask_x, mask_y, torch.from_numpy(np.stack(draws)), family.pad_id)


def pooled_distance(step: Step) -> Tensor:
    return cosine_distance(mean_pooled(step.h_x, step.mask_x), mean_pooled(step.h_y, step.mask_y)).sum()


def contrastive(step: Step) -> Tensor:
    candidates, first = from_all_processes(mean_pooled(step.learning_h_y, step.mask_y))
    return contrastive_loss(mean_pooled(step.h_x, step.mask_x), candidates, first).sum()


def cross_consistency(step: Step) -> Tensor:
    return chunked.vocabulary_loss(step.head, chunked.divergence, step.translation_states, step.copy_states)
