"""Turns a recipe's `training` section into `ZeroShotTrainingArguments`, with a value for each open setting."""

from dataclasses import MISSING, dataclass
from typing import Any

import torch
from transformers import SchedulerType, Trainer, get_scheduler
from transformers.integrations import get_available_reporting_integrations
from transformers.training_args import OptimizerNames

from hf_zeroshot.common.devices import on_cpu, prefer_loopback
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.recipe.files import stated_keys, with_values
from hf_zeroshot.recipe.schema import SECTIONS, Recipe, refuse_unfit_data, training_settings, training_types
from hf_zeroshot.runs.starting_model import StartingModel
from hf_zeroshot.training.auto import recipe_facts
from hf_zeroshot.training.defaults import Choice, DataFacts, EncoderFacts, MachineFacts, ModelFacts, choose_settings
from hf_zeroshot.training_args import ZeroShotTrainingArguments, stock_default

# Their defaults belong to transformers, which may change them, so a stored recipe spells them out.
_SPELT_OUT = (
    *("seed", "learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "max_grad_norm"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "label_smoothing_factor", "gradient_accumulation_steps"),
)


def with_every_default(recipe: Recipe) -> Recipe:
    """Returns the recipe with a value for every training key, so that a default and its spelt-out value are equal."""
    stock = {key: default for key in training_types() if (default := stock_default(key)) is not MISSING}
    return recipe.model_copy(update={"training": stock | _with_recipe_defaults(recipe)})


def with_stock_defaults(recipe: Recipe) -> Recipe:
    """Returns the recipe with those defaults of transformers spelt out that shape every run."""
    stated = training_settings(recipe)
    keys = [*_SPELT_OUT]
    if "max_tokens_per_batch" not in stated:
        keys.append("per_device_train_batch_size")
    if stated.get("max_steps", -1) <= 0:
        keys.append("num_train_epochs")
    defaults = {key: stock_default(key) for key in keys if key not in stated}
    return recipe.model_copy(update={"training": recipe.training | defaults})


def _with_recipe_defaults(recipe: Recipe) -> dict[str, Any]:
    settings, data = training_settings(recipe), recipe.data
    # Without use_cpu, processes on a CPU would quietly run as separate jobs.
    defaults: dict[str, Any] = {"output_dir": f"runs/{recipe.name}", "use_cpu": on_cpu(), "logging_steps": 100}
    if data.has_validation:
        saves_by_epoch = settings.get("save_strategy") == "epoch" and "eval_steps" not in settings
        defaults |= {
            "eval_strategy": "epoch" if saves_by_epoch else "steps",
            "eval_steps": settings.get("save_steps", 500),
        }
    if settings.get("load_best_model_at_end"):
        defaults["metric_for_best_model"] = "bleu"
    if data.zero_shot_directions is not None:
        defaults["zero_shot_directions"] = [list(direction) for direction in data.zero_shot_directions]
    defaults |= {"retain": list(data.retain) or None, "teacher_languages": dict(recipe.model.languages) or None}
    return defaults | settings


def training_arguments(recipe: Recipe) -> ZeroShotTrainingArguments:
    """Makes the arguments, with a recipe's own defaults. This joins the other processes of a launch."""
    refuse_unfit_data(recipe)
    settings = _with_recipe_defaults(recipe)
    if settings["use_cpu"]:
        prefer_loopback()
    try:
        args = ZeroShotTrainingArguments(**settings)
    except (ValueError, TypeError, ImportError, FileNotFoundError) as error:
        names_a_key = str(error).partition(" ")[0] in training_types()
        raise UsageError(f"training{'.' if names_a_key else ': '}{error}") from None
    for tracker in set(args.report_to or ()) - {"none"}:
        if tracker not in get_available_reporting_integrations():
            raise UsageError(f"training.report_to has '{tracker}', which is not installed. Install it, or remove it.")
    # With `method`, they are tried once it has chosen them.
    if not args.method:
        _try_optimiser_and_schedule(args)
    return args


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


@dataclass(frozen=True)
class Facts:
    """Holds what the rules choose from, so that `init` can ask them several times."""

    model: ModelFacts | EncoderFacts | None
    data: DataFacts
    machine: MachineFacts

    @classmethod
    def gather(
        cls,
        recipe: Recipe,
        data: TrainingData,
        start: StartingModel | None,
        args: ZeroShotTrainingArguments,
        minutes: float | None = None,
    ) -> "Facts":
        """Measures the model, the data and the machine. `start` is None for a new model that is not made yet."""
        return cls(*recipe_facts(recipe, data, start, args, minutes))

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
        for section in SECTIONS
        for key, value in stated.get(section, {}).items()
        # `lora: null` says that every weight is to be trained. Any other null stands for the default.
        if key == "lora" or value not in (None, {})
    }


def resolved(recipe: Recipe, chosen: dict[str, object]) -> Recipe:
    """Returns the recipe with the chosen values where it states none, and without `method`, which has done its work."""
    given = given_settings(recipe)
    recipe = with_values(recipe, {key: value for key, value in chosen.items() if given.get(key) is None})
    return recipe.model_copy(update={"training": {k: v for k, v in recipe.training.items() if k != "method"}})
