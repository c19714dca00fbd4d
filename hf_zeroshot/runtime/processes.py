"""Joining and leaving the other processes of an `accelerate launch`."""

import gc
import os
import sys
from collections.abc import Callable
from typing import TypeVar, cast

import torch
from accelerate import PartialState

from hf_zeroshot.runtime.errors import RunError, UsageError

Result = TypeVar("Result")


def on_cpu() -> bool:
    """Whether there is no accelerator, or the launcher was told to leave it."""
    return not torch.accelerator.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"


def prefer_loopback() -> None:
    """Gloo otherwise looks up the host's name, which may not resolve."""
    if sys.platform == "linux" and os.environ.get("MASTER_ADDR") == "127.0.0.1":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def join_processes() -> None:
    """For a command without training arguments, which join by themselves."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if on_cpu():
            prefer_loopback()
        PartialState(cpu=on_cpu())


def is_main_process() -> bool:
    """True for a process that runs alone too."""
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
    """A gloo thread that frees a tensor while Python shuts down aborts the process, and the launcher kills the rest."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        # The threads end with the group's last reference, and a finished trainer still holds one.
        gc.collect()
        torch.distributed.destroy_process_group()
