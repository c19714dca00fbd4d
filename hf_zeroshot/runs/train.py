"""Takes a recipe to a finished run: trains or resumes it, saves the model and scores it."""

import logging
import math
import shlex
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from transformers import GenerationConfig, set_seed

from hf_zeroshot.common.devices import inference_dtype, on_main_process, release_memory
from hf_zeroshot.common.errors import Diverged
from hf_zeroshot.common.files import writing_alone
from hf_zeroshot.common.stored import newest_whole_checkpoint, refuse_partial
from hf_zeroshot.data.corpus import Corpus
from hf_zeroshot.data.pairs import counted
from hf_zeroshot.data.streaming import STREAMING_NOTICE, TextStream
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.evaluation.records import Results, TrainingLog
from hf_zeroshot.evaluation.verdict import means_table
from hf_zeroshot.models.freezing import freeze, merge_lora
from hf_zeroshot.models.loading import refuse_untrainable
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.models.saving import cast_for_saving
from hf_zeroshot.recipe.schema import Recipe
from hf_zeroshot.runs.arguments import Facts, resolved, training_arguments
from hf_zeroshot.runs.evaluator import Evaluator
from hf_zeroshot.runs.folder import SETTING, RunFolder
from hf_zeroshot.runs.starting_model import (
    StartingModel,
    fit_new_characters,
    guessed_tokens,
    is_made_to_measure,
    starting_model,
)
from hf_zeroshot.shipping.hub import check_access, model_card, push
from hf_zeroshot.trainer import ZeroShotTrainer
from hf_zeroshot.training.auto import choices_text
from hf_zeroshot.training.defaults import Choice
from hf_zeroshot.training.validation import Validation
from hf_zeroshot.training_args import ZeroShotTrainingArguments

logger = logging.getLogger(__name__)

_SHORTEST_OUTPUT_LIMIT = 64
# A learning rate above this breaks any model, so a tenth of it would be no advice.
_HIGHEST_ADVISED_RATE = 1e-3


class TrainingJob:
    """Resolves a recipe, and builds its model, data and trainer.

    Making one finds every mistake that can be found before training, and changes no file of the run. Every process
    must make one.

    Args:
        recipe: It may leave settings open. `job.recipe` has their values, and `job.choices` the reasons.
        args: What `training_arguments` gives for that recipe.
        resumed: The checkpoint to go on from.
        data: The recipe's data, if it has been read already.
        is_dry_run: Whether the steps are only timed, so that what the model has learnt does not matter.
    """

    def __init__(
        self,
        recipe: Recipe,
        args: ZeroShotTrainingArguments,
        resumed: Path | None = None,
        data: TrainingData | None = None,
        is_dry_run: bool = False,
    ) -> None:
        self._resumed = resumed
        checkpoint = resumed or (Path(args.continue_from) if args.continue_from else None)
        if checkpoint:
            refuse_partial(checkpoint)
        if recipe.model.name_or_path:
            refuse_untrainable(recipe.model.name_or_path)
        self.data = data = data or TrainingData(recipe)
        with args.main_process_first(local=False, desc="reading the data"):
            data.read()

        def make_model() -> StartingModel:
            set_seed(args.seed)
            start = starting_model(recipe, data, checkpoint)
            data.check_languages(start.family)
            if start.new_rows and not (recipe.data.streaming or is_dry_run):
                fit_new_characters(start, data.pairs)
            return start

        # The rules measure a model that exists, and choose the shape of one that doesn't.
        start = make_model() if checkpoint or not is_made_to_measure(recipe) else None
        self.choices: dict[str, Choice] = {}
        # Without `method`, only the settings of synthetic pairs are chosen.
        if args.method or args.synthetic_ratios:
            self.choices = on_main_process(lambda: Facts.gather(recipe, data, start, args).choices(recipe))
        recipe = resolved(recipe, {key: choice.value for key, choice in self.choices.items()})
        args = training_arguments(recipe)
        if recipe.data.monolingual and not args.uses_monolingual_text:
            logger.warning(
                "data.monolingual is not trained on. Set training.method to auto, or set one of autoencoding_ratio, "
                "denoising_ratio and back_translation_ratio."
            )
        start = start or make_model()
        self.family = start.family.with_directions(data.directions, data.joined_directions)
        self.family.metadata.write(start.model.config)

        dataset: Corpus | TextStream
        with args.main_process_first(local=False, desc="tokenising"):
            dataset = data.stream if recipe.data.streaming else data.corpus(self.family)
        if args.process_index == 0:
            _describe(dataset)
            data.warn_of_unknown_tokens(start.family)
        generation = start.model.generation_config
        decoding = recipe.decoding.resolved(generation if recipe.model.name_or_path else None)
        self.recipe = recipe = recipe.model_copy(update={"decoding": decoding})
        _set_decoding(generation, recipe, dataset, start.family.max_positions)
        self.evaluator = Evaluator(recipe, data)

        frozen_rows = freeze(start.model, recipe.model, start.new_rows)
        most = recipe.evaluation.validation_sentences
        sets = [part.sample(most) for part in data.scorable_sets("validation", self.family)]
        trained, wanted = dataset.directions, data.wanted_directions(dataset.directions)
        validation = Validation(sets, self.family, trained, wanted, data.joined_directions, self.evaluator.judge)
        validation.refuse_unknown_metric(args.metric_for_best_model)
        self.args, self.model, self._saved_dtype = args, start.model, start.saved_dtype
        self.trainer = ZeroShotTrainer(
            start.model, args, None, dataset, validation or None, processing_class=start.family.tokenizer
        )
        self.trainer.frozen_rows, self.trainer.not_retained = frozen_rows, guessed_tokens(start)
        # The trainer would refuse them too, but only after the folder was changed and the baseline scored.
        if not resumed:
            self.trainer.data_module.refuse_idle_terms()

    def run(self) -> TrainingLog:
        """Trains, and leaves only `model`, as anyone would load it, and its `family`. Every process must call it."""
        trainer = self.trainer
        trainer.train(str(self._resumed) if self._resumed else None)
        times = trainer.stopwatch.times()
        log: TrainingLog = {
            "seed": self.args.seed,
            "steps": trainer.state.global_step,
            "seconds": times["seconds"],
            "processor_seconds": times["processor_seconds"],
            "history": [_finite(entry) for entry in trainer.state.log_history if "train_runtime" not in entry],
        }
        # Training adds to the metadata, such as the languages that it has taught a form of address in.
        self.family = self.family.with_metadata(**vars(ModelMetadata.read(self.model.config)))
        with trainer.whole_model() as model:
            merge_lora(model)
        # Mixed precision wraps it.
        vars(model).pop("forward", None)
        self.family.metadata.write(model.config)
        trainer.optimizer.state.clear()
        del trainer, self.trainer, self.model
        cast_for_saving(model, self._saved_dtype)
        release_memory(self.args.device)
        self.model = model.to(self.args.device)
        return log


def _finite(entry: dict[str, float]) -> dict[str, object]:
    """Leaves out what JSON can't hold, such as the gradient's norm after an overflow in fp16."""
    return {name: value for name, value in entry.items() if not isinstance(value, float) or math.isfinite(value)}


def _describe(dataset: Corpus | TextStream) -> None:
    if isinstance(dataset, TextStream):
        logger.warning(STREAMING_NOTICE)
        return
    sentences = [f"Training on {len(dataset):,} examples in {len(dataset.directions)} directions."]
    if dropped := counted(dataset.dropped):
        sentences.append(f"Dropped: {dropped}.")
    if split := sum(dataset.split_rows.values()):
        sentences.append(f"Split {split:,} long rows into sentences.")
    logger.info(" ".join(sentences))


def _set_decoding(
    generation: GenerationConfig, recipe: Recipe, dataset: Corpus | TextStream, max_positions: int
) -> None:
    decoding = recipe.decoding
    generation.num_beams = decoding.beams
    # transformers refuses to save settings that greedy search would ignore.
    generation.length_penalty = decoding.length_penalty if decoding.beams != 1 else None
    generation.early_stopping = generation.early_stopping if decoding.beams != 1 else None
    vars(generation).pop("language_contrast", None)
    if decoding.language_contrast:
        generation.language_contrast = decoding.language_contrast
    generation._from_model_config = False
    is_new = is_made_to_measure(recipe)
    is_update = not is_new and generation.max_length and RunFolder(str(recipe.model.name_or_path)).is_run
    if (is_new or is_update) and isinstance(dataset, Corpus):
        # The model has never seen anything longer, and `translate` splits its input by this limit.
        longest = max(int(lengths.max()) for lengths in dataset.lengths)
        least = generation.max_length if is_update else _SHORTEST_OUTPUT_LIMIT
        generation.max_length = min(max_positions, max(least, math.ceil(1.5 * longest)))
    elif generation.max_length is None and generation.max_new_tokens is None:
        generation.max_length = max_positions


def train(recipe: Recipe, overwrite: bool = False) -> Results | None:
    """Trains a recipe or resumes it, and scores it. Every process must call it.

    Args:
        recipe: What `load_recipe` gives.
        overwrite: Start again in a `training.output_dir` that holds a run. Its model stays until the new one is saved.

    Returns:
        The results, in the main process of a recipe that has test data.
    """
    args = training_arguments(recipe)
    Evaluator(recipe, TrainingData(recipe))  # It refuses mistakes in what is to be scored, before any data is read.
    # The run has this name on the Hub, and in its card.
    name = (args.push_to_hub and args.hub_model_id) or Path(args.output_dir).resolve().name
    if args.push_to_hub:
        check_access(name, args.hub_token, bool(args.hub_private_repo))
    folder = RunFolder(args.output_dir)
    with ExitStack() as held:
        on_main_process(lambda: held.enter_context(writing_alone(folder.path, SETTING)))
        job, resumed = _begin(recipe, args, folder, overwrite)
        if resumed:
            logger.info(f"Resuming from {resumed}.")
        elif start := job.evaluator.score_start("test", folder.path, beside=job.model):
            logger.info(means_table(start, "before training (test)"))
        try:
            log = job.run()
        except Diverged as error:
            raise Diverged(f"{error}\n{_after_divergence(folder.path, job.args)}") from None
        model, evaluator = job.model, job.evaluator
        on_main_process(lambda: folder.save_model(model, job.family, job.recipe, job.data, log))

        # It is scored in the precision that `translate` would use here.
        cast_for_saving(model, inference_dtype(model.device, model.dtype, model_type=model.config.model_type))
        engine = ModelEngine(model, job.family)
        results = evaluator.of_model(engine, "test", folder.path, log) if evaluator.has("test") else None
        found = evaluator.routes_and_unusable(engine)
        if args.process_index == 0:
            folder.store_verdict(**found)
            folder.finish(model_card(folder.path, name))
            logger.info(f"The model is in {folder.path}.")
            if args.push_to_hub:
                push(folder.path, name, bool(args.hub_private_repo), args.hub_token, args.hub_revision)
    return results


def _begin(
    recipe: Recipe, args: ZeroShotTrainingArguments, folder: RunFolder, overwrite: bool
) -> tuple[TrainingJob, Path | None]:
    """Returns the job and the checkpoint that it resumes. Every refusal comes before the first change to the folder."""
    # Whoever stops `train --overwrite` is told to give the same command again, which must not undo the work.
    if overwrite and on_main_process(lambda: folder.was_stopped_in(recipe, args.world_size)):
        logger.info("The same recipe was stopped here, so it goes on. To start again, delete its checkpoints.")
        overwrite = False
    resumed = on_main_process(lambda: folder.checkpoint_to_resume(recipe, overwrite))
    if resumed is None and args.resume_from_checkpoint:
        resumed = Path(args.resume_from_checkpoint)
    if resumed:
        recipe = on_main_process(partial(RunFolder(resumed.parent).as_begun, recipe))
        args = training_arguments(recipe)
    job = TrainingJob(recipe, args, resumed)

    def check_and_begin() -> None:
        if job.evaluator.has("test"):
            job.evaluator.refuse_replacing(folder.path, "test", SETTING)
        chosen = {f"decoding.{key}": value for key, value in job.recipe.decoding if dict(recipe.decoding)[key] is None}
        chosen |= {key: choice.value for key, choice in job.choices.items()}
        folder.begin(job.recipe, args, chosen, job.data, resumed)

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
