"""Variants of a model that share its weights, so that the user's own is never patched."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

# Quick copies of a larger model's weights would cost more memory than they are worth.
MOST_COPIED_WEIGHTS = 2**30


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


class _RepeatedLinear(nn.Module):
    """Keeps a linear layer's weight, from its second use on, in autocast's type and on a CPU in oneDNN's layout."""

    def __init__(self, linear: nn.Linear, dtype: torch.dtype, packs: bool) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self._dtype, self._packs = dtype, packs
        self._uses = 0

    def forward(self, inputs: Tensor) -> Tensor:
        self._uses += 1
        if self._uses == 1:
            return nn.functional.linear(inputs, self.weight, self.bias)
        if self._uses == 2:
            weight = self.weight.detach().to(self._dtype)
            self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, len(inputs)) if self._packs else weight
            self._bias = None if self.bias is None else self.bias.detach().to(self._dtype)
        if self._packs:
            return torch.ops.mkldnn._linear_pointwise(inputs.to(self._dtype), self._weight, self._bias, "none", [], "")
        return nn.functional.linear(inputs, self._weight, self._bias)


def for_decoding(model: nn.Module) -> nn.Module:
    """Returns a variant for one search, whose many small products with the same weights are quicker."""

    def repeated(name: str, part: nn.Module) -> nn.Module | None:
        if (
            type(part) is not nn.Linear
            or type(part.weight) is not nn.Parameter
            or part._forward_hooks
            or part._forward_pre_hooks
        ):
            return None
        device = part.weight.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else part.weight.dtype
        packs = device == "cpu" and _can_pack(dtype)
        return _RepeatedLinear(part, dtype, packs) if packs or dtype != part.weight.dtype else None

    is_small = sum(weight.numel() for weight in model.parameters()) <= MOST_COPIED_WEIGHTS
    return with_replaced(model, repeated) if is_small else model


def _can_pack(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
