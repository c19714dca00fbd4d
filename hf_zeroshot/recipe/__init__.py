"""The typed recipe, and its YAML file."""

from hf_zeroshot.recipe.files import dump_recipe, load_recipe, parse_recipe
from hf_zeroshot.recipe.schema import Data, Entry, Filters, Model, Recipe

__all__ = ["Data", "Entry", "Filters", "Model", "Recipe", "dump_recipe", "load_recipe", "parse_recipe"]
