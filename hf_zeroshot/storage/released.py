"""Recognises what version 0.1 wrote, which kept no record."""

import json
from pathlib import Path

from hf_zeroshot.storage.model_files import TOKENIZER_FILES, WEIGHT_FILES
from hf_zeroshot.storage.written_files import files_in

_SAVED_MODEL = ("config.json", "generation_config.json", *WEIGHT_FILES, *TOKENIZER_FILES)
CHECKPOINT_FILES = (
    *_SAVED_MODEL,
    *("adapter_config.json", "adapter_model.safetensors", "trainer_state.json", "zeroshot_state.json", "teacher.pt"),
    *("optimizer.pt", "optimizer.bin", "scheduler.pt", "scaler.pt", "rng_state.pth", "rng_state_[0-9]*.pth"),
    *("training_args.bin", "pytorch_model_fsdp.bin", "*_[0-9]/*.distcp", "*_[0-9]/.metadata"),
)


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def run_files(folder: Path) -> list[str]:
    """Lists a run's model, recipe and log. Its card may have been edited, so that counts as the user's."""
    has_log = _text(folder / "training_log.json").startswith('{"seed": ')
    if not (has_log or ((folder / ".unfinished").exists() and (folder / "recipe.yaml").exists())):
        return []
    return files_in(folder, *_SAVED_MODEL, "recipe.yaml", "training_log.json")


def checkpoint_files(folder: Path) -> list[str]:
    """Lists a checkpoint's files, or nothing for one of another trainer."""
    return files_in(folder, *CHECKPOINT_FILES) if (folder / "zeroshot_state.json").exists() else []


def evaluation_files(folder: Path) -> list[str]:
    """Lists the results, and the text of each direction in them."""
    try:
        results = json.loads(_text(folder / "results.json"))
        if results["format"] != 1:
            return []
        # Without beams, the translations came from another tool.
        roles = ["sources", "references", *["translations"] * bool(results["decoding"]["beams"])]
        texts = [
            f"{role}/{row['test_set']}/{row['source']}-{row['target']}"
            + (".pivot.txt" if (role, row["kind"]) == ("translations", "pivot") else ".txt")
            for row in results["directions"]
            for role in roles
        ]
    except (ValueError, KeyError, TypeError):
        return []
    return ["results.json", *texts]


def demo_corpus_files(folder: Path) -> list[str]:
    """Lists the made-up corpus, where the demo's first run is beside it."""
    is_demo = "train.qaa-qab.qaa" in _text(folder.parent / "zs" / "recipe.yaml")
    return files_in(folder, "test.qa[a-d]", "train.qaa-qa[b-d].qa[a-d]") if is_demo else []
