"""Keeps text as it was typed, where YAML would make 2024_01 a number and 2024-13-45 a date."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from types import NoneType, UnionType
from typing import Annotated, Union, get_args, get_origin

from pydantic import BaseModel
from ruamel.yaml import SafeConstructor, ScalarNode

from hf_zeroshot.recipe.schema import Recipe

# The section's types belong to transformers, which is too slow to import for reading a recipe.
TRAINING_TEXT_KEYS = (
    *("output_dir", "continue_from", "resume_from_checkpoint", "teacher", "run_name", "project", "optim_args"),
    *("hub_model_id", "hub_revision", "hub_token", "trackio_space_id", "trackio_bucket_id"),
    *("metric_for_best_model", "length_column_name"),
)
_TAG = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class Spelt:
    """A number or a truth value, with the text that YAML made it from."""

    value: object
    text: str

    def __str__(self) -> str:
        return self.text


class SpellingConstructor(SafeConstructor):
    """Gives each number and truth value as `Spelt`, and dates, which no key takes, as text."""

    def construct_spelt(self, node: ScalarNode) -> object:
        """Reads a number or a truth value. Text that only looks like one, such as `0x_`, stays text."""
        try:
            return Spelt(SafeConstructor.yaml_constructors[node.tag](self, node), node.value)
        except (ValueError, KeyError, IndexError):
            return node.value


for _name in ("int", "float", "bool"):
    SpellingConstructor.add_constructor(_TAG + _name, SpellingConstructor.construct_spelt)
for _name in ("timestamp", "value"):
    SpellingConstructor.add_constructor(_TAG + _name, SafeConstructor.construct_yaml_str)


class _Training:
    """Stands for the type of the `training` section."""


def _options(annotation: object) -> list[object]:
    if get_origin(annotation) is Annotated:
        return _options(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [option for member in get_args(annotation) for option in _options(member)]
    return [] if annotation is NoneType else [annotation]


def _type_inside(annotation: object, key: str) -> object:
    if annotation is Recipe and key == "training":
        return _Training
    if annotation is _Training:
        return str if key in TRAINING_TEXT_KEYS else object
    for option in _options(annotation):
        if get_origin(option) in (dict, list, tuple):
            return get_args(option)[get_origin(option) is dict]
        if isinstance(option, type) and issubclass(option, BaseModel) and key in option.model_fields:
            return option.model_fields[key].annotation
    return object


def settled(value: object, annotation: object = Recipe) -> object:
    """Returns a recipe's keys with each `Spelt` replaced by its text or its value, as the key's type asks."""
    if isinstance(value, dict):
        return {key: settled(item, _type_inside(annotation, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [settled(item, _type_inside(annotation, "")) for item in value]
    if not isinstance(value, Spelt):
        return value
    options = _options(annotation)
    # Where both are allowed, as for a column, 7 is a number and 007 a name.
    is_plain_value = type(value.value) in options and str(value.value) == value.text
    return value.text if str in options and not is_plain_value else value.value


def literal_override(text: str, path: Sequence[str]) -> str | None:
    """Returns the text itself if the key takes text, which may hold `: `, ` #` or braces, and None if it is YAML."""
    annotation: object = Recipe
    options = _options(reduce(_type_inside, path, annotation))
    is_yaml = re.fullmatch(r"""|~|null|Null|NULL|\d+|'.*'|".*\"""", text.strip(), re.DOTALL)
    return text.strip() if str in options and all(kind in (str, int) for kind in options) and not is_yaml else None
