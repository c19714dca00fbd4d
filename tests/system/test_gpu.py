"""Each fast path against its slow twin in half precision. The same code runs on a CPU, so that it can't rot."""

import pytest
import torch
from accelerate.state import AcceleratorState

from hf_zeroshot import Translator
from hf_zeroshot.decoding.engines.model import ModelEngine, resolved_config
from hf_zeroshot.losses import objective
from hf_zeroshot.losses.step import Step, StepSeed
from hf_zeroshot.models.backbone import backbone_of
from hf_zeroshot.models.batch import BATCH_KEY
from hf_zeroshot.recipe import load_recipe
from hf_zeroshot.runs.arguments import training_arguments
from hf_zeroshot.runs.training_job import TrainingJob
from tests.recipes import assert_same_weights, history_of, lines_of
from tests.reference import plain_loss, plain_synthetic_loss
from tests.synthetic_runs import ALL_KINDS, first_synthetic_batches, from_the_baseline

gpu = pytest.mark.gpu
TERMS = [f"training.{name}_weight=0.1" for name in ("ot", "agreement", "sra", "cl", "crossconst")]


@pytest.fixture(
    params=[
        pytest.param(["training.use_cpu=true", "training.bf16=true"], id="cpu-bf16"),
        pytest.param(["training.bf16=true"], id="gpu-bf16", marks=gpu),
        pytest.param(["training.fp16=true"], id="gpu-fp16", marks=gpu),
    ]
)
def half(request):
    return request.param


def job_of(path, *overrides):
    recipe = load_recipe(path, overrides)
    return TrainingJob(recipe, training_arguments(recipe))


def test_every_term_and_its_gradient_equal_the_plain_version(half, recipe):
    trainer = job_of(recipe, *half, *TERMS, "model.config.dropout=0").trainer
    model, family = trainer.data_module.model, trainer.data_module.family
    batch = next(iter(trainer.get_train_dataloader()))[BATCH_KEY].to(trainer.args.device)
    step = Step(backbone_of(model), family, batch, StepSeed(trainer.args.seed))
    z = [part.to(model.device) for part in objective.draw_mixed_sequence(step, torch.arange(batch.rows))]
    # The plain version stays in float32.
    losses = (
        trainer.compute_loss(model, batch.as_inputs()),
        plain_loss(model, family, batch.as_inputs(), trainer.args, z),
    )
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    ours, plain = (torch.cat([g.flatten() for g in torch.autograd.grad(loss * 1024, weights)]) for loss in losses)
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=0.01)
    assert 0 < (ours - plain).norm() < 0.1 * plain.norm()


def test_synthetic_batches_give_the_plain_loss(half, small_demo, tmp_path):
    settings = [*half, *ALL_KINDS, "model.config.dropout=0", "training.synthetic_refresh_steps=1"]
    trainer, seen = first_synthetic_batches(*from_the_baseline(small_demo, tmp_path, *settings))
    model, smoothing = trainer.data_module.model.eval(), trainer.args.label_smoothing_factor
    assert len(seen) == 4
    for batch, loss in seen:
        plain = plain_synthetic_loss(model, model, trainer.data_module.family, batch, 0.5, smoothing)
        assert loss.item() == pytest.approx(plain.item(), rel=0.05)


@pytest.mark.parametrize("beams", [1, 5])
def test_the_search_chooses_what_generate_does(half, beams, small_demo, tmp_path):
    trainer = job_of(*from_the_baseline(small_demo, tmp_path, *half)).trainer
    model, family = trainer.data_module.model.eval(), trainer.data_module.family
    sources = family.text_tokenizer.sentences(lines_of(small_demo / "data" / "test.qab")[:20], "qab")
    config = resolved_config(model.generation_config, family, {"num_beams": beams})
    with trainer.accelerator.autocast():
        ours = ModelEngine(model, family).generate(sources, "qaa", config)
        rows = [family.template.encoder_input(x, "qaa") for x in sources]
        stock = backbone_of(model).stock_generate(
            rows, family.template.prompt("qaa"), family.pad_id, 64, num_beams=beams
        )
    # Rounding may break a near tie the other way.
    assert (
        sum(
            family.text_tokenizer.detokenize(a) == family.text_tokenizer.detokenize(b)
            for a, b in zip(ours, stock, strict=True)
        )
        >= 18
    )


def test_a_run_with_muon_and_a_teacher_resumes(half, small_demo, command, tmp_path):
    settings = [*half, *ALL_KINDS, "training.muon=true", "training.max_steps=4", "training.save_steps=2"]
    settings += ["training.synthetic_refresh_steps=3", "training.max_tokens_per_batch=200"]
    settings += ["training.eval_strategy=no", "training.learning_rate=1e-3", "data.test=null"]
    command("train", *from_the_baseline(small_demo, tmp_path / "whole", *settings))
    resumed = f"training.resume_from_checkpoint={tmp_path}/whole/checkpoint-2"
    command("train", *from_the_baseline(small_demo, tmp_path / "resumed", *settings, resumed))
    # A GPU adds up in no fixed order.
    assert_same_weights(tmp_path / "whole", tmp_path / "resumed", tolerance=0 if "cpu" in half[0] else 2e-4)


@gpu
@pytest.mark.parametrize("setting", ["bf16=false", "bf16=true", "fp16=true", "torch_compile=true"])
def test_a_gpu_gives_the_losses_of_a_cpu(setting, recipe, command, tmp_path):
    shared = [*TERMS, "model.config.dropout=0", "training.logging_steps=1"]
    command("train", recipe, *shared, "training.use_cpu=true", f"training.output_dir={tmp_path}/cpu")
    AcceleratorState._reset_state(reset_partial_state=True)
    command("train", recipe, *shared, f"training.{setting}")
    on_cpu, on_gpu = (
        {key: value for key, value in history_of(tmp_path / run)[0].items() if "loss" in key} for run in ("cpu", "run")
    )
    assert on_gpu == pytest.approx(on_cpu, rel=0.05, abs=1e-3)


@gpu
def test_a_gpu_translates_as_a_cpu_does(trained, small_demo):
    lines = lines_of(small_demo / "data" / "test.qab")
    assert Translator(trained, "cuda").translate(lines, "qab", "qaa") == Translator(trained, "cpu").translate(
        lines, "qab", "qaa"
    )
