"""What a release stored still opens. Each folder of tests/released is a small run, and is never regenerated."""

import shutil
from pathlib import Path

import pytest

from hf_zeroshot import Translator
from tests.recipes import assert_same_weights, lines_of, results_of

RELEASED = sorted((Path(__file__).parents[1] / "released").iterdir())


@pytest.fixture(params=RELEASED, ids=lambda folder: folder.name)
def run(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return Path("run")


@pytest.mark.usefixtures("without_retries")
def test_the_model_translates_as_it_did(run):
    for row in results_of(run)["directions"]:
        name = f"test/{row['source']}-{row['target']}"
        lines = Translator(run).translate(
            lines_of(run / f"sources/{name}.txt"), row["source"], row["target"], row["via"]
        )
        assert lines == lines_of(run / f"translations/{name}{'.pivot' if row['via'] else ''}.txt")


@pytest.mark.usefixtures("without_retries")
def test_the_recipe_and_the_results_agree_with_a_new_evaluation(run, command):
    command("evaluate", run, run / "recipe.yaml")
    for old, new in zip(results_of(run)["directions"], results_of(run / "eval/test")["directions"], strict=True):
        assert [new[key] for key in ("kind", "test_hash")] == [old["kind"], old["test_hash"]]
        assert new["chrf"] == pytest.approx(old["chrf"])
    assert "p=1.000" in command("compare", run, run / "eval/test").out


def test_the_checkpoint_resumes_to_the_same_weights(run, command):
    (checkpoint,) = run.glob("checkpoint-*")
    command("train", run / "recipe.yaml", f"training.resume_from_checkpoint={checkpoint}", "training.output_dir=again")
    assert_same_weights(run, "again", tolerance=1e-4)
