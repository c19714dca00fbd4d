"""The on-target rate and pair-wise BLEU as `evaluate.Metric`s. They need no network."""

from collections.abc import Mapping, Sequence

import evaluate
from datasets import Features, Value

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.evaluation.measures import LanguageJudge, mutual_bleu

__all__ = ["OnTargetRate", "PairwiseBleu"]


class OnTargetRate(evaluate.Metric):
    """Measures the percentage of predictions that are in a language.

    Args:
        predictions: The translations. This and the rest are arguments of `compute`.
        language: The language that was asked for.
        source: The language translated from.
        training_text: {language: sentences}, to fit an identifier for languages that langdetect lacks.

    Returns:
        From `compute`, a dictionary of `on_target`, `off_target` (where the rest went) and `identifier`.

    Example:
        >>> from hf_zeroshot.evaluation.metrics import OnTargetRate
        >>> OnTargetRate().compute(predictions=["Un chien court dans le parc."], language="fr")["on_target"]
        100.0
    """

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(self.__doc__, citation="", features=Features({"predictions": Value("string")}))

    def _compute(
        self,
        predictions: list[str],
        language: str,
        source: str = "en",
        training_text: Mapping[str, Sequence[str]] | None = None,
    ) -> dict[str, object]:
        scores = LanguageJudge(lambda: training_text or {}).judge(predictions, [], (source, language))
        if scores["identifier"] is None:
            raise UsageError(
                f"langdetect does not know '{language}'. Pass training_text with it and the other languages."
            )
        return {key: value for key, value in scores.items() if key != "reference_on_target"}


class PairwiseBleu(evaluate.Metric):
    """Measures how alike two translations of the same text are, as the mean BLEU of each against the other.

    Args:
        predictions: One translation. This and the rest are arguments of `compute`.
        references: The other.
        language: The language of both, which chooses the tokeniser.

    Returns:
        From `compute`, a dictionary of `pairwise_bleu`, which is None where neither text has a line of four words.

    Example:
        >>> from hf_zeroshot.evaluation.metrics import PairwiseBleu
        >>> lines = ["Un chien court ici."]
        >>> round(PairwiseBleu().compute(predictions=lines, references=lines, language="fr")["pairwise_bleu"])
        100
    """

    def _info(self) -> evaluate.MetricInfo:
        features = Features({"predictions": Value("string"), "references": Value("string")})
        return evaluate.MetricInfo(self.__doc__, citation="", features=features)

    def _compute(self, predictions: list[str], references: list[str], language: str = "en") -> dict[str, float | None]:
        return {"pairwise_bleu": mutual_bleu(predictions, references, language)}
