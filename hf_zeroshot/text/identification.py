"""Tells which language a text is in, with py3langid's naive Bayes model of byte n-grams.

A plain classifier names a language for anything, names and nonsense too. This one also measures how much more the
text looks like a language than like languages in general, and so can say that it does not know.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.text.language_data import ngram_arrays, plain_code

AUTO = "auto"
# The fit of real sentences is about 2.3, and that of made-up words is under 1.
_LEAST_FIT = 1.1
_LEAST_LEAD = 7.0
# Among 139 languages one fits by chance more often, so a language that nobody expects needs more evidence.
_LEAST_UNEXPECTED_FIT = 1.8
_LEAST_UNEXPECTED_LEAD = 16.0
_LEAST_FOREIGN_LEAD = 12.0
_MOST_CHARACTERS = 2000
_SAMPLE_TEXTS = 50
_NO_LANGUAGE = "zxx"
_OTHER_LABELS = {"nb": "no", "fil": "tl", "gn": "gug", "ki": "kik", "ff": "fuv", "kok": "gom", "bik": "bcl"}
# A sentence is too short to tell the members of a group apart.
_ALIKE = (
    *({"bs", "hr", "sr"}, {"id", "ms"}, {"no", "nn"}, {"zh", "wuu", "yue"}, {"ar", "ary", "arz"}),
    *({"xh", "zu"}, {"es", "ext", "an"}, {"en", "pcm"}, {"he", "hbo"}, {"el", "grc"}, {"lv", "ltg"}),
)


class _NgramModel:
    """Holds py3langid's automaton, which finds n-grams, and each n-gram's evidence for each language."""

    def __init__(self) -> None:
        arrays = ngram_arrays()
        self.labels: list[str] = arrays["classes"].tolist()
        self._moves = arrays["nextmove"].data
        self._rows = (arrays["nextmove_row"].astype(np.int64) << 8).tolist()
        self._ngrams = arrays["out_feat"].tolist()
        self._log_rates = arrays["ptc"]
        # Each n-gram's rate in languages in general, worked out when it is first met.
        self._usual = np.zeros(len(self._log_rates), np.float32)
        self.columns: dict[str, list[int]] = {}
        for column, label in enumerate(self.labels):
            self.columns.setdefault(label, []).append(column)

    def score(self, text: str) -> tuple[np.ndarray, float]:
        """Gives the text's log-likelihood in each language over that in all of them, and its n-grams' total weight."""
        state, moves, rows, ngrams = 0, self._moves, self._rows, self._ngrams
        counts = Counter([ngrams[state := moves[rows[state] + byte]] for byte in text.encode(errors="ignore")])
        del counts[-1]
        weights = np.log1p(np.fromiter(counts.values(), np.float32))
        found = np.fromiter(counts, np.intp)
        rates, usual = self._log_rates[found].astype(np.float32), self._usual[found]
        if not usual.all():
            new = usual == 0
            self._usual[found[new]] = usual[new] = np.log(np.exp(rates[new]).mean(1))
        return weights @ rates - weights @ usual, float(weights.sum())


@cache
def _model() -> _NgramModel:
    """Loads the model once for the process."""
    return _NgramModel()


@cache
def _label(language: str) -> str:
    code = plain_code(language)
    return _OTHER_LABELS.get(code, code)


def can_identify(language: str) -> bool:
    """Tells whether the model knows the language, in the script that its code names."""
    # Codes for private use, which the demo has, need not wait for the model.
    return not "qaa" <= language[:3] <= "qtz" and _label(language) in _model().columns


def are_alike(first: str, second: str) -> bool:
    """Tells whether two codes name one language, or two that a sentence does not tell apart."""
    labels = {_label(first), _label(second)}
    return len(labels) == 1 or any(labels <= group for group in _ALIKE)


@dataclass(frozen=True)
class Evidence:
    """What a text's n-grams say about its language. Its methods take only languages that `can_identify` accepts."""

    scores: np.ndarray
    weight: float

    def score(self, language: str) -> float:
        """Gives the log-likelihood ratio of the language to languages in general."""
        return float(max(self.scores[column] for column in _model().columns[_label(language)]))

    def fits(self, language: str, least: float = _LEAST_FIT) -> bool:
        """Tells whether the text looks like real text in the language, whatever else it looks like."""
        return self.score(language) > least * self.weight

    def favours(self, language: str, over: str) -> bool:
        """Tells whether the text is clearly in `language` and not in `over`."""
        return self.fits(language) and self.score(language) - self.score(over) > _LEAST_LEAD


@lru_cache(maxsize=1024)
def evidence_of(text: str) -> Evidence:
    """Scores the start of a text in every language."""
    text = unicodedata.normalize("NFC", text[:_MOST_CHARACTERS])
    return Evidence(*_model().score(f" {text.lower() if text.isupper() else text} "))


def rank_languages(text: str, languages: Iterable[str]) -> list[tuple[str, float]]:
    """Gives each of the languages that the model knows with its probability, the likeliest first.

    This always guesses, which suits text that must be in one of the languages. Text without letters gives no guess.
    """
    known = [language for language in dict.fromkeys(languages) if can_identify(language)]
    if not known or not any(map(str.isalpha, text)):
        return []
    evidence = evidence_of(text)
    # N-grams overlap, so naive Bayes alone is far too sure.
    scores = np.array([evidence.score(language) for language in known]) / max(1.0, evidence.weight) ** 0.5
    odds = np.exp(scores - scores.max())
    return sorted(zip(known, (odds / odds.sum()).tolist(), strict=True), key=lambda guess: -guess[1])


def identify_language(text: str, languages: Iterable[str]) -> str | None:
    """Gives the likeliest of the languages, spelt as given, or None if the text does not look like that one either."""
    ranked = rank_languages(text, languages)
    return ranked[0][0] if ranked and evidence_of(text).fits(ranked[0][0]) else None


def other_language(text: str, expected: str, languages: Iterable[str] = ()) -> str | None:
    """Names the language that a text is clearly in, if that is not the expected one.

    It gives None in every doubtful case: very short text, made-up words, or an expected language that the model
    does not know.

    Args:
        text: A sentence or more.
        expected: The language that it should be in.
        languages: Those that it could easily be in instead. Any other is named only on stronger evidence.
    """
    if not can_identify(expected):
        return None
    evidence = evidence_of(text)
    best = _model().labels[evidence.scores.argmax()]
    lead = float(evidence.scores.max()) - evidence.score(expected)
    if lead <= _LEAST_LEAD:
        return None
    rivals = [language for language in languages if can_identify(language) and not are_alike(language, expected)]
    if rivals and evidence.favours(rival := max(rivals, key=evidence.score), over=expected):
        return rival
    is_clear = lead > _LEAST_UNEXPECTED_LEAD and evidence.fits(best, _LEAST_UNEXPECTED_FIT)
    return best if is_clear and best != _NO_LANGUAGE and not are_alike(best, expected) else None


def likelier_language(text: str, guess: str) -> str | None:
    """Names the language that contradicts a guess. A wrong guess is mostly about English, so that needs few words."""
    if not can_identify(guess):
        return "en" if other_language(text, _NO_LANGUAGE) == "en" else None
    other = other_language(text, guess, ["en"]) or identify_language(text, [guess, "en"])
    return None if other == guess else other


@dataclass(frozen=True)
class Detection:
    """The likeliest language of a text, and its probability. That is 0 where the text gives no evidence."""

    language: str
    probability: float


def main_language(texts: Sequence[str], languages: Sequence[str]) -> Detection:
    """Detects the language of texts that have one, from a sample of the longest.

    It is one of the model's `languages`, unless the texts are clearly in another. A caller must look for that case.
    """
    unknown = [language for language in languages if not can_identify(language)]
    if len(unknown) == len(languages):
        listed = ", ".join(languages) or "none that it lists"
        raise UsageError(f"This model's languages ({listed}) can't be detected. Name the source language.")
    sample = " ".join(text[:200] for text in sorted(texts, key=len, reverse=True)[:_SAMPLE_TEXTS])
    detection = _detected(sample, languages)
    if detection is None:
        return Detection(languages[0], 0.0)
    least_fit = _LEAST_FIT if detection.language in languages else _LEAST_UNEXPECTED_FIT
    # The language that a model was tuned for is often too small for the identifier.
    if len(unknown) == 1 and not evidence_of(sample).fits(detection.language, least_fit):
        return Detection(unknown[0], 0.0)
    return detection


def each_language(texts: Sequence[str], languages: Sequence[str]) -> list[Detection]:
    """Detects each text's language. A short text says little, so it can only get one that the others clearly show."""
    main = main_language(texts, languages)
    others = [other_language(text, main.language, languages) for text in texts]
    if len(texts) == 1 or not any(others):
        return [main] * len(texts)
    shown = [main.language, *(language for language in languages if language in others)]
    return [_detected(text, shown, languages) or Detection(main.language, 0.0) for text in texts]


def _detected(text: str, likely: Sequence[str], known: Sequence[str] = ()) -> Detection | None:
    """Chooses the best of the `likely` languages, or one that fits far better and is none of those or of `known`."""
    ranked = rank_languages(text, likely)
    if not ranked:
        return None
    evidence, best = evidence_of(text), ranked[0][0]
    labels = (_model().labels[column] for column in np.argsort(-evidence.scores))
    ours = [*likely, *known, _NO_LANGUAGE]
    stranger = next((label for label in labels if not any(are_alike(label, language) for language in ours)), best)
    lead = evidence.score(stranger) - evidence.score(best)
    is_foreign = evidence.fits(stranger) and lead > _LEAST_FOREIGN_LEAD
    chosen = stranger if is_foreign else best
    return Detection(chosen, dict(rank_languages(text, [*likely, stranger]))[chosen])
