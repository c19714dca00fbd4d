"""Stores a recipe's entries in the data cache, and says which rows are for training, validation and testing."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import permutations
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.compute
from datasets import Dataset, Features, Value

from hf_zeroshot.common.cache import (
    CHUNK_ROWS,
    Columns,
    cached_folder,
    cached_map,
    fingerprint,
    gathered,
    in_chunks,
    text_in,
    write_text,
)
from hf_zeroshot.common.directions import Direction, languages_of
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.languages import base_language
from hf_zeroshot.common.progress import progress_bar
from hf_zeroshot.data.cleaning import (
    JUDGED_ROWS,
    MERGED_VERSE,
    Cleaner,
    HeldOut,
    distinct_hashes,
    loose_hash,
    sentence_hash,
)
from hf_zeroshot.data.held_out import SCORED_SPLITS, History, ScoredPair, ScoredPairs, held_out_rows
from hf_zeroshot.data.held_out import TestSet as TestSet
from hf_zeroshot.data.verification import Findings, Preprocessing, report, verify, warn_of_preprocessing
from hf_zeroshot.readers import open_entry
from hf_zeroshot.readers.source import Source
from hf_zeroshot.recipe.schema import Data, Entry

logger = logging.getLogger(__name__)


# Below this many rows, hashing and filtering end before other processes would have started.
QUICK_PASS_ROWS = 500_000
# Stands for the source's name in stored warnings, since the same text may be read again under another.
_NAME = "\0"
# The keys of an entry that do not change what its files are read as.
_USES = {"lines", "weight", "holdout", "name", "verify"}

Row = dict[str, str]  # a sentence for each language


def entry_directions(entry: Entry, source: Source) -> list[Direction]:
    """Returns the directions that the entry lists, or else every ordered pair of its languages."""
    return list(dict.fromkeys(entry.directions or permutations(source.languages, 2)))


@dataclass(frozen=True)
class _Text:
    table: Dataset  # one column a language
    key: str


class StoredEntry:
    """An entry's rows within its `lines`, numbered from 0. No later pass sees the other rows.

    Attributes:
        text: The repaired rows, one column a language.
        key: The hash of that text's origin, from which the keys of all later passes are made.
        repaired: The rows that each repair changed, by its name.
        positions: Where each row stands among all those of the source, from 0.
    """

    def __init__(self, entry: Entry, source: Source, cleaner: Cleaner, workers: int | None = None) -> None:
        self.entry = entry
        self.name = source.name
        self.languages = source.languages
        self.directions = entry_directions(entry, source)
        self.workers = workers
        self._run_languages = cleaner.languages
        self._whole = _read(source)
        self.positions = range(len(self._whole.table))[entry.line_slice]
        if not self.positions:
            count = len(self._whole.table)
            raise UsageError(f"The corpus is empty: `lines` leaves 0 of the {count:,} rows of {self.name}. Widen it.")
        self._original = _cut(self._whole, self.positions)
        start = (row.values() for row in self._whole.table.data.table.slice(0, JUDGED_ROWS).to_pylist())
        repaired, self.repaired = _repair(self._original, cleaner.for_rows(start))
        self.text, self.key = repaired.table, repaired.key

    def rows(self) -> np.ndarray:
        """Returns the number of every row."""
        return np.arange(len(self.text), dtype=np.uint32)

    def sentences(self, language: str, rows: np.ndarray) -> list[str]:
        """Returns the repaired text of these rows, in the order given."""
        return gathered(self.text.data.table[language], rows).to_pylist()

    def original(self, language: str, rows: np.ndarray) -> list[str]:
        """Returns the text of these rows as it was before any repair."""
        return gathered(self._original.table.data.table[language], rows).to_pylist()

    def has_merged_verse(self, language: str) -> np.ndarray:
        """Tells for each row whether `<range>` follows it, so that it also holds the text of the next."""
        is_merged = pyarrow.compute.equal(self._whole.table.data.table[language], MERGED_VERSE).to_numpy()
        return np.append(is_merged[1:], False)[self.entry.line_slice]

    @cached_property
    def findings(self) -> Findings:
        """What the verifier finds in the text. It is nothing for an entry with `verify: false`."""
        if not self.entry.verify:
            return Findings()

        def fill(folder: Path) -> None:
            findings = verify(self.text.data.table, self.directions, self.positions, self._run_languages)
            (folder / "findings.json").write_text(findings.model_dump_json(), encoding="utf-8")

        folder = cached_folder(fingerprint(self.key, "findings", self.directions, self._run_languages), fill)
        return Findings.model_validate_json((folder / "findings.json").read_bytes())

    @cached_property
    def hashes(self) -> pyarrow.Table:
        """Each sentence's `sentence_hash`, one column a language."""
        return self._hashed(sentence_hash)

    @cached_property
    def loose_hashes(self) -> pyarrow.Table:
        """Each sentence's `loose_hash`, one column a language."""
        return self._hashed(loose_hash)

    @cached_property
    def row_keys(self) -> np.ndarray:
        """The `loose_hash` of the sentence that stands for each row, so that correcting another changes no choice."""
        keys = np.zeros(len(self.text), np.uint64)
        for language in _english_first(self.languages):
            keys = np.where(keys == 0, self.loose_hashes[language].to_numpy(), keys)
        return keys

    def _hashed(self, hash_of: Callable[[str], int]) -> pyarrow.Table:
        features = Features({language: Value("uint64") for language in self.languages})
        function, key = partial(_hash_columns, hash_of=hash_of), fingerprint(self.key, hash_of.__name__)
        return cached_map(self.text, function, features, key, self.workers, "Hashing", parallel_from=QUICK_PASS_ROWS)


def _english_first(languages: Iterable[str]) -> list[str]:
    return sorted(languages, key=lambda language: (base_language(language) != "en", language))


def _hash_columns(batch: Columns, hash_of: Callable[[str], int]) -> dict[str, np.ndarray]:
    return {language: np.fromiter(map(hash_of, batch[language]), np.uint64) for language in batch}


def _read(source: Source) -> _Text:
    """Stores all the source's rows. Its reader's warnings are stored too, and given again on every run."""

    def fill(folder: Path) -> None:
        with progress_bar(f"Reading {source.name[-50:]}", unit="rows"):
            write_text(folder, source.languages, in_chunks(source.rows()))
        warnings = [warning.replace(source.name, _NAME) for warning in source.warnings]
        (folder / "warnings.json").write_text(json.dumps(warnings))

    key = fingerprint(source.version, source.languages)
    folder = cached_folder(key, fill)
    for warning in json.loads((folder / "warnings.json").read_text()):
        source.warn(warning.replace(_NAME, source.name))
    table = text_in(folder)
    if not len(table):
        raise UsageError(f"The corpus is empty: {source.name} gave 0 rows. Check that these are the right files.")
    return _Text(table, key)


def _cut(whole: _Text, positions: range) -> _Text:
    if len(positions) == len(whole.table):
        return whole

    def fill(folder: Path) -> None:
        blocks = (np.array(positions[start : start + CHUNK_ROWS]) for start in range(0, len(positions), CHUNK_ROWS))
        columns = whole.table.data.table.columns
        with progress_bar("Taking `lines`"):
            write_text(folder, whole.table.column_names, ([gathered(c, rows) for c in columns] for rows in blocks))

    key = fingerprint(whole.key, positions)
    return _Text(text_in(cached_folder(key, fill)), key)


def _repair(original: _Text, cleaner: Cleaner) -> tuple[_Text, dict[str, np.ndarray]]:
    """Returns the repaired text, which is the original itself if no row changes, and each repair's rows."""
    if not cleaner.repairs:
        return original, {}
    trigger = "|".join(repair.trigger for repair in cleaner.repairs)

    def chunks(changed: dict[str, list[int]]) -> Iterator[list[object]]:
        for number, chunk in enumerate(original.table.data.table.to_batches()):
            matches = [pyarrow.compute.match_substring_regex(column, trigger) for column in chunk.columns]
            suspects = np.flatnonzero(np.any([found.to_numpy(zero_copy_only=False) for found in matches], axis=0))
            columns = [column.to_pylist() for column in chunk.columns] if len(suspects) else chunk.columns
            for position in suspects.tolist():
                texts, names = cleaner.repair([column[position] for column in columns])
                for column, text in zip(columns, texts, strict=True):
                    column[position] = text
                for name in names:
                    changed.setdefault(name, []).append(number * CHUNK_ROWS + position)
            yield columns

    def fill(folder: Path) -> None:
        changed: dict[str, list[int]] = {}
        with progress_bar("Repairing"):
            if any(changed for _ in chunks(changed)):
                changed.clear()
                write_text(folder, original.table.column_names, chunks(changed))
        np.savez(folder / "changed.npz", allow_pickle=False, **{n: np.array(r, np.uint32) for n, r in changed.items()})

    key = fingerprint(original.key, [repair.name for repair in cleaner.repairs], cleaner.wrappers)
    folder = cached_folder(key, fill)
    with np.load(folder / "changed.npz") as stored:
        changed = dict(stored)
    return (_Text(text_in(folder), key) if changed else original), changed


class Entries:
    """Opens, reads and verifies each part of a recipe's data when it is first needed.

    Args:
        strict: False to warn of a corpus that the verifier would stop at, and go on.
        history: What the starting model's runs trained on and held out.
        loaded: A script's datasets, by the names that entries give as their `dataset`.
    """

    def __init__(
        self,
        data: Data,
        strict: bool = True,
        history: History | None = None,
        loaded: Mapping[str, Source] | None = None,
    ) -> None:
        self.data = data
        self.strict = strict
        self.history = history or History()
        self._loaded = loaded or {}
        self._test_sets: dict[str, list[TestSet]] = {}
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
        if entry.dataset and entry.dataset in self._loaded:
            return self._loaded[entry.dataset]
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
            if split not in self._compared:
                self._compared.add(split)
                found = {stored.name: stored.findings.preprocessing for stored in self.stored(split)}
                (training if split == "train" else scored).update(found)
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
    def holdouts(self) -> dict[StoredEntry, dict[str, np.ndarray]]:
        """The rows that training entries set aside, under `validation` and `test`."""
        giving = [self._store("train", n) for n, entry in enumerate(self.data.train) if entry.holdout]
        return held_out_rows(giving, self.history)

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

    def scored_pairs(self, split: str) -> ScoredPairs:
        """Reads the pairs of `validation` or `test`. They are repaired, and only rows that lack a side are left out."""
        scored: ScoredPairs = {}
        for stored, directions, rows in self._scored_tables(split):
            name = stored.entry.name or ("holdout" if stored.entry.holdout else split)
            order = _english_first(languages_of(directions))
            keys = [loose_hash(next(filter(None, map(row.get, order)), "")) for row in rows]
            found = False
            for source, target in directions:
                pairs = [
                    ScoredPair(key, row[source], row[target])
                    for key, row in zip(keys, rows, strict=True)
                    if row.get(source) and row.get(target)
                ]
                if pairs:
                    scored.setdefault((name, (source, target)), []).extend(pairs)
                    self._warn_of_copies(split, stored.name, (source, target), pairs)
                    found = True
            if not found:
                raise UsageError(f"The corpus is empty: {stored.name} gave 0 {split} pairs. Check it, and `lines`.")
        return scored

    def test_sets(self, split: str) -> list[TestSet]:
        """Returns the sets of `validation` or `test`, one for each name and direction, as the history allows them."""
        if split not in self._test_sets:
            self.compare_preprocessing([split])
            sets = self.history.sets_to_score(self.scored_pairs(split), split)
            self._test_sets[split] = sets if self.data.stable_splits else [replace(each, keys=None) for each in sets]
        return list(self._test_sets[split])

    def _warn_of_copies(self, split: str, origin: str, direction: Direction, pairs: list[ScoredPair]) -> None:
        copies = sum(pair.source == pair.reference for pair in pairs)
        key = (split, origin, *sorted(direction))
        if 2 * copies >= len(pairs) and key not in self._warned_of:
            self._warned_of.add(key)
            logger.warning(
                f"warning: in {copies:,} of the {len(pairs):,} {'–'.join(direction)} {split} pairs of {origin}, the "
                "source is the same as its reference, so copying would score well. Is one side given twice?"
            )

    def held_out_hashes(self, split: str) -> np.ndarray:
        """Returns the `loose_hash` of every sentence of `validation` or `test`, sorted."""
        return distinct_hashes(
            stored.loose_hashes[language].to_numpy()[rows]
            for stored, rows in self._scored_rows(split)
            for language in stored.languages
        )

    @cached_property
    def cleaner(self) -> Cleaner:
        """The recipe's repairs and filters, which also drop whatever shares a sentence with validation or test data."""
        own = map(self.held_out_hashes, SCORED_SPLITS)
        return replace(self._plain_cleaner, held_out=HeldOut(distinct_hashes([*own, *self.history.held_out.values()])))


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
