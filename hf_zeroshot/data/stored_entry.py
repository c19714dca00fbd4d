"""One entry's text, cached on disk."""

from functools import cached_property
from itertools import permutations

import numpy as np
import pyarrow
from datasets import Features, Value

from hf_zeroshot.data.cache import cached_map, fingerprint, gathered, stored_text
from hf_zeroshot.data.cleaning.filters import sentence_hash
from hf_zeroshot.data.readers import Source
from hf_zeroshot.languages.directions import Direction
from hf_zeroshot.recipe import Entry

# Hashing and the plain filters take a second or two for this many rows.
QUICK_PASS_ROWS = 500_000


def entry_directions(entry: Entry, source: Source) -> list[Direction]:
    """Those that the entry lists, or else every ordered pair of its languages."""
    return list(dict.fromkeys(entry.directions or permutations(source.languages, 2)))


class StoredEntry:
    """An entry's rows within its `lines`, numbered from 0. No later pass sees the others."""

    def __init__(self, entry: Entry, source: Source, workers: int | None = None) -> None:
        self.entry = entry
        self.name = source.name
        self.languages = source.languages
        self.directions = entry_directions(entry, source)
        self.workers = workers
        self.text, self.key = stored_text(source, entry.line_slice)

    def sentences(self, language: str, rows: np.ndarray) -> list[str]:
        """The text of these rows, in the order given."""
        return gathered(self.text.data.table[language], rows).to_pylist()

    @cached_property
    def hashes(self) -> pyarrow.Table:
        """Each sentence's `sentence_hash`, one column a language."""
        features = Features({language: Value("uint64") for language in self.languages})
        key = fingerprint(self.key, "hashes")
        return cached_map(
            self.text, _hash_columns, features, key, self.workers, "Hashing", parallel_from=QUICK_PASS_ROWS
        )

    def rows(self) -> np.ndarray:
        """The number of every row."""
        return np.arange(len(self.text), dtype=np.uint32)


def _hash_columns(batch: dict[str, list[str]]) -> dict[str, np.ndarray]:
    return {language: np.fromiter(map(sentence_hash, batch[language]), np.uint64) for language in batch}


def combined_hash(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of ordered pairs, from the hashes of their sides."""
    return first * np.uint64(0x9E3779B97F4A7C15) + second


def among(hashes: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Which hashes are in a sorted array: `np.isin`, in less memory."""
    if not len(ordered):
        return np.zeros(len(hashes), bool)
    return ordered.take(np.searchsorted(ordered, hashes), mode="clip") == hashes
