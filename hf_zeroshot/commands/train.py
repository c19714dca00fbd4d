"""The `train` command."""

import sys
from contextlib import suppress
from typing import Annotated

from typer import Option

from hf_zeroshot.commands.common import (
    SMALLER_BATCHES,
    Overrides,
    RecipePath,
    read_recipe,
    tune_process,
    without_tracebacks,
    working,
)


@without_tracebacks(SMALLER_BATCHES)
def train(
    recipe: RecipePath,
    overrides: Overrides = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Start again, and replace the run in output_dir.")] = False,
) -> None:
    """Train a recipe, or resume it, and score it if it has test data."""
    loaded = read_recipe(recipe, overrides)
    from hf_zeroshot.evaluation.tables import closing_text
    from hf_zeroshot.runs import train as workflow
    from hf_zeroshot.runtime.processes import leave_processes

    tune_process()
    results_stream = sys.stdout

    def show(text: str) -> None:
        # A reader that has gone must not stop the training that follows.
        with suppress(OSError):
            print(text, end="\n\n", file=results_stream, flush=True)

    with working():
        results = workflow.train(loaded, overwrite, show)
        leave_processes()
    if results:
        print(closing_text(results))
