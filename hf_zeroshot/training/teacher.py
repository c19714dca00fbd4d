"""A running average of the model's weights, which writes and scores the synthetic pairs."""

import copy
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_FILE = "teacher.pt"
# An update reads every weight, and under FSDP gathers them, so it does not happen at each step.
_UPDATES_IN_A_SPAN = 20


class AveragedTeacher:
    """It starts `span` steps before it is first needed, and its weights are on average that many steps old."""

    def __init__(self, span: int, needed_at: int, checkpoint: Path | None) -> None:
        self._first_step = needed_at - span
        self._interval = math.ceil(span / _UPDATES_IN_A_SPAN)
        self._least_share = self._interval / span
        self._saved = checkpoint / _FILE if checkpoint and (checkpoint / _FILE).is_file() else None
        self._updates, self._last_step = 0, 0
        self.model: Any = None

    @torch.no_grad()
    def follow(self, step: int, student: Callable[[], Any]) -> None:
        """Before each step. Every process must call it."""
        if self.model is None and (step >= self._first_step or self._saved):
            self._begin(step, student())
        if self.model is not None and step >= self._last_step + self._interval:
            self._updates, self._last_step = self._updates + 1, step
            # A plain mean at first, so that the earliest weights don't count for more than the others.
            share, current = max(self._least_share, 1 / self._updates), student()
            for name, average in self._averages().items():
                average.lerp_(current.get_parameter(name), share)

    def _begin(self, step: int, student: Any) -> None:
        self.model = copy.deepcopy(student).eval()
        self._updates, self._last_step = 1, step
        if self._saved:
            state = torch.load(self._saved, map_location="cpu", weights_only=True)
            self._updates, self._last_step = state["updates"], state["step"]
            self.model.load_state_dict(state["weights"], strict=False)

    def _averages(self) -> dict[str, torch.Tensor]:
        return {name: weight.data for name, weight in self.model.named_parameters() if weight.requires_grad}

    def save(self, checkpoint: Path) -> None:
        if self.model is not None:
            state = {"updates": self._updates, "step": self._last_step, "weights": self._averages()}
            torch.save(state, checkpoint / _FILE)
