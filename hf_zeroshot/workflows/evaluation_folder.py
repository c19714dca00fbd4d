"""Writing an evaluation's files."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hf_zeroshot.evaluation import results as results_file
from hf_zeroshot.evaluation.comparison import Comparison
from hf_zeroshot.evaluation.outputs import Output, write_outputs
from hf_zeroshot.evaluation.report import write_report
from hf_zeroshot.evaluation.runs import load_systems


def write_evaluation(
    results: dict[str, Any], outputs: Sequence[Output], folder: Path, with_translations: bool = True
) -> None:
    if with_translations and (folder / results_file.RESULTS_FILE).exists():
        # An earlier evaluation's files would pass for this one's.
        shutil.rmtree(folder / "translations", ignore_errors=True)
    write_outputs(outputs, folder, with_translations)
    results_file.write_results(results, folder)
    write_report(Comparison(load_systems([folder])), folder / "report.html")
