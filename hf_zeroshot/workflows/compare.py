"""`compare`"""

import logging
from collections.abc import Sequence
from pathlib import Path

from hf_zeroshot.errors import UsageError
from hf_zeroshot.evaluation.comparison import Comparison
from hf_zeroshot.evaluation.markup import latex_table, markdown_table, markdown_text
from hf_zeroshot.evaluation.report import verdict, write_report
from hf_zeroshot.evaluation.runs import load_systems
from hf_zeroshot.evaluation.tables import plain_table, printable

logger = logging.getLogger(__name__)


def compare_runs(folders: Sequence[Path], output_dir: Path) -> str:
    if output_dir.exists() and not output_dir.is_dir():
        raise UsageError(f"--output-dir is {output_dir}, which is a file. Name a folder.")
    systems = load_systems(folders)
    logger.info("Resampling the test sets.")
    comparison = Comparison(systems)
    tables, legend = (comparison.summary(), comparison.directions()), comparison.legend()
    output_dir.mkdir(parents=True, exist_ok=True)
    write_report(comparison, output_dir / "comparison.html")
    texts = {
        "comparison.md": [*map(markdown_table, tables), markdown_text(legend)],
        "comparison.tex": [r"% Needs \usepackage{booktabs}", *(latex_table(table, legend) for table in tables)],
    }
    for name, parts in texts.items():
        (output_dir / name).write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    logger.info(f"Wrote comparison.html, comparison.md and comparison.tex to {output_dir}.")
    verdicts = [
        printable("  {system}: {answer}. {detail}".format(**verdict(comparison, n))) for n in range(len(systems))
    ]
    shown = [plain_table(table.rows, table.headers, table.text_columns) for table in tables[::-1]]
    return "\n\n".join([*shown, printable(legend), "\n".join(["Does direct translation beat pivoting?", *verdicts])])
