"""Reads, cleans and tokenises training text as it is needed, without a first pass."""

from collections.abc import Iterable, Iterator
from itertools import chain, count, islice, pairwise

import numpy as np

from hf_zeroshot.common.cache import CHUNK_ROWS, text_table
from hf_zeroshot.common.directions import Direction
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.data.batches import BatchSize
from hf_zeroshot.data.cleaning import MERGED_VERSE, Cleaner, TextPair, sentence_pairs
from hf_zeroshot.data.corpus import token_limit
from hf_zeroshot.data.entries import Entries, entry_directions
from hf_zeroshot.data.verification import report, verify
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.tokenizer import Example

STREAMING_NOTICE = (
    "Streaming: there is no first pass, so only the start of each corpus is verified, duplicates stay, temperature is "
    "ignored (entries are drawn by weight alone), and a resumed run sees another order."
)
_POOL_ROWS = 10_000
_MOST_BARREN_POOLS = 10
_ALL_DROPPED = "The stream gives no pair that can be trained on. `hf-zeroshot inspect` shows why."


class TextStream:
    """Cleans and tokenises a recipe's training entries as they are read.

    Making one runs the verifier on the first rows of each entry.

    Attributes:
        rows_read: How far into each entry the stream is. A checkpoint stores it.
    """

    def __init__(self, entries: Entries) -> None:
        self._entries = entries.data.train
        self._sources = entries.sources("train")
        self.cleaner = entries.cleaner
        self.directions = entries.declared_directions()
        self.rows_read = [0] * len(self._entries)
        self._cleaners = [self._verified_cleaner(index) for index in range(len(self._entries))]

    def _verified_cleaner(self, index: int) -> Cleaner:
        """Checks the start of an entry, and returns the cleaner that suits it."""
        entry, source = self._entries[index], self._sources[index]
        if "-" in (entry.lines or ""):
            raise UsageError(f"lines: {entry.lines} counts from the end, which streaming can't know. Count from 0.")
        cleaner = self.cleaner.for_rows(source.rows())
        if not entry.verify:
            return cleaner
        rows = [cleaner.repair(row)[0] for row in islice(self._rows(index), CHUNK_ROWS)]
        text, positions = text_table(source.languages, rows), range(2**62)[entry.line_slice]
        findings = verify(text, entry_directions(entry, source), positions, cleaner.languages)
        report(source.name, findings.problems)
        return cleaner.for_mixed_languages() if findings.mixes_languages else cleaner

    def _rows(self, index: int) -> Iterator[list[str]]:
        lines, rows = self._entries[index].line_slice, self._sources[index].rows()
        return islice(
            _with_merges_marked(rows) if self.cleaner.settings.damaged else rows, lines.start, lines.stop, lines.step
        )

    def _kept(self, index: int, rows: Iterable[list[str]]) -> Iterator[TextPair]:
        source, cleaner = self._sources[index], self._cleaners[index]
        directions = entry_directions(self._entries[index], source)
        for row in rows:
            text = dict(zip(source.languages, cleaner.repair(row)[0], strict=True))
            for direction in directions:
                pair = TextPair(text[direction[0]], text[direction[1]], direction)
                if not cleaner.dropped_as(pair):
                    yield pair

    def first_text(self, most: int) -> dict[str, list[str]]:
        """Takes sentences from the start of each entry, by language."""
        texts: dict[str, dict[str, None]] = {}
        for index, rows in enumerate(self._quotas(most)):
            for pair in self._kept(index, islice(self._rows(index), rows)):
                for language, side in zip(pair.direction, (pair.source, pair.target), strict=True):
                    texts.setdefault(language, {})[side] = None
        if not texts:
            raise UsageError(_ALL_DROPPED)
        return {language: list(sentences) for language, sentences in texts.items()}

    def _quotas(self, rows: int) -> list[int]:
        total = sum(entry.weight for entry in self._entries)
        return [max(1, round(rows * entry.weight / total)) for entry in self._entries]

    def _endless_rows(self, index: int) -> Iterator[list[str]]:
        """Yields the entry's rows from where `rows_read` stands, and then from the start again."""
        while True:
            for row in islice(self._rows(index), self.rows_read[index], None):
                self.rows_read[index] += 1
                yield row
            if not self.rows_read[index]:
                raise UsageError(f"The corpus is empty: {self._sources[index].name} gave 0 rows. Check `lines`.")
            self.rows_read[index] = 0

    def batches(
        self, family: Family, size: BatchSize, seed: int, process: int, processes: int
    ) -> Iterator[list[Example]]:
        """Yields this process's micro-batches for ever. Each process tokenises its own part of every pool of rows."""
        readers = [self._endless_rows(index) for index in range(len(self._entries))]
        barren_pools = 0
        for pool in count():
            pairs: list[TextPair] = []
            for index, rows in enumerate(self._quotas(_POOL_ROWS)):
                pairs += self._kept(index, list(islice(readers[index], rows * processes))[process::processes])
            examples = self._examples(family, pairs, may_split=self.cleaner.settings.repair)
            barren_pools = 0 if examples else barren_pools + 1
            if barren_pools == _MOST_BARREN_POOLS:
                raise UsageError(_ALL_DROPPED)
            generator = np.random.default_rng([seed, pool, process, *self.rows_read])
            for batch in size.split(list(map(family.template.framed_length, examples)), generator):
                yield [examples[position] for position in batch]

    def _examples(self, family: Family, pairs: Iterable[TextPair], may_split: bool) -> list[Example]:
        """Tokenises the pairs. A long one gives way to its sentences, and one with `<unk>` in its target goes."""
        by_direction: dict[Direction, list[TextPair]] = {}
        for pair in pairs:
            by_direction.setdefault(pair.direction, []).append(pair)
        limit = token_limit(family, self.cleaner.settings.max_tokens)
        examples: list[Example] = []
        sentences: list[TextPair] = []
        for direction, group in by_direction.items():
            encoded = family.text_tokenizer.encode_pairs([(pair.source, pair.target) for pair in group], direction)
            for pair, example in zip(group, encoded, strict=True):
                if family.tokenizer.unk_token_id in example.y.as_target:
                    continue
                if family.template.framed_length(example) <= limit:
                    examples.append(example)
                elif may_split:
                    sentences += [each for each in sentence_pairs(pair) if not self.cleaner.dropped_as(each)]
        return examples + (self._examples(family, sentences, may_split=False) if sentences else [])


def _with_merges_marked(rows: Iterable[list[str]]) -> Iterator[list[str]]:
    """Turns a verse that holds the text of the next into a filler too."""
    for row, following in pairwise(chain(rows, [[]])):
        if MERGED_VERSE in following:
            row = [after if after == MERGED_VERSE else text for text, after in zip(row, following, strict=True)]
        yield row
