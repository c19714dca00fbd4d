"""What the device that trains can do."""

import sys
import time
from functools import cache

import psutil
import torch

_PROBE_WIDTH = 384


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cpu":
        return _processor_has_bf16()
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


@cache
def _processor_has_bf16() -> bool:
    """By timing: torch emulates the type on any processor, and the instructions go by many names."""

    def seconds(dtype: torch.dtype) -> float:
        matrix, times = torch.ones(_PROBE_WIDTH, _PROBE_WIDTH, dtype=dtype), []
        for _ in range(7):
            began = time.perf_counter()
            matrix.mm(matrix)
            times.append(time.perf_counter() - began)
        return min(times)

    return seconds(torch.bfloat16) < 0.8 * seconds(torch.float32)


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def peak_bytes(device: torch.device) -> int:
    """Of this process so far."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
