"""A recipe's `training` section as `ZeroShotTrainingArguments`."""

import math
from dataclasses import fields
from typing import Any, get_args

import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError
from transformers import Trainer, get_scheduler
from transformers.integrations import get_available_reporting_integrations
from transformers.training_args import trainer_log_levels

from hf_zeroshot.recipe import Recipe
from hf_zeroshot.runtime.errors import UsageError, did_you_mean
from hf_zeroshot.runtime.processes import on_cpu, prefer_loopback
from hf_zeroshot.training_args import ZeroShotTrainingArguments

# Every other number must be 0 or more.
_MAY_BE_NEGATIVE = ("local_rank", "max_grad_norm")
_AT_LEAST_ONE = (
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps", "max_steps"),
    *("eval_accumulation_steps", "generation_max_length", "generation_num_beams", "dataloader_prefetch_factor"),
    *("torch_empty_cache_steps", "ddp_timeout", "ddp_bucket_cap_mb"),
)
_BELOW = {"adam_beta1": 1, "adam_beta2": 1, "label_smoothing_factor": 1, "seed": 2**32, "data_seed": 2**32}


def training_settings(recipe: Recipe) -> dict[str, Any]:
    """The section with its keys, types and ranges checked. Null stands for the default."""
    known = {setting.name: setting.type for setting in fields(ZeroShotTrainingArguments) if setting.init}
    settings: dict[str, Any] = {}
    for key, value in recipe.training.items():
        if key not in known:
            raise UsageError(f"training: unknown key '{key}'.{did_you_mean(key, known, cutoff=0)}")
        # Resuming from the run's own last checkpoint is what `train` does anyway.
        if value is None or (key == "resume_from_checkpoint" and str(value).lower() in ("true", "false")):
            continue
        settings[key] = _typed(key, value, known[key])
        if type(settings[key]) in (int, float) and (key, settings[key]) != ("max_steps", -1):
            _check_range(key, settings[key])
    if settings.get("num_train_epochs") == 0 and settings.get("max_steps", -1) < 1:
        raise UsageError("training.num_train_epochs is 0. Raise it, or set training.max_steps.")
    return settings


def _typed(key: str, value: object, annotation: Any) -> object:
    kinds = set(get_args(annotation) or [annotation]) - {type(None)}
    if isinstance(value, bool) and kinds <= {int, float}:
        raise UsageError(f"training.{key} is {str(value).lower()}. It must be a number.")
    # Several floats mean steps when whole and a share of the run when not, so a whole number stays one.
    if type(value) is int and kinds == {float}:
        return value
    if kinds == {str} and not isinstance(value, list | dict):
        return str(value)
    # Transformers takes more forms than it declares for these, and checks them itself.
    if key in ("fsdp", "debug", "parallelism_config", "generation_config"):
        return value
    try:
        return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True)).validate_python(value)
    except ValidationError as error:
        raise UsageError(f"training.{key} is {value!r}. {error.errors()[0]['msg']}.") from None


def _check_range(key: str, value: float) -> None:
    if not -math.inf < value < math.inf:
        rule = "a finite number"
    elif key in _AT_LEAST_ONE and value < 1:
        rule = "at least 1"
    elif value < 0 and key not in _MAY_BE_NEGATIVE:
        rule = "0 or more"
    elif value >= _BELOW.get(key, 2**63):
        rule = f"below {_BELOW.get(key, 2**63):,}"
    else:
        return
    raise UsageError(f"training.{key} is {value}. It must be {rule}.")


def training_arguments(recipe: Recipe) -> ZeroShotTrainingArguments:
    """The checked section with a recipe's defaults. Making them joins the other processes of a launch."""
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
    try:
        args = ZeroShotTrainingArguments(**settings)
    except (ValueError, TypeError, ImportError, FileNotFoundError) as error:
        raise UsageError(f"training: {error}") from None
    _check_choices(args)
    _try_optimiser_and_schedule(args)
    return args


def _check_choices(args: ZeroShotTrainingArguments) -> None:
    """The trainer looks these names up only once it is running."""
    choices = {key: list(trainer_log_levels) for key in ("log_level", "log_level_replica")}
    if args.report_to:
        choices["report_to"] = ["none", *get_available_reporting_integrations()]
    if args.torch_compile_backend:
        choices["torch_compile_backend"] = torch.compiler.list_backends(exclude_tags=())
    for key, known in choices.items():
        value = getattr(args, key)
        for name in value if isinstance(value, list) else [value]:
            if name not in known:
                raise UsageError(
                    f"training.{key} is '{name}', which is not available. Choose from: {', '.join(known)}."
                )


def _try_optimiser_and_schedule(args: ZeroShotTrainingArguments) -> None:
    """On one weight, since the trainer makes them only after the data and the model are ready."""
    # The optimisers that take target modules can't be made without the model.
    if not (args.muon or args.optim_target_modules):
        try:
            Trainer.get_optimizer_cls_and_kwargs(args, torch.nn.Module())
        except (ImportError, ValueError) as error:
            raise UsageError(f"Can't use training.optim={args.optim.value} with its optim_args: {error}") from None
    steps = max(args.max_steps, 1)
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate)
    try:
        get_scheduler(args.lr_scheduler_type, optimiser, args.get_warmup_steps(steps), steps, args.lr_scheduler_kwargs)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"training.lr_scheduler_kwargs does not suit the {args.lr_scheduler_type.value} schedule: {error}"
        ) from None
