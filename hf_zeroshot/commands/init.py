"""The `init` command."""

import math
import os
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from hf_zeroshot.commands.common import tune_process, without_tracebacks, working
from hf_zeroshot.runtime.errors import UsageError

_CODES = re.compile(r"([a-z]{2,3}([-_][A-Za-z0-9]{2,4})*(,|$))+")


class InitCommand(TyperCommand):
    """Reads `--retain ro it` as `--retain ro --retain it`, since the parser has no options of open length."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_value = {name for option in self.params if not getattr(option, "is_flag", True) for name in option.opts}
        option = ""
        paths: list[int] = []
        codes: list[int] = []
        for index, word in enumerate(args):
            if word.startswith("-"):
                option = word.partition("=")[0]
            elif index == 0 or args[index - 1] not in takes_value:
                # A corpus may well have a folder called `it`, so a word that looks like a code is taken for one.
                is_code = option == "--retain" and (_CODES.fullmatch(word) or not os.path.exists(word))
                (codes if is_code else paths).append(index)
                option = option if is_code else ""
        if codes and not paths and os.path.exists(args[codes[-1]]):
            codes.pop()
        spelt_out = [["--retain", word] if index in codes else [word] for index, word in enumerate(args)]
        return super().parse_args(ctx, [word for words in spelt_out for word in words])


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
    trim: Annotated[
        bool, Option("--trim", help="Keep only the tokens of your languages: a smaller, faster model.")
    ] = False,
    output: Annotated[Path, Option(metavar="FILE", help="The recipe to write.")] = Path("recipe.yaml"),
) -> None:
    """Write a recipe that suits your files, the model and this machine."""
    if minutes is not None and not 0 < minutes < math.inf:
        raise UsageError(f"--minutes is {minutes:g}. It must be above 0.")
    from hf_zeroshot.runs.init.drafting import write_recipe

    # The timed steps have to run as `train` will.
    tune_process()
    with working():
        text = write_recipe(paths, output, model, minutes, " ".join(retain or ()).replace(",", " ").split(), trim)
    print(text)
