"""A network with an encoder and a decoder."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import EncoderDecoderCache, PreTrainedModel

from hf_zeroshot.models.backbones.base import (
    IGNORED_LABEL,
    Arguments,
    Backbone,
    Compiler,
    DecoderState,
    EncoderOutput,
    Tensors,
)
from hf_zeroshot.models.backbones.shallow_copies import with_replaced
from hf_zeroshot.models.head import OutputHead
from hf_zeroshot.models.padding import by_length, pad_rows

_CROSS_ATTENTIONS = ("encoder_attn", "EncDecAttention")
_CPU_READING_TOKENS = 1024


class EncoderDecoderBackbone(Backbone):
    def __init__(self, model: PreTrainedModel, compiler: Compiler) -> None:
        super().__init__(model)
        self._encoder = compiler(model.get_encoder())
        self._decoder = compiler(model.get_decoder())

    def read(self, ids: Tensor, mask: Tensor) -> EncoderOutput:
        return EncoderOutput(self._encoder(input_ids=ids, attention_mask=mask)[0], mask)

    def predict(self, encoded: EncoderOutput, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._decoder(
            input_ids=ids,
            attention_mask=mask,
            encoder_hidden_states=encoded.states,
            encoder_attention_mask=encoded.mask,
            use_cache=False,
        )[0]

    def stacked(self, first: EncoderOutput, second: EncoderOutput, rows: Tensor) -> EncoderOutput:
        width = max(first.mask.size(1), second.mask.size(1))
        states, masks = [], []
        for encoded in (first, second):
            padding = width - encoded.mask.size(1)
            states.append(functional.pad(encoded.states.index_select(0, rows), (0, 0, 0, padding)))
            masks.append(functional.pad(encoded.mask[rows], (0, padding)))
        return EncoderOutput(torch.cat(states), torch.cat(masks))

    def split_inputs(self, stock: Tensors) -> Tensors:
        return {"attention_mask": torch.ones_like(stock["input_ids"])} | self.completed(stock)

    def completed(self, stock: Tensors) -> Tensors:
        if "decoder_input_ids" in stock or "labels" not in stock:
            return stock
        return {**stock, "decoder_input_ids": self._decoder_inputs(stock["labels"])}

    def generation_inputs(self, stock: Tensors) -> Tensors:
        answers = ("labels", "decoder_input_ids", "decoder_attention_mask") if "labels" in stock else ()
        return {name: value for name, value in stock.items() if name not in answers}

    def _decoder_inputs(self, labels: Tensor) -> Tensor:
        model = self.model
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            return model.prepare_decoder_input_ids_from_labels(labels)
        shifted = labels.roll(1, 1)
        shifted[:, 0] = model.config.decoder_start_token_id
        return shifted.masked_fill(shifted == IGNORED_LABEL, model.config.pad_token_id)

    def begin(self, sources: Sequence[Sequence[int]], prompt: Sequence[int], pad_id: int) -> DecoderState:
        ids, mask = (part.to(self.model.device) for part in pad_rows(sources, pad_id))
        encoded = self._read_in_groups(ids, mask) if ids.device.type == "cpu" else self.read(ids, mask)
        tokens = torch.tensor(prompt, device=self.model.device).expand(len(sources), -1)
        return _EncoderDecoderState(self.model.get_decoder(), self.head, encoded, tokens)

    def _read_in_groups(self, ids: Tensor, mask: Tensor) -> EncoderOutput:
        """Encodes sources in groups of like length. Only the decoder needs many rows at once to be quick."""
        lengths, states = mask.sum(1).tolist(), None
        for rows in by_length(lengths, _CPU_READING_TOKENS, len(lengths)):
            place = rows, slice(lengths[rows[0]])
            part = self.read(ids[place], mask[place]).states
            states = part.new_zeros(*ids.shape, part.size(2)) if states is None else states
            states[place] = part
        assert states is not None
        return EncoderOutput(states, mask)

    def generate_arguments(
        self, sources: Sequence[Sequence[int]], prompt: Sequence[int], pad_id: int, max_length: int, settings: Arguments
    ) -> tuple[Arguments, int]:
        ids, mask = (part.to(self.model.device) for part in pad_rows(sources, pad_id))
        arguments = settings | {"decoder_start_token_id": prompt[0], "max_length": max_length, "max_new_tokens": None}
        if len(prompt) > 1:
            arguments["forced_bos_token_id"] = prompt[1]
        return arguments | {"input_ids": ids, "attention_mask": mask}, len(prompt)

    def stacks(self) -> list[nn.Module]:
        return [self.model.get_encoder(), self.model.get_decoder()]


class _AmongBeams(nn.Module):
    """Runs cross-attention with a sentence's beams as so many queries to one copy of its keys and values."""

    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        self.attention = attention
        self.beams = 1

    def forward(self, hidden_states: Tensor, **arguments: object) -> tuple[object, ...]:
        for name in ("mask", "attention_mask"):
            if isinstance(mask := arguments.get(name), Tensor):
                arguments[name] = mask[:: self.beams]
        queries = hidden_states.reshape(len(hidden_states) // self.beams, -1, hidden_states.size(2))
        output, *rest = self.attention(queries, **arguments)
        return output.reshape(hidden_states.shape), *rest


class _EncoderDecoderState:
    def __init__(self, decoder: nn.Module, head: OutputHead, encoded: EncoderOutput, tokens: Tensor) -> None:
        # Some of the attention kernels for accelerators take the queries to have the keys' padding.
        if tokens.device.type == "cpu":
            decoder = with_replaced(
                decoder, lambda name, part: _AmongBeams(part) if name in _CROSS_ATTENTIONS else None
            )
        self._decoder, self._head, self._tokens = decoder, head, tokens
        self._shared = [part for part in decoder.modules() if isinstance(part, _AmongBeams)]
        self._states, self._mask = encoded.states, encoded.mask
        self._cache: EncoderDecoderCache = None

    def logits(self) -> Tensor:
        output = self._decoder(
            input_ids=self._tokens,
            encoder_hidden_states=self._states,
            encoder_attention_mask=self._mask,
            cache=self._cache,
            use_cache=True,
        )
        self._cache = output.cache
        return self._head(output[0][:, -1]).float()

    def advance(self, tokens: Tensor, rows: Tensor | None, sources: Tensor | None) -> None:
        self._tokens = tokens.reshape(-1, 1)
        if rows is None:
            return
        self._cache.self_attention_cache.reorder_cache(rows)
        if sources is None and len(rows) == len(self._mask):
            return
        # From now on the cache stands in for the states, of which only the shape is read.
        self._states, self._mask = self._states[:1].expand(len(rows), -1, -1), self._mask[rows]
        cross_cache = self._cache.cross_attention_cache
        if not self._shared:
            cross_cache.reorder_cache(rows)
        elif sources is not None:
            cross_cache.reorder_cache(sources)
        for attention in self._shared:
            attention.beams = len(rows) // len(cross_cache.layers[0].keys)
