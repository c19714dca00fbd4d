"""BLEU and chrF, exactly as the `sacrebleu` command gives them."""

from collections.abc import Sequence
from typing import Any

from sacrebleu.metrics import BLEU, CHRF

from hf_zeroshot.languages import base_language


def bleu_metric(language: str) -> BLEU:
    return BLEU(tokenize="zh" if base_language(language) in ("zh", "yue") else "13a", force=True)


def _refuse_unequal(first: Sequence[str], second: Sequence[str]) -> None:
    # sacreBLEU would score the shorter of the two without a word.
    if len(first) != len(second):
        raise ValueError(f"Can't score {len(first)} sentences against {len(second)}. They must be equally many.")


def corpus_scores(lines: Sequence[str], references: Sequence[str], language: str) -> dict[str, Any]:
    if not references:
        return dict.fromkeys(("bleu", "chrf", "signature", "chrf_signature"))
    _refuse_unequal(lines, references)
    bleu, chrf = bleu_metric(language), CHRF()
    return {
        "bleu": bleu.corpus_score(lines, [references]).score,
        "chrf": chrf.corpus_score(lines, [references]).score,
        "signature": str(bleu.get_signature()),
        "chrf_signature": str(chrf.get_signature()),
    }


def mutual_bleu(first: Sequence[str], second: Sequence[str], language: str) -> float:
    """The mean of each scored against the other."""
    _refuse_unequal(first, second)
    bleu = bleu_metric(language)
    return (bleu.corpus_score(first, [second]).score + bleu.corpus_score(second, [first]).score) / 2
