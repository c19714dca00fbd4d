"""What one evaluation translates, and with which search."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from accelerate import PartialState
from transformers import GenerationConfig

from hf_zeroshot.data.entries import TestSet
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.decoding.engines.batching import Engine
from hf_zeroshot.decoding.text_translator import TextTranslator
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.evaluation.outputs import Output, plan_outputs, translate_outputs
from hf_zeroshot.evaluation.records import SearchSettings
from hf_zeroshot.languages.codes import base_language
from hf_zeroshot.languages.directions import Direction, languages_of
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.loading import load_config
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.recipe.schema import Recipe


@dataclass(frozen=True)
class Task:
    """The test sets of one split, the directions that count as trained, and the search."""

    recipe: Recipe
    split: str
    test_sets: list[TestSet]
    trained: list[Direction]
    joined: list[Direction]
    wanted: list[Direction]
    search: SearchSettings

    @classmethod
    def of(
        cls, recipe: Recipe, data: TrainingData, split: str, search: SearchSettings, family: Family | None = None
    ) -> "Task":
        """Takes the trained directions from the model's metadata, or else from the recipe's training data."""
        test_sets = data.entries.test_sets(split)
        if family and family.metadata.directions:
            spelling = {
                family.languages.code(code): code for code in languages_of(each.direction for each in test_sets)
            }
            trained, joined = (
                [(spelling.get(source, source), spelling.get(target, target)) for source, target in directions]
                for directions in (family.metadata.directions, family.metadata.joined)
            )
        else:
            joined = data.joined_directions
            trained = list(dict.fromkeys([*data.entries.declared_directions(), *joined]))
        return cls(recipe, split, test_sets, trained, joined, data.wanted_directions(trained), search)

    def plan(self, family: Family | None, most: int | None = None) -> list[Output]:
        """Lists the outputs, each cut to `most` sentences. Without a family, they are another tool's."""
        test_sets = [each.first(most) if most else each for each in self.test_sets]
        english = self._english(family) if family else None
        return plan_outputs(test_sets, self.trained, self.wanted, self.joined, english)

    def _english(self, family: Family) -> str | None:
        """Finds the recipe's code for English, if the model is pretrained and so can pivot through it untrained."""
        if family.metadata.directions and not (family.metadata.base_model or self.recipe.model.name_or_path):
            return None
        languages = languages_of([*(each.direction for each in self.test_sets), *self.trained])
        english = next((code for code in languages if base_language(code) == "en"), "en")
        return english if family.languages.can_write(english) else None

    def translate(self, engine: Engine, planned: Sequence[Output]) -> list[Output]:
        """Translates the outputs that the model has the languages for. Every process must call it.

        No hop falls back to a pivot, so that the direct route's scores are the model's own.
        """
        translate = partial(TextTranslator(engine).translate_checked, via=(), **self.search.model_dump())
        return translate_outputs(possible_for(engine.family, planned), translate)


def possible_for(family: Family, planned: Sequence[Output]) -> list[Output]:
    """Keeps the outputs whose source the model can read, and whose other languages it can write."""

    def is_possible(output: Output) -> bool:
        source, target = output.test_set.direction
        return family.languages.can_read(source) and all(map(family.languages.can_write, [*output.via, target]))

    return list(filter(is_possible, planned))


def search_settings(recipe: Recipe, saved: GenerationConfig | None) -> SearchSettings:
    """Takes each setting from the recipe, else from what was saved with the model, else from the defaults."""
    return SearchSettings(**recipe.decoding.resolved(saved).model_dump())


def open_model(recipe: Recipe, name: str, as_start: bool = False) -> Engine:
    """Opens a model on this process's device.

    A model that we trained keeps its own prompt. Any other, and a run's starting checkpoint, get the recipe's.
    """
    settings = recipe.model
    device: torch.device | None = PartialState().device if PartialState._shared_state else None
    prompt = settings.prompt
    if prompt and not as_start:
        config = load_config(name)
        trained = ModelMetadata.read(config)
        prompt = None if config.is_encoder_decoder or (trained and trained.directions) else prompt
    return open_engine(name, device, settings.languages, prompt)
