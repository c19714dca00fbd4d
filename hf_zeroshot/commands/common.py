"""Holds the arguments and the error handling that commands share."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from hf_zeroshot.commands.terminal import quiet_datasets, quiet_transformers
from hf_zeroshot.runtime.errors import causes, reporting_system_failures
from hf_zeroshot.runtime.progress import surviving_lost_output, write_line

if TYPE_CHECKING:
    from hf_zeroshot.recipe.schema import Recipe

ModelName = Annotated[str, Argument(metavar="MODEL", help="A model's folder or Hub id.")]

RecipePath = Annotated[Path, Argument(metavar="RECIPE", help="A YAML file.")]

Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as training.max_steps=100.")]

SMALLER_BATCHES = (
    "Lower training.max_tokens_per_batch (or per_device_train_batch_size), and raise "
    "training.gradient_accumulation_steps to match. If that is not enough, set training.activation_checkpointing or "
    "model.lora. If it happened while translating, lower decoding.beams."
)

MORE_MEMORY = "Close other programs, or use a machine with more."


@contextmanager
def without_tracebacks(memory_advice: str) -> Iterator[None]:
    """Wraps a command, so that whatever the machine or the keyboard does to it ends in one line and an exit status."""
    with _ending_on_interrupt(), reporting_system_failures(memory_advice), quiet_transformers():
        try:
            yield
        finally:
            _flush_results()


@contextmanager
def _ending_on_interrupt() -> Iterator[None]:
    """Exits 130 after Ctrl-C. It notes the signal itself, since an import may swallow it and fail later otherwise."""
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    previous = signal.getsignal(signal.SIGINT)
    # A shell starts a background job with the signal ignored.
    if previous is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if not (interrupted or any(isinstance(cause, KeyboardInterrupt) for cause in causes(error))):
            raise
        write_line("Interrupted.")
        raise SystemExit(130) from None
    finally:
        signal.signal(signal.SIGINT, previous)


def _flush_results() -> None:
    """Flushes stdout, where a closed pipe or a full disk would otherwise show only as Python shuts down."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def tune_process() -> None:
    """Makes the settings that speed the process up but can't be undone, which only a command may do."""
    from hf_zeroshot.runtime.allocator import keep_freed_memory

    keep_freed_memory()


@contextmanager
def working() -> Iterator[None]:
    """Sends what libraries print to stderr, since stdout is for results, and lets the work outlive its terminal."""
    with surviving_lost_output(), redirect_stdout(sys.stderr), quiet_datasets():
        yield


def read_recipe(path: Path, overrides: list[str] | None) -> "Recipe":
    from hf_zeroshot.recipe.files import load_recipe

    return load_recipe(path, overrides or ())
