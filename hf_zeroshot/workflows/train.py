"""`train`"""

import json
import logging
from pathlib import Path
from typing import Any

from hf_zeroshot import hub
from hf_zeroshot.decoding.engine import ModelEngine
from hf_zeroshot.errors import UsageError
from hf_zeroshot.models.loading import save_tokenizer
from hf_zeroshot.recipe import Recipe
from hf_zeroshot.training.checkpoint_files import STAGING, reporting_failed_write
from hf_zeroshot.workflows.arguments import training_arguments
from hf_zeroshot.workflows.run_folder import TRAINING_LOG, RunFolder
from hf_zeroshot.workflows.training_job import TrainingJob

logger = logging.getLogger(__name__)


def train(recipe: Recipe, overwrite: bool = False) -> dict[str, Any] | None:
    """Returns the results, in the main process of a recipe that has test data."""
    args = training_arguments(recipe)
    folder, is_main = RunFolder(args.output_dir), args.process_index == 0
    resumed = folder.checkpoint_to_resume(recipe, overwrite)
    if resumed is None and args.resume_from_checkpoint:
        resumed = Path(args.resume_from_checkpoint)
    if overwrite:
        folder.refuse_deleting(args.continue_from, args.resume_from_checkpoint, recipe.model.name_or_path)
    if recipe.evaluation.baseline and recipe.model.name_or_path is None:
        raise UsageError(
            "evaluation.baseline scores the starting checkpoint, and there is none. Set model.name_or_path."
        )
    job = TrainingJob(recipe, args, resumed)
    trainer, evaluator, family = job.trainer, job.evaluator, job.family

    if is_main:
        folder.begin(recipe, overwrite)
    trainer.accelerator.wait_for_everyone()
    if resumed:
        logger.info(f"Resuming from {resumed}.")
    model, log = job.run()
    if is_main:
        with reporting_failed_write(f"the model to {folder.path}", folder.path / STAGING):
            model.save_pretrained(folder.path)
            save_tokenizer(family.tokenizer, folder.path)
            (folder.path / TRAINING_LOG).write_text(json.dumps(log), encoding="utf-8")
    results = (
        evaluator.of_model(ModelEngine(model, family), "test", folder.path, log) if evaluator.has("test") else None
    )
    if is_main:
        (folder.path / "README.md").write_text(
            hub.model_card(folder.path, trainer.hub_model_id or folder.path.name), encoding="utf-8"
        )
        folder.finish()
        logger.info(f"The model is in {folder.path}.")
        if args.push_to_hub:
            url = hub.push(
                folder.path, trainer.hub_model_id, bool(args.hub_private_repo), args.hub_token, args.hub_revision
            )
            logger.info(f"Uploaded to {url}.")
    return results
