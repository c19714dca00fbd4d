"""Which examples make up each micro-batch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class BatchSize:
    """How much a micro-batch may hold."""

    tokens: int | None  # rows × the length of the longest, as the model's template counts it
    rows: int  # used when there is no limit in tokens

    def bounds(self, lengths: np.ndarray) -> np.ndarray:
        """Finds where to cut examples into batches. For a limit in tokens, the lengths must ascend."""
        if self.tokens is None:
            return np.append(np.arange(0, len(lengths), self.rows), len(lengths))
        ends = [len(lengths)]
        while ends[-1] > 0:
            ends.append(max(0, ends[-1] - max(1, self.tokens // int(lengths[ends[-1] - 1]))))
        return np.array(ends[::-1])

    def split(self, lengths: Sequence[int], generator: np.random.Generator) -> list[list[int]]:
        """Groups the positions of a pool of examples into batches, in random order."""
        order = generator.permutation(len(lengths))
        if self.tokens is not None:
            order = order[np.argsort(np.take(lengths, order), kind="stable")]
        bounds = self.bounds(np.take(lengths, order))
        return [order[bounds[n] : bounds[n + 1]].tolist() for n in generator.permutation(len(bounds) - 1)]

    def scaled(self, factor: float) -> "BatchSize":
        """Multiplies both limits by the factor."""
        return BatchSize(self.tokens and max(1, round(self.tokens * factor)), max(1, round(self.rows * factor)))


class BatchPlan:
    """Lays out an endless sequence of micro-batches, in which batch n is found without drawing those before it.

    Every epoch takes the same number of examples of each length from each part, so it has the same number of
    batches. A part that is sampled down goes on, each epoch, from where the last one stopped.
    """

    def __init__(self, lengths: Sequence[np.ndarray], shares: Sequence[float], size: BatchSize, seed: int) -> None:
        self._seed = seed
        self._offsets = np.cumsum([0, *map(len, lengths)])
        total = int(self._offsets[-1])
        self._strata: dict[int, list[tuple[np.ndarray, int]]] = defaultdict(list)
        generator = np.random.default_rng([seed, 0])
        for offset, part, share in zip(self._offsets, lengths, shares, strict=False):
            part = part if size.tokens else np.ones(len(part), np.uint16)
            members = (np.argsort(part, kind="stable") + offset).astype(np.uint32)
            counts = np.bincount(part)
            values = np.flatnonzero(counts)
            ends = np.cumsum(counts[values])
            drawn = np.maximum(1, np.diff(np.round(ends * (share * total / len(part))), prepend=0))
            for length, stratum, count in zip(values.tolist(), np.split(members, ends[:-1]), drawn, strict=True):
                generator.shuffle(stratum)
                self._strata[length].append((stratum, int(count)))
        ascending = sorted(self._strata)
        counts = np.array([sum(count for _, count in self._strata[length]) for length in ascending])
        self._bounds = size.bounds(np.repeat(np.array(ascending, np.uint16), counts))
        self._current: tuple[int, np.ndarray, np.ndarray] | None = None

    def __len__(self) -> int:
        """Counts the batches in an epoch."""
        return len(self._bounds) - 1

    def batch(self, number: int) -> list[tuple[int, int]]:
        """Returns each example of a batch as its part's number and its position in that part."""
        epoch, place = divmod(number, len(self))
        if self._current is None or self._current[0] != epoch:
            self._current = (epoch, *self._lay_out(epoch))
        _, examples, order = self._current
        chosen = examples[self._bounds[order[place]] : self._bounds[order[place] + 1]]
        parts = np.searchsorted(self._offsets, chosen, side="right") - 1
        return list(zip(parts.tolist(), (chosen - self._offsets[parts]).tolist(), strict=True))

    def _lay_out(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        generator = np.random.default_rng([self._seed, 1, epoch])
        by_length = []
        for length in sorted(self._strata):
            drawn = [
                np.resize(np.roll(rows, -(epoch * count % len(rows))), count) for rows, count in self._strata[length]
            ]
            by_length.append(generator.permutation(np.concatenate(drawn)))
        return np.concatenate(by_length), generator.permutation(len(self))
