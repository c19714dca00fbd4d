"""Takes a recipe's entries or a script's text to the corpus that the trainer draws from."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np
from datasets import Dataset

from hf_zeroshot.common.directions import Direction, languages_of, untrained_directions
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.data.cleaning import Cleaner, HeldOut, among
from hf_zeroshot.data.corpus import Corpus, unknown_rate, unsampled_characters, warn_of_unknown_tokens
from hf_zeroshot.data.entries import Entries, StoredEntry
from hf_zeroshot.data.pairs import (
    Pairs,
    cleaned_pairs,
    counted,
    evenly_spaced,
    joined_entries,
    refuse_empty,
    sample_text,
)
from hf_zeroshot.data.streaming import TextStream
from hf_zeroshot.data.verification import OVERRULING, report, warn_of_preprocessing
from hf_zeroshot.models.family import Family
from hf_zeroshot.readers.records import open_loaded
from hf_zeroshot.recipe.schema import Entry, Filters, Recipe

logger = logging.getLogger(__name__)


# A recipe's data, from its entries to the corpus that the trainer draws from.

TOKENIZER_SENTENCES = 1_000_000
_STREAMED_TOKENIZER_ROWS = 200_000


class TrainingData:
    """Reads, verifies and cleans a recipe's data, each part on first use.

    Args:
        strict: False to warn of a corpus that training would stop at, and go on.
    """

    def __init__(self, recipe: Recipe, strict: bool = True) -> None:
        self.settings = recipe.data
        self.entries = Entries(recipe.data, strict)
        self._joins: dict[str, list[Pairs]] = {}

    def read(self) -> None:
        """Reads everything, so that any fault shows before training. Cheap checks come first."""
        if not self.settings.train:
            raise UsageError("The recipe has no training data. List it in data.train.")
        for split in ("train", "validation", "test", "monolingual"):
            self.entries.sources(split)
        self.entries.compare_preprocessing(["validation", "test", *["train"] * (not self.settings.streaming)])
        for split in ("validation", "test"):
            self.entries.test_sets(split)
        if self.settings.streaming:
            self.stream.verify_start()
        else:
            refuse_empty(self.pairs)
            for name in dict.fromkeys(p.stored.name for p in self.pairs if p.dropped[HeldOut.name] > len(p.rows)):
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
        parts = []
        for stored in self.entries.stored("monolingual"):
            for language in stored.languages:
                rows = stored.rows()
                hashes = stored.loose_hashes[language].to_numpy()
                held_out = among(hashes, self.entries.cleaner.held_out.hashes) & self.settings.filters.held_out
                parts.append(Pairs(stored, (language, language), rows[(hashes != 0) & ~held_out]))
        return parts

    @property
    def directions(self) -> list[Direction]:
        """The directions with training pairs, joined ones too."""
        if self.settings.streaming:
            return self.stream.directions
        return list(dict.fromkeys(part.direction for part in self.pairs if len(part.rows)))

    @property
    def languages(self) -> list[str]:
        """The languages of the training pairs and the monolingual text."""
        return languages_of([*self.directions, *(part.direction for part in self.monolingual)])

    def wanted_directions(self, trained: Sequence[Direction]) -> list[Direction]:
        """Returns the zero-shot directions: those that the recipe lists, or else all that are not `trained`."""
        chosen = self.settings.zero_shot_directions
        return untrained_directions(trained) if chosen is None else chosen

    def text_by_language(self, most: int) -> dict[str, list[str]]:
        """Takes up to about `most` training sentences of each language."""
        if not self.settings.train:
            return {}
        if self.settings.streaming:
            return self.stream.first_text(most * len(self.settings.train))
        parts = defaultdict(list)
        for part in (*self.pairs, *self.monolingual):
            for language in part.direction:
                parts[language].append(part)
        return {
            language: list(
                dict.fromkeys(
                    sentence
                    for part in holding
                    for sentence in part.stored.sentences(
                        language, evenly_spaced(part.rows, min(len(part.rows), 2 * most // len(holding) + 1))
                    )
                )
            )
            for language, holding in parts.items()
        }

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
        corpus = Corpus(self.pairs, family, self.entries.cleaner, self.settings.temperature, self.monolingual)
        corpus.report_losses(self.entries.strict)
        return corpus

    def unknown_rates(self, family: Family) -> dict[str, float]:
        """Measures the fraction of each language's tokens that are <unk>, on a sample."""
        return {
            code: unknown_rate(family, family.text_tokenizer.encode_side([[text] for text in texts], 0, code))
            for code, texts in self.text_by_language(1000).items()
        }

    def check_languages(self, family: Family) -> None:
        """Stops at a direction that the model can't translate."""
        tested = [pairs.direction for split in ("validation", "test") for pairs in self.entries.test_sets(split)]
        named = {
            "train": self.directions,
            "validation or data.test": tested,
            "zero_shot_directions": self.settings.zero_shot_directions or [],
        }
        named["monolingual"] = [part.direction for part in self.monolingual]
        for place, directions in named.items():
            for source, target in directions:
                try:
                    family.template.check(source, target)
                except UsageError as error:
                    raise UsageError(
                        f"data.{place} has {source}→{target}. {error} An entry's `directions` can leave it out."
                    ) from None


# The text that a script hands to the trainer, read, verified and cleaned as a recipe's is.

_ONLY_WHAT_CANNOT_TRAIN = Filters(
    max_tokens=None, max_length_ratio=None, untranslated=False, duplicates=False, repair=False, damaged=False
)


def dataset_corpus(dataset: Dataset, family: Family, scored: Iterable[Dataset] = (), verify: bool = True) -> Corpus:
    """Turns a dataset with a `translation` column into a corpus of all its directions, with the default filters.

    Args:
        scored: The validation datasets that have such a column. Pairs that share a sentence with them are dropped,
            unless that is most of the pairs: then the script plainly scores on its training data, and is warned.
        verify: False to train on the text whatever it looks like.
    """
    stored = _stored("train_dataset", dataset, verify)
    held_out = [_stored("eval_dataset", other, verify) for other in scored]
    with _overruled_in_a_script():
        for entry in (stored, *held_out):
            report(entry.name, entry.findings.problems)
    warn_of_preprocessing(
        {stored.name: stored.findings.preprocessing}, {e.name: e.findings.preprocessing for e in held_out}
    )
    cleaner = Cleaner(held_out=HeldOut.of(text for e in held_out for code in e.languages for text in e.text[code][:]))
    pairs = cleaned_pairs([stored], cleaner)
    if sum(part.dropped[HeldOut.name] for part in pairs) > sum(len(part.rows) for part in pairs):
        logger.warning("warning: most of train_dataset is also in eval_dataset, so the scores will be too high.")
        cleaner = Cleaner()
        pairs = cleaned_pairs([stored], cleaner)
    for part in pairs:
        if len(part.rows):
            family.template.check(*part.direction)
    corpus = Corpus(pairs, family, cleaner)
    with _overruled_in_a_script():
        corpus.report_losses()
    if dropped := counted({reason: count for reason, count in corpus.dropped.items() if reason != "empty"}):
        logger.warning(f"Left out of train_dataset, counting each direction: {dropped}.")
    warn_of_unknown_tokens(corpus.unknown_rates())
    return corpus


def decoded_corpus(texts: Mapping[Direction, Sequence[tuple[str, str]]], family: Family) -> Corpus:
    """Makes a corpus of the text of rows that the script tokenised itself. They are all trained on, so all stay."""
    cleaner, entries = Cleaner(_ONLY_WHAT_CANNOT_TRAIN), []
    for direction, pairs in texts.items():
        dataset = Dataset.from_dict(dict(zip(direction, zip(*pairs, strict=True), strict=True)))
        source = open_loaded("train_dataset", dataset, {language: language for language in direction})
        entries.append(StoredEntry(Entry(dataset=source.name, directions=[direction], verify=False), source, cleaner))
    return Corpus(cleaned_pairs(entries, cleaner), family, cleaner)


@contextmanager
def _overruled_in_a_script() -> Iterator[None]:
    """Rewords the verifier's last sentence, since a script has no entries."""
    try:
        yield
    except UsageError as error:
        raise UsageError(str(error).replace(OVERRULING, "pass verify_data=False in the training arguments")) from None


def _stored(name: str, dataset: Dataset, verify: bool) -> StoredEntry:
    dataset = dataset.with_format(None)
    feature = dataset.features["translation"]
    languages = getattr(feature, "languages", None) or list(feature)
    source = open_loaded(name, dataset, {language: language for language in languages})
    return StoredEntry(Entry(dataset=name, verify=verify), source, Cleaner())
