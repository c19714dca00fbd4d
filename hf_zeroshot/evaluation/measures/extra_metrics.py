"""The user's own metrics, from `evaluation.extra_metrics`."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial

from hf_zeroshot.evaluation.measures.scores import METRICS, Metric, Texts
from hf_zeroshot.evaluation.measures.significance import SentenceStatistics
from hf_zeroshot.evaluation.records import Row
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.runtime.user_functions import imported

_NAME = re.compile(r"\w[\w.+-]*")


def extra_metrics(functions: Mapping[str, str]) -> list[Metric]:
    """Imports each `fn(sources, outputs, references)`. Its metric is the mean of the sentence scores it returns.

    A function whose attribute `higher_is_better` is False measures errors.
    """
    taken = {*Row.model_fields, *(key for metric in METRICS for key in (metric.name, metric.signature_key))}
    metrics = []
    for name, function in functions.items():
        setting = f"evaluation.extra_metrics.{name}"
        if not _NAME.fullmatch(name):
            raise UsageError(f"{setting}: a metric's name has only letters, digits and _ . + -. Rename it.")
        if name.lower() in taken:
            raise UsageError(f"{setting}: results.json already has '{name.lower()}'. Choose another name.")
        taken.add(name.lower())
        scorer = imported(setting, function)
        higher_is_better = bool(getattr(scorer, "higher_is_better", True))
        metrics.append(
            Metric(name, name, partial(_checked_statistics, setting, scorer), higher_is_better=higher_is_better)
        )
    return metrics


def _checked_statistics(setting: str, function: Callable, texts: Texts) -> SentenceStatistics:
    try:
        returned = function(list(texts.sources), list(texts.outputs), list(texts.references))
    except Exception as error:  # The user's function may raise anything.
        raise UsageError(
            f"{setting} failed ({type(error).__name__}: {error}). It is called as fn(sources, outputs, references). "
            "Correct it, and run `evaluate`."
        ) from error
    wanted = f"{setting} must return a finite number for each of the {len(texts.outputs)} sentences"
    try:
        # These would give their keys or characters, or lose the sentences' order.
        if isinstance(returned, Mapping | set | str | bytes):
            raise TypeError
        scores = list(map(float, returned))
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"{wanted}, and returned {returned!r:.80}.") from None
    if len(scores) != len(texts.outputs):
        raise UsageError(f"{wanted}, and returned {len(scores)}.")
    for line, score in enumerate(scores, 1):
        if not math.isfinite(score):
            raise UsageError(f"{wanted}, and returned {score} for sentence {line}.")
    return SentenceStatistics.of_mean(scores)
