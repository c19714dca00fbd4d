"""The `demo` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from hf_zeroshot.commands.common import MORE_MEMORY, tune_process, without_tracebacks, working


@without_tracebacks(MORE_MEMORY)
def demo(
    output_dir: Annotated[Path, Option(metavar="DIR", help="Gets the corpus, zs/ and ot_at/.")] = Path("runs/demo"),
    seed: Annotated[int, Option(min=0, help="For the corpus and the training.")] = 42,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier demo.")] = False,
) -> None:
    """Train with and without the method on made-up languages. Needs no network and no data."""
    from hf_zeroshot.runs.demo import run_demo

    tune_process()
    with working():
        text = run_demo(output_dir, seed, overwrite)
    print(text)
