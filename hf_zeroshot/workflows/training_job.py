"""A recipe made ready to train, and the model that training leaves."""

import logging
import math
from collections import Counter
from pathlib import Path
from typing import Any

from transformers import set_seed

from hf_zeroshot import hub
from hf_zeroshot.data.corpus import Corpus, warn_of_unknown_tokens
from hf_zeroshot.data.streaming import STREAMING_NOTICE, TextStream
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.evaluation.outputs import plan_outputs
from hf_zeroshot.models.freezing import freeze, merge_lora
from hf_zeroshot.recipe import Recipe
from hf_zeroshot.training.checkpoint_files import refuse_partial
from hf_zeroshot.training_args import ZeroShotTrainingArguments
from hf_zeroshot.workflows.evaluator import Evaluator
from hf_zeroshot.workflows.recipe_trainer import RecipeTrainer
from hf_zeroshot.workflows.starting_model import starting_model

logger = logging.getLogger(__name__)

_SHORTEST_OUTPUT_LIMIT = 64


class TrainingJob:
    """Making one finds every mistake that can be found before training, and changes no file of the run."""

    def __init__(self, recipe: Recipe, args: ZeroShotTrainingArguments, resumed: Path | None = None) -> None:
        self.data = TrainingData(recipe)
        self.trainer, self.evaluator = build_trainer(recipe, args, resumed, self.data)
        self.family = self.trainer._required_family
        self._resumed = resumed

    def run(self) -> tuple[Any, dict[str, Any]]:
        """The trained model, as anyone would load it, and its training log. Every process must call it."""
        trainer = self.trainer
        trainer.train(str(self._resumed) if self._resumed else None)
        model = trainer._decoding_model()
        merge_lora(model)
        vars(model).pop("forward", None)
        self.family.manifest.write(model.config)
        log = {"seed": trainer.args.seed, "steps": trainer.state.global_step, "seconds": round(trainer._seconds, 1)}
        log["history"] = [entry for entry in trainer.state.log_history if "train_runtime" not in entry]
        return model, log


def build_trainer(
    recipe: Recipe, args: ZeroShotTrainingArguments, resumed: Path | None = None, data: TrainingData | None = None
) -> tuple[RecipeTrainer, Evaluator]:
    """Finds every mistake that can be found before training, and changes no file of the run."""
    checkpoint = resumed or (Path(args.continue_from) if args.continue_from else None)
    if checkpoint:
        refuse_partial(checkpoint)
    if args.push_to_hub:
        hub.check_access(args.hub_model_id or Path(args.output_dir).resolve().name, args.hub_token)
    if recipe.data.monolingual and not args.denoising_ratio:
        logger.warning("data.monolingual trains the model only through denoising, and training.denoising_ratio is 0.")
    data = data or TrainingData(recipe)
    with args.main_process_first(local=False, desc="reading the data"):
        data.read()
    set_seed(args.seed)
    start = starting_model(recipe, data, checkpoint)
    data.check_languages(start.family)

    dataset: Corpus | TextStream
    with args.main_process_first(local=False, desc="tokenising"):
        dataset = data.stream if recipe.data.streaming else data.corpus(start.family)
    if args.process_index == 0:
        _describe(dataset)
        warn_of_unknown_tokens(data.unknown_rates(start.family))
    _set_decoding(start.model.generation_config, recipe, dataset, start.family.max_positions)

    evaluator = Evaluator(recipe, data)
    sets = [own.first(recipe.evaluation.validation_sentences) for own in data.entries.test_sets("validation")]
    validation = plan_outputs(sets, dataset.directions, data.wanted_directions(dataset.directions))
    trainer = RecipeTrainer(
        model=start.model,
        args=args,
        train_dataset=dataset,
        family=start.family,
        learning_rows=freeze(start.model, recipe.model, start.new_rows),
        validation=[
            output
            for output in validation
            if output.kind != "pivot" and start.family.can_write(output.test_set.direction[1])
        ],
        judge=evaluator.judge,
    )
    return trainer, evaluator


def _describe(dataset: Corpus | TextStream) -> None:
    if isinstance(dataset, TextStream):
        logger.warning(STREAMING_NOTICE)
        return
    dropped = sum((part.dropped for part in dataset.all_pairs), Counter())
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items()) or "none"
    logger.info(f"Training on {len(dataset):,} examples in {len(dataset.directions)} directions. Dropped: {reasons}.")


def _set_decoding(generation: Any, recipe: Recipe, dataset: Corpus | TextStream, max_positions: int) -> None:
    generation.num_beams = recipe.decoding.beams
    # transformers refuses to save settings that greedy search would ignore.
    generation.length_penalty = recipe.decoding.length_penalty if recipe.decoding.beams > 1 else None
    generation.early_stopping = generation.early_stopping if recipe.decoding.beams > 1 else None
    vars(generation).pop("language_contrast", None)
    if recipe.decoding.language_contrast:
        generation.language_contrast = recipe.decoding.language_contrast
    generation._from_model_config = False
    if recipe.model.name_or_path is None and isinstance(dataset, Corpus):
        # A new model has never seen anything longer, and `translate` splits its input by this limit.
        longest = max(int(lengths.max()) for lengths in dataset.lengths)
        generation.max_length = min(max_positions, max(_SHORTEST_OUTPUT_LIMIT, math.ceil(1.5 * longest)))
    elif generation.max_length is None and generation.max_new_tokens is None:
        generation.max_length = max_positions
