"""Reads and writes a recipe's YAML file, with `extends` and dotted overrides."""

import io
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import CollectionNode, MappingNode, Node

from hf_zeroshot.recipe.schema import FORMAT, SPLITS, Recipe
from hf_zeroshot.recipe.spelling import SpellingConstructor, literal_override, settled
from hf_zeroshot.recipe.upgrade import stored_format, upgrade
from hf_zeroshot.runtime.errors import UsageError

MAX_RECIPE_BYTES = 1_000_000
MAX_RECIPE_VALUES = 200_000


def load_recipe(path: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Reads a recipe's file, with those that it extends.

    Args:
        path: A YAML file.
        overrides: Each is `dotted.key=value`.

    Returns:
        The checked recipe. One that an older version stored is upgraded, and keeps its meaning.

    Example:
        >>> from pathlib import Path
        >>> from hf_zeroshot.recipe.files import load_recipe
        >>> _ = Path("short.yaml").write_text("training: {max_steps: 5000}")
        >>> load_recipe("short.yaml", ["training.max_steps=100"]).training
        {'max_steps': 100}
    """
    keys = _read_with_parents(Path(path), ())
    keys.setdefault("name", Path(path).stem)
    for override in overrides:
        _apply_override(keys, override)
    return parse_recipe(keys, str(path))


def recipe_from_text(text: str, origin: str) -> Recipe:
    """Reads back what `dump_recipe` wrote. `origin` names it in a message."""
    return parse_recipe(_recipe_keys(text, origin), origin)


def parse_recipe(keys: Mapping[str, object], origin: str) -> Recipe:
    """Checks a recipe's keys and values. `origin` names them in a message."""
    try:
        recipe = Recipe.model_validate(settled({key: value for key, value in keys.items() if value is not None}))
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


def stated_keys(recipe: Recipe) -> dict[str, Any]:
    """Returns the keys that the recipe's author wrote, without the defaults."""
    return recipe.model_dump(exclude_unset=True) | {"training": dict(recipe.training)}


def with_values(recipe: Recipe, values: Mapping[str, object]) -> Recipe:
    """Returns a copy of the recipe with these values, whose keys are like `training.max_steps`."""
    keys = stated_keys(recipe)
    for path, value in values.items():
        section, key = path.split(".")
        keys[section] = {**keys.get(section, {}), key: value}
    return parse_recipe(keys, recipe.name)


def dump_recipe(recipe: Recipe) -> str:
    """Returns the recipe as YAML in today's format, which needs no other file. A Hub token is left out."""
    keys: dict[str, Any] = recipe.model_dump(mode="json") | {"format": FORMAT}
    for split in SPLITS:
        entries = getattr(recipe.data, split)
        keys["data"][split] = [entry.model_dump(mode="json", exclude_defaults=True) for entry in entries]
    keys["training"].pop("hub_token", None)
    writer = YAML(typ="safe", pure=True)
    writer.default_flow_style, writer.width = False, 120
    writer.representer.sort_base_mapping_type_on_output = False
    # Quoted, `no` also stays a string for readers of YAML 1.1.
    writer.representer.add_representer(
        str, lambda into, text: into.represent_scalar("tag:yaml.org,2002:str", text, "'" if text == "no" else None)
    )
    text = io.StringIO()
    writer.dump(keys, text)
    return text.getvalue()


def _parse_yaml(text: str | bytes, origin: str) -> object:
    # YAML 1.2: `no` is Norwegian and 2e-3 is a number.
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = SpellingConstructor
    try:
        document = reader.compose(text)
        if document is None:
            return None
        _refuse_explosion(document, origin)
        return _unshared(reader.constructor.construct_document(document))
    except YAMLError as error:
        raise UsageError(f"{origin} is not valid YAML in UTF-8: {error}") from None
    except RecursionError:
        raise UsageError(f"{origin} is nested too deeply.") from None


def _refuse_explosion(document: Node, origin: str) -> None:
    """Counts the values before any is made, since aliases and merge keys can double them on each line."""
    waiting, count = [document], 0
    while waiting:
        node = waiting.pop()
        if isinstance(node, CollectionNode):
            count += len(node.value)
            waiting += chain.from_iterable(node.value) if isinstance(node, MappingNode) else node.value
        if count > MAX_RECIPE_VALUES:
            raise UsageError(f"{origin} expands to more than {MAX_RECIPE_VALUES:,} values. Use fewer YAML aliases.")


def _unshared(value: object) -> object:
    """Copies what aliases share, so that an override changes one place."""
    if isinstance(value, dict):
        return {str(key): _unshared(item) for key, item in value.items()}
    return [_unshared(item) for item in value] if isinstance(value, list) else value


def _recipe_keys(text: str | bytes, origin: str) -> dict[str, Any]:
    """Parses one file's keys, and upgrades them if an older version stored them."""
    keys = settled(_parse_yaml(text, origin))
    if not isinstance(keys, dict):
        raise UsageError(f"{origin} is not a recipe. It should hold the keys model, data and training.")
    try:
        stored = stored_format(keys)
        if isinstance(stored, int) and stored > FORMAT:
            raise UsageError(f"{origin} is in format {stored}, from a newer hf-zeroshot. Upgrade to use it.")
        return upgrade(keys, stored) if stored and stored in range(1, FORMAT) else keys
    except (AttributeError, TypeError):
        # A section is of the wrong type, which checking the keys will name.
        return keys


def _read_with_parents(path: Path, children: tuple[Path, ...]) -> dict[str, object]:
    if path.resolve() in children:
        raise UsageError(f"{path} extends itself. Remove one `extends` of the circle.")
    if not path.is_file():
        raise UsageError(f"The recipe {path} is not a file. Check its path.")
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise UsageError(f"{path} is larger than a recipe may be ({MAX_RECIPE_BYTES:,} bytes). Is it a data file?")
    keys = _recipe_keys(path.read_bytes(), str(path))
    parent = keys.pop("extends", None)
    if parent is None:
        return keys
    inherited = _read_with_parents(path.parent / str(parent), (*children, path.resolve()))
    inherited.pop("name", None)
    return _merged(inherited, keys)


def _merged(parent: dict[str, object], child: dict[str, object]) -> dict[str, object]:
    merged = dict(parent)
    for key, value in child.items():
        inherited = parent.get(key)
        merged[key] = _merged(inherited, value) if isinstance(value, dict) and isinstance(inherited, dict) else value
    return merged


def _apply_override(keys: dict[str, object], override: str) -> None:
    path, equals, text = override.partition("=")
    if not equals or not path:
        raise UsageError(f"'{override}' is not an override. Write key=value, as in training.max_steps=100.")
    *parents, last = path.split(".")

    def place(node: object, step: str) -> str | int:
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
    literal = literal_override(text, [*parents, last])
    node[place(node, last)] = _parse_yaml(text, f"The value of {path}") if literal is None else literal
