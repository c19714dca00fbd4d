"""Takes a recipe to a finished run: trains or resumes it, saves the model, scores it and writes its card."""

import logging
import shlex
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.evaluation.records import Results
from hf_zeroshot.evaluation.tables import start_text
from hf_zeroshot.recipe.schema import Recipe
from hf_zeroshot.runs.arguments import training_arguments
from hf_zeroshot.runs.run_folder import SETTING, RunFolder
from hf_zeroshot.runs.run_inputs import input_contents
from hf_zeroshot.runs.scoring import evaluation_folder
from hf_zeroshot.runs.scoring.evaluator import Evaluator
from hf_zeroshot.runs.training_job import TrainingJob, repository_name
from hf_zeroshot.runtime.errors import Diverged, UsageError
from hf_zeroshot.runtime.processes import on_main_process
from hf_zeroshot.shipping import card, upload
from hf_zeroshot.storage.checkpoint_files import newest_whole_checkpoint
from hf_zeroshot.storage.lock import writing_alone
from hf_zeroshot.training.auto import choices_text
from hf_zeroshot.training_args import ZeroShotTrainingArguments

logger = logging.getLogger(__name__)

# A learning rate above this breaks any model, so a tenth of it would be no advice.
_HIGHEST_ADVISED_RATE = 1e-3


def train(recipe: Recipe, overwrite: bool = False, show: Callable[[str], None] = logger.info) -> Results | None:
    """Trains a recipe or resumes it, and scores it. Every process must call it.

    Args:
        recipe: What `load_recipe` gives.
        overwrite: Start again in a `training.output_dir` that holds a run. Its model stays until the new one is saved.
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
        elif start := job.evaluator.score_start("test", folder.path, beside=job.model):
            show(start_text(start))
        try:
            trained = job.run()
        except Diverged as error:
            raise Diverged(f"{error}\n{_after_divergence(folder.path, job.args)}") from None
        has_baseline = job.recipe.evaluation.baseline or bool(job.recipe.data.retain)
        on_main_process(lambda: folder.save_model(trained.save, trained.log, has_baseline))

        engine, results = trained.into_engine(), None
        if job.evaluator.has("test"):
            results = job.evaluator.of_model(engine, "test", folder.path, trained.log)
        routes = job.evaluator.choose_routes(engine)
        if args.process_index == 0:
            folder.store_routes(routes)
            _finish(folder, job.args)
    return results


def _begin(
    recipe: Recipe, args: ZeroShotTrainingArguments, folder: RunFolder, overwrite: bool
) -> tuple[TrainingJob, Path | None]:
    """Returns the job and the checkpoint that it resumes. Every refusal comes before the first change to the folder."""
    resumed = on_main_process(lambda: folder.checkpoint_to_resume(recipe, overwrite))
    if resumed is None and args.resume_from_checkpoint:
        resumed = Path(args.resume_from_checkpoint)
    if resumed:
        begun = RunFolder(resumed.parent)
        recipe = on_main_process(lambda: begun.as_begun(recipe))
        args = training_arguments(recipe)
    job = TrainingJob(recipe, args, resumed)

    def check_and_begin() -> None:
        entries, resolved = job.data.entries, job.recipe
        if job.evaluator.has("test"):
            evaluation_folder.refuse_replacing(folder.path, entries, "test", SETTING, resolved.evaluation.baseline)
        chosen = {key: choice.value for key, choice in job.choices.items()}
        chosen |= {
            f"decoding.{key}": value for key, value in resolved.decoding if getattr(recipe.decoding, key) is None
        }
        folder.begin(resolved, chosen, input_contents(resolved, entries), args.world_size, resumed)

    on_main_process(check_and_begin)
    if args.method and job.choices:
        logger.info(choices_text(job.choices))
    return job, resumed


def _after_divergence(run: Path, args: ZeroShotTrainingArguments) -> str:
    """Says what to add to the command. A plain resume would be refused, since the learning rate has changed."""
    rate = f"training.learning_rate={min(args.learning_rate / 10, _HIGHEST_ADVISED_RATE):.1g}"
    advice = f"To start again, add to the same command: {rate} --overwrite"
    # Weights that took steps at such a rate are ruined, even while they are finite.
    if args.learning_rate <= 10 * _HIGHEST_ADVISED_RATE and (checkpoint := newest_whole_checkpoint(run)):
        onwards = [rate, f"training.continue_from={checkpoint}", f"{SETTING}={run.resolve()}-continued"]
        advice += f"\nTo go on from {checkpoint.name} instead, add: {shlex.join(onwards)}"
    return advice


def _finish(folder: RunFolder, args: ZeroShotTrainingArguments) -> None:
    name = repository_name(args)
    folder.finish(card.model_card(folder.path, name))
    logger.info(f"The model is in {folder.path}.")
    if args.push_to_hub:
        upload.push(folder.path, name, bool(args.hub_private_repo), args.hub_token, args.hub_revision)
