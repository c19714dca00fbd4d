"""A recipe's YAML file: `extends`, dotted overrides and the resolved copy."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError

from hf_zeroshot.errors import UsageError
from hf_zeroshot.recipe.schema import Recipe

MAX_RECIPE_BYTES = 1_000_000
MAX_RECIPE_VALUES = 200_000


def load_recipe(path: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    keys = _read_with_parents(Path(path), ())
    keys.setdefault("name", Path(path).stem)
    for override in overrides:
        _apply_override(keys, override)
    return parse_recipe(keys, str(path))


def parse_recipe(keys: dict[str, Any], origin: str) -> Recipe:
    try:
        recipe = Recipe.model_validate({key: value for key, value in keys.items() if value is not None})
    except ValidationError as error:
        problems = [
            f"{'.'.join(map(str, problem['loc'])) or 'top level'}: {problem['msg'].removeprefix('Value error, ')}"
            for problem in error.errors()
        ]
        raise UsageError(f"In {origin}, " + "\n".join(problems[:10])) from None
    if ":/" not in recipe.data.root:
        # Absolute, so that a run's saved recipe works from any folder.
        recipe.data = recipe.data.model_copy(update={"root": str(Path(recipe.data.root).expanduser().resolve())})
    return recipe


def dump_recipe(recipe: Recipe) -> str:
    """The recipe as YAML that stands alone. A Hub token is left out."""
    keys = recipe.model_dump(mode="json")
    for split in ("train", "validation", "test", "monolingual"):
        entries = getattr(recipe.data, split)
        keys["data"][split] = [entry.model_dump(mode="json", exclude_defaults=True) for entry in entries]
    keys["training"].pop("hub_token", None)
    writer = YAML(typ="safe", pure=True)
    writer.representer.sort_base_mapping_type_on_output = False
    # Quoted, `no` also stays a string for readers of YAML 1.1.
    writer.representer.add_representer(
        str, lambda into, text: into.represent_scalar("tag:yaml.org,2002:str", text, "'" if text == "no" else None)
    )
    text = io.StringIO()
    writer.dump(keys, text)
    return text.getvalue()


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    budget = MAX_RECIPE_VALUES

    def unshared(value: Any) -> Any:
        """A copy without aliases, so that an override changes one place and nested aliases can't explode."""
        nonlocal budget
        budget -= 1
        if budget < 0:
            raise UsageError(f"{origin} expands to more than {MAX_RECIPE_VALUES:,} values. Use fewer YAML aliases.")
        if isinstance(value, dict):
            return {key: unshared(item) for key, item in value.items()}
        return [unshared(item) for item in value] if isinstance(value, list) else value

    try:
        # YAML 1.2: `no` is Norwegian and 2e-3 is a number.
        return unshared(YAML(typ="safe", pure=True).load(text))
    except YAMLError as error:
        raise UsageError(f"{origin} is not valid YAML in UTF-8: {error}") from None
    except RecursionError:
        raise UsageError(f"{origin} is nested too deeply, or has an alias that contains itself.") from None


def _read_with_parents(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        raise UsageError(f"{path} extends itself. Remove one `extends` of the circle.")
    if not path.is_file():
        raise UsageError(f"The recipe {path} is not a file. Check its path.")
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise UsageError(f"{path} is larger than a recipe may be ({MAX_RECIPE_BYTES:,} bytes). Is it a data file?")
    keys = _parse_yaml(path.read_bytes(), str(path))
    if not isinstance(keys, dict):
        raise UsageError(f"{path} is not a recipe. It should hold the keys model, data and training.")
    parent = keys.pop("extends", None)
    if parent is None:
        return keys
    inherited = _read_with_parents(path.parent / str(parent), (*children, path.resolve()))
    inherited.pop("name", None)
    return _merged(inherited, keys)


def _merged(parent: dict[str, Any], child: dict[str, Any]) -> dict[str, Any]:
    merged = dict(parent)
    for key, value in child.items():
        both_mappings = isinstance(value, dict) and isinstance(parent.get(key), dict)
        merged[key] = _merged(parent[key], value) if both_mappings else value
    return merged


def _apply_override(keys: dict[str, Any], override: str) -> None:
    path, equals, text = override.partition("=")
    if not equals or not path:
        raise UsageError(f"'{override}' is not an override. Write key=value, as in training.max_steps=100.")
    *parents, last = path.split(".")

    def place(node: Any, step: str) -> Any:
        if isinstance(node, dict):
            return step
        if isinstance(node, list) and step.isdecimal() and int(step) < len(node):
            return int(step)
        raise UsageError(f"The override {path} has no place for '{step}'. Entries of a list are numbered from 0.")

    node: Any = keys
    for step in parents:
        key = place(node, step)
        if isinstance(node, dict) and node.get(key) is None:
            node[key] = {}
        node = node[key]
    # A slice such as `100:` would be a mapping in YAML.
    node[place(node, last)] = (
        text if last == "lines" and text.endswith(":") else _parse_yaml(text, f"The value of {path}")
    )
