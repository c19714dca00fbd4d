"""Loads checkpoints' weights into a model that exists already, and refuses any that is missing or left over."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.training import sharding

Weights = dict[str, Tensor]

_ADAPTER_FILE = "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."
_NAMED = 3


def load_weights(model: nn.Module, checkpoints: Sequence[Path]) -> None:
    """Gives a model the weights of a checkpoint, or the mean of several. Under FSDP every process must call it."""
    mean: Weights = {}
    for count, checkpoint in enumerate(checkpoints, 1):
        saved = _read(checkpoint)
        if mean:
            _refuse_mismatch(checkpoint, mean.keys() - saved.keys(), saved.keys() - mean.keys())
        for name, weight in saved.items():
            is_averaged = name in mean and weight.is_floating_point()
            mean[name] = mean[name].float().lerp(weight.float(), 1 / count) if is_averaged else weight
    last = checkpoints[-1]
    try:
        if (last / _ADAPTER_FILE).is_file():
            _load_adapter(model, mean, last)
        else:
            _load_whole(model, mean, last)
    except RuntimeError as error:
        if not (mismatch := next((line for line in str(error).splitlines() if "size mismatch" in line), None)):
            raise
        raise UsageError(f"{last} is of another model: {mismatch.strip()} Use that run's model settings.") from None


def _read(checkpoint: Path) -> Weights:
    files = [*checkpoint.glob(_ADAPTER_FILE)] or [*checkpoint.glob("model.safetensors")]
    if files := files or sorted(checkpoint.glob("model-*-of-*.safetensors")):
        return {name: weight for file in files for name, weight in load_file(file).items()}
    if (older := checkpoint / "pytorch_model.bin").is_file():
        return torch.load(older, map_location="cpu", weights_only=True)
    raise UsageError(
        f"{checkpoint} holds no whole model. Under FSDP, save one with fsdp_state_dict_type: FULL_STATE_DICT, "
        "and resume with the launch that wrote the checkpoint."
    )


def _load_whole(model: nn.Module, saved: Weights, checkpoint: Path) -> None:
    own = dict(model.named_parameters(remove_duplicate=False))
    weights, used = {}, set()
    for name, like in (dict(model.named_buffers()) | own).items():
        weight, keys = (saved[name], [name]) if name in saved else _under_original_names(model, name, like, saved)
        if weight is not None:
            weights[name] = weight
            used.update(keys)
    # Tied weights are saved once, and fixed sinusoids never.
    never_saved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    covered = {id(weight) for name, weight in own.items() if name in weights or name in never_saved}
    _refuse_mismatch(checkpoint, [name for name in own if id(own[name]) not in covered], saved.keys() - used)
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
    _refuse_mismatch(checkpoint, missing, set(result.unexpected_keys) - {"prompt_embeddings"})


def _refuse_mismatch(checkpoint: Path, missing: Collection[str], unexpected: Collection[str]) -> None:
    faults = [
        f"{verb} {', '.join(sorted(names)[:_NAMED])}" + (f" and {len(names) - _NAMED} more" * (len(names) > _NAMED))
        for verb, names in (("lacks", missing), ("has the unknown", unexpected))
        if names
    ]
    if faults:
        raise UsageError(
            f"The weights in {checkpoint} do not fit the model: it {', and it '.join(faults)}. "
            "Use the model and the LoRA settings of the run that wrote it, or another checkpoint."
        )
