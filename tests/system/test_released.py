"""What a release stored still opens. Each folder of tests/released is a small run, and is never regenerated."""

import json
import shutil
from pathlib import Path

import pytest

from hf_zeroshot import Translator
from tests.recipes import ROOT, history_of, largest_difference, lines_of, results_of

FINISHED = ["format-1", "0.2-decoder-only", "0.3-finished"]


@pytest.fixture
def run(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released" / request.param, tmp_path / "stored"))
    return Path("run")


@pytest.mark.parametrize("run", FINISHED, indirect=True)
def test_the_model_translates_as_it_did_where_it_needed_no_retry(run):
    translator, same = Translator(run), []
    for row in results_of(run)["directions"]:
        if not row["via"]:
            name = f"test/{row['source']}-{row['target']}.txt"
            lines = translator.translate(lines_of(run / "sources" / name), row["source"], row["target"])
            same += map(str.__eq__, lines, lines_of(run / "translations" / name))
    assert len(same) == 24 and sum(same) >= 18


@pytest.mark.parametrize("run", FINISHED, indirect=True)
def test_the_recipe_scores_the_same_test_sets_and_the_results_compare(run, command):
    command("evaluate", run, run / "recipe.yaml", "evaluation.representation_sentences=0")
    old, new = results_of(run), results_of(run / "eval/test")
    for key in ("kind", "test_hash"):
        assert [row[key] for row in new["directions"]] == [row[key] for row in old["directions"]]
    assert new["decoding"]["beams"] == 2 and new["decoding"]["length_penalty"] == 0.6
    assert new["summary"]["supervised"]["chrf"] == pytest.approx(old["summary"]["supervised"]["chrf"], abs=3)
    assert "p=" in command("compare", run, run / "eval/test").out


@pytest.mark.parametrize("run", FINISHED, indirect=True)
def test_the_checkpoint_resumes_at_its_step(run, command):
    resume = ["training.resume_from_checkpoint=run/checkpoint-300", "training.logging_steps=1"]
    command("train", run / "recipe.yaml", *resume, "training.output_dir=again", "evaluation.representation_sentences=0")
    assert [entry["step"] for entry in history_of("again") if "loss" in entry][-2:] == [301, 302]
    # Two steps of Adam move no weight by much more than twice the learning rate.
    assert 0 < largest_difference("again", run / "checkpoint-300") < 0.1


@pytest.mark.parametrize("run", ["0.2-stopped"], indirect=True)
@pytest.mark.parametrize("recipe", ["mine.yaml", "run/recipe.yaml"])
def test_a_stopped_run_finishes_with_its_pool_and_the_defaults_that_it_began_with(run, recipe, command):
    start = shutil.copytree(run / "checkpoint-304", "start")
    # The second time, it goes by the record that today's version has written.
    for _ in range(2 if recipe == "mine.yaml" else 1):
        (run / ".unfinished").touch()
        shutil.rmtree(run / "checkpoint-310", ignore_errors=True)
        assert "checkpoint-304" in command("train", recipe, "training.logging_steps=1", "decoding.beams=1").err
    steps = [entry for entry in history_of(run) if entry["step"] > 304 and "loss" in entry]
    assert [entry["step"] for entry in steps] == list(range(305, 311))
    assert {"distillation_loss", "back_translation_loss"} <= {name for entry in steps for name in entry}
    assert 0 < largest_difference(run, start) < 0.3 and not (run / ".unfinished").exists()
    assert json.loads((run / "checkpoint-310/zeroshot_state.json").read_bytes())["synthetic"]["round"] == 0
    assert Translator(run).translate(lines_of("data/test.qab")[:1], "qab", "qac")[0]


@pytest.mark.parametrize("run", ["0.3-stopped"], indirect=True)
@pytest.mark.parametrize("recipe", ["mine.yaml", "run/recipe.yaml"])
def test_a_stopped_run_keeps_what_auto_chose_and_the_rows_that_it_held_out(run, recipe, command):
    start = shutil.copytree(run / "checkpoint-304", "start")
    said = command("train", recipe, "training.logging_steps=1", "decoding.beams=1").err
    assert "checkpoint-304" in said and "210 examples" in said
    steps = [entry for entry in history_of(run) if entry["step"] > 304 and "loss" in entry]
    assert steps[-1]["step"] == 310
    assert {"distillation_loss", "back_translation_loss", "denoising_loss"} <= {name for e in steps for name in e}
    assert 0 < largest_difference(run, start) < 0.3 and not (run / ".unfinished").exists()
    assert {row["sentences"] for row in results_of(run)["directions"]} == {3}
