"""`train`"""

import json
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
from hf_zeroshot.decoding.engine import ModelEngine
from hf_zeroshot.errors import UsageError
from hf_zeroshot.evaluation.outputs import plan_outputs
from hf_zeroshot.models.freezing import freeze, merge_lora
from hf_zeroshot.models.loading import save_tokenizer
from hf_zeroshot.recipe import Recipe
from hf_zeroshot.training.checkpoints import STAGING, refuse_partial, reporting_failed_write
from hf_zeroshot.training_args import ZeroShotTrainingArguments
from hf_zeroshot.workflows.arguments import training_arguments
from hf_zeroshot.workflows.evaluate import Evaluator
from hf_zeroshot.workflows.recipe_trainer import RecipeTrainer
from hf_zeroshot.workflows.run_folder import TRAINING_LOG, RunFolder
from hf_zeroshot.workflows.starting_model import starting_model

logger = logging.getLogger(__name__)

_SHORTEST_OUTPUT_LIMIT = 64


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
    trainer, evaluator = build_trainer(recipe, args, resumed)

    if is_main:
        folder.begin(recipe, overwrite)
    trainer.accelerator.wait_for_everyone()
    if resumed:
        logger.info(f"Resuming from {resumed}.")
    trainer.train(str(resumed) if resumed else None)

    model, family = trainer._decoding_model(), trainer._required_family
    merge_lora(model)
    log = {"seed": args.seed, "steps": trainer.state.global_step, "seconds": round(trainer._seconds, 1)}
    log["history"] = [entry for entry in trainer.state.log_history if "train_runtime" not in entry]
    if is_main:
        with reporting_failed_write(f"the model to {folder.path}", folder.path / STAGING):
            family.manifest.write(model.config)
            model.save_pretrained(folder.path)
            save_tokenizer(family.tokenizer, folder.path)
            (folder.path / TRAINING_LOG).write_text(json.dumps(log), encoding="utf-8")
    # Scored as anyone would load it: in full precision, without the trainer's wrappers.
    vars(model).pop("forward", None)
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


def build_trainer(
    recipe: Recipe, args: ZeroShotTrainingArguments, resumed: Path | None = None
) -> tuple[RecipeTrainer, Evaluator]:
    """Finds every mistake that can be found before training, and changes no file of the run."""
    checkpoint = resumed or (Path(args.continue_from) if args.continue_from else None)
    if checkpoint:
        refuse_partial(checkpoint)
    if args.push_to_hub:
        hub.check_access(args.hub_model_id or Path(args.output_dir).resolve().name, args.hub_token)
    if recipe.data.monolingual and not args.denoising_ratio:
        logger.warning("data.monolingual trains the model only through denoising, and training.denoising_ratio is 0.")
    data = TrainingData(recipe)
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
