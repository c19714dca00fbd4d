"""What the benchmarks have in common."""

import multiprocessing
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from hf_zeroshot.data.entries import Entries
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.recipe.schema import Recipe

RECIPES = Path(__file__).parent.parent / "recipes" / "multi30k"


def multi30k(root: str | None, *overrides: str) -> Recipe:
    return load_recipe(RECIPES / "ot_at.yaml", [*([f"data.root={root}"] if root else []), *overrides])


def validation_lines(root: str | None) -> list[str]:
    """Returns Multi30k's German validation sentences."""
    test_sets = Entries(multi30k(root).data).test_sets("validation")
    return next(pairs.sources for pairs in test_sets if pairs.direction == ("de", "en"))


def machine() -> str:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads"
    processor = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    return f"{device}, {processor}, torch {torch.__version__}, transformers {transformers.__version__}"


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """Formats the median of the ratios within each round, and their range."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=False)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})" if ratios else "–"


def now() -> float:
    """Reads a clock. On one CPU thread it is processor time, which leaves out other work on the machine."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    elif torch.get_num_threads() == 1:
        return time.process_time()
    return time.perf_counter()


def in_processes(calls: Sequence[Callable[[], Any]], at_once: int = 1) -> list[Any]:
    """Runs each call in a new process, so that none inherits another's allocator settings or peak memory."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.training_systems", "hf_zeroshot.runs.train"])
    with context.Pool(at_once, maxtasksperchild=1) as pool:
        return [result.get() for result in [pool.apply_async(call) for call in calls]]


def in_turns(systems: dict[str, Callable[[], Any]], rounds: int, at_once: int = 1) -> dict[str, list[Any]]:
    """Runs the systems in turn, in reverse order every other round, and returns each one's results."""
    order = [title for number in range(rounds) for title in list(systems)[:: -1 if number % 2 else 1]]
    results = list(zip(order, in_processes([systems[title] for title in order], at_once), strict=True))
    return {title: [result for name, result in results if name == title] for title in systems}
