"""The decoder-only recipes, on a small random model under each checkpoint's name."""

import json
import shutil

import pytest

from hf_zeroshot.recipe.files import load_recipe
from tests.recipes import ROOT, history_of

SHORT = [
    "training.max_steps=2",
    "training.synthetic_start_step=1",
    "training.gradient_accumulation_steps=1",
    "training.max_tokens_per_batch=200",
    "training.logging_steps=1",
    "training.eval_strategy=no",
    "data.train=[{files: {en: train.en-de.en, de: train.en-de.de}}, {files: {en: train.en-fr.en, fr: train.en-fr.fr}}]",
    "data.validation=null",
    "data.test=null",
]


@pytest.mark.parametrize(
    ("name", "opening", "is_chat"),
    [
        ("tower_plus", "Translate the following {source_language} source text", True),
        ("gemmax2", "Translate this from", False),
        ("smollm2", "Translate from", True),
    ],
)
def test_the_recipe_trains_in_its_checkpoints_prompt(name, opening, is_chat, checkpoint, corpus, command, tmp_path):
    path, run = ROOT / "recipes" / "decoder_only" / f"{name}.yaml", tmp_path / "run"
    model = shutil.copytree(checkpoint("gemma2"), tmp_path / load_recipe(path).model.name_or_path)
    command("train", path, *SHORT, f"model.name_or_path={model}", f"data.root={corpus}", f"training.output_dir={run}")
    saved = json.loads((run / "config.json").read_bytes())["zeroshot"]
    assert saved["prompt"].startswith(opening) and saved.get("chat", False) == is_chat
    assert "synthetic_kept" in history_of(run)[1]
