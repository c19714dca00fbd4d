"""Turns a recipe's `training` section into `ZeroShotTrainingArguments`, with a value for each open setting."""

from dataclasses import MISSING, dataclass, fields, replace
from statistics import fmean
from typing import Any

import torch
from transformers import SchedulerType, Trainer, TrainingArguments, get_scheduler
from transformers.integrations import get_available_reporting_integrations
from transformers.training_args import OptimizerNames, trainer_log_levels

from hf_zeroshot.common.devices import on_cpu, prefer_loopback
from hf_zeroshot.common.directions import untrained_directions
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.recipe.files import checked_training, stated_keys, with_values
from hf_zeroshot.recipe.schema import Recipe
from hf_zeroshot.runs.starting_model import StartingModel
from hf_zeroshot.text.address import has_address_rule
from hf_zeroshot.training.auto import machine_facts, model_facts
from hf_zeroshot.training.defaults import Choice, DataFacts, MachineFacts, ModelFacts, choose_settings
from hf_zeroshot.training_args import ZeroShotTrainingArguments, stock_default

_TYPES = {setting.name: setting.type for setting in fields(ZeroShotTrainingArguments) if setting.init}
# Their defaults belong to transformers, which may change them, so a stored recipe spells them out.
_SPELT_OUT = (
    *("seed", "learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "max_grad_norm"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "label_smoothing_factor", "gradient_accumulation_steps"),
)


def training_settings(recipe: Recipe) -> dict[str, Any]:
    """Returns the section with its keys and types checked. Null stands for the default, and is left out."""
    return checked_training(recipe, _TYPES)


def with_every_default(recipe: Recipe) -> Recipe:
    """Returns the recipe with a value for every training key, so that a default and its spelt-out value are equal."""
    stock = {key: default for key in _TYPES if (default := stock_default(key)) is not MISSING}
    return recipe.model_copy(update={"training": stock | _with_recipe_defaults(recipe)})


def with_stock_defaults(recipe: Recipe) -> Recipe:
    """Returns the recipe with those defaults of transformers spelt out that shape every run."""
    stated = training_settings(recipe)
    keys = [*_SPELT_OUT]
    keys += [] if "max_tokens_per_batch" in stated else ["per_device_train_batch_size"]
    keys += [] if stated.get("max_steps", -1) > 0 else ["num_train_epochs"]
    defaults = {key: stock_default(key) for key in keys if key not in stated}
    return recipe.model_copy(update={"training": recipe.training | defaults})


def _with_recipe_defaults(recipe: Recipe) -> dict[str, Any]:
    settings, data = training_settings(recipe), recipe.data
    # Without use_cpu, processes on a CPU would quietly run as separate jobs.
    defaults: dict[str, Any] = {"output_dir": f"runs/{recipe.name}", "use_cpu": on_cpu(), "logging_steps": 100}
    if data.validation or any(entry.holdout and entry.holdout.validation for entry in data.train):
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
    if data.zero_shot_directions is not None:
        defaults["zero_shot_directions"] = [list(direction) for direction in data.zero_shot_directions]
    defaults |= {"retain": list(data.retain) or None, "teacher_languages": dict(recipe.model.languages) or None}
    return defaults | settings


def training_arguments(recipe: Recipe) -> ZeroShotTrainingArguments:
    """Makes the arguments, with a recipe's own defaults. This joins the other processes of a launch."""
    settings = _with_recipe_defaults(recipe)
    if settings["use_cpu"]:
        prefer_loopback()
    if recipe.data.streaming and settings.get("max_steps", -1) < 1:
        raise UsageError("A stream has no epochs. Set training.max_steps.")
    try:
        args = ZeroShotTrainingArguments(**settings)
    except (ValueError, TypeError, ImportError, FileNotFoundError) as error:
        names_a_key = str(error).partition(" ")[0] in _TYPES
        raise UsageError(f"training{'.' if names_a_key else ': '}{error}") from None
    _check_choices(args)
    # With `method`, they are tried once it has chosen them.
    if not args.method:
        _try_optimiser_and_schedule(args)
    return args


def _check_choices(args: ZeroShotTrainingArguments) -> None:
    """Looks up the names that the trainer would look up only once it is running."""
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
    """Makes both for one weight, since the trainer makes them only after the data and the model are ready."""
    # The optimisers that take target modules can't be made without the model.
    if not (args.muon or args.optim_target_modules):
        try:
            Trainer.get_optimizer_cls_and_kwargs(args, torch.nn.Module())
        except (ImportError, ValueError) as error:
            name = OptimizerNames(args.optim).value
            raise UsageError(f"Can't use training.optim={name} with its optim_args: {error}") from None
    steps = max(args.max_steps, 1)
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate)
    try:
        get_scheduler(args.lr_scheduler_type, optimiser, args.get_warmup_steps(steps), steps, args.lr_scheduler_kwargs)
    except (TypeError, ValueError) as error:
        name = SchedulerType(args.lr_scheduler_type).value
        raise UsageError(f"training.lr_scheduler_kwargs does not suit the {name} schedule: {error}") from None


# Gives a value to each setting that a recipe leaves open, by the rules of `training.defaults`.

_SAMPLED_SENTENCES = 2000
# For text that no tokenizer has seen yet.
_CHARACTERS_PER_TOKEN, _TAGS = 3.5, 2


@dataclass(frozen=True)
class Facts:
    """Holds what the rules choose from, so that `init` can ask them several times."""

    model: ModelFacts | None
    data: DataFacts
    machine: MachineFacts

    @classmethod
    def gather(
        cls,
        recipe: Recipe,
        data: TrainingData,
        start: StartingModel | None,
        args: TrainingArguments,
        minutes: float | None = None,
    ) -> "Facts":
        """Measures the model, the data and the machine. `start` is None for a new model that is not made yet."""
        model = None
        if start:
            model = model_facts(start.model, not start.family.cannot_align, bool(recipe.model.name_or_path))
            model = replace(model, size=replace(model.size, has_new_rows=bool(start.new_rows)))
        machine = machine_facts(args.device, args.world_size, minutes, start.model if start else None)
        return cls(model, _data_facts(recipe, data, start), machine)

    def resolve(self, recipe: Recipe) -> Recipe:
        """Returns the recipe as it would be trained."""
        return resolved(recipe, {key: choice.value for key, choice in self.choices(recipe).items()})

    def choices(self, recipe: Recipe) -> dict[str, Choice]:
        """Returns a value and its reason for each open setting, by recipe key."""
        return choose_settings(self.model, self.data, self.machine, given_settings(recipe))


def given_settings(recipe: Recipe) -> dict[str, Any]:
    """Returns the values that a recipe states, by keys like `training.max_steps`."""
    stated = stated_keys(recipe) | {"training": training_settings(recipe)}
    return {
        f"{section}.{key}": value
        for section in ("model", "data", "decoding", "evaluation", "training")
        for key, value in stated.get(section, {}).items()
        # `lora: null` says that every weight is to be trained. Any other null stands for the default.
        if key == "lora" or value not in (None, {})
    }


def resolved(recipe: Recipe, chosen: dict[str, object]) -> Recipe:
    """Returns the recipe with the chosen values where it states none, and without `method`, which has done its work."""
    given = given_settings(recipe)
    recipe = with_values(recipe, {key: value for key, value in chosen.items() if given.get(key) is None})
    return recipe.model_copy(update={"training": {k: v for k, v in recipe.training.items() if k != "method"}})


def _data_facts(recipe: Recipe, data: TrainingData, start: StartingModel | None) -> DataFacts:
    is_stream = recipe.data.streaming
    texts = [text for texts in data.text_by_language(_SAMPLED_SENTENCES).values() for text in texts]
    if start and not is_stream:
        lengths = data.corpus(start.family).lengths
        tokens = sum(int(part.sum()) for part in lengths) / sum(map(len, lengths))
    else:
        tokens = fmean(map(len, texts)) / _CHARACTERS_PER_TOKEN + _TAGS
    listed = [direction for direction in data.directions if direction not in data.joined_directions]
    wanted = recipe.data.zero_shot_directions
    return DataFacts(
        # A stream is too large to count, and synthetic pairs can't be drawn from it.
        examples=10**9 if is_stream else sum(len(part.rows) for part in data.pairs),
        tokens_per_example=tokens,
        trained_directions=len(listed),
        untrained_directions=0 if is_stream else len(untrained_directions(listed) if wanted is None else wanted),
        has_new_language=bool(recipe.model.new_languages),
        has_address_rule=not is_stream and any(has_address_rule(target) for _, target in listed),
        characters=len(set().union(*texts)),
    )
