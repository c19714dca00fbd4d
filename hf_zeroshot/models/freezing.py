"""Trains only part of a model: LoRA, frozen embeddings, or some of their rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from hf_zeroshot.common.devices import to_device
from hf_zeroshot.common.errors import UsageError, require_extra
from hf_zeroshot.models.backbones import backbone_of
from hf_zeroshot.models.family import has_pretrained_encoder
from hf_zeroshot.recipe.schema import Model


def freeze(model: PreTrainedModel, recipe: Model, new_rows: Sequence[int]) -> "FrozenRows | None":
    """Adds LoRA and freezes weights as the recipe says, in place. Single rows it leaves for the trainer to freeze."""
    if has_pretrained_encoder(model.config):
        freeze_encoder(model, True if recipe.freeze_encoder is None else recipe.freeze_encoder)
        if recipe.freeze_embeddings:
            model.encoder.embeddings.requires_grad_(False)
        return None
    if recipe.lora:
        require_extra("peft", "model.lora")
        import peft

        lora = recipe.lora
        config = peft.LoraConfig(
            r=lora.r, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=lora.target_modules
        )
        try:
            peft.inject_adapter_in_model(config, model)
        except ValueError as error:
            raise UsageError(f"model.lora: {error}") from None
    backbone = backbone_of(model)
    # Text never reaches an image encoder, and DDP would wait for its gradients.
    used = {weight for part in (*backbone.stacks(), backbone.head.projection) for weight in part.parameters()}
    weights = backbone.embeddings()
    for weight in set(model.parameters()) - used - set(weights):
        weight.requires_grad_(False)
    learning = torch.ones(len(weights[0]), dtype=torch.bool)
    if recipe.lora or recipe.freeze_embeddings:
        for weight in weights:
            weight.requires_grad_(bool(new_rows))
        learning[:] = False
        learning[list(new_rows)] = True
        backbone.head.projection.learning_rows = list(new_rows) or None
        return FrozenRows(learning) if new_rows else None
    if recipe.name_or_path is None and model.config.decoder_start_token_id == model.config.pad_token_id:
        # CTranslate2's Marian converter takes the start token's row to be zero, but the tied head would train it.
        learning[model.config.pad_token_id] = False
        return FrozenRows(learning)
    return None


def freeze_encoder(model: PreTrainedModel, frozen: bool | int) -> None:
    """Freezes all of a pretrained encoder, none of it, or its embeddings and so many of its lowest layers."""
    encoder = model.encoder.requires_grad_(frozen is False)
    if not isinstance(frozen, bool):
        encoder.encoder.layer[frozen:].requires_grad_(True)
    # Nothing reads the pooler, and DDP would wait for its gradients.
    encoder.pooler.requires_grad_(False)


def merge_lora(model: PreTrainedModel) -> None:
    """Folds LoRA's weights into the layers, which leaves a stock model."""

    def merge_within(parent: Any) -> None:
        for name, module in list(parent.named_children()):
            # A layer of experts has one wrapper around another, one for each of its matrices.
            while hasattr(module, "base_layer"):
                module.merge()
                module = module.base_layer
                setattr(parent, name, module)
            merge_within(module)

    merge_within(model)
    vars(model).pop("peft_config", None)


@dataclass(frozen=True)
class FrozenRows:
    """Keeps the other rows of the embeddings still while some learn."""

    learning: Tensor  # true for each token whose rows may change

    def clear_gradients(self, model: PreTrainedModel) -> None:
        """Zeroes the gradient of each embedding row that may not learn."""
        for weight in backbone_of(model).embeddings():
            gradient, rows = weight.grad, self.learning
            if gradient is None:
                continue
            if isinstance(gradient, DTensor):
                mesh = gradient.device_mesh
                gradient, rows = gradient.to_local(), rows.chunk(mesh.size(-1))[mesh.get_local_rank(mesh.ndim - 1)]
            gradient.masked_fill_(~to_device(rows, gradient.device).unsqueeze(1), 0)

    def without_decay(self, model: PreTrainedModel, names: Sequence[str]) -> list[str]:
        """Takes the embeddings out of the names that decay, since decay would move their frozen rows too."""
        partly_frozen = set(map(id, backbone_of(model).embeddings()))
        return [name for name in names if id(model.get_parameter(name)) not in partly_frozen]
