"""What users of the stock trainer expect to go on working."""

import inspect
import json
import os
import re
import signal
from functools import partial

import peft
import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from transformers import Seq2SeqTrainer, Trainer, TrainerCallback

from hf_zeroshot import ZeroShotTrainer, ZeroShotTrainingArguments
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.models.batch import BATCH_KEY
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.runs.arguments import training_arguments
from hf_zeroshot.runs.train import TrainingJob
from tests.recipes import ROOT
from tests.tiny_models import load
from tests.training import QUIET, SGD, pairs, trained_weights


@pytest.fixture
def with_model_init(checkpoint, corpus, tmp_path):
    def build(**settings):
        rows = Dataset.from_list([{"translation": {source: x, target: y}} for x, y, source, target in pairs(corpus)])
        return ZeroShotTrainer(
            args=ZeroShotTrainingArguments(str(tmp_path), **{"max_steps": 1, **QUIET, **settings}),
            train_dataset=rows,
            eval_dataset=rows,
            processing_class=load(checkpoint("nllb"))[1],
            model_init=lambda: load(checkpoint("nllb"))[0],
        )

    return build


def test_the_constructor_is_the_stock_one_and_at_most_six_private_methods_are_touched():
    assert list(inspect.signature(ZeroShotTrainer).parameters) == list(inspect.signature(Seq2SeqTrainer).parameters)
    assert ZeroShotTrainer.__bases__ == (Seq2SeqTrainer,)
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "hf_zeroshot").rglob("*.py"))
    private = [name for name, _ in inspect.getmembers(Trainer, inspect.isfunction) if name[0] == "_" != name[1]]
    touched = [
        name
        for name in private
        if name in vars(ZeroShotTrainer) or re.search(rf"(super\(\)|trainer)\.{name}\b", source)
    ]
    assert 0 < len(touched) <= 6


def test_a_search_changes_a_loss_weight_and_each_trial_keeps_its_own_checkpoints(with_model_init, tmp_path):
    trainer, logs = with_model_init(ot_weight=0, save_strategy="steps", save_steps=1), []

    class Noting(TrainerCallback):
        def on_train_end(self, args, state, control, **_):
            logs.append(state.log_history[0])

    trainer.add_callback(Noting())
    trainer.hyperparameter_search(lambda trial: {"ot_weight": (0.25, 0.75)[trial.number]}, n_trials=2, backend="optuna")
    assert [(log["loss"] - log["ce_loss"]) / log["ot_loss"] for log in logs] == pytest.approx([0.25, 0.75], rel=1e-3)
    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*")) == [
        f"run-{number}/checkpoint-1" for number in (0, 1)
    ]


def test_a_model_from_model_init_remembers_its_languages(with_model_init, tmp_path):
    trainer = with_model_init(ot_weight=0.1)
    trainer.train()
    trainer.save_model()
    saved = json.loads((tmp_path / "config.json").read_bytes())["zeroshot"]
    assert sorted(saved["directions"]) == [["de", "en"], ["en", "de"], ["en", "fr"], ["fr", "en"]]


def test_a_peft_model_ends_with_the_mean_of_its_adapters(make, tmp_path):
    lora = partial(peft.get_peft_model, peft_config=peft.LoraConfig(target_modules=["q_proj"]))
    trainer = make(wrap=lora, **SGD, max_steps=3, save_strategy="steps", save_steps=1, average_checkpoints=2)
    trainer.train()
    second, third = (load_file(tmp_path / "out" / f"checkpoint-{n}" / "adapter_model.safetensors") for n in (2, 3))
    assert any(not second[name].equal(third[name]) for name in second)
    mean = {name: (second[name] + third[name]) / 2 for name in second}
    torch.testing.assert_close(dict(peft.get_peft_model_state_dict(trainer.model)), mean)


def test_compute_loss_func_trains_as_in_the_stock_trainer(make):
    def squared(outputs, labels, num_items_in_batch):
        losses = torch.nn.functional.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), reduction="none")
        return losses.square().sum() / num_items_in_batch

    settings = {**SGD, "learning_rate": 1e-3, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 3}
    ours, stock, plain = (
        trained_weights(make("t5", tokenised=True, stock=stock, extra=extra, **settings))
        for stock, extra in (
            (False, {"compute_loss_func": squared}),
            (True, {"compute_loss_func": squared}),
            (False, {}),
        )
    )
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-5)
    assert max(float((ours[name] - plain[name]).abs().max()) for name in ours) > 1e-3


def test_prompt_tuning_trains_as_in_the_stock_trainer_and_refuses_our_terms(make):
    def prompted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=3))

    untrained = make("t5", tokenised=True, wrap=prompted).model.state_dict()
    ours, stock = (
        trained_weights(make("t5", tokenised=True, stock=stock, wrap=prompted, **SGD)) for stock in (False, True)
    )
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-5)
    assert [name for name in ours if not ours[name].equal(untrained[name])] == [
        "prompt_encoder.default.embedding.weight"
    ]
    with pytest.raises(UsageError, match=r"can't train with ot_weight.*prompt tuning"):
        make("t5", wrap=prompted, ot_weight=0.1)


def test_a_resumed_stream_goes_on_after_the_rows_that_it_had_read(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_zeroshot.data.streaming._POOL_ROWS", 20)
    loaded = load_recipe(recipe, ["data.streaming=true", "training.max_tokens_per_batch=9999", "training.save_steps=1"])

    def sources_by_step(resumed):
        job, seen = TrainingJob(loaded, training_arguments(loaded), resumed), []
        compute_loss = job.trainer.compute_loss

        def noting(model, inputs, **keywords):
            seen.append(sorted(example.x.as_source for example in inputs[BATCH_KEY].examples))
            return compute_loss(model, inputs, **keywords)

        job.trainer.compute_loss = noting
        job.run()
        return seen

    unbroken = sources_by_step(None)
    assert unbroken[0] != unbroken[1] and sources_by_step(tmp_path / "run" / "checkpoint-1") == unbroken[1:]


@pytest.mark.parametrize(("presses", "saved"), [(1, ["checkpoint-2"]), (2, [])])
def test_ctrl_c_saves_first_and_a_second_stops_at_once(make, tmp_path, caplog, presses, saved):
    class Pressing(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            for _ in range(presses * (state.global_step == 1)):
                os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        make(max_steps=5, extra={"callbacks": [Pressing()]}).train()
    assert [path.name for path in (tmp_path / "out").glob("checkpoint-*")] == saved
    assert "Ctrl-C again" in caplog.text


def test_a_limit_of_one_checkpoint_spares_a_users_folder_of_a_like_name(make, tmp_path):
    (tmp_path / "out" / "checkpoint-1-keep").mkdir(parents=True)
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
    trainer = make(**best, save_total_limit=1, **SGD, extra={"eval_dataset": make().train_dataset})
    trainer.train()
    assert sorted(path.name for path in (tmp_path / "out").glob("checkpoint*")) == ["checkpoint-1-keep", "checkpoint-2"]


def test_speed_counts_the_rows_and_tokens_that_were_trained_on(make):
    trainer = make(tokenised=True, max_tokens_per_batch=100, max_steps=-1, num_train_epochs=1)
    metrics = trainer.train().metrics
    tokens = sum(len(row["labels"]) for row in trainer.train_dataset)
    assert metrics["train_samples_per_second"] * metrics["train_runtime"] == pytest.approx(12, rel=1e-3)
    assert metrics["train_tokens_per_second"] * metrics["train_runtime"] == pytest.approx(tokens, rel=1e-3)
