"""The `translate` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hf_zeroshot.commands.common import ModelName, tune_process, without_tracebacks


@without_tracebacks("Lower --beams, or use --device cpu or an int8 export.")
def translate(
    model: ModelName,
    source: Annotated[str, Option("--from", metavar="LANGUAGE", help="The text's language.")],
    target: Annotated[str, Option("--to", metavar="LANGUAGE", help="The language wanted.")],
    file: Annotated[Path | None, Argument(metavar="[FILE]", help="UTF-8 text. By default, stdin.")] = None,
    via: Annotated[list[str] | None, Option(metavar="LANGUAGE", help="A pivot. Repeat it for a chain.")] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="REGEX", help="Leave its matches as they are. Repeatable.")
    ] = None,
    beams: Annotated[int | None, Option(min=1, help="By default, the model's own.")] = None,
    language_contrast: Annotated[float | None, Option(help="Penalise words that wrong tags favour. Try 0.1.")] = None,
    device: Annotated[str | None, Option(help="Such as cpu or cuda:0. By default, a GPU if there is one.")] = None,
) -> None:
    """Write one line for each line read."""
    from hf_zeroshot.documents.lines import translate_file

    tune_process()
    for lines in translate_file(
        model, file, source, target, via, device, keep=keep, beams=beams, language_contrast=language_contrast
    ):
        sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode())
        sys.stdout.buffer.flush()
