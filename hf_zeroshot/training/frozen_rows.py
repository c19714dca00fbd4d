"""Embedding matrices of which only some rows may learn."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedModel

from hf_zeroshot.models.backbone import backbone_of
from hf_zeroshot.models.editing.freezing import clear_frozen_gradients


@dataclass(frozen=True)
class FrozenRows:
    """Keeps the other rows of the embeddings still while some learn."""

    learning: Tensor  # true for each token whose rows may change

    def clear_gradients(self, model: PreTrainedModel) -> None:
        clear_frozen_gradients(model, self.learning)

    def without_decay(self, model: PreTrainedModel, names: Sequence[str]) -> list[str]:
        """Takes the embeddings out of the names that decay, since decay would move their frozen rows too."""
        partly_frozen = set(map(id, backbone_of(model).embeddings()))
        return [name for name in names if id(model.get_parameter(name)) not in partly_frozen]
