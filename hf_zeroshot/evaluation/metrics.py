"""The on-target rate and pair-wise BLEU as `evaluate.Metric`s. They need no network."""

from collections.abc import Mapping, Sequence
from typing import Any

import evaluate
from datasets import Features, Value

from hf_zeroshot.errors import UsageError
from hf_zeroshot.evaluation.on_target import LanguageJudge
from hf_zeroshot.evaluation.scores import mutual_bleu

__all__ = ["OnTargetRate", "PairwiseBleu"]


class OnTargetRate(evaluate.Metric):
    """`compute(predictions=..., language="fr")`: the share of predictions in that language, from 0 to 100.

    `source` names the language translated from. `training_text`, {language: sentences}, fits an identifier for
    languages that langdetect lacks.
    """

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(self.__doc__, citation="", features=Features({"predictions": Value("string")}))

    def _compute(
        self,
        predictions: list[str],
        language: str,
        source: str = "en",
        training_text: Mapping[str, Sequence[str]] | None = None,
    ) -> dict[str, Any]:
        scores = LanguageJudge(lambda: training_text or {}).judge(predictions, [], (source, language))
        if scores["identifier"] is None:
            raise UsageError(
                f"langdetect does not know '{language}'. Pass training_text with it and the other languages."
            )
        return {key: scores[key] for key in ("on_target", "off_target", "identifier")}


class PairwiseBleu(evaluate.Metric):
    """`compute(predictions=..., references=..., language="fr")`: how alike two translations of the same text are."""

    def _info(self) -> evaluate.MetricInfo:
        features = Features({"predictions": Value("string"), "references": Value("string")})
        return evaluate.MetricInfo(self.__doc__, citation="", features=features)

    def _compute(self, predictions: list[str], references: list[str], language: str = "en") -> dict[str, float]:
        return {"pairwise_bleu": mutual_bleu(predictions, references, language)}
