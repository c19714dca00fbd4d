"""Estimates the memory that a model needs to train and to decode, from its config alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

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
        vocabulary: The number of tokens that the model writes.
        layers: Of the encoder and the decoder together. A pretrained encoder's, which are mostly frozen, don't count.
        features: The numbers that enter and leave all linear layers, for one token.
        decoding_row_bytes: The keys and values of one typical beam, in float32.
        has_new_rows: Whether tokens were added. Their rows learn, so Adam then holds the whole embedding matrix.
    """

    weights: int
    embedding_weights: int
    vocabulary: int
    hidden_size: int
    layers: int
    features: int
    decoding_row_bytes: int
    has_new_rows: bool = False

    @classmethod
    def of(cls, config: PretrainedConfig) -> "ModelSize":
        with torch.device("meta"):
            model = (AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM).from_config(config)
        backbone = backbone_of(model)
        lists = [part for stack in backbone.stacks() for part in stack.children() if type(part) is nn.ModuleList]
        vocabulary, hidden_size = backbone.head.projection.weight.shape
        row = decoding_bytes(config, torch.float32, source=0, output=_TYPICAL_TOKENS, beams=1)
        return cls(
            weights=model.num_parameters(),
            embedding_weights=sum(weight.numel() for weight in backbone.embeddings()),
            vocabulary=vocabulary,
            hidden_size=hidden_size,
            layers=sum(map(len, lists)),
            features=linear_features(lists),
            decoding_row_bytes=row - _LOGIT_BYTES * vocabulary,
        )

    def with_vocabulary(self, tokens: int) -> "ModelSize":
        """Returns the size of the same model with a vocabulary of so many tokens."""
        embeddings = self.embedding_weights // self.vocabulary * tokens
        weights = self.weights - self.embedding_weights + embeddings
        return replace(self, weights=weights, embedding_weights=embeddings, vocabulary=tokens)

    def training_bytes(self, settings: Mapping[str, Any], device: str) -> int:
        """Estimates the peak memory of a whole run on one device: its steps, and its decoding for pairs and scores.

        Args:
            settings: The run's, by recipe keys such as `training.max_tokens_per_batch`.
            device: Torch's name for the device's type.
        """
        on = {key.partition(".")[2] for key, value in settings.items() if value}
        on_cpu, tokens = device == "cpu", settings.get("training.max_tokens_per_batch") or 0
        lora, mixed_precision = "lora" in on, bool(on & {"bf16", "fp16"})
        trains_embeddings = self.has_new_rows or not on & {"lora", "freeze_embeddings", "freeze_encoder"}
        trained = _LORA_WEIGHTS * self.layers * self.hidden_size if lora else self.weights - self.embedding_weights
        trained += self.embedding_weights if trains_embeddings else 0
        generates = bool(on & {"distillation_ratio", "back_translation_ratio"})
        has_ema_teacher = generates and settings.get("training.teacher_average_steps") != 0
        # The weights, Adam's two moments and the teachers stay for the whole run.
        resident = _FLOAT * (self.weights + trained * (2 + has_ema_teacher + ("retain" in on)))

        kept = self.features * (_KEPT_UNDER_LORA if lora else _KEPT_PER_FEATURE)
        kept *= _KEPT_IN_MIXED_PRECISION if mixed_precision else 1
        if on & {"activation_checkpointing", "gradient_checkpointing"}:
            kept = self.layers * self.hidden_size + 2 * kept / self.layers
        kept *= tokens * (_KEPT_WITH_ALIGNMENT if any(name.endswith("_weight") for name in on) else 1)
        logits = max(_CPU_LOSS_POSITIONS * self.vocabulary, 0 if on_cpu else _ACCELERATOR_LOGITS)
        logits = min(logits, tokens * self.vocabulary)
        # The head's gradient and the embedding's exist apart before they are added up.
        spare_gradient = self.vocabulary * self.hidden_size if trains_embeddings else 0
        half_copies = 2 * self.weights if mixed_precision else 0
        step = _FLOAT * (trained + spare_gradient + kept + logits * (2 if mixed_precision else 1))

        # On an accelerator a decoding batch shrinks to what is free, so a small one is enough.
        rows = _CPU_DECODING_TOKENS // _TYPICAL_TOKENS if on_cpu else _FEWEST_DECODING_ROWS
        decoding = min(rows * (self.decoding_row_bytes + _LOGIT_BYTES * self.vocabulary), _CPU_DECODING_BYTES)
        return int(resident + half_copies + max(step, decoding) + (_CPU_OVERHEAD if on_cpu else _ACCELERATOR_OVERHEAD))


def linear_features(modules: Iterable[nn.Module]) -> int:
    """Counts the numbers that enter and leave all the modules' linear layers, for one token."""
    linears = (part for module in modules for part in module.modules() if isinstance(part, nn.Linear))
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
