"""A recipe's `training` section as `ZeroShotTrainingArguments`."""

from dataclasses import fields
from typing import Any

from pydantic import TypeAdapter, ValidationError

from hf_zeroshot.errors import UsageError, did_you_mean
from hf_zeroshot.recipe import Recipe
from hf_zeroshot.training_args import ZeroShotTrainingArguments
from hf_zeroshot.workflows.processes import on_cpu, prefer_loopback

_SIMPLE_TYPES = [form for kind in (int, float, bool) for form in (kind, kind | None)]


def training_settings(recipe: Recipe) -> dict[str, Any]:
    """The section with its keys and simple values checked. Null stands for the default."""
    known: dict[str, Any] = {
        setting.name: setting.type for setting in fields(ZeroShotTrainingArguments) if setting.init
    }
    settings = {}
    for key, value in recipe.training.items():
        if key not in known:
            raise UsageError(f"training: unknown key '{key}'.{did_you_mean(key, known, cutoff=0)}")
        if value is None:
            continue
        # Several floats mean steps when whole and a share of the run when not, so a whole number stays one.
        if known[key] in _SIMPLE_TYPES and not (type(value) is int and known[key] in (float, float | None)):
            try:
                value = TypeAdapter(known[key]).validate_python(value)
            except ValidationError as error:
                raise UsageError(f"training.{key} is {value!r}. {error.errors()[0]['msg']}.") from None
        settings[key] = str(value) if known[key] in (str, str | None) else value
    return settings


def training_arguments(recipe: Recipe) -> ZeroShotTrainingArguments:
    settings = training_settings(recipe)
    # Without use_cpu, processes on a CPU would quietly run as separate jobs.
    defaults: dict[str, Any] = {"output_dir": f"runs/{recipe.name}", "use_cpu": on_cpu(), "logging_steps": 100}
    if recipe.data.validation or any(entry.holdout and entry.holdout.validation for entry in recipe.data.train):
        saves_by_epoch = settings.get("save_strategy") == "epoch" and "eval_steps" not in settings
        defaults |= {
            "eval_strategy": "epoch" if saves_by_epoch else "steps",
            "eval_steps": settings.get("save_steps", 500),
        }
    elif settings.get("load_best_model_at_end") or settings.get("eval_strategy", "no") != "no":
        raise UsageError(
            "Validating during training needs validation data. List it in data.validation, or use holdout."
        )
    if settings.get("load_best_model_at_end"):
        defaults["metric_for_best_model"] = "bleu"
    if recipe.data.zero_shot_directions is not None:
        defaults["zero_shot_directions"] = [list(direction) for direction in recipe.data.zero_shot_directions]
    settings = defaults | settings
    if settings["use_cpu"]:
        prefer_loopback()
    if recipe.data.streaming and settings.get("max_steps", -1) < 1:
        raise UsageError("A stream has no epochs. Set training.max_steps.")
    for key in ("per_device_train_batch_size", "gradient_accumulation_steps", "max_steps"):
        if settings.get(key) == 0:
            raise UsageError(f"training.{key} is 0. It must be at least 1.")
    try:
        return ZeroShotTrainingArguments(**settings)
    except (ValueError, TypeError) as error:
        raise UsageError(f"training: {error}") from None
