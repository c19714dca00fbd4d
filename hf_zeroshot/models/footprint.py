"""How much memory a checkpoint needs to train, from its config alone."""

from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, PretrainedConfig

from hf_zeroshot.models.backbone import backbone_of

GIGABYTE = 10**9
_FLOAT = 4
# Numbers that a layer keeps for the backward pass, for each token and unit of width.
_KEPT_BY_A_LAYER = 36
_OVERHEAD = GIGABYTE


@dataclass(frozen=True)
class ModelSize:
    weights: int
    embedding_weights: int
    width: int
    layers: int

    @classmethod
    def of(cls, config: PretrainedConfig) -> "ModelSize":
        with torch.device("meta"):
            model = (AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM).from_config(config)
        backbone = backbone_of(model)
        embeddings = backbone.embeddings()
        lists = [part for stack in backbone.stacks() for part in stack.children() if type(part) is torch.nn.ModuleList]
        return cls(
            sum(weight.numel() for weight in model.parameters()),
            sum(weight.numel() for weight in embeddings),
            embeddings[0].size(1),
            sum(map(len, lists)),
        )

    def training_bytes(self, tokens: int, lora: bool, teachers: int = 0, recomputes: bool = False) -> int:
        """With frozen embeddings. Each trained weight has a gradient, two moments and a copy in each teacher."""
        trained = 0 if lora else self.weights - self.embedding_weights
        kept = self.layers + 2 * _KEPT_BY_A_LAYER if recomputes else self.layers * _KEPT_BY_A_LAYER
        return _FLOAT * (self.weights + trained * (3 + teachers) + tokens * self.width * kept) + _OVERHEAD
