"""`train`"""

import json
import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.decoding.engines.model import ModelEngine
from hf_zeroshot.evaluation.records import Results
from hf_zeroshot.evaluation.tables import start_text
from hf_zeroshot.models.loading import save_tokenizer
from hf_zeroshot.recipe import Recipe
from hf_zeroshot.runs.arguments import training_arguments
from hf_zeroshot.runs.run_folder import SETTING, TRAINING_LOG, RunFolder
from hf_zeroshot.runs.run_inputs import run_inputs
from hf_zeroshot.runs.scoring import evaluation_folder
from hf_zeroshot.runs.scoring.evaluator import Evaluator
from hf_zeroshot.runs.training_job import TrainingJob
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.runtime.processes import on_main_process
from hf_zeroshot.shipping import card, upload
from hf_zeroshot.storage.lock import writing_alone
from hf_zeroshot.training_args import ZeroShotTrainingArguments

logger = logging.getLogger(__name__)


def train(recipe: Recipe, overwrite: bool = False, show: Callable[[str], None] = logger.info) -> Results | None:
    """Trains a recipe or resumes it, and scores it. Every process must call it.

    Args:
        recipe: What `load_recipe` gives.
        overwrite: Delete our files of the run in `training.output_dir`, and start again.
        show: Gets the starting checkpoint's scores before training, where the recipe asks for them.

    Returns:
        The results, in the main process of a recipe that has test data.
    """
    args = training_arguments(recipe)
    if recipe.evaluation.baseline and recipe.model.name_or_path is None:
        raise UsageError(
            "evaluation.baseline scores the starting checkpoint, and there is none. Set model.name_or_path."
        )
    Evaluator(recipe, TrainingData(recipe)).check()
    folder = RunFolder(args.output_dir)
    with ExitStack() as held:
        on_main_process(lambda: held.enter_context(writing_alone(folder.path, SETTING)))
        job, resumed = _begin(recipe, args, folder, overwrite)
        if resumed:
            logger.info(f"Resuming from {resumed}.")
        # A run that is stopped often should not spend each new start on them.
        elif start := job.evaluator.score_start("test"):
            show(start_text(start))
        model, log = job.run()

        def save() -> None:
            with folder.files.staging() as staged:
                model.save_pretrained(staged)
                save_tokenizer(job.family.tokenizer, staged)
                (staged / TRAINING_LOG).write_text(json.dumps(log), encoding="utf-8")

        on_main_process(save)
        results = None
        if job.evaluator.has("test"):
            results = job.evaluator.of_model(ModelEngine(model, job.family), "test", folder.path, log)
        if args.process_index == 0:
            _finish(folder, args)
    return results


def _begin(
    recipe: Recipe, args: ZeroShotTrainingArguments, folder: RunFolder, overwrite: bool
) -> tuple[TrainingJob, Path | None]:
    """The job, and the checkpoint that it resumes. Every refusal comes before the first change to the folder."""
    resumed = on_main_process(lambda: folder.checkpoint_to_resume(recipe, overwrite))
    if resumed is None and args.resume_from_checkpoint:
        resumed = Path(args.resume_from_checkpoint)
    job = TrainingJob(recipe, args, resumed)

    def check_and_begin() -> None:
        inputs = run_inputs(recipe, job.data.entries, args.world_size)
        if resumed:
            folder.refuse_other_inputs(inputs, resumed)
        if job.evaluator.has("test"):
            evaluation_folder.refuse_replacing(
                folder.path, job.data.entries, "test", SETTING, recipe.evaluation.baseline
            )
        folder.begin(recipe, inputs, resumed, overwrite)

    on_main_process(check_and_begin)
    return job, resumed


def _finish(folder: RunFolder, args: ZeroShotTrainingArguments) -> None:
    name = (args.push_to_hub and args.hub_model_id) or folder.path.resolve().name
    folder.write_card(card.model_card(folder.path, name))
    folder.finish()
    logger.info(f"The model is in {folder.path}.")
    if args.push_to_hub:
        url = upload.push(folder.path, name, bool(args.hub_private_repo), args.hub_token, args.hub_revision)
        logger.info(f"Uploaded to {url}.")
