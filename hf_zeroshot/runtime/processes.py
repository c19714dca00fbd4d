"""Joins and leaves the other processes of an `accelerate launch`."""

import gc
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar, cast

import torch
from accelerate import PartialState

from hf_zeroshot.runtime.errors import RunError, UsageError

Result = TypeVar("Result")

_STOCK_TIMEOUT_SECONDS = 1800


def on_cpu() -> bool:
    """Tells whether there is no accelerator, or the launcher was told to leave it."""
    return not torch.accelerator.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"


def prefer_loopback() -> None:
    """Makes gloo use the loopback interface on one machine, where the host's name may not resolve."""
    if sys.platform == "linux" and os.environ.get("MASTER_ADDR") == "127.0.0.1":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def join_processes(timeout_seconds: int | None = None) -> None:
    """Joins the other processes, for a command without training arguments, which join by themselves.

    Args:
        timeout_seconds: How long one process waits for the others, as `training.ddp_timeout` says.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if on_cpu():
            prefer_loopback()
        PartialState(cpu=on_cpu(), timeout=timedelta(seconds=timeout_seconds or _STOCK_TIMEOUT_SECONDS))


def is_main_process() -> bool:
    """Tells whether this is the first process of a launch, or one that runs alone."""
    return not PartialState._shared_state or PartialState().is_main_process


def on_main_process(work: Callable[[], Result]) -> Result:
    """Does the work once, and gives every process its result or its refusal. Every process must call it."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return work()
    outcome: list[object] = [None]
    if torch.distributed.get_rank() == 0:
        try:
            outcome = [work()]
        except (UsageError, RunError) as error:
            outcome = [error]
    torch.distributed.broadcast_object_list(outcome)
    if isinstance(outcome[0], UsageError | RunError):
        raise outcome[0]
    return cast(Result, outcome[0])


def leave_processes() -> None:
    """Ends the process group before Python shuts down.

    Otherwise a gloo thread that frees a tensor during shutdown aborts the process, and the launcher kills the rest.
    """
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        # The threads end with the group's last reference, and a finished trainer still holds one.
        gc.collect()
        torch.distributed.destroy_process_group()
