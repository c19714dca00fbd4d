"""Counts how much work a run is, and times how fast it is going."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor
from transformers import TrainerCallback, TrainerState

from hf_zeroshot.models.batch import StepShare
from hf_zeroshot.training.synthetic_data import kinds_of
from hf_zeroshot.training_args import ZeroShotTrainingArguments

# What each adds to a step, in steps of cross-entropy. These only bridge the time until that part has been timed.
_READING_TARGET = 0.1
_AGREEMENT = 1.5
_CROSSCONST = 1.0
_TEACHER = 0.4
_DECODING = 0.7


@dataclass(frozen=True)
class Workload:
    """Counts a run's work between two steps: in steps of cross-entropy, and in decodings of a step's rows."""

    args: ZeroShotTrainingArguments
    steps: int
    rows_per_step: float
    steps_per_epoch: int
    validation_rows: int = 0

    def training(self, start: int, end: int) -> float:
        args = self.args
        terms = _READING_TARGET * args.uses_terms + _CROSSCONST * bool(args.crossconst_weight)
        terms += _AGREEMENT * args.agreement_fraction * bool(args.agreement_weight)
        real = max(0, end - start) + terms * max(0, end - max(start, args.alignment_start_step))
        return real + sum(
            kind.batches_in(start, end, self.steps) * (1 + _TEACHER * bool(kind.soft_target_weight))
            for kind in kinds_of(args)
        )

    def generating(self, start: int, end: int) -> float:
        """Counts the rounds of generating pairs that begin at these steps."""
        args, work = self.args, 0.0
        # The kinds of one pool share their translations, so the largest ratio decides.
        kinds = sorted((kind for kind in kinds_of(args) if kind.generates), key=lambda kind: kind.ratio)
        for kind in {kind.pool: kind for kind in kinds}.values():
            first, span = kind.start_step, args.synthetic_refresh_steps or self.steps
            begins, ends = (
                min(self.steps, first + math.ceil(max(0, step - first) / span) * span) for step in (start, end)
            )
            work += kind.ratio / args.synthetic_reuse * (ends - begins)
        return work

    def validating(self, start: int, end: int) -> float:
        args = self.args
        if args.eval_strategy == "no" or not self.validation_rows:
            return 0.0
        every = self.steps_per_epoch if args.eval_strategy == "epoch" else args.eval_steps
        every = math.ceil(every * self.steps) if every < 1 else every
        count = end // every - start // every + (start < end == self.steps and end % every > 0)
        return count * self.validation_rows / self.rows_per_step


@dataclass(frozen=True)
class Rates:
    """Holds the seconds for one unit of each kind of work."""

    training: float
    generating: float
    validating: float

    def seconds(self, workload: Workload, start: int = 0) -> float:
        span = start, workload.steps
        return (
            self.training * workload.training(*span)
            + self.generating * workload.generating(*span)
            + self.validating * workload.validating(*span)
        )


class Throughput(TrainerCallback):
    """Times one call of `train`."""

    def __init__(self, workload: Workload) -> None:
        self.begin(workload, 0.0)

    def begin(self, workload: Workload, earlier_seconds: float) -> None:
        self.workload = workload
        self._earlier_seconds = earlier_seconds
        self._began = time.monotonic()
        self._seconds = dict.fromkeys(("training", "generating", "validating"), 0.0)
        self._work = dict(self._seconds)
        self._step_began, self._paused = self._began, 0.0
        self._steps_timed = 0
        self._rows: Tensor | float = 0
        self._tokens: Tensor | float = 0

    @property
    def seconds(self) -> float:
        """Returns the training time so far, including that of the checkpoint that the run started from."""
        return self._earlier_seconds + time.monotonic() - self._began

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Counts the block's time as `generating` or `validating`, and not as a step's."""
        began = time.monotonic()
        try:
            yield
        finally:
            taken = time.monotonic() - began
            self._paused += taken
            self._seconds[activity] += taken
            if activity == "validating":
                self._work[activity] += self.workload.validation_rows / self.workload.rows_per_step

    def count(self, step: StepShare) -> None:
        self._rows, self._tokens = self._rows + step.rows, self._tokens + step.tokens

    def speeds(self, seconds: float) -> dict[str, float]:
        """Returns real rows and target tokens a second. The stock figure takes all batches to be of one size."""
        counts = {"samples": self._rows, "tokens": self._tokens}
        return {f"train_{name}_per_second": round(float(n) / max(seconds, 1e-9), 3) for name, n in counts.items()}

    def on_step_end(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        now, step = time.monotonic(), state.global_step
        # The first step also loads, allocates and compiles, so it stands in only until there is a second.
        if self._steps_timed == 1:
            self._seconds["training"] = self._work["training"] = 0.0
        self._seconds["training"] += now - self._step_began - self._paused
        self._work["training"] += self.workload.training(step - 1, step)
        self._work["generating"] += self.workload.generating(step - 1, step)
        self._step_began, self._paused, self._steps_timed = now, 0.0, self._steps_timed + 1

    def rates(self) -> Rates | None:
        timed = {name: self._seconds[name] / work for name, work in self._work.items() if work and self._seconds[name]}
        if "training" not in timed:
            return None
        generating = timed.get("generating", _DECODING * timed["training"])
        return Rates(timed["training"], generating, timed.get("validating", generating + _TEACHER * timed["training"]))
