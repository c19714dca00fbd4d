"""FSDP2 for encoder-decoder models."""

from typing import Any

from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer


def shard(model: Any, plugin: Any) -> None:
    """Each layer by itself, and all that is left together.

    accelerate would give the input embedding and the head a unit of their own. But the encoder and the decoder
    reach that same weight through other modules, and the chunked loss reads it without calling any.
    """
    options = {
        "mp_policy": plugin.mixed_precision_policy or MixedPrecisionPolicy(),
        "offload_policy": plugin.cpu_offload,
    }
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            fully_shard(module, reshard_after_forward=plugin.reshard_after_forward, **options)
    fully_shard(model, **options)


def whole_weights(model: Any) -> dict[str, Any]:
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def set_whole_weights(model: Any, weights: dict[str, Any]) -> None:
    set_model_state_dict(model, weights, options=StateDictOptions(full_state_dict=True, strict=False))
