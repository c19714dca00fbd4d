"""The `inspect` command."""

import json
from typing import Annotated

from typer import Option

from hf_zeroshot.commands.common import Overrides, RecipePath, read_recipe, tune_process, without_tracebacks, working


@without_tracebacks("Lower data.workers, or read part of each entry with `lines`.")
def inspect(
    recipe: RecipePath,
    overrides: Overrides = None,
    examples: Annotated[int, Option(metavar="N", min=0, help="Examples of each direction.")] = 2,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of tables.")] = False,
) -> None:
    """Show what training would read, and how much time and memory it would take."""
    loaded = read_recipe(recipe, overrides)
    from hf_zeroshot.runs.inspection import inspect_recipe, inspection_text, without_verifying

    with working():
        rows = inspect_recipe(loaded, examples)
    print(json.dumps(rows, ensure_ascii=False, indent=1) if as_json else inspection_text(rows), flush=True)
    if not as_json:
        from hf_zeroshot.runs.dry_run import forecast_text

        tune_process()
        with working():
            forecast = forecast_text(without_verifying(loaded))
        print(f"\n{forecast}")
