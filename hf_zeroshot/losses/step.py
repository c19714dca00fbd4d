"""The passes through the model that one micro-batch needs. Each runs once, on first use."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hf_zeroshot.models.family import Example, Family, Sentence
from hf_zeroshot.models.head import OutputHead
from hf_zeroshot.models.padding import pad_rows

IGNORED_LABEL = -100


class Step:
    """What a loss term may read. A function in `extra_losses` can rely on these:

    - `h_x` (B,n,d) and `h_y` (B,m,d): the encoder's states for the source and the target. `h_y` is a constant.
    - `mask_x` (B,n) and `mask_y` (B,m): true at real tokens.
    - `src_lang` and `tgt_lang`: each row's language codes.
    """

    def __init__(
        self,
        model: Any,
        family: Family | None,
        batch: Mapping[str, Any],
        seeds: tuple[int, int, int],
        learns_from_h_y: bool,
        compile_module: Callable[[Any], Any] = lambda module: module,
        teacher: Any = None,
    ) -> None:
        self.head = OutputHead(model)
        self.batch = batch
        self.seed, self.number, self.place = seeds
        self._model = model
        self._family = family
        self._teacher = teacher
        self._encoder = compile_module(model.get_encoder())
        self._decoder = compile_module(model.get_decoder())
        self._learns_from_h_y = learns_from_h_y

    @property
    def family(self) -> Family:
        assert self._family is not None, "terms that need tags are refused before training"
        return self._family

    @property
    def examples(self) -> Sequence[Example]:
        return self.batch["examples"].rows

    @property
    def src_lang(self) -> list[str]:
        return [example.x.language for example in self.examples]

    @property
    def tgt_lang(self) -> list[str]:
        return [example.y.language for example in self.examples]

    @cached_property
    def mask_x(self) -> Tensor:
        mask = self.batch.get("attention_mask")
        return torch.ones_like(self.batch["input_ids"], dtype=torch.bool) if mask is None else mask.bool()

    @cached_property
    def h_x(self) -> Tensor:
        return self._encode(self.batch["input_ids"], self.mask_x)

    @property
    def mask_y(self) -> Tensor:
        return self._y[1]

    @property
    def h_y(self) -> Tensor:
        return self.learning_h_y.detach()

    @cached_property
    def learning_h_y(self) -> Tensor:
        """H_y with its gradient, if any active term wants that."""
        with torch.set_grad_enabled(self._learns_from_h_y and torch.is_grad_enabled()):
            return self._encode(*self._y)

    @cached_property
    def _y(self) -> tuple[Tensor, Tensor]:
        return self._as_sources([example.y for example in self.examples])

    @cached_property
    def _label_positions(self) -> Tensor:
        # Our collator finds them ahead, since searching on a GPU makes the host wait.
        known = self.batch.get("label_positions")
        return (self.batch["labels"].flatten() != IGNORED_LABEL).nonzero()[:, 0] if known is None else known

    @cached_property
    def labels(self) -> Tensor:
        """(N,): the real target tokens."""
        return self.batch["labels"].flatten()[self._label_positions]

    @cached_property
    def translation_states(self) -> Tensor:
        """(N,d): the decoder's states for p(y | x), one for each of `labels`."""
        return self._predict_labels(self.h_x, self.mask_x)

    @cached_property
    def copy_states(self) -> Tensor:
        """The same for p(y | y)."""
        return self._predict_labels(self.learning_h_y, self.mask_y)

    def teacher_logits(self, sources: Sequence[Sentence]) -> Callable[[slice], Tensor]:
        """Those of p(y | another source) for any slice of `labels`, by the teacher or else the model itself."""
        step = self if self._teacher is None else Step(self._teacher, self._family, self.batch, (0, 0, 0), False)
        states, device = step._constant_states(sources), self.labels.device.type
        # The kernel that asks for them runs with autocast off.
        as_now = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        return as_now(lambda positions: step.head(states[positions]))

    def _constant_states(self, sources: Sequence[Sentence]) -> Tensor:
        was_training = self._model.training
        self._model.eval()
        try:
            with torch.no_grad():
                ids, mask = self._as_sources(sources)
                return self._predict_labels(self._encode(ids, mask), mask)
        finally:
            self._model.train(was_training)

    def states_over_both(self, rows: Tensor, z: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The decoder's states at the real positions of z, over H_x and over H_y of the given rows, in one pass."""
        device = self.h_x.device
        rows, z, positions = (part.to(device, non_blocking=True) for part in (rows, z, mask.flatten().nonzero()[:, 0]))
        width = max(self.h_x.size(1), self.h_y.size(1))
        states = [functional.pad(h.index_select(0, rows), (0, 0, 0, width - h.size(1))) for h in (self.h_x, self.h_y)]
        masks = [functional.pad(real[rows], (0, width - real.size(1))) for real in (self.mask_x, self.mask_y)]
        over_x, over_y = self._decode(z.repeat(2, 1), torch.cat(states), torch.cat(masks)).chunk(2)
        return over_x.flatten(0, 1).index_select(0, positions), over_y.flatten(0, 1).index_select(0, positions)

    def _as_sources(self, sentences: Sequence[Sentence]) -> tuple[Tensor, Tensor]:
        family, device = self.family, self.batch["input_ids"].device
        rows = [
            family.encoder_input(sentence, example.y.language)[: family.max_positions]
            for sentence, example in zip(sentences, self.examples, strict=True)
        ]
        ids, mask = pad_rows(rows, family.pad_id)
        return ids.to(device, non_blocking=True), mask.to(device, non_blocking=True)

    def _encode(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self._encoder(input_ids=ids, attention_mask=mask)[0]

    def _decode(self, ids: Tensor, states: Tensor, mask: Tensor, own_mask: Tensor | None = None) -> Tensor:
        return self._decoder(
            input_ids=ids,
            attention_mask=own_mask,
            encoder_hidden_states=states,
            encoder_attention_mask=mask,
            use_cache=False,
        )[0]

    def _predict_labels(self, states: Tensor, mask: Tensor) -> Tensor:
        decoded = self._decode(self.batch["decoder_input_ids"], states, mask, self.batch.get("decoder_attention_mask"))
        return decoded.flatten(0, 1).index_select(0, self._label_positions)
