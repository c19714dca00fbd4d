"""Measures translations: against their references, with intervals, and by their language and form of address."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import regex
from langdetect import DetectorFactory, LangDetectException
from langdetect.detector_factory import PROFILES_DIRECTORY
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.metrics.base import Metric as SacrebleuMetric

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

MISSES = ("english", "source", "other")
RESAMPLES = 1000
SIGNIFICANCE = 0.05
# sacreBLEU's, so that intervals and p-values are those of its `--paired-bs`.
_SEED = 12345
_BLOCK = 50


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
        totals = np.concatenate([block @ self.counts for block in _draws(len(self.counts))])
        # A small set has few different resamples.
        score = cache(lambda row: self.score_of_totals(list(row)))
        return np.array([score(tuple(row)) for row in totals.tolist()])


@lru_cache(maxsize=4)
def _draws(size: int) -> list[np.ndarray]:
    """Counts how often each resample draws each sentence, in blocks that are small enough to multiply as floats."""
    generator = np.random.default_rng(_SEED)
    draws = [
        np.bincount(generator.integers(size, size=size), minlength=size).astype(np.uint8) for _ in range(RESAMPLES)
    ]
    return [np.stack(draws[start : start + _BLOCK]) for start in range(0, RESAMPLES, _BLOCK)]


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


def paired_bootstrap(baseline: SentenceStatistics, system: SentenceStatistics) -> float:
    """Gives the p-value of the difference between two systems on one test set."""
    return paired_difference([(system, baseline)]).p_value


def compare_shares(baseline: SentenceStatistics, system: SentenceStatistics) -> float:
    """Gives Fisher's p-value for two percentages, of which we know how many sentences count but not which."""
    from scipy.stats import fisher_exact

    hits = [side.counts[:, 0] > 0 for side in (baseline, system)]
    return float(fisher_exact([[side.sum(), (~side).sum()] for side in hits]).pvalue)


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


# Measures each sentence, or returns None where the metric says nothing about these texts.
Scorer = Callable[[Texts], SentenceStatistics | None]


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
    hashable = Texts(tuple(texts.outputs), tuple(texts.references), texts.language, tuple(texts.sources))
    return _scored(metric.scorer, hashable)


# The scores, the verdict and the report all ask for the same statistics.
@lru_cache(maxsize=512)
def _scored(scorer: Scorer, texts: Texts) -> SentenceStatistics | None:
    return scorer(texts)


def floors(texts: Texts) -> tuple[SentenceStatistics | None, SentenceStatistics | None]:
    """Measures the chrF that takes no translating: of the sources, and of the outputs against other references.

    The first comes from names, placeholders and related words. The second comes from the language's common words.
    """
    order = np.random.default_rng(_SEED).permutation(len(texts.references)).tolist()
    # One cycle through all the lines, so that none keeps its own reference.
    other = dict(zip(order, order[1:] + order[:1], strict=True))
    shuffled = [texts.references[other[line]] for line in range(len(order))]
    copying = measure(BY_CHARACTER, replace(texts, outputs=texts.sources)) if texts.sources else None
    return copying, measure(BY_CHARACTER, replace(texts, references=shuffled))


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


@cache
def _detectors() -> DetectorFactory:
    factory = DetectorFactory()
    factory.load_json_profile([profile.read_text(encoding="utf-8") for profile in _PROFILES])
    factory.set_seed(0)
    return factory


@cache
def comparable(language: str) -> str:
    """Gives the code under which langdetect would report the language."""
    base = base_language(language)
    return "no" if base in ("nb", "nn") else base


@lru_cache(maxsize=100_000)
def identify(text: str) -> str | None:
    """Gives seeded langdetect's answer, as a `comparable` code, or None for text without letters."""
    detector = _detectors().create()
    detector.append(text)
    try:
        return comparable(detector.detect())
    except LangDetectException:
        return None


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
        places = {language: "english" for language in found if language and comparable(language) == "en"}
        places = {source: "source", **places, target: "target"}
        return Counter(places.get(language or "", "other") for language in found)

    def judge(self, lines: Sequence[str], references: Sequence[str], direction: Direction) -> dict[str, Any]:
        """Gives a `Row`'s percentages of lines in each language, which are None if no identifier knows the target."""
        identifier = self._identifier(direction)
        if identifier is None:
            return {"on_target": None, "off_target": None, "reference_on_target": None, "identifier": None}
        places = self._places(lines, direction, identifier)
        accepted = self._places(references, direction, identifier)["target"] if references else 0
        return {
            "on_target": 100 * places["target"] / len(lines),
            "off_target": {place: 100 * places[place] / len(lines) for place in MISSES},
            "reference_on_target": 100 * accepted / len(references) if references else None,
            "identifier": identifier,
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


def extra_metrics(functions: Mapping[str, str]) -> list[Metric]:
    """Imports each `fn(sources, outputs, references)`. Its metric is the mean of the sentence scores it returns.

    A function whose attribute `higher_is_better` is False measures errors.
    """
    taken = {*Row.model_fields, *(key for metric in METRICS for key in (metric.name, metric.signature_key))}
    metrics = []
    for name, function in functions.items():
        setting = f"evaluation.extra_metrics.{name}"
        if not regex.fullmatch(r"\w[\w.+-]*", name):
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
