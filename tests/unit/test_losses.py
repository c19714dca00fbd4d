import math

import numpy as np
import ot
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForSeq2SeqLM

from hf_zeroshot.losses import agreement_divergence, chunked, mixed_sequence, state_movers_distance
from hf_zeroshot.losses.paper import SOLVERS, fused_agreement_divergence
from hf_zeroshot.losses.rivals import at_unit_scale
from hf_zeroshot.models.backbones import OutputHead


def random_pairs(seed, batch=5, n=7, m=6, width=8):
    generator = torch.Generator().manual_seed(seed)
    states = [torch.randn(batch, size, width, generator=generator, dtype=torch.float64) for size in (n, m)]
    masks = [torch.arange(size) < torch.randint(1, size + 1, (batch, 1), generator=generator) for size in (n, m)]
    return *states, *masks


def looped_distance(x, y, solver):
    mass_x, mass_y = (states.norm(dim=1).detach() / states.norm(dim=1).sum().detach() for states in (x, y))
    costs = torch.stack([torch.stack([(a - b).norm() for b in y]) for a in x])
    if solver == "exact":
        return ot.emd2(mass_x, mass_y, costs)
    return (
        sum(m * min(row) for m, row in zip(mass_x, costs, strict=True))
        + sum(m * min(column) for m, column in zip(mass_y, costs.T, strict=True))
    ) / 2


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize(
    ("solver", "expected", "tolerance"),
    [("exact", 3.531371, 1e-6), ("relaxed", 2.762132, 1e-6), ("sinkhorn", 3.531371, 1e-2)],
)
def test_worked_example(solver, expected, tolerance):
    x, y = torch.tensor([[[3.0, 4], [0, 1], [4, 0]]]), torch.tensor([[[0.0, 4], [1, 0]]])
    distance = state_movers_distance(x, y, torch.ones(1, 3), torch.ones(1, 2), solver)
    assert distance.item() == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("solver", ["relaxed", "exact"])
@pytest.mark.parametrize("seed", range(3))
def test_distance_and_gradient_equal_plain_loops_and_pot(solver, seed):
    x, y, mask_x, mask_y = random_pairs(seed)
    x.requires_grad_()
    ours = state_movers_distance(x, y, mask_x, mask_y, solver)
    plain = torch.stack([looped_distance(x[n][mask_x[n]], y[n][mask_y[n]], solver) for n in range(len(x))])
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(torch.autograd.grad(ours.sum(), x), torch.autograd.grad(plain.sum(), x))


@pytest.mark.parametrize("seed", range(10))
def test_relaxed_is_below_exact_and_sinkhorn_is_near_it(seed):
    relaxed, exact, sinkhorn = (state_movers_distance(*random_pairs(seed), solver) for solver in SOLVERS)
    assert (relaxed <= exact + 1e-9).all()
    torch.testing.assert_close(sinkhorn, exact, rtol=0.02, atol=0)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("filling", [0.0, 1e30, math.nan, math.inf])
def test_padding_on_either_side_changes_nothing(solver, filling):
    x, y, mask_x, mask_y = random_pairs(0)
    expected = state_movers_distance(x, y, mask_x, mask_y, solver)
    x = x.masked_fill(~mask_x[..., None], filling).flip(1).requires_grad_()
    y = y.masked_fill(~mask_y[..., None], filling)
    distance = state_movers_distance(x, y, mask_x.flip(1).long(), mask_y.float(), solver)
    distance.sum().backward()
    torch.testing.assert_close(distance, expected)
    assert x.grad.isfinite().all() and not x.grad[~mask_x.flip(1)].any()


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradient_is_finite_at_distance_zero_and_never_reaches_h_y(solver, dtype):
    x = (10 * random_pairs(0, n=40, width=64)[0]).to(dtype).requires_grad_()
    y, mask = x.detach().clone().requires_grad_(), torch.ones(5, 40)
    with torch.autocast("cpu", torch.bfloat16):
        distance = state_movers_distance(x, y, mask, mask, solver)
    distance.sum().backward()
    assert distance.max() < 1e-4 and x.grad.isfinite().all() and y.grad is None


@pytest.mark.parametrize("solver", SOLVERS)
def test_no_tensor_has_both_lengths_and_the_width(solver):
    x, y, mask_x, mask_y = random_pairs(0, batch=2, n=30, m=30, width=32)
    with LargestTensor() as largest:
        state_movers_distance(x.requires_grad_(), y, mask_x, mask_y, solver).sum().backward()
    assert largest.size <= 2 * 30 * 34


def test_the_relative_distance_neither_sees_nor_pulls_on_the_scale_of_the_states():
    h_x, h_y, mask_x, mask_y = random_pairs(0)
    scale = torch.tensor(3.0, dtype=torch.float64, requires_grad=True)
    plain, scaled = (
        state_movers_distance(at_unit_scale(h_x * factor, mask_x), at_unit_scale(h_y, mask_y), mask_x, mask_y).sum()
        for factor in (1, scale)
    )
    scaled.backward()
    assert plain > 0 and scaled.item() == pytest.approx(plain.item())
    assert scale.grad.item() == pytest.approx(0, abs=1e-6)


def test_mixed_sequence_cuts_to_the_shorter_and_takes_two_thirds_from_y():
    torch.manual_seed(0)
    x, y = torch.arange(1, 7).repeat(3000, 1), torch.arange(11, 16).repeat(3000, 1)
    left_padded, right_padded = (x > 2), (y < 14)
    z, mask = mixed_sequence(x, y, left_padded, right_padded, pad_id=99)
    assert mask.sum(1).eq(3).all() and z[~mask].eq(99).all()
    assert [set(z[:, n].tolist()) for n in range(3)] == [{3, 11}, {4, 12}, {5, 13}]
    assert (z[mask] > 10).float().mean().item() == pytest.approx(2 / 3, abs=0.02)


def test_agreement_equals_plain_loops_whatever_the_padding_holds():
    a, b, mask, _ = random_pairs(0, m=7)
    expected = torch.zeros(5, dtype=torch.float64)
    for row, position in mask.nonzero():
        p, q = a[row, position].softmax(0), b[row, position].softmax(0)
        expected[row] += ((p * (p / q).log()).sum() + (q * (q / p).log()).sum()) / 2
    a, b = (logits.masked_fill(~mask[..., None], math.nan).requires_grad_() for logits in (a, b))
    divergence = agreement_divergence(a, b, mask)
    divergence.sum().backward()
    torch.testing.assert_close(divergence, expected)
    assert all(logits.grad.isfinite().all() and logits.grad.any() for logits in (a, b))


LABELS = torch.arange(600) % 90
KERNELS = {
    "cross-entropy": (
        chunked.cross_entropy(LABELS, 0.1),
        lambda a: torch.nn.functional.cross_entropy(a, LABELS, label_smoothing=0.1, reduction="sum"),
    ),
    "agreement": (
        fused_agreement_divergence,
        lambda a, b: agreement_divergence(a[None], b[None], torch.ones(1, 600))[0],
    ),
    "divergence": (chunked.divergence, lambda a, b: (a.softmax(1) * (a.log_softmax(1) - b.log_softmax(1))).sum()),
}


def taught(vocabulary):
    teacher = torch.randn(600, vocabulary, dtype=torch.float64)
    target = 0.7 * teacher.softmax(1) + 0.3 * torch.eye(vocabulary)[LABELS]
    return chunked.soft_cross_entropy(LABELS, teacher.__getitem__, 0.7), lambda a: -(target * a.log_softmax(1)).sum()


@pytest.mark.parametrize("name", [*KERNELS, "taught"])
@pytest.mark.parametrize("family", ["mbart50", "t5"])
@pytest.mark.parametrize("soft_cap", [None, 2.0])
@pytest.mark.parametrize("hooked", [False, True])
def test_chunked_losses_equal_those_on_whole_logits(checkpoint, monkeypatch, name, family, soft_cap, hooked):
    monkeypatch.setattr(chunked, "CPU_CHUNK", 1)
    head = OutputHead(AutoModelForSeq2SeqLM.from_pretrained(checkpoint(family)).double())
    head.soft_cap = soft_cap
    if hooked:
        head.projection.register_forward_hook(lambda _, __, logits: 2 * logits)
    torch.manual_seed(0)
    kernel, plain = KERNELS.get(name) or taught(len(head.projection.weight))
    states = [torch.randn(600, 16, dtype=torch.float64, requires_grad=True) for _ in range(plain.__code__.co_argcount)]
    with LargestTensor() as largest:
        ours = chunked.vocabulary_loss(head, kernel, *states)
    expected = plain(*map(head, states))
    gradients = [
        torch.autograd.grad(3 * loss, [head.projection.weight, *states], materialize_grads=True)
        for loss in (ours, expected)
    ]
    torch.testing.assert_close([ours, gradients[0]], [expected, gradients[1]], rtol=1e-6, atol=1e-5)
    assert hooked or largest.size == chunked.MIN_POSITIONS * len(head.projection.weight)


@pytest.mark.parametrize("family", ["mbart50", "t5"])
@pytest.mark.parametrize("count", [40, 10**6])
def test_a_sampled_softmax_equals_one_over_whole_logits_with_the_samples_weights(checkpoint, family, count):
    head = OutputHead(AutoModelForSeq2SeqLM.from_pretrained(checkpoint(family)).double())
    torch.manual_seed(0)
    if head.bias is not None:
        head.bias.normal_()
    states, labels = torch.randn(30, 16, dtype=torch.float64, requires_grad=True), torch.randint(100, (30,))
    weights = chunked.sampled_tokens(labels.split(10), len(head.weight), count, np.random.default_rng(0))
    assert (weights[labels] == 1).all() and weights.count_nonzero() == min(len(weights), len(labels.unique()) + count)
    sampled = chunked.SampledHead(head, weights)
    kernel = chunked.cross_entropy(torch.searchsorted(sampled.rows, labels), 0)
    ours = chunked.vocabulary_loss(sampled, kernel, states)
    torch.testing.assert_close(sampled(states), (head(states) + weights.log())[:, sampled.rows], rtol=1e-6, atol=1e-5)
    expected = torch.nn.functional.cross_entropy(head(states) + weights.log(), labels, reduction="sum")
    gradients = [torch.autograd.grad(loss, [head.weight, states]) for loss in (ours, expected)]
    torch.testing.assert_close([ours, gradients[0]], [expected, gradients[1]], rtol=1e-6, atol=1e-5)


def test_every_token_counts_once_on_average_in_a_sampled_softmax():
    draws = [chunked.sampled_tokens([torch.tensor([3, 3, 7])], 50, 12, np.random.default_rng(n)) for n in range(2000)]
    torch.testing.assert_close(torch.stack(draws).mean(0), torch.ones(50), rtol=0, atol=0.15)


def test_in_float16_the_loss_scale_keeps_the_gradient_of_rare_tokens(checkpoint):
    head = OutputHead(AutoModelForSeq2SeqLM.from_pretrained(checkpoint("mbart50")))
    head.bias[0, 100:] = -14
    torch.manual_seed(0)
    states, weight = torch.randn(600, 16, requires_grad=True), head.projection.weight

    def gradients(scale, dtype):
        with torch.autocast("cpu", torch.float16, enabled=dtype == torch.float16):
            loss = chunked.vocabulary_loss(head, chunked.cross_entropy(LABELS, 0), states, loss_scale=scale)
        for_weight, for_states = torch.autograd.grad(loss, [weight, states])
        assert loss.dtype == for_weight.dtype == torch.float32
        return for_weight[100:], for_states

    exact, scaled, unscaled = gradients(None, None), *(gradients(torch.tensor(n), torch.float16) for n in (1024.0, 1.0))
    errors = [float((ours - wanted).norm() / wanted.norm()) for ours, wanted in zip(scaled, exact, strict=True)]
    assert min(errors) > 0 and max(errors) < 0.01
    assert (unscaled[0] - exact[0]).norm() > 0.03 * exact[0].norm()
