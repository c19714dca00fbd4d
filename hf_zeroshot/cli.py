"""Arguments in, tables out. Each command imports what it needs, so that `--help` does not wait for torch."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from hf_zeroshot.errors import RunError, UsageError

app = typer.Typer(
    help="Zero-shot translation for Hugging Face models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ModelName = Annotated[str, Argument(metavar="MODEL", help="A model's folder or Hub id.")]
RecipePath = Annotated[Path, Argument(metavar="RECIPE", help="A YAML file.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as training.max_steps=100.")]


class ExportFormat(StrEnum):
    ctranslate2 = "ctranslate2"
    pipeline = "pipeline"


@contextmanager
def _working() -> Iterator[None]:
    """Libraries print their logs, and stdout is for results."""
    with redirect_stdout(sys.stderr):
        yield


def _recipe(path: Path, overrides: list[str] | None) -> Any:
    from hf_zeroshot.recipe import load_recipe

    return load_recipe(path, overrides or ())


def _print_results(results: dict[str, Any] | None) -> None:
    from hf_zeroshot.evaluation.tables import results_text

    if results:
        print(results_text(results))


@app.command()
def demo(
    output_dir: Annotated[Path, Option(metavar="DIR", help="Gets the corpus, zs/ and ot_at/.")] = Path("runs/demo"),
    seed: Annotated[int, Option(min=0, help="For the corpus and the training.")] = 42,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier demo.")] = False,
) -> None:
    """Train with and without the method on made-up languages. Needs no network and no data."""
    from hf_zeroshot.workflows.demo import run_demo

    with _working():
        text = run_demo(output_dir, seed, overwrite)
    print(text)


@app.command()
def train(
    recipe: RecipePath,
    overrides: Overrides = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Delete the run in output_dir and start again.")] = False,
) -> None:
    """Train a recipe, or resume it, and score it if it has test data."""
    loaded = _recipe(recipe, overrides)
    from hf_zeroshot.workflows import train as workflow
    from hf_zeroshot.workflows.processes import leave_processes

    with _working():
        results = workflow.train(loaded, overwrite)
        leave_processes()
    _print_results(results)


@app.command()
def inspect(
    recipe: RecipePath,
    overrides: Overrides = None,
    examples: Annotated[int, Option(metavar="N", min=0, help="Examples of each direction.")] = 2,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of tables.")] = False,
) -> None:
    """Show what training would read, without training."""
    loaded = _recipe(recipe, overrides)
    from hf_zeroshot.workflows.inspect import inspect_recipe, inspection_text

    with _working():
        rows = inspect_recipe(loaded, examples)
    print(json.dumps(rows, ensure_ascii=False, indent=1) if as_json else inspection_text(rows))


@app.command()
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
    from hf_zeroshot.workflows.translate import translate_file

    for lines in translate_file(
        model, file, source, target, via, device, keep=keep, beams=beams, language_contrast=language_contrast
    ):
        sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode())
        sys.stdout.buffer.flush()


@app.command()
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
    loaded = _recipe(recipe, overrides)
    from hf_zeroshot.workflows import evaluate as workflow
    from hf_zeroshot.workflows.processes import join_processes, leave_processes

    with _working():
        join_processes()
        results = workflow.evaluate(model, loaded, split, output_dir)
        leave_processes()
    _print_results(results)


@app.command()
def compare(
    runs: Annotated[
        list[Path], Argument(metavar="RUN...", help="Folders with a results.json. The first is the baseline.")
    ],
    output_dir: Annotated[Path, Option(metavar="DIR", help="Gets the HTML, Markdown and LaTeX.")] = Path("comparison"),
) -> None:
    """Put runs in one table, with confidence intervals and significance against the first."""
    from hf_zeroshot.workflows.compare import compare_runs

    with _working():
        text = compare_runs(runs, output_dir)
    print(text)


@app.command()
def export(
    model: ModelName,
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    export_format: Annotated[ExportFormat, Option("--format")],
    quantization: Annotated[str | None, Option(help="For ctranslate2: int8, float16 and so on.")] = None,
) -> None:
    """Convert a model for CTranslate2, or for pipeline("translation") without this package."""
    from hf_zeroshot.export import export_model

    with _working():
        export_model(model, folder, export_format.value, quantization)
    print(folder)


@app.command()
def push(
    model: ModelName,
    repo_id: Annotated[str, Argument(help="Such as my-name/my-model.")],
    private: Annotated[bool, Option("--private", help="Make a new repository private.")] = False,
) -> None:
    """Upload the model, its tokenizer, recipe and results, and a card."""
    from hf_zeroshot import hub

    with _working():
        address = hub.push(model, repo_id, private)
    print(address)


def main() -> None:
    logger = logging.getLogger("hf_zeroshot")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    logger.propagate = False
    try:
        app(prog_name="hf-zeroshot")
    except (UsageError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
