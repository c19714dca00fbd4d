"""What a run stores, what it keeps when things go wrong, and what it prints."""

import gc
import json
import re
import shlex
import shutil
import weakref

import pytest
from transformers import GenerationConfig

from hf_zeroshot import ZeroShotTrainer
from hf_zeroshot.common.files import files_in
from hf_zeroshot.common.stored import run_files
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.runs.evaluator import Evaluator
from hf_zeroshot.training.defaults import MachineFacts
from tests.recipes import assert_same_weights, fine_tuning, history_of, results_of, weights

SCORED = ["data.test=[{files: {de: test.de, fr: test.fr}, lines: ':2'}]", "evaluation.representation_sentences=0"]


def contents(folder, *patterns):
    return {name: (folder / name).read_bytes() for name in files_in(folder, *patterns)}


def advised(message, heading):
    return shlex.split(re.search(rf"{heading}[^:\n]*: (.*)", message)[1])


def test_an_overwritten_model_stays_whole_until_a_new_one_is_saved(recipe, command, tmp_path):
    run = tmp_path / "run"
    command("train", recipe, *SCORED)
    finished = contents(run, "[!.]*.*", "translations/*/*")
    assert {"model.safetensors", "results.json", "README.md", "recipe.yaml"} <= finished.keys()
    diverging = ["train", recipe, "training.learning_rate=1e5", "training.max_steps=2"]
    said = command(*diverging, "--overwrite", expect=1).err
    assert contents(run, "[!.]*.*", "translations/*/*") == finished
    assert "finished run" in command("train", recipe, "training.seed=1", expect=2).err

    command(*diverging, *advised(said, "To start again"))
    assert all(weight.isfinite().all() for weight in weights(run).values())
    assert load_recipe(run / "recipe.yaml").training["learning_rate"] == 1e-3
    assert not files_in(run, "results.json", "report.html", "translations/*/*")


def test_a_run_that_diverges_late_can_go_on_from_its_checkpoint_as_advised(recipe, command, tmp_path, monkeypatch):
    settings, step = (
        ["train", recipe, "training.save_steps=2", "training.logging_steps=1"],
        ZeroShotTrainer.training_step,
    )

    def ruining(trainer, model, *arguments):
        if trainer.state.global_step == 2:
            model.get_input_embeddings().weight.data.fill_(float("nan"))
        return step(trainer, model, *arguments)

    with monkeypatch.context() as patched:
        patched.setattr(ZeroShotTrainer, "training_step", ruining)
        said = command(*settings, expect=1).err
    command(*settings, *advised(said, "To go on from checkpoint-2"))
    assert [entry["step"] for entry in history_of(tmp_path / "run-continued")] == [1, 2, 3, 4]


def test_a_run_stores_what_auto_chose_and_a_resume_chooses_nothing_anew(
    recipe, checkpoint, command, tmp_path, monkeypatch
):
    run, start = tmp_path / "run", shutil.copytree(checkpoint("nllb"), tmp_path / "start")
    GenerationConfig.from_pretrained(start, num_beams=3, length_penalty=1.3).save_pretrained(start)
    settings = ["train", recipe, *fine_tuning(start), "training.method=auto", "training.learning_rate=null"]
    settings += ["decoding=null", "training.save_steps=2", "training.back_translation_ratio=0"]
    said = command(*settings).err
    stored = load_recipe(run / "recipe.yaml")
    assert f"learning_rate: {stored.training['learning_rate']}" in said and "method" not in stored.training
    assert stored.format == 3 and stored.model.freeze_embeddings and stored.training["seed"] == 42
    assert stored.training["distillation_ratio"] and stored.training["back_translation_ratio"] == 0
    saved = GenerationConfig.from_pretrained(run)
    assert (
        (stored.decoding.beams, stored.decoding.length_penalty) == (saved.num_beams, saved.length_penalty) == (3, 1.3)
    )

    shutil.copytree(run, tmp_path / "unbroken")
    shutil.rmtree(run / "checkpoint-4")
    (run / ".unfinished").touch()
    # A new start on this machine would take LoRA.
    monkeypatch.setattr("hf_zeroshot.training.auto.machine_facts", lambda *_: MachineFacts("cpu", 1, None))
    assert "training.seed was 42, and is now 7" in command(*settings, "training.seed=7", expect=2).err
    command(*settings, "training.seed=42", "training.lr_scheduler_type=linear", "training.ot_weight=0")
    assert_same_weights(run, tmp_path / "unbroken")


@pytest.mark.usefixtures("brief_output")
def test_the_end_of_a_run(recipe, checkpoint, command, tmp_path, monkeypatch):
    run, optimisers, alive = tmp_path / "run", [], []
    create, score = ZeroShotTrainer.create_optimizer, Evaluator.of_model

    def noting(*arguments):
        optimisers.append(weakref.ref(optimiser := create(*arguments)))
        return optimiser

    def looking(*arguments):
        gc.collect()
        alive.extend(optimiser() is not None for optimiser in optimisers)
        return score(*arguments)

    monkeypatch.setattr(ZeroShotTrainer, "create_optimizer", noting)
    monkeypatch.setattr(Evaluator, "of_model", looking)
    settings = [*fine_tuning(checkpoint("nllb")), *SCORED, "evaluation.baseline=true", "training.disable_tqdm=null"]
    said = command("train", recipe, *settings, "training.logging_steps=1")
    assert alive == [False]
    assert said.err.count("Scoring the starting checkpoint") == 1
    assert not re.search(r"[\r\x1b{]|shards|Loading weights", said.err + said.out)
    assert len((said.err + said.out).splitlines()) <= 48
    assert len(results_of(run)["verdict"]["routes"]) == 2 and run_files(run).owns("config.json")


def test_the_routes_of_the_verdict_are_stored_in_the_model(recipe, command, tmp_path, monkeypatch):
    routes = {("de", "fr"): ("en",), ("fr", "de"): ()}
    monkeypatch.setattr("hf_zeroshot.runs.evaluator.pivots_to_take", lambda _: routes)
    command("train", recipe)
    assert json.loads((tmp_path / "run/config.json").read_bytes())["zeroshot"]["routes"] == [
        {"source": "de", "target": "fr", "via": ["en"]},
        {"source": "fr", "target": "de", "via": []},
    ]


def test_a_quantised_checkpoint_is_refused_before_the_data_is_read(recipe, checkpoint, command, tmp_path):
    start = shutil.copytree(checkpoint("nllb"), tmp_path / "start")
    quantised = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    (start / "config.json").write_text(json.dumps(json.loads((start / "config.json").read_bytes()) | quantised))
    assert "quanti" in command("train", recipe, *fine_tuning(start), "data.train.0.files.de=test.de", expect=2).err


def test_the_log_is_valid_json_after_an_overflow_and_has_the_processors_time(recipe, command, tmp_path, monkeypatch):
    train = ZeroShotTrainer.train

    def overflowing(trainer, *arguments):
        train(trainer, *arguments)
        trainer.state.log_history.append({"step": 4, "loss": 1.0, "grad_norm": float("inf")})

    monkeypatch.setattr(ZeroShotTrainer, "train", overflowing)
    command("train", recipe)
    log = json.loads((tmp_path / "run/training_log.json").read_bytes(), parse_constant=pytest.fail)
    assert log["history"][-1] == {"step": 4, "loss": 1.0} and log["processor_seconds"] >= 0
