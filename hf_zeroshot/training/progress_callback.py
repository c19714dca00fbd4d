"""A progress bar that knows the work ahead, and is never still for long."""

import threading

from tqdm.auto import tqdm
from transformers import ProgressCallback, TrainerControl, TrainerState, TrainingArguments

from hf_zeroshot.training.throughput import Throughput

_HEARTBEAT_SECONDS = 5
_ACTIVITIES = {None: "Training", "writing": "Writing synthetic pairs", "validating": "Validating"}


class Progress(ProgressCallback):
    """The stock bar takes every step to be like the last, though later stages cost several times as much."""

    def __init__(self, throughput: Throughput) -> None:
        super().__init__()
        self.throughput = throughput
        self.training_bar: tqdm | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if not state.is_world_process_zero:
            return
        layout = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]"
        self.training_bar = tqdm(
            desc="Training", total=state.max_steps, initial=state.global_step, dynamic_ncols=True, bar_format=layout
        )
        self._ended = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, args=[self.training_bar], daemon=True)
        self._heartbeat.start()

    def _beat(self, bar: tqdm) -> None:
        while not self._ended.wait(_HEARTBEAT_SECONDS):
            bar.set_description_str(_ACTIVITIES[self.throughput.activity])

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self.training_bar is None:
            return
        if rates := self.throughput.rates():
            left = tqdm.format_interval(rates.seconds(self.throughput.workload, state.global_step))
            self.training_bar.set_postfix_str(f"{left} left", refresh=False)
        self.training_bar.set_description_str(_ACTIVITIES[None], refresh=False)
        self.training_bar.update(state.global_step - self.training_bar.n)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.close()

    def close(self) -> None:
        if self.training_bar is not None:
            self._ended.set()
            self._heartbeat.join()
            self.training_bar.close()
            self.training_bar = None
