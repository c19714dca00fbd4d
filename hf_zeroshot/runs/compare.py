"""The work of the `compare` command."""

import logging
from collections.abc import Sequence
from pathlib import Path

from hf_zeroshot.common.files import WrittenFiles, writing_alone
from hf_zeroshot.evaluation.comparison import Comparison, latex_table, markdown_table, markdown_text
from hf_zeroshot.evaluation.report import report_page
from hf_zeroshot.evaluation.results_file import load_systems
from hf_zeroshot.evaluation.verdict import printable, verdict_text

logger = logging.getLogger(__name__)


def compare_runs(folders: Sequence[Path], output_dir: Path) -> str:
    """Writes the comparison as HTML, Markdown and LaTeX, and returns it as text.

    Args:
        folders: Each has a `results.json`. The first is the baseline.
        output_dir: It may hold the user's files too.
    """
    with writing_alone(output_dir, "--output-dir"):
        files = WrittenFiles(output_dir, "comparison")
        files.refuse_replacing(("comparison.html", "comparison.md", "comparison.tex"), "--output-dir")
        comparison = Comparison(load_systems(folders))
        conclusions = comparison.conclusions()
        tables, legend = (comparison.summary(), comparison.directions()), comparison.legend()
        texts = {
            "comparison.html": [report_page(comparison)],
            "comparison.md": [*map(markdown_table, tables), *map(markdown_text, [legend, *conclusions])],
            "comparison.tex": [r"% Needs \usepackage{booktabs}", *(latex_table(table, legend) for table in tables)],
        }
        with files.staging() as staged:
            for name, parts in texts.items():
                (staged / name).write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    logger.info(f"Wrote comparison.html, comparison.md and comparison.tex to {output_dir}.")
    runs = comparison.runs().items()
    verdicts = [f"Verdict on {printable(name)}\n{verdict_text(run.results.verdict)}" for name, run in runs]
    return "\n\n".join([*map(str, tables[::-1]), printable(legend), *verdicts, *map(printable, conclusions)])
