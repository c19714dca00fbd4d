"""Gives the losses, the teacher and the search one way to run a network, whatever its kind."""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedModel

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.models.batch import pad_rows, stacked
from hf_zeroshot.models.family import Family, has_pretrained_encoder, text_config
from hf_zeroshot.models.templates import IGNORED_LABEL


class OutputHead:
    """Turns decoder states into the logits that the model itself would give, with its scale, bias and soft cap.

    Attributes:
        learning_rows: Where only a few tokens' rows are trained, those rows. The others then need no gradient.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        config = text_config(model.config)
        self.projection = model.get_output_embeddings()
        self.learning_rows: list[int] | None = getattr(self.projection, "learning_rows", None)
        self.bias: Tensor | None = getattr(model, "final_logits_bias", None)
        self.soft_cap: float | None = getattr(config, "final_logit_softcapping", None)
        self.scale: float = (getattr(config, "logit_scale", None) or 1.0) / getattr(config, "logits_scaling", 1.0)
        if getattr(config, "scale_decoder_outputs", False):
            self.scale *= config.d_model**-0.5

    @property
    def is_plain(self) -> bool:
        """Tells whether multiplying by the weight is all that the projection does: no adapter, shard or hook."""
        return (
            type(self.projection) is nn.Linear
            and type(self.projection.weight) in (nn.Parameter, Tensor)
            and self.projection.bias is None
            and not (self.projection._forward_hooks or self.projection._forward_pre_hooks)
            and "forward" not in vars(self.projection)
        )

    @property
    def weight(self) -> Tensor:
        return self.projection.weight

    def scaled(self, states: Tensor) -> Tensor:
        return states if self.scale == 1 else states * self.scale

    def __call__(self, states: Tensor) -> Tensor:
        logits = self.projection(self.scaled(states))
        logits = logits if self.bias is None else logits.add_(self.bias[0])
        return (logits / self.soft_cap).tanh() * self.soft_cap if self.soft_cap else logits


Tensors = dict[str, Tensor]
Arguments = dict[str, object]
Stack = Callable[..., tuple[Tensor, ...]]
Compiler = Callable[[nn.Module], Stack]


@dataclass(eq=False)
class EncoderOutput:
    """Holds what the encoder made of a batch of sources."""

    states: Tensor  # (B,n,d)
    mask: Tensor  # (B,n), true at real tokens

    def detached(self) -> "EncoderOutput":
        return EncoderOutput(self.states.detach(), self.mask)


class DecoderState(Protocol):
    """Holds a batch of translations while they are generated."""

    def logits(self) -> Tensor:
        """Returns the logits (rows,V) of each row's next token."""

    def advance(self, tokens: Tensor, rows: Tensor | None, sources: Tensor | None) -> None:
        """Appends `tokens` to the given rows, and drops the others. None keeps all.

        `sources` are the sentences that remain. Each has the same number of rows, and they stand together.
        """


_CPU_READING_TOKENS = 1024


class Backbone:
    """Runs a model's encoder, decoder and head apart. Its subclasses make other kinds of network look the same."""

    def __init__(self, model: PreTrainedModel, compiler: Compiler) -> None:
        self.model = model
        self.head = OutputHead(model)
        self._compiled = list(map(compiler, self.stacks()))

    def stacks(self) -> list[nn.Module]:
        """Lists the parts that text passes through before the head."""
        return [self.model.get_encoder(), self.model.get_decoder()]

    def embeddings(self) -> list[Tensor]:
        """Lists every matrix with a row for each token, once."""
        modules = [self.model.get_input_embeddings(), self.model.get_output_embeddings()]
        modules += [stack.embed_tokens for stack in self.stacks() if hasattr(stack, "embed_tokens")]
        return list({id(module.weight): module.weight for module in modules}.values())

    def read(self, ids: Tensor, mask: Tensor) -> EncoderOutput:
        """Encodes sources (B,n), framed by the template's `encoder_input`."""
        return EncoderOutput(self._compiled[0](input_ids=ids, attention_mask=mask)[0], mask)

    def predict(self, encoded: EncoderOutput, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        """Returns the states (B,k,d) that the head turns into the token after each of `ids` (B,k)."""
        return self._compiled[-1](
            input_ids=ids,
            attention_mask=mask,
            encoder_hidden_states=self._attended(encoded.states),
            encoder_attention_mask=encoded.mask,
            use_cache=False,
        )[0]

    def _attended(self, states: Tensor) -> Tensor:
        """Gives the encoder's states the decoder's width, where the two differ."""
        return self.model.enc_to_dec_proj(states) if hasattr(self.model, "enc_to_dec_proj") else states

    def stacked(self, first: EncoderOutput, second: EncoderOutput, rows: Tensor) -> EncoderOutput:
        """Joins the given rows of two encoder outputs, so that one decoder pass predicts from both."""
        states = stacked([first.states.index_select(0, rows), second.states.index_select(0, rows)])
        return EncoderOutput(states, stacked([first.mask[rows], second.mask[rows]]))

    def completed(self, stock: Tensors) -> Tensors:
        """Adds to a collator's batch what the forward pass needs once its labels are taken away."""
        if "decoder_input_ids" in stock or "labels" not in stock:
            return stock
        return {**stock, **self._for_decoder(stock["labels"])}

    def _for_decoder(self, labels: Tensor) -> Tensors:
        model = self.model
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            return {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels)}
        shifted = labels.roll(1, 1)
        shifted[:, 0] = model.config.decoder_start_token_id
        return {"decoder_input_ids": shifted.masked_fill(shifted == IGNORED_LABEL, model.config.pad_token_id)}

    def split_inputs(self, stock: Tensors) -> Tensors:
        """Turns a collator's batch into the tensors of a `Batch`: sources, decoder inputs and labels."""
        return {"attention_mask": torch.ones_like(stock["input_ids"])} | self.completed(stock)

    def stock_inputs(self, split: Tensors) -> Tensors:
        """Turns the tensors of a `Batch` into arguments of the model's own forward pass."""
        return split

    def generation_inputs(self, stock: Tensors) -> Tensors:
        """Takes the answers out of a collator's batch, for `generate`."""
        answers = ("labels", "decoder_input_ids", "decoder_attention_mask") if "labels" in stock else ()
        return {name: value for name, value in stock.items() if name not in answers}

    def begin(self, sources: Sequence[Sequence[int]], prompt: Sequence[int], pad_id: int) -> DecoderState:
        """Starts to translate, from the template's `encoder_input` of each source and its `prompt`."""
        ids, mask = (part.to(self.model.device) for part in pad_rows(sources, pad_id))
        encoded = self._read_in_groups(ids, mask) if ids.device.type == "cpu" else self.read(ids, mask)
        tokens = torch.tensor(prompt, device=self.model.device).expand(len(sources), -1)
        attended = EncoderOutput(self._attended(encoded.states), encoded.mask)
        return _EncoderDecoderState(self.stacks()[1], self.head, attended, tokens)

    def _read_in_groups(self, ids: Tensor, mask: Tensor) -> EncoderOutput:
        """Encodes sources in groups of like length. Only the decoder needs many rows at once to be quick."""
        lengths, states = mask.sum(1).tolist(), None
        unread = sorted(range(len(lengths)), key=lambda row: -lengths[row])
        while unread:
            width = lengths[unread[0]]
            count = max(1, _CPU_READING_TOKENS // (width + 2))
            rows, unread = unread[:count], unread[count:]
            part = self.read(ids[rows, :width], mask[rows, :width]).states
            states = part.new_zeros(*ids.shape, part.size(2)) if states is None else states
            states[rows, :width] = part
        assert states is not None
        return EncoderOutput(states, mask)

    def generate_arguments(
        self, sources: Sequence[Sequence[int]], prompt: Sequence[int], pad_id: int, max_length: int, settings: Arguments
    ) -> tuple[Arguments, int]:
        """Returns the arguments that make the model's `generate` do the same, and where its output's new tokens start.

        `max_length` counts the prompt and not the source. `settings` are more arguments of `generate`.
        """
        ids, mask = (part.to(self.model.device) for part in pad_rows(sources, pad_id))
        arguments = settings | {"decoder_start_token_id": prompt[0], "max_length": max_length, "max_new_tokens": None}
        if len(prompt) > 1:
            arguments["forced_bos_token_id"] = prompt[1]
        return arguments | {"input_ids": ids, "attention_mask": mask}, len(prompt)


class PretrainedEncoderBackbone(Backbone):
    """Runs a pretrained encoder and the decoder that it was given here."""

    def read(self, ids: Tensor, mask: Tensor) -> EncoderOutput:
        # Training lends the encoder the states that its frozen layers have given before.
        if kept := getattr(self.model.encoder, "frozen_states", None):
            return EncoderOutput(kept.read(self.model.encoder, ids, mask), mask)
        return super().read(ids, mask)

    def _for_decoder(self, labels: Tensor) -> Tensors:
        """Moves each row's tag, which `stock_row` puts before its labels, to the start of the decoder's inputs."""
        # Given labels, the model's own forward pass warns of a change that was made in transformers 4.12.
        warnings.filterwarnings("ignore", "Version v4.12.0 introduces", FutureWarning)
        inputs = labels.masked_fill(labels == IGNORED_LABEL, self.model.config.pad_token_id)
        return {"decoder_input_ids": inputs[:, :-1], "labels": labels[:, 1:].contiguous()}

    def stacks(self) -> list[nn.Module]:
        return [self.model.encoder, self.model.decoder.model.decoder]


def _takes_ready_mask(decoder: PreTrainedModel, tokens: Tensor) -> bool:
    """Tells whether an accelerator decodes one token, with attention that takes any mask. FlashAttention does not."""
    return tokens.size(1) == 1 and not tokens.is_cpu and decoder.config._attn_implementation in ("sdpa", "eager")


def _ready_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Makes a mask (B,n) additive for one query. transformers would look at it first, which makes the host wait."""
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min / 4)[:, None, None]


class _EncoderDecoderState:
    def __init__(self, decoder: nn.Module, head: OutputHead, encoded: EncoderOutput, tokens: Tensor) -> None:
        self._decoder, self._head, self._tokens = decoder, head, tokens
        self._states, self._mask = encoded.states, encoded.mask
        self._cache: EncoderDecoderCache = None

    def logits(self) -> Tensor:
        own_mask, source_mask = None, self._mask
        if _takes_ready_mask(self._decoder, self._tokens):
            length = 1 + (self._cache.get_seq_length() if self._cache else 0)
            own_mask = _ready_mask(source_mask.new_ones(len(source_mask), length), self._states.dtype)
            source_mask = _ready_mask(source_mask, self._states.dtype)
        output = self._decoder(
            input_ids=self._tokens,
            attention_mask=own_mask,
            encoder_hidden_states=self._states,
            encoder_attention_mask=source_mask,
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
        # A sentence's beams have the same source, so its keys and values need no reordering among them.
        if sources is None and len(rows) == len(self._mask):
            return
        # From now on the cache stands in for the states, of which only the shape is read.
        self._states, self._mask = self._states[:1].expand(len(rows), -1, -1), self._mask[rows]
        self._cache.cross_attention_cache.reorder_cache(rows)


# A sentence's states are those after this fraction of the layers, under the model's final norm.
ALIGNED_DEPTH = 0.6
# A shorter opening that all prompts share is not worth a pass of its own.
_LEAST_SHARED = 8


class PromptOutput(EncoderOutput):
    """Holds prompts (B,n), padded on the right. Their sentences' states cost a pass, which runs on first use."""

    def __init__(self, backbone: "CausalBackbone", ids: Tensor, lengths: Tensor, tracks_gradients: bool) -> None:
        self.ids, self.lengths = ids, lengths
        self._backbone, self._tracks_gradients = backbone, tracks_gradients

    @cached_property
    def _indices(self) -> tuple[Tensor, Tensor]:
        return self._backbone.sentence_indices(self.ids, self.lengths)

    @cached_property
    def states(self) -> Tensor:  # type: ignore[override]
        with torch.set_grad_enabled(self._tracks_gradients):
            return self._backbone.aligned_states(self.ids, self._indices[0])

    @cached_property
    def mask(self) -> Tensor:  # type: ignore[override]
        return self._indices[1]

    def detached(self) -> EncoderOutput:
        """Fixes the states. A prediction reads the prompt anew, so its gradient still passes through it."""
        return PromptOutput(self._backbone, self.ids, self.lengths, tracks_gradients=False)


class CausalBackbone(Backbone):
    """Runs a decoder-only model. Its encoder output is the prompt itself, which each prediction continues."""

    def __init__(self, model: PreTrainedModel, compiler: Compiler, family: Family | None) -> None:
        super().__init__(model, compiler)
        self._family = family

    def read(self, ids: Tensor, mask: Tensor) -> EncoderOutput:
        real_first = (~mask.bool()).int().argsort(dim=1, stable=True)
        return PromptOutput(self, ids.gather(1, real_first), mask.sum(1), torch.is_grad_enabled())

    def predict(self, encoded: EncoderOutput, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        assert isinstance(encoded, PromptOutput)
        whole, indices = _continued(encoded.ids, encoded.lengths, ids)
        return self._states_at(self._compiled[-1], whole, indices)

    def stacked(self, first: EncoderOutput, second: EncoderOutput, rows: Tensor) -> EncoderOutput:
        assert isinstance(first, PromptOutput) and isinstance(second, PromptOutput)
        lengths = torch.cat([first.lengths[rows], second.lengths[rows]])
        return PromptOutput(self, stacked([first.ids[rows], second.ids[rows]]), lengths, torch.is_grad_enabled())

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
        """A view of the decoder with fewer layers. It is a shallow copy, so that the user's is never patched."""
        decoder = copy.copy(self.model.get_decoder())
        name, layers = next((name, part) for name, part in decoder.named_children() if isinstance(part, nn.ModuleList))
        decoder._modules = {**decoder._modules, name: layers[: max(1, round(ALIGNED_DEPTH * len(layers)))]}
        # A patched forward is bound to the original.
        vars(decoder).pop("forward", None)
        return decoder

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

    def completed(self, stock: Tensors) -> Tensors:
        return stock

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
        mask = self._mask
        # A sliding window needs a mask of its own.
        if _takes_ready_mask(self._decoder, self._tokens) and not any(self._cache.is_sliding):
            mask = _ready_mask(mask, self._head.projection.weight.dtype)
        states = self._decoder(
            input_ids=self._tokens, attention_mask=mask, position_ids=positions, cache=self._cache, use_cache=True
        )[0]
        return self._head(states[:, -1]).float()

    def advance(self, tokens: Tensor, rows: Tensor | None, sources: Tensor | None) -> None:
        self._tokens = tokens.reshape(-1, 1)
        if rows is not None:
            self._cache.reorder_cache(rows)
        self._mask = functional.pad(self._mask if rows is None else self._mask[rows], (0, 1), value=True)


def backbone_of(
    model: PreTrainedModel, compiler: Compiler = lambda module: module, family: Family | None = None
) -> Backbone:
    """Returns the backbone that runs a model's parts. The model itself is not changed.

    Args:
        model: A stock model, without a distributed or PEFT wrapper.
        compiler: Applied to each stack of layers, as `torch.compile` would be.
        family: Tells a decoder-only model which of a prompt's tokens are the sentence.
    """
    if has_pretrained_encoder(model.config):
        return PretrainedEncoderBackbone(model, compiler)
    if model.config.is_encoder_decoder:
        return Backbone(model, compiler)
    return CausalBackbone(model, compiler, family)
