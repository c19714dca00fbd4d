"""The on-target rate, and where the misses went."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TypedDict

from hf_zeroshot.evaluation.measures.identifiers import NgramIdentifier, comparable, identify, langdetect_knows
from hf_zeroshot.evaluation.measures.word_splitting import script_of
from hf_zeroshot.languages.directions import Direction

MISSES = ("english", "source", "other")


class LanguageScores(TypedDict):
    """The fields of a `Row` that say which language the output is in."""

    on_target: float | None
    off_target: dict[str, float] | None
    reference_on_target: float | None
    identifier: str | None


def _langdetect_reads(language: str) -> bool:
    """Says whether langdetect knows the language in this script: the usual one, or either of Chinese's."""
    scripts = {"Hant": "Hans", "Hani": "Hans", "Hang": "Kore"}
    written, usual = (scripts.get(s or "", s) for s in (script_of(language), script_of(comparable(language))))
    return langdetect_knows(language) and written == usual


class LanguageJudge:
    """Finds the language of translations: with langdetect, or else with n-grams fitted on the training text.

    langdetect must know the source's language too, or it would take a Kazakh copy for the Russian that was asked for.
    """

    def __init__(self, training_text: Callable[[], Mapping[str, Sequence[str]]] = dict) -> None:
        self._training_text = training_text

    @cached_property
    def _ngrams(self) -> NgramIdentifier | None:
        texts = {language: sentences for language, sentences in self._training_text().items() if sentences}
        return NgramIdentifier(texts) if len(texts) > 1 else None

    def _identifier(self, direction: Direction) -> str | None:
        if not all(map(_langdetect_reads, direction)) and self._ngrams and direction[1] in self._ngrams.languages:
            return "char-ngram"
        return "langdetect" if _langdetect_reads(direction[1]) else None

    def _places(self, lines: Sequence[str], direction: Direction, identifier: str) -> Counter[str]:
        if identifier == "langdetect":
            found, (source, target) = list(map(identify, lines)), map(comparable, direction)
        else:
            assert self._ngrams is not None
            found, (source, target) = self._ngrams(lines), direction
        places = {source: "source", target: "target"}
        return Counter(
            "other"
            if language is None
            else "english"
            if language != target and comparable(language) == "en"
            else places.get(language, "other")
            for language in found
        )

    def judge(self, lines: Sequence[str], references: Sequence[str], direction: Direction) -> LanguageScores:
        """Gives the percentage of lines in each language, or None where no identifier knows the target."""
        identifier = self._identifier(direction)
        if identifier is None:
            return {"on_target": None, "off_target": None, "reference_on_target": None, "identifier": None}
        places = self._places(lines, direction, identifier)
        ceiling = (
            100 * self._places(references, direction, identifier)["target"] / len(references) if references else None
        )
        return {
            "on_target": 100 * places["target"] / len(lines),
            "off_target": {place: 100 * places[place] / len(lines) for place in MISSES},
            "reference_on_target": ceiling,
            "identifier": identifier,
        }
