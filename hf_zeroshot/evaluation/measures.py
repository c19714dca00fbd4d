"""Measures translations: against their references, with intervals, and by their language and form of address."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import regex
from langdetect import DetectorFactory
from langdetect.detector_factory import PROFILES_DIRECTORY
from sacrebleu.metrics import BLEU, CHRF

from hf_zeroshot.common.directions import Direction
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.languages import base_language, parse_code
from hf_zeroshot.evaluation.records import AddressCounts, Difference, Row
from hf_zeroshot.recipe.files import imported
from hf_zeroshot.text.address import form_of_address, has_address_rule

# sacreBLEU's tokenisers that find the words of a script. None of these needs a network.
_BY_SCRIPT = {
    **dict.fromkeys(("Hans", "Hant", "Hani"), "zh"),
    **dict.fromkeys(("Jpan", "Hira", "Kana", "Hrkt"), "ja-mecab"),
    **dict.fromkeys(("Kore", "Hang"), "ko-mecab"),
    **dict.fromkeys(("Thai", "Laoo", "Khmr", "Mymr", "Tibt"), "char"),
}
# SA is Unicode's class for the scripts of South East Asia, whose word ends only a dictionary can find.
_UNSPACED = regex.compile(r"[\p{lb=SA}\p{Han}\p{Hiragana}\p{Katakana}\p{Tibetan}\p{Yi}\p{Javanese}\p{Balinese}]")
_LETTER = regex.compile(r"[\p{L}\p{M}]")
_SAMPLED_LINES = 200
# Sorted, since the order of loading would otherwise vary with the file system.
_PROFILES = sorted(Path(PROFILES_DIRECTORY).iterdir())
# langdetect asks whether a trial has converged after its first n-gram, and then after each so many.
_NGRAMS_AT_ONCE = 5

MISSES = ("english", "source", "other")
RESAMPLES = 1000
SIGNIFICANCE = 0.05
# sacreBLEU's, so that intervals and p-values are those of its `--paired-bs`.
_SEED = 12345


def script_of(code: str) -> str | None:
    """Finds the script that a code names, as in `zho_Hant`, or else its language's usual one."""
    return parsed.written_in if (parsed := parse_code(code)) else None


def bleu_tokenizer(language: str, references: Sequence[str]) -> str:
    """Chooses by the code's script. Text without spaces is split into characters, whatever its code."""
    if tokenizer := _BY_SCRIPT.get(script_of(language) or ""):
        return tokenizer
    text = "".join(references[:_SAMPLED_LINES])
    return "char" if 2 * len(_UNSPACED.findall(text)) > len(_LETTER.findall(text)) else "13a"


@dataclass
class SentenceStatistics:
    """A row of counts for each sentence, and the function that turns their sums into the score."""

    counts: np.ndarray
    score_of_totals: Callable[[list], float]
    signature: str | None = None

    @classmethod
    def of_mean(cls, sentence_scores: Sequence[float]) -> "SentenceStatistics":
        """Makes the statistics of a metric that is the mean of its sentences' scores."""
        return cls(np.array([[score, 1.0] for score in sentence_scores]), lambda totals: totals[0] / totals[1])

    @property
    def score(self) -> float:
        return self.score_of_totals(self.counts.sum(0).tolist())

    @property
    def sentence_scores(self) -> list[float]:
        return list(map(self.score_of_totals, self.counts.tolist()))

    @cached_property
    def resampled(self) -> np.ndarray:
        """Scores each bootstrap resample. Sets of one size get the same resamples, so they can be paired."""
        # In blocks, since the product turns the draws into floats.
        totals = np.concatenate([block @ self.counts for block in np.array_split(_draws(len(self.counts)), 20)])
        # A small set has few different resamples.
        score = cache(lambda row: self.score_of_totals(list(row)))
        return np.array([score(tuple(row)) for row in totals.tolist()])


@lru_cache(maxsize=4)
def _draws(size: int) -> np.ndarray:
    """Counts how often each resample draws each sentence."""
    draw = np.random.default_rng(_SEED).integers
    return np.stack([np.bincount(draw(size, size=size), minlength=size).astype(np.uint8) for _ in range(RESAMPLES)])


def half_interval(resampled: np.ndarray) -> float:
    """Gives half the width of the 95% interval."""
    low, high = np.percentile(resampled, [2.5, 97.5])
    return float(high - low) / 2


def paired_difference(pairs: Sequence[tuple[SentenceStatistics, SentenceStatistics]]) -> Difference:
    """Compares two systems by their mean score over test sets, each pair holding both systems' statistics on one.

    The p-value is sacreBLEU's, except for two equal scores, which sacreBLEU calls significantly different.
    """
    first, second = np.mean([[ours.score, theirs.score] for ours, theirs in pairs], axis=0).tolist()
    gaps = np.mean([ours.resampled - theirs.resampled for ours, theirs in pairs], axis=0)
    low, high = np.percentile(gaps, [2.5, 97.5]).tolist()
    as_large = int(np.sum(np.abs(gaps) - np.abs(gaps).mean() > abs(first - second)))
    p_value = 1.0 if abs(first - second) < 1e-12 else (as_large + 1) / (RESAMPLES + 1)
    return Difference(first=first, second=second, low=low, high=high, p_value=p_value)


@dataclass(frozen=True)
class Metric:
    """Describes one measure to the tables, the report, the card and `compare`."""

    name: str  # its key in `results.json` and in the validation logs
    label: str
    digits: int = 1
    higher_is_better: bool = True


METRICS = (Metric("bleu", "BLEU"), Metric("chrf", "chrF"), Metric("chrf++", "chrF++"))
# The first leads the tables. The second decides verdicts: it needs no word boundaries, and suits short text too.
HEADLINE, BY_CHARACTER = METRICS[:2]
SIGNATURE_KEYS = {"bleu": "signature", "chrf": "chrf_signature", "chrf++": "chrf++_signature"}


def measure(name: str, outputs: Sequence[str], references: Sequence[str], language: str) -> SentenceStatistics | None:
    """Measures each sentence by one of `METRICS`. Returns None without references, or where it says nothing of them."""
    return _measured(name, tuple(outputs), tuple(references), language) if references else None


# The scores, the verdict and the report all ask for the same statistics.
@lru_cache(maxsize=512)
def _measured(name: str, outputs: Sequence[str], references: Sequence[str], language: str) -> SentenceStatistics | None:
    # sacreBLEU would score the shorter of the two without a word.
    if len(outputs) != len(references):
        raise ValueError(f"Can't score {len(outputs)} sentences against {len(references)}. They must be equally many.")
    scorer: BLEU | CHRF = CHRF(word_order=2 if name == "chrf++" else 0)
    if name == "bleu":
        scorer = BLEU(tokenize=bleu_tokenizer(language, references), force=True)
        # Without one 4-gram to match, as in a glossary, a perfect translation would get 0.
        if all(len(scorer.tokenizer(line).split()) < scorer.max_ngram_order for line in references):
            return None
    # sacreBLEU's own bootstrap uses these two private methods. Its public ones hide the sentences' counts.
    counts = np.array(scorer._extract_corpus_statistics(outputs, [references]), np.float64)
    signature = str(scorer.get_signature())
    return SentenceStatistics(counts, lambda totals: scorer._compute_score_from_stats(totals).score, signature)


def shuffled(lines: Sequence[str]) -> list[str]:
    """Moves the lines along one seeded cycle, so that none keeps its place."""
    order = np.random.default_rng(_SEED).permutation(len(lines)).tolist()
    other = dict(zip(order, order[1:] + order[:1], strict=True))
    return [lines[other[place]] for place in range(len(lines))]


def corpus_score(metric: Metric, lines: Sequence[str], references: Sequence[str], language: str) -> float | None:
    statistics = measure(metric.name, lines, references, language)
    return statistics.score if statistics else None


def corpus_scores(lines: Sequence[str], references: Sequence[str], language: str) -> dict[str, Any]:
    """Gives each metric's score and signature, under their keys in `results.json`."""
    scores: dict[str, Any] = {}
    for name, signature_key in SIGNATURE_KEYS.items():
        statistics = measure(name, lines, references, language)
        scores[name], scores[signature_key] = (statistics.score, statistics.signature) if statistics else (None, None)
    return scores


def mutual_bleu(first: Sequence[str], second: Sequence[str], language: str) -> float | None:
    """Averages the BLEU of each text against the other. A text too short for BLEU counts as 0, unless both are."""
    scores = [corpus_score(HEADLINE, first, second, language), corpus_score(HEADLINE, second, first, language)]
    return None if scores == [None, None] else sum(score or 0.0 for score in scores) / 2


@cache
def _detectors() -> DetectorFactory:
    factory = DetectorFactory()
    factory.load_json_profile([profile.read_text(encoding="utf-8") for profile in _PROFILES])
    return factory


@cache
def comparable(language: str) -> str:
    """Gives the code under which langdetect would report the language."""
    base = base_language(language)
    return "no" if base in ("nb", "nn") else base


@lru_cache(maxsize=100_000)
def identify(text: str) -> str | None:
    """Gives langdetect's answer under the seed 0, as a `comparable` code, or None for text without letters.

    Its own loop would take most of the time of scoring. This one draws the same n-grams, multiplies in NumPy, and
    leaves out the trials that can no longer change the answer.
    """
    detector, generator = _detectors().create(), random.Random(0)
    detector.append(text)
    detector.cleaning_text()
    frequencies = np.array([detector.word_lang_prob_map[ngram] for ngram in detector._extract_ngrams()])
    if not len(frequencies):
        return None
    rows, votes = range(len(frequencies)), np.zeros(len(detector.langlist))
    for trials_left in reversed(range(detector.n_trial)):
        smoothed = frequencies + (detector.alpha + generator.gauss(0, 1) * detector.ALPHA_WIDTH) / detector.BASE_FREQ
        chances = np.ones(len(votes))
        for count in [1] + [_NGRAMS_AT_ONCE] * (detector.ITERATION_LIMIT // _NGRAMS_AT_ONCE):
            for _ in range(count):
                chances *= smoothed[generator.choice(rows)]
            chances /= chances.sum()
            if chances[chances.argmax()] > detector.CONV_THRESHOLD:
                break
        votes += chances
        second, first = np.sort(votes)[-2:]
        if first - second > trials_left:
            break
    is_known = first / detector.n_trial > detector.PROB_THRESHOLD
    return comparable(detector.langlist[votes.argmax()] if is_known else detector.UNKNOWN_LANG)


class NgramIdentifier:
    """Tells apart the languages that it was fitted on, by naive Bayes on character n-grams."""

    def __init__(self, texts: Mapping[str, Sequence[str]]) -> None:
        from sklearn.feature_extraction.text import HashingVectorizer
        from sklearn.naive_bayes import MultinomialNB
        from sklearn.pipeline import make_pipeline

        self.languages = list(texts)
        features = HashingVectorizer(
            analyzer="char_wb", ngram_range=(1, 4), n_features=2**18, alternate_sign=False, norm=None
        )
        self._model = make_pipeline(features, MultinomialNB(alpha=0.05, fit_prior=False))
        sentences = [text for each in texts.values() for text in each]
        self._model.fit(sentences, [code for code in texts for _ in texts[code]])

    def __call__(self, texts: Sequence[str]) -> list[str | None]:
        guesses = self._model.predict(texts)
        return [str(guess) if any(map(str.isalpha, text)) else None for text, guess in zip(texts, guesses, strict=True)]


@cache
def _langdetect_reads(language: str) -> bool:
    """Says whether langdetect knows the language in this script: the usual one, or either of Chinese's."""
    scripts = {"Hant": "Hans", "Hani": "Hans", "Hang": "Kore"}
    written, usual = (scripts.get(s or "", s) for s in (script_of(language), script_of(comparable(language))))
    return written == usual and comparable(language) in {comparable(profile.name) for profile in _PROFILES}


class LanguageJudge:
    """Finds the language of translations with langdetect, as Gu and Feng do, or with n-grams of the training text.

    langdetect must know the source's language too, or it would take a Kazakh copy for the Russian that was asked for.
    """

    def __init__(self, training_text: Callable[[], Mapping[str, Sequence[str]]] = dict) -> None:
        self._training_text = training_text

    @cached_property
    def _ngrams(self) -> NgramIdentifier | None:
        texts = {language: sentences for language, sentences in self._training_text().items() if sentences}
        return NgramIdentifier(texts) if len(texts) > 1 else None

    def judge(self, lines: Sequence[str], references: Sequence[str], direction: Direction) -> dict[str, Any]:
        """Gives a `Row`'s percentages of lines in each language, which are None if no identifier knows the target."""
        if not all(map(_langdetect_reads, direction)) and self._ngrams and direction[1] in self._ngrams.languages:
            name, found = "char-ngram", self._ngrams([*lines, *references])
            source, target = direction
        elif _langdetect_reads(direction[1]):
            name, found = "langdetect", list(map(identify, [*lines, *references]))
            source, target = map(comparable, direction)
        else:
            return dict.fromkeys(("on_target", "off_target", "reference_on_target", "identifier"))
        english = {language: "english" for language in found if language and comparable(language) == "en"}
        place_of = {source: "source", **english, target: "target"}
        places = [place_of.get(language or "", "other") for language in found]
        written, accepted = places[: len(lines)], places[len(lines) :].count("target")
        return {
            "on_target": 100 * written.count("target") / len(lines),
            "off_target": {place: 100 * written.count(place) / len(lines) for place in MISSES},
            "reference_on_target": 100 * accepted / len(references) if references else None,
            "identifier": name,
        }


def count_address(
    sources: Sequence[str], outputs: Sequence[str], references: Sequence[str], direction: Direction
) -> AddressCounts | None:
    """Counts the outputs that keep or switch the form of address, of the pairs whose two sides show the same one."""
    if not all(map(has_address_rule, direction)):
        return None
    forms = [
        (wanted, form_of_address(output, direction[1], known_to_address=True))
        for source, output, reference in zip(sources, outputs, references, strict=False)
        if (wanted := form_of_address(source, direction[0])) and wanted == form_of_address(reference, direction[1])
    ]
    if not forms:
        return None
    return AddressCounts(
        pairs=len(forms),
        polite_pairs=sum(wanted == "formal" for wanted, _ in forms),
        kept=sum(wanted == written for wanted, written in forms),
        switched=sum(written not in (wanted, None) for wanted, written in forms),
    )


def share_kept(counts: Sequence[AddressCounts | None]) -> float | None:
    """Gives the percentage kept of all the pairs together, since one direction may have only a few."""
    pairs = sum(count.pairs for count in counts if count)
    return 100 * sum(count.kept for count in counts if count) / pairs if pairs else None


class ExtraMetric:
    """Imports a user's `fn(sources, outputs, references)`, which scores each sentence, and checks what it returns."""

    def __init__(self, name: str, function: str) -> None:
        self.name, self._setting = name, f"evaluation.extra_metrics.{name}"
        if not regex.fullmatch(r"\w[\w.+-]*", name):
            raise UsageError(f"{self._setting}: a metric's name has only letters, digits and _ . + -. Rename it.")
        if name.lower() in {*Row.model_fields, *SIGNATURE_KEYS, *SIGNATURE_KEYS.values()}:
            raise UsageError(f"{self._setting}: results.json already has '{name.lower()}'. Choose another name.")
        self._function = imported(self._setting, function)
        self.higher_is_better = getattr(self._function, "higher_is_better", True)

    def __call__(self, sources: Sequence[str], outputs: Sequence[str], references: Sequence[str]) -> list[float]:
        try:
            returned = self._function(list(sources), list(outputs), list(references))
        except Exception as error:  # The user's function may raise anything.
            raise UsageError(
                f"{self._setting} failed ({type(error).__name__}: {error}). It is called as "
                "fn(sources, outputs, references). Correct it, and run `evaluate`."
            ) from error
        # A mapping, a set or text would give its keys or characters, or lose the sentences' order.
        with suppress(TypeError, ValueError, RuntimeError):
            scores = [] if isinstance(returned, Mapping | set | str | bytes) else list(map(float, returned))
            if len(scores) == len(outputs) and all(map(math.isfinite, scores)):
                return scores
        raise UsageError(
            f"{self._setting} must return a list with a finite number for each of the {len(outputs)} sentences, "
            f"and returned {returned!r:.80}."
        )
