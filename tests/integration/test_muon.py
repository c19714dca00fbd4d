import pytest
import torch

from hf_zeroshot import ZeroShotTrainingArguments
from hf_zeroshot.training.muon import MuonWithAdamW, orthogonalised
from tests.recipes import assert_same_weights, largest_difference
from tests.tiny_models import load


@pytest.mark.parametrize("shape", [(8, 32), (32, 8)])
def test_an_update_keeps_its_singular_vectors_and_evens_out_their_values(shape):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 0, shape[1])
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    values = left.mT @ orthogonalised(matrices) @ right.mT
    diagonal = values.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(values, torch.diag_embed(diagonal), rtol=0, atol=1e-4)
    assert diagonal.min() > 0.75 and diagonal.max() < 1.25
    assert not orthogonalised(torch.zeros(1, *shape)).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rank", [1, 2, 64])
def test_no_direction_of_an_update_overshoots_whatever_the_rank_scale_and_rounding(rank, dtype):
    left, right = torch.randn(2, 50, 64, rank, generator=torch.Generator().manual_seed(0))
    matrices = left @ right.mT * torch.logspace(-8, 3, 50)[:, None, None]
    largest = torch.linalg.matrix_norm(orthogonalised(matrices.to(dtype)).float(), 2)
    assert largest.min() > 0.7 and largest.max() < 1.35


def test_it_equals_torchs_muon_on_the_layers_and_adamw_on_the_rest(checkpoint, tmp_path, monkeypatch):
    # Each has its own quick approximation, so both get the slow iteration that converges.
    exact = {"ns_coefficients": (1.875, -1.25, 0.375), "ns_steps": 20}
    monkeypatch.setattr("hf_zeroshot.training.muon._NEWTON_SCHULZ", [exact["ns_coefficients"]] * exact["ns_steps"])
    ours, theirs, start = (load(checkpoint("nllb"))[0] for _ in range(3))
    args = ZeroShotTrainingArguments(output_dir=str(tmp_path), learning_rate=0.01, weight_decay=0.1)
    named = dict(theirs.named_parameters())
    matrices = [name for name, weight in named.items() if ".layers." in name and weight.dim() == 2]
    optimisers = [
        MuonWithAdamW.of(ours, args, decayed=matrices),
        torch.optim.Muon(
            [named[name] for name in matrices], 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw", **exact
        ),
        torch.optim.AdamW([named[name] for name in named if name not in matrices], 0.01, weight_decay=0),
    ]
    generator = torch.Generator().manual_seed(0)
    for _ in range(3):
        for weight, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            weight.grad = torch.randn(weight.shape, generator=generator)
            other.grad = weight.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    for name, first in start.named_parameters():
        # torch orthogonalises in bfloat16.
        tolerance = 0.1 if name in matrices else 1e-5
        assert (ours.get_parameter(name) - named[name]).norm() <= tolerance * (named[name] - first).norm()


def test_loss_scaling_changes_no_step_and_an_overflow_skips_one(checkpoint, tmp_path):
    args, trained = ZeroShotTrainingArguments(output_dir=str(tmp_path), learning_rate=0.01), []
    for factors, is_scaled in (((1, 2), False), ((1, torch.inf, 2), True)):
        model, scaler = load(checkpoint("nllb"))[0], torch.amp.GradScaler("cpu", enabled=is_scaled)
        optimiser = MuonWithAdamW.of(model, args, decayed=())
        for factor in factors:
            scaler.scale(factor * sum(weight.sin().sum() for weight in model.parameters())).backward()
            scaler.step(optimiser)
            scaler.update()
            model.zero_grad()
        trained.append(model.state_dict())
    torch.testing.assert_close(*trained, rtol=0, atol=0)


def test_a_checkpoint_continues_exactly_and_only_with_its_own_optimiser(recipe, command, tmp_path):
    muon, onward = (
        ["training.muon=true", "training.save_steps=2"],
        f"training.continue_from={tmp_path}/run/checkpoint-2",
    )
    command("train", recipe, *muon)
    command("train", recipe, *muon, onward, f"training.output_dir={tmp_path}/continued")
    command("train", recipe, f"training.output_dir={tmp_path}/adamw")
    assert_same_weights(tmp_path / "run", tmp_path / "continued")
    assert largest_difference(tmp_path / "run", tmp_path / "adamw") > 1e-4
    assert "`muon`" in command("train", recipe, onward, f"training.output_dir={tmp_path}/other", expect=2).err
