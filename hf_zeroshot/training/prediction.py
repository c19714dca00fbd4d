"""What `evaluate` and `predict` need to decode each row into its own language."""

from collections.abc import Callable

import numpy as np
import torch
from transformers import EvalPrediction, GenerationConfig

from hf_zeroshot.data.collation import row_direction, tokenised_rows
from hf_zeroshot.decoding.engine import resolved_config
from hf_zeroshot.models.backbone import IGNORED_LABEL
from hf_zeroshot.models.batch import Inputs
from hf_zeroshot.models.family import Family

ComputeMetrics = Callable[..., dict[str, float]]


def generation_arguments(
    family: Family, inputs: Inputs, asked: Inputs, saved: GenerationConfig, device: torch.device
) -> Inputs:
    targets = [row_direction(family, row)[1] for row in tokenised_rows(inputs, family.pad_id)]
    arguments = asked | (family.prompt_arguments(targets, device) if all(targets) else {})
    if not (asked.get("max_length") or asked.get("max_new_tokens")):
        arguments["max_length"] = resolved_config(saved, family, {}).max_length
    return arguments


def make_decodable(predictions: object, pad_id: int) -> None:
    """Generated batches are padded to one length with -100, which no tokenizer can decode."""
    if isinstance(predictions, np.ndarray | torch.Tensor):
        predictions[predictions == IGNORED_LABEL] = pad_id


def on_decodable(compute_metrics: ComputeMetrics, pad_id: int) -> ComputeMetrics:
    def metrics(prediction: EvalPrediction, **options: object) -> dict[str, float]:
        make_decodable(prediction.predictions, pad_id)
        return compute_metrics(prediction, **options)

    return metrics
