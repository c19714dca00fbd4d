"""Real pairs between languages whose corpora share sentences in a third (Freitag and Firat, 2020)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np
import xxhash

from hf_zeroshot.data.arrow_tables import gathered
from hf_zeroshot.data.cleaning.cleaner import Cleaner
from hf_zeroshot.data.cleaning.matching import among, combined_hash
from hf_zeroshot.data.pairs import Pairs
from hf_zeroshot.data.readers.source import Source
from hf_zeroshot.data.stored_entry import StoredEntry
from hf_zeroshot.recipe.schema import Entry
from hf_zeroshot.runtime.progress import progress_bar

# A sentence with m and n translations gives all m × n pairs up to this many. Beyond, it gives max(m, n).
_ALL_PAIRS_UP_TO = 16
_BLOCK_PAIRS = 100_000


@dataclass(frozen=True)
class _Translations:
    """One language's distinct translations of the shared language's sentences."""

    language: str
    entries: list[StoredEntry]
    places: np.ndarray  # rows of the entries laid end to end, grouped by the shared sentence
    shared: np.ndarray  # each group's hash, ascending
    bounds: np.ndarray  # where each group starts in `places`, and where the last ends

    def sentences(self, places: np.ndarray) -> np.ndarray:
        texts = np.empty(len(places), object)
        start = 0
        for stored in self.entries:
            inside = (start <= places) & (places < start + len(stored.text))
            column = stored.text.data.table[self.language]
            texts[inside] = gathered(column, places[inside] - start).to_numpy(zero_copy_only=False)
            start += len(stored.text)
        return texts


def joined_entries(pairs: Sequence[Pairs], shared: str, cleaner: Cleaner, workers: int | None) -> list[StoredEntry]:
    """Makes an entry for every two languages that translate the same sentences of `shared`.

    Args:
        pairs: The cleaned training pairs. A row that was dropped or held out joins nothing.
        shared: The language to join on.
    """
    parts: dict[str, list[Pairs]] = {}
    for part in pairs:
        if shared in part.direction and len(part.rows):
            parts.setdefault(part.direction[part.direction[0] == shared], []).append(part)
    if len(parts) < 2:
        return []
    with progress_bar(f"Joining on {shared}"):
        sides = [_translations(parts[language], language, shared) for language in parts]
    entries = []
    for first, second in combinations(sides, 2):
        if among(first.shared, second.shared).any():
            name = f"{first.language}–{second.language} joined on {shared}"
            version = repr([_version(first), _version(second)])
            source = Source(name, [first.language, second.language], version, partial(_rows, first, second))
            entries.append(StoredEntry(Entry(dataset=name, verify=False), source, cleaner, workers))
    return entries


def _translations(parts: Sequence[Pairs], language: str, shared: str) -> _Translations:
    entries = list(dict.fromkeys(part.stored for part in parts))
    kept = {stored: np.zeros(len(stored.text), bool) for stored in entries}
    for part in parts:
        kept[part.stored][part.rows] = True
    keys, texts = (
        np.concatenate([stored.hashes[code].to_numpy() for stored in entries]) for code in (shared, language)
    )
    places = np.flatnonzero(np.concatenate(list(kept.values())) & (keys != 0) & (texts != 0)).astype(np.uint32)
    places = places[np.unique(combined_hash(keys[places], texts[places]), return_index=True)[1]]
    del texts
    places = places[np.argsort(keys[places], kind="stable")]
    groups, starts = np.unique(keys[places], return_index=True)
    return _Translations(language, entries, places, groups, np.append(starts, len(places)).astype(np.uint32))


def _version(side: _Translations) -> tuple[list[str], str]:
    digest = xxhash.xxh3_128(side.places.data)
    digest.update(side.shared.data)
    return [stored.key for stored in side.entries], digest.hexdigest()


def _rows(first: _Translations, second: _Translations) -> Iterator[tuple[str, str]]:
    groups = np.flatnonzero(among(first.shared, second.shared))
    # In the order of the first corpus, which is then read from start to end.
    groups = groups[np.argsort(first.places[first.bounds[groups]])]
    for start in range(0, len(groups), _BLOCK_PAIRS):
        left = groups[start : start + _BLOCK_PAIRS]
        right = np.searchsorted(second.shared, first.shared[left])
        m = (first.bounds[left + 1] - first.bounds[left]).astype(np.int64)
        n = (second.bounds[right + 1] - second.bounds[right]).astype(np.int64)
        every_pair = m * n <= _ALL_PAIRS_UP_TO
        counts = np.where(every_pair, m * n, np.maximum(m, n))
        ends = np.cumsum(counts)
        for first_pair in range(0, int(ends[-1]), _BLOCK_PAIRS):
            numbers = np.arange(first_pair, min(first_pair + _BLOCK_PAIRS, ends[-1]))
            group = np.searchsorted(ends, numbers, side="right")
            rank = numbers - (ends - counts)[group]
            i = np.where(every_pair[group], rank // n[group], rank % m[group])
            xs = first.sentences(first.places[first.bounds[left[group]] + i])
            ys = second.sentences(second.places[second.bounds[right[group]] + rank % n[group]])
            yield from zip(xs, ys, strict=True)
