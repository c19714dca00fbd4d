"""Makes `evaluate` and `predict` decode each row into its own language."""

import copy
from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from transformers import EvalPrediction, GenerationConfig

from hf_zeroshot.data.collation import row_direction, tokenised_rows
from hf_zeroshot.decoding.generation_config import id_list, resolved_config
from hf_zeroshot.models.backbone import IGNORED_LABEL
from hf_zeroshot.models.batch import Inputs
from hf_zeroshot.models.family import Family

ComputeMetrics = Callable[..., dict[str, float]]


def generation_settings(
    family: Family, inputs: Inputs, asked: Inputs, saved: GenerationConfig, device: torch.device
) -> tuple[GenerationConfig, Inputs]:
    """Returns a config to use in place of the saved one, and the arguments of `generate`."""
    config = copy.deepcopy(saved)
    family.template.adapt_generation(config)
    config.eos_token_id, config.max_length = family.template.end_ids(id_list(config.eos_token_id)), None
    targets = [row_direction(family, row)[1] for row in tokenised_rows(inputs, family.pad_id)]
    arguments = asked | (family.template.prompt_arguments(targets, device) if all(targets) else {})
    # As a number of new tokens, since `generate` counts a decoder-only model's source in `max_length`.
    longest = cast(int, arguments.pop("max_length", None) or resolved_config(saved, family, {}).max_length)
    if not asked.get("max_new_tokens"):
        arguments["max_new_tokens"] = longest - (len(family.template.prompt(targets[0])) if all(targets) else 1)
    return config, arguments


def make_decodable(predictions: object, pad_id: int) -> None:
    """Replaces the -100 that generated batches are padded with, which no tokenizer can decode."""
    if isinstance(predictions, np.ndarray | torch.Tensor):
        predictions[predictions == IGNORED_LABEL] = pad_id


def on_decodable(compute_metrics: ComputeMetrics, pad_id: int) -> ComputeMetrics:
    def metrics(prediction: EvalPrediction, **options: object) -> dict[str, float]:
        make_decodable(prediction.predictions, pad_id)
        return compute_metrics(prediction, **options)

    return metrics
