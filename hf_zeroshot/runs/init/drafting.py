"""`init`"""

import logging
import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from hf_zeroshot.data.discovery.entries_found import discover
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.models.family import Family
from hf_zeroshot.runs.dry_run import cost_text, run_trial
from hf_zeroshot.runs.init import data_choices, model_choices, schedule_choices
from hf_zeroshot.runs.init.draft import Draft
from hf_zeroshot.runs.init.language_choices import choose_languages
from hf_zeroshot.runs.init.schedule_choices import Method
from hf_zeroshot.runs.starting_model import starting_family
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.runtime.processes import on_cpu
from hf_zeroshot.storage.written_files import write_whole

logger = logging.getLogger(__name__)


def write_recipe(
    paths: Sequence[Path], output: Path, model: str | None, minutes: float | None, retain: Sequence[str]
) -> str:
    """Writes a recipe for these files, this model and this machine, and returns what to tell the user."""
    _check_output(output)
    if retain and model is None:
        raise UsageError("--retain keeps a checkpoint's languages, and there is none. Add --model.")
    found, draft = discover(paths), Draft(output.stem)
    for note in found.notes:
        logger.warning(note)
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
    new_languages = choose_languages(draft, family, data) if family else []
    data_choices.leave_out_unscorable(draft, _known_to(family, data.languages))
    data = data_choices.choose_sampling(draft)

    device = torch.device("cpu") if on_cpu() else torch.empty(0, device=torch.accelerator.current_accelerator()).device
    method = Method.of(data, model is None, bool(new_languages), can_align=not (family and family.cannot_align))
    if model is None:
        model_choices.choose_new_model(draft, data, device, minutes)
    else:
        model_choices.choose_fine_tuning(draft, model, device, teachers=bool(method.ratio) + bool(retain))
    schedule_choices.choose_method(draft, method)
    trial = run_trial(draft.recipe(), data)
    schedule_choices.choose_length(draft, method, trial, minutes)
    if family:
        passes = draft.recipe().training["max_steps"] / trial.steps_per_pass
        model_choices.choose_checkpoints_dropout(draft, family.config, passes)

    cost = cost_text(trial, draft.recipe())
    draft.remarks.insert(0, f"Written by `hf-zeroshot init`. {cost}")
    _create(output, draft.text())
    return f"Wrote {output}. {cost}\nNext: hf-zeroshot train {shlex.quote(str(output))}"


def _known_to(family: Family | None, trained: Sequence[str]) -> Callable[[str], bool]:
    return lambda code: code in trained or (family is not None and family.can_write(code))


def _check_output(output: Path) -> None:
    if os.path.lexists(output):
        raise UsageError(f"{output} exists, and init never overwrites. Choose another --output, or remove it.")
    folder = next(parent for parent in output.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UsageError(f"Can't write {output}: {folder} is not a folder that you may write in. Change --output.")


def _create(output: Path, text: str) -> None:
    # The trial took a while.
    _check_output(output)
    output.parent.mkdir(parents=True, exist_ok=True)
    write_whole(output, text)
