"""Runs every example in the package's docstrings, in a folder where runs/mine is a tiny model of en, de and fr."""

import doctest
import shutil
import string
from importlib import import_module
from pathlib import Path

import pytest

import hf_zeroshot
from hf_zeroshot.recipe.files import parse_recipe
from hf_zeroshot.runs.train import train
from tests.recipes import tiny_recipe

PACKAGE = Path(hf_zeroshot.__file__).parent
MODULES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(PACKAGE.rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("module", MODULES)
def test_the_examples_run(module, made_once, corpus, tmp_path, monkeypatch):
    def build(folder):
        # The made-up corpus lacks letters that the examples have.
        (folder / "letters.txt").write_text(" ".join(string.ascii_letters))
        keys = tiny_recipe(corpus, folder / "run")
        keys["data"]["monolingual"] = [{"files": {"en": str(folder / "letters.txt")}, "verify": False}]
        train(parse_recipe(keys, "the recipe"))

    made = made_once("mine", build)
    shutil.copytree(made / "run", tmp_path / "runs" / "mine")
    monkeypatch.chdir(tmp_path)
    # Without the module's own names, so that an example works when a reader pastes it.
    failed, attempted = doctest.testmod(import_module(module), globs={}, optionflags=doctest.ELLIPSIS)
    assert attempted and not failed
