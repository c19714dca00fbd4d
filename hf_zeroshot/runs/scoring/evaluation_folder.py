"""Writing an evaluation's files."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hf_zeroshot.data.entries import Entries
from hf_zeroshot.decoding.engines.batching import Engine
from hf_zeroshot.decoding.engines.model import ModelEngine
from hf_zeroshot.evaluation.comparison import Comparison
from hf_zeroshot.evaluation.measures.multiway import multiway_sentences, pairwise_bleu
from hf_zeroshot.evaluation.measures.representations import analyse_representations
from hf_zeroshot.evaluation.outputs import text_path
from hf_zeroshot.evaluation.records import Results, Verdict
from hf_zeroshot.evaluation.report.page import report_page
from hf_zeroshot.evaluation.results import ScoredText, by_target, summarise
from hf_zeroshot.evaluation.results_file import BASELINE_FOLDER, RESULTS_FILE, write_results, write_texts
from hf_zeroshot.evaluation.scored_runs import load_systems
from hf_zeroshot.languages.directions import languages_of
from hf_zeroshot.runs.scoring.task import Task
from hf_zeroshot.runtime.progress import progress_bar
from hf_zeroshot.storage import released
from hf_zeroshot.storage.written_files import WrittenFiles, files_in

logger = logging.getLogger(__name__)

_REPORT = "report.html"


@dataclass(frozen=True)
class Evaluation:
    """Results with the text behind each of their rows."""

    results: Results
    texts: Sequence[ScoredText]

    @classmethod
    def of(cls, texts: Sequence[ScoredText], task: Task, verdict: Verdict, **fields: Any) -> "Evaluation":
        """Sums the rows up. `fields` are those of `Results` that describe the system."""
        rows = [text.row for text in texts]
        results = Results(
            split=task.split,
            decoding=task.search,
            verdict=verdict,
            summary=summarise(rows),
            directions=rows,
            by_target=by_target(rows),
            pairwise_bleu=pairwise_bleu(texts, _meanings(texts)),
            **fields,
        )
        return cls(results, texts)


def _meanings(texts: Sequence[ScoredText]) -> list[dict[str, str]]:
    return multiway_sentences([text.test_set for text in texts if text.row.kind != "pivot"])


def _roles(with_translations: bool) -> list[str]:
    return ["sources", "references", *["translations"] * with_translations]


def evaluation_files(folder: Path) -> WrittenFiles:
    """Opens the record of what evaluations have written in the folder."""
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
    roles = _roles(with_translations)
    for place in [folder, *[folder / BASELINE_FOLDER] * bool(baseline or entries.data.retain)]:
        if place.is_file():
            evaluation_files(folder).refuse_replacing([place.name], setting)
        scored = [text_path(Path(), role, part.name, part.direction).as_posix() for role in roles for part in test_sets]
        # Pivots, and directions without references, are known only once the model is open.
        possible = [
            name
            for name in files_in(place, *{f"{role}/{part}/*-*.txt" for role in roles for part in names})
            if languages.issuperset(Path(name).stem.removesuffix(".pivot").split("-"))
        ]
        evaluation_files(place).refuse_replacing([RESULTS_FILE, _REPORT, *scored, *possible], setting)


def write_evaluation(
    evaluation: Evaluation, folder: Path, engine: Engine | None = None, sample: int = 0, with_translations: bool = True
) -> Evaluation:
    """Writes the scores and the text, and only then draws the map of representations and the report.

    So Ctrl-C or an error in the drawing loses neither. The files replace all of an earlier evaluation of ours.

    Args:
        evaluation: What to write.
        folder: It may hold the user's files too.
        engine: The model whose representations are analysed.
        sample: How many sentences that analysis takes.
        with_translations: False where the translations in the folder are what was scored.

    Returns:
        The evaluation, with its representations.
    """
    files = evaluation_files(folder)
    with files.staging(lambda name: with_translations or "translations/" not in name) as staged:
        write_texts(evaluation.texts, staged, _roles(with_translations))
        write_results(evaluation.results, staged)
    try:
        if isinstance(engine, ModelEngine) and (meanings := _meanings(evaluation.texts)[:sample]):
            with progress_bar("Comparing the languages"):
                found = analyse_representations(engine, meanings, evaluation.texts[0].row.target)
            evaluation = replace(evaluation, results=evaluation.results.model_copy(update={"representations": found}))
            with files.staging() as staged:
                write_results(evaluation.results, staged)
        page = report_page(Comparison(load_systems([folder])))
        with files.staging() as staged:
            (staged / _REPORT).write_text(page, encoding="utf-8")
    except Exception as error:  # No picture is worth a run's card, routes and upload.
        logger.warning(
            f"warning: the report could not be drawn ({type(error).__name__}: {error}). The scores and translations "
            f"are in {folder}, and `hf-zeroshot compare` draws a report from that folder."
        )
    return evaluation
