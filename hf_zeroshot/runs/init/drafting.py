"""Writes a recipe that suits the user's files, model and machine."""

import logging
import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from hf_zeroshot.data.discovery.entries_found import discover
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.footprint import ModelSize
from hf_zeroshot.models.loading import refuse_untrainable
from hf_zeroshot.recipe.schema import Recipe
from hf_zeroshot.runs.dry_run import measure, time_steps
from hf_zeroshot.runs.init import data_choices
from hf_zeroshot.runs.init.draft import Draft
from hf_zeroshot.runs.init.language_choices import choose_languages
from hf_zeroshot.runs.init.schedule_choices import choose_schedule
from hf_zeroshot.runs.starting_model import starting_family, trimmed_vocabulary_size
from hf_zeroshot.runtime.errors import UsageError, require_extra
from hf_zeroshot.storage.written_files import write_whole

logger = logging.getLogger(__name__)

# The fraction of a checkpoint's weights that trimming must save for `init` to suggest it.
_WORTH_TRIMMING = 0.1


def write_recipe(
    paths: Sequence[Path], output: Path, model: str | None, minutes: float | None, retain: Sequence[str], trim: bool
) -> str:
    """Writes a recipe for these files, this model and this machine, and returns what to tell the user."""
    _check_output(output)
    if retain and model is None:
        raise UsageError("--retain keeps a checkpoint's languages, and there is none. Add --model.")
    if trim and model is None:
        raise UsageError("--trim cuts a checkpoint's vocabulary down, and there is none. Add --model.")
    if model is not None:
        refuse_untrainable(model)
    found, draft = discover(paths), Draft(output.stem)
    logger.info(found.plan)
    draft.choose("training.output_dir", f"runs/{output.stem}", "gets the model, its scores and a report")
    if any(Path("runs", output.stem).glob("*")):
        draft.warn(f"runs/{output.stem} is not empty. Change training.output_dir, or train with --overwrite.")
    if model is not None:
        model = os.path.abspath(model) if Path(model).exists() else model
        draft.choose("model.name_or_path", model, "the checkpoint to fine-tune")
    data_choices.choose_entries(draft, found)
    if retain:
        draft.choose("data.retain", list(retain), "kept by training on what the checkpoint writes in them")

    data = TrainingData(draft.recipe())
    data.read()
    family = starting_family(draft.recipe(), data) if model else None
    if family and choose_languages(draft, family, data):
        family = starting_family(draft.recipe(), data)
    data_choices.leave_out_unscorable(draft, _known_to(family, data.languages))
    data = data_choices.choose_sampling(draft)

    if trim:
        draft.choose("model.trim_vocabulary", True, "keeps only the tokens of these languages, and loses the others")
    draft.choose("training.method", "auto", "chooses the other settings, and lists them when the run starts")
    facts = measure(draft.recipe(), data, minutes)
    if facts.resolve(draft.recipe()).model.lora:
        require_extra("peft", "Training this model in the free memory")
    dry_run = time_steps(facts.resolve(draft.recipe()), data)
    choose_schedule(draft, facts, dry_run, data)
    for key, choice in facts.choices(draft.recipe()).items():
        if not choice.is_detail:
            draft.choose(key, choice.value, choice.reason)

    remarks = [dry_run.cost_text(facts.resolve(draft.recipe()), data)]
    if family:
        remarks += _trimming_remarks(family, draft.recipe(), data)
    _create(output, draft.text(" ".join(["Written by `hf-zeroshot init`.", *remarks])))
    return "\n".join([f"Wrote {output}.", *remarks, f"Next: hf-zeroshot train {shlex.quote(str(output))}"])


def _trimming_remarks(family: Family, recipe: Recipe, data: TrainingData) -> list[str]:
    """Says what trimming the vocabulary saves, if it was asked for or would be worth asking for."""
    size, is_asked = ModelSize.of(family.config), recipe.model.trim_vocabulary
    if not is_asked and size.embedding_weights < _WORTH_TRIMMING * size.weights:
        return []
    trimmed = size.with_vocabulary(trimmed_vocabulary_size(family, recipe, data))
    saved = 1 - trimmed.weights / size.weights
    effect = f"about {trimmed.vocabulary:,} of {size.vocabulary:,} tokens, which saves {saved:.0%} of the weights"
    if is_asked:
        return [f"Trimming keeps {effect}."]
    return [f"--trim would keep {effect} but loses all other languages."] if saved >= _WORTH_TRIMMING else []


def _known_to(family: Family | None, trained: Sequence[str]) -> Callable[[str], bool]:
    return lambda code: code in trained or (family is not None and family.languages.can_write(code))


def _check_output(output: Path) -> None:
    if os.path.lexists(output):
        raise UsageError(f"{output} exists, and init never overwrites. Choose another --output, or remove it.")
    folder = next(parent for parent in output.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UsageError(f"Can't write {output}: {folder} is not a folder that you may write in. Change --output.")


def _create(output: Path, text: str) -> None:
    # The dry run took a while.
    _check_output(output)
    output.parent.mkdir(parents=True, exist_ok=True)
    write_whole(output, text)
