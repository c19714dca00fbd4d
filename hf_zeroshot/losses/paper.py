"""Computes Gu and Feng's two terms: the state mover's distance (OT) and the agreement term (AT).

They are from "Improving Zero-Shot Multilingual Translation with Universal Representations and Cross-Mappings" (Findings
of EMNLP 2022). Right below each function stands its fused twin, which training runs.
"""

import torch
from torch import Tensor

from hf_zeroshot.losses.chunked import without_padding

SOLVERS = ("relaxed", "exact", "sinkhorn")
SINKHORN_BLUR = 0.02  # the entropic weight, as a share of a pair's mean cost
SINKHORN_ITERATIONS = 100
PROBABILITY_OF_Y = 2 / 3


def state_movers_distance(h_x: Tensor, h_y: Tensor, mask_x: Tensor, mask_y: Tensor, solver: str = "relaxed") -> Tensor:
    """Computes the cost of moving the states of each sentence x onto those of its translation y.

    A state's mass is its norm over the sum of its sentence's norms. Moving it costs the Euclidean distance c.

    - `relaxed`: ½ (Σ_i m_i min_j c_ij + Σ_j m'_j min_i c_ij), a lower bound of `exact`.
    - `exact`: Σ T_ij c_ij for the best plan T with both marginals.
    - `sinkhorn`: the same for the entropic plan.

    The gradient flows into `h_x` through the costs alone: `h_y`, the masses and the plan are constants.

    Args:
        h_x: (B,n,d), the states of x.
        h_y: (B,m,d), the states of y.
        mask_x: (B,n), true or 1 at real tokens.
        mask_y: (B,m), likewise.
        solver: One of the three above.

    Returns:
        (B,), each pair's distance, in at least float32.

    Example:
        >>> import torch
        >>> from hf_zeroshot.losses import state_movers_distance
        >>> h_x, h_y, mask = torch.tensor([[[3.0, 4.0]]]), torch.tensor([[[0.0, 4.0]]]), torch.ones(1, 1)
        >>> state_movers_distance(h_x, h_y, mask, mask)
        tensor([3.])
    """
    if solver not in SOLVERS:
        raise ValueError(f"Unknown solver '{solver}'. Choose one of: {', '.join(SOLVERS)}.")
    mask_x, mask_y = mask_x.bool(), mask_y.bool()
    with torch.autocast(h_x.device.type, enabled=False):
        x = without_padding(h_x, mask_x)
        y = without_padding(h_y.detach(), mask_y).to(x.dtype)
        mass_x, mass_y = _masses(x.detach(), mask_x), _masses(y, mask_y)
        real = mask_x.unsqueeze(2) & mask_y.unsqueeze(1)
        if solver == "relaxed":
            distance = fused_relaxed_distance(x, y, mass_x, mass_y, real)
        else:
            costs = torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist")
            solve = _exact_plan if solver == "exact" else _entropic_plan
            distance = (solve(costs.detach(), mass_x, mass_y) * costs).sum((1, 2))
        return distance * real.any(2).any(1)


def fused_relaxed_distance(x: Tensor, y: Tensor, mass_x: Tensor, mass_y: Tensor, real: Tensor) -> Tensor:
    """Computes the relaxed distance without a gradient for the whole matrix of costs.

    A matrix product finds each state's nearest neighbour. Only those distances are taken directly, as is exact near 0.
    """
    with torch.no_grad():
        centre = (mass_y.unsqueeze(1) @ y).to(x.dtype)
        costs = torch.cdist(x - centre, y - centre, compute_mode="use_mm_for_euclid_dist")
        costs.masked_fill_(~real, torch.inf)

    def moved(states: Tensor, others: Tensor, nearest: Tensor, mass: Tensor) -> Tensor:
        first_rows = torch.arange(len(others), device=others.device).unsqueeze(1) * others.size(1)
        neighbours = others.flatten(0, 1).index_select(0, (nearest + first_rows).flatten())
        return (mass * (states - neighbours.view_as(states)).norm(dim=-1)).sum(1)

    return (moved(x, y, costs.argmin(2), mass_x) + moved(y, x, costs.argmin(1), mass_y)) / 2


def _masses(states: Tensor, mask: Tensor) -> Tensor:
    # The floor spreads the mass evenly over a sentence whose states are all zero.
    norms = states.norm(dim=-1).clamp_min(1e-20) * mask
    return norms / norms.sum(1, keepdim=True).clamp_min(1e-30)


def _exact_plan(costs: Tensor, mass_x: Tensor, mass_y: Tensor) -> Tensor:
    import ot  # slow to import, and the default solver does without it

    plans = torch.zeros(costs.shape, dtype=torch.float64)
    rows = (values.cpu().double().numpy() for values in (costs, mass_x, mass_y))
    for plan, cost, supply, demand in zip(plans, *rows, strict=True):
        if supply.any() and demand.any():
            plan.copy_(torch.from_numpy(ot.emd(supply / supply.sum(), demand / demand.sum(), cost, 10_000_000)))
    return plans.to(costs.dtype).to(costs.device)


def _entropic_plan(costs: Tensor, mass_x: Tensor, mass_y: Tensor) -> Tensor:
    mean_cost = torch.einsum("bn,bnm,bm->b", mass_x, costs, mass_y)
    real = (mass_x > 0).unsqueeze(2) & (mass_y > 0).unsqueeze(1)
    kernel = -costs.masked_fill(~real, 0) / (SINKHORN_BLUR * mean_cost).clamp_min(1e-20).view(-1, 1, 1)
    log_x, log_y = (mass.log().clamp_min(-1e9) for mass in (mass_x, mass_y))
    rows, columns = log_x, log_y
    for _ in range(SINKHORN_ITERATIONS):
        rows = log_x - (kernel + columns.unsqueeze(1)).logsumexp(2)
        columns = log_y - (kernel + rows.unsqueeze(2)).logsumexp(1)
    return (kernel + rows.unsqueeze(2) + columns.unsqueeze(1)).exp().masked_fill(~real, 0)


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


def fused_agreement_divergence(logits: list[Tensor], _: slice) -> tuple[Tensor, list[Tensor]]:
    """Computes the same sum with its gradient, as a kernel that `chunked.py` runs on a few positions at a time.

    For logits a and b the normalisers cancel, which leaves ½ Σ (p − q)(a − b).
    """
    p, q = (scores.softmax(1) for scores in logits)
    half_gap = logits[0].sub_(logits[1]).mul_(0.5)
    p_gap = torch.mul(p, half_gap, out=logits[1])
    q_gap = half_gap.mul_(q)
    p_mean, q_mean = p_gap.sum(1, keepdim=True), q_gap.sum(1, keepdim=True)
    for_p = p_gap.addcmul_(p, 0.5 - p_mean).sub_(q, alpha=0.5)
    for_q = q_gap.neg_().addcmul_(q, 0.5 + q_mean).sub_(p, alpha=0.5)
    return (p_mean - q_mean).sum(), [for_p, for_q]
