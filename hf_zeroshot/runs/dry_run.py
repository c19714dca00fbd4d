"""Times a few steps of a recipe, to say what its whole run will cost."""

import gc
import logging
import math
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from transformers import PrinterCallback, TrainerCallback, TrainerControl

from hf_zeroshot.common.devices import peak_bytes
from hf_zeroshot.common.errors import RunError, UsageError, is_out_of_memory
from hf_zeroshot.common.progress import progress_bar
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.models.loading import load_config
from hf_zeroshot.models.memory import GIGABYTE, ModelSize
from hf_zeroshot.recipe.files import with_values
from hf_zeroshot.recipe.schema import Recipe
from hf_zeroshot.runs.arguments import Facts, given_settings, training_arguments
from hf_zeroshot.runs.starting_model import starting_model
from hf_zeroshot.runs.train import TrainingJob
from hf_zeroshot.training.auto import machine_facts
from hf_zeroshot.training.callbacks import Rates, Workload
from hf_zeroshot.training.defaults import MachineFacts, needed_bytes
from hf_zeroshot.training_args import SYNTHETIC_RATIOS, ZeroShotTrainingArguments

_SECONDS = 15
_FEWEST_STEPS = 4
_MOST_STEPS = 64
# Long enough for its pairs to be generated in batches of a real size. The marks thin out when the first round ends.
_ROUND_STEPS = 16
# These would reach beyond this process, run the user's code, or need checkpoints.
_LEFT_OUT = (
    *("push_to_hub", "report_to", "fsdp", "fsdp_config", "extra_losses", "teacher", "continue_from"),
    *("resume_from_checkpoint", "average_checkpoints", "load_best_model_at_end", "metric_for_best_model"),
)
# A zero-shot direction is translated once directly, and in two steps through the pivot.
_ZERO_SHOT_TRANSLATIONS = 3
# What each beam after the first adds to the time of a greedy search.
_FURTHER_BEAM = 0.3


@dataclass(frozen=True)
class DryRun:
    """Holds what the timed steps showed. Its methods take resolved recipes that differ only in their schedules."""

    rates: Rates
    rows_per_step: float
    steps_per_epoch: int
    validation_rows: int
    peak_bytes: int
    beams: int

    def workload(self, recipe: Recipe) -> Workload:
        """Counts the work of training the recipe."""
        args = _arguments(recipe)
        steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * self.steps_per_epoch)
        return Workload(args, steps, self.rows_per_step, self.steps_per_epoch, self.validation_rows)

    def training_seconds(self, recipe: Recipe) -> float:
        """Estimates the time of training, with its validation."""
        return self.rates.seconds(self.workload(recipe))

    def scoring_seconds(self, recipe: Recipe, data: TrainingData) -> float:
        """Estimates the time of scoring the starting checkpoint and the trained model."""
        greedy = self.rates.validating / self.rows_per_step * _sentences_to_score(recipe, data)
        return greedy * (1 + _FURTHER_BEAM * (self.beams - 1))

    def cost_text(self, recipe: Recipe, data: TrainingData) -> str:
        """Says how long the run takes, how much of the data it sees, and how much memory it needs."""
        steps, scoring = self.workload(recipe).steps, self.scoring_seconds(recipe, data)
        epochs = steps / self.steps_per_epoch
        seen = f"{100 * epochs:.2g}% of the data" if epochs < 0.99 else f"the data {epochs:,.1f} times"
        return (
            f"The run's {steps:,} steps see {seen}. In one process on this machine, training takes about "
            f"{duration_text(self.training_seconds(recipe))}"
            + (f" and scoring about {duration_text(scoring)}" if scoring else "")
            + f", with a peak memory of {self.peak_bytes / GIGABYTE:.1f} GB."
        )


def _sentences_to_score(recipe: Recipe, data: TrainingData) -> int:
    """Counts the translations of the test data, and those of the validation data that choose each direction's route."""
    trained, most = set(data.directions) - set(data.joined_directions), recipe.evaluation.max_sentences
    count = 0
    for test_set in data.entries.test_sets("test"):
        translations = 1 if test_set.direction in trained else _ZERO_SHOT_TRANSLATIONS
        count += len(test_set.sources[:most]) * translations * (2 if recipe.evaluation.baseline else 1)
    for test_set in data.entries.test_sets("validation"):
        if test_set.direction not in trained:
            count += len(test_set.sources[:most][: recipe.evaluation.validation_sentences]) * _ZERO_SHOT_TRANSLATIONS
    return count


class _Stopwatch(TrainerCallback):
    """Stops training once enough steps have been timed."""

    def __init__(self) -> None:
        self._step_ends: list[float] = []

    def on_step_end(self, args: object, state: object, control: TrainerControl, **_: object) -> None:
        ends = self._step_ends
        ends.append(time.monotonic())
        control.should_training_stop |= len(ends) >= _FEWEST_STEPS and ends[-1] - ends[0] > _SECONDS


def _alone(recipe: Recipe, **changes: object) -> Recipe:
    values = dict.fromkeys(_LEFT_OUT) | changes
    return with_values(recipe, {f"training.{key}": value for key, value in values.items()})


def _arguments(recipe: Recipe) -> ZeroShotTrainingArguments:
    return training_arguments(_alone(recipe))


@contextmanager
def only_errors_logged() -> Iterator[None]:
    """Silences the package's log, where it would be about a dry run or repeat what has been said."""
    logger = logging.getLogger("hf_zeroshot")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def time_steps(recipe: Recipe, data: TrainingData) -> DryRun:
    """Trains the last stage of a resolved recipe for some seconds, in one process, and keeps nothing."""
    changes: dict[str, object] = {"max_steps": _MOST_STEPS, "warmup_steps": _MOST_STEPS, "disable_tqdm": True}
    changes |= {"lr_scheduler_type": "linear", "lr_scheduler_kwargs": None, "save_strategy": "no"}
    changes |= {"eval_strategy": "no", "eval_on_start": False, "logging_strategy": "steps", "logging_steps": 1}
    changes |= {"alignment_start_step": 0, "synthetic_start_step": 0, "synthetic_refresh_steps": _ROUND_STEPS}
    if recipe.model.name_or_path is None:
        # A new model generates nonsense up to its length limit, which says nothing of what generating will cost.
        changes |= dict.fromkeys(SYNTHETIC_RATIOS, 0)
    with tempfile.TemporaryDirectory() as scratch, only_errors_logged(), progress_bar("Timing a few steps"):
        short = _alone(recipe, **changes, output_dir=scratch)
        job = TrainingJob(short, training_arguments(short), data=data)
        trainer, beams = job.trainer, job.recipe.decoding.beams or 1
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(_Stopwatch())
        trainer.train()
    rates, tried = trainer.throughput.rates(), trainer.throughput.workload
    assert rates is not None
    # A kind whose rows were all filtered out cost nothing here, and will once the model has learnt more.
    logged = {name for entry in trainer.state.log_history for name in entry}
    args = tried.args
    idle: dict[str, Any] = {f"{kind}_ratio": 0.0 for kind in args.synthetic_ratios if f"{kind}_loss" not in logged}
    done = replace(tried, args=replace(args, **idle))
    rates = replace(rates, training=rates.training * tried.training(0, 1) / done.training(0, 1))
    del job, trainer
    gc.collect()
    return DryRun(
        rates, tried.rows_per_step, tried.steps_per_epoch, tried.validation_rows, peak_bytes(args.device), beams
    )


def duration_text(seconds: float) -> str:
    """Rounds a duration to the unit that suits it."""
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    unit, size = next(((unit, size) for unit, size in units if seconds >= 2 * size), ("seconds", 1))
    return f"{seconds / size:.{1 if size > 60 else 0}f} {unit}"


def forecast_text(recipe: Recipe) -> str:
    """Says what the recipe's run will cost, or why that can't be told: `inspect` may well run on a smaller machine."""
    uncounted = [f"training.{key}" for key in ("teacher", "extra_losses") if recipe.training.get(key)]
    recipe = with_values(recipe, {"data.streaming": False})
    try:
        data = TrainingData(recipe)
        recipe = measure(recipe, data).resolve(recipe)
        text = time_steps(recipe, data).cost_text(recipe, data)
    except Exception as error:
        if not (isinstance(error, UsageError | RunError) or is_out_of_memory(error)):
            raise
        return f"No estimate of time or memory, since a step could not run here: {error}"
    return text + (f" The cost of {' and '.join(uncounted)} is not counted." if uncounted else "")


def measure(recipe: Recipe, data: TrainingData, minutes: float | None = None) -> Facts:
    """Gathers the facts that settings are chosen from, and refuses a checkpoint that can't be trained here."""
    args = _arguments(recipe)
    if name := recipe.model.name_or_path:
        # Before it is loaded too, since the system would kill the process without a word.
        size = ModelSize.of(load_config(name, recipe.model.config))
        smallest = size.with_vocabulary(0) if recipe.model.trim_vocabulary else size
        refuse_too_large(smallest, machine_facts(args.device), {"model.lora": True})
    with only_errors_logged():
        facts = Facts.gather(recipe, data, starting_model(recipe, data, None) if name else None, args, minutes)
    if facts.model:
        refuse_too_large(facts.model.size, facts.machine, given_settings(facts.resolve(recipe)))
    return facts


def refuse_too_large(size: ModelSize, machine: MachineFacts, settings: Mapping[str, Any]) -> None:
    """Refuses a model that would not fit the free memory with these settings."""
    if (needed := needed_bytes(size, machine, settings)) > machine.free_bytes:
        raise UsageError(
            f"{'Even with LoRA, this' if settings.get('model.lora') else 'This'} model needs at least "
            f"{needed / GIGABYTE:.1f} GB to train, and {machine.free_bytes / GIGABYTE:.1f} GB are free. "
            "Choose a smaller model, or do this on the machine that will train."
        )
