"""Joining and leaving the other processes of an `accelerate launch`."""

import gc
import os
import sys

import torch
from accelerate import PartialState


def on_cpu() -> bool:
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
    return not PartialState._shared_state or PartialState().is_main_process


def leave_processes() -> None:
    """A gloo thread that frees a tensor while Python shuts down aborts the process, and the launcher kills the rest."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        # The threads end with the group's last reference, and a finished trainer still holds one.
        gc.collect()
        torch.distributed.destroy_process_group()
