"""Imports a function that a recipe names."""

import os
import pkgutil
import sys
from collections.abc import Callable
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path

from hf_zeroshot.runtime.errors import UsageError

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
