"""The commands in folders that the user also keeps things in, and runs that are stopped and resumed."""

import json
import os
import random
import re
import resource
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from hf_zeroshot.common.files import files_in
from tests.recipes import ROOT, assert_same_weights, fine_tuning, largest_difference

TEST = "data.test=[{files: {en: test.en, de: test.de}, lines: ':2'}]"
QUICK = ["evaluation.representation_sentences=0", "decoding.beams=1"]
STORED = ["run/recipe.yaml", *QUICK, "training.max_steps=2", "training.save_steps=1", "training.save_total_limit=1"]
STORED += ["training.alignment_start_step=1", "training.synthetic_start_step=1"]


@pytest.fixture
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released/0.3-finished", tmp_path / "stored"))
    return Path("run")


def contents(folder):
    return {name: (folder / name).read_bytes() for name in files_in(folder)}


def test_no_command_changes_a_file_that_it_did_not_write(released, command):
    commands = [
        ["train", *STORED, "--overwrite"],
        ["evaluate", "run", "run/recipe.yaml", *QUICK],
        ["evaluate", "run", "run/recipe.yaml", *QUICK, "--output-dir", "out"],
        ["compare", "run", "--output-dir", "out"],
    ]
    names = ["sources/train.de", "eval/ratings.csv", "model_backup.safetensors", "checkpoint-10-keep/optimizer.pt"]
    names += ["checkpoint-300/notes.txt", "checkpoint-2/notes.txt", "translations/test/my-notes.txt", "baseline/a.txt"]
    theirs = [Path(folder, name) for folder in ("run", "out", "run/eval/test") for name in names]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    shutil.copytree(released, "run/eval/test-kept", ignore=shutil.ignore_patterns("eval", "checkpoint-*"))
    kept, draw = contents(Path("run/eval/test-kept")), random.Random(0)
    for arguments in commands * 2:
        command(*arguments)
        assert all(path.read_text() == "mine" for path in theirs) and contents(Path("run/eval/test-kept")) == kept
    assert not (released / "checkpoint-300/optimizer.pt").exists() and (released / "checkpoint-2/optimizer.pt").exists()

    replaced = [
        files_in(Path(), "run/[rRmtc]*.*", "run/*/test/qa*.txt"),
        files_in(Path(), "run/eval/test/re*.*", "run/eval/test/*/test/qa*.txt"),
        files_in(Path(), "out/re*.*", "out/*/test/qa*.txt"),
        files_in(Path(), "out/comparison.*"),
    ]
    for arguments, ours in zip(commands, replaced, strict=True):
        ours = [name for name in ours if Path(name) not in theirs and not name.endswith("recipe.yaml")]
        for path in map(Path, draw.sample(ours, 2)):
            written = path.read_bytes()
            path.write_bytes(written + b"\n")
            before = contents(Path())
            assert str(path) in command(*arguments, expect=2).err and contents(Path()) == before
            path.write_bytes(written)


def test_another_tools_results_are_refused_and_its_translations_are_scored_in_place(released, command):
    shutil.copytree(released / "translations", "other/translations")
    theirs = contents(Path("other"))
    for name in ("results.json", "report.html"):
        Path("other", name).write_text("{}")
        assert name in command("evaluate", "other", "run/recipe.yaml", "--output-dir", "other", expect=2).err
        Path("other", name).unlink()
    for _ in range(2):
        command("evaluate", "other", "run/recipe.yaml", "--output-dir", "other")
    assert "translations" in command("evaluate", "run", "run/recipe.yaml", "--output-dir", "other", expect=2).err
    assert contents(Path("other")).items() >= theirs.items()
    own_text = "data.test.0.files.qaa=../run/sources/test/qaa-qab.txt"
    assert "would delete" in command("train", *STORED, own_text, "--overwrite", expect=2).err


@contextmanager
def room_for(size):
    """A write past it fails as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    "arguments",
    [
        ["evaluate", "run", "run/recipe.yaml", *QUICK, "--output-dir"],
        ["compare", "run", "--output-dir"],
        ["export", "--format", "pipeline", "run"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_full_disk_or_a_file_for_a_folder_changes_nothing(released, command, arguments):
    command(*arguments, "first")
    before = contents(Path())
    command(*arguments, "run/config.json", expect=2)
    with room_for(10_000):
        assert "free some space" in command(*arguments, "new/out", expect=1).err
    assert contents(Path()) == before and not Path("new").exists()


class Killed(BaseException):
    pass


def test_a_kill_at_any_step_of_saving_resumes_to_the_same_weights(recipe, command, tmp_path, monkeypatch):
    """Each change to a run's folder takes effect by a rename, so a kill is tried just before those."""
    settings = ["training.max_steps=3", "training.save_steps=1", "training.save_total_limit=2"]
    settings += ["training.ot_weight=0.1", "training.average_checkpoints=2"]

    def train(name, kill_at=None):
        run, renames = tmp_path / name, []

        def counting(rename):
            def counted(source, target):
                if Path(target).is_relative_to(run):
                    renames.append(target)
                    if len(renames) == kill_at:
                        # What a kill would leave, before any handler tidies up.
                        shutil.copytree(run, tmp_path / f"{name}-killed")
                        raise Killed
                rename(source, target)

            return counted

        with monkeypatch.context() as patched:
            for function in ("rename", "replace"):
                patched.setattr(os, function, counting(getattr(os, function)))
            command("train", recipe, *settings, f"training.output_dir={run}")
        return len(renames)

    renames = train("unbroken")
    draw = random.Random(0)
    for first in range(1, renames, 5):
        kill_at = draw.randint(first, min(first + 4, renames))
        with pytest.raises(Killed):
            train(str(kill_at), kill_at)
        train(f"{kill_at}-killed")
        assert_same_weights(tmp_path / f"{kill_at}-killed", tmp_path / "unbroken")


def test_a_resume_is_held_to_the_same_content_wherever_that_is_now(recipe, corpus, checkpoint, command, tmp_path):
    run, data, model = tmp_path / "run", tmp_path / "data", tmp_path / "model"
    settings = [TEST, *QUICK, "training.save_steps=2"]
    command("train", recipe, *fine_tuning(checkpoint("marian")), *settings)
    shutil.copytree(run, tmp_path / "unbroken")
    (run / ".unfinished").touch()
    shutil.copytree(corpus, data)
    moved = [*fine_tuning(shutil.copytree(checkpoint("marian"), model)), *settings, f"data.root={data}"]

    def two_processes(content):
        return json.dumps(json.loads(content) | {"processes": 2}).encode()

    for path, change, message in [
        (data / "train.en-fr.fr", lambda content: content[:1].upper() + b"a" + content[1:], "data.train.1"),
        (data / "test.de", lambda content: b"a" + content, "data.test.0"),
        (model / "model.safetensors", lambda content: content[:-4] + b"\1\0\0\0", "name_or_path's model.safetensors"),
        (run / ".hf-zeroshot.inputs.json", two_processes, "processes (was 2, is 1)"),
    ]:
        original = path.read_bytes()
        path.write_bytes(change(original))
        before = contents(run)
        said = command("train", recipe, *moved, expect=2).err
        assert message in said and "Resuming" not in said and contents(run) == before
        path.write_bytes(original)

    (data / "train.en-de.de").write_bytes((corpus / "train.en-de.de").read_bytes().replace(b"\n", b"\r\n"))
    os.truncate(run / "checkpoint-4/optimizer.pt", 100)
    said = command("train", recipe, *moved).err
    assert f"Skipping {run}/checkpoint-4" in said and f"Resuming from {run}/checkpoint-2" in said
    assert_same_weights(run, tmp_path / "unbroken")


def test_the_starting_scores_are_printed_before_training_and_beside_the_last(released, command, monkeypatch):
    settings = ["train", *STORED, "model={name_or_path: run}", "evaluation.baseline=true", "training.output_dir=tuned"]
    with monkeypatch.context() as patched:
        patched.setattr("hf_zeroshot.runs.train.TrainingJob.run", lambda _: sys.exit(3))
        start = command(*settings, expect=3).err
    assert "before training" in start and "before → after" in command(*settings).out
    assert Path("tuned/baseline/results.json").exists()
    command(*settings, "evaluation.baseline=false", "--overwrite")
    assert not Path("tuned/baseline").exists()


def test_a_run_without_a_record_that_stopped_before_its_scores_resumes_in_place(command, tmp_path, monkeypatch):
    scores = shutil.ignore_patterns("README.md", "results.json", "translations", "sources", "references")
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released/format-1", tmp_path / "stored", ignore=scores))
    released = Path("run")
    (released / ".unfinished").touch()
    said = command("train", "run/recipe.yaml", "evaluation.representation_sentences=0").err
    assert "Resuming from run/checkpoint-300" in said and not (released / ".unfinished").exists()
    # Two steps of Adam move no weight by much more than twice the learning rate.
    assert 0 < largest_difference(released, released / "checkpoint-300") < 0.1


def test_a_runs_edited_recipe_is_trained_from_and_kept(recipe, command, tmp_path):
    command("train", recipe)
    saved = tmp_path / "run/recipe.yaml"
    edited = "# Mine.\n" + re.sub(r"max_steps:\s+4", "max_steps: 1", saved.read_text())
    saved.write_text(edited)
    assert "recipe.yaml has changed" in command("train", recipe, "--overwrite", expect=2).err
    command("train", saved, "--overwrite")
    assert saved.read_text() == edited and (tmp_path / "run/checkpoint-1").exists()
