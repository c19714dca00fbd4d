"""Watches a run: its time, each term's value and a request to stop, and reports it in plain words."""

import logging
import math
import signal
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import (
    PrinterCallback,
    ProgressCallback,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from hf_zeroshot.common.progress import progress_bar, write_line
from hf_zeroshot.evaluation.records import KIND_NAMES
from hf_zeroshot.training.checkpoints import diverged

logger = logging.getLogger(__name__)

# Looking makes the host wait for an accelerator, so there it happens less often than every step.
_ACCELERATOR_CHECK_STEPS = 10
# The loss gets a line this often in a run, and more often in a long one. `log_history` has every value.
_LINES_IN_A_RUN = 5
_SECONDS_BETWEEN_LINES = 300
_TIMINGS = ("epoch", "_runtime", "_per_second", "_time", "num_input_tokens_seen")


class Stopwatch:
    """Times a run, on from the times in the `saved` state of the checkpoint that it starts from."""

    def __init__(self, saved: Mapping[str, Any]) -> None:
        self._began = time.monotonic() - saved.get("seconds", 0.0)
        # A checkpoint of 0.3 has only the first.
        self._processor_began = time.process_time() - saved.get("processor_seconds", saved.get("seconds", 0.0))

    def times(self) -> dict[str, float]:
        """Returns the `seconds` so far, and the `processor_seconds`, which a busy machine does not change."""
        seconds, processor_seconds = time.monotonic() - self._began, time.process_time() - self._processor_began
        return {"seconds": round(seconds, 1), "processor_seconds": round(processor_seconds, 1)}


class Monitor(TrainerCallback):
    """Sums the named terms on the device, and agrees with the other processes on when to stop."""

    def __init__(self, accelerator: Accelerator, names: Iterable[str]) -> None:
        self._accelerator, self._names = accelerator, list(dict.fromkeys(names))
        self._this_step: list[tuple[str, Tensor, int]] = []
        self._totals = torch.zeros(len(self._names), device=accelerator.device)
        self._counts = [0] * len(self._names)
        self._signal = self._stopped_by = self._last_step = 0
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
        self.forget_step()
        due = control.should_save or control.should_log or control.should_evaluate or control.should_training_stop
        if due or args.device.type == "cpu" or state.global_step % _ACCELERATOR_CHECK_STEPS == 0:
            self._check(args, state, control)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self._stopped_by:
            control.should_save = control.should_evaluate = False
        elif control.should_save or control.should_log:
            self._check(args, state, control)

    def _check(self, args: TrainingArguments, state: TrainerState, control: TrainerControl) -> None:
        local = torch.cat([self._totals, self._totals.new_tensor([self._signal])])
        *totals, number = self._accelerator.gather(local.unsqueeze(0)).abs().amax(0).tolist()
        names = [f"{name}_loss" for name, total in zip(self._names, totals, strict=True) if not math.isfinite(total)]
        if names:
            raise diverged(f"the loss is not finite ({', '.join(names)} by step {state.global_step})")
        if number:
            self._stopped_by, self._last_step = int(number), state.global_step
            ends_saved_epoch = args.save_strategy == "epoch" and float(state.epoch).is_integer()
            self.is_extra_save = not (control.should_save or ends_saved_epoch)
            control.should_save = control.should_training_stop = True
            control.should_evaluate = False


class LogLines(PrinterCallback):
    """Prints a line for some of the logged losses, and for every evaluation."""

    _last_step, _last_time = 0, 0.0

    def on_train_begin(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        self._last_step, self._last_time = state.global_step, time.monotonic()

    def on_log(
        self, args: object, state: TrainerState, control: object, logs: Mapping[str, float] | None = None, **_: object
    ) -> None:
        if not (state.is_world_process_zero and logs) or "train_runtime" in logs:
            return
        step = state.global_step
        chrf = {name: logs[key] for kind, name in KIND_NAMES.items() if (key := f"eval_{kind}_chrf") in logs}
        if "loss" in logs:
            terms = {name.removesuffix("_loss"): value for name, value in logs.items() if name.endswith("_loss")}
            is_early = (step - self._last_step) * _LINES_IN_A_RUN < state.max_steps and step < state.max_steps
            if is_early and time.monotonic() - self._last_time < _SECONDS_BETWEEN_LINES:
                return
            self._last_step, self._last_time = step, time.monotonic()
            text = f"loss {logs['loss']:.3f}" + (f" ({_listed(terms)})" if len(terms) > 1 else "")
        elif chrf and "eval_loss" in logs:
            text = f"validation loss {logs['eval_loss']:.3f}; chrF {_listed(chrf)}"
        else:
            text = _listed({name: value for name, value in logs.items() if not name.endswith(_TIMINGS)})
            text = f"validation {text.replace('eval_', '')}" if text.startswith("eval_") else text
        write_line(f"Step {step:,} of {state.max_steps:,}: {text}" if state.max_steps else text)


def _listed(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {v:.3g}" if isinstance(v, float) else f"{name} {v}" for name, v in values.items())


class Progress(ProgressCallback):
    """Adds a bar to those lines. No callback hears of a run that fails, so the trainer closes `open_bars`."""

    def __init__(self) -> None:
        super().__init__()
        self._lines, self.open_bars = LogLines(), ExitStack()

    def on_train_begin(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        self._lines.on_train_begin(args, state, control)
        bar = progress_bar("Training", state.max_steps, "steps", state.is_world_process_zero, state.global_step)
        self.training_bar, self.current_step = self.open_bars.enter_context(bar), state.global_step

    def on_log(
        self, args: object, state: TrainerState, control: object, logs: Mapping[str, float] | None = None, **_: object
    ) -> None:
        if self.training_bar is not None and logs and "loss" in logs:
            self.training_bar.set_postfix_str(f"loss {logs['loss']:.3f}", refresh=False)
        self._lines.on_log(args, state, control, logs)
