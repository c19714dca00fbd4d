"""Translating, scoring and judging a recipe's test data."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from transformers import PreTrainedModel

from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.decoding.engines.batching import Engine
from hf_zeroshot.decoding.engines.model import ModelEngine
from hf_zeroshot.evaluation import verdict
from hf_zeroshot.evaluation.measures.extra_metrics import extra_metrics
from hf_zeroshot.evaluation.measures.on_target import LanguageJudge
from hf_zeroshot.evaluation.measures.scores import Metric
from hf_zeroshot.evaluation.outputs import Output, read_outputs
from hf_zeroshot.evaluation.records import Baseline, Results, Route, SearchSettings, TrainingLog, TrainingTime
from hf_zeroshot.evaluation.results import ScoredText, score_outputs
from hf_zeroshot.evaluation.system_digest import training_settings
from hf_zeroshot.languages.directions import Direction
from hf_zeroshot.recipe.schema import Recipe
from hf_zeroshot.runs.scoring.baseline import StartingCheckpoint
from hf_zeroshot.runs.scoring.evaluation_folder import Evaluation, write_evaluation
from hf_zeroshot.runs.scoring.overlap import overlap_warning
from hf_zeroshot.runs.scoring.task import Task, search_settings
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.runtime.processes import is_main_process, on_main_process

_IDENTIFIER_SENTENCES = 5000


class Evaluator:
    """Scores one model with its starting checkpoint, or another tool's translations, on a recipe's data.

    Every process must call each method that translates. The main one writes the files and gets the results.
    """

    def __init__(self, recipe: Recipe, data: TrainingData) -> None:
        self._recipe = recipe
        self._data = data
        self._extra_metrics: list[Metric] = []
        self._routes: list[Route] | None = None
        self.judge = LanguageJudge(partial(data.text_by_language, _IDENTIFIER_SENTENCES))
        name, is_wanted = recipe.model.name_or_path, recipe.evaluation.baseline or recipe.data.retain
        self._start = StartingCheckpoint(name, recipe, data, self._score) if name and is_wanted else None

    def check(self) -> None:
        """Imports the functions of `extra_metrics`, so that a mistake in them shows before any long work."""
        self._extra_metrics = extra_metrics(self._recipe.evaluation.extra_metrics)

    def has(self, split: str) -> bool:
        """Says whether there is anything to score. Retained languages need no test data."""
        retains = self._start and self._recipe.data.retain and self._recipe.data.train
        return bool(self._data.entries.test_sets(split) or retains)

    def score_start(self, split: str, folder: Path, beside: PreTrainedModel | None = None) -> Results | None:
        """Scores the starting checkpoint into `folder/baseline`, if `evaluation.baseline` or `data.retain` asks.

        `beside` is the model about to be trained. It gives the search, and leaves the device meanwhile.
        """
        if not (self._start and self.has(split)):
            return None
        self.check()
        search = search_settings(self._recipe, beside.generation_config if beside else None)
        start = self._start.evaluate(Task.of(self._recipe, self._data, split, search), folder, [], beside)
        return start.results if start and is_main_process() else None

    def of_saved_translations(self, folder: Path, split: str, output_dir: Path) -> Results:
        """Scores the files in `folder/translations`."""
        self.check()
        task = Task.of(self._recipe, self._data, split, SearchSettings())
        if not task.test_sets:
            raise UsageError(f"The recipe has no {split} data. List it in data.{split}, or choose another --split.")
        texts = self._score(read_outputs(task.plan(None), folder, self._recipe.evaluation.max_sentences))
        evaluation = Evaluation.of(
            texts, task, verdict.judge(split, texts, notes=self._notes(split)), system=self._recipe.name
        )
        in_place = output_dir.resolve() == folder.resolve()
        return write_evaluation(evaluation, output_dir, with_translations=not in_place).results

    def of_model(self, engine: Engine, split: str, output_dir: Path, log: TrainingLog) -> Results | None:
        """Scores a model beside its starting checkpoint, judges it, and writes the results and the report."""
        self.check()
        recipe, family, task = self._recipe, engine.family, self._task(engine, split)
        planned = task.plan(family, recipe.evaluation.max_sentences)
        for output in planned:
            if output.test_set.references:
                family.template.check(*output.test_set.direction)
        model_folder, start = Path(family.config.name_or_path), None
        if self._start:
            runs = [model_folder, Path(str(recipe.training.get("output_dir", ".")))]
            start = self._start.evaluate(
                task, output_dir, runs, engine.model if isinstance(engine, ModelEngine) else None
            )
        at_start = start.texts if start else []
        validation = self._on_validation(engine) if split == "test" else []
        outputs = task.translate(engine, _beside_the_start(planned, at_start))

        def score_and_write() -> Results:
            texts, history = self._score(outputs), log.get("history", [])
            evaluation = Evaluation.of(
                texts,
                task,
                verdict.judge(
                    split, texts, at_start, score_outputs(validation, self.judge), history, self._notes(split)
                ),
                system=recipe.name,
                seed=log.get("seed"),
                # `train` scores into the run's folder, and `evaluate` opens the model from it.
                settings=training_settings(output_dir) or (training_settings(model_folder) if log else None),
                training=TrainingTime(steps=log.get("steps"), seconds=log.get("seconds")),
                history=history,
                baseline=start and Baseline(summary=start.results.summary, directions=start.results.directions),
            )
            return write_evaluation(evaluation, output_dir, engine, recipe.evaluation.representation_sentences).results

        results = on_main_process(score_and_write)
        self._routes = results.verdict.routes
        return results if is_main_process() else None

    def choose_routes(self, engine: Engine) -> dict[Direction, tuple[str, ...]]:
        """Gives the model's `routes`: those of the verdict after `of_model`, or else by validation data alone."""
        routes = self._routes
        if routes is None:
            outputs = self._on_validation(engine)
            routes = on_main_process(lambda: verdict.choose_routes("validation", score_outputs(outputs, self.judge)))
        code = engine.family.languages.code
        return {
            (code(source), code(target)): tuple(map(code, via))
            for (source, target), via in verdict.pivots_to_take(routes).items()
        }

    def _task(self, engine: Engine, split: str) -> Task:
        search = search_settings(self._recipe, engine.generation_config)
        return Task.of(self._recipe, self._data, split, search, engine.family)

    def _on_validation(self, engine: Engine) -> list[Output]:
        """Translates validation data by both routes, in the directions that have both."""
        task, settings = self._task(engine, "validation"), self._recipe.evaluation
        most = min(settings.validation_sentences, settings.max_sentences or settings.validation_sentences)
        planned = task.plan(engine.family, most)
        pivoted = {output.test_set.direction for output in planned if output.kind == "pivot"}
        return task.translate(engine, [output for output in planned if output.test_set.direction in pivoted])

    def _notes(self, split: str) -> list[str]:
        overlap = None if self._recipe.data.filters.held_out else overlap_warning(self._data.entries, split)
        return [overlap] if overlap else []

    def _score(self, outputs: Sequence[Output]) -> list[ScoredText]:
        return score_outputs(outputs, self.judge, self._extra_metrics)


def _beside_the_start(planned: Sequence[Output], at_start: Sequence[ScoredText]) -> list[Output]:
    """Adds the start's retained directions to the plan, and gives each of them what the start wrote."""
    retained = {(text.row.test_set, text.row.direction): text for text in at_start if text.row.kind == "retained"}
    covered = {output.test_set.direction for output in planned}
    added = [Output(text.test_set, "retained") for text in retained.values() if text.row.direction not in covered]
    return [
        replace(output, lines_at_start=list(start.translations))
        if (start := retained.get((output.test_set.name, output.test_set.direction)))
        else output
        for output in (*planned, *added)
    ]
