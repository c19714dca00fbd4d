"""A recipe's entries once read: which rows are for training, and the validation and test sets."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import permutations

import numpy as np
import xxhash

from hf_zeroshot.data.cleaning.cleaner import Cleaner
from hf_zeroshot.data.cleaning.filters import MERGED_VERSE, HeldOut
from hf_zeroshot.data.cleaning.matching import sentence_hash
from hf_zeroshot.data.holdout import SplitRows, held_out_rows
from hf_zeroshot.data.readers import Source, open_entry
from hf_zeroshot.data.stored_entry import StoredEntry, entry_directions
from hf_zeroshot.languages.directions import Direction
from hf_zeroshot.recipe import Data, Entry
from hf_zeroshot.runtime.errors import UsageError

__all__ = ["Entries", "StoredEntry", "TestSet", "entry_directions"]

logger = logging.getLogger(__name__)

# The keys of an entry that do not change what its files are read as.
_USES = {"lines", "weight", "holdout", "name"}

Row = dict[str, str]  # a sentence for each language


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
        """Equal for two sets only if they hold the same pairs in the same order."""
        return xxhash.xxh3_64_hexdigest("\n".join([*self.sources, "", *self.references]).encode())

    def first(self, count: int) -> "TestSet":
        """The set cut to `count` pairs."""
        return TestSet(self.name, self.direction, self.sources[:count], self.references[:count])


class Entries:
    """Opens each part of a recipe's data when it is first needed."""

    def __init__(self, data: Data) -> None:
        self.data = data
        self._sources: dict[tuple[object, ...], Source] = {}
        self._stored: dict[tuple[str, int], StoredEntry] = {}
        self._warned_of: set[tuple[str, ...]] = set()

    def sources(self, split: str) -> list[Source]:
        """The entries of `train`, `validation`, `test` or `monolingual`, opened but not yet read."""
        return [self._open(entry, split) for entry in getattr(self.data, split)]

    def _open(self, entry: Entry, split: str) -> Source:
        streaming = self.data.streaming and split == "train"
        key = (entry.model_dump_json(exclude=_USES), streaming, split == "monolingual", entry.dataset and split)
        if key not in self._sources:
            source = self._sources[key] = open_entry(entry, self.data.root, split, streaming)
            for guess in source.guesses:
                source.warn(guess)
        return self._sources[key]

    def stored(self, split: str) -> list[StoredEntry]:
        """The split's entries, read."""
        return [self._store(split, index) for index in range(len(getattr(self.data, split)))]

    def _store(self, split: str, index: int) -> StoredEntry:
        if (split, index) not in self._stored:
            entry = getattr(self.data, split)[index]
            self._stored[split, index] = StoredEntry(
                entry, self._open(entry, split), Cleaner(self.data.filters), self.data.workers
            )
        return self._stored[split, index]

    def declared_directions(self) -> list[Direction]:
        """The training directions, without a pass over the text."""
        directions: list[Direction] = []
        for entry in self.data.train:
            if entry.directions or entry.files:
                directions += entry.directions or permutations(entry.files or (), 2)
            else:
                directions += entry_directions(entry, self._open(entry, "train"))
        return list(dict.fromkeys(directions))

    @cached_property
    def holdouts(self) -> dict[StoredEntry, SplitRows]:
        """The rows that training entries set aside."""
        return held_out_rows([self._store("train", n) for n, entry in enumerate(self.data.train) if entry.holdout])

    def _scored_rows(self, split: str) -> Iterator[tuple[StoredEntry, np.ndarray]]:
        for stored in self.stored(split):
            yield stored, stored.rows()
        for stored, held_out in self.holdouts.items():
            if len(held_out[split]):
                yield stored, held_out[split]

    def _scored_tables(self, split: str) -> Iterator[tuple[StoredEntry, list[Direction], list[Row]]]:
        """Entries that are held out by the same language make one table."""
        sharing: dict[tuple[str, str | None], dict[StoredEntry, list[Row]]] = {}
        for stored, numbers in self._scored_rows(split):
            columns = [self._scored_sentences(stored, language, numbers) for language in stored.languages]
            rows = [dict(zip(stored.languages, cells, strict=True)) for cells in zip(*columns, strict=True)]
            if stored.entry.holdout and stored.entry.holdout.by:
                sharing.setdefault((stored.entry.holdout.by, stored.entry.name), {})[stored] = rows
            else:
                yield stored, stored.directions, rows
        for (language, _), tables in sharing.items():
            group = list(tables)
            yield group[0], _directions_across(group), _merged([row for t in tables.values() for row in t], language)

    def _scored_sentences(self, stored: StoredEntry, language: str, rows: np.ndarray) -> list[str]:
        """Returns the rows' text, in which verses that a Bible corpus merged are empty, since they match no other."""
        texts = stored.sentences(language, rows)
        if not self.data.filters.damaged:
            return texts
        merged = zip(texts, stored.has_merged_verse(language)[rows], strict=True)
        return ["" if has_more or text == MERGED_VERSE else text for text, has_more in merged]

    def test_sets(self, split: str) -> list[TestSet]:
        """Of `validation` or `test`. Unfiltered, but for rows that lack a side. Entries of the same name join."""
        sets: dict[tuple[str, Direction], TestSet] = {}
        for stored, directions, rows in self._scored_tables(split):
            name = stored.entry.name or ("holdout" if stored.entry.holdout else split)
            found = False
            for direction in directions:
                pairs = [(row.get(direction[0], ""), row.get(direction[1], "")) for row in rows]
                if pairs := [pair for pair in pairs if all(pair)]:
                    test_set = sets.setdefault((name, direction), TestSet(name, direction))
                    test_set.sources += [source for source, _ in pairs]
                    test_set.references += [reference for _, reference in pairs]
                    self._warn_of_copies(split, stored.name, direction, pairs)
                    found = True
            if not found:
                raise UsageError(f"The corpus is empty: {stored.name} gave 0 {split} pairs. Check it, and `lines`.")
        return list(sets.values())

    def _warn_of_copies(self, split: str, origin: str, direction: Direction, pairs: list[tuple[str, str]]) -> None:
        copies = sum(source == reference for source, reference in pairs)
        key = (split, origin, *sorted(direction))
        if 2 * copies >= len(pairs) and key not in self._warned_of:
            self._warned_of.add(key)
            logger.warning(
                f"warning: in {copies:,} of the {len(pairs):,} {'–'.join(direction)} {split} pairs of {origin}, the "
                "source is the same as its reference, so copying would score well. Is one side given twice?"
            )

    @cached_property
    def cleaner(self) -> Cleaner:
        """The recipe's repairs and filters, which also drop whatever shares a sentence with validation or test data."""
        hashes = [
            stored.loose_hashes[language].to_numpy()[rows]
            for split in ("validation", "test")
            for stored, rows in self._scored_rows(split)
            for language in stored.languages
        ]
        distinct = np.setdiff1d(np.concatenate([np.zeros(0, np.uint64), *hashes]), np.zeros(1, np.uint64))
        return Cleaner(self.data.filters, HeldOut(distinct))


def _directions_across(group: Sequence[StoredEntry]) -> list[Direction]:
    """The entries' directions, and those between languages that meet in no entry."""
    languages = dict.fromkeys(language for stored in group for direction in stored.directions for language in direction)
    together = {pair for stored in group for pair in permutations(stored.languages, 2)}
    listed = dict.fromkeys(direction for stored in group for direction in stored.directions)
    return [*listed, *(pair for pair in permutations(languages, 2) if pair not in together)]


def _merged(rows: Sequence[Row], language: str) -> list[Row]:
    """One row for each sentence of the language, with its first translation into each other."""
    merged: dict[int, Row] = {}
    for row in rows:
        key = sentence_hash(row[language])
        merged[key] = {code: text for code, text in row.items() if text} | merged.get(key, {})
    return list(merged.values())
