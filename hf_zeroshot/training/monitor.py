"""Watching a run: each term's value, a loss that is not finite, and SIGTERM."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from hf_zeroshot.errors import RunError

# Looking makes the host wait for an accelerator, so there it happens less often than every step.
_ACCELERATOR_CHECK_STEPS = 10
_NEVER = 2**62


class Monitor(TrainerCallback):
    def __init__(self, names: Sequence[str], accelerator: Any) -> None:
        self._accelerator = accelerator
        self._names = list(names)
        self._totals = torch.zeros(len(names), device=accelerator.device)
        self._counts: list[Any] = [0] * len(names)
        self._first_bad_step = torch.full((len(names),), _NEVER, device=accelerator.device)
        self._signalled = False
        self.terminated = False

    def record(self, name: str, total: Tensor, count: Any, step: int) -> None:
        index = self._names.index(name)
        self._totals[index] += total.detach()
        self._counts[index] = self._counts[index] + count
        self._first_bad_step[index].clamp_(max=torch.where(total.detach().isfinite(), _NEVER, step))

    def take_means(self) -> dict[str, float]:
        """Each term's unweighted mean over all processes since the last call."""
        own = torch.stack([self._totals, self._totals.new_tensor([float(count) for count in self._counts])])
        totals, counts = self._accelerator.reduce(own, "sum").tolist()
        self._totals.zero_()
        self._counts = [0] * len(self._names)
        return {f"{name}_loss": t / n for name, t, n in zip(self._names, totals, counts, strict=True) if n}

    @contextmanager
    def catching_sigterm(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        due = control.should_save or control.should_log or control.should_evaluate or control.should_training_stop
        if due or args.device.type == "cpu" or state.global_step % _ACCELERATOR_CHECK_STEPS == 0:
            self._check(state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.terminated:
            control.should_save = control.should_evaluate = False
        elif control.should_save:
            self._check(state, control)

    def _check(self, state: Any, control: Any) -> None:
        own = torch.cat([self._first_bad_step, self._first_bad_step.new_tensor([-int(self._signalled)])])
        *steps, signalled = self._accelerator.gather(own.unsqueeze(0)).amin(0).tolist()
        if min(steps) != _NEVER:
            names = ", ".join(
                f"{name}_loss" for name, step in zip(self._names, steps, strict=True) if step == min(steps)
            )
            raise RunError(
                f"The loss is not finite: {names} at step {min(steps)}. Earlier checkpoints are intact. "
                "Lower the learning rate or that term's weight, or use bf16 in place of fp16."
            )
        if signalled and state.global_step < state.max_steps:
            self.terminated = control.should_save = control.should_training_stop = True
            control.should_evaluate = False
