"""The `evaluate` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hf_zeroshot.commands.common import Overrides, RecipePath, read_recipe, tune_process, without_tracebacks, working


@without_tracebacks("Lower decoding.beams or evaluation.representation_sentences.")
def evaluate(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A model's folder or Hub id, or a folder with translations/.")
    ],
    recipe: RecipePath,
    overrides: Overrides = None,
    split: Annotated[str, Option(help="test or validation.")] = "test",
    output_dir: Annotated[Path | None, Option(metavar="DIR", help="By default, MODEL/eval/SPLIT.")] = None,
) -> None:
    """Score a model, or another tool's translations, on a recipe's data."""
    loaded = read_recipe(recipe, overrides)
    from hf_zeroshot.evaluation.tables import results_text
    from hf_zeroshot.runs.scoring import evaluate as workflow
    from hf_zeroshot.runtime.processes import join_processes, leave_processes

    tune_process()
    with working():
        join_processes(loaded.training.get("ddp_timeout"))
        results = workflow.evaluate(model, loaded, split, output_dir)
        leave_processes()
    if results:
        print(results_text(results))
