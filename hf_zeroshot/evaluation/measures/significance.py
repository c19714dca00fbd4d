"""Confidence intervals and paired tests, for any score that is a function of sums over sentences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import numpy as np

from hf_zeroshot.evaluation.records import Difference

RESAMPLES = 1000
SIGNIFICANCE = 0.05
# sacreBLEU's, so that intervals and p-values are those of its `--paired-bs`.
_SEED = 12345
_BLOCK = 50


@dataclass
class SentenceStatistics:
    """A row of counts for each sentence, and the function that turns their sums into the score."""

    counts: np.ndarray
    score_of_totals: Callable[[list], float]
    signature: str | None = None

    @classmethod
    def of_mean(cls, sentence_scores: Sequence[float]) -> "SentenceStatistics":
        """Makes the statistics of a metric that is the mean of its sentences' scores."""
        return cls(np.array([[score, 1.0] for score in sentence_scores]), lambda totals: totals[0] / totals[1])

    @property
    def score(self) -> float:
        return self.score_of_totals(self.counts.sum(0).tolist())

    @property
    def sentence_scores(self) -> list[float]:
        return list(map(self.score_of_totals, self.counts.tolist()))

    @cached_property
    def resampled(self) -> np.ndarray:
        """Scores each bootstrap resample. Sets of one size get the same resamples, so they can be paired."""
        totals = np.concatenate([block @ self.counts for block in _draws(len(self.counts))])
        # A small set has few different resamples.
        score = cache(lambda row: self.score_of_totals(list(row)))
        return np.array([score(tuple(row)) for row in totals.tolist()])


@lru_cache(maxsize=4)
def _draws(size: int) -> list[np.ndarray]:
    """Counts how often each resample draws each sentence, in blocks that are small enough to multiply as floats."""
    generator = np.random.default_rng(_SEED)
    draws = [
        np.bincount(generator.integers(size, size=size), minlength=size).astype(np.uint8) for _ in range(RESAMPLES)
    ]
    return [np.stack(draws[start : start + _BLOCK]) for start in range(0, RESAMPLES, _BLOCK)]


def half_interval(resampled: np.ndarray) -> float:
    """Gives half the width of the 95% interval."""
    low, high = np.percentile(resampled, [2.5, 97.5])
    return float(high - low) / 2


def paired_difference(pairs: Sequence[tuple[SentenceStatistics, SentenceStatistics]]) -> Difference:
    """Compares two systems by their mean score over test sets, each pair holding both systems' statistics on one.

    The p-value is sacreBLEU's, except for two equal scores, which sacreBLEU calls significantly different.
    """
    first, second = np.mean([[ours.score, theirs.score] for ours, theirs in pairs], axis=0).tolist()
    gaps = np.mean([ours.resampled - theirs.resampled for ours, theirs in pairs], axis=0)
    low, high = np.percentile(gaps, [2.5, 97.5]).tolist()
    as_large = int(np.sum(np.abs(gaps) - np.abs(gaps).mean() > abs(first - second)))
    p_value = 1.0 if abs(first - second) < 1e-12 else (as_large + 1) / (RESAMPLES + 1)
    return Difference(first=first, second=second, low=low, high=high, p_value=p_value)


def paired_bootstrap(baseline: SentenceStatistics, system: SentenceStatistics) -> float:
    """Gives the p-value of the difference between two systems on one test set."""
    return paired_difference([(system, baseline)]).p_value


def compare_shares(baseline: SentenceStatistics, system: SentenceStatistics) -> float:
    """Gives Fisher's p-value for two percentages, of which we know how many sentences count but not which."""
    from scipy.stats import fisher_exact

    hits = [side.counts[:, 0] > 0 for side in (baseline, system)]
    return float(fisher_exact([[side.sum(), (~side).sum()] for side in hits]).pvalue)
