"""Adds up the terms of the loss, from the passes through the model that one micro-batch needs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from hf_zeroshot.common.changes import evaluating
from hf_zeroshot.common.devices import to_device
from hf_zeroshot.losses import chunked
from hf_zeroshot.losses.chunked import without_padding
from hf_zeroshot.losses.paper import mixed_sequence, state_movers_distance
from hf_zeroshot.losses.rivals import contrastive_loss, cosine_distance, from_all_processes, mean_pooled
from hf_zeroshot.models.backbones import Backbone, EncoderOutput
from hf_zeroshot.models.batch import Batch, pad_rows
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.tokenizer import Example, Sentence

# The passes through the model that one micro-batch needs. Each runs once, on first use.


@dataclass(frozen=True)
class StepSeed:
    """Holds all that a micro-batch's random choices may depend on."""

    seed: int = 0
    step: int = 0
    place: int = 0


class Step:
    """What a loss term may read. A function in `extra_losses` can rely on the attributes below.

    Attributes:
        h_x: (B,n,d), the model's states for the source.
        h_y: (B,m,d), the same for the target. It is a constant.
        mask_x: (B,n), true at real tokens.
        mask_y: (B,m), likewise.
        src_lang: Each row's source language.
        tgt_lang: Each row's target language.

    Example:
        >>> def mean_norm(step):
        ...     return (step.h_x.norm(dim=-1) * step.mask_x).sum(1) / step.mask_x.sum(1)
    """

    def __init__(
        self,
        backbone: Backbone,
        family: Family | None,
        batch: Batch,
        seed: StepSeed | None = None,
        learns_from_h_y: bool = False,
        teacher: Backbone | None = None,
    ) -> None:
        self.head = backbone.head
        self.batch = batch
        self.seed = seed or StepSeed()
        self._backbone = backbone
        self._family = family
        self._teacher = teacher or backbone
        self._learns_from_h_y = learns_from_h_y

    @property
    def family(self) -> Family:
        assert self._family is not None, "terms that need tags are refused before training"
        return self._family

    @property
    def examples(self) -> Sequence[Example]:
        return self.batch.examples

    @property
    def src_lang(self) -> list[str]:
        return [example.x.language for example in self.examples]

    @property
    def tgt_lang(self) -> list[str]:
        return [example.y.language for example in self.examples]

    @property
    def h_x(self) -> Tensor:
        return self._x.states

    @property
    def mask_x(self) -> Tensor:
        return self._x.mask

    @property
    def h_y(self) -> Tensor:
        return self.learning_h_y.detach()

    @property
    def mask_y(self) -> Tensor:
        with self._gradient_of_y():
            return self._y.mask

    @property
    def learning_h_y(self) -> Tensor:
        """Returns H_y with its gradient, if any active term wants that."""
        with self._gradient_of_y():
            return self._y.states

    @cached_property
    def labels(self) -> Tensor:
        """(N,): the real target tokens."""
        return self.batch.labels.flatten()[self.batch.label_positions]

    @cached_property
    def translation_states(self) -> Tensor:
        """(N,d): the states for p(y | x), one for each of `labels`."""
        return self._predict_labels(self._backbone, self._x)

    @cached_property
    def copy_states(self) -> Tensor:
        """The same for p(y | y)."""
        return self._predict_labels(self._backbone, self._y)

    def teacher_logits(self) -> Callable[[slice], Tensor]:
        """Runs the teacher on its own sources, and returns a function that gives its logits for a slice of `labels`.

        A token that the teacher may not write gets no probability.
        """
        teacher, device = self._teacher, self.labels.device.type
        with evaluating(teacher.model), torch.no_grad():
            states = self._predict_labels(teacher, self._read(teacher, self.batch.teacher_sources))
        suppressed = list(teacher.model.generation_config.suppress_tokens or ())

        def logits(positions: slice) -> Tensor:
            scores = teacher.head(states[positions])
            if suppressed:
                scores[:, suppressed] = -torch.inf
            return scores

        # The kernel that asks for them runs with autocast off.
        as_now = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        return as_now(logits)

    def states_over_both(self, rows: Tensor, z: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Decodes z over the source and over the target of the given rows, and returns the states of both passes."""
        device = self.labels.device
        rows, z, positions = (to_device(part, device) for part in (rows, z, mask.flatten().nonzero()[:, 0]))
        both = self._backbone.stacked(self._x, self._y.detached(), rows)
        over_x, over_y = self._backbone.predict(both, z.repeat(2, 1)).chunk(2)
        return over_x.flatten(0, 1).index_select(0, positions), over_y.flatten(0, 1).index_select(0, positions)

    @cached_property
    def _x(self) -> EncoderOutput:
        return self._backbone.read(self.batch.input_ids, self.batch.attention_mask.bool())

    @cached_property
    def _y(self) -> EncoderOutput:
        with self._gradient_of_y():
            return self._read(self._backbone, [example.y for example in self.examples])

    def _gradient_of_y(self) -> torch.set_grad_enabled:
        return torch.set_grad_enabled(self._learns_from_h_y and torch.is_grad_enabled())

    def _read(self, backbone: Backbone, sentences: Sequence[Sentence]) -> EncoderOutput:
        """Encodes each sentence as a source that is to be translated into its row's target language."""
        family, device = self.family, self.batch.input_ids.device
        rows = [
            family.template.encoder_input(sentence, example.y.language)[: family.max_positions]
            for sentence, example in zip(sentences, self.examples, strict=True)
        ]
        ids, mask = (to_device(part, device) for part in pad_rows(rows, family.pad_id))
        return backbone.read(ids, mask)

    def _predict_labels(self, backbone: Backbone, encoded: EncoderOutput) -> Tensor:
        states = backbone.predict(encoded, self.batch.decoder_input_ids, self.batch.decoder_attention_mask)
        return states.flatten(0, 1).index_select(0, self.batch.label_positions)


# The terms of the loss, each as a sum over one micro-batch.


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
