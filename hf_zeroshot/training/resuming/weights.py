"""Loads checkpoints' weights into a model that exists already, and refuses any that is missing or left over."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from hf_zeroshot.models.folders.opening import refuse_unfit_weights
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.storage.model_files import ADAPTER_WEIGHTS, PICKLED_WEIGHT_FILES, WEIGHT_FILES
from hf_zeroshot.training import sharding

Weights = dict[str, Tensor]

_PEFT_PREFIX = "base_model.model."
_ADVICE = "Use the model and the LoRA settings of the run that wrote them, or another checkpoint."


def load_weights(model: nn.Module, checkpoints: Sequence[Path]) -> None:
    """Gives a model the weights of a checkpoint, or the mean of several. Under FSDP every process must call it."""
    mean: Weights = {}
    for count, checkpoint in enumerate(checkpoints, 1):
        saved = _read(checkpoint)
        if mean:
            missing, unexpected = mean.keys() - saved.keys(), saved.keys() - mean.keys()
            refuse_unfit_weights(checkpoint, _ADVICE, missing=missing, unexpected=unexpected)
        for name, weight in saved.items():
            is_averaged = name in mean and weight.is_floating_point()
            mean[name] = mean[name].float().lerp(weight.float(), 1 / count) if is_averaged else weight
    last = checkpoints[-1]
    try:
        if (last / ADAPTER_WEIGHTS).is_file():
            _load_adapter(model, mean, last)
        else:
            _load_whole(model, mean, last)
    except RuntimeError as error:
        refuse_unfit_weights(last, _ADVICE, misshapen=re.findall(r"size mismatch for (\S+):", str(error)))
        raise


def _read(checkpoint: Path) -> Weights:
    for patterns, read in (
        ([ADAPTER_WEIGHTS], load_file),
        (WEIGHT_FILES, load_file),
        (PICKLED_WEIGHT_FILES, _unpickle),
    ):
        if files := [file for pattern in patterns for file in checkpoint.glob(pattern) if file.suffix != ".json"]:
            return {name: weight for file in files for name, weight in read(file).items()}
    raise UsageError(
        f"{checkpoint} holds no whole model. Under FSDP, save one with fsdp_state_dict_type: FULL_STATE_DICT, "
        "and resume with the launch that wrote the checkpoint."
    )


def _unpickle(file: Path) -> Weights:
    return torch.load(file, map_location="cpu", weights_only=True)


def _load_whole(model: nn.Module, saved: Weights, checkpoint: Path) -> None:
    own = dict(model.named_parameters(remove_duplicate=False))
    weights = {}
    used: set[str] = set()
    for name, like in (dict(model.named_buffers()) | own).items():
        weight, keys = (saved[name], [name]) if name in saved else _under_original_names(model, name, like, saved)
        if weight is not None:
            weights[name] = weight
            used.update(keys)
    # Tied weights are saved once, and fixed sinusoids never.
    never_saved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    covered = {id(weight) for name, weight in own.items() if name in weights or name in never_saved}
    missing = [name for name in own if id(own[name]) not in covered]
    refuse_unfit_weights(checkpoint, _ADVICE, missing=missing, unexpected=saved.keys() - used)
    if sharding.is_sharded(model):
        sharding.set_whole_weights(model, weights)
    else:
        model.load_state_dict(weights, strict=False)


def _under_original_names(
    model: nn.Module, name: str, like: Tensor, saved: Mapping[str, Tensor]
) -> tuple[Tensor | None, Collection[str]]:
    """Finds a weight that `save_pretrained` renamed or cut up, as it does for Gemma 3 and for experts.

    Returns:
        The weight, or None if it is not there, and the keys that it was saved under.
    """
    if not isinstance(model, PreTrainedModel):
        return None, ()
    blank = torch.empty(like.shape, device="meta")
    parts = revert_weight_conversion(model, {name: blank})
    if not parts.keys() <= saved.keys():
        return None, ()
    if next(iter(parts.values())) is blank:
        return saved[next(iter(parts))], parts.keys()
    # Cutting up the weight's own positions shows where each saved number belongs.
    weight = torch.empty(like.numel(), dtype=like.dtype)
    for key, places in revert_weight_conversion(model, {name: torch.arange(like.numel()).view(like.shape)}).items():
        if places.shape != saved[key].shape:
            return None, ()
        weight[places.flatten()] = saved[key].flatten().to(like.dtype)
    return weight.view(like.shape), parts.keys()


def _load_adapter(model: nn.Module, saved: Weights, checkpoint: Path) -> None:
    if not hasattr(model, "peft_config"):
        raise UsageError(f"{checkpoint} holds a PEFT adapter, and this model has none. Give it the same adapter first.")
    from peft import PeftModel, set_peft_model_state_dict

    if not isinstance(model, PeftModel):
        saved = {name.removeprefix(_PEFT_PREFIX): weight for name, weight in saved.items()}
    result = set_peft_model_state_dict(model, saved)
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    # PEFT loads a learnt prompt by itself, and still reports it.
    missing = [name for name in result.missing_keys if name in trained and not name.startswith("prompt_encoder.")]
    unexpected = set(result.unexpected_keys) - {"prompt_embeddings"}
    refuse_unfit_weights(checkpoint, _ADVICE, missing=missing, unexpected=unexpected)
