"""The `compare` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hf_zeroshot.commands.common import without_tracebacks, working


@without_tracebacks("Compare fewer runs at once.")
def compare(
    runs: Annotated[
        list[Path], Argument(metavar="RUN...", help="Folders with a results.json. The first is the baseline.")
    ],
    output_dir: Annotated[Path, Option(metavar="DIR", help="Gets the HTML, Markdown and LaTeX.")] = Path("comparison"),
) -> None:
    """Put runs in one table, with confidence intervals and significance against the first."""
    from hf_zeroshot.runs.scoring.compare import compare_runs

    with working():
        text = compare_runs(runs, output_dir)
    print(text)
