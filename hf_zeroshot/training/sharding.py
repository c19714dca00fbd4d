"""Shards a model with FSDP2, and keeps a whole copy of it to decode with."""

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

from hf_zeroshot.common.errors import UsageError


def refuse_unsupported(accelerator: Accelerator) -> None:
    if not accelerator.is_fsdp2 or accelerator.state.fsdp_plugin.cpu_ram_efficient_loading:
        raise UsageError("FSDP needs fsdp_version: 2 and fsdp_cpu_ram_efficient_loading: false. Set those.")


def is_sharded(model: nn.Module) -> bool:
    return isinstance(model, FSDPModule)


def shard(model: nn.Module, plugin: FullyShardedDataParallelPlugin) -> None:
    """Shards each layer by itself, and all that is left together.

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


def reshard(model: nn.Module) -> None:
    """Lets go of the weights that a forward pass gathered, where no backward pass follows to do that."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def whole(weight: Tensor) -> Tensor:
    """Gathers a weight if it is sharded. Then every process must call it."""
    return weight.full_tensor() if isinstance(weight, DTensor) else weight


class WholeCopy:
    """Copies a model that is about to be sharded. The copy waits in the host's memory until it has to decode."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._sharded = model
        self._copy = copy.deepcopy(model).cpu()

    @contextmanager
    def on(self, device: torch.device) -> Iterator[PreTrainedModel]:
        """Moves the copy to the device and gives it the present weights. Every process must call it."""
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
