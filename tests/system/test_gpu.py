"""Each fast path against its slow twin in half precision. The same code runs on a CPU, so that it can't rot."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from accelerate.state import AcceleratorState
from transformers import AutoModelForSeq2SeqLM, M2M100Config

from hf_zeroshot import Translator
from hf_zeroshot.common.devices import release_memory
from hf_zeroshot.common.errors import RunError
from hf_zeroshot.decoding.batching import generate
from hf_zeroshot.decoding.hypotheses import resolved_config
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.losses.objective import Step, StepSeed
from hf_zeroshot.models.backbones import backbone_of
from hf_zeroshot.models.batch import BATCH_KEY
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.runs.arguments import training_arguments
from hf_zeroshot.runs.train import TrainingJob
from tests.recipes import assert_same_weights, history_of, lines_of, weights
from tests.reference import plain_loss, plain_synthetic_loss
from tests.synthetic_runs import ALL_KINDS, first_synthetic_batches, from_the_baseline
from tests.tiny_models import load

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
    z = step.mixed_sequence()[1:3]
    # The plain version stays in float32.
    losses = (
        trainer.compute_loss(model, batch.as_inputs()),
        plain_loss(model, family, batch.as_inputs(), trainer.args, z),
    )
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    ours, plain = (torch.cat([g.flatten() for g in torch.autograd.grad(loss * 1024, trained)]) for loss in losses)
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
    rows, text = [family.template.encoder_input(x, "qaa") for x in sources], family.text_tokenizer.detokenize
    arguments, _ = backbone_of(model).generate_arguments(rows, family.template.prompt("qaa"), family.pad_id, 64, {})
    with trainer.accelerator.autocast():
        ours = generate(ModelEngine(model, family), sources, "qaa", config)
        stock = model.generate(**arguments, num_beams=beams).tolist()
    # Rounding may break a near tie the other way.
    assert sum(text(best.ids) == text(ids) for best, ids in zip(ours, stock, strict=True)) >= 18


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
@pytest.mark.parametrize("settings", [{"beams": 1}, {"beams": 4}, {"beams": 4, "no_repeat_ngram_size": 6}], ids=str)
def test_a_gpu_translates_as_a_cpu_does(settings, trained, small_demo):
    lines = lines_of(small_demo / "data" / "test.qab")
    on_cpu, exact, usual = (
        Translator(trained, device, dtype=dtype).translate_checked(lines, "qab", "qaa", **settings)
        for device, dtype in (("cpu", None), ("cuda", "float32"), (None, None))
    )
    assert [one.text for one in exact] == [one.text for one in on_cpu]
    assert [one.confidence for one in exact] == pytest.approx([one.confidence for one in on_cpu], abs=0.01)
    assert sum(a.text == b.text for a, b in zip(usual, on_cpu, strict=True)) >= 0.9 * len(lines)


@gpu
@pytest.mark.parametrize("name", ["nllb", "t5", "qwen2"])
def test_a_bf16_checkpoint_is_trimmed_trained_and_saved_as_bf16(name, checkpoint, recipe, command, tmp_path):
    model, tokenizer = load(checkpoint(name))
    model.to(torch.bfloat16).save_pretrained(tmp_path / "start")
    tokenizer.save_pretrained(tmp_path / "start")
    settings = [f"model.name_or_path={tmp_path}/start", "model.config=null", "model.trim_vocabulary=true"]
    command("train", recipe, *settings, "training.bf16=true", "training.ot_weight=0.1")
    assert {weight.dtype for weight in weights(tmp_path / "run").values()} == {torch.bfloat16}
    assert len(Translator(tmp_path / "run").translate(["a b"], "de", "fr", max_new_tokens=5)) == 1


@contextmanager
def only_free(size):
    """Lets torch allocate only so many more bytes on the GPU, and yields a count of the allocations that failed."""
    device = torch.device("cuda")
    release_memory(device)
    failures = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / torch.cuda.mem_get_info()[1])
    try:
        yield lambda: torch.cuda.memory_stats()["num_ooms"] - failures
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@gpu
def test_decoding_fits_a_small_card_and_survives_a_batch_that_does_not(checkpoint, corpus):
    tokenizer = load(checkpoint("nllb"))[1]
    config = M2M100Config(vocab_size=64_000, encoder_layers=1, decoder_layers=6, max_position_embeddings=128)
    with torch.device("cuda"):
        engine = ModelEngine(AutoModelForSeq2SeqLM.from_config(config), detect_family(config, tokenizer))
    sources = engine.family.text_tokenizer.sentences(lines_of(corpus / "train.en-de.de"), "de")
    settings = resolved_config(engine.generation_config, engine.family, {"num_beams": 5, "max_new_tokens": 30})
    translate = partial(generate, engine, sources, "fr", settings, stop_early=False)
    expected = [best.log_probability for best in translate()]
    for batch_size in (None, len(sources)):
        with only_free(10**9) as failures:
            found = translate(batch_size=batch_size)
            assert bool(failures()) == bool(batch_size)
        assert [best.log_probability for best in found] == pytest.approx(expected, abs=0.02)
    with only_free(0), pytest.raises(RunError, match="even one sentence"):
        generate(engine, sources, "fr", resolved_config(engine.generation_config, engine.family, {"num_beams": 500}))


@gpu
def test_a_step_that_runs_out_of_memory_is_split_and_gives_the_same_loss(recipe, tmp_path):
    settings = ["model.config.d_model=512", "model.config.dropout=0", "training.max_tokens_per_batch=30000"]
    settings += [f"data.train.{n}.lines=null" for n in (0, 1)]
    settings += ["training.max_steps=2", "training.logging_steps=1", "training.save_strategy=no"]
    whole = job_of(recipe, *settings).run()["history"]
    job = job_of(recipe, *settings, f"training.output_dir={tmp_path}/split")
    with only_free(4 * 10**8) as failures:
        split = job.run()["history"]
        assert failures()
    assert [step["loss"] for step in split] == pytest.approx([step["loss"] for step in whole], rel=0.01)
