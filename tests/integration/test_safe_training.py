"""No run is lost, and no broken model is saved."""

import copy
import json
import os
import signal
import sys
from functools import partial
from types import SimpleNamespace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, TrainerCallback

from hf_zeroshot import ZeroShotTrainingArguments
from hf_zeroshot.common.errors import Diverged, RunError, UsageError
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.runs.arguments import training_arguments
from hf_zeroshot.runs.train import TrainingJob
from hf_zeroshot.training.checkpoints import load_weights
from hf_zeroshot.training.session import GradientAccumulator
from tests.recipes import assert_same_weights, history_of
from tests.tiny_models import causal_model
from tests.training import SGD, trained_weights

EVERY_STEP = {"save_strategy": "steps", "save_steps": 1}


def checkpoints_in(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


class Signalling(TrainerCallback):
    def __init__(self, number, step):
        self.number, self.step = number, step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            os.kill(os.getpid(), self.number)


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_moe", "mixtral", "gpt_neox"])
def test_weights_that_saving_renames_or_cuts_up_are_loaded_and_averaged(model_type, tmp_path):
    causal_model(model_type, 20).save_pretrained(tmp_path / "start")
    model, folders = AutoModelForCausalLM.from_pretrained(tmp_path / "start"), [tmp_path / "a", tmp_path / "b"]
    versions = []
    for folder in folders:
        for weight in model.parameters():
            weight.data.normal_()
        model.save_pretrained(folder)
        versions.append(copy.deepcopy(model.state_dict()))
    assert load_file(folders[0] / "model.safetensors").keys() - versions[0].keys()
    load_weights(model, folders[:1])
    torch.testing.assert_close(dict(model.state_dict()), dict(versions[0]), rtol=0, atol=0)
    load_weights(model, folders)
    mean = {name: (weight + versions[1][name]) / 2 for name, weight in versions[0].items()}
    torch.testing.assert_close(dict(model.state_dict()), mean)


@pytest.mark.parametrize("is_adapter", [False, True])
@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda weights, name: weights.pop(name), "lack"),
        (lambda weights, name: weights.update({f"_orig_mod.{name}": weights[name].clone()}), "unknown _orig_mod."),
        (lambda weights, name: weights.update({name: weights[name][:1].clone()}), "another shape"),
    ],
)
def test_a_weight_that_does_not_fit_is_named(damage, said, is_adapter, tmp_path):
    model = causal_model("llama", 20)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])) if is_adapter else model
    model.save_pretrained(tmp_path)
    file = next(tmp_path.glob("*.safetensors"))
    weights = load_file(file)
    damage(weights, next(name for name in weights if "0.self_attn.q_proj" in name))
    save_file(weights, file)
    with pytest.raises(UsageError, match=rf"{said}.*0\.self_attn\.q_proj"):
        load_weights(model, [tmp_path])


def test_continuing_from_another_kind_of_model_is_refused(make, tmp_path):
    make(**EVERY_STEP, max_steps=1).train()
    with pytest.raises(UsageError, match="do not fit the model"):
        make("t5", continue_from=str(tmp_path / "out" / "checkpoint-1")).train()


def test_a_run_resumed_at_its_last_step_ends_with_its_trained_weights(make):
    settings = {"wrap": lambda model: causal_model("gpt_neox", model.config.vocab_size), **SGD, **EVERY_STEP}
    finished, again = trained_weights(make("llama", **settings)), make("llama", **settings)
    assert not again.model.get_output_embeddings().weight.equal(finished["lm_head.weight"])
    again.train(resume_from_checkpoint=True)
    torch.testing.assert_close(again.model.state_dict(), finished, rtol=0, atol=0)


@pytest.mark.parametrize(("rate", "said"), [(1e18, "not finite|nan"), (50, "guessing gives")])
def test_a_last_step_that_ruins_the_model_fails_the_run(make, rate, said):
    with pytest.raises(Diverged, match=said):
        make(learning_rate=rate, max_steps=1).train()


def test_ruined_weights_never_replace_a_checkpoint_and_a_lower_rate_goes_on_from_it(make, tmp_path):
    class Ruining(TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            for group in optimizer.param_groups if state.global_step == 1 else ():
                group["lr"] = 1e5

    settings = {**EVERY_STEP, "save_total_limit": 1, "max_steps": 3, "lr_scheduler_type": "constant"}
    with pytest.raises(Diverged, match="Lower learning_rate"):
        make(**settings, learning_rate=1e-3, extra={"callbacks": [Ruining()]}).train()
    assert checkpoints_in(tmp_path / "out") == ["checkpoint-1"]
    lower = make(**settings, learning_rate=1e-4)
    lower.train(resume_from_checkpoint=True)
    assert [entry["learning_rate"] for entry in lower.state.log_history[:3]] == [1e-3, 1e-4, 1e-4]


def test_save_model_refuses_weights_that_are_not_finite(make, tmp_path):
    trainer = make()
    trainer.model.get_input_embeddings().weight.data[3, 0] = torch.inf
    with pytest.raises(Diverged):
        trainer.save_model()
    assert not list((tmp_path / "out").iterdir())


def test_a_signals_checkpoint_changes_nothing_in_the_average(make, tmp_path):
    settings = {**SGD, "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    settings |= {"average_checkpoints": 2, "save_total_limit": 2}
    unbroken = trained_weights(make(**settings, output_dir=str(tmp_path / "unbroken")))
    with pytest.raises(SystemExit):
        make(**settings, extra={"callbacks": [Signalling(signal.SIGTERM, 3)]}).train()
    resumed = make(**settings)
    resumed.train(resume_from_checkpoint=True)
    torch.testing.assert_close(resumed.model.state_dict(), unbroken, rtol=0, atol=0)
    assert checkpoints_in(tmp_path / "out") == ["checkpoint-2", "checkpoint-4"]


def test_a_stopped_and_moved_run_ends_with_the_best_checkpoint_of_its_last_stage(recipe, command, tmp_path):
    # Training lowers the loss, so by this measure the earliest checkpoint is the best.
    settings = ["metric_for_best_model=loss", "greater_is_better=true", "load_best_model_at_end=true"]
    settings += ["eval_strategy=steps", "eval_steps=2", "save_steps=2", "save_total_limit=1", "max_steps=9"]
    settings += ["ot_weight=0.01", "alignment_start_step=2", "learning_rate=0.01"]
    settings = [f"training.{each}" for each in settings] + ["model.config.max_position_embeddings=40"]
    settings += ["data.validation=[{files: {en: valid.en, de: valid.de}, lines: ':1'}]"]
    loaded = load_recipe(recipe, settings)
    job = TrainingJob(loaded, training_arguments(loaded))
    job.trainer.add_callback(Signalling(signal.SIGTERM, 7))
    with pytest.raises(SystemExit):
        job.run()
    best = f"checkpoint-{job.trainer.state.best_global_step}"
    assert best in ("checkpoint-4", "checkpoint-6") and checkpoints_in(tmp_path / "run") == [best, "checkpoint-7"]
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    resumed = f"training.resume_from_checkpoint={moved}/checkpoint-7"
    command("train", recipe, *settings, resumed, f"training.output_dir={tmp_path}/resumed")
    assert_same_weights(tmp_path / "resumed", moved / best)
    assert "eval_chrf" in history_of(tmp_path / "resumed")[-1]


def test_an_overflows_gradient_norm_stays_out_of_the_log(make):
    trainer = make()
    trainer.log({"loss": 1.0, "grad_norm": torch.inf})
    assert json.loads(json.dumps(trainer.state.log_history, allow_nan=False))[0]["loss"] == 1


def test_training_outlives_its_log_and_its_terminal(make, monkeypatch, request, tmp_path):
    class Printing(TrainerCallback):
        def on_step_end(self, *_, **__):
            print("a library's own bar", file=sys.stderr, flush=True)

    trainer = make(**EVERY_STEP, disable_tqdm=False, extra={"callbacks": [Printing(), Signalling(signal.SIGHUP, 1)]})
    reader, writer = os.pipe()
    os.close(reader)
    request.addfinalizer(partial(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_DFL)))
    with open(writer, "w") as log, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", log)
        trainer.train()
    assert checkpoints_in(tmp_path / "out") == ["checkpoint-1", "checkpoint-2"]
    assert signal.getsignal(signal.SIGHUP) == signal.SIG_DFL


def test_dropout_is_off_only_while_training(make, tmp_path):
    config = {"dropout": 0.3, "attention_dropout": 0.3, "activation_dropout": 0.3, "encoder_layerdrop": 0.5}
    trainer = make(config=config, disable_dropout=True, **SGD, **EVERY_STEP)
    torch.testing.assert_close(trained_weights(trainer), trained_weights(make(**SGD)), rtol=0, atol=1e-6)
    assert trainer.model.get_encoder().layerdrop == 0.5
    assert config.items() <= json.loads((tmp_path / "out" / "checkpoint-2" / "config.json").read_bytes()).items()


@pytest.mark.parametrize("use_cache", [False, True])
def test_the_cache_setting_and_the_modes_of_submodules_stay_the_users(make, use_cache):
    trainer = make(config={"use_cache": use_cache})
    trainer.model.train().get_encoder().eval()
    modes = [module.training for module in trainer.model.modules()]
    trainer.train()
    trainer.evaluate(trainer.train_dataset.select([0]))
    assert [module.training for module in trainer.model.modules()] == modes
    assert trainer.model.config.use_cache is use_cache


def test_arguments_for_several_gpus_are_left_as_they_were(make):
    given = make()
    given.args._n_gpu = 2
    trainer = type(given)(given.model, given.args, None, given.train_dataset, processing_class=given.processing_class)
    assert (given.args.n_gpu, trainer.args.n_gpu) == (2, 1)


def test_deepspeed_is_refused_however_it_is_asked_for(monkeypatch):
    with pytest.raises(UsageError, match="DeepSpeed"):
        ZeroShotTrainingArguments("unused", deepspeed={"zero_optimization": {"stage": 2}})
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(UsageError, match="DeepSpeed"):
        ZeroShotTrainingArguments("unused")


def short_of_memory(model, most_rows, phase, spared=0):
    """Fails in the model's first layer, which the backward pass reaches with most of the gradient already added."""
    calls = []

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def check(layer, inputs, output):
        calls.append(torch.is_grad_enabled())
        if len(output) > most_rows and (phase == "any" or (calls[-1] and sum(calls) > spared)):
            output.register_hook(fail) if phase == "backward" else fail()

    next(layer for name, layer in model.named_modules() if name.endswith("q_proj")).register_forward_hook(check)
    return model


@pytest.mark.parametrize(
    ("family", "phase", "settings"),
    [
        ("nllb", "any", {"tokenised": True}),
        ("nllb", "backward", {"ot_weight": 0.3, "agreement_weight": 0.2, "denoising_ratio": 1}),
        ("nllb", "backward", {"denoising_ratio": 1}),
        ("nllb", "backward", {"denoising_ratio": 1, "sampled_tokens": 20}),
        ("llama", "backward", {"crossconst_weight": 0.2}),
    ],
)
def test_running_out_of_memory_changes_neither_the_gradient_nor_the_log(make, family, phase, settings, caplog):
    settings |= {**SGD, "learning_rate": 0.01, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 5}
    whole = make(family, **settings)
    split = make(family, **settings, wrap=partial(short_of_memory, most_rows=2, phase=phase, spared=2))
    torch.testing.assert_close(trained_weights(split), trained_weights(whole), rtol=0, atol=1e-5)
    assert caplog.text.count("micro-batches are now split") == 1
    for ours, expected in zip(split.state.log_history[:2], whole.state.log_history, strict=False):
        losses = {name: value for name, value in expected.items() if "loss" in name}
        assert {name: ours[name] for name in losses} == pytest.approx(losses, rel=1e-4)


def test_one_pair_that_does_not_fit_says_what_to_change(make):
    with pytest.raises(RunError, match=r"single sentence pair.*activation_checkpointing.*LoRA"):
        make(wrap=partial(short_of_memory, most_rows=0, phase="backward")).train()


def test_one_of_several_processes_stops_with_advice_when_memory_runs_out(make):
    accumulator = GradientAccumulator(SimpleNamespace(world_size=2), lambda: None)

    def work():
        for _ in accumulator.pieces([next(iter(make().get_train_dataloader()))]):
            raise torch.OutOfMemoryError("CUDA out of memory.")

    with pytest.raises(RunError, match=r"Halve max_tokens_per_batch.*last checkpoint"):
        accumulator.fitting(work)
