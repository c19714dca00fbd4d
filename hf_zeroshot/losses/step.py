"""The passes through the model that one micro-batch needs. Each runs once, on first use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from hf_zeroshot.models.backbones.base import Backbone, EncoderOutput
from hf_zeroshot.models.batch import Batch
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.padding import pad_rows
from hf_zeroshot.models.text_tokenizer import Example, Sentence
from hf_zeroshot.runtime.changes import evaluating
from hf_zeroshot.runtime.devices import to_device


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
