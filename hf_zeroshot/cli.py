"""Defines the commands and their options.

Each imports what it needs when it runs, so `--help` does not wait for torch.
"""

import io
import json
import logging
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Exit, Option
from typer.core import TyperCommand

from hf_zeroshot.common.errors import UsageError, causes, explained, require_extra
from hf_zeroshot.common.progress import silence, surviving_lost_output, without_library_bars, write_line

if TYPE_CHECKING:
    from hf_zeroshot.documents.messages import MessageTranslator
    from hf_zeroshot.recipe.schema import Recipe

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
GlossaryPath = Annotated[
    Path | None,
    Option("--glossary", metavar="FILE", help="A table of terms, or a catalogue or TMX of approved translations."),
]
Beams = Annotated[int | None, Option(min=1, help="By default, the model's own.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:0. By default, a GPU if there is one.")]
Dtype = Annotated[str | None, Option(help="Such as float32 or bfloat16. By default, what suits the device.")]
BatchSize = Annotated[int | None, Option(min=1, help="The most sentences in a batch. By default, what fits.")]
FormatName = Literal["lines", "po", "xliff", "json", "arb", "properties", "android", "srt", "vtt", "markdown"]

# What to do when a command runs out of memory.
_MORE_MEMORY = "Close other programs, or use a machine with more."
_SMALLER_DECODING = "Lower --batch-size or --beams, or use --dtype bfloat16, --device cpu or an int8 export."
_SMALLER_TRAINING = (
    "Lower training.max_tokens_per_batch (or per_device_train_batch_size), and raise "
    "training.gradient_accumulation_steps to match. If that is not enough, set training.activation_checkpointing or "
    "model.lora. If it happened while translating, lower decoding.beams."
)


class MessageHandler(logging.Handler):
    """Writes the package's log to stderr as plain lines, above any progress bar, and each warning only once."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        if record.levelno != logging.WARNING:
            write_line(text)
        elif text not in self._warned:
            self._warned.add(text)
            write_line(f"warning: {text.removeprefix('warning: ')}")


@contextmanager
def without_tracebacks(memory_advice: str) -> Iterator[None]:
    """Wraps a command, so that whatever the machine or the keyboard does to it ends in one line and an exit status."""
    try:
        with ExitStack() as ending:
            ending.callback(_flush_results)
            yield
    except (Exception, KeyboardInterrupt) as error:
        if any(isinstance(cause, KeyboardInterrupt) for cause in causes(error)):
            write_line("Interrupted.")
            raise SystemExit(130) from None
        if not (ours := explained(error, memory_advice)):
            raise
        write_line(f"error: {ours}")
        raise SystemExit(2 if isinstance(ours, UsageError) else 1) from None


def _flush_results() -> None:
    """Flushes stdout, where a closed pipe or a full disk would otherwise show only as Python shuts down."""
    try:
        sys.stdout.flush()
    except OSError:
        silence(sys.stdout)
        raise


@contextmanager
def working() -> Iterator[None]:
    """Sends what libraries print to stderr, without their bars, and lets the work outlive its terminal."""
    from hf_zeroshot.common.cache import without_bars_of_datasets

    with surviving_lost_output(), redirect_stdout(sys.stderr), without_library_bars(), without_bars_of_datasets():
        yield


def read_recipe(path: Path, overrides: list[str] | None) -> "Recipe":
    """Loads a recipe, and refuses the mistakes in it that can be seen without importing torch."""
    from hf_zeroshot.recipe.files import load_recipe
    from hf_zeroshot.recipe.schema import training_settings

    recipe = load_recipe(path, overrides or ())
    training_settings(recipe)
    return recipe


def refuse_missing_files(recipe: "Recipe") -> None:
    """Looks for the model's folder and the data's files, so that a misspelt path need not wait for torch."""
    from hf_zeroshot.common.sources import Location
    from hf_zeroshot.models.folders import opening

    if name := recipe.model.name_or_path:
        with opening(name):
            pass
    for entry in recipe.data.entries:
        for file in entry.file_names:
            Location(file, recipe.data.root, streaming=True)  # A stream downloads nothing yet.


def open_translator(
    model: str,
    device: str | None,
    dtype: str | None,
    batch_size: int | None,
    glossary: Path | None,
    via: Sequence[str] | None,
    **options: Any,
) -> "MessageTranslator":
    """Loads the glossary and then the model, so that a mistake in the glossary shows before a download."""
    from hf_zeroshot.decoding.translator import Translator, load_glossary
    from hf_zeroshot.documents.messages import MessageTranslator

    terms = load_glossary(glossary) if glossary else None
    translator = Translator(model, device, dtype=dtype, batch_size=batch_size)
    return MessageTranslator(translator, via, terms, **options)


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


@app.command(cls=InitCommand)
@without_tracebacks("Choose a smaller --model, or close other programs.")
def init(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Your data: files, or folders of them.")],
    model: Annotated[
        str | None,
        Option(
            "--model",
            metavar="MODEL",
            help="A checkpoint, an encoder or a finished run. By default, a multilingual encoder if it knows your "
            "languages.",
        ),
    ] = None,
    from_scratch: Annotated[bool, Option("--from-scratch", help="Train from nothing, with no download.")] = False,
    minutes: Annotated[float | None, Option(metavar="N", help="The longest that `train` may take.")] = None,
    retain: Annotated[
        list[str] | None, Option(metavar="CODE ...", help="Languages of the model that it must not forget.")
    ] = None,
    trim: Annotated[
        bool, Option("--trim", help="Keep only the tokens of your languages: a smaller, faster model.")
    ] = False,
    output: Annotated[Path | None, Option(metavar="FILE", help="The recipe to write. By default, recipe.yaml.")] = None,
) -> None:
    """Write a recipe that suits your files, the model and this machine."""
    if minutes is not None and not 0 < minutes < math.inf:
        raise UsageError(f"--minutes is {minutes:g}. It must be above 0.")
    if model and from_scratch:
        raise UsageError("--from-scratch starts from no model. Leave out either it or --model.")
    retained = " ".join(retain or ()).replace(",", " ").split()
    from hf_zeroshot.runs.init import write_recipe

    with working():
        text = write_recipe(
            paths, output, model=model, from_scratch=from_scratch, minutes=minutes, retain=retained, trim=trim
        )
    print(text)


@app.command()
@without_tracebacks(_MORE_MEMORY)
def demo(
    output_dir: Annotated[Path, Option(metavar="DIR", help="Gets the corpus, zs/ and ot_at/.")] = Path("runs/demo"),
    seed: Annotated[int, Option(min=0, help="For the corpus and the training.")] = 42,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier demo.")] = False,
) -> None:
    """Train with and without the method on made-up languages. Needs no network and no data."""
    from hf_zeroshot.runs.demo import run_demo

    with working():
        text = run_demo(output_dir, seed, overwrite)
    print(text)


@app.command()
@without_tracebacks(_SMALLER_TRAINING)
def train(
    recipe: RecipePath,
    overrides: Overrides = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Start again, and replace the run in output_dir.")] = False,
) -> None:
    """Train a recipe, or resume it, and score it if it has test data."""
    from hf_zeroshot.recipe.schema import refuse_unfit_data

    loaded = read_recipe(recipe, overrides)
    refuse_unfit_data(loaded)
    refuse_missing_files(loaded)
    from hf_zeroshot.common.devices import leave_processes
    from hf_zeroshot.evaluation.verdict import closing_text
    from hf_zeroshot.runs import train as workflow

    with working():
        results = workflow.train(loaded, overwrite)
        leave_processes()
    if results:
        print(closing_text(results))


@app.command()
@without_tracebacks("Lower data.workers, or read part of each entry with `lines`.")
def inspect(
    recipe: RecipePath,
    overrides: Overrides = None,
    examples: Annotated[int, Option(metavar="N", min=0, help="Examples of each direction.")] = 2,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of tables.")] = False,
) -> None:
    """Show what training would read, and how much time and memory it would take."""
    loaded = read_recipe(recipe, overrides)
    refuse_missing_files(loaded)
    from hf_zeroshot.runs.dry_run import forecast_text
    from hf_zeroshot.runs.inspect import inspect_recipe, inspection_text

    with working():
        rows = inspect_recipe(loaded, examples)
    if as_json:
        print(json.dumps(list(map(vars, rows)), ensure_ascii=False, indent=1))
    else:
        print(inspection_text(rows), flush=True)
        with working():
            forecast = forecast_text(loaded)
        print(f"\n{forecast}")


@app.command()
@without_tracebacks(_SMALLER_DECODING)
def translate(
    model: ModelName,
    targets: Annotated[list[str], Option("--to", metavar="CODE", help="The language wanted. Repeatable.")],
    file: Annotated[Path | None, Argument(metavar="[FILE]", help="By default, stdin.")] = None,
    source: Annotated[
        str | None, Option("--from", metavar="CODE|auto", help="The text's language, unless the file names it.")
    ] = None,
    via: Annotated[
        list[str] | None,
        Option(metavar="CODE|auto", help="A pivot; repeat it for a chain. auto takes the route that scored best."),
    ] = None,
    output: Annotated[
        str | None, Option(metavar="PATH", help="A file, in which {lang} stands for --to. By default, stdout.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an --output that exists and has no keys. One with keys is filled in.")
    ] = False,
    format_name: Annotated[FormatName | None, Option("--format", help="By default, what the suffix says.")] = None,
    source_from: Annotated[
        Path | None, Option(metavar="FILE", help="Translate from this file's finished translations of the same keys.")
    ] = None,
    glossary: GlossaryPath = None,
    formality: Annotated[Literal["formal", "informal"] | None, Option(help="How to address the reader.")] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="REGEX", help="Leave its matches as they are. Repeatable.")
    ] = None,
    as_json: Annotated[
        bool, Option("--json", help="Write a JSON object for each translation: text, faults and confidence.")
    ] = False,
    strict: Annotated[
        bool, Option("--strict", help="Exit with 1 if a translation has a fault, or text was left untranslated.")
    ] = False,
    beams: Beams = None,
    language_contrast: Annotated[float | None, Option(help="Penalise words that wrong tags favour. Try 0.1.")] = None,
    device: Device = None,
    dtype: Dtype = None,
    batch_size: BatchSize = None,
) -> None:
    """Translate lines of text, a localisation file, subtitles or Markdown."""
    from hf_zeroshot.documents.files import open_job
    from hf_zeroshot.documents.job import Input, TranslateRequest
    from hf_zeroshot.text.masking import compiled_patterns

    compiled_patterns(keep)
    job = open_job(Input(file), TranslateRequest(targets, source, output, overwrite, source_from, as_json), format_name)
    options = {"keep": keep, "formality": formality, "beams": beams, "language_contrast": language_contrast}
    try:
        job.run(open_translator(model, device, dtype, batch_size, glossary, via, **options))
    finally:
        job.log_faults()
    if strict and job.has_faults:
        raise Exit(1)


@app.command()
@without_tracebacks(_SMALLER_DECODING)
def serve(
    model: ModelName,
    host: Annotated[str, Option(help="Any but this machine's own needs a key in HF_ZEROSHOT_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 5000,
    glossary: GlossaryPath = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="Let the pages of this site call the server. Repeatable.")
    ] = None,
    beams: Beams = None,
    device: Device = None,
    dtype: Dtype = None,
    batch_size: BatchSize = None,
) -> None:
    """Serve a model with LibreTranslate's API, for Weblate and other tools."""
    require_extra("serve", "The server", ("starlette", "uvicorn", "python_multipart"))
    from hf_zeroshot.documents.server import KEY_VARIABLE, Access, bound_socket, run_server

    access = Access(os.environ.get(KEY_VARIABLE, "").strip(), [origin.rstrip("/") for origin in allow_origin or ()])
    with bound_socket(host, port, access) as listener:
        run_server(open_translator(model, device, dtype, batch_size, glossary, ["auto"], beams=beams), listener, access)


@app.command()
@without_tracebacks("Lower decoding.beams or evaluation.representation_sentences.")
def evaluate(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A model's folder or Hub id, or a folder with translations/.")
    ],
    recipe: RecipePath,
    overrides: Overrides = None,
    split: Annotated[Literal["test", "validation"], Option(help="Which of the recipe's data.")] = "test",
    output_dir: Annotated[Path | None, Option(metavar="DIR", help="By default, MODEL/eval/SPLIT.")] = None,
) -> None:
    """Score a model, or another tool's translations, on a recipe's data."""
    loaded = read_recipe(recipe, overrides)
    from hf_zeroshot.common.devices import join_processes, leave_processes
    from hf_zeroshot.evaluation.verdict import results_text
    from hf_zeroshot.runs import evaluator as workflow

    with working():
        join_processes(loaded.training.get("ddp_timeout"))
        results = workflow.evaluate(model, loaded, split, output_dir)
        leave_processes()
    if results:
        print(results_text(results))


@app.command()
@without_tracebacks("Compare fewer runs at once.")
def compare(
    runs: Annotated[
        list[Path], Argument(metavar="RUN...", help="Folders with a results.json. The first is the baseline.")
    ],
    output_dir: Annotated[Path, Option(metavar="DIR", help="Gets the HTML, Markdown and LaTeX.")] = Path("comparison"),
) -> None:
    """Put runs in one table, with confidence intervals and significance against the first."""
    from hf_zeroshot.evaluation.report import compare_runs

    with redirect_stdout(sys.stderr):
        text = compare_runs(runs, output_dir)
    print(text)


@app.command()
@without_tracebacks(_MORE_MEMORY)
def export(
    model: ModelName,
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    export_format: Annotated[Literal["ctranslate2", "pipeline"], Option("--format")],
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
        export_model(model, folder, export_format, quantization, edit)
    print(folder)


@app.command()
@without_tracebacks(_MORE_MEMORY)
def push(
    model: ModelName,
    repo_id: Annotated[str, Argument(help="Such as my-name/my-model.")],
    private: Annotated[
        bool | None,
        Option(
            "--private/--public",
            help="--private refuses a repository that is public. By default, the run's hub_private_repo.",
        ),
    ] = None,
    revision: Annotated[str | None, Option(metavar="BRANCH", help="The branch to commit to.")] = None,
    license: Annotated[str | None, Option(metavar="ID", help="For the card. By default, the base model's.")] = None,
) -> None:
    """Upload the model, its tokenizer, recipe and results, and a card."""
    from hf_zeroshot.shipping import hub

    with working():
        commit = hub.push(model, repo_id, private, revision=revision, license=license)
    print(commit.repo_url)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"hf-zeroshot {version('hf-zeroshot')}")
        raise Exit


@app.callback()
def _options(
    _: Annotated[bool, Option("--version", help="Print the version.", callback=_print_version, is_eager=True)] = False,
) -> None:
    """Declares the options that come before a command."""


def main() -> None:
    """Runs the command in `sys.argv`. Exits 2 for a mistake in its input, and 1 for work that could not finish."""
    logger = logging.getLogger("hf_zeroshot")
    logger.addHandler(MessageHandler())
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    logger.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The tables have arrows, which not every locale's encoding has.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="hf-zeroshot")
