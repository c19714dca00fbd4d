"""Names the files of a run, for the code that reads them. `runs.run_folder` writes them."""

from pathlib import Path

from hf_zeroshot.storage import released
from hf_zeroshot.storage.written_files import WrittenFiles

RECIPE_FILE = "recipe.yaml"
TRAINING_LOG = "training_log.json"
CARD = "README.md"


def run_files(folder: Path) -> WrittenFiles:
    """Returns the record of the model, recipe, log and card that `train` wrote in the folder."""
    return WrittenFiles(folder, "run", released.run_files)
