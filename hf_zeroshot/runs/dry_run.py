"""Times each stage of a recipe for a moment, and multiplies to say what its whole run will cost."""

import gc
import logging
import math
import secrets
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from transformers import PrinterCallback, TrainerCallback, TrainerState

from hf_zeroshot.common.devices import peak_bytes
from hf_zeroshot.common.errors import RunError, UsageError, is_out_of_memory
from hf_zeroshot.common.progress import progress_bar
from hf_zeroshot.data.pairs import evenly_spaced
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.decoding.text_translator import TextTranslator
from hf_zeroshot.evaluation.results import plan_outputs
from hf_zeroshot.models.families import has_pretrained_encoder
from hf_zeroshot.models.loading import load_config
from hf_zeroshot.models.memory import GIGABYTE, ModelSize
from hf_zeroshot.recipe.files import with_values
from hf_zeroshot.recipe.schema import SCORED_SPLITS, Recipe
from hf_zeroshot.runs.arguments import Facts, given_settings, training_arguments
from hf_zeroshot.runs.starting_model import is_made_to_measure, starting_model
from hf_zeroshot.runs.train import TrainingJob
from hf_zeroshot.synthetic.kinds import kinds_of
from hf_zeroshot.training.auto import machine_facts
from hf_zeroshot.training.defaults import MachineFacts, ModelFacts
from hf_zeroshot.training_args import SYNTHETIC_RATIOS, ZeroShotTrainingArguments

# A stage is timed for this long or for so many steps.
_STAGE_SECONDS, _MOST_STEPS = 4.0, 12
# With so many weights in its layers, a model's steps on a CPU are too slow to spend one on warming up.
_SLOW_WEIGHTS = 30_000_000
# Enough for a batch that keeps a processor, or a GPU, busy.
_CPU_SENTENCES, _GPU_SENTENCES = 32, 256
# Starting Python, saving the model and drawing the report.
_FIXED_SECONDS = 25
# Finding the language of one translation and of its reference, and its scores. No GPU makes that faster.
_JUDGING_SECONDS = 0.003
# A teacher's pass has no gradients, and so takes this fraction of a step.
_TEACHER_FRACTION = 1 / 3
# These would reach beyond this process, run the user's code, or need checkpoints.
_LEFT_OUT = (
    *("push_to_hub", "report_to", "fsdp", "fsdp_config", "extra_losses", "teacher", "continue_from"),
    *("resume_from_checkpoint", "average_checkpoints", "load_best_model_at_end", "metric_for_best_model"),
)
# A zero-shot direction is translated once directly, and in two steps through the pivot.
_ZERO_SHOT_TRANSLATIONS = 3


@dataclass(frozen=True)
class DryRun:
    """Multiplies timings in seconds, for resolved recipes that differ only in schedule and in what they score."""

    data: TrainingData
    steps_per_epoch: int
    setup: float  # reading the data and making the model
    step: float  # of real pairs alone
    aligned_step: float  # from `alignment_start_step` on
    reading: float  # what a step takes more while a frozen encoder's states for its rows are not in the cache
    rereading: float  # the same in the second stage, if that leaves fewer layers frozen
    greedy: float  # translating one sentence, as validation and synthetic pairs do
    search: float  # the same with the recipe's beams
    judging: float = 0.0  # scoring one translation

    @cached_property
    def rows_per_step(self) -> float:
        """Counts the real pairs of an average step."""
        return sum(len(part.rows) for part in self.data.pairs) / self.steps_per_epoch

    @cached_property
    def _reading_steps(self) -> float:
        """Counts the steps that it takes to read each distinct source once."""
        parts = [*self.data.pairs, *self.data.monolingual]
        hashes = [part.stored.hashes(part.direction[0])[part.rows] for part in parts]
        return len(np.unique(np.concatenate(hashes))) / self.rows_per_step

    @cached_property
    def _scored(self) -> dict[str, list[tuple[int, bool]]]:
        """Gives the size of each test set of a split, and whether it also goes through the pivot.

        A zero-shot direction is translated even where it has no references.
        """
        data = self.data
        wanted, joined = data.wanted_directions(data.directions), data.joined_directions
        return {
            split: [
                (len(output.test_set.sources), output.kind != "supervised")
                for output in plan_outputs(data.entries.test_sets(split), data.directions, wanted, joined)
                if output.kind != "pivot"
            ]
            for split in SCORED_SPLITS
        }

    def steps(self, recipe: Recipe) -> int:
        """Counts the run's steps."""
        args = _arguments(recipe)
        return args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * self.steps_per_epoch)

    def training_seconds(self, recipe: Recipe) -> float:
        """Estimates the time of training, with its validation."""
        args, steps = _arguments(recipe), self.steps(recipe)
        aligned = max(0, steps - args.alignment_start_step)
        seconds = (steps - aligned) * self.step + aligned * self.aligned_step
        seconds += self.reading * min(self._reading_steps, steps) + self.rereading * min(self._reading_steps, aligned)
        # A model that is barely trained writes nonsense, which is dropped, so synthetic pairs can't be timed here.
        generated: dict[str, float] = defaultdict(float)
        for kind in kinds_of(args):
            batches = kind.batches_in(0, steps, steps)
            seconds += batches * self.step * (1 + _TEACHER_FRACTION if kind.soft_target_weight else 1)
            if kind.generates:
                # The kinds of one pool share their translations.
                generated[kind.pool] = max(generated[kind.pool], batches / args.synthetic_reuse)
            else:
                seconds += batches * kind.new_source_fraction * self.reading
        seconds += sum(generated.values()) * (self.rows_per_step * self.greedy + self.reading)
        if args.eval_strategy != "no":
            every = self.steps_per_epoch if args.eval_strategy == "epoch" else args.eval_steps
            seconds += math.ceil(1 / every if every < 1 else steps / every) * self.validation_seconds(recipe)
        return seconds

    def validation_seconds(self, recipe: Recipe) -> float:
        """Estimates the time of validating once during training."""
        most = recipe.evaluation.validation_sentences
        rows = sum(min(most, size) for size, _ in self._scored["validation"])
        # The pass for the loss takes no longer than translating.
        return rows * (2 * self.greedy + self.judging)

    def scoring_seconds(self, recipe: Recipe) -> float:
        """Estimates the time of scoring: the test data, and the validation data that chooses each direction's route."""
        settings, count = recipe.evaluation, 0
        for size, is_pivoted in self._scored["test"]:
            translations = _ZERO_SHOT_TRANSLATIONS if is_pivoted else 1
            count += min(size, settings.max_sentences or size) * translations * (2 if settings.baseline else 1)
        for size, is_pivoted in self._scored["validation"]:
            if is_pivoted:
                sentences = min(size, settings.max_sentences or size, settings.validation_sentences)
                count += sentences * _ZERO_SHOT_TRANSLATIONS
        return count * (self.search + self.judging)

    def seconds(self, recipe: Recipe) -> float:
        """Estimates the time of the whole command."""
        return self.setup + _FIXED_SECONDS + self.training_seconds(recipe) + self.scoring_seconds(recipe)

    def cost_text(self, recipe: Recipe) -> str:
        """Says how long the run takes, how much of the data it sees, and how much memory it needs."""
        steps, training, scoring = self.steps(recipe), self.training_seconds(recipe), self.scoring_seconds(recipe)
        epochs = steps / self.steps_per_epoch
        seen = f"{100 * epochs:.2g}% of the data" if epochs < 0.99 else f"the data {epochs:,.1f} times"
        parts = f"{duration_text(training)} for training"
        if scoring:
            parts += f" and {duration_text(scoring)} for scoring"
        return (
            f"The run's {steps:,} steps see {seen}. In one process, with this machine to itself, it takes about "
            f"{duration_text(self.seconds(recipe))}, of which {parts}. "
            f"Its peak memory is {peak_bytes(_arguments(recipe).device) / GIGABYTE:.1f} GB."
        )


def _clock(device: torch.device) -> Callable[[], float]:
    """Returns a clock that starts now. On a CPU it leaves out the time that other programs take, where it can tell."""
    wall, processor = time.monotonic(), time.process_time()

    def elapsed() -> float:
        if device.type == "cpu":
            return min(time.monotonic() - wall, time.process_time() - processor)
        torch.ones(1, device=device).item()  # waits for the device
        return time.monotonic() - wall

    return elapsed


class _Timed(Exception):
    """Ends training at once, without the checks that follow a last step."""


class _StepTimer(TrainerCallback):
    """Times the steps after the first few, and ends training once it has seen enough of them."""

    def __init__(self, skipped: int, most: int) -> None:
        self._skipped, self._most = skipped, most

    def on_step_begin(self, args: ZeroShotTrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if state.global_step == 0:
            self._clock = _clock(args.device)

    def on_step_end(self, args: ZeroShotTrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if state.global_step <= self._skipped:
            self._clock = _clock(args.device)
        else:
            self.steps, self.seconds = state.global_step - self._skipped, self._clock()
            if self.steps == self._most or self.seconds > _STAGE_SECONDS:
                raise _Timed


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


def time_stages(recipe: Recipe, data: TrainingData) -> DryRun:
    """Trains each stage of a resolved recipe for a moment, in one process, translates a little, and keeps nothing."""
    args = _arguments(recipe)
    with tempfile.TemporaryDirectory() as scratch, only_errors_logged(), progress_bar("Timing a few steps"):
        clock = _clock(args.device)
        job = _short_job(recipe, data, scratch, alignment_start_step=_MOST_STEPS + 1)
        setup = clock()
        job.trainer.data_module.with_arguments(args).refuse_idle_terms()
        step, reading = _step_seconds(job)
        greedy, search = _sentence_seconds(job)
        batches = len(cast(Sized, job.trainer.get_train_dataloader()))
        stays_frozen = job.trainer.data_module.has_frozen_encoder
        del job
        gc.collect()
        aligned_step, rereading = step, 0.0
        if args.active_terms or args.alignment_start_step:
            aligned_step, rereading = _step_seconds(_short_job(recipe, data, scratch, alignment_start_step=0))
    steps_per_epoch = math.ceil(batches / args.gradient_accumulation_steps)
    rereading = 0.0 if stays_frozen else rereading
    return DryRun(
        data, steps_per_epoch, setup, step, aligned_step, reading, rereading, greedy, search, _JUDGING_SECONDS
    )


def _short_job(recipe: Recipe, data: TrainingData, scratch: str, alignment_start_step: int) -> TrainingJob:
    short = _alone(
        recipe,
        **dict.fromkeys(SYNTHETIC_RATIOS, 0),
        retain=None,
        alignment_start_step=alignment_start_step,
        data_seed=secrets.randbits(31),  # The states of the last dry run's rows are in the cache.
        output_dir=scratch,
        max_steps=_MOST_STEPS + 2,
        warmup_steps=1000,  # so that the weights hardly move
        lr_scheduler_type="linear",
        lr_scheduler_kwargs=None,
        save_strategy="no",
        eval_strategy="no",
        eval_on_start=False,
        disable_tqdm=True,
    )
    short = with_values(short, {"data.retain": [], "evaluation.baseline": False, "evaluation.extra_metrics": {}})
    job = TrainingJob(short, training_arguments(short), data=data, is_dry_run=True)
    job.trainer.remove_callback(PrinterCallback)
    return job


def _is_slow(job: TrainingJob) -> bool:
    size = ModelSize.of(job.model.config)
    return job.args.device.type == "cpu" and size.weights - size.embedding_weights > _SLOW_WEIGHTS


def _step_seconds(job: TrainingJob) -> tuple[float, float]:
    """Times a step, and what it takes more in the first epoch, which lacks a frozen encoder's states in the cache."""
    steps, means = _MOST_STEPS, []
    for _ in range(2 if has_pretrained_encoder(job.model.config) else 1):
        job.trainer.add_callback(timer := _StepTimer(skipped=0 if _is_slow(job) else 1, most=steps))
        with suppress(_Timed):
            job.trainer.train()
        job.trainer.remove_callback(timer)
        steps = timer.steps
        means.append(timer.seconds / steps)
    return means[-1], max(0.0, means[0] - means[-1])


def _sentence_seconds(job: TrainingJob) -> tuple[float, float]:
    """Times greedy search and the recipe's search, each for one sentence of a batch."""
    device, part = job.args.device, max(job.data.pairs, key=lambda part: len(part.rows))
    count = _GPU_SENTENCES if device.type != "cpu" else _CPU_SENTENCES // 2 if _is_slow(job) else _CPU_SENTENCES
    sources = part.stored.sentences(part.direction[0], evenly_spaced(part.rows, min(len(part.rows), count)))
    # The limit makes a model that can't translate yet stop about where it later will.
    tokens = round(np.concatenate(job.data.corpus(job.family).lengths).mean())
    translator = TextTranslator(ModelEngine(job.model.eval(), job.family))
    translate = partial(translator.translate_checked, via=(), retries=False)
    # The first call loads what the checks need.
    translate(sources[:1], *part.direction, beams=1, max_new_tokens=2)

    def seconds(sentences: list[str], beams: int | None) -> float:
        clock = _clock(device)
        translate(sentences, *part.direction, beams=beams, max_new_tokens=tokens)
        return clock() / len(sentences)

    # The beams fill a batch with fewer sentences.
    return seconds(sources, 1), seconds(sources[::2], job.recipe.decoding.beams)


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
        data = TrainingData(recipe, strict=False)
        recipe = measure(recipe, data).resolve(recipe)
        text = time_stages(recipe, data).cost_text(recipe)
    except Exception as error:
        if not (isinstance(error, UsageError | RunError) or is_out_of_memory(error)):
            raise
        return f"No estimate of time or memory, since a step could not run here: {error}"
    return text + (f" The cost of {' and '.join(uncounted)} is not counted." if uncounted else "")


def measure(recipe: Recipe, data: TrainingData, minutes: float | None = None) -> Facts:
    """Gathers the facts that settings are chosen from, and refuses a checkpoint that can't be trained here."""
    args = _arguments(recipe)
    name = None if is_made_to_measure(recipe) else recipe.model.name_or_path
    if name:
        # Before it is loaded too, since the system would kill the process without a word.
        size = ModelSize.of(load_config(name, recipe.model.config))
        smallest = size.with_vocabulary(0) if recipe.model.trim_vocabulary else size
        refuse_too_large(smallest, machine_facts(args.device), {"model.lora": True})
    with only_errors_logged():
        facts = Facts.gather(recipe, data, starting_model(recipe, data, None) if name else None, args, minutes)
    if isinstance(facts.model, ModelFacts):
        refuse_too_large(facts.model.size, facts.machine, given_settings(facts.resolve(recipe)))
    return facts


def refuse_too_large(size: ModelSize, machine: MachineFacts, settings: Mapping[str, Any]) -> None:
    """Refuses a model that would not fit the free memory with these settings."""
    if (needed := size.training_bytes(settings, machine.device)) > machine.free_bytes:
        raise UsageError(
            f"{'Even with LoRA, this' if settings.get('model.lora') else 'This'} model needs at least "
            f"{needed / GIGABYTE:.1f} GB to train, and {machine.free_bytes / GIGABYTE:.1f} GB are free. "
            "Choose a smaller model, or do this on the machine that will train."
        )
