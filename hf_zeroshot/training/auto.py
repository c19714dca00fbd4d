"""Gathers the facts that `defaults.py` chooses from, and applies its choices to a trainer's arguments."""

import copy
import logging
import os
import statistics
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_zeroshot.models.backbone import backbone_of
from hf_zeroshot.models.footprint import ModelSize
from hf_zeroshot.runtime.devices import free_bytes, has_fast_bf16
from hf_zeroshot.runtime.processes import on_main_process
from hf_zeroshot.training.defaults import Choice, DataFacts, MachineFacts, ModelFacts, choose_settings
from hf_zeroshot.training.dropout import dropout_rates
from hf_zeroshot.training_args import ZeroShotTrainingArguments

logger = logging.getLogger(__name__)

_SECTION = "training."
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
        beams=model.generation_config.num_beams,
        length_penalty=model.generation_config.length_penalty,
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


def given_settings(args: ZeroShotTrainingArguments) -> dict[str, Any]:
    """Returns the arguments that have a value, by recipe key."""
    values = {_SECTION + setting.name: getattr(args, setting.name) for setting in fields(args) if setting.init}
    return {key: value for key, value in values.items() if value is not None}


def choose_arguments(
    args: ZeroShotTrainingArguments, model: nn.Module, facts: ModelFacts, data: DataFacts, has_optimizer: bool
) -> dict[str, Any]:
    """Chooses the arguments that a script left open, and logs them. Every process must call it.

    The main process chooses for all, since free memory differs between them. The model stays as the script made it.
    """
    given = given_settings(args) | {"model.lora": hasattr(model, "peft_config") or None}
    if has_optimizer:
        given["training.optim"] = None
    if os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no":
        given["training.bf16"] = None

    def choose() -> dict[str, Any]:
        choices = choose_settings(facts, data, machine_facts(args.device, args.world_size, model=model), given)
        choices = {key: choice for key, choice in choices.items() if key.startswith(_SECTION)}
        # A script shows nothing below a warning unless it sets logging up.
        logger.warning(choices_text(choices))
        return {key.removeprefix(_SECTION): choice.value for key, choice in choices.items()}

    return on_main_process(choose)


def with_chosen(args: ZeroShotTrainingArguments, chosen: Mapping[str, Any]) -> ZeroShotTrainingArguments:
    """Returns new arguments with the chosen values, and the stock default for all that are still open."""
    # The stock arguments refuse bf16 on a processor unless it is asked for by name.
    return replace(args, **chosen, method=None, use_cpu=args.use_cpu or args.device.type == "cpu")


def with_dependent(args: ZeroShotTrainingArguments, choices: Mapping[str, Choice]) -> ZeroShotTrainingArguments:
    """Returns a copy with the settings that follow from others filled in."""
    args = copy.copy(args)
    vars(args).update({key.removeprefix(_SECTION): each.value for key, each in choices.items() if _SECTION in key})
    return args
