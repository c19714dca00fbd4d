"""Gathers the facts that `defaults.py` chooses from, and applies its choices to the arguments."""

import copy
import os
import statistics
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.trainer_utils import has_length

from hf_zeroshot.common.changes import changed
from hf_zeroshot.common.devices import free_bytes, has_fast_bf16, on_main_process
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.progress import write_line
from hf_zeroshot.models.backbones import backbone_of
from hf_zeroshot.models.families import MODEL_TYPES
from hf_zeroshot.models.memory import ModelSize
from hf_zeroshot.training.batches import DataModule
from hf_zeroshot.training.defaults import Choice, DataFacts, MachineFacts, ModelFacts, choose_settings
from hf_zeroshot.training_args import ZeroShotTrainingArguments, stock_default

# Finds a model's dropout, so that a run can switch it off without changing the model's config.

# Transformers keeps many rates as plain numbers on its layers.
_RATES = ("dropout", "attention_dropout", "activation_dropout", "attn_dropout", "layerdrop")


def dropout_rates(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Returns each module with the name of a rate above 0. An adapter's own dropout is not among them."""
    return [
        (module, name)
        for path, module in model.named_modules()
        if "lora_dropout" not in path
        for name in (("p",) if isinstance(module, nn.Dropout) else _RATES)
        if isinstance(rate := vars(module).get(name), float) and rate > 0
    ]


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Sets the model's dropout and LayerDrop to 0 until the block ends."""
    with ExitStack() as restoring:
        for module, name in dropout_rates(model):
            restoring.enter_context(changed(module, **{name: 0.0}))
        yield


_SECTION, _ROWS, _DTYPE = "training.", "per_device_train_batch_size", "model.dtype"
# Enough rows of a matrix to tell the size of its weights.
_SAMPLED_ROWS = 64


def model_facts(model: PreTrainedModel, can_align: bool, is_pretrained: bool = True) -> ModelFacts:
    """Measures a loaded model."""
    embeddings = set(backbone_of(model).embeddings())
    matrices = [
        weight.detach()[:_SAMPLED_ROWS].float()
        for name, weight in model.named_parameters()
        if weight.ndim == 2 and weight not in embeddings and "lora_" not in name
    ]
    return ModelFacts(
        size=ModelSize.of(model.config),
        is_pretrained=is_pretrained,
        typical_weight=statistics.median(float(matrix.square().mean().sqrt()) for matrix in matrices),
        has_dropout=bool(dropout_rates(model)),
        can_align=can_align,
        is_half_precision=any(weight.requires_grad and weight.itemsize < 4 for weight in model.parameters()),
    )


def machine_facts(
    device: torch.device, processes: int = 1, minutes: float | None = None, model: nn.Module | None = None
) -> MachineFacts:
    """Measures a device. The memory that `model` holds there already counts as free."""
    held = sum(weight.nbytes for weight in model.parameters() if weight.device.type == device.type) if model else 0
    return MachineFacts(device.type, free_bytes(device) + held, has_fast_bf16(device), processes, minutes)


def choices_text(choices: Mapping[str, Choice]) -> str:
    """Lists choices for the log, one a line, each with its reason."""
    lines = [f"  {key.removeprefix(_SECTION)}: {_plain(each.value)} ({each.reason})" for key, each in choices.items()]
    return "\n".join(["method: auto chose these settings. Give any of them yourself to overrule it.", *lines])


def _plain(value: object) -> str:
    return ", ".join(f"{key} {each}" for key, each in value.items()) if isinstance(value, dict) else str(value)


def _given(args: ZeroShotTrainingArguments) -> dict[str, Any]:
    values = {_SECTION + setting.name: getattr(args, setting.name) for setting in fields(args) if setting.init}
    return {key: value for key, value in values.items() if value is not None}


def _choose(
    args: ZeroShotTrainingArguments, model: PreTrainedModel, data: DataFacts, can_align: bool, given: Mapping[str, Any]
) -> dict[str, Choice]:
    # Only `from_pretrained` leaves this attribute. A model made from a checkpoint's config has the name too.
    facts = model_facts(model, can_align, is_pretrained=hasattr(model, "_weight_conversions"))
    machine = machine_facts(args.device, args.world_size, model=model)
    choices = choose_settings(facts, data, machine, _given(args) | dict(given))
    return {key.removeprefix(_SECTION): each for key, each in choices.items() if key.startswith((_SECTION, _DTYPE))}


def chosen_arguments(
    args: ZeroShotTrainingArguments, data: DataModule, has_optimizer: bool
) -> ZeroShotTrainingArguments:
    """Returns new arguments with all that `method="auto"` left open chosen, and logs the choices.

    Which weights train is the script's choice, but their precision may be raised. Every process must call it: the
    main one chooses for all, since their free memory differs.
    """
    given: dict[str, Any] = {"model.lora": hasattr(data.model, "peft_config")}
    given["model.freeze_embeddings"] = not data.model.get_input_embeddings().weight.requires_grad
    if has_optimizer:
        given["training.optim"] = None
    if os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no":
        given["training.bf16"] = None
    if data.model.config.model_type not in MODEL_TYPES:
        raise UsageError(f"method='auto' has no rules for a '{data.model.config.model_type}' model. Leave it out.")
    choices: dict[str, Choice] = {}
    if data.dataset is not None:
        if not has_length(data.dataset):
            if (args.max_steps or -1) < 1:
                raise UsageError("A stream has no epochs, so method='auto' can't choose its length. Set max_steps.")
            # Batches by tokens need the whole dataset.
            given[_SECTION + _ROWS] = args.per_device_train_batch_size or stock_default(_ROWS)
        facts = data.facts()
        choices = on_main_process(lambda: _choose(args, data.model, facts, data.can_align, given))
    if choices and args.process_index == 0:
        write_line(choices_text(choices))
    values = {name: choice.value for name, choice in choices.items()}
    if values.pop(_DTYPE, None):
        data.model.float()
    # The stock arguments refuse bf16 on a CPU that was not asked for.
    values["use_cpu"] = args.use_cpu or args.device.type == "cpu"
    return replace(args, **values, method=None)


def with_dependent(
    args: ZeroShotTrainingArguments, model: PreTrainedModel, data: DataModule, steps: int
) -> ZeroShotTrainingArguments:
    """Returns a copy of the arguments in which the settings that follow from others have their values."""
    choices = _choose(args, model, data.facts(), data.can_align, {"training.max_steps": steps})
    args = copy.copy(args)
    args.__dict__.update({name: choice.value for name, choice in choices.items()})
    return args
