"""Tells whether a checkpoint's folder is whole, moves it into place, and deletes old ones."""

import json
import logging
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Collection
from pathlib import Path

from safetensors import SafetensorError, safe_open

from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.storage import released
from hf_zeroshot.storage.written_files import WrittenFiles, files_in, flush_to_disk

logger = logging.getLogger(__name__)

STAGING = ".saving"
STATE_FILE = "zeroshot_state.json"
STATE_FORMAT = 1
_NEEDED = {
    "trainer_state.json": ["trainer_state.json"],
    "optimizer.pt": ["optimizer*"],
    "scheduler.pt": ["scheduler.pt"],
    "model.safetensors": ["*.safetensors", "pytorch_model*"],
}


def _inventory(checkpoint: Path) -> WrittenFiles:
    return WrittenFiles(checkpoint, "checkpoint", released.checkpoint_files)


def checkpoints_in(folder: str | Path) -> list[Path]:
    """Lists a run's checkpoints, oldest first. A folder where only the user's files are left is not one."""
    found = [
        path
        for path in Path(folder).glob("checkpoint-*")
        if re.fullmatch(r"checkpoint-\d+", path.name) and path.is_dir() and _holds_checkpoint(path)
    ]
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[2])


def _holds_checkpoint(folder: Path) -> bool:
    recorded = _inventory(folder).recorded
    return bool(files_in(folder, *released.CHECKPOINT_FILES) if recorded is None else recorded)


def is_ours(checkpoint: Path) -> bool:
    """Tells whether hf-zeroshot wrote a checkpoint. A link to one does not count."""
    marks = (_inventory(checkpoint).record_path, checkpoint / STATE_FILE)
    return not checkpoint.is_symlink() and any(mark.exists() for mark in marks)


def missing_part(checkpoint: Path) -> str | None:
    """Names a part that every checkpoint needs and that this one lacks."""
    return next((name for name, forms in _NEEDED.items() if not any(any(checkpoint.glob(f)) for f in forms)), None)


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
    for name in recorded or files_in(checkpoint, *released.CHECKPOINT_FILES):
        path = checkpoint / name
        if not path.exists():
            return f"no {name}"
        by_digest = recorded and not (settings_may_differ and path.suffix == ".json")
        if not (inventory.matches(name) if by_digest else _opens(path)):
            return f"a damaged or changed {name}"
    part = missing_part(checkpoint)
    return part and f"no {part}"


def _lost_since(earlier: Path, checkpoint: Path) -> str | None:
    """Names a file that the checkpoint before has and this one lacks, where there is no inventory to go by."""
    record = _inventory(checkpoint).record_path
    expected = [] if record.exists() else files_in(earlier, *released.CHECKPOINT_FILES, record.name)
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
        staged: `checkpoint-STEP` in the run's `STAGING` folder. It gets its inventory here.
        run: The run's folder.
        limit: How many checkpoints to keep, or None for all.
        kept: The names of checkpoints that stay whatever their age.
    """
    for name in files_in(staged):
        flush_to_disk(staged / name)
    _inventory(staged).record_all()
    target = run / staged.name
    discard(target)
    if target.is_symlink() or target.is_file():
        _set_aside(target, run)
    if target.exists():
        _move_among_other_files(staged, target)
    else:
        staged.rename(target)
    saved = list(filter(is_ours, checkpoints_in(run)))
    protected = (target.name, *(kept or ()))
    surplus = max(0, len(saved) - limit) if limit else 0
    for old in [path for path in saved if path.name not in protected][:surplus]:
        discard(old)
    shutil.rmtree(staged.parent)


def _move_among_other_files(staged: Path, target: Path) -> None:
    # The inventory goes first, so that a kill halfway leaves a checkpoint that is seen to lack files.
    record = _inventory(staged).record_path
    record.replace(target / record.name)
    for path in sorted(staged.iterdir()):
        if os.path.lexists(target / path.name):
            _set_aside(target / path.name, target.parent)
        path.rename(target / path.name)


def _set_aside(path: Path, run: Path) -> None:
    """Moves a user's file out of a checkpoint's way. Stopping would lose training, and replacing it the file."""
    kept = path.rename(Path(tempfile.mkdtemp(prefix="set-aside-", dir=run)) / path.name)
    logger.warning(f"{path} was in a new checkpoint's way, and not as hf-zeroshot wrote it. It is now {kept}.")
