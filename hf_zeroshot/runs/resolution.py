"""Gives a value to each setting that a recipe leaves open, by the rules of `training.defaults`."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from transformers import TrainingArguments

from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.languages.directions import untrained_directions
from hf_zeroshot.recipe.files import stated_keys, with_values
from hf_zeroshot.recipe.schema import Recipe
from hf_zeroshot.runs.arguments import training_settings
from hf_zeroshot.runs.starting_model import StartingModel
from hf_zeroshot.text.address import has_address_rule
from hf_zeroshot.training.auto import machine_facts, model_facts
from hf_zeroshot.training.defaults import Choice, DataFacts, MachineFacts, ModelFacts, choose_settings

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
