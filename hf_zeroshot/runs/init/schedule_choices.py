"""The method, and how the run's steps are spent."""

import math
from dataclasses import dataclass

from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.languages.directions import untrained_directions
from hf_zeroshot.runs.dry_run import DryRun, duration_text
from hf_zeroshot.runs.init.draft import Draft

_FEWEST_STEPS = 10
_LONGEST_ROUND = 100
_VALIDATIONS = 4
_VALIDATION_SHARE = 0.04
_SECONDS_BETWEEN_SAVES = 600


@dataclass(frozen=True)
class Method:
    ratio: float  # of back-translation, and of distillation; 0 where there is nothing to make pairs for
    teacher_share: float
    start: float  # the share of the run before they join
    is_new_model: bool

    @classmethod
    def of(cls, data: TrainingData, is_new_model: bool, learns_a_language: bool, can_align: bool) -> "Method":
        listed = [direction for direction in data.directions if direction not in data.joined_directions]
        untrained = len(untrained_directions(listed)) * can_align
        if is_new_model:
            return cls(float(bool(untrained)), 0.7, 0.7, True)
        # Each zero-shot direction gets as many batches as a trained one, until that would double the run.
        return cls(round(min(0.5, untrained / len(listed) / 2), 2), 0.0, 0.4 * learns_a_language, False)


def choose_method(draft: Draft, method: Method) -> None:
    if not method.ratio:
        return
    draft.choose("training.distillation_ratio", method.ratio, "untrained directions learn from the pivot's output")
    draft.choose("training.back_translation_ratio", method.ratio, "and from the same pairs reversed")
    if method.teacher_share:
        for kind in ("distillation", "back_translation"):
            reason = "the trained direction's probabilities teach more than one word does"
            draft.choose(f"training.{kind}_teacher_share", method.teacher_share, reason)
        draft.choose("training.synthetic_reuse", 2, "halves the time spent writing pairs")
    draft.choose("training.teacher_average_steps", _LONGEST_ROUND, "a running average writes them, which is steadier")


def choose_length(draft: Draft, method: Method, trial: DryRun, minutes: float | None) -> None:
    if minutes is None:
        passes, (fewest, most) = (10, (1500, 100_000)) if method.is_new_model else (2, (100, 10_000))
        steps = min(max(passes * trial.steps_per_pass, fewest), most)
        steps = max(_FEWEST_STEPS, min(steps, 10 * passes * trial.steps_per_pass))
        _spend(draft, method, trial, steps, "suits this much data; --minutes sets it by time")
        return
    steps = 1000
    # The time is nearly proportional to the steps.
    for _ in range(4):
        _spend(draft, method, trial, steps, f"fills {minutes:g} minutes, by a timed trial")
        steps = max(_FEWEST_STEPS, round(steps * 60 * minutes / trial.seconds(draft.recipe())))
    if (seconds := trial.seconds(draft.recipe())) > 1.25 * 60 * minutes:
        draft.warn(f"The shortest useful run takes about {duration_text(seconds)}, which is more than --minutes.")


def _spend(draft: Draft, method: Method, trial: DryRun, steps: int, reason: str) -> None:
    draft.choose("training.max_steps", steps, reason)
    draft.choose("training.warmup_steps", math.ceil(min(steps / 15, 1000)), "the rate rises first")
    if method.is_new_model:
        decay = {"num_decay_steps": round(steps * (1 - method.start)), "decay_type": "linear"}
        draft.choose("training.lr_scheduler_type", "warmup_stable_decay", "then it holds")
        draft.choose("training.lr_scheduler_kwargs", decay, "and falls in the last stage")
        _choose_dropout(draft, steps / trial.steps_per_pass)
    draft.choose("training.adam_beta2", 0.98, "the usual value for translation")
    if method.ratio:
        start = round(steps * method.start)
        why = "the trained directions must first learn to teach" if start else "the checkpoint can teach at once"
        draft.choose("training.synthetic_start_step", start, why)
        span = max(1, min(steps // 8, 300))
        draft.choose("training.teacher_average_steps", span, "a running average writes the pairs, which is steadier")
    if method.ratio or draft.recipe().data.retain:
        refresh = max(1, min(steps // 8, _LONGEST_ROUND))
        draft.choose("training.synthetic_refresh_steps", refresh, "steps between rounds of writing pairs")
    _choose_pauses(draft, trial, steps)


def _choose_dropout(draft: Draft, passes: float) -> None:
    dropout = 0.0 if passes < 6 else 0.1 if passes < 30 else 0.3
    reason = f"a new model, sized for the data and this machine; dropout for {passes:.0f} passes"
    draft.choose("model.config", draft.recipe().model.config | {"dropout": dropout}, reason)


def _choose_pauses(draft: Draft, trial: DryRun, steps: int) -> None:
    training = trial.rates.training * trial.workload(draft.recipe()).training(0, steps)
    saves = max(2, round(training / _SECONDS_BETWEEN_SAVES))
    draft.choose("training.save_steps", math.ceil(steps / saves), "a stopped run resumes from the last checkpoint")
    draft.choose("training.save_total_limit", 2, "older checkpoints are deleted")
    draft.choose("training.logging_steps", math.ceil(min(steps / 20, 100)), "for the report's curves")
    if trial.validation_rows:
        each = trial.rates.validating * trial.validation_rows / trial.rows_per_step
        count = min(_VALIDATIONS, int(_VALIDATION_SHARE * training / each))
        if count:
            draft.choose("training.eval_strategy", "steps", "translates the validation data as it goes")
            draft.choose("training.eval_steps", math.ceil(steps / count), "rarely enough to cost little")
        else:
            draft.choose("training.eval_strategy", "no", "validating would take too much of so short a run")
            draft.forget("training.eval_steps")
