"""Reads, upgrades and writes a recipe's YAML file, and imports the functions that it names."""

import io
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from itertools import accumulate, count
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, ScalarNode, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.recipe.schema import FORMAT, KEYS_WITHOUT_EFFECT, SPLITS, Recipe, training_types

Keys = dict[str, Any]

# Format 1 had no `format` key, but its runs spelt out these keys even where they were empty. People seldom do.
_ALWAYS_STORED = {
    "model": ("name_or_path", "architecture", "encoder_tag", "languages", "new_languages", "lora"),
    "data": ("monolingual", "zero_shot_directions", "temperature", "streaming", "workers"),
    "decoding": ("language_contrast",),
    "evaluation": ("validation_sentences", "representation_sentences"),
}


def _stored_format(keys: Keys) -> int | None:
    """Returns the format of a recipe's keys, or None for a hand-written recipe that names none.

    A recipe without `format` counts as stored by version 0.1 or 0.2 if it has nearly all the keys that those always
    wrote. So it may have been edited since.
    """
    if keys.get("format") is not None:
        return keys["format"]
    found = [key in (keys.get(section) or {}) for section, names in _ALWAYS_STORED.items() for key in names]
    return 1 if found.count(False) <= 3 else None


def upgrade(keys: Keys, from_format: int) -> Keys:
    """Returns keys in today's format that mean what `keys` meant in `from_format`."""
    if from_format == 1:
        keys = _from_format_1(keys)
    if from_format <= 2:
        model = dict(keys.get("model") or {})
        if model.get("name_or_path"):
            # It was stored with every checkpoint, and did nothing there.
            model.pop("vocab_size", None)
        data: Keys = {"stable_splits": False} | (keys.get("data") or {})
        data["filters"] = {"wrappers": False} | (data.get("filters") or {})
        keys = keys | {"model": model, "data": data}
    return keys | {"format": FORMAT}


def _from_format_1(keys: Keys) -> Keys:
    def filled(section: Keys | None, **old_defaults: object) -> Keys:
        section = section or {}
        return section | {key: value for key, value in old_defaults.items() if section.get(key) is None}

    data = filled(keys.get("data"))
    data["filters"] = filled(data.get("filters"), repair=False, damaged=False, wrong_language=False)
    for split in filter(data.get, SPLITS):
        data[split] = [
            filled(entry, verify=False, **({"split": "all"} if entry.get("table") else {})) for entry in data[split]
        ]
    training = {key: value for key, value in filled(keys.get("training")).items() if key not in KEYS_WITHOUT_EFFECT}
    if not training.get("alignment_start_step"):
        training = filled(training, synthetic_start_step=0)
    return keys | {
        "data": data,
        "decoding": filled(keys.get("decoding"), beams=5, length_penalty=0.6, language_contrast=0.0),
        "training": filled(training, synthetic_refresh_steps=100, teacher_average_steps=0),
    }


MAX_RECIPE_BYTES = 1_000_000
MAX_RECIPE_VALUES = 200_000
_TAG = "tag:yaml.org,2002:"
# The keys outside `training` that take any text, so that a name like 2024_01 is no number there.
_TEXT_KEY = re.compile(
    r"name|extends|model\.(name_or_path|prompt|languages\..+)|evaluation\.extra_metrics\..+|data\.root"
    r"|data\.\w+\.\d+\.((files|columns|configs)\..+|table|dataset|sheet|config|split|revision|lines|name)"
)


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
    return yaml_text(keys)


def yaml_text(keys: object, inline: bool = False) -> str:
    """Writes a mapping as YAML, in its own order. `inline` puts it on one line."""
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.default_flow_style, writer.width = inline, 10**9
    writer.representer.sort_base_mapping_type_on_output = False
    # Quoted, `no` also stays a string for readers of YAML 1.1.
    writer.representer.add_representer(
        str,
        lambda into, word: into.represent_scalar(
            _TAG + "str", word, None if word.isprintable() and word != "no" else '"'
        ),
    )
    writer.dump(keys, text)
    return text.getvalue()


def _takes_text(path: Sequence[str]) -> bool:
    # What a merge key brings in belongs to the mapping around it.
    key = re.sub(r"<<\.(\d+\.)?", "", ".".join(path))
    if key.startswith("training."):
        return training_types().get(key.removeprefix("training.")) is str
    return bool(_TEXT_KEY.fullmatch(key))


def _parse_yaml(text: str | bytes, origin: str, path: Sequence[str] = ()) -> object:
    """Parses a recipe, or the value of the key at `path`, as YAML 1.2: `no` is Norwegian and 2e-3 is a number."""
    reader, values = YAML(typ="safe", pure=True), count()

    def expanded(node: Node, path: Sequence[str]) -> Node:
        """Copies what aliases share, so that an override changes one place, and keeps keys and text as typed."""
        # Aliases and merge keys can double the values on each line.
        if next(values) > MAX_RECIPE_VALUES:
            raise OverflowError
        if isinstance(node, MappingNode):
            return MappingNode(node.tag, [(_key(key), expanded(item, [*path, key.value])) for key, item in node.value])
        if isinstance(node, SequenceNode):
            return SequenceNode(node.tag, [expanded(item, [*path, str(n)]) for n, item in enumerate(node.value)])
        kind = str(node.tag).removeprefix(_TAG)
        is_text = kind in ("timestamp", "value") or (kind in ("int", "float", "bool") and _takes_text(path))
        return ScalarNode(_TAG + "str", node.value) if is_text else node

    try:
        document = reader.compose(text)
        return reader.constructor.construct_document(expanded(document, path)) if document else None
    except (OverflowError, RecursionError):
        raise UsageError(
            f"{origin} is nested too deeply, or has over {MAX_RECIPE_VALUES:,} values. Use fewer YAML aliases."
        ) from None
    except (YAMLError, ValueError, TypeError, LookupError) as error:
        raise UsageError(f"{origin} is not valid YAML in UTF-8: {error}") from None


def _key(node: Node) -> Node:
    if not isinstance(node, ScalarNode):
        raise YAMLError(f"a key is a list or a mapping. Put text with braces in quotes.\n{node.start_mark}")
    return node if node.value == "<<" else ScalarNode(_TAG + "str", node.value, node.start_mark)


def _recipe_keys(text: str | bytes, origin: str) -> dict[str, Any]:
    """Parses one file's keys, and upgrades them if an older version stored them."""
    keys = _parse_yaml(text, origin)
    if not isinstance(keys, dict):
        raise UsageError(f"{origin} is not a recipe. It should hold the keys model, data and training.")
    try:
        stored = _stored_format(keys)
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
    # Text may hold `: `, ` #` or braces, so it is YAML only if it is quoted or null.
    is_yaml = re.fullmatch(r"""|~|null|Null|NULL|'.*'|".*\"""", text.strip(), re.DOTALL)
    if _takes_text([*parents, last]) and not is_yaml:
        node[place(node, last)] = text.strip()
    else:
        node[place(node, last)] = _parse_yaml(text, f"The value of {path}", [*parents, last])


_WEIGHTS = ("*.safetensors", "*model*.bin")


def imported(setting: str, function: str | Callable) -> Callable:
    """Imports the function behind `pkg.mod:fn`, from the installed packages or the working folder.

    Nothing is imported from a model's folder: whoever published the model could have put any code there.

    Args:
        setting: The recipe's key, for messages.
        function: Its name, or the function itself.
    """
    if callable(function):
        return function
    search_path = sys.path[:]
    try:
        # `python -m hf_zeroshot` looks in the working folder, so the `hf-zeroshot` command must too.
        sys.path[:] = [entry for entry in (*search_path, os.getcwd()) if not _model_folder_around(entry)]
        _refuse_code_of_a_model(setting, function)
        found = pkgutil.resolve_name(function)
    except UsageError:
        raise
    except Exception as error:  # Importing runs the user's module, which may raise anything.
        left_out = _model_folder_around(os.getcwd())
        fix = _move_out_of(left_out) if left_out else "Write it as pkg.mod:fn, installed or in the working folder."
        raise UsageError(f"{setting}: can't import '{function}' ({type(error).__name__}: {error}). {fix}") from None
    finally:
        sys.path[:] = search_path
    if not callable(found):
        raise UsageError(f"{setting}: '{function}' is not a function. Write it as pkg.mod:fn.")
    return found


def _refuse_code_of_a_model(setting: str, function: str) -> None:
    """Checks each package of a name, outermost first, since finding a module runs the packages around it."""
    for module in accumulate(function.partition(":")[0].split("."), "{}.{}".format):
        spec = find_spec(module)
        if spec is None:
            return
        file = spec.origin if spec.has_location else None
        for place in [file, *(spec.submodule_search_locations or ())]:
            if place and (folder := _model_folder_around(place)):
                raise UsageError(f"{setting}: can't import '{function}'. {_move_out_of(folder)}")
        if spec.submodule_search_locations is None:
            return


def _model_folder_around(place: str) -> Path | None:
    path = Path(place).resolve()
    if path.is_relative_to(Path(sys.prefix).resolve()):
        return None
    for folder in (path, *path.parents):
        in_hub_cache = folder.name.startswith("models--")
        downloaded = os.path.isdir(folder / ".cache/huggingface/download") and os.path.isfile(folder / "config.json")
        has_weights = os.path.isfile(folder / "config.json") and any(any(folder.glob(name)) for name in _WEIGHTS)
        if in_hub_cache or downloaded or has_weights:
            return folder
    return None


def _move_out_of(folder: Path) -> str:
    return f"No code is imported from a model's folder, and {folder} is one. If you trust the file, copy it elsewhere."
