"""The one account of memory: what a model needs to train and to decode, from its config alone."""

from dataclasses import dataclass, replace

import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, PretrainedConfig

from hf_zeroshot.models.backbone import backbone_of
from hf_zeroshot.runtime.devices import free_bytes

GIGABYTE = 10**9
_FLOAT = 4
# What the process holds before any model: on a CPU the libraries, and on a GPU their workspaces.
_CPU_OVERHEAD, _ACCELERATOR_OVERHEAD = 0.7 * GIGABYTE, 0.3 * GIGABYTE
# LoRA's weights at rank 16, for each layer and unit of hidden size.
_LORA_WEIGHTS = 16 * 24
# Logits that the loss works on at once: within a CPU's cache, or enough to keep a GPU busy.
_CPU_LOGITS, _ACCELERATOR_LOGITS = 2**20, 2**26
# Each chunk of the loss reads the whole head, which fewer positions would not pay for.
_FEWEST_POSITIONS = 256
# A decoding batch may take this much of the free memory. The rest is for translations longer than expected.
_DECODING_FRACTION = 0.6
# Beyond these, a larger decoding batch is no faster.
_CPU_DECODING_BYTES = 2 * GIGABYTE
_CPU_DECODING_TOKENS = 12_000
_MOST_DECODING_ROWS = 4096


@dataclass(frozen=True)
class ModelSize:
    """Counts what decides a model's need of memory.

    Attributes:
        weights: All of them.
        embedding_weights: Those in matrices with a row for each token.
        vocabulary: The number of those rows.
        layers: Of the encoder and the decoder together.
        activations: The numbers that all layers keep for the backward pass, for one token.
    """

    weights: int
    embedding_weights: int
    vocabulary: int
    hidden_size: int
    layers: int
    activations: int

    @classmethod
    def of(cls, config: PretrainedConfig) -> "ModelSize":
        with torch.device("meta"):
            model = (AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM).from_config(config)
        backbone = backbone_of(model)
        embeddings = backbone.embeddings()
        lists = [part for stack in backbone.stacks() for part in stack.children() if type(part) is torch.nn.ModuleList]
        layers = sum(map(len, lists))
        return cls(
            weights=sum(weight.numel() for weight in model.parameters()),
            embedding_weights=sum(weight.numel() for weight in embeddings),
            vocabulary=embeddings[0].size(0),
            hidden_size=embeddings[0].size(1),
            layers=layers,
            activations=layers * 36 * embeddings[0].size(1),
        )

    @property
    def width(self) -> int:
        return self.hidden_size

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
    ) -> int:
        """Estimates the peak of a whole run: its steps, and the decoding for pairs, validation and scores."""
        trained = _LORA_WEIGHTS * self.layers * self.hidden_size if lora else self.weights - self.embedding_weights
        trained += self.embedding_weights * trains_embeddings
        kept = self.layers * self.hidden_size + 2 * self.activations // self.layers if recomputes else self.activations
        overhead = _CPU_OVERHEAD if device == "cpu" else _ACCELERATOR_OVERHEAD
        return int(_FLOAT * (self.weights + trained * (3 + teachers) + tokens * kept) + overhead)


def loss_positions(vocabulary: int, device: str) -> int:
    """Returns how many positions' logits the loss holds at once."""
    return max(_FEWEST_POSITIONS, (_CPU_LOGITS if device == "cpu" else _ACCELERATOR_LOGITS) // vocabulary)


def _first_of(config: PretrainedConfig, *names: str) -> int:
    return next((value for name in names if isinstance(value := getattr(config, name, None), int)), 0)


def decoding_bytes(config: PretrainedConfig, dtype: torch.dtype, source: int, output: int, beams: int) -> int:
    """Returns the memory that decoding one sentence takes, from the tokens of its source and of its translation."""
    text = config if config.is_encoder_decoder else config.get_text_config()
    hidden, heads = text.hidden_size, _first_of(text, "decoder_attention_heads", "num_attention_heads") or 1
    layers = _first_of(text, "decoder_layers", "num_decoder_layers", "num_hidden_layers")
    keys = (_first_of(text, "num_key_value_heads") or heads) * (_first_of(text, "d_kv", "head_dim") or hidden // heads)
    feed_forward = _first_of(text, "encoder_ffn_dim", "d_ff", "intermediate_size") or 4 * hidden
    # One more layer's worth is held while the cache grows or is reordered.
    cache = 2 * (layers + 1) * keys * dtype.itemsize * (source + output)
    logits = 2 * _FLOAT * text.vocab_size
    reading = source * ((3 * feed_forward + 6 * hidden) * dtype.itemsize + 2 * _FLOAT * heads * source)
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
