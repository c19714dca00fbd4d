"""Fits a run's length, its validation and its scoring to the time that there is."""

import math

from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.recipe.files import with_values
from hf_zeroshot.recipe.schema import Recipe
from hf_zeroshot.runs.dry_run import DryRun, duration_text
from hf_zeroshot.runs.init.draft import Draft
from hf_zeroshot.runs.resolution import Facts

_FEWEST_STEPS = 10
_MOST_VALIDATIONS = 4
_VALIDATION_FRACTION = 0.04
# Fewer real examples than these teach a checkpoint, or a new model, nothing that scores would show.
_FEWEST_TO_FINE_TUNE, _FEWEST_FOR_A_NEW_MODEL = 500, 20_000
_FEWEST_SCORED_SENTENCES = 100
# Scoring that takes no longer than this is never cut short.
_QUICK_SCORING_SECONDS = 120


def choose_schedule(draft: Draft, facts: Facts, dry_run: DryRun, data: TrainingData) -> None:
    """Chooses the steps that fill `--minutes`, if that is given, and then how much to validate and score."""
    minutes, recipe = facts.machine.minutes, draft.recipe()
    if minutes is not None:
        steps = 1000
        # The time is nearly proportional to the steps.
        for _ in range(4):
            tried = with_values(recipe, {"training.max_steps": steps})
            validation = _validation(facts.resolve(tried), dry_run)
            tried = with_values(tried, {key: value for key, value, _ in validation})
            steps = max(_FEWEST_STEPS, round(steps * 60 * minutes / dry_run.training_seconds(facts.resolve(tried))))
        draft.choose("training.max_steps", steps, f"fills {minutes:g} minutes, by a few timed steps")
    for choice in _validation(facts.resolve(draft.recipe()), dry_run):
        draft.choose(*choice)
    recipe = facts.resolve(draft.recipe())
    _limit_scoring(draft, recipe, dry_run, data)
    if minutes is not None:
        _warn_of_small_budget(draft, recipe, dry_run, minutes)


def _validation(recipe: Recipe, dry_run: DryRun) -> list[tuple[str, object, str]]:
    """Returns the keys, values and reasons that keep validation to a small part of the run."""
    if not dry_run.validation_rows:
        return []
    workload = dry_run.workload(recipe)
    training = dry_run.rates.training * workload.training(0, workload.steps)
    each = dry_run.rates.validating * dry_run.validation_rows / dry_run.rows_per_step
    if count := min(_MOST_VALIDATIONS, int(_VALIDATION_FRACTION * training / each)):
        return [("training.eval_steps", math.ceil(workload.steps / count), "validates rarely enough to cost little")]
    return [("training.eval_strategy", "no", "validating would take too much of so short a run")]


def _limit_scoring(draft: Draft, recipe: Recipe, dry_run: DryRun, data: TrainingData) -> None:
    """Caps the test sentences of each direction where scoring all of them would take longer than training."""
    allowed = max(dry_run.training_seconds(recipe), _QUICK_SCORING_SECONDS)
    whole = dry_run.scoring_seconds(recipe, data)
    for most in (2000, 1000, 500, 200, _FEWEST_SCORED_SENTENCES):
        capped = dry_run.scoring_seconds(with_values(recipe, {"evaluation.max_sentences": most}), data)
        if whole > allowed and capped < whole and (capped <= allowed or most == _FEWEST_SCORED_SENTENCES):
            reason = f"for each direction; scoring all would take {duration_text(whole)}"
            return draft.choose("evaluation.max_sentences", most, reason)
    return None


def _warn_of_small_budget(draft: Draft, recipe: Recipe, dry_run: DryRun, minutes: float) -> None:
    seconds, steps = dry_run.training_seconds(recipe), recipe.training["max_steps"]
    seen = steps * dry_run.rows_per_step
    needed = _FEWEST_TO_FINE_TUNE if recipe.model.name_or_path else _FEWEST_FOR_A_NEW_MODEL
    if seen < needed:
        draft.warn(
            f"--minutes {minutes:g} is too little to learn anything: the run sees only {seen:,.0f} examples. "
            f"Give it at least {math.ceil(seconds * needed / seen / 60)} minutes, and many more for a useful model."
        )
    elif seconds > 1.25 * 60 * minutes:
        draft.warn(f"The shortest run takes about {duration_text(seconds)}, which is more than --minutes.")
