"""Scoring the checkpoint that a run starts from, once."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import torch
import xxhash
from huggingface_hub import try_to_load_from_cache
from transformers import PreTrainedModel

from hf_zeroshot.data.entries import TestSet
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.decoding.engines.batching import Engine
from hf_zeroshot.evaluation.measures import retention
from hf_zeroshot.evaluation.outputs import Output
from hf_zeroshot.evaluation.results import ScoredText
from hf_zeroshot.evaluation.results_file import BASELINE_FOLDER, read_results, read_texts
from hf_zeroshot.evaluation.verdict import judge
from hf_zeroshot.languages.directions import Direction, pivot_language
from hf_zeroshot.models.detection import detect_family
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.loading import load_config, load_tokenizer
from hf_zeroshot.recipe.schema import Recipe
from hf_zeroshot.runs.scoring.evaluation_folder import Evaluation, write_evaluation
from hf_zeroshot.runs.scoring.task import Task, open_model, possible_for
from hf_zeroshot.runtime.devices import release_memory
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.runtime.processes import on_main_process
from hf_zeroshot.storage.model_files import model_files
from hf_zeroshot.storage.written_files import digest

logger = logging.getLogger(__name__)

Score = Callable[[Sequence[Output]], list[ScoredText]]
# A test set's hash, its direction and the languages in between.
_Request = tuple[str, Direction, tuple[str, ...]]


class StartingCheckpoint:
    """Scores `model.name_or_path` into a `baseline/` folder, and translates only what no such folder holds yet."""

    def __init__(self, name: str, recipe: Recipe, data: TrainingData, score: Score) -> None:
        self._name = name
        self._recipe = recipe
        self._data = data
        self._score = score
        self._latest: Evaluation | None = None
        self._engine: Engine | None = None

    def evaluate(
        self, task: Task, folder: Path, others: Sequence[Path], beside: PreTrainedModel | None
    ) -> Evaluation | None:
        """Scores all directions under `evaluation.baseline`, or else the retained ones. Every process must call it.

        Args:
            task: The same as for the trained model.
            folder: Gets the `baseline/` folder.
            others: More folders whose `baseline/` may hold these translations.
            beside: A model on the device, which waits on the CPU if the checkpoint has to be opened.
        """
        key = on_main_process(lambda: self._digest(task))
        stored = on_main_process(lambda: [_stored(place / BASELINE_FOLDER, key) for place in (folder, *others)])
        earlier = [each for each in (*stored, self._latest) if each and each.results.settings == key]
        known = {
            (text.row.test_hash, text.row.direction, (*text.row.via,)): text
            for each in earlier
            for text in each.texts
            if text.translations
        }
        with ExitStack() as held:

            def scored(planned: Sequence[Output]) -> list[ScoredText]:
                planned = possible_for(self._family, planned)
                if missing := [output for output in planned if _request(output) not in known]:
                    outputs = task.translate(self._engine or held.enter_context(self._opened(beside)), missing)
                    known.update(
                        zip(map(_request, outputs), on_main_process(lambda: self._score(outputs)), strict=True)
                    )
                return [_as_planned(known[_request(output)], output) for output in planned]

            texts = self._scored_texts(task, scored)
            if not texts:
                return None
            same = next((each for each in earlier if each.texts and _has_rows_of(each, texts)), None)
            latest = same or Evaluation.of(texts, task, judge(task.split, texts), system="baseline", settings=key)
            if latest is not stored[0]:
                sample = self._recipe.evaluation.representation_sentences * self._recipe.evaluation.baseline
                latest = on_main_process(
                    lambda: write_evaluation(latest, folder / BASELINE_FOLDER, self._engine, sample)
                )
        self._latest = latest
        return latest

    def _scored_texts(self, task: Task, scored: Score) -> list[ScoredText]:
        """Adds each retained language to the plan, from the pivot language and back again."""
        settings = self._recipe.evaluation
        planned = task.plan(self._family, settings.max_sentences)
        covered = {output.test_set.direction for output in planned}
        pivot = pivot_language(task.trained) or "en"
        retained = [language for language in dict.fromkeys(self._recipe.data.retain) if language != pivot]
        if not settings.baseline:
            planned = [o for o in planned if o.kind == "retained" or set(o.test_set.direction) - {pivot} <= {*retained}]
        into_retained = [(pivot, language) for language in retained]
        if retained:
            most = min(settings.validation_sentences, settings.max_sentences or settings.validation_sentences)
            name, lines = retention.text_in(pivot, self._data, task.split, most)
            missing = [direction for direction in into_retained if lines and direction not in covered]
            planned += [Output(TestSet(name, direction, lines), "retained") for direction in missing]
        texts = scored(planned)
        return texts + scored(retention.ways_back([t for t in texts if t.row.direction in into_retained], covered))

    @cached_property
    def _family(self) -> Family:
        config = load_config(self._name)
        return detect_family(config, load_tokenizer(self._name, config), self._recipe.model.languages)

    @cached_property
    def _identity(self) -> object:
        """Identifies a folder by its files' content, and a Hub id by the commit that the cache holds."""
        if Path(self._name).is_dir():
            return {path.name: digest(path) for path in model_files(Path(self._name))}
        load_config(self._name)
        return self._name, Path(str(try_to_load_from_cache(self._name, "config.json"))).parent.name

    def _digest(self, task: Task) -> str:
        """Sums up all that a stored row depends on, apart from its text."""
        model, search = self._recipe.model, task.search.model_dump()
        if task.search.beams == 1:
            del search["length_penalty"]
        facts = [self._identity, model.languages, model.prompt, search, self._recipe.evaluation.extra_metrics]
        facts.append(version("hf-zeroshot"))
        return xxhash.xxh3_64_hexdigest(json.dumps(facts, sort_keys=True).encode())

    @contextmanager
    def _opened(self, beside: PreTrainedModel | None) -> Iterator[Engine]:
        """Holds the checkpoint on the device in the other model's place."""
        logger.info(f"Scoring the starting checkpoint, {self._name}.")
        # A quantised model can't be moved.
        moved = None if getattr(beside, "is_quantized", False) else beside
        device = moved.device if moved else torch.device("cpu")
        try:
            if moved:
                moved.to("cpu")
            self._engine = open_model(self._recipe, self._name, as_start=True)
            yield self._engine
        finally:
            self._engine = None
            if moved and device.type != "cpu":
                release_memory(device)
                moved.to(device)


def _request(output: Output) -> _Request:
    return output.test_set.hash, output.test_set.direction, tuple(output.via)


def _as_planned(text: ScoredText, output: Output) -> ScoredText:
    """Labels a stored row for this evaluation, in which its direction may be of another kind."""
    row = text.row.model_copy(update={"kind": output.kind, "test_set": output.test_set.name})
    return replace(text, row=row, sources=output.test_set.sources, references=output.test_set.references)


def _has_rows_of(evaluation: Evaluation, texts: Sequence[ScoredText]) -> bool:
    is_whole = all(text.translations for text in evaluation.texts)
    return is_whole and evaluation.results.directions == [text.row for text in texts]


def _stored(folder: Path, key: str) -> Evaluation | None:
    with suppress(UsageError):
        results = read_results(folder)
        if results.settings == key:
            return Evaluation(results, read_texts(results.directions, folder))
    return None
