"""What the verifier finds wrong with a corpus, and how the user hears of it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from hf_zeroshot.runtime.errors import UsageError

logger = logging.getLogger(__name__)

OVERRULING = "set verify: false on its entry"


@dataclass(frozen=True)
class Problem:
    """One finding, as sentences that follow the corpus's name."""

    evidence: str
    fix: str
    is_certain: bool  # or else it is a close call


def report(name: str, problems: Sequence[Problem], strict: bool = True) -> None:
    """Stops at a corpus with a certain problem, and gives one warning for a corpus with only close calls.

    Args:
        strict: False to warn of certain problems too, and go on.
    """
    certain = [problem for problem in problems if problem.is_certain]
    shown = certain or problems
    fixes = dict.fromkeys(problem.fix for problem in shown)
    message = " ".join([f"{name}:", *(problem.evidence for problem in shown), *fixes])
    if certain and strict:
        raise UsageError(f"{message} To use it as it is, {OVERRULING}.")
    if certain:
        logger.warning(f"warning: {message} Training would stop here, unless the entry has verify: false.")
    elif problems:
        logger.warning(f"warning: {message}")
