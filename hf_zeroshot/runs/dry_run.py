"""A few timed steps of a recipe, which say what its whole run will cost."""

import gc
import logging
import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from transformers import PrinterCallback, TrainerCallback, TrainerControl

from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.models.footprint import GIGABYTE, ModelSize
from hf_zeroshot.models.loading import load_config
from hf_zeroshot.recipe import Recipe
from hf_zeroshot.runs.arguments import training_arguments
from hf_zeroshot.runs.training_job import TrainingJob
from hf_zeroshot.runtime.changes import changed
from hf_zeroshot.runtime.devices import free_bytes, peak_bytes
from hf_zeroshot.runtime.errors import RunError, UsageError, is_out_of_memory
from hf_zeroshot.runtime.progress import progress_bar
from hf_zeroshot.training.throughput import Rates, Workload
from hf_zeroshot.training_args import SYNTHETIC_RATIOS, ZeroShotTrainingArguments

_SECONDS = 15
_FEWEST_STEPS = 4
_MOST_STEPS = 40
# Long enough for its pairs to be written in batches of a real size.
_ROUND_STEPS = 16
# What would reach beyond this process, run the user's code, or need checkpoints. Null stands for the default.
_LEFT_OUT = (
    *("push_to_hub", "report_to", "fsdp", "fsdp_config", "deepspeed", "extra_losses", "teacher", "continue_from"),
    *("resume_from_checkpoint", "average_checkpoints", "load_best_model_at_end", "metric_for_best_model"),
)


@dataclass(frozen=True)
class DryRun:
    rates: Rates
    rows_per_step: float
    steps_per_pass: int
    validation_rows: int
    peak_bytes: int

    def workload(self, recipe: Recipe) -> Workload:
        """Of a recipe that differs from the one tried only in its schedule."""
        args = _arguments(recipe)
        steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * self.steps_per_pass)
        return Workload(args, steps, self.rows_per_step, self.steps_per_pass, self.validation_rows)

    def seconds(self, recipe: Recipe) -> float:
        return self.rates.seconds(self.workload(recipe))


class _Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self._step_ends: list[float] = []

    def on_step_end(self, args: object, state: object, control: TrainerControl, **_: object) -> None:
        ends = self._step_ends
        ends.append(time.monotonic())
        control.should_training_stop |= len(ends) >= _FEWEST_STEPS and ends[-1] - ends[0] > _SECONDS


def _arguments(recipe: Recipe, **changes: object) -> ZeroShotTrainingArguments:
    training = recipe.training | dict.fromkeys(_LEFT_OUT) | changes
    args = training_arguments(recipe.model_copy(update={"training": training}))
    args.retain = args.retain or list(recipe.data.retain) or None
    return args


@contextmanager
def _without_remarks() -> Iterator[None]:
    """They would be about the trial's settings, or repeat what the caller has said."""
    logger = logging.getLogger("hf_zeroshot")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def run_trial(recipe: Recipe, data: TrainingData | None = None) -> DryRun:
    """Trains the recipe's last stage for some seconds, in one process, and keeps nothing."""
    changes: dict[str, object] = {"max_steps": _MOST_STEPS, "warmup_steps": _MOST_STEPS, "disable_tqdm": True}
    changes |= {"lr_scheduler_type": "linear", "lr_scheduler_kwargs": None, "save_strategy": "no"}
    changes |= {"eval_strategy": "no", "eval_on_start": False, "logging_strategy": "steps", "logging_steps": 1}
    changes |= {"alignment_start_step": 0, "synthetic_start_step": 0, "synthetic_refresh_steps": _ROUND_STEPS}
    if recipe.model.name_or_path is None:
        # A new model writes nonsense up to its length limit, which says nothing of what writing will cost.
        changes |= dict.fromkeys(SYNTHETIC_RATIOS, 0)
    with tempfile.TemporaryDirectory() as scratch, _without_remarks(), progress_bar("Timing a few steps"):
        args = _arguments(recipe, **changes, output_dir=scratch)
        trainer = TrainingJob(recipe, args, data=data).trainer
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(_Stopwatch())
        trainer.train()
    rates, tried = trainer.throughput.rates(), trainer.throughput.workload
    assert rates is not None
    # A kind whose rows were all filtered out cost nothing here, and will once the model has learnt more.
    logged = {name for entry in trainer.state.log_history for name in entry}
    planned = tried.training(0, 1)
    with changed(args, **{f"{kind}_ratio": 0.0 for kind in args.synthetic_ratios if f"{kind}_loss" not in logged}):
        rates = replace(rates, training=rates.training * planned / tried.training(0, 1))
    del trainer
    gc.collect()
    return DryRun(rates, tried.rows_per_step, tried.steps_per_epoch, tried.validation_rows, peak_bytes(args.device))


def duration_text(seconds: float) -> str:
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    unit, size = next(((unit, size) for unit, size in units if seconds >= 2 * size), ("seconds", 1))
    return f"{seconds / size:.{1 if size > 60 else 0}f} {unit}"


def cost_text(trial: DryRun, recipe: Recipe) -> str:
    steps = trial.workload(recipe).steps
    return (
        f"{steps:,} steps are {steps / trial.steps_per_pass:.2f} passes over the data. In one process on this "
        f"machine, training takes about {duration_text(trial.seconds(recipe))}, with a peak memory of "
        f"{trial.peak_bytes / GIGABYTE:.1f} GB. Scoring the test data comes on top."
    )


def forecast_text(recipe: Recipe) -> str:
    """For `inspect`, which may well run on a smaller machine than training will."""
    recipe = recipe.model_copy(update={"data": recipe.data.model_copy(update={"streaming": False})})
    try:
        _refuse_too_large(recipe)
        text = cost_text(run_trial(recipe), recipe)
    except Exception as error:
        if not (isinstance(error, UsageError | RunError) or is_out_of_memory(error)):
            raise
        return f"No estimate of time or memory, since a trial step could not run here: {error}"
    uncounted = [f"training.{key}" for key in ("teacher", "extra_losses") if recipe.training.get(key)]
    return text + (f" The cost of {' and '.join(uncounted)} is not counted." if uncounted else "")


def _refuse_too_large(recipe: Recipe) -> None:
    """The system would kill the process without a word."""
    if name := recipe.model.name_or_path:
        size, free = ModelSize.of(load_config(name, recipe.model.config)), free_bytes(_arguments(recipe).device)
        if (needed := size.training_bytes(0, lora=bool(recipe.model.lora))) > free:
            raise RunError(f"it needs over {needed / GIGABYTE:.0f} GB, and {free / GIGABYTE:.0f} GB are free.")
