"""The table of metrics that compare a translation with its reference. Nothing else names them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Protocol

import numpy as np
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.metrics.base import Metric as SacrebleuMetric

from hf_zeroshot.evaluation.measures.significance import SentenceStatistics, paired_bootstrap
from hf_zeroshot.evaluation.measures.word_splitting import bleu_tokenizer


@dataclass(frozen=True)
class Texts:
    """One direction's translations, with what they are scored against. `language` is the target."""

    outputs: Sequence[str]
    references: Sequence[str]
    language: str
    sources: Sequence[str] = ()

    def __post_init__(self) -> None:
        # sacreBLEU would score the shorter of the two without a word.
        if self.references and len(self.outputs) != len(self.references):
            raise ValueError(
                f"Can't score {len(self.outputs)} sentences against {len(self.references)}. They must be equally many."
            )


class Scorer(Hashable, Protocol):
    def __call__(self, texts: Texts) -> SentenceStatistics | None:
        """Measures each sentence, or returns None where the metric says nothing about these texts."""


@dataclass(frozen=True)
class Metric:
    """Describes one metric to the tables, the report, the card and `compare`.

    Args:
        name: Its key in `results.json` and in the validation logs.
        label: Its heading in tables.
        scorer: Measures each sentence. None for a metric whose sentence scores `results.json` keeps.
        signature_key: Where `results.json` keeps the scorer's signature.
        paired_test: Gives the p-value of the difference between two systems.
        digits: The decimals that tables show.
        higher_is_better: False for an error rate, such as TER.
    """

    name: str
    label: str
    scorer: Scorer | None = None
    signature_key: str | None = None
    paired_test: Callable[[SentenceStatistics, SentenceStatistics], float] = paired_bootstrap
    digits: int = 1
    higher_is_better: bool = True


def sacrebleu_statistics(metric: SacrebleuMetric, texts: Texts) -> SentenceStatistics:
    """Measures each sentence with one of sacreBLEU's metrics."""
    # sacreBLEU's own bootstrap uses these two private methods. Its public ones hide the sentences' counts.
    counts = np.array(metric._extract_corpus_statistics(texts.outputs, [texts.references]), np.float64)
    return SentenceStatistics(
        counts, lambda totals: metric._compute_score_from_stats(totals).score, str(metric.get_signature())
    )


def _bleu_statistics(texts: Texts) -> SentenceStatistics | None:
    bleu = BLEU(tokenize=bleu_tokenizer(texts.language, texts.references), force=True)
    # Without one 4-gram to match, as in a glossary, a perfect translation would get 0.
    if all(len(bleu.tokenizer(line).split()) < bleu.max_ngram_order for line in texts.references):
        return None
    return sacrebleu_statistics(bleu, texts)


METRICS = (
    Metric("bleu", "BLEU", _bleu_statistics, "signature"),
    Metric("chrf", "chrF", partial(sacrebleu_statistics, CHRF()), "chrf_signature"),
    Metric("chrf++", "chrF++", partial(sacrebleu_statistics, CHRF(word_order=2)), "chrf++_signature"),
)
# The first leads the tables. The second decides verdicts: it needs no word boundaries, and suits short text too.
HEADLINE, BY_CHARACTER = METRICS[:2]


def measure(metric: Metric, texts: Texts) -> SentenceStatistics | None:
    """Measures each sentence. Returns None without references, or where the metric says nothing about them."""
    if not (metric.scorer and texts.references):
        return None
    return _scored(
        metric.scorer, Texts(tuple(texts.outputs), tuple(texts.references), texts.language, (*texts.sources,))
    )


# The scores, the verdict and the report all ask for the same statistics.
@lru_cache(maxsize=256)
def _scored(scorer: Scorer, texts: Texts) -> SentenceStatistics | None:
    return scorer(texts)


def corpus_score(metric: Metric, texts: Texts) -> float | None:
    statistics = measure(metric, texts)
    return statistics.score if statistics else None


def corpus_scores(
    lines: Sequence[str], references: Sequence[str], language: str, sources: Sequence[str] = ()
) -> dict[str, float | str | None]:
    """Gives each metric's score and signature, under their keys in `results.json`."""
    scores: dict[str, float | str | None] = {}
    for metric in METRICS:
        statistics = measure(metric, Texts(lines, references, language, sources))
        scores[metric.name] = statistics.score if statistics else None
        if metric.signature_key:
            scores[metric.signature_key] = statistics.signature if statistics else None
    return scores


def mutual_bleu(first: Sequence[str], second: Sequence[str], language: str) -> float | None:
    """Averages the BLEU of each text against the other. A text too short for BLEU counts as 0, unless both are."""
    scores = [corpus_score(HEADLINE, Texts(a, b, language)) for a, b in ((first, second), (second, first))]
    return None if scores == [None, None] else sum(score or 0.0 for score in scores) / 2
