"""Makes a recipe ready to train, and trains it."""

import logging
import math
from collections import Counter
from pathlib import Path

from transformers import GenerationConfig, PreTrainedModel, set_seed

from hf_zeroshot.data.corpus import Corpus, warn_of_unknown_tokens
from hf_zeroshot.data.streaming import STREAMING_NOTICE, TextStream
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.evaluation.outputs import plan_outputs
from hf_zeroshot.evaluation.records import TrainingLog
from hf_zeroshot.languages.directions import Direction
from hf_zeroshot.models.editing.freezing import freeze, merge_lora
from hf_zeroshot.recipe.schema import Recipe
from hf_zeroshot.runs.arguments import training_arguments
from hf_zeroshot.runs.resolution import Facts, resolved
from hf_zeroshot.runs.scoring.evaluator import Evaluator
from hf_zeroshot.runs.starting_model import StartingModel, starting_model
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.runtime.processes import on_main_process
from hf_zeroshot.shipping import upload
from hf_zeroshot.storage.checkpoint_files import refuse_partial
from hf_zeroshot.synthetic.external_teacher import ExternalTeacher
from hf_zeroshot.trainer import ZeroShotTrainer
from hf_zeroshot.training.defaults import Choice
from hf_zeroshot.training.frozen_rows import FrozenRows
from hf_zeroshot.training.validation import Validation
from hf_zeroshot.training_args import ZeroShotTrainingArguments

logger = logging.getLogger(__name__)

_SHORTEST_OUTPUT_LIMIT = 64


class TrainingJob:
    """Resolves a recipe, and builds its model, data and trainer.

    Making one finds every mistake that can be found before training, and changes no file of the run. Every process
    must make one.

    Args:
        recipe: It may leave settings open. `job.recipe` has their values, and `job.choices` the reasons.
        args: What `training_arguments` gives for that recipe.
        resumed: The checkpoint to go on from.
        data: The recipe's data, if it has been read already.
    """

    def __init__(
        self,
        recipe: Recipe,
        args: ZeroShotTrainingArguments,
        resumed: Path | None = None,
        data: TrainingData | None = None,
    ) -> None:
        self._resumed = resumed
        checkpoint = resumed or (Path(args.continue_from) if args.continue_from else None)
        _check_settings(recipe, args, checkpoint)
        self.data = data = data or TrainingData(recipe)
        with args.main_process_first(local=False, desc="reading the data"):
            data.read()

        def make_model() -> StartingModel:
            set_seed(args.seed)
            start = starting_model(recipe, data, checkpoint)
            data.check_languages(start.family)
            return start

        # The rules measure a model that exists, and choose the shape of one that doesn't.
        start = make_model() if recipe.model.name_or_path or checkpoint else None
        self.choices = on_main_process(lambda: _choices(recipe, args, data, start))
        recipe = resolved(recipe, {key: choice.value for key, choice in self.choices.items()})
        args = training_arguments(recipe)
        start = start or make_model()
        self.family = start.family.with_directions(data.directions, data.joined_directions)
        self.family.metadata.write(start.model.config)

        dataset: Corpus | TextStream
        with args.main_process_first(local=False, desc="tokenising"):
            dataset = data.stream if recipe.data.streaming else data.corpus(self.family)
        if args.process_index == 0:
            _describe(dataset)
            warn_of_unknown_tokens(data.unknown_rates(start.family))
        generation = start.model.generation_config
        decoding = recipe.decoding.resolved(generation if recipe.model.name_or_path else None)
        self.recipe = recipe = recipe.model_copy(update={"decoding": decoding})
        _set_decoding(generation, recipe, dataset, start.family.max_positions)
        if args.teacher:
            ExternalTeacher(self.family, args).check_languages(dataset.directions)
        self.evaluator = Evaluator(recipe, data)

        learning_rows = freeze(start.model, recipe.model, start.new_rows)
        validation = self._validation(recipe.evaluation.validation_sentences, dataset.directions)
        validation.refuse_unknown_metric(args.metric_for_best_model)
        self.trainer = ZeroShotTrainer(
            start.model, args, None, dataset, validation or None, processing_class=start.family.tokenizer
        )
        self.trainer.frozen_rows = None if learning_rows is None else FrozenRows(learning_rows)

    def _validation(self, sentences: int, trained: list[Direction]) -> Validation:
        sets = [test_set.first(sentences) for test_set in self.data.entries.test_sets("validation")]
        outputs = [
            output
            for output in plan_outputs(sets, trained, self.data.wanted_directions(trained), self.data.joined_directions)
            if output.kind != "pivot" and self.family.languages.can_write(output.test_set.direction[1])
        ]
        return Validation(outputs, self.evaluator.judge, self.family)

    def run(self) -> tuple[PreTrainedModel, TrainingLog]:
        """Trains, and returns the model as anyone would load it, with its log. Every process must call it."""
        trainer = self.trainer
        trainer.train(str(self._resumed) if self._resumed else None)
        with trainer.whole_model() as model:
            merge_lora(model)
        # Mixed precision wraps it.
        vars(model).pop("forward", None)
        return model.to(trainer.args.device), {
            "seed": trainer.args.seed,
            "steps": trainer.state.global_step,
            "seconds": round(trainer.throughput.seconds, 1),
            "history": [entry for entry in trainer.state.log_history if "train_runtime" not in entry],
        }


def _choices(
    recipe: Recipe, args: ZeroShotTrainingArguments, data: TrainingData, start: StartingModel | None
) -> dict[str, Choice]:
    """Chooses the open settings. Without `method` only those of synthetic pairs are, if there are any pairs."""
    if not (args.method or args.uses_synthetic_data):
        return {}
    return Facts.gather(recipe, data, start, args).choices(recipe)


def _check_settings(recipe: Recipe, args: ZeroShotTrainingArguments, checkpoint: Path | None) -> None:
    if checkpoint:
        refuse_partial(checkpoint)
    if args.push_to_hub:
        upload.check_access(args.hub_model_id or Path(args.output_dir).resolve().name, args.hub_token)
    if recipe.data.retain and recipe.model.name_or_path is None:
        raise UsageError("data.retain keeps a checkpoint's languages, and there is none. Set model.name_or_path.")
    if recipe.data.monolingual and not args.denoising_ratio:
        logger.warning("data.monolingual trains the model only through denoising, and training.denoising_ratio is 0.")


def _describe(dataset: Corpus | TextStream) -> None:
    if isinstance(dataset, TextStream):
        logger.warning(STREAMING_NOTICE)
        return
    dropped = sum((part.dropped for part in dataset.all_pairs), Counter())
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items()) or "none"
    logger.info(f"Training on {len(dataset):,} examples in {len(dataset.directions)} directions. Dropped: {reasons}.")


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
    if recipe.model.name_or_path is None and isinstance(dataset, Corpus):
        # A new model has never seen anything longer, and `translate` splits its input by this limit.
        longest = max(int(lengths.max()) for lengths in dataset.lengths)
        generation.max_length = min(max_positions, max(_SHORTEST_OUTPUT_LIMIT, math.ceil(1.5 * longest)))
    elif generation.max_length is None and generation.max_new_tokens is None:
        generation.max_length = max_positions
