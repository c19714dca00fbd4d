"""The work of the `evaluate` command."""

import json
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import cast

from hf_zeroshot.common.devices import is_main_process, on_main_process
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.files import writing_alone
from hf_zeroshot.common.stored import TRAINING_LOG
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.evaluation.records import Results, TrainingLog
from hf_zeroshot.evaluation.results_file import stored_recipe
from hf_zeroshot.recipe.schema import Recipe
from hf_zeroshot.runs.evaluator import Evaluator, open_model, overlap_warning, refuse_replacing
from hf_zeroshot.runs.folder import RunFolder

logger = logging.getLogger(__name__)

_SETTING = "--output-dir"


def evaluate(model: str, recipe: Recipe, split: str = "test", output_dir: Path | None = None) -> Results | None:
    """Scores a model on a recipe's data. Every process must call it.

    Args:
        model: A model's folder or Hub id, or a folder with another tool's `translations/`.
        recipe: Gives the data and the decoding.
        split: `test` or `validation`.
        output_dir: By default, `eval/SPLIT` in the model's folder.

    Returns:
        The results, in the main process.
    """
    if split not in ("test", "validation"):
        raise UsageError(f"--split is '{split}'. Choose test or validation.")
    folder = Path(model)
    output = output_dir or (folder / "eval" / split if folder.is_dir() else Path("eval", folder.name, split))
    if (output / "config.json").exists() or RunFolder(output).is_run:
        raise UsageError(f"{output} is a run's own folder, whose results stay as they are. Choose another {_SETTING}.")
    is_saved_text = (folder / "translations").is_dir() and not (folder / "config.json").exists()
    with ExitStack() as held:
        on_main_process(lambda: held.enter_context(writing_alone(output, _SETTING)))
        own = stored_recipe(folder)
        has_same_start = own is not None and own.model.name_or_path == recipe.model.name_or_path
        data = TrainingData(recipe, run=folder if has_same_start else None)
        evaluator = Evaluator(recipe, data)
        evaluator.check()
        if not evaluator.has(split):
            raise UsageError(f"The recipe has no {split} data. List it in data.{split}, or choose another --split.")
        baseline = recipe.evaluation.baseline and not is_saved_text
        in_place = is_saved_text and output.resolve() == folder.resolve()
        on_main_process(lambda: refuse_replacing(output, data.entries, split, _SETTING, baseline, not in_place))
        # Without the filter, the verdict says it.
        if recipe.data.filters.held_out and (overlap := on_main_process(lambda: overlap_warning(data.entries, split))):
            logger.warning(f"warning: {overlap}")
        if is_saved_text:
            return evaluator.of_saved_translations(folder, split, output) if is_main_process() else None
        log = _training_log(folder / TRAINING_LOG)
        return evaluator.of_model(open_model(recipe, model), split, output, log, model)


def _training_log(path: Path) -> TrainingLog:
    try:
        return cast(TrainingLog, dict(json.loads(path.read_bytes())) if path.is_file() else {})
    except (ValueError, TypeError):
        raise UsageError(f"{path} is damaged. Move it away to score the model without its history.") from None
