"""One entry's text, read, cut to its `lines` and repaired, in the data cache."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import permutations
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.compute
from datasets import Dataset, Features, Value

from hf_zeroshot.data.arrow_tables import CHUNK_ROWS, Columns, cached_map, gathered, in_chunks, text_in, write_text
from hf_zeroshot.data.cache import cached_folder, fingerprint
from hf_zeroshot.data.cleaning.cleaner import Cleaner
from hf_zeroshot.data.cleaning.filters import MERGED_VERSE
from hf_zeroshot.data.cleaning.matching import loose_hash, sentence_hash
from hf_zeroshot.data.readers.source import Source
from hf_zeroshot.data.verification.verifier import Findings, verify
from hf_zeroshot.languages.directions import Direction
from hf_zeroshot.recipe.schema import Entry
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.runtime.progress import progress_bar

# Below this many rows, hashing and filtering end before other processes would have started.
QUICK_PASS_ROWS = 500_000
# Stands for the source's name in stored warnings, since the same text may be read again under another.
_NAME = "\0"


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
        repaired, self.repaired = _repair(self._original, cleaner)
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

    def _hashed(self, hash_of: Callable[[str], int]) -> pyarrow.Table:
        features = Features({language: Value("uint64") for language in self.languages})
        function, key = partial(_hash_columns, hash_of=hash_of), fingerprint(self.key, hash_of.__name__)
        return cached_map(self.text, function, features, key, self.workers, "Hashing", parallel_from=QUICK_PASS_ROWS)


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

    key = fingerprint(original.key, [repair.name for repair in cleaner.repairs])
    folder = cached_folder(key, fill)
    with np.load(folder / "changed.npz") as stored:
        changed = dict(stored)
    return (_Text(text_in(folder), key) if changed else original), changed
