"""The command line. Each command imports what it needs when it runs, so that `--help` does not wait for torch."""

import io
import logging
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from hf_zeroshot.commands import compare, demo, evaluate, export, init, inspect, push, serve, train, translate
from hf_zeroshot.commands.terminal import MessageHandler
from hf_zeroshot.runtime.errors import RunError, UsageError
from hf_zeroshot.runtime.progress import write_line

app = typer.Typer(
    help="Zero-shot translation for Hugging Face models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(cls=init.InitCommand)(init.init)
for command in (
    demo.demo,
    train.train,
    inspect.inspect,
    translate.translate,
    serve.serve,
    evaluate.evaluate,
    compare.compare,
    export.export,
    push.push,
):
    app.command()(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"hf-zeroshot {version('hf-zeroshot')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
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
    try:
        app(prog_name="hf-zeroshot")
    except (UsageError, RunError) as error:
        write_line(f"error: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
