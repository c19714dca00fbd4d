"""The training pairs that survive cleaning, and how often each direction is drawn."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow
from datasets import Features, Value
from tqdm.auto import tqdm

from hf_zeroshot.data.cache import QUIET_SECONDS, cached_map, fingerprint
from hf_zeroshot.data.cleaning import filters as cleaning
from hf_zeroshot.data.holdout import HeldOut
from hf_zeroshot.data.stored_entry import QUICK_PASS_ROWS, StoredEntry, among, combined_hash
from hf_zeroshot.languages.directions import Direction
from hf_zeroshot.recipe import Filters
from hf_zeroshot.runtime.errors import UsageError

# langdetect takes milliseconds for a sentence.
_IDENTIFIED_AT_ONCE = 200


@dataclass
class Pairs:
    """One entry's rows in one direction. The two directions of a pair point at the same stored rows."""

    stored: StoredEntry
    direction: Direction
    rows: np.ndarray
    dropped: Counter[str] = field(default_factory=Counter)
    joined: bool = False  # made by `join_on`


def clean_pairs(
    entries: Sequence[StoredEntry],
    filters: Filters,
    held_out: np.ndarray,
    holdouts: Mapping[StoredEntry, HeldOut] | None = None,
    earlier: Sequence[Pairs] = (),
) -> list[Pairs]:
    """The rows that pass the filters, for each entry and direction.

    Args:
        held_out: The sorted hashes of the validation and test sentences.
        holdouts: Rows that are not for training at all, and so are not counted as dropped.
        earlier: Pairs already kept, of which these may be duplicates.
    """
    parts = [Pairs(stored, direction, np.zeros(0, np.uint32)) for stored in entries for direction in stored.directions]
    # These passes have progress bars of their own, so they come before the one below.
    judged = [_verdicts(part.stored, sorted(part.direction), filters) for part in parts]
    hashes = {stored: stored.hashes for stored in entries if filters.held_out or filters.duplicates}
    seen: dict[Direction, np.ndarray] = {}
    for part, column in zip(tqdm(parts, "Filtering", unit=" directions", delay=QUIET_SECONDS), judged, strict=True):
        part.rows = part.stored.rows()
        if holdouts and part.stored in holdouts:
            part.rows = np.delete(part.rows, np.concatenate(list(holdouts[part.stored].values())))
        verdicts = column.to_numpy()[part.rows]
        if hashes:
            x, y = (hashes[part.stored][language].to_numpy()[part.rows] for language in part.direction)
        if filters.held_out:
            verdicts[(verdicts == cleaning.KEPT) & (among(x, held_out) | among(y, held_out))] = cleaning.HELD_OUT
        if filters.duplicates:
            keys = combined_hash(x, y)
            del x, y
            if part.direction not in seen:
                before = [combined_hash(*_hashes(other)) for other in earlier if other.direction == part.direction]
                seen[part.direction] = np.sort(np.concatenate([np.zeros(0, np.uint64), *before]))
            seen[part.direction] = _mark_duplicates(verdicts, keys, seen[part.direction])
        counts = np.bincount(verdicts, minlength=cleaning.KEPT)
        part.dropped.update({reason: int(n) for reason, n in zip(cleaning.REASONS, counts, strict=False) if n})
        part.rows = part.rows[verdicts == cleaning.KEPT]
    return parts


def _hashes(part: Pairs) -> list[np.ndarray]:
    return [part.stored.hashes[language].to_numpy()[part.rows] for language in part.direction]


def _mark_duplicates(verdicts: np.ndarray, keys: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Keeps the first of each pair not yet seen, and returns all that have been seen now."""
    kept = np.flatnonzero(verdicts == cleaning.KEPT).astype(np.uint32)
    distinct, first = np.unique(keys[kept], return_index=True)
    new = ~among(distinct, seen)
    verdicts[kept] = cleaning.DUPLICATE
    verdicts[kept[first[new]]] = cleaning.KEPT
    return np.sort(np.concatenate([seen, distinct[new]]), kind="stable")


def _verdicts(stored: StoredEntry, languages: list[str], filters: Filters) -> pyarrow.ChunkedArray:
    key = fingerprint(stored.key, languages, filters.model_dump(exclude={"max_tokens", "duplicates", "held_out"}))
    judge = partial(_judge, languages=languages, filters=filters)
    features = Features({"verdict": Value("uint8")})
    throughput = {"batch_size": _IDENTIFIED_AT_ONCE} if filters.wrong_language else {"parallel_from": QUICK_PASS_ROWS}
    return cached_map(stored.text, judge, features, key, stored.workers, "Cleaning", **throughput)["verdict"]


def _judge(batch: dict[str, list[str]], languages: list[str], filters: Filters) -> dict[str, list[int]]:
    sides = zip(*(batch[language] for language in languages), strict=True)
    return {"verdict": [cleaning.verdict(a, b, languages, filters) for a, b in sides]}


def refuse_empty(pairs: Sequence[Pairs]) -> None:
    """Stops at an entry of the recipe that leaves nothing to train on."""
    for stored in dict.fromkeys(part.stored for part in pairs if not part.joined):
        parts = [part for part in pairs if part.stored is stored]
        # An entry that only repeats earlier ones is harmless.
        if not any(len(part.rows) or part.dropped["duplicate"] for part in parts):
            dropped = ", ".join(f"{count} {reason}" for reason, count in parts[0].dropped.items() if count) or "none"
            raise UsageError(
                f"The corpus is empty: {stored.name} leaves 0 training pairs (dropped: {dropped}). "
                "Check the files and `lines`, or loosen data.filters."
            )


def shares(pairs: Sequence[Pairs], temperature: float) -> np.ndarray:
    """A direction of n pairs is drawn in proportion to n^(1/T). An entry's weight multiplies its part of that."""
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
    """Sentences in the proportions that training will see them. No seed changes them."""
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
    """`count` of the rows, from first to last. Some repeat if there are fewer."""
    return rows[np.arange(count) * len(rows) // max(count, 1)]
