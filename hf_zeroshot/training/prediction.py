"""Makes `evaluate` and `predict` decode each row into its own language."""

import copy
from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor
from transformers import EvalPrediction, GenerationConfig, PreTrainedModel

from hf_zeroshot.data.collation import model_inputs, row_direction, tokenised_rows
from hf_zeroshot.decoding.generation_config import id_list, resolved_config
from hf_zeroshot.models.backbone import backbone_of
from hf_zeroshot.models.backbones.base import IGNORED_LABEL
from hf_zeroshot.models.batch import Inputs
from hf_zeroshot.models.family import Family
from hf_zeroshot.runtime.changes import changed

ComputeMetrics = Callable[..., dict[str, float]]


def generate(
    model: PreTrainedModel, family: Family | None, inputs: Inputs, asked: Inputs, stock_step: Callable[..., tuple]
) -> tuple[Tensor, Tensor | None]:
    """Translates a collator's batch through the stock prediction step, and returns the new ids and the labels."""
    backbone = backbone_of(model)
    stock = backbone.completed(model_inputs(inputs))
    # The stock step writes its own defaults into the config, which would then be saved.
    config = copy.deepcopy(model.generation_config)
    if family is not None:
        asked = _adapt(config, family, inputs, asked, model.generation_config, model.device)
    sources = backbone.generation_inputs(stock)
    with changed(model, generation_config=config):
        generated = backbone.written(stock_step(sources, False, **asked)[1], sources)
    return generated, backbone.split_inputs(stock)["labels"] if "labels" in stock else None


def _adapt(
    config: GenerationConfig,
    family: Family,
    inputs: Inputs,
    asked: Inputs,
    saved: GenerationConfig,
    device: torch.device,
) -> Inputs:
    """Fits a copy of the saved config to the family, and returns the arguments of `generate`."""
    family.template.adapt_generation(config)
    config.eos_token_id, config.max_length = family.template.end_ids(id_list(config.eos_token_id)), None
    targets = [row_direction(family, row)[1] for row in tokenised_rows(inputs, family.pad_id)]
    arguments = asked | (family.template.prompt_arguments(targets, device) if all(targets) else {})
    # As a number of new tokens, since `generate` counts a decoder-only model's source in `max_length`.
    longest = cast(int, arguments.pop("max_length", None) or resolved_config(saved, family, {}).max_length)
    if not asked.get("max_new_tokens"):
        arguments["max_new_tokens"] = longest - (len(family.template.prompt(targets[0])) if all(targets) else 1)
    return arguments


def make_decodable(predictions: object, pad_id: int) -> None:
    """Replaces the -100 that generated batches are padded with, which no tokenizer can decode."""
    if isinstance(predictions, np.ndarray | torch.Tensor):
        predictions[predictions == IGNORED_LABEL] = pad_id


def on_decodable(compute_metrics: ComputeMetrics, pad_id: int) -> ComputeMetrics:
    def metrics(prediction: EvalPrediction, **options: object) -> dict[str, float]:
        make_decodable(prediction.predictions, pad_id)
        return compute_metrics(prediction, **options)

    return metrics
