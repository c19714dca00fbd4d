"""What makes two runs seeds of one system: a digest of how each was trained."""

import json
from pathlib import Path

import xxhash

from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.recipe.schema import Recipe
from hf_zeroshot.recipe.settings import weight_settings
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.storage.run_files import RECIPE_FILE

_SEEDS = ("training.seed", "training.data_seed")
_FIRST_STAGE = "training.continue_from"


def stored_recipe(folder: Path) -> Recipe | None:
    """Reads the folder's recipe.yaml, if there is one and it is a recipe of ours."""
    try:
        return load_recipe(folder / RECIPE_FILE)
    except UsageError:
        return None


def training_settings(run: Path, later_stages: tuple[Path, ...] = ()) -> str | None:
    """Digests the settings that decided a run's weights, apart from its seeds. Returns None without its recipe."""
    recipe = stored_recipe(run)
    if recipe is None:
        return None
    settings = {key: value for key, value in weight_settings(recipe).items() if key not in _SEEDS}
    if first_stage := settings.get(_FIRST_STAGE):
        # Each seed continues from a first stage of its own.
        checkpoint = Path(str(first_stage))
        folder = checkpoint if (checkpoint / RECIPE_FILE).is_file() else checkpoint.parent
        if folder not in later_stages and (digest := training_settings(folder, (*later_stages, folder))):
            settings[_FIRST_STAGE] = [digest, checkpoint.relative_to(folder).as_posix()]
    return xxhash.xxh3_64_hexdigest(json.dumps(settings, sort_keys=True, default=str).encode())
