"""Translating and scoring a recipe's test data."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

import torch
from accelerate import PartialState

from hf_zeroshot.data.entries import TestSet
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.decoding.engines.model import Engine, ModelEngine
from hf_zeroshot.decoding.text_translator import TextTranslator
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.evaluation import results as results_file
from hf_zeroshot.evaluation.measures import retention
from hf_zeroshot.evaluation.measures.extra_metrics import extra_metrics
from hf_zeroshot.evaluation.measures.multiway import multiway_sentences, pairwise_bleu
from hf_zeroshot.evaluation.measures.on_target import LanguageJudge
from hf_zeroshot.evaluation.measures.representations import analyse_representations
from hf_zeroshot.evaluation.measures.scores import Metric
from hf_zeroshot.evaluation.outputs import Output, plan_outputs, read_outputs, translate_outputs
from hf_zeroshot.evaluation.records import Decoding, Results, TrainingLog
from hf_zeroshot.evaluation.system_digest import training_settings
from hf_zeroshot.languages.codes import base_language
from hf_zeroshot.languages.directions import Direction, languages_of
from hf_zeroshot.models.detection import detect_family
from hf_zeroshot.models.family import Family
from hf_zeroshot.recipe import Recipe
from hf_zeroshot.runs.scoring.evaluation_folder import write_evaluation
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.runtime.processes import is_main_process
from hf_zeroshot.runtime.progress import progress_bar

logger = logging.getLogger(__name__)

_IDENTIFIER_SENTENCES = 5000


def process_device() -> torch.device | None:
    return PartialState().device if PartialState._shared_state else None


@dataclass
class _Task:
    """What decides which directions are translated, and how."""

    split: str
    trained: list[Direction]
    joined: list[Direction]
    decoding: Decoding

    @property
    def key(self) -> tuple[object, ...]:
        return self.split, frozenset(self.trained), frozenset(self.joined), frozenset(self.decoding.items())


@dataclass
class _Scored:
    outputs: list[Output]
    results: Results | None  # in the main process


class Evaluator:
    """Scores a model, its starting checkpoint, or another tool's translations, on a recipe's data."""

    def __init__(self, recipe: Recipe, data: TrainingData) -> None:
        self._recipe = recipe
        self._data = data
        self._retained = recipe.data.retain if recipe.model.name_or_path else []
        self._starts: dict[tuple[object, ...], _Scored] = {}
        self._extra_metrics: list[Metric] = []
        self.judge = LanguageJudge(partial(data.text_by_language, _IDENTIFIER_SENTENCES))

    def check(self) -> None:
        """Finds the mistakes in the recipe's `evaluation`, so that they show before any long work.

        Only this imports the functions of `extra_metrics`.
        """
        self._extra_metrics = extra_metrics(self._recipe.evaluation.extra_metrics)

    def has(self, split: str) -> bool:
        """Whether there is anything to score. Retained languages need no test data."""
        return bool(self._data.entries.test_sets(split) or (self._retained and self._recipe.data.train))

    def open(self, name: str, as_start: bool = False) -> Engine:
        """A model is asked in the prompt that we trained it with. Any other, and a run's start, in the recipe's."""
        settings = self._recipe.model
        engine = open_engine(name, process_device(), settings.languages)
        family = engine.family
        if settings.prompt and family.metadata.prompt and (as_start or not family.metadata.directions):
            engine.family = detect_family(family.config, family.tokenizer, settings.languages, settings.prompt)
        return engine

    def score_start(self, split: str) -> Results | None:
        """The starting checkpoint's scores, which `of_model` then reuses. Every process must call it.

        None outside the main process, and unless `evaluation.baseline` or `data.retain` asks for them.
        """
        self.check()
        start = self._start(self._recipes_task(split, self._decoding(None)))
        return start.results if start else None

    def of_saved_translations(self, folder: Path, split: str, output_dir: Path) -> Results:
        self.check()
        if not self._data.entries.test_sets(split):
            raise UsageError(f"The recipe has no {split} data. List it in data.{split}, or choose another --split.")
        task = self._recipes_task(split, {"beams": None, "length_penalty": None})
        outputs = read_outputs(self._plan(task, None), folder)
        results = self._results(outputs, task, {}, None)
        write_evaluation(results, outputs, output_dir, with_translations=output_dir.resolve() != folder.resolve())
        return results

    def of_model(self, engine: Engine, split: str, output_dir: Path, log: TrainingLog) -> Results | None:
        """Every process must call it. The main one writes the files and gets the results."""
        self.check()
        family = engine.family
        task = self._models_task(family, split, self._decoding(engine))
        outputs = self._plan(task, self._english_of(family, task))
        for output in outputs:
            if output.test_set.references:
                family.check(*output.test_set.direction)
        start = self._start(task)
        outputs = self._translated(engine, _beside_the_start(outputs, start.outputs if start else []), task)
        if not is_main_process():
            return None
        results = self._results(outputs, task, log, engine)
        # `train` scores into the run's folder, and `evaluate` opens the model from it.
        results["settings"] = training_settings(output_dir) or (
            training_settings(Path(family.config.name_or_path)) if log else None
        )
        if start and start.results:
            write_evaluation(start.results, start.outputs, output_dir / "baseline")
            results["baseline"] = {"summary": start.results["summary"], "directions": start.results["directions"]}
        write_evaluation(results, outputs, output_dir)
        return results

    def _recipes_task(self, split: str, decoding: Decoding) -> _Task:
        joined = self._data.joined_directions
        trained = dict.fromkeys([*self._data.entries.declared_directions(), *joined])
        return _Task(split, list(trained), joined, decoding)

    def _models_task(self, family: Family, split: str, decoding: Decoding) -> _Task:
        """By the model's own record, spelt as the recipe spells its languages; else by the recipe's training data."""
        if not family.metadata.directions:
            return self._recipes_task(split, decoding)
        tested = languages_of(test_set.direction for test_set in self._data.entries.test_sets(split))
        spelling = {family.code(code): code for code in tested}
        trained, joined = (
            [(spelling.get(source, source), spelling.get(target, target)) for source, target in directions]
            for directions in (family.metadata.directions, family.metadata.joined)
        )
        return _Task(split, trained, joined, decoding)

    def _decoding(self, engine: Engine | None) -> Decoding:
        """What the recipe sets, else what was saved with the model, else the recipe's defaults."""
        stated, saved = self._recipe.decoding, engine.generation_config if engine else None
        decoding = {}
        for key, value in stated:
            saved_value = getattr(saved, "num_beams" if key == "beams" else key, None)
            decoding[key] = value if key in stated.model_fields_set or saved_value is None else saved_value
        return cast(Decoding, {key: value for key, value in decoding.items() if value or key != "language_contrast"})

    def _english_of(self, family: Family, task: _Task) -> str | None:
        """A pretrained model can pivot through English without having been trained to. Spelt as in the recipe."""
        if family.metadata.directions and not (family.metadata.base_model or self._recipe.model.name_or_path):
            return None
        tested = [test_set.direction for test_set in self._data.entries.test_sets(task.split)]
        english = next((code for code in languages_of([*tested, *task.trained]) if base_language(code) == "en"), "en")
        return english if family.can_write(english) else None

    def _plan(self, task: _Task, english: str | None) -> list[Output]:
        wanted = self._data.wanted_directions(task.trained)
        return plan_outputs(self._data.entries.test_sets(task.split), task.trained, wanted, task.joined, english)

    def _start(self, task: _Task) -> _Scored | None:
        name = self._recipe.model.name_or_path
        if not (name and (self._recipe.evaluation.baseline or self._retained) and self.has(task.split)):
            return None
        if task.key not in self._starts:
            logger.info(f"Scoring the starting checkpoint, {name}.")
            with progress_bar("Opening it"):
                engine = self.open(name, as_start=True)
            outputs = self._starting_outputs(engine, task)
            analysed = engine if self._recipe.evaluation.baseline else None
            results = self._results(outputs, task, {}, analysed) if outputs and is_main_process() else None
            if results:
                results["system"] = "baseline"
            self._starts[task.key] = _Scored(outputs, results)
        return self._starts[task.key]

    def _starting_outputs(self, engine: Engine, task: _Task) -> list[Output]:
        """All directions for a baseline, else the retained ones; and each retained language to and from the pivot."""
        planned = self._plan(task, self._english_of(engine.family, task))
        covered = {output.test_set.direction for output in planned}
        pivot = retention.pivot_language(task.trained) or "en"
        retained = [language for language in dict.fromkeys(self._retained) if language != pivot]
        if not self._recipe.evaluation.baseline:
            planned = [o for o in planned if o.kind == "retained" or set(o.test_set.direction) - {pivot} <= {*retained}]
        if retained:
            name, text = retention.text_in(pivot, self._data, task.split, self._recipe.evaluation.validation_sentences)
            missing = [(pivot, language) for language in retained if text and (pivot, language) not in covered]
            planned += [Output(TestSet(name, direction, text), "retained") for direction in missing]
        outputs = self._translated(engine, planned, task)
        into_retained = [o for o in outputs if o.test_set.direction in [(pivot, language) for language in retained]]
        return outputs + self._translated(engine, retention.ways_back(into_retained, covered), task)

    def _translated(self, engine: Engine, outputs: Sequence[Output], task: _Task) -> list[Output]:
        """Those whose languages the model has."""
        family = engine.family
        possible = [
            output
            for output in outputs
            if family.can_read(output.test_set.direction[0])
            and all(map(family.can_write, [*output.via, output.test_set.direction[1]]))
        ]
        translate = partial(
            TextTranslator(engine).translate_checked,
            beams=task.decoding["beams"],
            length_penalty=task.decoding["length_penalty"],
            language_contrast=task.decoding.get("language_contrast", 0.0),
        )
        translate_outputs(possible, translate)
        return possible

    def _results(self, outputs: list[Output], task: _Task, log: TrainingLog, engine: Engine | None) -> Results:
        rows = results_file.score_outputs(outputs, self.judge, extra_metrics=self._extra_metrics)
        with progress_bar("Comparing the languages"):
            meanings = multiway_sentences([output.test_set for output in outputs if output.kind != "pivot"])
            sample = meanings[: self._recipe.evaluation.representation_sentences]
            pairwise = pairwise_bleu(outputs, meanings)
            representations = (
                analyse_representations(engine, sample, outputs[0].test_set.direction[1])
                if isinstance(engine, ModelEngine) and sample
                else None
            )
        return {
            "format": results_file.FORMAT,
            "system": self._recipe.name,
            "seed": log.get("seed"),
            "settings": None,
            "split": task.split,
            "decoding": task.decoding,
            "training": {"steps": log.get("steps"), "seconds": log.get("seconds")},
            "summary": results_file.summarise(rows),
            "directions": rows,
            "by_target": results_file.by_target(rows),
            "pairwise_bleu": pairwise,
            "representations": representations,
            "history": log.get("history", []),
        }


def _beside_the_start(planned: Sequence[Output], at_start: Sequence[Output]) -> list[Output]:
    """The planned outputs and the start's retained ones, each knowing what the start wrote."""
    retained = {(o.test_set.name, o.test_set.direction): o for o in at_start if o.kind == "retained"}
    covered = {output.test_set.direction for output in planned}
    outputs = [
        *planned,
        *(Output(o.test_set, o.kind) for o in retained.values() if o.test_set.direction not in covered),
    ]
    for output in outputs:
        if output.kind == "retained" and (start := retained.get((output.test_set.name, output.test_set.direction))):
            output.lines_at_start = start.lines
    return outputs
