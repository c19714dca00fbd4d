"""Trains the layers' matrices with Muon (Jordan et al. 2024), and everything else with AdamW."""

from collections import defaultdict
from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel, TrainingArguments

from hf_zeroshot.common.devices import has_fast_bf16
from hf_zeroshot.training.sharding import whole

_MOMENTUM = 0.95
# Each iteration's odd quintic is the nearest to 1 over the range that the one before leaves (Amsel et al. 2025). The
# first range is 0.012 to 1, and each has 2% to spare for rounding. So three do about the work of Muon's usual five.
_NEWTON_SCHULZ = ((7.8659, -21.9975, 15.6024), (3.495, -2.5206, 0.4826), (2.5316, -1.8124, 0.4092))
# Updates are scaled to the size of AdamW's (Liu et al. 2025), so that one learning rate serves both.
_ADAMW_UPDATE_SIZE = 0.2


def orthogonalised(matrices: Tensor) -> Tensor:
    """Returns matrices (k,r,c) with the same singular vectors, and singular values near 1."""
    if matrices.size(1) > matrices.size(2):
        return orthogonalised(matrices.mT).mT
    x = matrices / _norms(matrices)
    for number, (a, b, c) in enumerate(_NEWTON_SCHULZ):
        gram = x @ x.mT
        if number == 0:  # The Gram matrix bounds the largest singular value more tightly, which saves an iteration.
            bound = _norms(gram)
            x, gram = x / bound.sqrt(), gram / bound
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _norms(matrices: Tensor) -> Tensor:
    return matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)


class MuonWithAdamW(torch.optim.AdamW):
    """Updates the groups marked `muon` with Muon, and the others as AdamW does.

    torch's own Muon takes matrices only, and always works in bfloat16, which most CPUs emulate slowly.
    """

    # Not float16, even where the run uses it: a gradient's small values would vanish before they are normalised.
    _dtype = torch.float32

    @classmethod
    def of(cls, model: PreTrainedModel, args: TrainingArguments, decayed: Collection[str]) -> "MuonWithAdamW":
        head = model.get_output_embeddings()
        matrices = {id(m.weight) for m in model.modules() if isinstance(m, nn.Linear)} - set(map(id, head.parameters()))
        groups = defaultdict(list)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                groups[id(parameter) in matrices, args.weight_decay if name in decayed else 0.0].append(parameter)
        optimizer = cls(
            [{"params": members, "muon": muon, "weight_decay": decay} for (muon, decay), members in groups.items()],
            lr=args.learning_rate,
            betas=(args.adam_beta1, args.adam_beta2),
            eps=args.adam_epsilon,
            fused=args.device.type == "cpu",  # four times as fast on the embeddings
        )
        # A loss scaler would leave unscaling and skipping to the fused AdamW, which Muon's half of the step precedes.
        optimizer._step_supports_amp_scaling = False
        if args.bf16 or (args.device.type == "cuda" and has_fast_bf16(args.device)):
            optimizer._dtype = torch.bfloat16
        return optimizer

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if group["muon"] and parameter.grad is not None:
                    by_shape[parameter.shape].append(parameter)
            for parameters in by_shape.values():
                self._update(parameters, group["lr"], group["weight_decay"])
        return super().step(closure)

    def _update(self, parameters: list[Tensor], rate: float, decay: float) -> None:
        directions = torch.stack([self._take_direction(parameter) for parameter in parameters])
        updates = orthogonalised(directions.to(self._dtype))
        for parameter, update in zip(parameters, updates, strict=True):
            if isinstance(parameter, DTensor):
                update = distribute_tensor(update, parameter.device_mesh, parameter.placements, src_data_rank=None)
            parameter.mul_(1 - rate * decay).sub_(update, alpha=rate * _ADAMW_UPDATE_SIZE * max(update.shape) ** 0.5)

    def _take_direction(self, parameter: Tensor) -> Tensor:
        """Applies Nesterov momentum, and removes the gradient so that AdamW skips this parameter."""
        gradient, parameter.grad = parameter.grad, None
        assert gradient is not None
        if not (state := self.state[parameter]):
            # Loading an AdamW's state reads a step from each parameter.
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(parameter))
        direction = gradient.lerp(state["momentum"].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
        return whole(direction)
