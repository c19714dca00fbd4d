"""Estimates the memory that a model needs to train and to decode, from its config alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, PretrainedConfig

from hf_zeroshot.common.devices import free_bytes
from hf_zeroshot.models.backbones import backbone_of
from hf_zeroshot.models.family import has_pretrained_encoder, text_config

GIGABYTE = 10**9
_FLOAT = 4
# A search holds one step's logits while it computes the next.
_LOGIT_BYTES = 2 * _FLOAT
# What the process holds before any model: on a CPU the libraries, and on a GPU their workspaces.
_CPU_OVERHEAD, _ACCELERATOR_OVERHEAD = 0.7 * GIGABYTE, 0.3 * GIGABYTE
# A pretrained encoder's tokenizer and embeddings are held in two orders while the decoder's tokens are put first.
_ENCODER_TOKEN_BYTES = 4000
# LoRA's weights at rank 16, for each layer and unit of hidden size.
_LORA_WEIGHTS = 16 * 24
# Numbers kept for the backward pass, for each number that enters or leaves a linear layer.
_KEPT_PER_FEATURE, _KEPT_UNDER_LORA = 1.1, 1.6
_KEPT_IN_MIXED_PRECISION = 0.65
# The alignment terms add passes, mostly without gradients or over a few rows.
_KEPT_WITH_ALIGNMENT = 1.25
# The loss holds one chunk of logits at a time: so many positions on a CPU, and so many numbers on a GPU.
_CPU_LOSS_POSITIONS, _ACCELERATOR_LOGITS = 256, 2**26
# A typical source, for a decoding batch.
_TYPICAL_TOKENS = 20
# A decoding batch may take this much of the free memory. The rest is for translations longer than expected.
_DECODING_FRACTION = 0.6
# Beyond these, a larger decoding batch is no faster.
_CPU_DECODING_BYTES = 2 * GIGABYTE
_CPU_DECODING_TOKENS = 12_000
_FEWEST_DECODING_ROWS, _MOST_DECODING_ROWS = 64, 4096


@dataclass(frozen=True)
class ModelSize:
    """Counts what decides a model's need of memory.

    Attributes:
        weights: All of them.
        embedding_weights: Those in matrices with a row for each token.
        vocabulary: The number of those rows.
        layers: Of the encoder and the decoder together.
        features: The numbers that enter and leave all linear layers, for one token.
        decoding_row_bytes: The keys and values of one typical beam, in float32.
        written: The tokens of a decoder that has fewer of them than its encoder.
        encoder_layers: Those of a pretrained encoder, which may be frozen. The embeddings above are then its own.
        encoder_layer_weights: The weights of one of those layers.
        encoder_layer_features: The features of one.
        has_new_rows: Whether tokens were added. Their rows learn, so Adam then holds the whole embedding matrix.
    """

    weights: int
    embedding_weights: int
    vocabulary: int
    hidden_size: int
    layers: int
    features: int
    decoding_row_bytes: int
    written: int = 0
    encoder_layers: int = 0
    encoder_layer_weights: int = 0
    encoder_layer_features: int = 0
    has_new_rows: bool = False

    @classmethod
    def of(cls, config: PretrainedConfig) -> "ModelSize":
        with torch.device("meta"):
            model = (AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM).from_config(config)
        backbone = backbone_of(model)
        pretrained = list(model.encoder.encoder.layer) if has_pretrained_encoder(config) else []
        embeddings = [model.get_input_embeddings().weight] if pretrained else backbone.embeddings()
        lists = [part for stack in backbone.stacks() for part in stack.children() if type(part) is nn.ModuleList]
        layers, written = [*pretrained, *chain(*lists)], len(backbone.head.projection.weight)
        row = decoding_bytes(config, torch.float32, source=0, output=_TYPICAL_TOKENS, beams=1)
        return cls(
            weights=_weights([model]),
            embedding_weights=sum(weight.numel() for weight in embeddings),
            vocabulary=embeddings[0].size(0),
            hidden_size=backbone.head.projection.weight.size(1),
            layers=len(layers),
            features=_features(layers),
            decoding_row_bytes=row - _LOGIT_BYTES * written,
            written=written if pretrained else 0,
            encoder_layers=len(pretrained),
            encoder_layer_weights=_weights(pretrained[:1]),
            encoder_layer_features=_features(pretrained[:1]),
        )

    def with_vocabulary(self, tokens: int) -> "ModelSize":
        """Returns the size of the same model with a vocabulary of so many tokens."""
        embeddings = self.embedding_weights // self.vocabulary * tokens
        weights = self.weights - self.embedding_weights + embeddings
        return replace(self, weights=weights, embedding_weights=embeddings, vocabulary=tokens)

    def training_bytes(
        self,
        tokens: int,
        lora: bool = False,
        teachers: int = 0,
        recomputes: bool = False,
        *,
        device: str = "cpu",
        mixed_precision: bool = False,
        trains_embeddings: bool = False,
        aligns: bool = False,
        frozen_encoder: bool | int | None = None,
    ) -> int:
        """Estimates the peak memory of a whole run: its steps, and its decoding for pairs, validation and scores.

        Args:
            tokens: The padded tokens of a micro-batch, as `max_tokens_per_batch` counts them.
            lora: Whether only LoRA's weights are trained in the layers.
            teachers: The copies of the trained weights: one for an EMA teacher, and one for `retain`.
            recomputes: Whether activation checkpointing is on.
            device: Torch's name for the device's type.
            mixed_precision: Whether bf16 or fp16 is on.
            trains_embeddings: Whether any row of the embeddings learns.
            aligns: Whether a term such as OT or agreement is on.
            frozen_encoder: The recipe's `model.freeze_encoder`.
        """
        on_cpu, trains_embeddings = device == "cpu", trains_embeddings or self.has_new_rows
        frozen, written = 0, self.written or self.vocabulary
        if self.encoder_layers:
            trains_embeddings = frozen_encoder is False
            is_whole = frozen_encoder is None or frozen_encoder is True
            frozen = self.encoder_layers if is_whole else min(frozen_encoder or 0, self.encoder_layers)
        trained = _LORA_WEIGHTS * self.layers * self.hidden_size if lora else self.weights - self.embedding_weights
        trained += (self.embedding_weights if trains_embeddings else 0) - frozen * self.encoder_layer_weights
        # The weights, Adam's two moments and the teachers stay for the whole run.
        resident = _FLOAT * (self.weights + trained * (2 + teachers))

        kept = (self.features - frozen * self.encoder_layer_features) * (
            _KEPT_UNDER_LORA if lora else _KEPT_PER_FEATURE
        )
        kept *= _KEPT_IN_MIXED_PRECISION if mixed_precision else 1
        if recomputes:
            kept = self.layers * self.hidden_size + 2 * kept / self.layers
        kept *= tokens * (_KEPT_WITH_ALIGNMENT if aligns else 1)
        logits = max(_CPU_LOSS_POSITIONS * written, 0 if on_cpu else _ACCELERATOR_LOGITS)
        logits = min(logits, tokens * written)
        # The head's gradient and the embedding's exist apart before they are added up.
        spare_gradient = self.vocabulary * self.hidden_size if trains_embeddings else 0
        multiplied = self.weights - (self.embedding_weights if self.encoder_layers else 0)
        half_copies = 2 * multiplied if mixed_precision else 0
        step = _FLOAT * (trained + spare_gradient + kept + logits * (2 if mixed_precision else 1)) + half_copies

        # On an accelerator a decoding batch shrinks to what is free, so a small one is enough.
        rows = _CPU_DECODING_TOKENS // _TYPICAL_TOKENS if on_cpu else _FEWEST_DECODING_ROWS
        batch = min(rows * (self.decoding_row_bytes + _LOGIT_BYTES * written), _CPU_DECODING_BYTES)
        decoding = batch + half_copies
        if self.encoder_layers and on_cpu:
            resident += _ENCODER_TOKEN_BYTES * self.vocabulary
        return int(resident + max(step, decoding) + (_CPU_OVERHEAD if on_cpu else _ACCELERATOR_OVERHEAD))


def _weights(modules: Sequence[nn.Module]) -> int:
    return sum(weight.numel() for module in modules for weight in module.parameters())


def _features(layers: Sequence[nn.Module]) -> int:
    linears = (part for layer in layers for part in layer.modules() if isinstance(part, nn.Linear))
    return sum(part.in_features + part.out_features for part in linears)


def _first_of(config: PretrainedConfig, *names: str) -> int:
    return next((value for name in names if isinstance(value := getattr(config, name, None), int)), 0)


def decoding_bytes(config: PretrainedConfig, dtype: torch.dtype, source: int, output: int, beams: int) -> int:
    """Returns the memory that decoding one sentence takes, from the tokens of its source and of its translation."""
    text = text_config(config)
    hidden, heads = text.hidden_size, _first_of(text, "decoder_attention_heads", "num_attention_heads") or 1
    layers = _first_of(text, "decoder_layers", "num_decoder_layers", "num_hidden_layers")
    keys = (_first_of(text, "num_key_value_heads") or heads) * (_first_of(text, "d_kv", "head_dim") or hidden // heads)
    reader = config.encoder if has_pretrained_encoder(config) else text
    feed_forward = _first_of(reader, "encoder_ffn_dim", "d_ff", "intermediate_size") or 4 * hidden
    # One more layer's worth is held while the cache grows or is reordered.
    cache = 2 * (layers + 1) * keys * dtype.itemsize * (source + output)
    logits = _LOGIT_BYTES * text.vocab_size
    reading = source * ((3 * feed_forward + 6 * reader.hidden_size) * dtype.itemsize + 2 * _FLOAT * heads * source)
    return beams * (cache + logits) + reading


def decoding_batch_size(
    config: PretrainedConfig,
    device: torch.device,
    dtype: torch.dtype,
    source: int,
    output: int,
    beams: int,
    workers: int = 1,
) -> int:
    """Returns how many sentences of these lengths to decode at once, in each of `workers` that share the device."""
    budget, rows = _DECODING_FRACTION * free_bytes(device) / workers, _MOST_DECODING_ROWS
    if device.type == "cpu":
        budget, rows = min(budget, _CPU_DECODING_BYTES), _CPU_DECODING_TOKENS // (source + 1)
    return max(1, min(int(budget // decoding_bytes(config, dtype, source, output, beams)), rows // beams))
