"""A checkpoint's folder: whether it is whole, and what may be deleted of it."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from hf_zeroshot.errors import RunError, UsageError

STAGING = ".saving"
STATE_FILE = "zeroshot_state.json"
STATE_FORMAT = 1


def checkpoints_in(folder: str | Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in Path(folder).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))


def missing_part(checkpoint: Path) -> str | None:
    """What a checkpoint lacks for training to go on from it exactly."""
    parts = {
        "trainer_state.json": ["trainer_state.json"],
        "optimizer.pt": ["optimizer*", "global_step*"],
        "weights": ["*.safetensors", "pytorch_model*"],
    }
    return next((name for name, patterns in parts.items() if not any(any(checkpoint.glob(p)) for p in patterns)), None)


def refuse_partial(checkpoint: Path) -> None:
    if not checkpoint.is_dir():
        raise UsageError(f"The checkpoint {checkpoint} does not exist. Name a checkpoint-STEP folder of a run.")
    if part := missing_part(checkpoint):
        raise UsageError(
            f"{checkpoint} has no {part}, so training can't go on from it. Name a whole checkpoint-STEP folder."
        )


def flush_to_disk(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


@contextmanager
def reporting_failed_write(what: str, scratch: Path) -> Iterator[None]:
    try:
        yield
    # torch.save reports a full disk as a RuntimeError.
    except (OSError, SafetensorError, RuntimeError) as error:
        shutil.rmtree(scratch, ignore_errors=True)
        raise RunError(
            f"Could not write {what}: {error}. If the disk is full, free some space and run the same command again. "
            "Earlier checkpoints are intact."
        ) from error


def publish(staged: Path, run: Path, limit: int | None, best: str | None) -> None:
    """Renames a checkpoint that is written in full into the run, and drops the oldest beyond the limit."""
    flush_to_disk(staged)
    # Old ones leave by a rename too, so that none is ever half deleted under its own name.
    if (run / staged.name).exists():
        (run / staged.name).rename(staged.with_name("replaced"))
    staged.rename(run / staged.name)
    saved = checkpoints_in(run)
    protected = (staged.name, Path(best or "").name)
    surplus = max(0, len(saved) - limit) if limit else 0
    for old in [path for path in saved if path.name not in protected][:surplus]:
        old.rename(staged.with_name(f"old-{old.name}"))
    shutil.rmtree(staged.parent)


def newest_whole_checkpoint(run: str | Path) -> Path | None:
    return next((path for path in reversed(checkpoints_in(run)) if not missing_part(path)), None)
