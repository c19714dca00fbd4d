"""Confidence intervals and paired tests for BLEU."""

import logging
from collections.abc import Sequence

import numpy as np
from sacrebleu.metrics import BLEU
from sacrebleu.significance import PairedTest

from hf_zeroshot.evaluation.scores import bleu_metric

RESAMPLES = 1000
SIGNIFICANCE = 0.05


def resampled_bleu(lines: Sequence[str], references: Sequence[str], language: str) -> np.ndarray:
    """BLEU on each bootstrap resample. Sets of one size get the same resamples, so their scores can be averaged."""
    statistics = np.array(bleu_metric(language)._extract_corpus_statistics(lines, [references]), np.float64)
    generator, scores = np.random.default_rng(len(lines)), []
    for _ in range(RESAMPLES):
        drawn = np.bincount(generator.integers(len(lines), size=len(lines)), minlength=len(lines))
        length, reference_length, *counts = (drawn @ statistics).astype(int).tolist()
        scores.append(BLEU.compute_bleu(counts[:4], counts[4:], length, reference_length, smooth_method="exp").score)
    return np.array(scores)


def half_interval(resampled: np.ndarray) -> float:
    """Half the width of the 95% interval."""
    low, high = np.percentile(resampled, [2.5, 97.5])
    return float(high - low) / 2


def paired_p_value(baseline: Sequence[str], system: Sequence[str], references: Sequence[str], language: str) -> float:
    metric = bleu_metric(language)
    # sacreBLEU calls two systems with the same statistics significantly different.
    if metric.corpus_score(baseline, [references]).score == metric.corpus_score(system, [references]).score:
        return 1.0
    logging.getLogger("sacrebleu").setLevel(logging.WARNING)
    test = PairedTest([("baseline", baseline), ("system", system)], {"BLEU": metric}, [references], "bs", RESAMPLES)
    result = test()[1]["BLEU"][1]
    assert not isinstance(result, str) and result.p_value is not None
    return result.p_value
