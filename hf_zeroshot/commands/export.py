"""The `export` command."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hf_zeroshot.commands.common import MORE_MEMORY, ModelName, read_recipe, without_tracebacks, working


class ExportFormat(StrEnum):
    """What `export --format` takes."""

    ctranslate2 = "ctranslate2"
    pipeline = "pipeline"


@without_tracebacks(MORE_MEMORY)
def export(
    model: ModelName,
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    export_format: Annotated[ExportFormat, Option("--format")],
    quantization: Annotated[str | None, Option(help="For ctranslate2: int8, float16 and so on.")] = None,
    trim: Annotated[
        Path | None, Option(metavar="RECIPE", help="Keep only the tokens that this recipe's languages need.")
    ] = None,
) -> None:
    """Convert a model for CTranslate2, or for pipeline("translation") without this package."""
    recipe = read_recipe(trim, None) if trim else None
    from hf_zeroshot.runs.starting_model import trim_to_recipe
    from hf_zeroshot.shipping.export import export_model

    edit = partial(trim_to_recipe, recipe=recipe) if recipe else None
    with working():
        export_model(model, folder, export_format.value, quantization, edit)
    print(folder)
