"""Reports training on stderr in plain words, in place of the stock bar and its dictionaries."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from transformers import PrinterCallback, ProgressCallback, TrainerCallback, TrainerState
from transformers.trainer_utils import has_length

from hf_zeroshot.runtime.progress import ProgressBar, progress_bar, write_line
from hf_zeroshot.training.throughput import Throughput

# The loss gets a line this often in a run, and more often in a long one. `log_history` has every value.
_LINES_IN_A_RUN = 5
_SECONDS_BETWEEN_LINES = 300
_TIMINGS = ("epoch", "_runtime", "_per_second", "_time", "num_input_tokens_seen")


class LogLines(PrinterCallback):
    """Prints a line for some of the logged losses, and for every evaluation."""

    def __init__(self) -> None:
        self._last_step, self._last_time = 0, time.monotonic()

    def on_train_begin(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        self._last_step, self._last_time = state.global_step, time.monotonic()

    def on_log(
        self, args: object, state: TrainerState, control: object, logs: Mapping[str, float] | None = None, **_: object
    ) -> None:
        if not (state.is_world_process_zero and logs) or "train_runtime" in logs:
            return
        step = state.global_step
        if "loss" in logs:
            is_early = (step - self._last_step) * _LINES_IN_A_RUN < state.max_steps and step < state.max_steps
            if is_early and time.monotonic() - self._last_time < _SECONDS_BETWEEN_LINES:
                return
            self._last_step, self._last_time = step, time.monotonic()
            terms = {name.removesuffix("_loss"): value for name, value in logs.items() if name.endswith("_loss")}
            text = f"loss {logs['loss']:.3f}" + (f" ({_listed(terms)})" if len(terms) > 1 else "")
        else:
            text = _listed({name: value for name, value in logs.items() if not name.endswith(_TIMINGS)})
            text = f"validation {text.replace('eval_', '')}" if text.startswith("eval_") else text
        write_line(f"Step {step:,} of {state.max_steps:,}: {text}" if state.max_steps else text)


def _listed(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {v:.3g}" if isinstance(v, float) else f"{name} {v}" for name, v in values.items())


class Progress(ProgressCallback):
    """Adds a bar to those lines. Its estimate counts the work ahead, since later stages cost several times as much."""

    def __init__(self, throughput: Throughput) -> None:
        super().__init__()
        self._throughput, self._lines = throughput, LogLines()
        self._training, self._predicting = ExitStack(), ExitStack()
        self._bar: ProgressBar | None = None
        self._prediction_bar: ProgressBar | None = None

    def on_train_begin(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        self._lines.on_train_begin(args, state, control)
        bar = progress_bar("Training", state.max_steps, "steps", state.is_world_process_zero, state.global_step)
        self._bar = self._training.enter_context(bar)

    def on_step_end(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        if self._bar:
            self._bar.update()
            if rates := self._throughput.rates():
                self._bar.describe(seconds_left=rates.seconds(self._throughput.workload, state.global_step))

    def on_log(
        self, args: object, state: TrainerState, control: object, logs: Mapping[str, float] | None = None, **_: object
    ) -> None:
        if self._bar and logs and "loss" in logs:
            self._bar.describe(note=f"loss {logs['loss']:.3f}")
        self._lines.on_log(args, state, control, logs)

    def on_prediction_step(self, *_: object, eval_dataloader: Any = None, **__: object) -> None:
        if self._prediction_bar is None:
            total = len(eval_dataloader) if has_length(eval_dataloader) else None
            self._prediction_bar = self._predicting.enter_context(progress_bar("Evaluating", total, "batches"))
        self._prediction_bar.update()

    def on_evaluate(self, *_: object, **__: object) -> None:
        self.end_predicting()

    def on_predict(self, *_: object, **__: object) -> None:
        self.end_predicting()

    def on_train_end(self, *_: object, **__: object) -> None:
        self.end_training()

    def end_predicting(self) -> None:
        """Closes the bar of an evaluation. No callback is told of one that fails, so the trainer calls this too."""
        self._predicting.close()
        self._prediction_bar = None

    def end_training(self) -> None:
        """Closes the bar of the run."""
        self._training.close()
        self._bar = None


def in_our_words(callback: TrainerCallback, progress: Progress) -> TrainerCallback:
    """Returns our counterpart of a stock callback that prints, and any other callback as it is."""
    return {ProgressCallback: progress, PrinterCallback: LogLines()}.get(type(callback), callback)
