"""Names and recognises the files of a model, a run and a checkpoint."""

import json
import logging
import os
import re
import shutil
import zipfile
from collections.abc import Collection
from pathlib import Path

from safetensors import SafetensorError, safe_open

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.files import WrittenFiles, digest, files_in, make_way

logger = logging.getLogger(__name__)

RECIPE_FILE = "recipe.yaml"
TRAINING_LOG = "training_log.json"
CARD = "README.md"
# Present from the start of a run until its last file is written.
UNFINISHED = ".unfinished"
# The folder in which a run's next checkpoint is written.
STAGING = ".saving"
STATE_FILE = "zeroshot_state.json"
STATE_FORMAT = 1
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# With a config.json beside it, transformers would take an adapter for a whole model.
ADAPTER_METADATA = "zeroshot_metadata.json"
# CTranslate2 claims the name config.json in an export.
EXPORTED_CONFIG = "transformers_config.json"

# Patterns for `Path.glob` and `fnmatch`.
WEIGHT_FILES = ("model.safetensors", "model-[0-9]*-of-[0-9]*.safetensors", "model.safetensors.index.json")
PICKLED_WEIGHT_FILES = ("pytorch_model.bin", "pytorch_model-[0-9]*-of-[0-9]*.bin", "pytorch_model.bin.index.json")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("vocab.json", "target_vocab.json", "merges.txt"),
    *("source.spm", "target.spm", "sentencepiece.bpe.model", "spiece.model", "tokenizer.model"),
)
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_SAVED_MODEL = ("config.json", "generation_config.json", *WEIGHT_FILES, *TOKENIZER_FILES)
# All that saving a model or an adapter may write.
MODEL_FILES = (*_SAVED_MODEL, *PROCESSOR_FILES, ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADAPTER_METADATA)
EXPORT_FILES = (
    *(EXPORTED_CONFIG, "model.bin", "zeroshot_export.json", "zeroshot_*.py"),
    *(f"{side}vocabulary.json" for side in ("", "shared_", "source_", "target_")),
)
_CHECKPOINT_FILES = (
    *(*MODEL_FILES, STATE_FILE, "trainer_state.json", "training_args.bin", "teacher.pt", "scheduler.pt", "scaler.pt"),
    *("optimizer.pt", "optimizer.bin", "rng_state.pth", "rng_state_[0-9]*.pth"),
    *("pytorch_model_fsdp.bin", "*_[0-9]/*.distcp", "*_[0-9]/.metadata"),
)
# What every checkpoint needs, and the forms that it may take.
_NEEDED = {
    "trainer_state.json": ["trainer_state.json"],
    "optimizer.pt": ["optimizer*"],
    "scheduler.pt": ["scheduler.pt"],
    "model.safetensors": ["*.safetensors", "pytorch_model*"],
}


def model_files(folder: Path) -> list[Path]:
    """Lists the files of the model, adapter or export in a folder, and nothing else that lies there."""
    patterns = (*MODEL_FILES, *EXPORT_FILES, *PICKLED_WEIGHT_FILES)
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


def model_identity(name: str | Path) -> dict[str, str]:
    """Hashes each file of a model, in a folder or in the Hub's cache. One that is in neither has no files."""
    if Path(name).is_dir():
        return {path.name: digest(path) for path in model_files(Path(name)) if path.is_file()}
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(str(name), "config.json")
    except ValueError:  # not a repository's id
        return {}
    if not isinstance(config, str):
        return {}
    # Which other files the cache holds depends on what else has used it.
    folder = Path(config).parent
    weights = files_in(folder, *WEIGHT_FILES) or files_in(folder, *PICKLED_WEIGHT_FILES)
    return {file: digest(folder / file) for file in ("config.json", *weights)}


def run_files(folder: Path) -> WrittenFiles:
    """Returns the record of the model, recipe, log and card that `train` wrote in the folder."""
    return WrittenFiles(folder, "run", unrecorded_run_files(folder))


def unrecorded_run_files(folder: Path) -> list[str]:
    """Lists by name the model, recipe and log of a run of version 0.1, which kept no record."""
    log = folder / TRAINING_LOG
    has_log = log.is_file() and log.read_bytes().startswith(b'{"seed": ')
    is_run = has_log or ((folder / UNFINISHED).exists() and (folder / RECIPE_FILE).exists())
    return files_in(folder, *_SAVED_MODEL, RECIPE_FILE, TRAINING_LOG) if is_run else []


def _inventory(checkpoint: Path) -> WrittenFiles:
    # Version 0.1 kept no record, and another trainer writes no state of ours.
    unrecorded = files_in(checkpoint, *_CHECKPOINT_FILES) if (checkpoint / STATE_FILE).exists() else []
    return WrittenFiles(checkpoint, "checkpoint", unrecorded)


def checkpoints_in(folder: str | Path) -> list[Path]:
    """Lists a run's checkpoints, oldest first. A folder where only the user's files are left is not one."""
    named = (path for path in Path(folder).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name))
    return sorted(filter(_holds_checkpoint, filter(Path.is_dir, named)), key=step_of)


def step_of(checkpoint: Path) -> int:
    """Reads the step from a checkpoint's name."""
    return int(checkpoint.name.partition("-")[2])


def _holds_checkpoint(folder: Path) -> bool:
    recorded = _inventory(folder).recorded
    return bool(files_in(folder, *_CHECKPOINT_FILES) if recorded is None else recorded)


def is_ours(checkpoint: Path) -> bool:
    """Tells whether hf-zeroshot wrote a checkpoint. A link to one does not count."""
    marks = (_inventory(checkpoint).record_path, checkpoint / STATE_FILE)
    return not checkpoint.is_symlink() and any(mark.exists() for mark in marks)


def _opens(path: Path) -> bool:
    """Tells whether a file looks whole, for one that has no recorded digest."""
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "numpy")
        elif path.suffix in (".pt", ".pth", ".bin"):
            # What torch.save writes is a zip file, whose index comes last.
            return zipfile.is_zipfile(path)
        return path.stat().st_size > 0
    except (ValueError, OSError, SafetensorError):
        return False


def _fault(checkpoint: Path, settings_may_differ: bool = False) -> str | None:
    inventory = _inventory(checkpoint)
    recorded = inventory.recorded
    if recorded is None and inventory.record_path.exists():
        return f"a damaged {inventory.record_path.name}"
    for name in recorded or files_in(checkpoint, *_CHECKPOINT_FILES):
        path = checkpoint / name
        if not path.exists():
            return f"no {name}"
        by_digest = recorded and not (settings_may_differ and path.suffix == ".json")
        if not (inventory.matches(name) if by_digest else _opens(path)):
            return f"a damaged or changed {name}"
    lacking = (name for name, forms in _NEEDED.items() if not any(any(checkpoint.glob(form)) for form in forms))
    return next((f"no {name}" for name in lacking), None)


def _lost_since(earlier: Path, checkpoint: Path) -> str | None:
    """Names a file that the checkpoint before has and this one lacks, where there is no inventory to go by."""
    record = _inventory(checkpoint).record_path
    expected = [] if record.exists() else files_in(earlier, *_CHECKPOINT_FILES, record.name)
    return next((f"no {name}" for name in expected if not (checkpoint / name).exists()), None)


def refuse_partial(checkpoint: Path) -> None:
    """Refuses a checkpoint that the user named if it is not whole. They may have edited its JSON files."""
    if not checkpoint.is_dir():
        raise UsageError(f"The checkpoint {checkpoint} does not exist. Name a checkpoint-STEP folder of a run.")
    if fault := _fault(checkpoint, settings_may_differ=True):
        raise UsageError(
            f"{checkpoint} has {fault}, so training can't go on from it. Name a whole checkpoint-STEP folder."
        )


def newest_whole_checkpoint(run: str | Path) -> Path | None:
    """Returns the newest checkpoint that is whole, and warns of each newer one that it skips."""
    checkpoints = checkpoints_in(run)
    while checkpoints:
        newest = checkpoints.pop()
        fault = _fault(newest) or (_lost_since(checkpoints[-1], newest) if checkpoints else None)
        if not fault:
            return newest
        logger.warning(f"Skipping {newest}, which has {fault}.")
    return None


def discard(checkpoint: Path) -> None:
    """Deletes our files of a checkpoint. Those that the user added or changed stay where they are."""
    if not is_ours(checkpoint):
        return
    inventory = _inventory(checkpoint)
    others = set(files_in(checkpoint)) - {*inventory.owned(), inventory.record_path.name}
    if others:
        inventory.delete()
        logger.info(f"{checkpoint} stays for {min(others)}, which is not as hf-zeroshot wrote it.")
        return
    # It leaves by a rename, so that it is never half deleted under its own name.
    staging = checkpoint.parent / STAGING
    staging.mkdir(exist_ok=True)
    shutil.rmtree(staging / "discarded", ignore_errors=True)
    shutil.rmtree(checkpoint.rename(staging / "discarded"))


def publish(staged: Path, run: Path, limit: int | None, kept: Collection[str] | None) -> None:
    """Moves a checkpoint that is written in full into the run, and drops the oldest beyond the limit.

    Args:
        staged: `checkpoint-STEP` in the run's `STAGING` folder.
        run: The run's folder.
        limit: How many checkpoints to keep, or None for all.
        kept: The names of checkpoints that stay whatever their age.
    """
    target = run / staged.name
    discard(target)
    if target.is_symlink() or target.is_file():
        make_way(target)
    if target.exists():
        for name in files_in(staged):
            if os.path.lexists(target / name):
                make_way(target / name)
        _inventory(target).move_in(staged, outdated=lambda _: True)
    else:
        _inventory(staged).record_all()
        staged.rename(target)
    saved = list(filter(is_ours, checkpoints_in(run)))
    protected = (target.name, *(kept or ()))
    surplus = max(0, len(saved) - limit) if limit else 0
    for old in [path for path in saved if path.name not in protected][:surplus]:
        discard(old)
    shutil.rmtree(staged.parent)
