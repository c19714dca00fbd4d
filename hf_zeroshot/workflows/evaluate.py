"""`evaluate`"""

import json
from pathlib import Path
from typing import Any

from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.errors import UsageError
from hf_zeroshot.recipe import Recipe
from hf_zeroshot.workflows.evaluator import Evaluator, process_device
from hf_zeroshot.workflows.processes import is_main_process
from hf_zeroshot.workflows.run_folder import TRAINING_LOG


def evaluate(model: str, recipe: Recipe, split: str = "test", output_dir: Path | None = None) -> dict[str, Any] | None:
    """Returns the results, in the main process."""
    if split not in ("test", "validation"):
        raise UsageError(f"--split is '{split}'. Choose test or validation.")
    folder = Path(model)
    output_dir = output_dir or (folder / "eval" / split if folder.is_dir() else Path("eval", folder.name, split))
    if (output_dir / "config.json").exists() or (output_dir / TRAINING_LOG).exists():
        raise UsageError(
            f"{output_dir} is a run's own folder, whose results stay as they are. Choose another --output-dir."
        )
    if (
        (output_dir / "translations").exists()
        and not (output_dir / "sources").exists()
        and output_dir.resolve() != folder.resolve()
    ):
        raise UsageError(f"{output_dir} holds another tool's translations. Choose another --output-dir.")
    evaluator = Evaluator(recipe, TrainingData(recipe))
    if not evaluator.has(split):
        raise UsageError(f"The recipe has no {split} data. List it in data.{split}, or choose another --split.")
    if (folder / "translations").is_dir() and not (folder / "config.json").exists():
        return evaluator.of_saved_translations(folder, split, output_dir) if is_main_process() else None
    log = json.loads((folder / TRAINING_LOG).read_bytes()) if (folder / TRAINING_LOG).is_file() else {}
    return evaluator.of_model(open_engine(model, process_device(), recipe.model.languages), split, output_dir, log)
