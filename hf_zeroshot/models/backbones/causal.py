"""The backbone of a decoder-only model. Its encoder output is the prompt itself, which each prediction continues."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache, PreTrainedModel

from hf_zeroshot.models.backbones.base import (
    IGNORED_LABEL,
    Arguments,
    Backbone,
    Compiler,
    DecoderState,
    EncoderOutput,
    Tensors,
)
from hf_zeroshot.models.backbones.shallow_copies import with_children
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.head import OutputHead
from hf_zeroshot.models.padding import pad_rows
from hf_zeroshot.runtime.errors import UsageError

# A sentence's states are those after this fraction of the layers, under the model's final norm.
ALIGNED_DEPTH = 0.6
# A shorter opening that all prompts share is not worth a pass of its own.
_LEAST_SHARED = 8

Stack = Callable[..., tuple[Tensor, ...]]


class PromptOutput(EncoderOutput):
    """Holds prompts (B,n), padded on the right. Their sentences' states cost a pass, which runs on first use."""

    def __init__(self, backbone: "CausalBackbone", ids: Tensor, lengths: Tensor, tracks_gradients: bool) -> None:
        self.ids, self.lengths = ids, lengths
        self._backbone, self._tracks_gradients = backbone, tracks_gradients

    @cached_property
    def _indices(self) -> tuple[Tensor, Tensor]:
        return self._backbone.sentence_indices(self.ids, self.lengths)

    @cached_property
    def states(self) -> Tensor:
        with torch.set_grad_enabled(self._tracks_gradients):
            return self._backbone.aligned_states(self.ids, self._indices[0])

    @property
    def mask(self) -> Tensor:
        return self._indices[1]

    def detached(self) -> EncoderOutput:
        """Fixes the states. A prediction reads the prompt anew, so its gradient still passes through it."""
        return PromptOutput(self._backbone, self.ids, self.lengths, tracks_gradients=False)


class CausalBackbone(Backbone):
    shifts_labels = True

    def __init__(self, model: PreTrainedModel, compiler: Compiler, family: Family | None) -> None:
        super().__init__(model)
        self._family = family
        self._decoder = compiler(model.get_decoder())

    def read(self, ids: Tensor, mask: Tensor) -> EncoderOutput:
        real_first = (~mask.bool()).int().argsort(dim=1, stable=True)
        return PromptOutput(self, ids.gather(1, real_first), mask.sum(1), torch.is_grad_enabled())

    def predict(self, encoded: EncoderOutput, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        assert isinstance(encoded, PromptOutput)
        whole, indices = _continued(encoded.ids, encoded.lengths, ids)
        return self._states_at(self._decoder, whole, indices)

    def stacked(self, first: EncoderOutput, second: EncoderOutput, rows: Tensor) -> EncoderOutput:
        assert isinstance(first, PromptOutput) and isinstance(second, PromptOutput)
        width = max(first.ids.size(1), second.ids.size(1))
        ids = [functional.pad(encoded.ids[rows], (0, width - encoded.ids.size(1))) for encoded in (first, second)]
        lengths = torch.cat([first.lengths[rows], second.lengths[rows]])
        return PromptOutput(self, torch.cat(ids), lengths, torch.is_grad_enabled())

    def sentence_indices(self, ids: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Finds the positions (B,m) of each prompt's sentence, with a mask. Without a family, all tokens count."""
        rows = [row[:length] for row, length in zip(ids.tolist(), lengths.tolist(), strict=True)]
        spans = [self._family.template.source_span(row) if self._family else (0, len(row)) for row in rows]
        indices, mask = pad_rows([range(start, end) for start, end in spans], 0)
        return indices.where(mask, indices[:, :1]).to(ids.device), mask.to(ids.device)

    def aligned_states(self, ids: Tensor, indices: Tensor) -> Tensor:
        return self._states_at(self._lower_layers, ids[:, : int(indices.max()) + 1], indices)

    @cached_property
    def _lower_layers(self) -> Stack:
        decoder = self.model.get_decoder()
        name, layers = next((name, part) for name, part in decoder.named_children() if isinstance(part, nn.ModuleList))
        return with_children(decoder, {name: layers[: max(1, round(ALIGNED_DEPTH * len(layers)))]})

    def _states_at(self, stack: Stack, ids: Tensor, indices: Tensor) -> Tensor:
        # Checkpointed layers keep no cache, and shards need every process to make the same passes.
        recomputes = self.model.is_activation_checkpointing and self.model.training
        is_sharded = any(hasattr(part, "unshard") for part in self.model.get_decoder().modules())
        may_share = ids.device.type == "cpu" and not recomputes and not is_sharded
        is_known = self._family is not None and self.model.config.model_type in self._family.kind.model_types
        shared = _shared_length(ids[:, : int(indices.min())]) if may_share and is_known else 0
        cache = {"cache": _opening_cache(stack, ids, shared)} if shared else {}
        states = stack(input_ids=ids[:, shared:], use_cache=bool(shared), **cache)[0]
        return states.gather(1, (indices - shared).unsqueeze(2).expand(-1, -1, states.size(2)))

    def split_inputs(self, stock: Tensors) -> Tensors:
        """Cuts each row at its first label. Labels may be left out after that too, as in a conversation."""
        rows, device = _prompts_and_answers(stock), stock["input_ids"].device
        ids, mask = pad_rows([prompt[:-1] for prompt, _, _ in rows], 0)
        split = {
            "input_ids": ids,
            "attention_mask": mask.long(),
            "decoder_input_ids": pad_rows([prompt[-1:] + answer[:-1] for prompt, answer, _ in rows], 0)[0],
            "labels": pad_rows([labels or [IGNORED_LABEL] for _, _, labels in rows], IGNORED_LABEL)[0],
        }
        return {name: part.to(device) for name, part in split.items()}

    def stock_inputs(self, split: Tensors) -> Tensors:
        labels, lengths = split["labels"], split["attention_mask"].sum(1)
        # The last label's token predicts nothing, so any will do.
        ids, indices = _continued(split["input_ids"], lengths, functional.pad(split["decoder_input_ids"], (0, 1)))
        return {"input_ids": ids, "labels": torch.full_like(ids, IGNORED_LABEL).scatter(1, indices[:, 1:], labels)}

    def generation_inputs(self, stock: Tensors) -> Tensors:
        prompts = [prompt for prompt, _, _ in _prompts_and_answers(stock)]
        ids, mask = _padded_on_the_left(prompts, 0, stock["input_ids"].device)
        return {"input_ids": ids, "attention_mask": mask.long()}

    def written(self, generated: Tensor, inputs: Tensors) -> Tensor:
        return generated[:, inputs["input_ids"].size(1) :]

    def begin(self, sources: Sequence[Sequence[int]], prompt: Sequence[int], pad_id: int) -> DecoderState:
        rows = [[*source, *prompt] for source in sources]
        decoder, device = self.model.get_decoder(), self.model.device
        shortest = min(map(len, rows))
        openings = torch.tensor([row[: shortest - 1] for row in rows], dtype=torch.long)
        # Padding goes after the shared opening, where a sliding window would count it.
        shared = 0 if getattr(decoder.config, "sliding_window", None) else _shared_length(openings)
        cache = _opening_cache(decoder, openings.to(device), shared) if shared else DynamicCache(config=decoder.config)
        ids, mask = _padded_on_the_left([row[shared:] for row in rows], pad_id, device)
        return _PromptState(decoder, self.head, cache, ids, functional.pad(mask, (shared, 0), value=True))

    def generate_arguments(
        self, sources: Sequence[Sequence[int]], prompt: Sequence[int], pad_id: int, max_length: int, settings: Arguments
    ) -> tuple[Arguments, int]:
        ids, mask = _padded_on_the_left([[*source, *prompt] for source in sources], pad_id, self.model.device)
        # Here both lengths would count the padded prompt.
        arguments = settings | {"max_new_tokens": max_length - len(prompt), "max_length": None}
        if isinstance(shortest := arguments.pop("min_length", None), int):
            arguments.setdefault("min_new_tokens", max(0, shortest - len(prompt)))
        return arguments | {"input_ids": ids, "attention_mask": mask.long()}, ids.size(1)

    def stacks(self) -> list[nn.Module]:
        return [self.model.get_decoder()]


def _continued(prompts: Tensor, lengths: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Puts each row's ids straight after its prompt, and gives their positions. Padding is last, so needs no mask."""
    indices = lengths.unsqueeze(1) + torch.arange(ids.size(1), device=ids.device)
    return functional.pad(prompts, (0, ids.size(1))).scatter(1, indices, ids), indices


def _prompts_and_answers(stock: Tensors) -> list[tuple[list[int], list[int], list[int]]]:
    """Returns each unpadded row's ids before its first label, its other ids, and their labels."""
    ids = stock["input_ids"]
    labels = stock.get("labels", torch.full_like(ids, IGNORED_LABEL))
    if labels.shape != ids.shape or "position_ids" in stock:
        raise UsageError(
            "A decoder-only model needs one example a row, unpacked, with labels as long as its input_ids and -100 "
            "over the prompt. Tokenise so, or give the trainer text in a `translation` column."
        )
    masks = stock.get("attention_mask", torch.ones_like(ids)).bool()
    rows = []
    for row_ids, row_labels, mask in zip(ids.cpu(), labels.cpu(), masks.cpu(), strict=True):
        tokens, wanted = row_ids[mask].tolist(), row_labels[mask].tolist()
        # Nothing predicts a row's first token.
        start = next((n for n in range(1, len(wanted)) if wanted[n] != IGNORED_LABEL), len(wanted))
        rows.append((tokens[:start], tokens[start:], wanted[start:]))
    return rows


def _shared_length(ids: Tensor) -> int:
    length = int((ids == ids[:1]).all(0).cumprod(0).sum())
    return length if length >= _LEAST_SHARED and len(ids) > 1 else 0


def _opening_cache(stack: Stack, ids: Tensor, length: int) -> DynamicCache:
    """Computes once the keys and values of an opening that all rows share, such as a system prompt."""
    cache = DynamicCache()
    stack(input_ids=ids[:1, :length], cache=cache, use_cache=True)
    cache.batch_repeat_interleave(len(ids))
    return cache


def _padded_on_the_left(rows: Sequence[Sequence[int]], pad_id: int, device: torch.device) -> tuple[Tensor, Tensor]:
    ids, mask = pad_rows([row[::-1] for row in rows], pad_id)
    return ids.flip(1).to(device), mask.flip(1).to(device)


class _PromptState:
    def __init__(self, decoder: nn.Module, head: OutputHead, cache: DynamicCache, tokens: Tensor, mask: Tensor) -> None:
        self._decoder, self._head, self._cache = decoder, head, cache
        self._tokens, self._mask = tokens, mask

    def logits(self) -> Tensor:
        positions = (self._mask.cumsum(1) - 1).clamp_min(0)[:, -self._tokens.size(1) :]
        states = self._decoder(
            input_ids=self._tokens, attention_mask=self._mask, position_ids=positions, cache=self._cache, use_cache=True
        )[0]
        return self._head(states[:, -1]).float()

    def advance(self, tokens: Tensor, rows: Tensor | None, sources: Tensor | None) -> None:
        self._tokens = tokens.reshape(-1, 1)
        if rows is not None:
            self._cache.reorder_cache(rows)
        self._mask = functional.pad(self._mask if rows is None else self._mask[rows], (0, 1), value=True)
