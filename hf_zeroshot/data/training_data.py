"""Takes a recipe's entries or a script's text to the corpus that the trainer draws from."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
from datasets import Dataset

from hf_zeroshot.common.cache import fingerprint
from hf_zeroshot.common.directions import Direction, languages_of, untrained_directions
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.sources import Source, sentence_of
from hf_zeroshot.common.stored import RECIPE_FILE, TRAINING_LOG
from hf_zeroshot.data import held_out
from hf_zeroshot.data.cleaning import EMPTY, HELD_OUT, NO_HASHES, Cleaner, distinct_hashes, loose_hash, loose_hashes
from hf_zeroshot.data.corpus import Corpus, unknown_rate, unsampled_characters
from hf_zeroshot.data.entries import Entries
from hf_zeroshot.data.held_out import HISTORY_FILE, SCORED_SPLITS, History, ScoredPair, ScoredPairs, TestSet
from hf_zeroshot.data.pairs import (
    Pairs,
    cleaned_pairs,
    cleaned_sentences,
    counted,
    evenly_spaced,
    joined_entries,
    refuse_empty,
    rows_by_entry,
    sample_text,
    text_by_language,
)
from hf_zeroshot.data.streaming import TextStream
from hf_zeroshot.models.family import Family
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.recipe.schema import SPLITS, Data, Entry, Filters, Recipe

logger = logging.getLogger(__name__)

TOKENIZER_SENTENCES = 1_000_000
_STREAMED_TOKENIZER_ROWS = 200_000
_UNKNOWN_WARNING_RATE, _RATE_SAMPLE = 0.02, 1000
_ONLY_WHAT_CANNOT_TRAIN = Filters(
    max_tokens=None, max_length_ratio=None, untranslated=False, duplicates=False, repair=False, damaged=False
)


class TrainingData:
    """Reads, verifies and cleans a recipe's data, each part on first use.

    Args:
        strict: False to warn of a corpus that training would stop at, and go on.
        run: The folder of the run that this recipe made. What it inherited is then read there, not from its ancestor.
        loaded: A script's datasets, by the names that entries give as their `dataset`.
    """

    def __init__(
        self, recipe: Recipe, strict: bool = True, run: Path | None = None, loaded: Mapping[str, Source] | None = None
    ) -> None:
        self.settings = recipe.data
        self._recipe, self._run = recipe, run
        history = self._inherited if recipe.data.stable_splits and recipe.data.filters.held_out else None
        self.entries = Entries(recipe.data, strict, history, loaded)
        self._joins: dict[str, list[Pairs]] = {}

    @cached_property
    def _inherited(self) -> History:
        if self._run and (self._run / HISTORY_FILE).exists():
            return held_out.read_history(self._run, "inherited")
        return _history_of_ancestors(self._recipe)

    def history(self) -> History:
        """Notes what this recipe trains on and holds out. A stream is never read whole, so its rows are not noted."""
        parts = self.monolingual if self.settings.streaming else [*self._listed_pairs, *self.monolingual]
        hashes = distinct_hashes(
            stored.loose_hashes(language)[is_kept]
            for language in languages_of(part.direction for part in parts)
            for stored, is_kept in rows_by_entry(parts, language).items()
        )
        scored = {split: self.entries.held_out_hashes(split) for split in SCORED_SPLITS}
        # An update would otherwise take the rows that were dropped for a fault to be new, and be scored on them.
        faulty = distinct_hashes(
            part.stored.loose_hashes(language)[rows]
            for part in parts
            for reason, rows in part.dropped_rows.items()
            for language in part.direction
            if reason not in (EMPTY, HELD_OUT)
        )
        faulty = np.setdiff1d(faulty, distinct_hashes([*scored.values(), self.entries.cleaner.held_out]))
        return History(np.union1d(hashes, faulty), scored, self.entries.scored_pairs("test"))

    def write_history(self, run: Path) -> None:
        """Stores in a run's folder what a later run needs, to update its model. That includes the test text."""
        held_out.write_history(run, self._inherited, self.history())

    def read(self) -> None:
        """Reads everything, so that any fault shows before training. Cheap checks come first."""
        if not self.settings.train:
            raise UsageError("The recipe has no training data. List it in data.train.")
        for split in SPLITS:
            self.entries.sources(split)
        stored = ["validation", "test"] if self.settings.streaming else ["validation", "test", "train"]
        self.entries.compare_preprocessing(stored)
        for split in ("validation", "test"):
            self.entries.test_sets(split)
        if self.settings.streaming:
            self.text_by_language(_RATE_SAMPLE)  # This opens the stream, and so verifies its start.
        else:
            refuse_empty(self.pairs)
            for name in dict.fromkeys(p.stored.name for p in self.pairs if p.dropped[HELD_OUT] > len(p.rows)):
                logger.warning(f"warning: most of {name} is also validation or test data, and is not trained on.")

    @cached_property
    def stream(self) -> TextStream:
        """The training text as `data.streaming` reads it."""
        return TextStream(self.entries)

    @cached_property
    def _listed_pairs(self) -> list[Pairs]:
        entries = self.entries
        set_aside = {stored: np.concatenate(list(rows.values())) for stored, rows in entries.holdouts.items()}
        return cleaned_pairs(entries.stored("train"), entries.cleaner, set_aside)

    def _joined_pairs(self, language: str) -> list[Pairs]:
        if language not in self._joins:
            joined = joined_entries(self._listed_pairs, language, self.entries.cleaner, self.settings.workers)
            parts = cleaned_pairs(joined, replace(self.entries.cleaner, for_joined=True), earlier=self._listed_pairs)
            self._joins[language] = [replace(part, joined=True) for part in parts if len(part.rows)]
        return self._joins[language]

    @cached_property
    def pairs(self) -> list[Pairs]:
        """The cleaned pairs of each training entry and direction, and then those that `join_on` makes."""
        language = self.settings.join_on
        if language is None:
            return self._listed_pairs
        if language not in (known := languages_of(self.entries.declared_directions())):
            raise UsageError(f"data.join_on is '{language}', but data.train has only {', '.join(known)}. Correct it.")
        if not self._joined_pairs(language):
            logger.warning(f"warning: data.join_on adds no pairs: no two corpora share a new '{language}' sentence.")
        return [*self._listed_pairs, *self._joined_pairs(language)]

    @property
    def joined_directions(self) -> list[Direction]:
        """The directions whose only training pairs come from `join_on`. Without it, no text is read."""
        if self.settings.join_on is None:
            return []
        listed = {part.direction for part in self._listed_pairs if len(part.rows)}
        return [direction for direction in self.directions if direction not in listed]

    def joinable_pairs(self, language: str) -> dict[Direction, int]:
        """Counts the pairs that `join_on: language` adds to each direction, whether or not it is set."""
        parts = [] if self.settings.streaming else self._joined_pairs(language)
        return {part.direction: len(part.rows) for part in parts}

    @cached_property
    def monolingual(self) -> list[Pairs]:
        """Each language's sentences, as pairs with themselves."""
        entries = self.entries.stored("monolingual")
        return cleaned_sentences(entries, self.entries.cleaner) if entries else []

    @property
    def directions(self) -> list[Direction]:
        """The directions with training pairs, joined ones too."""
        if self.settings.streaming:
            return self.entries.declared_directions()
        return list(dict.fromkeys(part.direction for part in self.pairs if len(part.rows)))

    @property
    def languages(self) -> list[str]:
        """The languages of the training pairs and the monolingual text."""
        return languages_of([*self.directions, *(part.direction for part in self.monolingual)])

    @property
    def monolingual_only(self) -> list[str]:
        """The languages that have monolingual text and no pairs. Without such text, none is read."""
        with_text = languages_of(part.direction for part in self.monolingual if len(part.rows))
        return [code for code in with_text if code not in languages_of(self.entries.declared_directions())]

    def wanted_directions(self, trained: Sequence[Direction]) -> list[Direction]:
        """Returns the zero-shot directions: those that the recipe lists, or else all that are not `trained`."""
        chosen = self.settings.zero_shot_directions
        return untrained_directions(trained, self.monolingual_only) if chosen is None else chosen

    def text_by_language(self, most: int) -> dict[str, list[str]]:
        """Takes up to about `most` training sentences of each language."""
        if not self.settings.train:
            return {}
        if self.settings.streaming:
            return self.stream.first_text(most * len(self.settings.train))
        return text_by_language([*self.pairs, *self.monolingual], most)

    def tokenizer_text(self) -> list[str]:
        """Takes sentences to learn a new tokenizer from, and adds each character that only the others have."""
        if self.settings.streaming:
            return [text for texts in self.stream.first_text(_STREAMED_TOKENIZER_ROWS).values() for text in texts]
        texts = sample_text(self.pairs, self.settings.temperature, TOKENIZER_SENTENCES)
        for part in self.monolingual:
            count = min(len(part.rows), len(texts) // len(self.languages))
            texts += part.stored.sentences(part.direction[0], evenly_spaced(part.rows, count))
        return texts + unsampled_characters([*self.pairs, *self.monolingual], texts)

    def corpus(self, family: Family) -> Corpus:
        """Tokenises the pairs for the family's model, and stops if an entry then has lost most of its rows."""
        return Corpus(self.pairs, self.monolingual, family, self.entries)

    def warn_of_unknown_tokens(self, family: Family) -> None:
        """Names each language that the tokenizer spells badly, and the fix."""
        for code, texts in self.text_by_language(_RATE_SAMPLE).items():
            rate = unknown_rate(family, family.text_tokenizer.encode_side([[text] for text in texts], 0, code))
            if rate > _UNKNOWN_WARNING_RATE:
                logger.warning(
                    f"{rate:.0%} of the tokens of '{code}' are <unk>: the tokenizer lacks its characters, and the "
                    f"model can't write them. For a checkpoint, add them with model.new_languages: {{{code}: {{}}}}."
                )

    def scorable_sets(self, split: str, family: Family) -> list[TestSet]:
        """Returns a split's sets, less those into a language that is only read, and old ones that the model lost."""
        can_read, can_write = family.languages.can_read, family.languages.can_write

        def is_left_out(each: TestSet) -> bool:
            source, target = each.direction
            if each.is_old:
                return not (can_read(source) and can_write(target))
            return can_read(target) and not can_write(target)

        return [each for each in self.entries.test_sets(split) if not is_left_out(each)]

    def check_languages(self, family: Family) -> None:
        """Stops at a direction that the model can't translate."""
        named = {
            "train": self.directions,
            "validation or data.test": [
                s.direction for split in SCORED_SPLITS for s in self.scorable_sets(split, family)
            ],
            "zero_shot_directions": self.settings.zero_shot_directions or [],
            "monolingual": [part.direction for part in self.monolingual],
        }
        for place, directions in named.items():
            for source, target in directions:
                try:
                    family.template.check(source, target)
                except UsageError as error:
                    raise UsageError(
                        f"data.{place} has {source}→{target}. {error} An entry's `directions` can leave it out."
                    ) from None


def _history_of_ancestors(recipe: Recipe) -> History:
    """Gathers the history of the run that a recipe starts from. Before 0.4, a run had only its recipe to tell it."""
    history, visited = History(), set()
    while (run := _starting_run(recipe)) and run not in visited:
        visited.add(run)
        if (run / HISTORY_FILE).exists():
            return held_out.read_history(run, "inherited").then(held_out.read_history(run, "own")).then(history)
        try:
            recipe = load_recipe(run / RECIPE_FILE)
            own = TrainingData(Recipe(data=_without_downloads(recipe.data)), strict=False).history()
            advice = "It is taken to have trained on what its recipe's local files hold today."
        except UsageError as error:
            own, advice = History(), f"Test rows that it trained on would go unnoticed. Its data can't be read: {error}"
        _warn_once(f"warning: {run} kept no record of what it trained on. {advice}")
        # What it scored is in its folder, however the files have changed since.
        scored = _scored_in(run)
        own = replace(own, trained=np.setdiff1d(own.trained, scored.held_out["test"]))
        history = scored.then(own).then(history)
    return history


def _without_downloads(data: Data) -> Data:
    def is_local(entry: Entry) -> bool:
        return not entry.dataset and not any("://" in name for name in (data.root, *entry.file_names))

    return data.model_copy(update={split: list(filter(is_local, getattr(data, split))) for split in SPLITS})


def _scored_in(run: Path) -> History:
    """Reads the test pairs that a run's evaluation left in its folder."""
    sets: ScoredPairs = {}
    for path in sorted(run.glob("references/*/*-*.txt")):
        sides = (run / "sources" / path.parent.name / path.name, path)
        if path.stem.count("-") == 1 and sides[0].exists():
            source, target = path.stem.split("-")
            lines = zip(*(side.read_text("utf-8", "replace").splitlines() for side in sides), strict=False)
            sets[path.parent.name, (source, target)] = [ScoredPair(loose_hash(x), x, y) for x, y in lines]
    texts = (text for pairs in sets.values() for pair in pairs for text in (pair.source, pair.reference))
    return History(held_out={"test": distinct_hashes([loose_hashes(texts)]), "validation": NO_HASHES}, test_sets=sets)


def _starting_run(recipe: Recipe) -> Path | None:
    """Finds the folder of the run whose model or checkpoint a recipe starts from."""
    if not (name := recipe.training.get("continue_from") or recipe.model.name_or_path):
        return None
    folder = Path(name).resolve()
    run = folder.parent if folder.name.startswith("checkpoint-") else folder
    is_older_run = (run / RECIPE_FILE).exists() and ((run / TRAINING_LOG).exists() or run != folder)
    return run if is_older_run or (run / HISTORY_FILE).exists() else None


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def dataset_corpus(dataset: Dataset, family: Family, scored: Sequence[Dataset] = (), verify: bool = True) -> Corpus:
    """Turns a dataset with a `translation` column into a corpus of all its directions, with the default filters.

    Args:
        scored: The validation datasets that have such a column. Pairs that share a sentence with them are dropped,
            unless that is most of the pairs: then the script plainly scores on its training data, and is warned.
        verify: False to train on the text whatever it looks like.
    """
    names = ["eval_dataset", *(f"eval_dataset {number}" for number in range(2, len(scored) + 1))]
    datasets = {"train_dataset": dataset, **dict(zip(names, scored, strict=False))}
    train, *validation = (Entry(dataset=name, verify=verify) for name in datasets)
    loaded = {name: _opened(name, each) for name, each in datasets.items()}
    data = TrainingData(Recipe(data=Data(train=[train], validation=validation)), loaded=loaded)
    data.entries.compare_preprocessing(["train", "validation"])
    if sum(part.dropped[HELD_OUT] for part in data.pairs) > sum(len(part.rows) for part in data.pairs):
        logger.warning("warning: most of train_dataset is also in eval_dataset, so the scores will be too high.")
        data = TrainingData(Recipe(data=Data(train=[train])), loaded=loaded)
    for direction in data.directions:
        family.template.check(*direction)
    corpus = data.corpus(family)
    if dropped := counted({reason: count for reason, count in corpus.dropped.items() if reason != EMPTY}):
        logger.warning(f"Left out of train_dataset, counting each direction: {dropped}.")
    data.warn_of_unknown_tokens(family)
    return corpus


def decoded_corpus(texts: Mapping[Direction, Sequence[tuple[str, str]]], family: Family) -> Corpus:
    """Makes a corpus of the text of rows that the script tokenised itself. They are all trained on, so all stay."""
    entries, loaded = [], {}
    for direction, pairs in texts.items():
        name = f"train_dataset ({'→'.join(direction)})"
        # Validating the direction would respell a language that goes by its tag, such as `__de__`.
        entries.append(Entry(dataset=name, verify=False).model_copy(update={"directions": [direction]}))
        loaded[name] = Source(name, list(direction), fingerprint(pairs), partial(iter, pairs))
    return TrainingData(Recipe(data=Data(train=entries, filters=_ONLY_WHAT_CANNOT_TRAIN)), loaded=loaded).corpus(family)


def repaired_rows(translations: Iterable[object]) -> list[dict[str, str]]:
    """Returns the sentences in a script's `translation` cells by language, repaired, and without the empty ones."""
    from hf_zeroshot.readers.records import flattened

    rows = [flattened({"translation": translation}) for translation in translations]
    languages = list(dict.fromkeys(language for row in rows for language in row))
    cells = [[sentence_of(row.get(language)) for language in languages] for row in rows]
    cleaner = Cleaner().for_rows(cells)
    repaired = (dict(zip(languages, cleaner.repair(texts)[0], strict=True)) for texts in cells)
    return [{code: texts[code] for code in row if texts[code]} for row, texts in zip(rows, repaired, strict=True)]


def _opened(name: str, dataset: Dataset) -> Source:
    from hf_zeroshot.readers.records import open_loaded

    feature = dataset.features["translation"]
    languages = getattr(feature, "languages", None) or list(feature)
    return open_loaded(name, dataset.with_format(None), {language: language for language in languages})
