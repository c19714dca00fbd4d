"""The `init` command."""

import math
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from hf_zeroshot.commands.common import tune_process, without_tracebacks, working
from hf_zeroshot.runtime.errors import UsageError


class InitCommand(TyperCommand):
    """Reads `--retain ro it` as `--retain ro --retain it`, since the parser has no options of open length."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelt_out: list[str] = []
        for word in args:
            follows_code = spelt_out[-2:-1] == ["--retain"] or "".join(spelt_out[-1:]).startswith("--retain=")
            # A corpus may well have a folder called `it`, so a bare name is a path only when none came first.
            is_path = os.path.exists(word) and (args[0].startswith("-") or not word.isidentifier())
            spelt_out += ["--retain", word] if follows_code and not (word.startswith("-") or is_path) else [word]
        return super().parse_args(ctx, spelt_out)


@without_tracebacks("Choose a smaller --model, or close other programs.")
def init(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Your data: files, or folders of them.")],
    model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="A folder or Hub id to fine-tune. By default, a new model.")
    ] = None,
    minutes: Annotated[float | None, Option(metavar="N", help="How long training should take.")] = None,
    retain: Annotated[
        list[str] | None, Option(metavar="CODE ...", help="Languages of the model that it must not forget.")
    ] = None,
    output: Annotated[Path, Option(metavar="FILE", help="The recipe to write.")] = Path("recipe.yaml"),
) -> None:
    """Write a recipe that suits your files, the model and this machine."""
    if minutes is not None and not 0 < minutes < math.inf:
        raise UsageError(f"--minutes is {minutes:g}. It must be above 0.")
    from hf_zeroshot.runs.init.drafting import write_recipe

    # The timed trial has to run as `train` will.
    tune_process()
    with working():
        text = write_recipe(paths, output, model, minutes, " ".join(retain or ()).replace(",", " ").split())
    print(text)
