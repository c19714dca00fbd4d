"""What the losses, the teacher and the search need of a network, whatever its kind."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from hf_zeroshot.models.head import OutputHead

IGNORED_LABEL = -100

Compiler = Callable[[nn.Module], Callable[..., tuple[Tensor, ...]]]


@dataclass(frozen=True)
class Reading:
    """What a network has made of a batch of sources."""

    states: Tensor  # (B,n,d)
    mask: Tensor  # (B,n), true at real tokens

    def detached(self) -> "Reading":
        return Reading(self.states.detach(), self.mask)


class Backbone:
    """An encoder and a decoder."""

    def __init__(self, model: PreTrainedModel, compiler: Compiler = lambda module: module) -> None:
        self.model = model
        self.head = OutputHead(model)
        self._encoder = compiler(model.get_encoder())
        self._decoder = compiler(model.get_decoder())

    def read(self, ids: Tensor, mask: Tensor) -> Reading:
        """Sources (B,n) as `Family.encoder_input` frames them."""
        return Reading(self._encoder(input_ids=ids, attention_mask=mask)[0], mask)

    def predict(self, reading: Reading, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        """The states (B,k,d) that the head turns into the word after each of `ids` (B,k)."""
        return self._decoder(
            input_ids=ids,
            attention_mask=mask,
            encoder_hidden_states=reading.states,
            encoder_attention_mask=reading.mask,
            use_cache=False,
        )[0]

    def stacked(self, first: Reading, second: Reading, rows: Tensor) -> Reading:
        """The given rows of the first reading and then of the second, so that one pass predicts from both."""
        width = max(first.mask.size(1), second.mask.size(1))
        states, masks = [], []
        for reading in (first, second):
            padding = width - reading.mask.size(1)
            states.append(functional.pad(reading.states.index_select(0, rows), (0, 0, 0, padding)))
            masks.append(functional.pad(reading.mask[rows], (0, padding)))
        return Reading(torch.cat(states), torch.cat(masks))

    def embeddings(self) -> list[Tensor]:
        """Every matrix with a row for each token, once."""
        model = self.model
        modules = [model.get_input_embeddings(), model.get_output_embeddings()]
        modules += [model.get_encoder().embed_tokens, model.get_decoder().embed_tokens]
        return list({id(module.weight): module.weight for module in modules}.values())

    def decoder_inputs(self, labels: Tensor) -> Tensor:
        """What the model's own forward pass would feed its decoder for these labels."""
        model = self.model
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            return model.prepare_decoder_input_ids_from_labels(labels)
        shifted = labels.roll(1, 1)
        shifted[:, 0] = model.config.decoder_start_token_id
        return shifted.masked_fill(shifted == IGNORED_LABEL, model.config.pad_token_id)


def backbone_of(model: PreTrainedModel, compiler: Compiler = lambda module: module) -> Backbone:
    return Backbone(model, compiler)
