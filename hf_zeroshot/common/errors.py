"""Defines the errors that the command line reports without a traceback."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path

_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_WRONG_PATH = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG)
_NO_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "not enough memory", "bad_alloc")


class UsageError(ValueError):
    """A user's mistake. The message names the cause and the fix."""


class RunError(RuntimeError):
    """Work that started and could not finish. The message says what is left and how to go on."""


class Diverged(RunError):
    """Training made the model useless: its loss or its weights are not finite, or it is worse than guessing."""


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.5) -> str:
    """Returns a sentence that suggests the nearest known name, or nothing."""
    nearest = get_close_matches(name.lower(), list(known), n=1, cutoff=cutoff)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def require_extra(extra: str, purpose: str, packages: Sequence[str] = ()) -> None:
    """Refuses `purpose` unless the extra's packages are installed. By default it has one, of its own name."""
    packages = packages or [extra]
    if not all(map(find_spec, packages)):
        raise UsageError(
            f"{purpose} needs the '{extra}' extra. Install it with: pip install {' '.join(packages)} "
            f'(or, in a checkout of hf-zeroshot, pip install ".[{extra}]")'
        )


def causes(error: BaseException) -> list[BaseException]:
    """Returns the error and those that led to it, since libraries wrap what the system told them."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


def is_full_disk(error: BaseException) -> bool:
    """Tells a full disk by the message, which is all that libraries in Rust and C++ keep of the error's number."""
    return any(os.strerror(number) in str(cause) for cause in causes(error) for number in _FULL_DISK)


def is_out_of_memory(error: BaseException) -> bool:
    """Tells whether Python, torch or CTranslate2 could not allocate, on any device."""
    return any(
        isinstance(cause, MemoryError)
        or type(cause).__name__ == "OutOfMemoryError"
        or (isinstance(cause, RuntimeError | OSError) and any(words in str(cause).lower() for words in _NO_MEMORY))
        for cause in causes(error)
    )


def explained(error: BaseException, memory_advice: str) -> UsageError | RunError | None:
    """Returns the error if it is ours, one of ours for a full disk, a forbidden path or a lack of memory, or None."""
    if isinstance(error, UsageError | RunError):
        return error
    if is_out_of_memory(error):
        return RunError(f"Out of memory. {memory_advice}")
    if is_full_disk(error):
        return RunError(
            f"The disk is full: {error}. Free some space and run the same command again. "
            "The data's cache is in HF_DATASETS_CACHE, and downloaded models are in HF_HOME."
        )
    if isinstance(error, OSError) and error.errno in _WRONG_PATH:
        path = error.filename or "a file"
        return UsageError(f"Can't use {path}: {error.strerror}. Check that path and its permissions.")
    return None


@contextmanager
def reporting_failed_write(what: str, scratch: Path | None = None) -> Iterator[None]:
    """Turns a write that fails into a `RunError`.

    Args:
        what: Follows "Could not write".
        scratch: A folder of ours with the half-written files, which is deleted to give its space back.
    """
    try:
        yield
    except (UsageError, RunError):
        raise
    except Exception as error:
        # torch.save hides the cause in a RuntimeError, and safetensors has a class of its own.
        from_a_writer = isinstance(error, OSError | RuntimeError) or type(error).__name__ == "SafetensorError"
        if is_out_of_memory(error) or not (from_a_writer or is_full_disk(error)):
            raise
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
        raise RunError(
            f"Could not write {what}: {error}. If the disk is full, free some space and run the same command again. "
            "What was saved before is intact."
        ) from error
