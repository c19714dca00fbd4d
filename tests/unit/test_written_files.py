"""Folders shared with the user, without a model: the record, the lock, and checkpoints coming and going."""

import errno
import os
import shutil
import signal
import sys
import tempfile
import types
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.files import WrittenFiles, files_in, replacing, write_whole, writing_alone
from hf_zeroshot.common.stored import (
    STAGING,
    checkpoints_in,
    newest_whole_checkpoint,
    publish,
    refuse_partial,
    run_files,
)
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.runs.folder import RunFolder
from tests.recipes import ROOT

RELEASED_RUN = ROOT / "tests" / "released" / "format-1" / "run"
CHECKPOINT = RELEASED_RUN / "checkpoint-300"
NAMES = st.sampled_from(["a", "b", "sub/a", "sub/deep/b"])


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(st.lists(st.tuples(st.sampled_from(["user", "link", "add", "replace", "delete"]), st.sets(NAMES)), max_size=8))
def test_whatever_the_order_of_writes_the_users_files_stay_and_ours_are_current(actions):
    with tempfile.TemporaryDirectory() as scratch:
        folder, theirs, ours = Path(scratch, "out"), {}, {}
        folder.mkdir()
        for turn, (action, names) in enumerate(actions):
            files, text = WrittenFiles(folder, "test"), f"{action} {turn}"
            if action in ("user", "link"):
                for name in names:
                    put(folder / name, text)
                    if action == "link":
                        (folder / name).symlink_to((folder / name).rename(Path(tempfile.mkdtemp(dir=scratch), "x")))
                    theirs[name] = text
                    ours.pop(name, None)
            elif action == "delete":
                files.delete()
                ours = {}
            else:
                with files.staging(lambda _, action=action: action == "replace") as staged:
                    for name in names:
                        put(staged / name, text)
                for name in names & theirs.keys():
                    theirs[max(files_in(folder, f"{name}.kept-*"))] = theirs.pop(name)
                ours = (ours if action == "add" else {}) | dict.fromkeys(names, text)
            found = [name for name in files_in(folder) if not name.startswith(".")]
            assert {name: (folder / name).read_text() for name in found} == theirs | ours


def test_nothing_is_written_or_deleted_through_a_linked_folder(tmp_path):
    with WrittenFiles(tmp_path / "out", "test").staging() as staged:
        put(staged / "sub/a", "ours")
    (tmp_path / "out/sub").symlink_to((tmp_path / "out/sub").rename(tmp_path / "elsewhere"))
    with pytest.raises(UsageError, match="sub is a link"):
        WrittenFiles(tmp_path / "out", "test").refuse_replacing(["sub/b"], "--output-dir")
    WrittenFiles(tmp_path / "out", "test").delete()
    assert (tmp_path / "elsewhere/a").read_text() == "ours"


def test_a_file_that_turns_up_during_the_work_costs_neither_side_anything(tmp_path):
    with WrittenFiles(tmp_path, "test").staging() as staged:
        put(staged / "a", "ours")
        put(tmp_path / "a", "theirs")
    assert [(tmp_path / name).read_text() for name in ("a", "a.kept-1")] == ["ours", "theirs"]


def test_a_private_file_is_replaced_in_private_and_sigterm_leaves_it_alone(tmp_path):
    put(path := tmp_path / "a", "old")
    path.chmod(0o640)
    with pytest.raises(SystemExit, match="143"), replacing(path) as scratch:
        scratch.write_text("half")
        assert scratch.stat().st_mode & 0o077 == 0
        signal.raise_signal(signal.SIGTERM)
    assert files_in(tmp_path) == ["a"] and path.read_text() == "old"
    write_whole(path, "new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o640)


@pytest.mark.parametrize("kind", ["run", "inputs"])
def test_a_newer_record_is_refused_whatever_it_holds(tmp_path, kind):
    run = shutil.copytree(ROOT / "tests/released/0.3-stopped/run", tmp_path / "run")
    put(run / f".hf-zeroshot.{kind}.json", '{"format": 2, "files": 7}')
    with pytest.raises(UsageError, match="newer hf-zeroshot"):
        RunFolder(run).checkpoint_to_resume(load_recipe(run / "recipe.yaml"), overwrite=False)


def test_a_second_writer_is_refused_and_an_unused_folder_leaves_no_trace(tmp_path):
    with writing_alone(tmp_path / "a/b", "DIR"):
        for _ in range(2):
            with pytest.raises(UsageError, match="in use"), writing_alone(tmp_path / "a/b", "DIR"):
                pass
    assert not list(tmp_path.iterdir())
    put(tmp_path / "file", "")
    for path in ("file", "file/below"):
        with pytest.raises(UsageError, match="is a file"), writing_alone(tmp_path / path, "DIR"):
            pass


def test_of_a_run_without_a_record_only_the_model_recipe_and_log_are_ours():
    others = {name for name in files_in(RELEASED_RUN) if "/" not in name} - set(run_files(RELEASED_RUN).owned())
    assert others == {"README.md", "results.json"}


def save(run, step, limit=None):
    publish(shutil.copytree(CHECKPOINT, run / STAGING / f"checkpoint-{step}"), run, limit, None)
    return run / f"checkpoint-{step}"


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("with_inventory", [True, False])
def test_any_harm_to_any_file_of_the_newest_checkpoint_falls_back_and_says_so(tmp_path, with_inventory, caplog):
    harms = [Path.unlink, lambda path: os.truncate(path, 0), lambda path: os.truncate(path, path.stat().st_size // 2)]
    older, newest = (
        save(tmp_path, step) if with_inventory else shutil.copytree(CHECKPOINT, tmp_path / f"checkpoint-{step}")
        for step in (9, 10)
    )
    for path in list(newest.iterdir()):
        whole = path.read_bytes()
        for harm in harms + [flip_a_bit] * (with_inventory and not path.name.startswith(".")):
            caplog.clear()
            harm(path)
            assert newest_whole_checkpoint(tmp_path) == older and path.name in caplog.text
            path.write_bytes(whole)
    assert newest_whole_checkpoint(tmp_path) == newest


def test_a_named_checkpoint_may_have_edited_settings_but_not_damaged_weights(tmp_path):
    checkpoint = save(tmp_path, 1)
    (checkpoint / "generation_config.json").write_text("{}")
    refuse_partial(checkpoint)
    flip_a_bit(checkpoint / "model.safetensors")
    with pytest.raises(UsageError, match=r"model\.safetensors"):
        refuse_partial(checkpoint)


def test_rotation_drops_only_our_files(tmp_path):
    shutil.copytree(CHECKPOINT, tmp_path / "checkpoint-1")
    put(tmp_path / "checkpoint-1/notes/mine.txt", "mine")
    put(save(tmp_path, 2) / "zeroshot_state.json", "mine")
    (tmp_path / "checkpoint-3").symlink_to(save(tmp_path, 3).rename(tmp_path / "kept"))
    put(tmp_path / "checkpoint-5/config.json", "mine")
    put(tmp_path / "checkpoint-6/notes.txt", "mine")
    for step in (4, 5, 6):
        save(tmp_path, step, limit=1)
    assert [path.name for path in checkpoints_in(tmp_path)] == ["checkpoint-3", "checkpoint-6"]
    assert newest_whole_checkpoint(tmp_path).name == "checkpoint-6"
    assert len(files_in(tmp_path, "*/optimizer.pt")) == 3
    assert [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()].count(b"mine") == 4


def raising(error):
    def fail(*_):
        raise error

    return fail


def interrupt_an_import(*_):
    raise ImportError from KeyboardInterrupt()


@pytest.mark.parametrize(
    ("failure", "status", "message"),
    [
        (raising(KeyboardInterrupt()), 130, "Interrupted."),
        (interrupt_an_import, 130, "Interrupted."),
        (raising(MemoryError()), 1, "Lower training.max_tokens_per_batch"),
        (raising(torch.OutOfMemoryError()), 1, "Lower training.max_tokens_per_batch"),
        (lambda *_: torch.empty(2**60, dtype=torch.uint8), 1, "Lower training.max_tokens_per_batch"),
        (raising(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))), 1, "Free some space"),
        (raising(PermissionError(errno.EACCES, "Permission denied", "a.txt")), 2, "a.txt: Permission denied"),
    ],
)
def test_what_the_machine_does_to_a_command_ends_in_one_line(command, tmp_path, monkeypatch, failure, status, message):
    monkeypatch.setattr("hf_zeroshot.runs.train.train", failure)
    put(tmp_path / "empty.yaml", "{}")
    (line,) = command("train", tmp_path / "empty.yaml", expect=status).err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    "line",
    [
        "it --retain ro it",
        "it --retain ro --retain it",
        "it --retain=ro,it",
        "it --retain ro,it",
        "--retain ro it ./it",
    ],
)
def test_init_takes_several_languages_to_retain(command, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    Path("it").mkdir()
    echo = types.SimpleNamespace(write_recipe=lambda paths, _, **options: repr((paths, options["retain"])))
    monkeypatch.setitem(sys.modules, "hf_zeroshot.runs.init", echo)
    printed = command("init", "--model", "t5", *line.split()).out.strip()
    assert printed == repr(([Path("it")], ["ro", "it"]))
