"""Confidence intervals and paired tests, for any score that is a function of sums over sentences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

RESAMPLES = 1000
SIGNIFICANCE = 0.05
# sacreBLEU's, so that intervals and p-values are those of its `--paired-bs`.
_SEED = 12345


@dataclass
class SentenceStatistics:
    """A row of counts for each sentence, and how their sums give the score."""

    counts: np.ndarray
    score_of_totals: Callable[[list], float]
    signature: str | None = None

    @classmethod
    def of_mean(cls, sentence_scores: Sequence[float]) -> "SentenceStatistics":
        """For a metric that is the mean of its sentences' scores."""
        return cls(np.array([[score, 1.0] for score in sentence_scores]), lambda totals: totals[0] / totals[1])

    @property
    def score(self) -> float:
        return self.score_of_totals(self.counts.sum(0).tolist())

    @property
    def sentence_scores(self) -> list[float]:
        return list(map(self.score_of_totals, self.counts.tolist()))

    @cached_property
    def resampled(self) -> np.ndarray:
        """The score on each bootstrap resample. Sets of one size get the same resamples, so they can be paired."""
        generator, size = np.random.default_rng(_SEED), len(self.counts)
        draws = (np.bincount(generator.integers(size, size=size), minlength=size) for _ in range(RESAMPLES))
        return np.array([self.score_of_totals((drawn @ self.counts).tolist()) for drawn in draws])


def half_interval(resampled: np.ndarray) -> float:
    """Half the width of the 95% interval."""
    low, high = np.percentile(resampled, [2.5, 97.5])
    return float(high - low) / 2


def paired_bootstrap(baseline: SentenceStatistics, system: SentenceStatistics) -> float:
    """sacreBLEU's p-value, except that it calls two systems with the same score significantly different."""
    difference = abs(system.score - baseline.score)
    if difference < 1e-12:
        return 1.0
    gaps = np.abs(system.resampled - baseline.resampled)
    return (int(np.sum(gaps - gaps.mean() > difference)) + 1) / (RESAMPLES + 1)
