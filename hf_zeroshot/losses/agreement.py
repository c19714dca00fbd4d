"""The agreement term, and the mixed sequence that it is measured on."""

import torch
from torch import Tensor

from hf_zeroshot.losses.precision import without_padding

SHARE_FROM_Y = 2 / 3


def mixed_sequence(
    x: Tensor, y: Tensor, mask_x: Tensor, mask_y: Tensor, draws: Tensor | None = None, pad_id: int = 0
) -> tuple[Tensor, Tensor]:
    """z and its mask: ids (B,n) (B,m) with masks of the same shapes -> (B,k) (B,k), where k = min(n, m).

    Both sentences are cut to the shorter. Each position takes y's token with probability 2/3, else x's.
    `draws`, uniform in [0, 1) and of shape (B,k), fix those choices. z is padded on the right.
    """
    width = min(x.size(1), y.size(1))

    def leading(ids: Tensor, mask: Tensor) -> Tensor:
        return ids.gather(1, (~mask.bool()).byte().argsort(dim=1, stable=True)[:, :width])

    lengths = torch.minimum(mask_x.bool().sum(1), mask_y.bool().sum(1))
    mask = torch.arange(width, device=x.device) < lengths.unsqueeze(1)
    if draws is None:
        draws = torch.rand(mask.shape, device=x.device)
    z = torch.where(draws < SHARE_FROM_Y, leading(y, mask_y), leading(x, mask_x))
    return z.masked_fill(~mask, pad_id), mask


def agreement_divergence(logits_x: Tensor, logits_y: Tensor, mask: Tensor) -> Tensor:
    """½ (KL(p‖q) + KL(q‖p)), summed over real positions: (B,k,V) (B,k,V) (B,k) -> (B,).

    The gradient flows into both sets of logits. The result is in at least float32.
    """
    log_p, log_q = (without_padding(logits, mask).log_softmax(-1).clamp_min(-1e30) for logits in (logits_x, logits_y))
    return ((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum((1, 2)) / 2
