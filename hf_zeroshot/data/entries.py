"""Stores a recipe's entries in the data cache, and says which rows are for training, validation and testing."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import permutations
from pathlib import Path
from typing import Any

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
from hf_zeroshot.common.sources import Source
from hf_zeroshot.data.cleaning import JUDGED_ROWS, MERGED_VERSE, Cleaner, distinct_hashes, loose_hash, sentence_hash
from hf_zeroshot.data.held_out import SCORED_SPLITS, History, ScoredPair, ScoredPairs, TestSet, held_out_rows
from hf_zeroshot.data.verification import Findings, report, verify, warn_of_preprocessing
from hf_zeroshot.recipe.schema import Data, Entry

# Below this many rows, hashing and filtering end before other processes would have started.
QUICK_PASS_ROWS = 500_000
# Stands for the source's name in stored warnings, since the same text may be read again under another.
_NAME = "\0"

Row = dict[str, str]  # a sentence for each language


def entry_directions(entry: Entry, source: Source) -> list[Direction]:
    """Returns the directions that the entry lists, or else every ordered pair of its languages."""
    return list(dict.fromkeys(entry.directions or permutations(source.languages, 2)))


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
        self.warn = source.warn
        self._run_languages = cleaner.languages
        self._hashes: dict[object, pyarrow.Table] = {}
        self.key = fingerprint(source.version, source.languages)
        self.text = _read(source, self.key)
        self._whole = self.text.data.table
        self.positions = range(len(self._whole))[entry.line_slice]
        if not self.positions:
            fix = f"Widen `lines`: it has {len(self._whole):,}" if len(self._whole) else "Check the files"
            raise UsageError(f"The corpus is empty: {self.name} gave 0 rows. {fix}.")
        cleaner = cleaner.for_rows(row.values() for row in self._whole.slice(0, JUDGED_ROWS).to_pylist())
        key = fingerprint(self.key, self.positions, list(cleaner.repairs), cleaner.wrapping)
        folder = cached_folder(key, partial(self._write_repaired, cleaner))
        with np.load(folder / "repaired.npz") as arrays:
            self.repaired: dict[str, np.ndarray] = dict(arrays)
        if self.repaired or len(self.positions) < len(self._whole):
            self.text, self.key = text_in(folder), key

    def _write_repaired(self, cleaner: Cleaner, folder: Path) -> None:
        """Stores each repair's rows, and the text too unless it is just as it was read."""
        changed: dict[str, list[int]] = {}
        with progress_bar("Repairing"):
            if len(self.positions) < len(self._whole) or any(changed for _ in self._repaired_chunks(cleaner, changed)):
                changed.clear()
                write_text(folder, self.languages, self._repaired_chunks(cleaner, changed))
        np.savez(folder / "repaired.npz", allow_pickle=False, **{n: np.array(r, np.uint32) for n, r in changed.items()})

    def _repaired_chunks(self, cleaner: Cleaner, changed: dict[str, list[int]]) -> Iterator[list[Any]]:
        trigger = "|".join(repair.trigger for repair in cleaner.repairs.values())
        for start in range(0, len(self.positions), CHUNK_ROWS):
            rows = np.array(self.positions[start : start + CHUNK_ROWS])
            columns = [gathered(column, rows) for column in self._whole.columns]
            # Arrow finds the few rows that may need a repair far sooner than Python would.
            matches = [pyarrow.compute.match_substring_regex(column, trigger) for column in columns if trigger]
            if suspects := np.flatnonzero(np.any(matches, axis=0)).tolist():
                columns = [column.to_pylist() for column in columns]
            for position in suspects:
                texts, names = cleaner.repair([column[position] for column in columns])
                for column, text in zip(columns, texts, strict=True):
                    column[position] = text
                for name in names:
                    changed.setdefault(name, []).append(start + position)
            yield columns

    def rows(self) -> np.ndarray:
        """Returns the number of every row."""
        return np.arange(len(self.text), dtype=np.uint32)

    def sentences(self, language: str, rows: np.ndarray) -> list[str]:
        """Returns the repaired text of these rows, in the order given."""
        return gathered(self.text.data.table[language], rows).to_pylist()

    def original(self, language: str, rows: np.ndarray) -> list[str]:
        """Returns the text of these rows as it was before any repair."""
        positions = self.positions.start + self.positions.step * rows.astype(int)
        return gathered(self._whole[language], positions).to_pylist()

    def has_merged_verse(self, language: str) -> np.ndarray:
        """Tells for each row whether `<range>` follows it, so that it also holds the text of the next."""
        is_merged = pyarrow.compute.equal(self._whole[language], MERGED_VERSE).to_numpy()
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

    def hashes(self, language: str) -> np.ndarray:
        """Returns the `sentence_hash` of each of a language's sentences."""
        return self._hashed(sentence_hash)[language].to_numpy()

    def loose_hashes(self, language: str) -> np.ndarray:
        """Returns the `loose_hash` of each of a language's sentences."""
        return self._hashed(loose_hash)[language].to_numpy()

    def row_keys(self, by: str | None = None) -> np.ndarray:
        """Hashes one sentence of each row, in `by` or else English, so that correcting another changes no choice."""
        keys = np.zeros(len(self.text), np.uint64)
        for language in [by] if by else _english_first(self.languages):
            keys = np.where(keys == 0, self.loose_hashes(language), keys)
        return keys

    def _hashed(self, hash_of: Callable[[str], int]) -> pyarrow.Table:
        def hashed(batch: Columns) -> dict[str, np.ndarray]:
            return {language: np.fromiter(map(hash_of, batch[language]), np.uint64) for language in batch}

        if hash_of not in self._hashes:
            features = Features(dict.fromkeys(self.languages, Value("uint64")))
            key = fingerprint(self.key, hash_of.__name__)
            table = cached_map(self.text, hashed, features, key, self.workers, "Hashing", parallel_from=QUICK_PASS_ROWS)
            self._hashes[hash_of] = table
        return self._hashes[hash_of]


def _english_first(languages: Iterable[str]) -> list[str]:
    return sorted(languages, key=lambda language: (base_language(language) != "en", language))


def _read(source: Source, key: str) -> Dataset:
    """Stores all the source's rows. Its reader's warnings are stored too, and given again on every run."""

    def fill(folder: Path) -> None:
        with progress_bar(f"Reading {source.name[-50:]}", unit="rows"):
            write_text(folder, source.languages, in_chunks(source.rows()))
        warnings = [warning.replace(source.name, _NAME) for warning in source.warnings]
        (folder / "warnings.json").write_text(json.dumps(warnings))

    folder = cached_folder(key, fill)
    for warning in json.loads((folder / "warnings.json").read_text()):
        source.warn(warning.replace(_NAME, source.name))
    return text_in(folder)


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
        self._sources: dict[tuple[str, str], Source] = {}
        self._by_text: dict[tuple[str, ...], Source] = {}
        self._stored: dict[tuple[str, int], StoredEntry] = {}
        self._compared: set[str] = set()
        # Only the languages that the recipe spells out, since finding the others could mean a download.
        entries = (*data.train, *data.validation, *data.test, *data.monolingual)
        named = {code for entry in entries for code in entry.files or entry.columns or entry.configs or ()}
        self._plain_cleaner = Cleaner(data.filters, languages=tuple(sorted(named)))

    def sources(self, split: str) -> list[Source]:
        """Opens the entries of `train`, `validation`, `test` or `monolingual`, without reading their text."""
        return [self._open(entry, split) for entry in getattr(self.data, split)]

    def _open(self, entry: Entry, split: str) -> Source:
        # Not at the top, since the trainer imports this module, and a script's data may need no reader.
        from hf_zeroshot.readers import open_entry

        if entry.dataset and entry.dataset in self._loaded:
            return self._loaded[entry.dataset]
        if (key := (entry.model_dump_json(), split)) not in self._sources:
            source = open_entry(entry, self.data.root, split, self.data.streaming and split == "train")
            # Entries that read the same rows share a source, and so its warnings.
            source = self._by_text.setdefault((source.name, source.version, *source.languages), source)
            self._sources[key] = source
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
        entries = [(split, stored) for split in splits if split not in self._compared for stored in self.stored(split)]
        self._compared.update(splits)
        training = {stored.name: stored.findings.preprocessing for split, stored in entries if split == "train"}
        scored = {stored.name: stored.findings.preprocessing for split, stored in entries if split != "train"}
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
                    _warn_of_copies(split, stored, (source, target), pairs)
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

    def held_out_hashes(self, split: str) -> np.ndarray:
        """Returns the `loose_hash` of every sentence of `validation` or `test`, sorted."""
        scored = self._scored_rows(split)
        return distinct_hashes(stored.loose_hashes(code)[rows] for stored, rows in scored for code in stored.languages)

    @cached_property
    def cleaner(self) -> Cleaner:
        """The recipe's repairs and filters, which also drop whatever shares a sentence with validation or test data."""
        if not self.data.filters.held_out:
            return self._plain_cleaner
        hashes = distinct_hashes([*map(self.held_out_hashes, SCORED_SPLITS), *self.history.held_out.values()])
        return replace(self._plain_cleaner, held_out=hashes)


def _warn_of_copies(split: str, stored: StoredEntry, direction: Direction, pairs: list[ScoredPair]) -> None:
    if 2 * (copies := sum(pair.source == pair.reference for pair in pairs)) >= len(pairs):
        stored.warn(
            f"in {copies:,} of the {len(pairs):,} {'–'.join(sorted(direction))} {split} pairs of {stored.name}, the "
            "source is the same as its reference, so copying would score well. Is one side given twice?"
        )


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
