"""What makes two runs seeds of one system: a digest of how each was trained."""

import json
from pathlib import Path

import xxhash

from hf_zeroshot.recipe import load_recipe
from hf_zeroshot.runtime.errors import UsageError

_RECIPE_FILE = "recipe.yaml"
# The training keys that start like these leave the weights as they are, or only draw them differently.
_IGNORED = (
    *("seed", "data_seed", "output_dir", "run_name", "resume_", "hub_", "push_to_hub"),
    *("log", "report_to", "disable_tqdm"),
)


def training_settings(run: Path, later_stages: tuple[Path, ...] = ()) -> str | None:
    """A digest of the recipe in a run's folder, less its name, its seed and the like; None without a readable one."""
    try:
        recipe = load_recipe(run / _RECIPE_FILE)
    except UsageError:
        return None
    # Without defaults, so that a key which a later release adds changes nothing.
    keys = recipe.model_dump(mode="json", exclude_defaults=True, include={"model", "data"})
    keys.get("data", {}).pop("workers", None)
    picks_checkpoints = recipe.training.get("average_checkpoints") or recipe.training.get("load_best_model_at_end")
    ignored = _IGNORED if picks_checkpoints else (*_IGNORED, "save_")
    training = {key: value for key, value in recipe.training.items() if not key.startswith(ignored)}
    if first_stage := training.get("continue_from"):
        # Each seed continues from a first stage of its own.
        checkpoint = Path(str(first_stage))
        folder = checkpoint if (checkpoint / _RECIPE_FILE).is_file() else checkpoint.parent
        if folder not in later_stages and (digest := training_settings(folder, (*later_stages, folder))):
            training["continue_from"] = [digest, checkpoint.relative_to(folder).as_posix()]
    sections = {name: section for name, section in (keys | {"training": training}).items() if section}
    return xxhash.xxh3_64_hexdigest(json.dumps(sections, sort_keys=True, default=str).encode())
