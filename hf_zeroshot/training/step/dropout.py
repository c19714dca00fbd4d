"""Finds a model's dropout, so that a run can switch it off without changing the model's config."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from hf_zeroshot.runtime.changes import changed

# Transformers keeps many rates as plain numbers on its layers.
_RATES = ("dropout", "attention_dropout", "activation_dropout", "attn_dropout", "layerdrop")


def dropout_rates(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Returns each module with the name of a rate above 0. An adapter's own dropout is not among them."""
    return [
        (module, name)
        for path, module in model.named_modules()
        if "lora_dropout" not in path
        for name in (("p",) if isinstance(module, nn.Dropout) else _RATES)
        if isinstance(rate := vars(module).get(name), float) and rate > 0
    ]


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Sets the model's dropout and LayerDrop to 0 until the block ends."""
    with ExitStack() as restoring:
        for module, name in dropout_rates(model):
            restoring.enter_context(changed(module, **{name: 0.0}))
        yield
