"""Translates, scores and judges a recipe's test data for `train` and `evaluate`, and writes the files."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import xxhash
from accelerate import PartialState
from transformers import GenerationConfig, PreTrainedModel

from hf_zeroshot.common.devices import is_main_process, on_main_process, release_memory
from hf_zeroshot.common.directions import languages_of, pivot_language
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.files import files_in, writing_alone
from hf_zeroshot.common.languages import base_language
from hf_zeroshot.common.progress import progress_bar
from hf_zeroshot.common.stored import TRAINING_LOG, model_identity
from hf_zeroshot.data.cleaning import loose_hash
from hf_zeroshot.data.entries import Entries
from hf_zeroshot.data.held_out import TestSet
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.decoding.batching import Engine
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.decoding.text_translator import TextTranslator
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.evaluation.comparison import Comparison
from hf_zeroshot.evaluation.measures import ExtraMetric, LanguageJudge
from hf_zeroshot.evaluation.records import Baseline, Results, SearchSettings, TrainingLog, TrainingTime, Verdict
from hf_zeroshot.evaluation.report import report_page
from hf_zeroshot.evaluation.representations import analyse_representations
from hf_zeroshot.evaluation.results import (
    Output,
    ScoredText,
    by_target,
    multiway_sentences,
    pairwise_bleu,
    plan_outputs,
    read_outputs,
    score_outputs,
    summarise,
    text_path,
    translate_outputs,
    ways_back,
)
from hf_zeroshot.evaluation.results_file import (
    BASELINE_FOLDER,
    RESULTS_FILE,
    ROLES,
    evaluation_files,
    load_systems,
    read_results,
    read_texts,
    stored_recipe,
    training_settings,
    write_results,
    write_texts,
)
from hf_zeroshot.evaluation.verdict import judge, ordinary_samples, pivots_to_take, unusable_directions
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.folders import is_ctranslate2, optional_file
from hf_zeroshot.models.loading import load_config, load_tokenizer
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.recipe.schema import Data, Entry, Recipe
from hf_zeroshot.runs.folder import RunFolder
from hf_zeroshot.runs.starting_model import is_made_to_measure

logger = logging.getLogger(__name__)

_REPORT = "report.html"
_OUTPUT_DIR = "--output-dir"
_IDENTIFIER_SENTENCES = 5000

Score = Callable[[Sequence[Output]], list[ScoredText]]


class Task:
    """Holds the test sets of one split, the directions that count as trained, and the search.

    The directions are those of the model's `family`, or else the recipe's. For the search, the recipe goes before what
    is `saved` with the model.
    """

    def __init__(
        self, recipe: Recipe, data: TrainingData, split: str, saved: GenerationConfig | None, family: Family | None
    ) -> None:
        self.recipe, self.split = recipe, split
        self.reads: list[str] = []
        self.search = SearchSettings(**recipe.decoding.resolved(saved).model_dump())
        self.test_sets = data.scorable_sets(split, family) if family else data.entries.test_sets(split)
        if family and (metadata := family.metadata).directions:
            languages = languages_of(each.direction for each in self.test_sets)
            spelling = {family.languages.code(code): code for code in languages}
            self.trained, self.joined = (
                [(spelling.get(source, source), spelling.get(target, target)) for source, target in directions]
                for directions in (metadata.directions, metadata.joined)
            )
            self.monolingual = [spelling.get(code, code) for code in metadata.monolingual]
            self.note_reads(family)
        else:
            self.joined, self.monolingual = data.joined_directions, data.monolingual_only
            self.trained = list(dict.fromkeys([*data.entries.declared_directions(), *self.joined]))
        self.wanted = data.wanted_directions(self.trained)

    def note_reads(self, family: Family) -> None:
        """Notes the test sets' languages that only the model's pretrained encoder has learnt."""
        languages = languages_of(each.direction for each in self.test_sets)
        self.reads = [code for code in languages if base_language(code) in family.metadata.reads]

    def plan(self, family: Family | None, most: int | None = None) -> list[Output]:
        """Lists the outputs, each cut to `most` sentences. Without a family, they are another tool's."""
        test_sets = [each.sample(most) if most else each for each in self.test_sets]
        english = self._english(family) if family else None
        return plan_outputs(test_sets, self.trained, self.wanted, self.joined, english, self.monolingual, self.reads)

    def _english(self, family: Family) -> str | None:
        """Finds the recipe's code for English, if the model is pretrained and so can pivot through it untrained."""
        if family.metadata.directions and not (family.metadata.base_model or self.recipe.model.name_or_path):
            return None
        languages = languages_of([*(each.direction for each in self.test_sets), *self.trained])
        english = next((code for code in languages if base_language(code) == "en"), "en")
        return english if family.languages.can_write(english) else None

    def translate(self, engine: Engine, planned: Sequence[Output]) -> list[Output]:
        """Translates the outputs that the model has the languages for. Every process must call it.

        No hop falls back to a pivot, so that the direct route's scores are the model's own.
        """
        translate = partial(TextTranslator(engine).translate_checked, via=(), **self.search.model_dump())
        return translate_outputs(possible_for(engine.family, planned), translate, engine.family.metadata.formality)

    def results(self, texts: Sequence[ScoredText], verdict: Verdict, **fields: Any) -> Results:
        """Sums the rows up. `fields` are those of `Results` that describe the system."""
        rows = [text.row for text in texts]
        return Results(
            split=self.split,
            decoding=self.search,
            verdict=verdict,
            summary=summarise(rows),
            directions=rows,
            by_target=by_target(rows),
            pairwise_bleu=pairwise_bleu(texts),
            samples=ordinary_samples(texts, verdict),
            **fields,
        )


def possible_for(family: Family, planned: Sequence[Output]) -> list[Output]:
    """Keeps the outputs whose source the model can read, and whose other languages it can write."""
    can_read, can_write = family.languages.can_read, family.languages.can_write
    readable = [output for output in planned if can_read(output.test_set.direction[0])]
    return [output for output in readable if all(map(can_write, [*output.via, output.test_set.direction[1]]))]


def open_model(recipe: Recipe, name: str, as_start: bool = False) -> Engine:
    """Opens a model on this process's device.

    A model that we trained keeps its own prompt. Any other, and a run's starting checkpoint, get the recipe's.
    """
    settings = recipe.model
    device: torch.device | None = PartialState().device if PartialState._shared_state else None
    prompt = settings.prompt
    if prompt and not as_start:
        config = load_config(name)
        trained = ModelMetadata.read(config)
        prompt = None if config.is_encoder_decoder or (trained and trained.directions) else prompt
    return open_engine(name, device, settings.languages, prompt)


def overlap_warning(entries: Entries, split: str) -> str | None:
    """Counts the split's sentences that the training data has too, whatever their case, punctuation and spacing.

    Only training files on this machine are searched, since scoring should neither need nor download the rest.
    """
    data = entries.data
    sentences: dict[str, set[str]] = {}
    for test_set in entries.test_sets(split):
        for language, side in zip(test_set.direction, (test_set.sources, test_set.references), strict=True):
            sentences.setdefault(language, set()).update(side)
    hashes = {language: np.fromiter(map(loose_hash, texts), np.uint64) for language, texts in sentences.items()}
    found = {language: np.zeros(len(each), bool) for language, each in hashes.items()}
    local = [entry.model_copy(update={"verify": False}) for entry in data.train if _is_at_hand(entry, data)]
    training = Entries(data.model_copy(update={"train": local}))
    try:
        corpora = training.stored("train")
    except UsageError:
        return None
    for stored in corpora:
        is_trained = np.ones(len(stored.rows()), bool)
        for set_aside in training.holdouts.get(stored, {}).values():
            is_trained[set_aside] = False
        for language in hashes.keys() & stored.languages:
            found[language] |= np.isin(hashes[language], stored.loose_hashes(language)[is_trained])
    count, total = sum(int(each.sum()) for each in found.values()), sum(map(len, found.values()))
    if not count:
        return None
    consequence = (
        "`train` leaves those pairs out, but a model that was trained on these files in another way scores too well."
        if data.filters.held_out
        else "With data.filters.held_out off, they are trained on, so the scores are too good."
    )
    return f"{count:,} of the {total:,} {split} sentences are also in the recipe's training data. {consequence}"


def _is_at_hand(entry: Entry, data: Data) -> bool:
    places = [data.root, entry.table or "", *(entry.files or {}).values()]
    return bool(entry.holdout) or not (data.streaming or entry.dataset or any("://" in place for place in places))


def write_evaluation(
    results: Results, texts: list[ScoredText], folder: Path, engine: Engine | None, sample: int, in_place: bool = False
) -> Results:
    """Writes the scores and the text in place of our earlier ones, and only then draws the map and the report.

    So Ctrl-C or an error in the drawing loses neither. The results gain the representations of `sample` sentences in
    the `engine`. With `in_place`, the translations in the folder are those that were scored, and stay as they are.
    """
    files = evaluation_files(folder)
    with files.staging(lambda name: not (in_place and "translations/" in name)) as staged:
        write_texts(texts, staged, ("sources", "references") if in_place else ROLES)
        write_results(results, staged)
    try:
        if isinstance(engine, ModelEngine) and (meanings := multiway_sentences(texts)[:sample]):
            with progress_bar("Comparing the languages"):
                found = analyse_representations(engine, meanings, texts[0].row.target)
            results = results.model_copy(update={"representations": found})
            with files.staging() as staged:
                write_results(results, staged)
        page = report_page(Comparison(load_systems([folder])))
        with files.staging() as staged:
            (staged / _REPORT).write_text(page, encoding="utf-8")
    except Exception as error:  # No picture is worth a run's card, routes and upload.
        logger.warning(
            f"The report could not be drawn ({type(error).__name__}: {error}). The scores and translations "
            f"are in {folder}, and `hf-zeroshot compare` draws a report from that folder."
        )
    return results


class StartingCheckpoint:
    """Scores `model.name_or_path` into a `baseline/` folder, and translates only what no such folder holds yet."""

    def __init__(self, recipe: Recipe, data: TrainingData, score: Score) -> None:
        self._name, self._recipe, self._data, self._score = str(recipe.model.name_or_path), recipe, data, score
        self._engine: Engine | None = None

    def evaluate(
        self, task: Task, folder: Path, others: Sequence[Path], beside: PreTrainedModel | None
    ) -> list[ScoredText]:
        """Scores all directions under `evaluation.baseline`, or else the retained ones. Every process must call it.

        Args:
            task: The same as for the trained model.
            folder: Gets the `baseline/` folder.
            others: More folders whose `baseline/` may hold these translations.
            beside: A model on the device, which waits on the CPU if the checkpoint has to be opened.
        """
        key = on_main_process(lambda: self._digest(task))
        stored = on_main_process(lambda: [_stored_texts(place / BASELINE_FOLDER, key) for place in (folder, *others)])
        known = {(text.row.test_hash, *text.row.direction, *text.row.via): text for each in stored for text in each}
        with ExitStack() as held:

            def scored(planned: Sequence[Output]) -> list[ScoredText]:
                planned = possible_for(self.family, planned)
                if missing := [output for output in planned if _request(output) not in known]:
                    outputs = task.translate(self._engine or held.enter_context(self._opened(beside)), missing)
                    new = on_main_process(lambda: self._score(outputs))
                    known.update(zip(map(_request, outputs), new, strict=True))
                return [_as_planned(known[_request(output)], output) for output in planned]

            def write() -> None:
                results = task.results(texts, judge(task.split, texts), system="baseline", settings=key)
                sample = self._recipe.evaluation.representation_sentences if self._recipe.evaluation.baseline else 0
                write_evaluation(results, texts, folder / BASELINE_FOLDER, self._engine, sample)

            texts = self._scored_texts(task, scored)
            if texts and [text.row for text in texts] != [text.row for text in stored[0]]:
                on_main_process(write)
        return texts

    def _scored_texts(self, task: Task, scored: Score) -> list[ScoredText]:
        """Adds each retained language to the plan, from the pivot language and back again."""
        settings = self._recipe.evaluation
        planned = task.plan(self.family, settings.max_sentences)
        covered = {output.test_set.direction for output in planned}
        pivot = pivot_language(task.trained) or "en"
        retained = [language for language in dict.fromkeys(self._recipe.data.retain) if language != pivot]
        if not settings.baseline:
            planned = [o for o in planned if o.kind == "retained" or set(o.test_set.direction) - {pivot} <= {*retained}]
        into_retained = [(pivot, language) for language in retained]
        if retained:
            name, lines = _text_in(pivot, self._data, task.split, _few_sentences(self._recipe))
            missing = [direction for direction in into_retained if lines and direction not in covered]
            planned += [Output(TestSet(name, direction, lines), "retained") for direction in missing]
        texts = scored(planned)
        return texts + scored(ways_back([t for t in texts if t.row.direction in into_retained], covered))

    @cached_property
    def family(self) -> Family:
        config = load_config(self._name)
        return detect_family(config, load_tokenizer(self._name, config), self._recipe.model.languages)

    def _digest(self, task: Task) -> str:
        """Sums up all that a stored row depends on, apart from its text."""
        model, search = self._recipe.model, task.search.model_dump()
        if task.search.beams == 1:
            del search["length_penalty"]
        load_config(self._name)  # A Hub model has to be in the cache.
        facts = [model_identity(self._name), model.languages, model.prompt, search]
        facts += [self._recipe.evaluation.extra_metrics, version("hf-zeroshot")]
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


def _few_sentences(recipe: Recipe) -> int:
    settings = recipe.evaluation
    return min(settings.validation_sentences, settings.max_sentences or settings.validation_sentences)


def _text_in(language: str, data: TrainingData, split: str, most: int) -> tuple[str, list[str]]:
    """Finds up to `most` sentences, with their set's name: in the split, other held-out data or training data."""
    for place in dict.fromkeys((split, "test", "validation")):
        for test_set in data.entries.test_sets(place):
            for code, sentences in zip(test_set.direction, (test_set.sources, test_set.references), strict=True):
                if code == language:
                    return test_set.name, list(dict.fromkeys(sentences))[:most]
    return "train", data.text_by_language(most).get(language, [])[:most]


def _request(output: Output) -> tuple[str, ...]:
    return output.test_set.hash, *output.test_set.direction, *output.via


def _as_planned(text: ScoredText, output: Output) -> ScoredText:
    """Labels a stored row for this evaluation, in which its direction may be of another kind."""
    row = text.row.model_copy(update={"kind": output.kind, "test_set": output.test_set.name})
    return replace(text, row=row, sources=output.test_set.sources, references=output.test_set.references)


def _stored_texts(folder: Path, key: str) -> list[ScoredText]:
    """Reads the rows that still have their translations, if they were scored under this key."""
    with suppress(UsageError):
        results = read_results(folder)
        if results.settings == key:
            return [text for text in read_texts(results.directions, folder) if text.translations]
    return []


class Evaluator:
    """Scores one model with its starting checkpoint, or another tool's translations, on a recipe's data.

    Every process must call each method that translates. The main one writes the files and gets the results.
    """

    def __init__(self, recipe: Recipe, data: TrainingData) -> None:
        self._recipe = recipe
        self._data = data
        self._extra_metrics = [ExtraMetric(*each) for each in recipe.evaluation.extra_metrics.items()]
        self._verdict: Verdict | None = None
        self.judge = LanguageJudge(partial(data.text_by_language, _IDENTIFIER_SENTENCES))
        scores_start = recipe.evaluation.baseline or recipe.data.retain
        if scores_start and is_made_to_measure(recipe):
            raise UsageError(
                f"{'data.retain' if recipe.data.retain else 'evaluation.baseline'} needs a starting checkpoint that "
                "translates, which a bare encoder does not. Remove it, or name one in model.name_or_path."
            )
        self._start = StartingCheckpoint(recipe, data, self._score) if scores_start else None

    def has(self, split: str) -> bool:
        """Says whether there is anything to score. Retained languages need no test data."""
        retains = self._start and self._recipe.data.retain and self._recipe.data.train
        return bool(self._data.entries.test_sets(split) or retains)

    def refuse_replacing(self, folder: Path, split: str, setting: str, in_place: bool = False) -> None:
        """Refuses a folder, which the user named with `setting`, where scoring would replace something of theirs."""
        entries, retained = self._data.entries, self._recipe.data.retain
        test_sets = entries.test_sets(split)
        directions = [test_set.direction for test_set in test_sets] + entries.declared_directions()
        languages = {*languages_of(directions), *retained}
        # Retained languages may be scored on any of the data.
        names = ["*"] if retained else [test_set.name for test_set in test_sets]
        roles = ("sources", "references") if in_place else ROLES
        scored = [text_path(Path(), role, part.name, part.direction).as_posix() for role in roles for part in test_sets]
        for place in [folder, folder / BASELINE_FOLDER] if self._start else [folder]:
            if place.is_file():
                evaluation_files(folder).refuse_replacing([place.name], setting)
            # Pivots, and directions without references, are known only once the model is open.
            found = files_in(place, *{f"{role}/{part}/*-*.txt" for role in roles for part in names})
            possible = [name for name in found if languages >= set(Path(name).stem.removesuffix(".pivot").split("-"))]
            evaluation_files(place).refuse_replacing([RESULTS_FILE, _REPORT, *scored, *possible], setting)

    def score_start(self, split: str, folder: Path, beside: PreTrainedModel | None = None) -> Results | None:
        """Scores the starting checkpoint into `folder/baseline`, if `evaluation.baseline` or `data.retain` asks.

        `beside` is the model about to be trained. It gives the search, and leaves the device meanwhile.
        """
        if not (self._start and self.has(split)):
            return None
        task = Task(self._recipe, self._data, split, beside.generation_config if beside else None, None)
        task.note_reads(self._start.family)
        texts = self._start.evaluate(task, folder, [], beside)
        return read_results(folder / BASELINE_FOLDER) if texts and is_main_process() else None

    def of_saved_translations(self, folder: Path, split: str, output_dir: Path) -> Results:
        """Scores the files in `folder/translations`."""
        task = Task(self._recipe, self._data, split, None, None)
        task.search = SearchSettings()
        texts = self._score(read_outputs(task.plan(None), folder, self._recipe.evaluation.max_sentences))
        results = task.results(texts, judge(split, texts, notes=self._notes(split)), system=self._recipe.name)
        return write_evaluation(results, texts, output_dir, None, 0, in_place=output_dir.resolve() == folder.resolve())

    def of_model(
        self, engine: Engine, split: str, output_dir: Path, log: TrainingLog, name: str | None = None
    ) -> Results | None:
        """Scores a model beside its starting checkpoint, judges it, and writes the results and the report.

        `name` is the folder or Hub id that it was opened from, unless it has just been trained into `output_dir`.
        """
        recipe, family, task = self._recipe, engine.family, self._task(engine, split)
        planned = task.plan(family, recipe.evaluation.max_sentences)
        for output in planned:
            if output.test_set.references:
                family.template.check(*output.test_set.direction)
        model_folder, at_start = Path(name or output_dir), []
        if self._start:
            runs = [model_folder, Path(str(recipe.training.get("output_dir", ".")))]
            beside = engine.model if isinstance(engine, ModelEngine) else None
            at_start = self._start.evaluate(task, output_dir, runs, beside)
        validation = self._on_validation(engine, only_pivoted=True) if split == "test" else []
        outputs = task.translate(engine, _beside_the_start(planned, at_start))

        def score_and_write() -> Results:
            texts, history = self._score(outputs), log.get("history", [])
            verdict = judge(split, texts, at_start, score_outputs(validation, self.judge), history, self._notes(split))
            rows_at_start = [text.row for text in at_start]
            results = task.results(
                texts,
                verdict,
                system=_label(name) if name and not log else recipe.name,
                seed=log.get("seed"),
                settings=training_settings(model_folder) if log else None,
                training=TrainingTime.model_validate(log),
                history=history,
                baseline=Baseline(summary=summarise(rows_at_start), directions=rows_at_start) if at_start else None,
            )
            return write_evaluation(results, texts, output_dir, engine, recipe.evaluation.representation_sentences)

        results = on_main_process(score_and_write)
        self._verdict = results.verdict
        return results if is_main_process() else None

    def routes_and_unusable(self, engine: Engine) -> dict[str, Any]:
        """Gives what the model's metadata keeps of the verdict of `of_model`, or else of one on validation data."""
        verdict, code = self._verdict, engine.family.languages.code
        if verdict is None:
            outputs = self._on_validation(engine, only_pivoted=False)
            verdict = on_main_process(lambda: judge("validation", score_outputs(outputs, self.judge)))
        routes, unusable = pivots_to_take(verdict.routes), unusable_directions(verdict.directions, even_by_pivot=False)
        return {
            "routes": {(code(source), code(target)): tuple(map(code, via)) for (source, target), via in routes.items()},
            "unusable": tuple((code(source), code(target)) for source, target in unusable),
        }

    def _task(self, engine: Engine, split: str) -> Task:
        return Task(self._recipe, self._data, split, engine.generation_config, engine.family)

    def _on_validation(self, engine: Engine, only_pivoted: bool) -> list[Output]:
        """Translates some validation data, in all directions or in those that have two routes."""
        task = self._task(engine, "validation")
        planned = task.plan(engine.family, _few_sentences(self._recipe))
        pivoted = {output.test_set.direction for output in planned if output.kind == "pivot"}
        return task.translate(engine, [o for o in planned if o.test_set.direction in pivoted or not only_pivoted])

    def _notes(self, split: str) -> list[str]:
        overlap = None if self._recipe.data.filters.held_out else overlap_warning(self._data.entries, split)
        return [overlap] if overlap else []

    def _score(self, outputs: Sequence[Output]) -> list[ScoredText]:
        return score_outputs(outputs, self.judge, self._extra_metrics)


def _label(model: str) -> str:
    """Names a model that is not a run's own, which the recipe's name would pass it off as."""
    name = Path(model).resolve().name if Path(model).is_dir() else model
    if is_ctranslate2(model):
        return f"{name} (CTranslate2 export)"
    return f"{name} (pipeline export)" if optional_file(model, "zeroshot_pipeline.py") else name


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


def evaluate(model: str, recipe: Recipe, split: str = "test", output_dir: Path | None = None) -> Results | None:
    """Scores a model on a recipe's data. Every process must call it.

    Args:
        model: A model's folder or Hub id, or a folder with another tool's `translations/`.
        recipe: Gives the data and the decoding.
        split: `test` or `validation`.
        output_dir: By default, `eval/SPLIT` in the model's folder.

    Returns:
        The results, in the main process.
    """
    folder = Path(model)
    output = output_dir or (folder / "eval" / split if folder.is_dir() else Path("eval", folder.name, split))
    if (output / "config.json").exists() or RunFolder(output).is_run:
        raise UsageError(f"{output} is a run's own folder, whose results must stay. Choose another --output-dir.")
    is_saved_text = (folder / "translations").is_dir() and not (folder / "config.json").exists()
    with ExitStack() as held:
        on_main_process(lambda: held.enter_context(writing_alone(output, _OUTPUT_DIR)))
        own = stored_recipe(folder)
        has_same_start = own is not None and own.model.name_or_path == recipe.model.name_or_path
        data = TrainingData(recipe, run=folder if has_same_start else None)
        if own and has_same_start and own.data.test != recipe.data.test:
            # Other test data than the run's own is scored by itself, without that of the runs that it updated.
            data.entries.history = replace(data.entries.history, test_sets={})
        evaluator = Evaluator(recipe, data)
        if not (data.entries.test_sets(split) if is_saved_text else evaluator.has(split)):
            raise UsageError(f"The recipe has no {split} data. List it in data.{split}, or choose another --split.")
        in_place = is_saved_text and output.resolve() == folder.resolve()
        on_main_process(lambda: evaluator.refuse_replacing(output, split, _OUTPUT_DIR, in_place))
        # Without the filter, the verdict says it.
        if recipe.data.filters.held_out and (overlap := on_main_process(lambda: overlap_warning(data.entries, split))):
            logger.warning(overlap)
        if is_saved_text:
            return evaluator.of_saved_translations(folder, split, output) if is_main_process() else None
        log = _training_log(folder / TRAINING_LOG)
        return evaluator.of_model(open_model(recipe, model), split, output, log, model)


def _training_log(path: Path) -> TrainingLog:
    try:
        return cast(TrainingLog, dict(json.loads(path.read_bytes())) if path.is_file() else {})
    except (ValueError, TypeError):
        raise UsageError(f"{path} is damaged. Move it away to score the model without its history.") from None
