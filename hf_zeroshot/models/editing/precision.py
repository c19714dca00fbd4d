"""Returns a trained model to the precision that its checkpoint was stored in."""

import torch
from transformers import PreTrainedModel


def cast_for_saving(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Casts the weights in place. Buffers such as rotary frequencies stay exact, as they are after loading."""
    if dtype == model.dtype:
        return
    for weight in model.parameters():
        weight.data, weight.grad = weight.data.to(dtype), None
    saved = model.state_dict()
    for name, buffer in model.named_buffers():
        # M2M100 adds its fixed positions to the embeddings, so they must be of one type.
        if buffer.is_floating_point() and (name in saved or buffer.ndim == 2):
            buffer.data = buffer.data.to(dtype)
    for config in (model.config, *(getattr(model.config, name) for name in model.config.sub_configs)):
        config.dtype = dtype
