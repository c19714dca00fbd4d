"""Chooses a device and a precision, and joins the other processes of an `accelerate launch`."""

import gc
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TypeVar, cast

import torch
from torch import Tensor

from hf_zeroshot.common.errors import RunError, UsageError

Result = TypeVar("Result")

_STOCK_TIMEOUT_SECONDS = 1800
# The activations of T5, Gemma and Qwen pass float16's largest value. A kind that is not listed is not trusted.
_BEAR_FLOAT16 = ("marian", "m2m_100", "mbart", "bart", "encoder-decoder", "bert", "xlm-roberta", "llama", "mistral")
_PROBE_SIZE = 384
_DTYPES = {
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
}
_CONTAINER = Path("/sys/fs/cgroup")
_ASSUMED_FREE_BYTES = 4 * 10**9


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """Returns the named device if it exists. Without a name: a CUDA GPU, else Apple's GPU, else the CPU."""
    best = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=best if name in (None, "auto") else name).device
    except (RuntimeError, AssertionError, ImportError):
        raise UsageError(f"There is no device '{name}' here. Name one like cpu, cuda:0 or mps.") from None


def half_precision(device: torch.device, model_type: str) -> torch.dtype | None:
    """Returns the 16-bit type that is fast on the device and safe for this kind of model, if there is one.

    Args:
        device: Where the model trains or decodes. A card without bf16, such as a T4, is still fast at float16.
        model_type: As its config names it.
    """
    if has_fast_bf16(device):
        return torch.bfloat16
    has_tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
    return torch.float16 if has_tensor_cores and model_type in _BEAR_FLOAT16 else None


def inference_dtype(
    device: torch.device, stored: torch.dtype | None, asked: str | torch.dtype | None = None, model_type: str = ""
) -> torch.dtype:
    """Returns the precision to translate in: the one asked for, or else one that is fast and safe on the device.

    `stored` is the checkpoint's own. Without a `model_type`, float16 is chosen only for weights that are stored so.
    """
    if asked not in (None, "auto"):
        if (dtype := _DTYPES.get(str(asked).lower().removeprefix("torch."))) is None:
            raise UsageError(f"'{asked}' is not a precision to translate in. Use float32, bfloat16, float16 or auto.")
        return dtype
    if device.type == "cpu":
        return torch.bfloat16 if stored == torch.bfloat16 and has_fast_bf16(device) else torch.float32
    if stored == torch.float16:
        return stored
    return half_precision(device, model_type) or (stored if stored == torch.bfloat16 else torch.float32)


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cpu":
        return _processor_has_bf16()
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


@cache
def _processor_has_bf16() -> bool:
    """Times a product in both types, since torch emulates bf16 anywhere and the instructions have many names."""

    def seconds(dtype: torch.dtype) -> float:
        matrix, times = torch.ones(_PROBE_SIZE, _PROBE_SIZE, dtype=dtype), []
        for _ in range(7):
            began = time.perf_counter()
            matrix.mm(matrix)
            times.append(time.perf_counter() - began)
        return min(times)

    return seconds(torch.bfloat16) < 0.8 * seconds(torch.float32)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a tensor to a device. Only CUDA's copy is asynchronous: on Apple's GPU that can corrupt the values."""
    return tensor.to(device, non_blocking=device.type == "cuda")


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Turns cuDNN's attention off for a while. It builds a plan for each new shape, and our shapes always change."""
    was_on = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_on)


def free_bytes(device: torch.device) -> int:
    """Returns how much more this process can allocate on the device, counting what torch holds in its cache."""
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        free, total = torch.cuda.mem_get_info(index)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(index))
        return max(0, min(free + torch.cuda.memory_reserved(index), allowed) - torch.cuda.memory_allocated(index))
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    try:
        import psutil
    except ImportError:  # An exported pipeline needs only torch and transformers.
        return _ASSUMED_FREE_BYTES
    free = psutil.virtual_memory().available
    # A container's limit, which psutil does not see. The file says "max" where there is none.
    with suppress(OSError, ValueError, KeyError):
        used = dict(line.split() for line in (_CONTAINER / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int((_CONTAINER / "memory.max").read_text()) - int(used))
    return free


def release_memory(device: torch.device) -> None:
    """Gives the memory of tensors that are no longer used back to the device."""
    gc.collect()
    if device.type in ("cuda", "mps"):
        getattr(torch, device.type).empty_cache()


def peak_bytes(device: torch.device) -> int:
    """Returns the most memory that this process has held on the device so far."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return import_module("psutil").Process().memory_info().peak_wset
    resource = import_module("resource")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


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
    from accelerate import PartialState  # An exported pipeline has this module, and no accelerate.

    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if on_cpu():
            prefer_loopback()
        PartialState(cpu=on_cpu(), timeout=timedelta(seconds=timeout_seconds or _STOCK_TIMEOUT_SECONDS))


def _is_launched() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_main_process() -> bool:
    """Tells whether this is the first process of a launch, or one that runs alone."""
    return not _is_launched() or torch.distributed.get_rank() == 0


def on_main_process(work: Callable[[], Result]) -> Result:
    """Does the work once, and gives every process its result or its refusal. Every process must call it."""
    if not _is_launched():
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
    if _is_launched():
        # The threads end with the group's last reference, and a finished trainer still holds one.
        gc.collect()
        torch.distributed.destroy_process_group()
