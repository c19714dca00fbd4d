"""Small recipes, and what tests do with a run."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parent.parent
TINY_MODEL = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 2, "init_std": 0.1, "max_position_embeddings": 64}


def tiny_recipe(corpus, output_dir):
    return {
        "model": {"vocab_size": 400, "config": dict(TINY_MODEL)},
        "data": {
            "root": str(corpus),
            "train": [
                {"files": {"en": f"train.en-{x}.en", x: f"train.en-{x}.{x}"}, "lines": ":40"} for x in ("de", "fr")
            ],
        },
        "decoding": {"beams": 1},
        "training": {
            "output_dir": str(output_dir),
            "max_steps": 4,
            "max_tokens_per_batch": 200,
            "learning_rate": 1e-3,
            "disable_tqdm": True,
        },
    }


def write_recipe(path, keys):
    path.write_text(json.dumps(keys))
    return path


def weights(folder):
    return load_file(Path(folder) / "model.safetensors")


def assert_same_weights(first, second, tolerance=0.0):
    # A key's bias cancels in the softmax, so its gradient is rounding noise, which Adam scales up.
    ours, theirs = (
        {name: weight for name, weight in weights(folder).items() if not (tolerance and name.endswith("k_proj.bias"))}
        for folder in (first, second)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def largest_difference(first, second):
    theirs = weights(second)
    return max(float((weight - theirs[name]).abs().max()) for name, weight in weights(first).items())


def lines_of(path):
    return Path(path).read_text(encoding="utf-8").removesuffix("\n").split("\n")


def results_of(folder):
    return json.loads((Path(folder) / "results.json").read_bytes())


def history_of(folder):
    return json.loads((Path(folder) / "training_log.json").read_bytes())["history"]


ALL_TERMS = [f"training.{name}_weight=0.1" for name in ("ot", "agreement", "sra", "cl", "crossconst")]


def fine_tuning(folder):
    return [f"model.name_or_path={folder}", "model.config={}"]
