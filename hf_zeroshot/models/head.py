"""The projection from decoder states to logits, apart from the rest of the model."""

from typing import Any

from torch import Tensor, nn


class OutputHead:
    def __init__(self, model: Any) -> None:
        self.projection = model.get_output_embeddings()
        self.bias: Tensor | None = getattr(model, "final_logits_bias", None)
        scaled = getattr(model.config, "scale_decoder_outputs", False)
        self.soft_cap: float | None = getattr(
            model.config.get_text_config(decoder=True), "final_logit_softcapping", None
        )
        self.scale: float = model.config.d_model**-0.5 if scaled else 1.0

    @property
    def is_plain(self) -> bool:
        """Whether multiplying by the weight is all that the projection does: no adapter, shard or hook."""
        return (
            type(self.projection) is nn.Linear
            and type(self.projection.weight) in (nn.Parameter, Tensor)
            and self.projection.bias is None
            and not (self.projection._forward_hooks or self.projection._forward_pre_hooks)
            and "forward" not in vars(self.projection)
        )

    def scaled(self, states: Tensor) -> Tensor:
        return states if self.scale == 1 else states * self.scale

    def __call__(self, states: Tensor) -> Tensor:
        logits = self.projection(self.scaled(states))
        logits = logits if self.bias is None else logits.add_(self.bias[0])
        return (logits / self.soft_cap).tanh() * self.soft_cap if self.soft_cap else logits
