"""Copies of the model that generate and teach synthetic pairs."""

import copy
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from transformers import PreTrainedModel

from hf_zeroshot.models.folders.opening import refuse_unfit_weights
from hf_zeroshot.training.sharding import whole

_FILE = "teacher.pt"
# An update reads every weight, and under FSDP gathers them, so it does not happen at each step.
_UPDATES_IN_A_SPAN = 20


def snapshot(model: PreTrainedModel) -> PreTrainedModel:
    """Copies the model as it is now. Frozen weights, such as the base under LoRA, are shared with it and not copied."""
    shared = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    return copy.deepcopy(model, shared).eval()


class EmaTeacher:
    """Keeps an exponential moving average of the student's weights, which are on average `span` steps old.

    It starts that many steps before it is first needed.
    """

    def __init__(self, span: int, needed_at: int, checkpoint: Path | None) -> None:
        self._first_step = needed_at - span
        self._interval = math.ceil(span / _UPDATES_IN_A_SPAN)
        self._least_weight = self._interval / span
        self._saved = checkpoint / _FILE if checkpoint and (checkpoint / _FILE).is_file() else None
        self._updates, self._last_step = 0, 0
        self.model: PreTrainedModel | None = None

    @torch.no_grad()
    def follow(
        self,
        step: int,
        student: PreTrainedModel,
        whole_student: Callable[[], AbstractContextManager[PreTrainedModel]],
    ) -> None:
        """Moves the average towards the student. Every process must call it before each step."""
        if self.model is None and (step >= self._first_step or self._saved):
            with whole_student() as model:
                self._begin(step, model, shares_weights=model is student)
        if self.model is not None and step >= self._last_step + self._interval:
            self._updates, self._last_step = self._updates + 1, step
            # A plain mean at first, so that the earliest weights don't count for more than the others.
            weight = max(self._least_weight, 1 / self._updates)
            for name, average in _trained_weights(self.model).items():
                average.lerp_(whole(student.get_parameter(name)).to(average.device), weight)

    def _begin(self, step: int, student: PreTrainedModel, shares_weights: bool) -> None:
        self.model = snapshot(student) if shares_weights else copy.deepcopy(student).eval()
        self._updates, self._last_step = 1, step
        if self._saved:
            state = torch.load(self._saved, map_location="cpu", weights_only=True)
            self._updates, self._last_step = state["updates"], state["step"]
            trained, saved = _trained_weights(self.model).keys(), state["weights"].keys()
            advice = "Resume with that run's model settings."
            refuse_unfit_weights(self._saved, advice, missing=trained - saved, unexpected=saved - trained)
            self.model.load_state_dict(state["weights"], strict=False)

    def save(self, checkpoint: Path) -> None:
        if self.model is not None:
            state = {"updates": self._updates, "step": self._last_step, "weights": _trained_weights(self.model)}
            torch.save(state, checkpoint / _FILE)


def _trained_weights(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    return {name: weight.data for name, weight in model.named_parameters() if weight.requires_grad}
