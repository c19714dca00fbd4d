"""Variants of a model that share its weights, so that the user's own is never patched."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

# Quick copies of a larger model's weights would cost more memory than they are worth.
_MOST_COPIED_WEIGHTS = 2**30


def with_children(module: nn.Module, children: dict[str, nn.Module]) -> nn.Module:
    """Returns a copy of one module that has these children in place of its own."""
    variant = copy.copy(module)
    variant._modules = {**module._modules, **children}
    # A patched forward is bound to the original.
    vars(variant).pop("forward", None)
    return variant


def with_replaced(root: nn.Module, replacement: Callable[[str, nn.Module], nn.Module | None]) -> nn.Module:
    """Returns `root` with each part swapped for what `replacement` gives for its name and itself, if anything.

    A model that is sharded or offloaded comes back as it is, since its hooks know only its own parts.
    """

    def rebuilt(module: nn.Module) -> nn.Module:
        children = {}
        for name, child in module.named_children():
            new = replacement(name, child)
            if (new := rebuilt(child) if new is None else new) is not child:
                children[name] = new
        return with_children(module, children) if children else module

    is_managed = any(
        hasattr(part, "unshard") or (part is not root and "forward" in vars(part)) for part in root.modules()
    )
    return root if is_managed else rebuilt(root)


class _CastLinear(nn.Module):
    """Keeps a linear layer's weight in autocast's type from its second use on. The encoder's are used only once."""

    def __init__(self, linear: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias, self._dtype = linear.weight, linear.bias, dtype
        self._cast: Tensor | None = None
        self._was_used = False

    def forward(self, inputs: Tensor) -> Tensor:
        cast = self.weight.detach().to(self._dtype) if self._cast is None else self._cast
        self._cast, self._was_used = cast if self._was_used else None, True
        return nn.functional.linear(inputs, cast, self.bias)


def for_decoding(model: nn.Module) -> nn.Module:
    """Returns a variant for one search under autocast, which casts each weight once and not for every token."""

    def cast(name: str, part: nn.Module) -> nn.Module | None:
        if (
            type(part) is not nn.Linear
            or type(part.weight) is not nn.Parameter
            or part._forward_hooks
            or part._forward_pre_hooks
        ):
            return None
        return _CastLinear(part, dtype) if dtype != part.weight.dtype else None

    device = next(model.parameters()).device.type
    if not torch.amp.is_autocast_available(device) or not torch.is_autocast_enabled(device):
        return model
    dtype = torch.get_autocast_dtype(device)
    is_small = sum(weight.numel() for weight in model.parameters()) <= _MOST_COPIED_WEIGHTS
    return with_replaced(model, cast) if is_small else model
