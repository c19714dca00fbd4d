"""The agreement term, and the mixed sequence that it is measured on."""

import torch
from torch import Tensor

from hf_zeroshot.losses.precision import without_padding

PROBABILITY_OF_Y = 2 / 3


def mixed_sequence(
    x: Tensor, y: Tensor, mask_x: Tensor, mask_y: Tensor, draws: Tensor | None = None, pad_id: int = 0
) -> tuple[Tensor, Tensor]:
    """Mixes each sentence with its translation: every position takes y's token with probability 2/3, or else x's.

    Args:
        x: (B,n), the ids of the sentences.
        y: (B,m), the ids of their translations. Each pair is cut to its shorter side, so k = min(n, m).
        mask_x: (B,n), true or 1 at real tokens.
        mask_y: (B,m), likewise.
        draws: (B,k), uniform in [0, 1), to fix the random choices.
        pad_id: Pads the result on the right.

    Returns:
        The mixed ids (B,k), and their mask (B,k).

    Example:
        >>> import torch
        >>> from hf_zeroshot.losses import mixed_sequence
        >>> x, y, mask = torch.tensor([[1, 2]]), torch.tensor([[7, 8]]), torch.ones(1, 2)
        >>> mixed_sequence(x, y, mask, mask, draws=torch.tensor([[0.1, 0.9]]))[0]
        tensor([[7, 2]])
    """
    width = min(x.size(1), y.size(1))

    def leading(ids: Tensor, mask: Tensor) -> Tensor:
        return ids.gather(1, (~mask.bool()).byte().argsort(dim=1, stable=True)[:, :width])

    lengths = torch.minimum(mask_x.bool().sum(1), mask_y.bool().sum(1))
    mask = torch.arange(width, device=x.device) < lengths.unsqueeze(1)
    if draws is None:
        draws = torch.rand(mask.shape, device=x.device)
    z = torch.where(draws < PROBABILITY_OF_Y, leading(y, mask_y), leading(x, mask_x))
    return z.masked_fill(~mask, pad_id), mask


def agreement_divergence(logits_x: Tensor, logits_y: Tensor, mask: Tensor) -> Tensor:
    """Computes ½ (KL(p‖q) + KL(q‖p)) between two predictions of one sequence. The gradient flows into both.

    Args:
        logits_x: (B,k,V), predicted after reading x.
        logits_y: (B,k,V), predicted after reading y.
        mask: (B,k), true or 1 at real positions.

    Returns:
        (B,), each row's sum over its real positions, in at least float32.

    Example:
        >>> import torch
        >>> from hf_zeroshot.losses import agreement_divergence
        >>> logits = torch.randn(1, 3, 10)
        >>> agreement_divergence(logits, logits, torch.ones(1, 3))
        tensor([0.])
    """
    log_p, log_q = (without_padding(logits, mask).log_softmax(-1).clamp_min(-1e30) for logits in (logits_x, logits_y))
    return ((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum((1, 2)) / 2
