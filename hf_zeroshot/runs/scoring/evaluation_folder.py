"""Writing an evaluation's files."""

from collections.abc import Sequence
from pathlib import Path

from hf_zeroshot.data.entries import Entries
from hf_zeroshot.evaluation import results as results_file
from hf_zeroshot.evaluation.comparison import Comparison
from hf_zeroshot.evaluation.outputs import Output, text_path, write_outputs
from hf_zeroshot.evaluation.records import Results
from hf_zeroshot.evaluation.report.page import write_report
from hf_zeroshot.evaluation.scored_runs import load_systems
from hf_zeroshot.languages.directions import languages_of
from hf_zeroshot.storage import released
from hf_zeroshot.storage.written_files import WrittenFiles, files_in

_REPORT = "report.html"


def evaluation_files(folder: Path) -> WrittenFiles:
    """What evaluations have written in the folder."""
    return WrittenFiles(folder, "evaluation", released.evaluation_files)


def refuse_replacing(
    folder: Path, entries: Entries, split: str, setting: str, baseline: bool, with_translations: bool = True
) -> None:
    """Refuses a folder where scoring the split would replace something of the user's.

    Args:
        folder: Where the evaluation will go.
        entries: The recipe's data.
        split: `test` or `validation`.
        setting: What the user named the folder with.
        baseline: Whether the starting checkpoint is scored too, into `baseline/`.
        with_translations: False where the translations in the folder are what is scored.
    """
    test_sets = entries.test_sets(split)
    directions = [test_set.direction for test_set in test_sets] + entries.declared_directions()
    languages = {*languages_of(directions), *entries.data.retain}
    # Retained languages may be scored on any of the data, and always beside the start.
    names = ["*"] if entries.data.retain else [test_set.name for test_set in test_sets]
    roles = ["sources", "references", *["translations"] * with_translations]
    for place in [folder, *[folder / "baseline"] * bool(baseline or entries.data.retain)]:
        if place.is_file():
            evaluation_files(folder).refuse_replacing([place.name], setting)
        scored = [text_path(Path(), role, part.name, part.direction).as_posix() for role in roles for part in test_sets]
        # Pivots, and directions without references, are known only once the model is open.
        possible = [
            name
            for name in files_in(place, *{f"{role}/{part}/*-*.txt" for role in roles for part in names})
            if languages.issuperset(Path(name).stem.removesuffix(".pivot").split("-"))
        ]
        evaluation_files(place).refuse_replacing([results_file.RESULTS_FILE, _REPORT, *scored, *possible], setting)


def write_evaluation(results: Results, outputs: Sequence[Output], folder: Path, with_translations: bool = True) -> None:
    """Replaces an earlier evaluation of ours, whose other files would pass for this one's.

    Args:
        results: What goes in `results.json`.
        outputs: The scored text.
        folder: It may hold the user's files too.
        with_translations: False where the translations in the folder are what was scored.
    """
    with evaluation_files(folder).staging(lambda name: with_translations or "translations/" not in name) as staged:
        write_outputs(outputs, staged)
        results_file.write_results(results, staged)
        write_report(Comparison(load_systems([staged])), staged / _REPORT)
        # The report needed them beside the results.
        for name in () if with_translations else files_in(staged, "translations/**/*"):
            (staged / name).unlink()
