"""`compare`"""

import logging
from collections.abc import Sequence
from pathlib import Path

from hf_zeroshot.evaluation.comparison import Comparison
from hf_zeroshot.evaluation.report.page import verdict, write_report
from hf_zeroshot.evaluation.report.table_formats import latex_table, markdown_table, markdown_text
from hf_zeroshot.evaluation.scored_runs import load_systems
from hf_zeroshot.evaluation.tables import plain_table, printable
from hf_zeroshot.storage import released
from hf_zeroshot.storage.lock import writing_alone
from hf_zeroshot.storage.written_files import WrittenFiles

logger = logging.getLogger(__name__)


def compare_runs(folders: Sequence[Path], output_dir: Path) -> str:
    """Writes the comparison in three forms, and returns it as text.

    Args:
        folders: Each has a `results.json`. The first is the baseline.
        output_dir: It may hold the user's files too.
    """
    with writing_alone(output_dir, "--output-dir"):
        files = WrittenFiles(output_dir, "comparison", released.comparison_files)
        files.refuse_replacing(("comparison.html", "comparison.md", "comparison.tex"), "--output-dir")
        systems = load_systems(folders)
        logger.info("Resampling the test sets.")
        comparison = Comparison(systems)
        tables, legend = (comparison.summary(), comparison.directions()), comparison.legend()
        texts = {
            "comparison.md": [*map(markdown_table, tables), markdown_text(legend)],
            "comparison.tex": [r"% Needs \usepackage{booktabs}", *(latex_table(table, legend) for table in tables)],
        }
        with files.staging() as staged:
            write_report(comparison, staged / "comparison.html")
            for name, parts in texts.items():
                (staged / name).write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    logger.info(f"Wrote comparison.html, comparison.md and comparison.tex to {output_dir}.")
    verdicts = [
        printable("  {system}: {answer}. {detail}".format(**verdict(comparison, n))) for n in range(len(systems))
    ]
    shown = [plain_table(table.rows, table.headers, table.text_columns) for table in tables[::-1]]
    return "\n\n".join([*shown, printable(legend), "\n".join(["Does direct translation beat pivoting?", *verdicts])])
