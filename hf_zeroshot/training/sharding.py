"""FSDP2, and a whole model to decode with beside the sharded one."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_zeroshot.runtime.errors import UsageError


def refuse_unsupported(accelerator: Accelerator) -> None:
    if not accelerator.is_fsdp2 or accelerator.state.fsdp_plugin.cpu_ram_efficient_loading:
        raise UsageError("FSDP needs fsdp_version: 2 and fsdp_cpu_ram_efficient_loading: false. Set those.")


def is_sharded(model: nn.Module) -> bool:
    return isinstance(model, FSDPModule)


def shard(model: nn.Module, plugin: FullyShardedDataParallelPlugin) -> None:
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


def whole(weight: Tensor) -> Tensor:
    """For a sharded weight, every process must call it."""
    return weight.full_tensor() if isinstance(weight, DTensor) else weight


class WholeCopy:
    """Of a model that is about to be sharded. It waits in the host's memory, and visits the device to decode."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._sharded = model
        self._copy = copy.deepcopy(model).cpu()

    @contextmanager
    def on(self, device: torch.device) -> Iterator[PreTrainedModel]:
        """With the present weights, gathered one at a time. Every process must call it."""
        self._copy.to(device)
        self._copy.config = self._sharded.config
        with torch.no_grad():
            for name, weight in self._copy.named_parameters():
                weight.copy_(whole(self._sharded.get_parameter(name)))
        try:
            yield self._copy
        finally:
            self._copy.cpu()


def set_whole_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    set_model_state_dict(model, {**weights}, options=StateDictOptions(full_state_dict=True, strict=False))
