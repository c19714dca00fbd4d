"""Watches a run: each term's value, a loss that is not finite, and a request to stop."""

import logging
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_zeroshot.training.step.divergence import diverged

logger = logging.getLogger(__name__)

# Looking makes the host wait for an accelerator, so there it happens less often than every step.
_ACCELERATOR_CHECK_STEPS = 10
_NEVER = 2**62


class Monitor(TrainerCallback):
    """Keeps its sums on the device, and agrees with the other processes on when to stop."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._signal = 0
        self.begin(())

    def begin(self, names: Sequence[str]) -> None:
        """Starts afresh, with the names of all the terms that a run may have."""
        device = self._accelerator.device
        self._names = list(dict.fromkeys(names))
        self._this_step: list[tuple[str, Tensor, int]] = []
        self._totals = torch.zeros(len(self._names), device=device)
        self._counts = [0] * len(self._names)
        self._first_bad_step = torch.full((len(self._names),), _NEVER, device=device)
        self._stopped_by = self._last_step = 0
        self.is_extra_save = False  # whether the checkpoint that is due is one that only a signal asked for

    def record(self, name: str, total: Tensor, count: int) -> None:
        """Notes a term's sum over `count` tokens or rows."""
        self._this_step.append((name, total, count))

    def forget_step(self) -> None:
        """Drops what the present step has recorded, since it will run again."""
        self._this_step.clear()

    def take_means(self) -> dict[str, float]:
        """Returns each term's unweighted mean over all processes since the last call."""
        local = torch.stack([self._totals, self._totals.new_tensor(self._counts)])
        totals, counts = self._accelerator.reduce(local, "sum").tolist()
        self._totals.zero_()
        self._counts = [0] * len(self._names)
        return {f"{name}_loss": t / n for name, t, n in zip(self._names, totals, counts, strict=True) if n}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Lets a step end and be saved after SIGTERM or Ctrl-C, and then ends the block as the signal would have."""
        self._signal = 0
        handled = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._note_signal) for number in handled}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        if self._stopped_by:
            cause = "Ctrl-C" if self._stopped_by == signal.SIGINT else "SIGTERM"
            logger.warning(f"Stopped by {cause}, with step {self._last_step} saved. Resume to go on from there.")
            raise KeyboardInterrupt if self._stopped_by == signal.SIGINT else SystemExit(128 + signal.SIGTERM)

    def _note_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            if self._signal:
                raise KeyboardInterrupt
            logger.warning("Saving after this step. Press Ctrl-C again to stop at once, without saving.")
        self._signal = number

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        for name, total, count in self._this_step:
            index = self._names.index(name)
            self._totals[index] += total
            self._counts[index] += count
            self._first_bad_step[index].clamp_(max=torch.where(total.isfinite(), _NEVER, state.global_step))
        self.forget_step()
        due = control.should_save or control.should_log or control.should_evaluate or control.should_training_stop
        if due or args.device.type == "cpu" or state.global_step % _ACCELERATOR_CHECK_STEPS == 0:
            self._check(args, state, control)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self._stopped_by:
            control.should_save = control.should_evaluate = False
        elif control.should_save:
            self._check(args, state, control)

    def _check(self, args: TrainingArguments, state: TrainerState, control: TrainerControl) -> None:
        local = torch.cat([self._first_bad_step, self._first_bad_step.new_tensor([-self._signal])])
        *steps, negated_signal = self._accelerator.gather(local.unsqueeze(0)).amin(0).tolist()
        if min(steps) != _NEVER:
            names = [f"{name}_loss" for name, step in zip(self._names, steps, strict=True) if step == min(steps)]
            raise diverged(f"the loss is not finite ({', '.join(names)} at step {min(steps)})")
        if negated_signal:
            self._stopped_by, self._last_step = -negated_signal, state.global_step
            ends_saved_epoch = args.save_strategy == "epoch" and float(state.epoch).is_integer()
            self.is_extra_save = not (control.should_save or ends_saved_epoch)
            control.should_save = control.should_training_stop = True
            control.should_evaluate = False
