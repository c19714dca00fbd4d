"""The model, and the settings that its size and the machine decide."""

import statistics
from dataclasses import dataclass
from itertools import product

import torch
from transformers import PretrainedConfig, PreTrainedModel

from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.models.backbone import backbone_of
from hf_zeroshot.models.footprint import GIGABYTE, ModelSize
from hf_zeroshot.models.loading import load_config, load_model
from hf_zeroshot.runs.init.draft import Draft
from hf_zeroshot.runtime.devices import free_bytes, has_fast_bf16
from hf_zeroshot.runtime.errors import UsageError, require_extra

# Padded tokens in a step. A CPU takes few steps in all, so it gains more from small ones.
_TUNING_TOKENS = {"cpu": 700, "accelerator": 4000}
_FEWEST_TOKENS = 300
_USABLE_MEMORY = 0.85
# Adam moves each weight by about the rate. This gives t5-small the rate that suited it best on validation data.
_RATE_FOR_UNIT_WEIGHTS = 1.5
_RATE_LIMITS = (5e-6, 1e-3)
_LORA_RATE_FACTOR = 4
# A narrower network spends its time outside the matrix products.
_NARROWEST_FOR_BF16 = 256
_DROPOUTS = {"dropout", "dropout_rate", "attention_dropout", "activation_dropout"}
_DROPOUTS |= {"encoder_layerdrop", "decoder_layerdrop"}


@dataclass(frozen=True)
class _Shape:
    examples: int  # the fewest that it needs
    cpu_minutes: float  # and the least time, without an accelerator
    width: int
    layers: int
    vocabulary: int
    tokens: int
    rate: float


_SHAPES = (
    _Shape(2_000_000, 10_000, 512, 6, 32000, 8000, 1e-3),
    _Shape(300_000, 600, 256, 3, 16000, 4000, 2e-3),
    _Shape(0, 0, 128, 2, 4000, 1500, 4e-3),
)


def choose_new_model(draft: Draft, data: TrainingData, device: torch.device, minutes: float | None) -> None:
    examples = sum(len(part.rows) for part in data.pairs)
    shape = next(
        shape
        for shape in _SHAPES
        if examples >= shape.examples and (device.type != "cpu" or (minutes or 0) >= shape.cpu_minutes)
    )
    characters = {character for texts in data.text_by_language(5000).values() for text in texts for character in text}
    config: dict[str, float] = {"d_model": shape.width, "encoder_layers": shape.layers, "decoder_layers": shape.layers}
    config |= {"init_std": round(0.45 / shape.width**0.5, 2)}
    config |= {f"{side}_attention_heads": max(4, shape.width // 64) for side in ("encoder", "decoder")}
    draft.choose("model.config", config, f"a new model, sized for {examples:,} examples and this machine")
    draft.choose("model.vocab_size", max(shape.vocabulary, 2 * len(characters)), "learnt from the training text")
    draft.choose("training.max_tokens_per_batch", shape.tokens, "suits a model of this size")
    draft.choose("training.muon", True, "learns faster than AdamW from random weights")
    draft.choose("training.learning_rate", shape.rate, "for Muon at this width")
    draft.choose("training.label_smoothing_factor", 0.1, "the usual value for a new translation model")
    _choose_precision(draft, device, shape.width)


def choose_fine_tuning(draft: Draft, name: str, device: torch.device, teachers: int) -> None:
    config = load_config(name)
    size = ModelSize.of(config)
    lora = _fit_memory(draft, size, device, teachers)
    rate = _RATE_FOR_UNIT_WEIGHTS * _typical_weight(load_model(name, config)) / size.width
    rate = min(max(rate * (_LORA_RATE_FACTOR if lora else 1), _RATE_LIMITS[0]), _RATE_LIMITS[1])
    draft.choose("training.learning_rate", float(f"{rate:.0e}"), "in proportion to the checkpoint's weights and width")
    draft.choose("decoding.length_penalty", 1.0, "what pretrained checkpoints expect")
    draft.choose("evaluation.baseline", True, "scores the checkpoint first, to show before and after")
    _choose_precision(draft, device, size.width)


def choose_checkpoints_dropout(draft: Draft, config: PretrainedConfig, passes: float) -> None:
    """It slows learning, and a run that sees no row twice has nothing to overfit."""
    active = [key for key, value in config.to_dict().items() if key in _DROPOUTS and value]
    if active and passes <= 1:
        draft.choose("model.config", dict.fromkeys(active, 0.0), "no row is seen twice, so dropout would only slow it")


def _fit_memory(draft: Draft, size: ModelSize, device: torch.device, teachers: int) -> bool:
    """Returns whether it takes LoRA. Smaller micro-batches are tried first, as they change no result."""
    free, step_tokens = free_bytes(device), _TUNING_TOKENS["cpu" if device.type == "cpu" else "accelerator"]
    parts = [count for count in (1, 2, 4, 8) if step_tokens / count >= _FEWEST_TOKENS]
    for (lora, recomputes), count in product([(False, False), (True, False), (True, True)], parts):
        needed = size.training_bytes(step_tokens // count, lora, teachers, recomputes)
        if needed <= _USABLE_MEMORY * free:
            break
    else:
        raise UsageError(
            f"Even with LoRA, this model needs about {needed / GIGABYTE:.1f} GB to train, and {free / GIGABYTE:.1f} GB "
            "are free. Choose a smaller --model, or run init on the machine that will train."
        )
    room = f"the free {free / GIGABYTE:.0f} GB"
    if lora:
        require_extra("peft", "Training this model in the free memory")
        draft.choose("model.lora", {"r": 16, "alpha": 32}, f"training every weight would not fit {room}")
    else:
        draft.choose("model.freeze_embeddings", True, f"faster, and no worse; the rest fits {room} without LoRA")
    draft.choose("training.max_tokens_per_batch", step_tokens // count, f"suits the {device.type} and its memory")
    if count > 1:
        draft.choose("training.gradient_accumulation_steps", count, f"a whole step at once would not fit {room}")
    if recomputes:
        draft.choose("training.activation_checkpointing", True, f"slower, but nothing else fits {room}")
    return lora


def _typical_weight(model: PreTrainedModel) -> float:
    """The median of the root mean squares of the layers' matrices."""
    embeddings = set(backbone_of(model).embeddings())
    matrices = [weight.detach() for weight in model.parameters() if weight.ndim == 2 and weight not in embeddings]
    return statistics.median(float(matrix[:64].float().square().mean().sqrt()) for matrix in matrices)


def _choose_precision(draft: Draft, device: torch.device, width: int) -> None:
    if not has_fast_bf16(device):
        draft.choose("training.bf16", False, f"this {device.type} has no fast bf16")
    elif width < _NARROWEST_FOR_BF16:
        draft.choose("training.bf16", False, "too narrow a model to gain from it")
    else:
        draft.choose("training.bf16", True, f"faster on this {device.type}")
