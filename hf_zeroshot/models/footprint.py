"""How much memory a checkpoint needs to train, from its config alone."""

from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, PretrainedConfig

from hf_zeroshot.models.backbone import backbone_of
from hf_zeroshot.runtime.devices import free_bytes

GIGABYTE = 10**9
_FLOAT = 4
# Numbers that a layer keeps for the backward pass, for each token and unit of width.
_KEPT_BY_A_LAYER = 36
_OVERHEAD = GIGABYTE
# A decoding batch may take this much of the free memory. The rest is for translations longer than expected.
_DECODING_FRACTION = 0.6
# Beyond these, a larger decoding batch is no faster.
_CPU_DECODING_BYTES = 2 * GIGABYTE
_CPU_DECODING_TOKENS = 12_000
_MOST_DECODING_ROWS = 4096


@dataclass(frozen=True)
class ModelSize:
    weights: int
    embedding_weights: int
    width: int
    layers: int

    @classmethod
    def of(cls, config: PretrainedConfig) -> "ModelSize":
        with torch.device("meta"):
            model = (AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM).from_config(config)
        backbone = backbone_of(model)
        embeddings = backbone.embeddings()
        lists = [part for stack in backbone.stacks() for part in stack.children() if type(part) is torch.nn.ModuleList]
        return cls(
            sum(weight.numel() for weight in model.parameters()),
            sum(weight.numel() for weight in embeddings),
            embeddings[0].size(1),
            sum(map(len, lists)),
        )

    def training_bytes(self, tokens: int, lora: bool, teachers: int = 0, recomputes: bool = False) -> int:
        """With frozen embeddings. Each trained weight has a gradient, two moments and a copy in each teacher."""
        trained = 0 if lora else self.weights - self.embedding_weights
        kept = self.layers + 2 * _KEPT_BY_A_LAYER if recomputes else self.layers * _KEPT_BY_A_LAYER
        return _FLOAT * (self.weights + trained * (3 + teachers) + tokens * self.width * kept) + _OVERHEAD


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
