"""Finds text that was prepared for another toolkit: cut into subwords, tokenised or lower-cased."""

import logging
import re
from collections.abc import Mapping, Sequence

from hf_zeroshot.data.verification.sample import SampledText
from hf_zeroshot.text.identification import identify_language

logger = logging.getLogger(__name__)

SUBWORDS, TOKENISED, LOWER_CASED = "cut into subwords", "tokenised", "lower-cased"
_SUBWORD_MARK = re.compile(r"\w@@ \w|(?:^| )▁\w")
# Only full stops and commas tell, since French puts a space before other marks.
_STOP = re.compile(r"[.,](?: |$)")
_SPACED_STOP = re.compile(r"\w [.,](?: |$)")
_FEWEST_SENTENCES = 8
_FEWEST_WORDS = 3
_IDENTIFIED_SENTENCES = 20

# For each language whose sample is large enough to tell, what was done to its text. Plain text has an empty list.
Preprocessing = Mapping[str, Sequence[str]]


def preprocessing_of(texts: Sequence[SampledText], language: str) -> list[str] | None:
    """Names what was done to one side's text, or returns None if it has too few sentences to tell."""
    sentences = [sampled.text for sampled in texts if sampled.text.count(" ") >= _FEWEST_WORDS - 1]
    if len(sentences) < _FEWEST_SENTENCES:
        return None
    with_stops = list(filter(_STOP.search, sentences))
    cased = [sentence for sentence in sentences if sentence.islower() or sentence != sentence.lower()]
    found = {
        SUBWORDS: sum(bool(_SUBWORD_MARK.search(sentence)) for sentence in sentences) > 0.1 * len(sentences),
        TOKENISED: sum(bool(_SPACED_STOP.search(s)) for s in with_stops) > max(0.7 * len(with_stops), _FEWEST_WORDS),
        # Georgian letters count as small ones, though no sentence starts with a capital.
        LOWER_CASED: sum(s.islower() and s != s.title() for s in cased) > max(0.98 * len(cased), len(sentences) / 2),
    }
    names = [name for name, is_found in found.items() if is_found]
    # Nobody can say how a language that the identifier does not recognise is usually written.
    if (
        names
        and SUBWORDS not in names
        and not identify_language(" ".join(sentences[:_IDENTIFIED_SENTENCES]), [language])
    ):
        return None
    return names


def warn_of_preprocessing(training: Mapping[str, Preprocessing], scored: Mapping[str, Preprocessing]) -> None:
    """Warns once of each corpus that has subword marks, or that is less plain than the text it will meet.

    Args:
        training: The training corpora, by name.
        scored: The validation and test corpora. Where no training text of a language is known, they meet plain text.
    """
    consequences = (
        "A model would learn to write like that, and be scored on plain text.",
        "Plain translations score far too low against such references.",
    )
    for corpora, others, consequence in zip((training, scored), (scored, training), consequences, strict=True):
        for name, sides in corpora.items():
            found = []
            for language, done in sides.items():
                met = [other[language] for other in others.values() if language in other]
                met = met or ([()] if corpora is scored else [])
                if named := [step for step in done if step == SUBWORDS or any(step not in other for other in met)]:
                    found.append(f"the '{language}' text is {' and '.join(named)}")
            if found:
                logger.warning(f"warning: {name}: {', and '.join(found)}. {consequence} Use the original text.")
