"""Training straight from the sources, without a first pass."""

from collections import Counter
from collections.abc import Iterator
from itertools import count, islice

import numpy as np

from hf_zeroshot.data.cleaning.filters import TextPair
from hf_zeroshot.data.corpus import token_limit
from hf_zeroshot.data.entries import Entries, entry_directions
from hf_zeroshot.data.sampling import BatchSize
from hf_zeroshot.languages.directions import Direction
from hf_zeroshot.models.family import Example, Family
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.text.masking import training_text

STREAMING_NOTICE = (
    "Streaming: there is no first pass, so a fault in the data is found only when training reaches it, duplicates "
    "stay, temperature is ignored (entries are drawn by weight alone), and a resumed run sees another order."
)
_POOL_ROWS = 10_000


class TextStream:
    """The training entries, filtered and tokenised as they are read. `rows_read` is where each stands.

    Args:
        entries: A recipe's data.

    Example:
        >>> next(TextStream(data.entries).batches(family, size, seed=0, process=0, processes=1))
    """

    def __init__(self, entries: Entries) -> None:
        self._entries = entries.data.train
        self._filters = entries.data.filters
        self._sources = entries.sources("train")
        self._cleaner = entries.cleaner
        self.directions = entries.declared_directions()
        self.rows_read = [0] * len(self._entries)
        self.dropped: Counter[str] = Counter()
        for entry in self._entries:
            if "-" in (entry.lines or ""):
                raise UsageError(f"lines: {entry.lines} counts from the end, which streaming can't know. Count from 0.")

    def _rows(self, index: int) -> Iterator[list[str]]:
        lines = self._entries[index].line_slice
        return islice(self._sources[index].rows(), lines.start, lines.stop, lines.step)

    def _kept(self, index: int, row: list[str]) -> Iterator[tuple[Direction, str, str]]:
        text = dict(zip(self._sources[index].languages, self._cleaner.repair(row)[0], strict=True))
        for direction in entry_directions(self._entries[index], self._sources[index]):
            x, y = (text[language] for language in direction)
            if reason := self._cleaner.dropped_as(TextPair(x, y, direction)):
                self.dropped[reason] += 1
            else:
                yield direction, x, y

    def first_text(self, most: int) -> dict[str, list[str]]:
        """Sentences from the start of each entry, by language."""
        texts: dict[str, dict[str, None]] = {}
        for index, rows in enumerate(self._quotas(most)):
            for row in islice(self._rows(index), rows):
                for direction, *sides in self._kept(index, row):
                    for language, side in zip(direction, sides, strict=True):
                        texts.setdefault(language, {})[side] = None
        self.dropped.clear()
        if not texts:
            raise UsageError(f"The corpus is empty: {self._sources[0].name} starts with no usable pair. Check it.")
        return {language: list(sentences) for language, sentences in texts.items()}

    def _quotas(self, rows: int) -> list[int]:
        total = sum(entry.weight for entry in self._entries)
        return [max(1, round(rows * entry.weight / total)) for entry in self._entries]

    def _endless_rows(self, index: int) -> Iterator[list[str]]:
        """From where `rows_read` stands, and then from the start again."""
        while True:
            skipped = self.rows_read[index]
            for row in islice(self._rows(index), skipped, None):
                self.rows_read[index] += 1
                yield row
            if not self.rows_read[index]:
                raise UsageError(
                    f"The corpus is empty: {self._sources[index].name} gave 0 rows. Check it, and `lines`."
                )
            self.rows_read[index] = 0

    def batches(
        self, family: Family, size: BatchSize, seed: int, process: int, processes: int
    ) -> Iterator[list[Example]]:
        """Each process tokenises its own share of every pool of rows."""
        readers = [self._endless_rows(index) for index in range(len(self._entries))]
        limit = token_limit(family, self._filters.max_tokens)
        barren_pools = 0
        for pool in count():
            texts: dict[Direction, list[list[str]]] = {}
            for index, rows in enumerate(self._quotas(_POOL_ROWS)):
                for row in list(islice(readers[index], rows * processes))[process::processes]:
                    for direction, *sides in self._kept(index, row):
                        texts.setdefault(direction, []).append(sides)
            examples: list[Example] = []
            for direction, pairs in texts.items():
                xs, ys = (
                    family.sentences(
                        [training_text(pair, side, family.text_tokenizer) for pair in pairs], direction[side]
                    )
                    for side in (0, 1)
                )
                examples += map(Example, xs, ys)
            short = [example for example in examples if family.framed_length(example) <= limit]
            self.dropped["too_long"] += len(examples) - len(short)
            barren_pools = 0 if short else barren_pools + 1
            if barren_pools == 10:
                raise UsageError(f"The filters drop every pair ({dict(self.dropped)}). Check the data, or loosen them.")
            generator = np.random.default_rng([seed, pool, process, *self.rows_read])
            for batch in size.split([family.framed_length(example) for example in short], generator) if short else ():
                yield [short[position] for position in batch]
