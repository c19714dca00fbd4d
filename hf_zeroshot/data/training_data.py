"""A recipe's data as training needs it."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from hf_zeroshot.data.corpus import Corpus, unknown_rate
from hf_zeroshot.data.entries import Entries
from hf_zeroshot.data.pairs import Pairs, clean_pairs, evenly_spaced, refuse_empty, sample_text
from hf_zeroshot.data.streaming import TextStream
from hf_zeroshot.errors import UsageError
from hf_zeroshot.languages import Direction, languages_of, untrained_directions
from hf_zeroshot.models.family import Family
from hf_zeroshot.recipe import Recipe

TOKENIZER_SENTENCES = 1_000_000
_STREAMED_TOKENIZER_ROWS = 200_000


class TrainingData:
    """Each part is read on first use."""

    def __init__(self, recipe: Recipe) -> None:
        self.settings = recipe.data
        self.entries = Entries(recipe.data)

    def read(self) -> None:
        """Everything, so that any fault shows before training. Cheap checks come first."""
        if not self.settings.train:
            raise UsageError("The recipe has no training data. List it in data.train.")
        for split in ("train", "validation", "test", "monolingual"):
            self.entries.sources(split)
        for split in ("validation", "test"):
            self.entries.test_sets(split)
        if not self.settings.streaming:
            refuse_empty(self.pairs)

    @cached_property
    def stream(self) -> TextStream:
        return TextStream(self.entries)

    @cached_property
    def pairs(self) -> list[Pairs]:
        return clean_pairs(self.entries.stored("train"), self.settings.filters, self.entries.held_out_hashes)

    @cached_property
    def monolingual(self) -> list[Pairs]:
        """Each language's sentences, as pairs with themselves."""
        parts = []
        for stored in self.entries.stored("monolingual"):
            for language in stored.languages:
                rows = stored.rows()
                hashes = stored.hashes[language].to_numpy()[rows]
                held_out = np.isin(hashes, self.entries.held_out_hashes) & self.settings.filters.held_out
                parts.append(Pairs(stored, (language, language), rows[(hashes != 0) & ~held_out]))
        return parts

    @property
    def directions(self) -> list[Direction]:
        if self.settings.streaming:
            return self.stream.directions
        return list(dict.fromkeys(part.direction for part in self.pairs if len(part.rows)))

    @property
    def languages(self) -> list[str]:
        return languages_of([*self.directions, *(part.direction for part in self.monolingual)])

    def wanted_directions(self, trained: Sequence[Direction]) -> list[Direction]:
        chosen = self.settings.zero_shot_directions
        return untrained_directions(trained) if chosen is None else chosen

    def text_by_language(self, most: int) -> dict[str, list[str]]:
        """Up to about `most` training sentences of each language."""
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
                    for part in own
                    for sentence in part.stored.sentences(
                        language, evenly_spaced(part.rows, min(len(part.rows), 2 * most // len(own) + 1))
                    )
                )
            )
            for language, own in parts.items()
        }

    def tokenizer_text(self) -> list[str]:
        if self.settings.streaming:
            return [text for texts in self.stream.first_text(_STREAMED_TOKENIZER_ROWS).values() for text in texts]
        texts = sample_text(self.pairs, self.settings.temperature, TOKENIZER_SENTENCES)
        for part in self.monolingual:
            count = min(len(part.rows), len(texts) // len(self.languages))
            texts += part.stored.sentences(part.direction[0], evenly_spaced(part.rows, count))
        return texts

    def corpus(self, family: Family) -> Corpus:
        return Corpus(self.pairs, family, self.settings.filters.max_tokens, self.settings.temperature, self.monolingual)

    def unknown_rates(self, family: Family) -> dict[str, float]:
        return {
            code: unknown_rate(family, family.sentences(texts, code))
            for code, texts in self.text_by_language(1000).items()
        }

    def check_languages(self, family: Family) -> None:
        tested = [own.direction for split in ("validation", "test") for own in self.entries.test_sets(split)]
        named = {
            "train": self.directions,
            "validation or data.test": tested,
            "zero_shot_directions": self.settings.zero_shot_directions or [],
        }
        named["monolingual"] = [part.direction for part in self.monolingual]
        for place, directions in named.items():
            for source, target in directions:
                try:
                    family.check(source, target)
                except UsageError as error:
                    raise UsageError(
                        f"data.{place} has {source}→{target}. {error} An entry's `directions` can leave it out."
                    ) from None
