"""Chooses what is scored and never trained on, and remembers it for the runs that update a model.

Hashes of the text make every choice, so neither a seed nor the order of the rows changes one.
"""

from __future__ import annotations

import json
import logging
import math
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, product
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xxhash

from hf_zeroshot.common.directions import Direction, pivot_language
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.files import PREFIX
from hf_zeroshot.data.cleaning import NO_HASHES, among, combined_hash, distinct_hashes, loose_hash, loose_hashes
from hf_zeroshot.recipe.schema import Entry, Holdout

if TYPE_CHECKING:
    from hf_zeroshot.data.entries import Entries, StoredEntry

logger = logging.getLogger(__name__)

SCORED_SPLITS = ("test", "validation")
HISTORY_FILE = f"{PREFIX}history.npz"
_HISTORY_FORMAT = 1
_SAMPLE_SEED = 1
_MOST_SPARED = 0.2


class ScoredPair(NamedTuple):
    """A validation or test pair, with a hash that it shares with its row's other directions."""

    key: int
    source: str
    reference: str


ScoredPairs = dict[tuple[str, Direction], list[ScoredPair]]  # by the set's name and the direction
HeldOutRows = dict["StoredEntry", dict[str, np.ndarray]]  # by entry and split


@dataclass
class TestSet:
    """The pairs of one direction of one validation or test set.

    Attributes:
        keys: The hash by which each pair is sampled. Without them, a sample is the first pairs.
        is_old: Whether an earlier run of the starting model was scored on these sentences.
    """

    __test__ = False

    name: str
    direction: Direction
    sources: list[str] = field(default_factory=list)
    references: list[str] = field(default_factory=list)
    keys: list[int] | None = field(default=None, compare=False)
    is_old: bool = False

    @property
    def hash(self) -> str:
        """A hash that is equal for two sets only if they hold the same pairs in the same order."""
        return xxhash.xxh3_64_hexdigest("\n".join([*self.sources, "", *self.references]).encode())

    def sampled_positions(self, count: int) -> list[int]:
        """Chooses `count` pairs, in their order. Reordering changes no choice, and an added pair at most one."""
        if self.keys is None:
            return list(range(len(self.sources))[:count])
        shuffled = (xxhash.xxh3_64_intdigest(key.to_bytes(8), _SAMPLE_SEED) for key in self.keys)
        ranks = list(zip(shuffled, self.sources, self.references, strict=True))
        return sorted(sorted(range(len(ranks)), key=ranks.__getitem__)[:count])

    def sample(self, count: int) -> TestSet:
        """Returns the set cut to its `sampled_positions`."""
        positions = self.sampled_positions(count)
        return replace(
            self,
            sources=[self.sources[n] for n in positions],
            references=self.references and [self.references[n] for n in positions],
            keys=self.keys and [self.keys[n] for n in positions],
        )


@dataclass(frozen=True, eq=False)
class History:
    """What one or more runs trained on and held out.

    Attributes:
        trained: The `loose_hash` of each training sentence, sorted. Those of faulty pairs count too.
        held_out: The same for each of the scored splits.
        test_sets: The text of the test pairs, so that they can be scored again when their files are gone.
    """

    trained: np.ndarray = field(default_factory=NO_HASHES.copy)
    held_out: Mapping[str, np.ndarray] = field(default_factory=lambda: dict.fromkeys(SCORED_SPLITS, NO_HASHES))
    test_sets: ScoredPairs = field(default_factory=dict)

    def then(self, later: History) -> History:
        """Adds a later run's history."""
        held_out = {split: distinct_hashes([self.held_out[split], later.held_out[split]]) for split in SCORED_SPLITS}
        trained = distinct_hashes([self.trained, later.trained])
        return History(trained, held_out, _updated(self.test_sets, later.test_sets))

    def is_new(self, stored: StoredEntry) -> np.ndarray:
        """Tells for each row whether none of its sentences was trained on or held out."""
        is_new = np.ones(len(stored.text), bool)
        for hashes in filter(len, (self.trained, *self.held_out.values())):
            for language in stored.languages:
                is_new &= ~among(stored.loose_hashes(language), hashes)
        return is_new

    def sets_to_score(self, pairs: ScoredPairs, split: str) -> list[TestSet]:
        """Adds the earlier test pairs as sets of their own, and leaves out every pair that was trained on."""
        earlier = self.test_sets if split == "test" else {}
        pairs = _updated(earlier, pairs) if earlier else pairs
        old_sources, sets, left_out = _sources(earlier), [], 0
        for (name, direction), listed in pairs.items():
            is_trained = among(loose_hashes(pair.source for pair in listed), self.trained)
            is_trained |= among(loose_hashes(pair.reference for pair in listed), self.trained)
            left_out += int(is_trained.sum())
            by_age: dict[bool, list[ScoredPair]] = {True: [], False: []}
            for pair in compress(listed, ~is_trained):
                by_age[(direction, loose_hash(pair.source)) in old_sources].append(pair)
            for is_old, part in by_age.items():
                if part:
                    keys, sources, references = map(list, zip(*part, strict=True))
                    sets.append(TestSet(name, direction, sources, references, keys, is_old))
        if left_out:
            logger.warning(f"{left_out:,} {split} pairs are not scored, since the starting model was trained on them.")
        taken = {each.name for each in sets if each.is_old}
        return [replace(s, name=f"{s.name}-new") if s.name in taken and not s.is_old else s for s in sets]


def write_history(run: Path, inherited: History, own: History) -> None:
    """Stores it in its run's folder beside the ancestors', so that it outlives their folders and all files."""
    arrays = {"format": np.array(_HISTORY_FORMAT)}
    for part, history in (("inherited", inherited), ("own", own)):
        text = json.dumps(list(history.test_sets.items()), ensure_ascii=False).encode()
        fields = {"trained": history.trained, **history.held_out, "test_sets": np.frombuffer(text, np.uint8)}
        arrays |= {f"{part}.{name}": array for name, array in fields.items()}
    np.savez(run / HISTORY_FILE, allow_pickle=False, **arrays)


def read_history(run: Path, part: str) -> History:
    """Reads the `inherited` or the `own` part of what `write_history` stored."""
    path = run / HISTORY_FILE
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            if arrays["format"] > _HISTORY_FORMAT:
                raise UsageError(f"{run} was written by a newer hf-zeroshot. Upgrade to use it.")
            sets = {
                (name, (source, target)): [ScoredPair(*pair) for pair in pairs]
                for (name, (source, target)), pairs in json.loads(arrays[f"{part}.test_sets"].tobytes())
            }
            return History(arrays[f"{part}.trained"], {s: arrays[f"{part}.{s}"] for s in SCORED_SPLITS}, sets)
    except UsageError:
        raise
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
        raise UsageError(
            f"Can't read {path}, which says what that run trained on. Restore it, or delete it to go by its recipe."
        ) from None


def _sources(pairs: ScoredPairs) -> set[tuple[Direction, int]]:
    return {(direction, loose_hash(pair.source)) for (_, direction), listed in pairs.items() for pair in listed}


def _updated(earlier: ScoredPairs, later: ScoredPairs) -> ScoredPairs:
    """Adds the earlier pairs whose source the later ones lack. So a corrected reference replaces the old one."""
    present, merged = _sources(later), dict(later)
    for (name, direction), listed in earlier.items():
        if missing := [pair for pair in listed if (direction, loose_hash(pair.source)) not in present]:
            merged[name, direction] = [*later.get((name, direction), ()), *missing]
    return merged


def held_out_rows(entries: Sequence[StoredEntry], history: History) -> HeldOutRows:
    """Chooses the validation and test rows of entries that each have a `holdout`.

    They are the rows that the history has held out, and as many of the new ones as `holdout` asks for.
    """
    held_out: HeldOutRows = {}
    sharing: dict[str, list[StoredEntry]] = {}
    for stored in entries:
        assert stored.entry.holdout is not None
        if stored.entry.holdout.by:
            sharing.setdefault(stored.entry.holdout.by, []).append(stored)
        else:
            held_out |= _with_fractions({stored: _counted_rows(stored, history)}, None, history)
    for language, group in sharing.items():
        held_out |= _with_fractions(_counted_sentences(group, language, history), language, history)
    return held_out


def in_fraction(keys: np.ndarray, split: str, fraction: float) -> np.ndarray:
    """Tells which hashes a split takes. Test takes the lowest and validation the highest, so they never trade one."""
    return (keys != 0) & ((keys if split == "test" else ~keys) < np.uint64(fraction * 2**64))


def _with_fractions(held_out: HeldOutRows, by: str | None, history: History) -> HeldOutRows:
    """Adds the rows whose key the history holds out, or the fraction of any of these entries takes."""
    keys = {stored: stored.row_keys(by) for stored in held_out}
    chosen = {split: [history.held_out[split]] for split in SCORED_SPLITS}
    for stored, split in product(held_out, SCORED_SPLITS):
        if (size := getattr(stored.entry.holdout, split)) < 1:
            chosen[split].append(keys[stored][in_fraction(keys[stored], split, size) & history.is_new(stored)])
    for split in SCORED_SPLITS:
        hashes = distinct_hashes(chosen[split])
        for stored, rows in held_out.items():
            if len(hashes):
                added = np.intersect1d(np.flatnonzero(among(keys[stored], hashes)), distinct_rows(stored))
                rows[split] = np.union1d(rows[split], np.setdiff1d(added, rows["test"])).astype(np.uint32)
    return held_out


def distinct_rows(stored: StoredEntry) -> np.ndarray:
    """Lists the rows that have two sides or more, each text once, in the order of their hashes."""
    keys, filled = np.zeros(len(stored.text), np.uint64), np.zeros(len(stored.text), np.int16)
    for language in sorted(stored.languages):
        hashes = stored.hashes(language)
        keys = combined_hash(keys, hashes)
        filled += hashes != 0
    return stored.rows()[filled >= 2][np.unique(keys[filled >= 2], return_index=True)[1]]


def _counts(stored: StoredEntry, distinct: int, new: int) -> tuple[int, int]:
    """Returns how many new test and validation rows to take: their part of the numbers that `holdout` gives."""
    test, validation = (int(getattr(stored.entry.holdout, split)) for split in SCORED_SPLITS)
    if distinct <= test + validation:
        raise UsageError(
            f"{stored.name} has {distinct} distinct pairs, too few to hold out {test + validation} and still train. "
            "Lower `holdout`."
        )
    return math.ceil(test * new / distinct), math.ceil(validation * new / distinct)


def _counted_rows(stored: StoredEntry, history: History) -> dict[str, np.ndarray]:
    rows = distinct_rows(stored)
    new = rows[history.is_new(stored)[rows]]
    test, validation = _counts(stored, len(rows), len(new))
    return {"test": np.sort(new[:test]), "validation": np.sort(new[test : test + validation])}


def _counted_sentences(group: Sequence[StoredEntry], language: str, history: History) -> HeldOutRows:
    """Chooses sentences of one language for all the entries, first those that most of them have.

    Only such sentences give test pairs between the entries' other languages.
    """
    translated, sizes = {}, {}
    for stored in group:
        if language not in stored.languages:
            raise UsageError(
                f"holdout.by is '{language}', but {stored.name} has only {', '.join(stored.languages)}. Correct it."
            )
        rows, hashes = distinct_rows(stored), stored.hashes(language)
        translated[stored] = distinct_hashes([hashes[rows[history.is_new(stored)[rows]]]])
        sizes[stored] = _counts(stored, len(distinct_hashes([hashes[rows]])), len(translated[stored]))
    chosen = _chosen_sentences(translated, sizes, spares_smaller=False)
    asked = {stored: sum(counts) for stored, counts in sizes.items()}
    if any(_is_drained(translated[s], asked[s], chosen) for s in group if asked[s] < max(asked.values())):
        smallest_first = {stored: translated[stored] for stored in sorted(group, key=asked.__getitem__)}
        chosen = _chosen_sentences(smallest_first, sizes, spares_smaller=True)
    return {s: {split: s.rows()[among(s.hashes(language), its)] for split, its in chosen.items()} for s in group}


def _chosen_sentences(
    translated: Mapping[StoredEntry, np.ndarray], sizes: Mapping[StoredEntry, tuple[int, int]], spares_smaller: bool
) -> dict[str, np.ndarray]:
    """Lets each entry in turn add sentences until it has as many as it asked for.

    Args:
        spares_smaller: Whether an entry takes last the sentences of those that asked for fewer.
    """
    chosen = dict.fromkeys(SCORED_SPLITS, NO_HASHES)
    for stored, sentences in translated.items():
        taken = [among(sentences, hashes) for hashes in chosen.values()]
        test, validation = (max(0, size - int(mask.sum())) for size, mask in zip(sizes[stored], taken, strict=True))
        free = sentences[~(taken[0] | taken[1])]
        rank = np.zeros(len(free), np.int32)
        for other, its_sentences in translated.items():
            is_spared = spares_smaller and sum(sizes[other]) < sum(sizes[stored])
            rank += among(free, its_sentences) * len(translated) if is_spared else ~among(free, its_sentences)
        new = np.sort(free[np.argsort(rank, kind="stable")[: test + validation]])
        chosen["test"] = np.union1d(chosen["test"], new[:test])
        chosen["validation"] = np.union1d(chosen["validation"], new[test:])
    return chosen


def _is_drained(sentences: np.ndarray, asked: int, chosen: Mapping[str, np.ndarray]) -> bool:
    """Tells whether larger entries' choices would take far more of this one than it can spare."""
    lost = sum(int(among(sentences, hashes).sum()) for hashes in chosen.values())
    return lost > max(2 * asked, _MOST_SPARED * len(sentences))


# What `init` holds out where there are no validation or test files.

# The fraction of the rows that each split sets aside, and about how many rows are enough.
_HELD_OUT = {"validation": (0.03, 200), "test": (0.06, 500)}
_FEWEST_ROWS_TO_HOLD_OUT = 10
# Of the sentences that corpora share, which alone give test pairs in the zero-shot directions.
_FEWEST_SHARED, _ENOUGH_SHARED = 20, 100
# An update with few new rows tests on more of them, since a verdict takes 20 sentences.
_FEWEST_NEW_TEST_ROWS = 25
_LARGER_FRACTIONS = (0.09, 0.12, 0.15, 0.2, 0.25, 0.3)


def with_holdouts(entries: Entries, splits: Sequence[str]) -> list[Entry] | None:
    """Returns the training entries with a `holdout` for these splits, or None if all are too small to spare a row.

    It is a fraction, which takes the same rows whatever is added. Where that would leave a split without rows, or the
    zero-shot directions with few, it is a number of rows from the largest corpus of each set of languages.
    """
    stored, pivot = entries.stored("train"), pivot_language(entries.declared_directions())
    rows = {entry: its for entry in stored if len(its := distinct_rows(entry)) >= _FEWEST_ROWS_TO_HOLD_OUT}
    if not rows:
        return None
    by = {entry: pivot if len(rows) > 1 and pivot in entry.languages else None for entry in rows}
    new_keys = {
        entry: entry.row_keys(by[entry])[its[entries.history.is_new(entry)[its]]] for entry, its in rows.items()
    }
    groups = [
        [entry for entry in rows if set(entry.languages) == languages]
        for languages in {frozenset(entry.languages) for entry in rows}
    ]
    keys = [distinct_hashes(new_keys[entry] for entry in group) for group in groups]
    fractions = [_fractions(its, splits, is_update=len(entries.history.trained) > 0) for its in keys]
    are_enough = _are_enough(keys, fractions)
    holdouts: dict[StoredEntry, Holdout] = {}
    for group, sizes in zip(groups, fractions, strict=True):
        if are_enough:
            holdouts |= {entry: Holdout(**sizes, by=by[entry]) for entry in group}
        else:
            largest = max(group, key=lambda entry: len(new_keys[entry]))
            counts = {
                split: _count(len(rows[largest]), len(new_keys[largest]), split, sizes[split]) for split in splits
            }
            holdouts[largest] = Holdout(**counts, by=by[largest])
    return [entry.entry.model_copy(update={"holdout": holdouts.get(entry)}) for entry in stored]


def _fractions(new_keys: np.ndarray, splits: Sequence[str], is_update: bool) -> dict[str, float]:
    """Halves the usual fractions for a large corpus. They change in steps, so a corpus can grow and keep them."""
    usual, enough = _HELD_OUT["test"]
    halvings = round(math.log2(max(1, usual * len(new_keys) / enough)))
    fractions = {split: _HELD_OUT[split][0] / 2**halvings for split in splits}
    if is_update and "test" in splits:
        tried = (fractions["test"], *_LARGER_FRACTIONS)
        large_enough = (size for size in tried if in_fraction(new_keys, "test", size).sum() >= _FEWEST_NEW_TEST_ROWS)
        fractions["test"] = next(large_enough, usual)
    return fractions


def _count(rows: int, new_rows: int, split: str, fraction: float) -> int:
    """Returns the number of all rows to ask for. An update holds out only the new rows' part of it."""
    usual, enough = _HELD_OUT[split]
    return max(1, min(enough * rows // max(new_rows, 1), int(max(usual, fraction) * rows)))


def _are_enough(keys: Sequence[np.ndarray], fractions: Sequence[Mapping[str, float]]) -> bool:
    """Tells whether the fractions give each split some of the new rows, and enough of those that corpora share."""
    shared = int((np.unique(np.concatenate(keys), return_counts=True)[1] > 1).sum())
    for its, sizes in zip(keys, fractions, strict=True):
        for split, fraction in sizes.items():
            by_count = min(shared, _count(len(its), len(its), split, fraction), _ENOUGH_SHARED)
            shares_few = by_count >= _FEWEST_SHARED and 2 * fraction * shared < by_count
            if shares_few or (len(its) and not in_fraction(its, split, fraction).any()):
                return False
    return True
