"""States the loss of Gu and Feng (2022) with its rivals, and runs the passes through the model that they read."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.trainer_pt_utils import LabelSmoother

from hf_zeroshot.common.changes import evaluating
from hf_zeroshot.common.devices import to_device
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.losses import chunked, rivals
from hf_zeroshot.losses.paper import fused_agreement_divergence, mixed_sequence, state_movers_distance
from hf_zeroshot.models.backbones import IGNORED_LABEL, Backbone, EncoderOutput, OutputHead, backbone_of
from hf_zeroshot.models.batch import REAL, Batch, StepShare, pad_rows, stacked
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.tokenizer import Sentence
from hf_zeroshot.recipe.files import imported

if TYPE_CHECKING:
    from hf_zeroshot.training_args import ZeroShotTrainingArguments


class Term(NamedTuple):
    """Holds one part of the loss, as a sum over a micro-batch."""

    name: str
    weight: float
    total: Tensor
    per: Literal["token", "pair"]

    def weighted(self, share: StepShare) -> Tensor:
        """Divides by the real tokens or pairs of the whole step, so that its split does not change the gradient."""
        return self.weight * self.total / (share.tokens if self.per == "token" else share.rows)


def terms(step: "Step", args: "ZeroShotTrainingArguments") -> Iterator[Term]:
    """Yields the parts of Gu and Feng's loss, L = CE + γ1·OT + γ2·AT, for one batch of pairs (x, y)."""
    yield Term(step.name, 1.0, step.cross_entropy(args.label_smoothing_factor), per="token")
    if step.batch.origin != REAL or step.seed.step < args.alignment_start_step:
        return
    if args.ot_weight:  # Move the source's states onto the target's, which are constants.
        distance = state_movers_distance(step.h_x, step.h_y, step.mask_x, step.mask_y, args.ot_solver)
        yield Term("ot", args.ot_weight, distance.sum(), per="pair")
    if args.agreement_weight:  # x and y mean the same, so p(z | x) should equal p(z | y).
        z = step.mixed_sequence(args.agreement_fraction)
        over_x, over_y = step.decode(z)
        divergence = step.over_vocabulary(fused_agreement_divergence, z.real(over_x), z.real(over_y))
        yield Term("agreement", args.agreement_weight, divergence * (step.pairs / len(z.rows)), per="token")
    yield from _other_terms(step, args)


def _other_terms(step: "Step", args: "ZeroShotTrainingArguments") -> Iterator[Term]:
    """Yields the terms that are not the paper's: OT at unit scale, the published rivals, and the user's own."""
    if args.ot_relative_weight:
        h_x, h_y = rivals.at_unit_scale(step.h_x, step.mask_x), rivals.at_unit_scale(step.h_y, step.mask_y)
        distance = state_movers_distance(h_x, h_y, step.mask_x, step.mask_y, args.ot_solver)
        yield Term("ot_relative", args.ot_relative_weight, distance.sum(), per="pair")
    if args.sra_weight:
        x, y = rivals.mean_pooled(step.h_x, step.mask_x), rivals.mean_pooled(step.h_y, step.mask_y)
        yield Term("sra", args.sra_weight, rivals.cosine_distance(x, y).sum(), per="pair")
    if args.crossconst_weight:
        divergence = step.over_vocabulary(chunked.divergence, step.translation_states, step.copy_states())
        yield Term("crossconst", args.crossconst_weight, divergence, per="token")
    # Last, so that its exchange in the backward pass comes before any of DDP's, in every process alike.
    if args.cl_weight:
        candidates, first = rivals.from_all_processes(rivals.mean_pooled(step.learning_h_y, step.mask_y))
        losses = rivals.contrastive_loss(rivals.mean_pooled(step.h_x, step.mask_x), candidates, first)
        yield Term("cl", args.cl_weight, losses.sum(), per="pair")
    for name, (weight, function) in users_terms(args).items():
        values = function(step)
        if not isinstance(values, Tensor) or values.shape != (step.pairs,):
            got = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise UsageError(f"extra_losses.{name} must return one value a row, of shape ({step.pairs},), not {got}.")
        yield Term(name, weight, values.float().sum(), per="pair")


def users_terms(args: "ZeroShotTrainingArguments") -> dict[str, tuple[float, Callable[["Step"], Tensor]]]:
    """Returns the weight and the function of each of the `extra_losses` that is on, and stops if one is missing."""
    wanted = {name: term for name, term in (args.extra_losses or {}).items() if term["weight"]}
    return {name: (term["weight"], imported(f"extra_losses.{name}", term["function"])) for name, term in wanted.items()}


@dataclass(frozen=True)
class StepSeed:
    """Holds all that a micro-batch's random choices may depend on."""

    seed: int = 0
    step: int = 0
    place: int = 0


class MixedSequence(NamedTuple):
    """Holds the sequence z of the agreement term, for R of a batch's rows."""

    rows: Tensor  # (R,)
    ids: Tensor  # (R,k)
    mask: Tensor  # (R,k), true at real positions
    positions: Tensor  # (N,), where those are when flattened

    def real(self, values: Tensor) -> Tensor:
        """Takes the real positions (N,d) out of values (R,k,d). Indexing by the mask would make the host wait."""
        return values.flatten(0, 1).index_select(0, self.positions)


@dataclass(eq=False)
class Step:
    """Runs the passes over one micro-batch that the terms ask for. Each runs once, on first use.

    A function in `extra_losses` can rely on the attributes below, and on `mixed_sequence`, `decode` and `logits`.

    Attributes:
        h_x: (B,n,d), the model's states for the source.
        h_y: (B,m,d), the same for the target. It is a constant.
        mask_x: (B,n), true at real tokens.
        mask_y: (B,m), likewise.
        src_lang: Each row's source language.
        tgt_lang: Each row's target language.
        pairs: B.
        tokens: The number of real target tokens.

    Example:
        >>> def mean_norm(step):
        ...     return (step.h_x.norm(dim=-1) * step.mask_x).sum(1) / step.mask_x.sum(1)
    """

    backbone: Backbone
    family: Family | None  # None for a model without language tags, which trains on cross-entropy alone
    batch: Batch
    seed: StepSeed = StepSeed()
    teacher: PreTrainedModel | None = None  # gives the batch its soft targets; by default the model itself does
    learns_from_h_y: bool = False
    loss_scale: Tensor | None = None  # under fp16, what a sum over tokens will be multiplied by
    sampled_head: chunked.SampledHead | None = None  # for a cross-entropy over only some of the vocabulary

    def __post_init__(self) -> None:
        self.name = "ce" if self.batch.origin == REAL else self.batch.origin
        self.pairs, self.tokens = self.batch.rows, self.batch.tokens
        self.src_lang = [example.x.language for example in self.batch.examples]
        self.tgt_lang = [example.y.language for example in self.batch.examples]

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
    def learning_h_y(self) -> Tensor:
        """Returns H_y with its gradient, if `learns_from_h_y`."""
        return self._y.states

    @property
    def mask_y(self) -> Tensor:
        return self._y.mask

    def mixed_sequence(self, fraction: float = 1.0) -> MixedSequence:
        """Mixes x and y in a random fraction of the rows. A row's mix depends only on the step and its own tokens."""
        assert self.family is not None
        template, pad_id = self.family.template, self.family.pad_id
        # Never none: under FSDP every process must make the same passes.
        count = max(1, math.floor(fraction * self.pairs + 0.5))
        rows = np.sort(np.random.default_rng(astuple(self.seed)).permutation(self.pairs)[:count])
        examples = [self.batch.examples[row] for row in rows.tolist()]
        # A source whose language is unknown, or is only read, has no tag to start the decoder with.
        can_write = self.family.languages.can_write
        sources = [e.x if can_write(e.x.language) else replace(e.x, language=e.y.language) for e in examples]
        x, mask_x = pad_rows([template.decoder_input(source) for source in sources], pad_id)
        y, mask_y = pad_rows([template.decoder_input(example.y) for example in examples], pad_id)
        width = min(x.size(1), y.size(1))
        keys = [hash((*example.x.as_source, -2, *example.y.as_target)) % 2**63 for example in examples]
        draws = [np.random.default_rng([self.seed.seed, self.seed.step, key]).random(width) for key in keys]
        ids, mask = mixed_sequence(x, y, mask_x, mask_y, torch.from_numpy(np.stack(draws)), pad_id)
        parts = torch.from_numpy(rows), ids, mask, mask.flatten().nonzero()[:, 0]
        return MixedSequence._make(to_device(part, self.batch.labels.device) for part in parts)

    def decode(self, z: MixedSequence) -> tuple[Tensor, ...]:
        """Returns the decoder's states (R,k,d) for z after reading x, and after reading y. One pass gives both."""
        both = self.backbone.stacked(self._x, self._y.detached(), z.rows)
        return self.backbone.predict(both, z.ids.repeat(2, 1)).chunk(2)

    def logits(self, states: Tensor) -> Tensor:
        """Turns decoder states (…,d) into whole logits (…,V), in float32."""
        return self.backbone.head(states).float()

    def over_vocabulary(self, kernel: chunked.Kernel, *states: Tensor, head: OutputHead | None = None) -> Tensor:
        """Sums a loss on the logits of decoder states (N,d), without ever holding those logits whole."""
        return chunked.vocabulary_loss(head or self.backbone.head, kernel, *states, loss_scale=self.loss_scale)

    def cross_entropy(self, smoothing: float = 0.0) -> Tensor:
        """Sums the cross-entropy of p(y | x). A teacher's soft targets take the place of label smoothing."""
        if weight := self.batch.soft_target_weight:
            kernel = chunked.soft_cross_entropy(self.labels, self._teacher_logits(), weight)
            return self.over_vocabulary(kernel, self.translation_states)
        head = self.sampled_head
        labels = torch.searchsorted(head.rows, self.labels) if head else self.labels
        return self.over_vocabulary(chunked.cross_entropy(labels, smoothing), self.translation_states, head=head)

    @cached_property
    def labels(self) -> Tensor:
        """Returns the real target tokens (N,)."""
        return self.batch.labels.flatten()[self.batch.label_positions]

    @cached_property
    def translation_states(self) -> Tensor:
        """Returns the states (N,d) for p(y | x), one for each of `labels`."""
        return self._predict_labels(self.backbone, self._x)

    def copy_states(self) -> Tensor:
        """Returns the same for p(y | y)."""
        return self._predict_labels(self.backbone, self._y)

    @cached_property
    def teacher_states(self) -> Tensor:
        """Returns the same from the teacher, which reads sources of its own."""
        with evaluating(self._teacher.model), torch.no_grad():
            return self._predict_labels(self._teacher, self._read(self._teacher, self.batch.teacher_sources))

    @cached_property
    def _teacher(self) -> Backbone:
        return self.backbone if self.teacher is None else backbone_of(self.teacher, family=self.family)

    def _teacher_logits(self) -> Callable[[slice], Tensor]:
        """Returns a function that gives the teacher's logits for a slice of `labels`, less what it may not write."""
        teacher, states, device = self._teacher, self.teacher_states, self.labels.device
        suppressed = teacher.model.generation_config.suppress_tokens
        suppressed = to_device(torch.tensor(suppressed), device) if suppressed else None

        # The kernel that asks for them runs with autocast off.
        @torch.autocast(device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type))
        def logits(positions: slice) -> Tensor:
            scores = teacher.head(states[positions])
            return scores if suppressed is None else scores.index_fill_(1, suppressed, -torch.inf)

        return logits

    @cached_property
    def _x(self) -> EncoderOutput:
        return self.backbone.read(self.batch.input_ids, self.batch.attention_mask.bool())

    @cached_property
    def _y(self) -> EncoderOutput:
        with torch.set_grad_enabled(self.learns_from_h_y and torch.is_grad_enabled()):
            return self._read(self.backbone, [example.y for example in self.batch.examples])

    def _read(self, backbone: Backbone, sentences: Sequence[Sentence]) -> EncoderOutput:
        """Encodes each sentence as a source that is to be translated into its row's target language."""
        family, device = self.family, self.batch.input_ids.device
        assert family is not None
        rows = [
            family.template.encoder_input(sentence, language)[: family.max_positions]
            for sentence, language in zip(sentences, self.tgt_lang, strict=True)
        ]
        ids, mask = (to_device(part, device) for part in pad_rows(rows, family.pad_id))
        return backbone.read(ids, mask)

    def _predict_labels(self, backbone: Backbone, encoded: EncoderOutput) -> Tensor:
        states = backbone.predict(encoded, self.batch.decoder_input_ids, self.batch.decoder_attention_mask)
        return states.flatten(0, 1).index_select(0, self.batch.label_positions)


@dataclass(eq=False, kw_only=True)
class StockStep(Step):
    """Takes the cross-entropy from the model's own forward pass, for a user's loss or a model that we can't split."""

    own_pass: partial  # the model's `forward`, with the batch as its keywords
    users_loss: Callable[..., Tensor] | None = None

    def cross_entropy(self, smoothing: float = 0.0) -> Tensor:
        outputs, labels = self.own_pass(), self.own_pass.keywords["labels"]
        if self.users_loss:
            return self.users_loss(outputs, labels, num_items_in_batch=self.tokens) * self.tokens
        if smoothing:
            shifts_labels = not self.backbone.model.config.is_encoder_decoder
            return LabelSmoother(smoothing)(outputs, labels, shifts_labels) * self.tokens
        return outputs["loss"] * self.tokens


def share_passes(steps: Sequence[Step]) -> None:
    """Runs the model once over the rows of all the steps, and each teacher once, and gives every step its states."""
    parts = _joined(steps).translation_states.split([step.tokens for step in steps])
    for step, states in zip(steps, parts, strict=True):
        step.translation_states = states
    taught = [step for step in steps if step.batch.soft_target_weight]
    for teacher in dict.fromkeys(step.teacher for step in taught):
        pupils = [step for step in taught if step.teacher is teacher]
        parts = _joined(pupils).teacher_states.split([step.tokens for step in pupils])
        for step, states in zip(pupils, parts, strict=True):
            step.teacher_states = states


def _joined(steps: Sequence[Step]) -> Step:
    batches, family = [step.batch for step in steps], steps[0].family
    assert family is not None

    labels, positions = stacked([batch.labels for batch in batches], IGNORED_LABEL), []
    for batch, first_row in zip(batches, accumulate((batch.rows for batch in batches), initial=0), strict=False):
        own, width = batch.label_positions, batch.labels.size(1)
        positions.append((own // width + first_row) * labels.size(1) + own % width)
    batch = replace(
        batches[0],
        input_ids=stacked([batch.input_ids for batch in batches], family.pad_id),
        attention_mask=stacked([batch.attention_mask for batch in batches], 0),
        labels=labels,
        decoder_input_ids=stacked([batch.decoder_input_ids for batch in batches], family.pad_id),
        label_positions=torch.cat(positions),
        examples=[example for batch in batches for example in batch.examples],
        teacher_sources=[source for batch in batches for source in batch.teacher_sources],
    )
    return replace(steps[0], batch=batch)
