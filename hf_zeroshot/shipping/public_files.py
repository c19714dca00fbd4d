"""The files of a model's folder that may be published, without what they say about this machine."""

import json
import logging
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import urlsplit

from hf_zeroshot.evaluation.records import Results
from hf_zeroshot.evaluation.results_file import RESULTS_FILE, read_results
from hf_zeroshot.evaluation.system_digest import stored_recipe
from hf_zeroshot.models.folders.adapters import Adapter
from hf_zeroshot.recipe.files import dump_recipe
from hf_zeroshot.recipe.schema import Recipe
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.storage.model_files import model_files
from hf_zeroshot.storage.run_files import RECIPE_FILE

logger = logging.getLogger(__name__)

# The training keys that start like these say where a run was kept or watched, and not how it trained.
_LOCAL_SETTINGS = (
    *("output_dir", "continue_from", "resume_", "run_name", "logging_dir"),
    *("hub_", "push_to_hub", "project", "trackio_", "report_to"),
)
# These recipe keys hold a Hub id or a local folder.
_HUB_IDS = ("name_or_path", "teacher", "dataset")


def public_files(folder: Path) -> dict[str, Path | bytes]:
    """Lists what an upload holds besides the card: the model, its tokenizer, and our own results and recipe."""
    # Outside a pipeline export, a script that is named like its modules is the user's.
    has_code = (folder / "zeroshot_pipeline.py").is_file()
    files: dict[str, Path | bytes] = {
        path.name: path for path in model_files(folder) if has_code or path.suffix != ".py"
    }
    for name in [name for name in files if name.endswith("config.json")]:
        files[name] = json.dumps(_without_path_settings(json.loads((folder / name).read_bytes())), indent=2).encode()
    if has_local_base(folder):
        logger.warning(
            "warning: this adapter's base model is a local folder, which is neither uploaded nor named. "
            "Others can use the adapter only if they have that model."
        )
    if stored_results(folder):
        files[RESULTS_FILE] = folder / RESULTS_FILE
    if recipe := stored_recipe(folder):
        files[RECIPE_FILE] = _public_recipe(recipe).encode()
    return files


def stored_results(folder: Path) -> Results | None:
    """Reads the folder's results.json, if it is ours. A script may keep anything under that name, even its text."""
    try:
        return read_results(folder)
    except UsageError:
        return None


def has_local_base(folder: Path) -> bool:
    """Says whether the folder holds a PEFT adapter whose base model has no Hub id."""
    adapter = Adapter.find(folder)
    return adapter is not None and is_local(adapter.base)


def is_local(name: str) -> bool:
    """Tells a path from a Hub id, even where the path has gone or was written on another system."""
    return _looks_like_a_path(name) or name.count("/") > 1 or Path(name).exists()


def _looks_like_a_path(text: str) -> bool:
    return bool(PureWindowsPath(text).anchor) or text.startswith(("~", "./", "../", ".\\", "..\\", "file:"))


def _without_path_settings(settings: object) -> object:
    if not isinstance(settings, dict):
        return settings
    public = {}
    for key, value in settings.items():
        if key == "base_model_name_or_path":
            public[key] = None if is_local(value or ".") else value
        elif not _is_path_setting(key, value):
            public[key] = _without_path_settings(value)
    return public


def _is_path_setting(key: str, value: object) -> bool:
    names_a_file = isinstance(value, str) and key.endswith(("_file", "_spm", "_dir", "vocab"))
    return key.endswith("name_or_path") or (names_a_file and PureWindowsPath(str(value)).name != value)


def _public_recipe(recipe: Recipe) -> str:
    keys: Any = _without_places(recipe.model_dump(mode="json", exclude_unset=True))
    keys["training"] = {k: v for k, v in keys.get("training", {}).items() if not k.startswith(_LOCAL_SETTINGS)}
    data = keys.setdefault("data", {})
    if "://" not in data.get("root", ""):
        data["root"] = "."
    return dump_recipe(Recipe.model_validate(keys))


def _without_places(value: object, key: str = "") -> object:
    """Cuts each path to its last part, since folders are often named after people or clients."""
    if isinstance(value, dict):
        return {name: _without_places(item, "table" if key == "files" else name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_places(item, key) for item in value]
    if not isinstance(value, str) or key == "prompt":
        return value
    if "::" in value and "://" in value:
        return "::".join(str(_without_places(part, key)) for part in value.split("::"))
    if "://" in value and not value.startswith("file:"):
        # A password or a signed query is as secret as a token.
        address = urlsplit(value)
        return address._replace(netloc=address.netloc.rpartition("@")[2], query="", fragment="").geturl()
    is_path = key == "table" or (is_local(value) if key in _HUB_IDS else _looks_like_a_path(value))
    return PureWindowsPath(value).name if is_path else value
