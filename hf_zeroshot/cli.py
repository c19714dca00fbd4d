"""Arguments in, tables out. Each command imports what it needs, so that `--help` does not wait for torch."""

import io
import json
import logging
import math
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from hf_zeroshot.errors import RunError, UsageError, causes, reporting_system_failures

if TYPE_CHECKING:
    from hf_zeroshot.recipe import Recipe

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


_SMALLER_BATCHES = (
    "Lower training.max_tokens_per_batch (or per_device_train_batch_size), and raise "
    "training.gradient_accumulation_steps to match. If that is not enough, set training.activation_checkpointing or "
    "model.lora. If it happened while translating, lower decoding.beams."
)
_MORE_MEMORY = "Close other programs, or use a machine with more."


class ExportFormat(StrEnum):
    """What `export --format` takes."""

    ctranslate2 = "ctranslate2"
    pipeline = "pipeline"


class _InitCommand(TyperCommand):
    """Reads `--retain ro it` as `--retain ro --retain it`, since the parser has no options of open length."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelt_out: list[str] = []
        for word in args:
            follows_code = spelt_out[-2:-1] == ["--retain"] or "".join(spelt_out[-1:]).startswith("--retain=")
            # A corpus may well have a folder called `it`, so a bare name is a path only when none came first.
            is_path = os.path.exists(word) and (args[0].startswith("-") or not word.isidentifier())
            spelt_out += ["--retain", word] if follows_code and not (word.startswith("-") or is_path) else [word]
        return super().parse_args(ctx, spelt_out)


@contextmanager
def _without_tracebacks(memory_advice: str) -> Iterator[None]:
    """Around a whole command, for what the machine or the keyboard can do to it at any moment."""
    with _ending_on_interrupt(), reporting_system_failures(memory_advice):
        try:
            yield
        finally:
            _flush_results()


@contextmanager
def _ending_on_interrupt() -> Iterator[None]:
    """Notes the signal itself: an import that it cuts short may swallow it, and fail later with another error."""
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    previous = signal.getsignal(signal.SIGINT)
    # A shell starts a background job with the signal ignored.
    if previous is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if not (interrupted or any(isinstance(cause, KeyboardInterrupt) for cause in causes(error))):
            raise
        print("Interrupted.", file=sys.stderr)
        raise SystemExit(130) from None
    finally:
        signal.signal(signal.SIGINT, previous)


def _flush_results() -> None:
    """A closed pipe or a full disk would otherwise show only as Python shuts down."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _tune_process() -> None:
    """Settings that can't be undone are made here, where the process is ours."""
    from hf_zeroshot.models.memory import keep_freed_memory

    keep_freed_memory()


@contextmanager
def _working() -> Iterator[None]:
    """Libraries print their logs, and stdout is for results."""
    with redirect_stdout(sys.stderr):
        yield


def _recipe(path: Path, overrides: list[str] | None) -> "Recipe":
    from hf_zeroshot.recipe import load_recipe

    return load_recipe(path, overrides or ())


@app.command(cls=_InitCommand)
@_without_tracebacks("Choose a smaller --model, or close other programs.")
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
    from hf_zeroshot.workflows.init import write_recipe

    # The timed trial has to run as `train` will.
    _tune_process()
    with _working():
        text = write_recipe(paths, output, model, minutes, " ".join(retain or ()).replace(",", " ").split())
    print(text)


@app.command()
@_without_tracebacks(_MORE_MEMORY)
def demo(
    output_dir: Annotated[Path, Option(metavar="DIR", help="Gets the corpus, zs/ and ot_at/.")] = Path("runs/demo"),
    seed: Annotated[int, Option(min=0, help="For the corpus and the training.")] = 42,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier demo.")] = False,
) -> None:
    """Train with and without the method on made-up languages. Needs no network and no data."""
    from hf_zeroshot.workflows.demo import run_demo

    _tune_process()
    with _working():
        text = run_demo(output_dir, seed, overwrite)
    print(text)


@app.command()
@_without_tracebacks(_SMALLER_BATCHES)
def train(
    recipe: RecipePath,
    overrides: Overrides = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Delete the run in output_dir and start again.")] = False,
) -> None:
    """Train a recipe, or resume it, and score it if it has test data."""
    loaded = _recipe(recipe, overrides)
    from hf_zeroshot.evaluation.tables import results_text
    from hf_zeroshot.workflows import train as workflow
    from hf_zeroshot.workflows.processes import leave_processes

    _tune_process()
    show = partial(print, end="\n\n", file=sys.stdout, flush=True)
    with _working():
        results = workflow.train(loaded, overwrite, show)
        leave_processes()
    if results:
        print(results_text(results))


@app.command()
@_without_tracebacks("Lower data.workers, or read part of each entry with `lines`.")
def inspect(
    recipe: RecipePath,
    overrides: Overrides = None,
    examples: Annotated[int, Option(metavar="N", min=0, help="Examples of each direction.")] = 2,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of tables.")] = False,
) -> None:
    """Show what training would read, and how much time and memory it would take."""
    loaded = _recipe(recipe, overrides)
    from hf_zeroshot.workflows.inspect import inspect_recipe, inspection_text

    with _working():
        rows = inspect_recipe(loaded, examples)
    print(json.dumps(rows, ensure_ascii=False, indent=1) if as_json else inspection_text(rows), flush=True)
    if not as_json:
        from hf_zeroshot.workflows.trial import forecast_text

        _tune_process()
        with _working():
            forecast = forecast_text(loaded)
        print(f"\n{forecast}")


@app.command()
@_without_tracebacks("Lower --beams, or use --device cpu or an int8 export.")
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

    _tune_process()
    for lines in translate_file(
        model, file, source, target, via, device, keep=keep, beams=beams, language_contrast=language_contrast
    ):
        sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode())
        sys.stdout.buffer.flush()


@app.command()
@_without_tracebacks("Lower decoding.beams or evaluation.representation_sentences.")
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
    from hf_zeroshot.evaluation.tables import results_text
    from hf_zeroshot.workflows import evaluate as workflow
    from hf_zeroshot.workflows.processes import join_processes, leave_processes

    _tune_process()
    with _working():
        join_processes()
        results = workflow.evaluate(model, loaded, split, output_dir)
        leave_processes()
    if results:
        print(results_text(results))


@app.command()
@_without_tracebacks("Compare fewer runs at once.")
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
@_without_tracebacks(_MORE_MEMORY)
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
@_without_tracebacks(_MORE_MEMORY)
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
    """Runs the command in `sys.argv`. Exits 2 for a mistake in its input, and 1 for work that could not finish."""
    logger = logging.getLogger("hf_zeroshot")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    logger.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The tables have arrows, which not every locale's encoding has.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="hf-zeroshot")
    except (UsageError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
