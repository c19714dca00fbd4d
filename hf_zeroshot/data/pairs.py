"""The training pairs that survive cleaning, and how often each direction is drawn."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from datasets import Features, Value

from hf_zeroshot.data import cleaning
from hf_zeroshot.data.cache import cached_map, fingerprint
from hf_zeroshot.data.entries import StoredEntry, combined_hash
from hf_zeroshot.errors import UsageError
from hf_zeroshot.languages import Direction
from hf_zeroshot.recipe import Filters


@dataclass
class Pairs:
    """One entry's rows in one direction. The two directions of a pair point at the same stored rows."""

    stored: StoredEntry
    direction: Direction
    rows: np.ndarray
    dropped: Counter[str] = field(default_factory=Counter)


def clean_pairs(entries: Sequence[StoredEntry], filters: Filters, held_out: np.ndarray) -> list[Pairs]:
    seen: dict[Direction, np.ndarray] = {}
    cleaned = []
    for stored in entries:
        rows = stored.rows()
        for source, target in stored.directions:
            verdicts = _verdicts(stored, sorted((source, target)), filters)[rows]
            if filters.held_out or filters.duplicates:
                x, y = (stored.hashes[language].to_numpy()[rows] for language in (source, target))
            if filters.held_out:
                verdicts[(verdicts == cleaning.KEPT) & (_among(x, held_out) | _among(y, held_out))] = cleaning.HELD_OUT
            if filters.duplicates:
                keys = combined_hash(x, y)
                del x, y
                seen[source, target] = _mark_duplicates(verdicts, keys, seen.get((source, target), keys[:0]))
            counts = np.bincount(verdicts, minlength=cleaning.KEPT)
            dropped = Counter({reason: int(n) for reason, n in zip(cleaning.REASONS, counts, strict=False) if n})
            cleaned.append(Pairs(stored, (source, target), rows[verdicts == cleaning.KEPT], dropped))
    return cleaned


def _among(hashes: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    if not len(ordered):
        return np.zeros(len(hashes), bool)
    return ordered.take(np.searchsorted(ordered, hashes), mode="clip") == hashes


def _mark_duplicates(verdicts: np.ndarray, keys: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Keeps the first of each pair not yet seen, and returns all that have been seen now."""
    kept = np.flatnonzero(verdicts == cleaning.KEPT).astype(np.uint32)
    distinct, first = np.unique(keys[kept], return_index=True)
    new = ~_among(distinct, seen)
    verdicts[kept] = cleaning.DUPLICATE
    verdicts[kept[first[new]]] = cleaning.KEPT
    return np.sort(np.concatenate([seen, distinct[new]]), kind="stable")


def _verdicts(stored: StoredEntry, languages: list[str], filters: Filters) -> np.ndarray:
    key = fingerprint(stored.key, languages, filters.model_dump(exclude={"max_tokens", "duplicates", "held_out"}))
    judge = partial(_judge, languages=languages, filters=filters)
    features = Features({"verdict": Value("uint8")})
    return cached_map(stored.text, judge, features, key, stored.workers, "Cleaning")["verdict"].to_numpy()


def _judge(batch: dict[str, list[str]], languages: list[str], filters: Filters) -> dict[str, list[int]]:
    sides = zip(*(batch[language] for language in languages), strict=True)
    return {"verdict": [cleaning.verdict(a, b, languages, filters) for a, b in sides]}


def refuse_empty(pairs: Sequence[Pairs]) -> None:
    for stored in dict.fromkeys(part.stored for part in pairs):
        own = [part for part in pairs if part.stored is stored]
        # An entry that only repeats earlier ones is harmless.
        if not any(len(part.rows) or part.dropped["duplicate"] for part in own):
            dropped = ", ".join(f"{count} {reason}" for reason, count in own[0].dropped.items() if count) or "none"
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
    return rows[np.arange(count) * len(rows) // max(count, 1)]
