"""A recipe's entries once read: which rows are for training, and the validation and test sets."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import permutations

import numpy as np
import xxhash

from hf_zeroshot.data.cleaning.cleaner import Cleaner
from hf_zeroshot.data.cleaning.filters import MERGED_VERSE, HeldOut
from hf_zeroshot.data.cleaning.matching import sentence_hash
from hf_zeroshot.data.holdout import SplitRows, held_out_rows
from hf_zeroshot.data.readers import open_entry
from hf_zeroshot.data.readers.source import Source
from hf_zeroshot.data.stored_entry import StoredEntry, entry_directions
from hf_zeroshot.data.verification.preprocessing import Preprocessing, warn_of_preprocessing
from hf_zeroshot.data.verification.problems import report
from hf_zeroshot.languages.directions import Direction
from hf_zeroshot.recipe.schema import Data, Entry
from hf_zeroshot.runtime.errors import UsageError

logger = logging.getLogger(__name__)

# The keys of an entry that do not change what its files are read as.
_USES = {"lines", "weight", "holdout", "name", "verify"}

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
        """A hash that is equal for two sets only if they hold the same pairs in the same order."""
        return xxhash.xxh3_64_hexdigest("\n".join([*self.sources, "", *self.references]).encode())

    def first(self, count: int) -> "TestSet":
        """Returns the set cut to `count` pairs."""
        return TestSet(self.name, self.direction, self.sources[:count], self.references[:count])


class Entries:
    """Opens, reads and verifies each part of a recipe's data when it is first needed.

    Args:
        strict: False to warn of a corpus that the verifier would stop at, and go on.
    """

    def __init__(self, data: Data, strict: bool = True) -> None:
        self.data = data
        self.strict = strict
        self._sources: dict[tuple[object, ...], Source] = {}
        self._stored: dict[tuple[str, int], StoredEntry] = {}
        self._warned_of: set[tuple[str, ...]] = set()
        self._compared: set[str] = set()
        # Only the languages that the recipe spells out, since finding the others could mean a download.
        entries = (*data.train, *data.validation, *data.test, *data.monolingual)
        named = {code for entry in entries for code in entry.files or entry.columns or entry.configs or ()}
        self._plain_cleaner = Cleaner(data.filters, languages=tuple(sorted(named)))

    def sources(self, split: str) -> list[Source]:
        """Opens the entries of `train`, `validation`, `test` or `monolingual`, without reading their text."""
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
        """Reads, repairs and verifies the split's entries."""
        return [self._store(split, index) for index in range(len(getattr(self.data, split)))]

    def _store(self, split: str, index: int) -> StoredEntry:
        if (split, index) not in self._stored:
            entry = getattr(self.data, split)[index]
            stored = StoredEntry(entry, self._open(entry, split), self._plain_cleaner, self.data.workers)
            report(stored.name, stored.findings.problems, self.strict)
            self._stored[split, index] = stored
        return self._stored[split, index]

    def compare_preprocessing(self, splits: Sequence[str]) -> None:
        """Warns of text in these splits that is less plain than what it will be scored with. Each is compared once."""
        training: dict[str, Preprocessing] = {}
        scored: dict[str, Preprocessing] = {}
        for split in splits:
            for stored in self.stored(split) if split not in self._compared else ():
                (training if split == "train" else scored)[stored.name] = stored.findings.preprocessing
        self._compared.update(splits)
        warn_of_preprocessing(training, scored)

    def declared_directions(self) -> list[Direction]:
        """Lists the training directions without a pass over the text."""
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
        """Yields each table of scored rows. Entries that are held out by the same language make one."""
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
        """Returns the sets of `validation` or `test`, one for each name and direction.

        Their text is repaired but not filtered: only rows that lack a side are left out.
        """
        self.compare_preprocessing([split])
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
        return replace(self._plain_cleaner, held_out=HeldOut(distinct))


def _directions_across(group: Sequence[StoredEntry]) -> list[Direction]:
    """Returns the entries' directions, and those between languages that meet in no entry."""
    languages = dict.fromkeys(language for stored in group for direction in stored.directions for language in direction)
    together = {pair for stored in group for pair in permutations(stored.languages, 2)}
    listed = dict.fromkeys(direction for stored in group for direction in stored.directions)
    return [*listed, *(pair for pair in permutations(languages, 2) if pair not in together)]


def _merged(rows: Sequence[Row], language: str) -> list[Row]:
    """Makes one row for each sentence of the language, with its first translation into each other."""
    merged: dict[int, Row] = {}
    for row in rows:
        key = sentence_hash(row[language])
        merged[key] = {code: text for code, text in row.items() if text} | merged.get(key, {})
    return list(merged.values())
