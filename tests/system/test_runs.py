"""`train` from start to end, and all that can interrupt it."""

import json
import re
import shutil
import signal
import subprocess
import sys
from subprocess import PIPE

import pytest
import torch

from hf_zeroshot import ZeroShotTrainer
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.runs.demo import GRAMMARS
from tests.long_runs import LONG
from tests.recipes import ROOT, assert_same_weights, history_of, largest_difference, results_of, weights

VALIDATION = "data.validation=[{files: {en: valid.en, de: valid.de, fr: valid.fr}, lines: ':1'}]"


def test_the_demo_at_a_smaller_size_shows_the_method_working(small_demo):
    zs, ot_at = (results_of(small_demo / name) for name in ("zs", "ot_at"))
    assert zs["training"]["steps"] == ot_at["training"]["steps"]
    assert min(run["summary"]["supervised"]["bleu"] for run in (zs, ot_at)) > 70
    assert ot_at["summary"]["zero_shot"]["bleu"] > zs["summary"]["zero_shot"]["bleu"] + 10
    assert ot_at["summary"]["zero_shot"]["on_target"] > zs["summary"]["zero_shot"]["on_target"] + 30
    assert ot_at["representations"]["relative_distance"] < zs["representations"]["relative_distance"]


@pytest.mark.usefixtures("brief_output")
def test_the_demo_command_prints_both_systems_side_by_side(command, tmp_path, monkeypatch):
    monkeypatch.delitem(GRAMMARS, "qad")
    monkeypatch.setattr("hf_zeroshot.runs.demo._STAGE_STEPS", (2, 2))
    monkeypatch.setattr("hf_zeroshot.runs.demo._TEST_SENTENCES", 3)
    monkeypatch.setattr("hf_zeroshot.runs.demo._PAIRS", 50)
    printed = command("demo", "--output-dir", tmp_path)
    out = printed.out
    assert ": loss " not in printed.err and printed.err.count("\n") < 12
    assert "synthetic" in out and out.count("OT+AT  ") >= 3 and results_of(tmp_path / "ot_at")["training"]["steps"] == 4
    assert "--overwrite" in command("demo", "--output-dir", tmp_path, expect=2).err


def test_a_runs_folder(trained):
    names = {path.name for path in trained.iterdir()}
    assert names >= {"config.json", "model.safetensors", "recipe.yaml", "README.md", "results.json", "report.html"}
    assert {path.name for path in (trained / "translations" / "synthetic").iterdir()} >= {
        "qab-qac.txt",
        "qab-qac.pivot.txt",
    }
    assert (
        json.loads((trained / "generation_config.json").read_text()).items()
        >= {"num_beams": 5, "length_penalty": 0.6}.items()
    )
    assert "extra_special_tokens" not in json.loads((trained / "tokenizer_config.json").read_text())
    assert load_recipe(trained / "recipe.yaml").name == results_of(trained)["system"] == "ot_at"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.config.d_modle=8", "Did you mean 'd_model'"),
        ("data.train.0.files.de=test.de", "unequal length"),
        ("data.train.0.lines=0:0", "corpus is empty"),
        ("data.test=[{files: {en: test.en, it: test.it}, verify: false}]", "does not know the target language 'it'"),
        ("data.zero_shot_directions=[[de, xx]]", "'xx'"),
        ("training.continue_from=nowhere", "nowhere does not exist"),
        ("training.extra_losses={mine: {function: 'no.such:fn', weight: 1}}", "can't import"),
        ("training.push_to_hub=true", "Hub token"),
        ("max_steps", "key=value"),
    ],
)
def test_mistakes_exit_2_before_any_training(recipe, command, tmp_path, override, message):
    assert message in command("train", recipe, override, expect=2).err
    assert not list((tmp_path / "run").glob("*"))


def test_nothing_is_overwritten_without_the_flag(recipe, command, tmp_path):
    run = tmp_path / "run"
    command("train", recipe, "training.save_steps=2")
    shutil.copytree(run, tmp_path / "first")
    (run / "notes.txt").write_text("mine")
    assert "finished run" in command("train", recipe, expect=2).err
    assert (
        "would delete"
        in command("train", recipe, f"training.continue_from={run}/checkpoint-2", "--overwrite", expect=2).err
    )
    (run / ".unfinished").touch()
    assert "training.learning_rate was 0.001" in command("train", recipe, "training.learning_rate=1", expect=2).err
    # Killed after its last step, it has only the saving left to do.
    command("train", recipe)
    assert_same_weights(run, tmp_path / "first")
    command("train", recipe, "training.seed=1", "--overwrite")
    assert (
        largest_difference(run, tmp_path / "first") > 0
        and not (run / "checkpoint-2").exists()
        and (run / "notes.txt").exists()
    )
    (tmp_path / "README.md").write_text("my project")
    assert (
        "not a run's folder" in command("train", recipe, f"training.output_dir={tmp_path}", "--overwrite", expect=2).err
    )


def test_continuing_from_a_shared_stage_one_equals_running_whole(recipe, command, tmp_path):
    shared = [
        "model.architecture=mbart",
        "training.max_steps=6",
        "training.save_steps=3",
        "training.alignment_start_step=3",
    ]
    second = [*shared, f"training.continue_from={tmp_path}/run/checkpoint-3"]
    command("train", recipe, *shared)
    command("train", recipe, *shared, "training.ot_weight=1", f"training.output_dir={tmp_path}/whole")
    command("train", recipe, *second, "training.ot_weight=1", f"training.output_dir={tmp_path}/continued")
    command("train", recipe, *second, "training.learning_rate=0", f"training.output_dir={tmp_path}/still")
    assert_same_weights(tmp_path / "whole", tmp_path / "continued")
    assert_same_weights(tmp_path / "still", tmp_path / "run" / "checkpoint-3")
    assert largest_difference(tmp_path / "whole", tmp_path / "run") > 0


DIES_WHILE_SAVING = """
import os, torch
from hf_zeroshot.cli import main
save = torch.save
def dying(thing, path, *rest, **options):
    save(thing, path, *rest, **options)
    if "checkpoint-27" in str(path) and "optimizer" in str(path):
        os.truncate(path, 100)
        os.write(1, b"saving\\n")
        os.read(0, 1)
        os.kill(os.getpid(), 9)
torch.save = dying
main()
"""


def test_a_run_that_is_terminated_and_killed_ends_with_the_weights_of_an_unbroken_one(
    recipe, command, tmp_path, monkeypatch
):
    run, step = tmp_path / "run", ZeroShotTrainer.training_step
    command("train", recipe, *LONG, f"training.output_dir={tmp_path}/unbroken")

    def terminated(trainer, *arguments):
        if trainer.state.global_step == 4:
            signal.raise_signal(signal.SIGTERM)
        return step(trainer, *arguments)

    with monkeypatch.context() as patched:
        patched.setattr(ZeroShotTrainer, "training_step", terminated)
        assert "step 5" in command("train", recipe, *LONG, "--overwrite", expect=128 + signal.SIGTERM).err

    program = [sys.executable, "-c", DIES_WHILE_SAVING, "train", recipe, *LONG, "--overwrite"]
    with subprocess.Popen(program, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True, cwd=ROOT) as process:
        assert process.stdout.readline() == "saving\n", process.stderr.read()
        for flags in ([], ["--overwrite"]):
            assert "in use" in command("train", recipe, *LONG, *flags, expect=2).err
        assert "checkpoint-5" in process.communicate()[1]
    assert process.returncode == -signal.SIGKILL and not (run / "checkpoint-27").exists()

    assert "checkpoint-24" in command("train", recipe, *LONG).err
    assert_same_weights(run, tmp_path / "unbroken")
    assert sorted(path.name for path in run.glob("*checkpoint*")) == ["checkpoint-39", "checkpoint-40"]
    assert json.loads((run / "checkpoint-40" / "trainer_state.json").read_text())["epoch"] > 2


def test_a_full_disk_leaves_the_previous_checkpoint_good(recipe, command, tmp_path, monkeypatch):
    settings, save = ["training.save_steps=2", "training.save_total_limit=1"], torch.save
    command("train", recipe, *settings, f"training.output_dir={tmp_path}/unbroken")
    with monkeypatch.context() as patched:
        patched.setattr(
            torch, "save", lambda thing, path: save(thing, "/dev/full" if "checkpoint-4" in str(path) else path)
        )
        assert "free some space" in command("train", recipe, *settings, expect=1).err
    assert "checkpoint-2" in command("train", recipe, *settings).err
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")


def test_overwrite_goes_on_from_a_stopped_run_only_if_nothing_has_changed(recipe, corpus, command, tmp_path):
    run, settings = tmp_path / "run", ["train", recipe, "training.save_steps=2", "--overwrite"]
    command(*settings)
    assert "Resuming" not in command(*settings).err
    shutil.rmtree(run / "checkpoint-4")
    (run / ".unfinished").touch()
    stopped = run.rename(tmp_path / "stopped")
    (tmp_path / "other.de").write_text((corpus / "train.en-de.de").read_text().replace("a", "o"))
    for change in ([], ["training.seed=1"], ["training.method=auto"], [f"data.train.0.files.de={tmp_path}/other.de"]):
        shutil.copytree(stopped, run)
        assert ("Resuming from" in command(*settings, *change).err) == (not change)
        shutil.rmtree(run)


def test_a_run_from_a_checkpoint_that_was_copied_out_of_its_run_resumes(recipe, command, tmp_path):
    command("train", recipe, "training.save_steps=1")
    copy = shutil.copytree(tmp_path / "run/checkpoint-1", tmp_path / "copied/checkpoint-1")
    settings = ["train", recipe, f"training.resume_from_checkpoint={copy}", f"training.output_dir={tmp_path}/next"]
    command(*settings, "training.save_steps=1")
    shutil.rmtree(tmp_path / "next/checkpoint-4")
    (tmp_path / "next/.unfinished").touch()
    assert "next/checkpoint-3" in command(*settings).err
    assert_same_weights(tmp_path / "next", tmp_path / "run")


def test_a_checkpoint_without_its_optimiser_is_not_resumed_from(recipe, command, tmp_path):
    command("train", recipe, "training.save_steps=2")
    shutil.copytree(tmp_path / "run", tmp_path / "unbroken")
    (tmp_path / "run" / "model.safetensors").unlink()
    (tmp_path / "run" / "checkpoint-4" / "optimizer.pt").unlink()
    assert "checkpoint-2" in command("train", recipe).err
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")


def test_checkpoint_averaging(recipe, command, tmp_path):
    command("train", recipe, "training.save_steps=1", "training.average_checkpoints=2")
    third, fourth = (weights(tmp_path / "run" / f"checkpoint-{step}") for step in (3, 4))
    torch.testing.assert_close(
        weights(tmp_path / "run"), {name: (third[name] + fourth[name]) / 2 for name in third}, rtol=0, atol=1e-7
    )


@pytest.mark.usefixtures("brief_output")
def test_validation_logs_both_kinds_of_direction_and_can_choose_the_checkpoint(recipe, command, tmp_path):
    # The highest loss is an early one's, so this can't pass by keeping the last.
    best = [
        "training.load_best_model_at_end=true",
        "training.metric_for_best_model=loss",
        "training.greater_is_better=true",
    ]
    command(
        "train",
        recipe,
        VALIDATION,
        "data.validation.0.directions=[en-de, de-fr]",
        *best,
        "training.save_steps=1",
        "training.save_total_limit=2",
    )
    logged = [entry for entry in history_of(tmp_path / "run") if "eval_loss" in entry]
    assert logged[0].keys() >= {
        f"eval_{kind}_{measure}" for kind in ("supervised", "zero_shot") for measure in ("bleu", "on_target")
    }
    step = max(logged, key=lambda entry: entry["eval_loss"])["step"]
    assert step < 3
    assert_same_weights(tmp_path / "run", tmp_path / "run" / f"checkpoint-{step}")


WITHOUT_TORCH = """
import json, shlex, sys
sys.modules["torch"] = None
from hf_zeroshot.cli import main
for line in json.loads(sys.argv[1]):
    sys.argv[1:] = shlex.split(line)
    try:
        main()
    except SystemExit as stop:
        print(f"exit {stop.code}", flush=True)
"""


def test_help_and_a_mistake_need_no_torch(recipe):
    messages = {
        "train --help": "--overwrite",
        f"train {recipe} training.ot_wieght=1": "Did you mean 'ot_weight'",
        f"inspect {recipe} training.max_steps=many": "training.max_steps is 'many'",
        f"train {recipe} training.agreement_fraction=2": "training.agreement_fraction is 2. It must be at most 1",
        f"train {recipe} training.lr_scheduler_type=wavy": "'cosine'",
        f"train {recipe} training.average_checkpoints=2 training.save_strategy=no": "needs that many checkpoints",
        f"train {recipe} training.eval_strategy=epoch": "List it in data.validation",
        f"train {recipe} model.trim_vocabulary=true": "for a pretrained checkpoint",
        f"train {recipe} data.train.1.files.fr=absent": "absent does not exist",
        f"train {recipe} model.name_or_path=./absent": "absent does not exist",
        "compare absent": "absent",
        f"evaluate model {recipe} model.lorra={{}}": "Did you mean 'lora'",
    }
    program = [sys.executable, "-c", WITHOUT_TORCH, json.dumps(list(messages))]
    said = subprocess.run(program, stdout=PIPE, stderr=subprocess.STDOUT, text=True, cwd=ROOT).stdout
    endings = re.findall(r"(?s)(.*?)exit (\d)\n", said)
    for (line, message), (text, status) in zip(messages.items(), endings, strict=True):
        assert message in text and status == ("0" if "--help" in line else "2"), line
