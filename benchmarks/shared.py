"""What the benchmarks have in common."""

import platform
import statistics
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from hf_zeroshot.recipe import Recipe, load_recipe

RECIPES = Path(__file__).parent.parent / "recipes" / "multi30k"


def multi30k(root: str | None, *overrides: str) -> Recipe:
    return load_recipe(RECIPES / "ot_at.yaml", [*([f"data.root={root}"] if root else []), *overrides])


def machine() -> str:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads"
    return f"{device}, {platform.machine()}, torch {torch.__version__}, transformers {transformers.__version__}"


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The median of the ratios within each round, and their range."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=False)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})" if ratios else "–"
