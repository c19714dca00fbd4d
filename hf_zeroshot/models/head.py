"""The projection from decoder states to logits, apart from the rest of the model."""

from torch import Tensor, nn
from transformers import PreTrainedModel


class OutputHead:
    """Turns decoder states into the logits that the model itself would give, with its scale, bias and soft cap.

    Attributes:
        learning_rows: Where only a few tokens' rows are trained, those rows. The others then need no gradient.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        config = model.config if model.config.is_encoder_decoder else model.config.get_text_config()
        self.projection = model.get_output_embeddings()
        self.learning_rows: list[int] | None = getattr(self.projection, "learning_rows", None)
        self.bias: Tensor | None = getattr(model, "final_logits_bias", None)
        self.soft_cap: float | None = getattr(config, "final_logit_softcapping", None)
        self.scale: float = (getattr(config, "logit_scale", None) or 1.0) / getattr(config, "logits_scaling", 1.0)
        if getattr(config, "scale_decoder_outputs", False):
            self.scale *= config.d_model**-0.5

    @property
    def is_plain(self) -> bool:
        """Tells whether multiplying by the weight is all that the projection does: no adapter, shard or hook."""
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
