"""Which training rows a `holdout` sets aside. Hashes choose, so no seed and no order of rows changes them."""

from collections.abc import Sequence

import numpy as np

from hf_zeroshot.data.cleaning.matching import among, combined_hash
from hf_zeroshot.data.stored_entry import StoredEntry
from hf_zeroshot.runtime.errors import UsageError

SplitRows = dict[str, np.ndarray]  # rows, under "validation" and "test"


def held_out_rows(entries: Sequence[StoredEntry]) -> dict[StoredEntry, SplitRows]:
    """Chooses the validation and test rows of entries that each have a `holdout`."""
    held_out = {}
    sharing: dict[str, list[StoredEntry]] = {}
    for stored in entries:
        assert stored.entry.holdout is not None
        if stored.entry.holdout.by:
            sharing.setdefault(stored.entry.holdout.by, []).append(stored)
        else:
            held_out[stored] = _by_whole_rows(stored)
    for language, group in sharing.items():
        held_out |= _by_shared_sentences(group, language)
    return held_out


def _sizes(stored: StoredEntry, distinct: int) -> tuple[int, int]:
    assert stored.entry.holdout is not None
    test, validation = stored.entry.holdout.test, stored.entry.holdout.validation
    if distinct <= test + validation:
        raise UsageError(
            f"{stored.name} has {distinct} distinct pairs, too few to hold out {test + validation} and still train. "
            "Lower `holdout`."
        )
    return test, validation


def _by_whole_rows(stored: StoredEntry) -> SplitRows:
    rows = stored.rows()
    keys, filled = np.zeros(len(rows), np.uint64), np.zeros(len(rows), np.int16)
    for language in sorted(stored.languages):
        hashes = stored.hashes[language].to_numpy()
        keys = combined_hash(keys, hashes)
        filled += hashes != 0
    candidates = rows[filled >= 2][np.unique(keys[filled >= 2], return_index=True)[1]]
    test, validation = _sizes(stored, len(candidates))
    return {"test": np.sort(candidates[:test]), "validation": np.sort(candidates[test : test + validation])}


def _by_shared_sentences(group: Sequence[StoredEntry], language: str) -> dict[StoredEntry, SplitRows]:
    """Chooses sentences of one language for all the entries, first those that most of them have.

    Only such sentences give test pairs between the entries' other languages.
    """
    translated = [_translated_sentences(stored, language) for stored in group]
    chosen = {split: np.zeros(0, np.uint64) for split in ("test", "validation")}
    for stored, sentences in zip(group, translated, strict=True):
        sizes = _sizes(stored, len(sentences))
        taken = [among(sentences, hashes) for hashes in chosen.values()]
        test, validation = (max(0, size - int(mask.sum())) for size, mask in zip(sizes, taken, strict=True))
        free = sentences[~(taken[0] | taken[1])]
        entries_lacking = np.sum([~among(free, others) for others in translated], axis=0)
        new = np.sort(free[np.argsort(entries_lacking, kind="stable")[: test + validation]])
        chosen["test"] = np.union1d(chosen["test"], new[:test])
        chosen["validation"] = np.union1d(chosen["validation"], new[test:])
    return {
        stored: {
            split: stored.rows()[among(stored.hashes[language].to_numpy(), hashes)] for split, hashes in chosen.items()
        }
        for stored in group
    }


def _translated_sentences(stored: StoredEntry, language: str) -> np.ndarray:
    if language not in stored.languages:
        raise UsageError(
            f"holdout.by is '{language}', but {stored.name} has only {', '.join(stored.languages)}. Correct it."
        )
    hashes = stored.hashes[language].to_numpy()
    others = [stored.hashes[other].to_numpy() != 0 for other in stored.languages if other != language]
    return np.unique(hashes[(hashes != 0) & np.any(others, axis=0)])
