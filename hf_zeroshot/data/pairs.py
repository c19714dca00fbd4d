"""Finds the training pairs that survive cleaning, and those that corpora share through a third language."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations

import numpy as np
import xxhash
from datasets import Features, Value

from hf_zeroshot.common.cache import CHUNK_ROWS, Columns, cached_map, fingerprint, gathered
from hf_zeroshot.common.directions import Direction, languages_of
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.progress import progress_bar
from hf_zeroshot.data.cleaning import Cleaner, Empty, Filler, Filter, HeldOut, TextPair, among, combined_hash
from hf_zeroshot.data.entries import QUICK_PASS_ROWS, StoredEntry
from hf_zeroshot.readers.source import Source
from hf_zeroshot.recipe.schema import Entry

# Reasons that no filter of single pairs can give, since they depend on the tokenizer or on the rest of the corpus.
TOO_LONG, UNWRITABLE, DUPLICATE = "too_long", "unknown_character", "duplicate"
ADD_CHARACTERS = "Add the missing characters with a recipe's model.new_languages, or use a checkpoint that has them."
NO_ROWS = np.zeros(0, np.uint32)
_KEPT = 255
# Identifying languages takes twenty times as long as the other filters, so other processes pay sooner.
_IDENTIFIED_ALONE = 50_000


@dataclass(frozen=True, eq=False)
class Pairs:
    """One entry's rows in one direction. The two directions of a language pair point at the same stored rows."""

    stored: StoredEntry
    direction: Direction
    rows: np.ndarray
    dropped_rows: Mapping[str, np.ndarray] = field(default_factory=dict)  # by reason
    joined: bool = False  # made by `join_on`

    @property
    def dropped(self) -> Counter[str]:
        """How many rows were dropped for each reason."""
        return Counter({reason: len(rows) for reason, rows in self.dropped_rows.items() if len(rows)})

    def without(self, is_dropped: np.ndarray, reason: str) -> "Pairs":
        """Returns these pairs less the rows that the mask marks, which are counted under `reason`."""
        if not is_dropped.any():
            return self
        dropped = np.concatenate([self.dropped_rows.get(reason, NO_ROWS), self.rows[is_dropped]])
        return replace(self, rows=self.rows[~is_dropped], dropped_rows={**self.dropped_rows, reason: dropped})

    def text_pairs(self, rows: np.ndarray | None = None) -> Iterator[TextPair]:
        """Yields the cleaned text, without masks, of these rows of the entry, or else of all that were kept."""
        rows = self.rows if rows is None else rows
        for start in range(0, len(rows), CHUNK_ROWS):
            sides = (self.stored.sentences(language, rows[start : start + CHUNK_ROWS]) for language in self.direction)
            yield from (TextPair(source, target, self.direction) for source, target in zip(*sides, strict=True))

    def pair_hashes(self) -> np.ndarray:
        """Returns a hash of each kept pair, which is equal for duplicates."""
        return combined_hash(*(self.stored.hashes[language].to_numpy()[self.rows] for language in self.direction))


def cleaned_pairs(
    entries: Sequence[StoredEntry],
    cleaner: Cleaner,
    set_aside: Mapping[StoredEntry, np.ndarray] | None = None,
    earlier: Sequence[Pairs] = (),
) -> list[Pairs]:
    """Returns the rows that pass the filters, for each entry and direction.

    Args:
        set_aside: Rows that are not for training at all, and so are not counted as dropped.
        earlier: Pairs that were already kept, of which these may be duplicates.
    """
    parts: list[Pairs] = []
    for stored in entries:
        rows = np.delete(stored.rows(), (set_aside or {}).get(stored, NO_ROWS))
        filtered: dict[frozenset[str], Pairs] = {}
        for direction in stored.directions:
            if frozenset(direction) not in filtered:
                filtered[frozenset(direction)] = _filtered(Pairs(stored, direction, rows), cleaner)
            parts.append(replace(filtered[frozenset(direction)], direction=direction))
    return _without_duplicates(parts, earlier) if cleaner.settings.duplicates else parts


def _filtered(part: Pairs, cleaner: Cleaner) -> Pairs:
    stored = part.stored
    if stored.findings.mixes_languages:
        cleaner = cleaner.for_mixed_languages()
    # The held-out sentences are looked up by stored hashes, so that other test data does not repeat this pass.
    steps = [step for step in cleaner.filters if step is not cleaner.held_out]
    first, second = sorted(part.direction)
    judge = partial(_first_failures, steps=steps, direction=(first, second))
    key, features = fingerprint(stored.key, first, second, steps), Features({"step": Value("uint8")})
    parallel_from = _IDENTIFIED_ALONE if cleaner.settings.wrong_language else QUICK_PASS_ROWS
    table = cached_map(stored.text, judge, features, key, stored.workers, "Cleaning", parallel_from=parallel_from)
    failures = table["step"].to_numpy()
    for number, step in enumerate(steps):
        is_dropped = failures[part.rows] == number
        if isinstance(step, Filler):
            is_dropped |= (stored.has_merged_verse(first) | stored.has_merged_verse(second))[part.rows]
        part = part.without(is_dropped, step.name)
    if cleaner.held_out in cleaner.filters:
        sides = [stored.loose_hashes[language].to_numpy()[part.rows] for language in part.direction]
        part = part.without(np.any([among(side, cleaner.held_out.hashes) for side in sides], axis=0), HeldOut.name)
    return part


def _first_failures(batch: Columns, steps: Sequence[Filter], direction: Direction) -> dict[str, np.ndarray]:
    pairs = [TextPair(x, y, direction) for x, y in zip(batch[direction[0]], batch[direction[1]], strict=True)]
    failures = np.full(len(pairs), _KEPT, np.uint8)
    for number, step in reversed(list(enumerate(steps))):
        failures[np.fromiter(map(step.drops, pairs), bool, len(pairs))] = number
    return {"step": failures}


def _without_duplicates(parts: Sequence[Pairs], earlier: Sequence[Pairs]) -> list[Pairs]:
    """Keeps the first of each pair in each direction."""
    seen: dict[Direction, np.ndarray] = {}
    distinct_parts = []
    for part in parts:
        hashes = part.pair_hashes()
        with progress_bar("Finding duplicates"):
            if part.direction not in seen:
                before = [other.pair_hashes() for other in earlier if other.direction == part.direction]
                seen[part.direction] = np.sort(np.concatenate([np.zeros(0, np.uint64), *before]))
            distinct, first = np.unique(hashes, return_index=True)
            is_new = ~among(distinct, seen[part.direction])
            is_duplicate = np.ones(len(hashes), bool)
            is_duplicate[first[is_new]] = False
            seen[part.direction] = np.sort(np.concatenate([seen[part.direction], distinct[is_new]]), kind="stable")
        distinct_parts.append(part.without(is_duplicate, DUPLICATE))
    return distinct_parts


def monolingual_only(monolingual: Sequence[Pairs], trained: Sequence[Direction]) -> list[str]:
    """Lists the languages that have monolingual text, and are in no trained direction."""
    with_text = languages_of(part.direction for part in monolingual if len(part.rows))
    return [language for language in with_text if language not in languages_of(trained)]


def counted(dropped: Mapping[str, int]) -> str:
    """Words counts of dropped rows, as in `12 empty, 3 duplicate`."""
    return ", ".join(f"{count:,} {reason}" for reason, count in dropped.items() if count)


def refuse_empty(pairs: Sequence[Pairs]) -> None:
    """Stops at an entry of the recipe that leaves nothing to train on."""
    others_have_pairs = any(len(part.rows) for part in pairs)
    for stored in dict.fromkeys(part.stored for part in pairs if not part.joined):
        parts = [part for part in pairs if part.stored is stored]
        # An entry that only repeats other entries, of any split, does no harm.
        only_repeats = any(part.dropped[DUPLICATE] or part.dropped[HeldOut.name] for part in parts)
        if not any(len(part.rows) for part in parts) and not (only_repeats and others_have_pairs):
            dropped = parts[0].dropped
            fix = ADD_CHARACTERS if dropped[UNWRITABLE] else "Check the files and `lines`, or loosen data.filters."
            raise UsageError(
                f"The corpus is empty: {stored.name} leaves 0 pairs (dropped: {counted(dropped) or 'none'}). {fix}"
            )


def lost_rows(part: Pairs) -> Counter[str]:
    """Counts the rows that were dropped for a fault of their own, and not for lacking a side or being repeats."""
    harmless = (Empty.name, HeldOut.name, DUPLICATE)
    return Counter({reason: count for reason, count in part.dropped.items() if reason not in harmless})


def shares(pairs: Sequence[Pairs], temperature: float) -> np.ndarray:
    """Returns the probability with which each part is drawn.

    A direction of n pairs is drawn in proportion to n^(1/T). An entry's weight multiplies its part of that.
    """
    sizes: Counter[Direction] = Counter()
    for part in pairs:
        sizes[part.direction] += len(part.rows)
    largest = max(sizes.values())
    weights = np.array(
        [
            (sizes[part.direction] / largest) ** (1 / temperature)
            * len(part.rows)
            / max(sizes[part.direction], 1)
            * part.stored.entry.weight
            for part in pairs
        ]
    )
    return weights / weights.sum()


def sample_text(pairs: Sequence[Pairs], temperature: float, most: int) -> list[str]:
    """Takes sentences in the proportions in which training will see them. No seed changes them."""
    total = min(most, sum(len(part.rows) for part in pairs))
    one_way = {part.direction for part in pairs} - {part.direction[::-1] for part in pairs}
    texts = []
    for part, share in zip(pairs, shares(pairs, temperature), strict=True):
        if not len(part.rows):
            continue
        rows = evenly_spaced(part.rows, max(1, round(share * total)))
        # Otherwise the reverse direction brings the other side.
        for language in part.direction if part.direction in one_way else part.direction[:1]:
            texts += part.stored.sentences(language, rows)
    return texts


def evenly_spaced(rows: np.ndarray, count: int) -> np.ndarray:
    """Takes `count` of the rows, from first to last. Some repeat if there are fewer."""
    return rows[np.arange(count) * len(rows) // max(count, 1)]


# Real pairs between languages whose corpora share sentences in a third (Freitag and Firat, 2020).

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
