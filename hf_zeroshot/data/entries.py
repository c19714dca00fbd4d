"""A recipe's entries once read: which rows are for training, and the validation and test sets."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import permutations

import numpy as np
import pyarrow
import xxhash
from datasets import Dataset, Features, Value

from hf_zeroshot.data.cache import cached_map, fingerprint, stored_text
from hf_zeroshot.data.cleaning import sentence_hash
from hf_zeroshot.data.readers import Source, open_entry
from hf_zeroshot.errors import UsageError
from hf_zeroshot.languages import Direction
from hf_zeroshot.recipe import Data, Entry


def entry_directions(entry: Entry, source: Source) -> list[Direction]:
    return list(dict.fromkeys(entry.directions or permutations(source.languages, 2)))


class StoredEntry:
    """An entry's text, cached on disk."""

    def __init__(self, entry: Entry, source: Source, workers: int | None = None) -> None:
        self.entry = entry
        self.name = source.name
        self.languages = source.languages
        self.directions = entry_directions(entry, source)
        self.workers = workers
        self.text: Dataset
        self.text, self.key = stored_text(source)

    def sentences(self, language: str, rows: np.ndarray) -> list[str]:
        column = self.text.data.table[language]
        return [column[row].as_py() for row in rows.tolist()]

    @cached_property
    def hashes(self) -> pyarrow.Table:
        features = Features({language: Value("uint64") for language in self.languages})
        return cached_map(self.text, _hash_columns, features, fingerprint(self.key, "hashes"), self.workers, "Hashing")

    def rows(self, split: str = "train") -> np.ndarray:
        """The rows within `lines` that a holdout leaves for the split; without a holdout, all are `train`."""
        chosen = range(len(self.text))[self.entry.line_slice]
        rows = np.arange(chosen.start, chosen.stop, chosen.step, dtype=np.uint32)
        if self.entry.holdout is None:
            return rows
        held_out = self._held_out(rows)
        return rows[~np.isin(rows, np.concatenate(list(held_out.values())))] if split == "train" else held_out[split]

    def _held_out(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """The distinct rows with the smallest hashes, so that no seed and no order of rows changes them."""
        assert self.entry.holdout is not None
        test, validation = self.entry.holdout.test, self.entry.holdout.validation
        keys, filled = np.zeros(len(rows), np.uint64), np.zeros(len(rows), np.int16)
        for language in sorted(self.languages):
            hashes = self.hashes[language].to_numpy()[rows]
            keys = combined_hash(keys, hashes)
            filled += hashes != 0
        candidates = rows[filled >= 2][np.unique(keys[filled >= 2], return_index=True)[1]]
        if len(candidates) <= test + validation:
            raise UsageError(
                f"{self.name} has {len(candidates)} distinct pairs, too few to hold out {test + validation} and "
                "still train. Lower `holdout`."
            )
        return {"test": np.sort(candidates[:test]), "validation": np.sort(candidates[test : test + validation])}


def _hash_columns(batch: dict[str, list[str]]) -> dict[str, np.ndarray]:
    return {language: np.fromiter(map(sentence_hash, batch[language]), np.uint64) for language in batch}


def combined_hash(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first * np.uint64(0x9E3779B97F4A7C15) + second


@dataclass
class TestSet:
    """The pairs of one direction of one validation or test set."""

    __test__ = False

    name: str
    direction: Direction
    sources: list[str] = field(default_factory=list)
    references: list[str] = field(default_factory=list)

    @property
    def hash(self) -> str:
        return xxhash.xxh3_64_hexdigest("\n".join([*self.sources, "", *self.references]).encode())

    def first(self, count: int) -> "TestSet":
        return TestSet(self.name, self.direction, self.sources[:count], self.references[:count])


class Entries:
    """Opens each part of a recipe's data when it is first needed."""

    def __init__(self, data: Data) -> None:
        self.data = data
        self._sources: dict[str, list[Source]] = {}
        self._stored: dict[tuple[str, int], StoredEntry] = {}

    def sources(self, split: str) -> list[Source]:
        if split not in self._sources:
            streaming = self.data.streaming and split == "train"
            self._sources[split] = [open_entry(e, self.data.root, split, streaming) for e in getattr(self.data, split)]
        return self._sources[split]

    def stored(self, split: str) -> list[StoredEntry]:
        return [self._store(split, index) for index in range(len(getattr(self.data, split)))]

    def _store(self, split: str, index: int) -> StoredEntry:
        if (split, index) not in self._stored:
            entry = getattr(self.data, split)[index]
            self._stored[split, index] = StoredEntry(entry, self.sources(split)[index], self.data.workers)
        return self._stored[split, index]

    def declared_directions(self) -> list[Direction]:
        """The training directions, without a pass over the text."""
        directions: list[Direction] = []
        for index, entry in enumerate(self.data.train):
            if entry.directions or entry.files:
                directions += entry.directions or permutations(entry.files or (), 2)
            else:
                directions += entry_directions(entry, self.sources("train")[index])
        return list(dict.fromkeys(directions))

    def _held_out_rows(self, split: str) -> Iterator[tuple[StoredEntry, np.ndarray]]:
        for stored in self.stored(split):
            yield stored, stored.rows()
        for index, entry in enumerate(self.data.train):
            if entry.holdout and getattr(entry.holdout, split):
                yield self._store("train", index), self._store("train", index).rows(split)

    def test_sets(self, split: str) -> list[TestSet]:
        """Unfiltered, but for rows that lack a side. Entries of the same name join."""
        sets: dict[tuple[str, Direction], TestSet] = {}
        for stored, rows in self._held_out_rows(split):
            columns = {language: stored.sentences(language, rows) for language in stored.languages}
            name = stored.entry.name or ("holdout" if stored.entry.holdout else split)
            found = False
            for direction in stored.directions:
                for source, reference in zip(*(columns[language] for language in direction), strict=True):
                    if source and reference:
                        pairs = sets.setdefault((name, direction), TestSet(name, direction))
                        pairs.sources.append(source)
                        pairs.references.append(reference)
                        found = True
            if not found:
                raise UsageError(f"The corpus is empty: {stored.name} gave 0 {split} pairs. Check it, and `lines`.")
        return list(sets.values())

    @cached_property
    def held_out_hashes(self) -> np.ndarray:
        """Of every sentence in the validation and test data."""
        hashes = [
            stored.hashes[language].to_numpy()[rows]
            for split in ("validation", "test")
            for stored, rows in self._held_out_rows(split)
            for language in stored.languages
        ]
        return np.setdiff1d(np.concatenate([np.zeros(0, np.uint64), *hashes]), np.zeros(1, np.uint64))
