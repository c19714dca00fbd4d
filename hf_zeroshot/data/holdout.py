"""Which training rows a `holdout` sets aside. Hashes choose, so no seed and no order of rows changes them."""

from collections.abc import Mapping, Sequence

import numpy as np

from hf_zeroshot.data.cleaning.matching import among, combined_hash
from hf_zeroshot.data.stored_entry import StoredEntry
from hf_zeroshot.runtime.errors import UsageError

SplitRows = dict[str, np.ndarray]  # rows, under "validation" and "test"
_MOST_SPARED = 0.2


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
    translated = {stored: _translated_sentences(stored, language) for stored in group}
    chosen = _chosen_sentences(translated, spares_smaller=False)
    asked = {stored: sum(_sizes(stored, len(sentences))) for stored, sentences in translated.items()}
    if any(_is_drained(translated[s], asked[s], chosen) for s in group if asked[s] < max(asked.values())):
        smallest_first = {stored: translated[stored] for stored in sorted(group, key=asked.__getitem__)}
        chosen = _chosen_sentences(smallest_first, spares_smaller=True)
    return {
        stored: {
            split: stored.rows()[among(stored.hashes[language].to_numpy(), hashes)] for split, hashes in chosen.items()
        }
        for stored in group
    }


def _chosen_sentences(translated: Mapping[StoredEntry, np.ndarray], spares_smaller: bool) -> dict[str, np.ndarray]:
    """Lets each entry in turn add sentences until it has as many as it asked for.

    Args:
        spares_smaller: Whether an entry takes last the sentences of those that asked for fewer.
    """
    chosen = {split: np.zeros(0, np.uint64) for split in ("test", "validation")}
    sizes = {stored: _sizes(stored, len(sentences)) for stored, sentences in translated.items()}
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


def _translated_sentences(stored: StoredEntry, language: str) -> np.ndarray:
    if language not in stored.languages:
        raise UsageError(
            f"holdout.by is '{language}', but {stored.name} has only {', '.join(stored.languages)}. Correct it."
        )
    hashes = stored.hashes[language].to_numpy()
    others = [stored.hashes[other].to_numpy() != 0 for other in stored.languages if other != language]
    return np.unique(hashes[(hashes != 0) & np.any(others, axis=0)])
