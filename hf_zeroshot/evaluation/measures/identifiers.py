"""The identifiers behind the on-target rate: langdetect, as in Gu and Feng (2022), and one for what it lacks."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path

from langdetect import DetectorFactory, LangDetectException
from langdetect.detector_factory import PROFILES_DIRECTORY

from hf_zeroshot.languages.codes import base_language


@cache
def _profiles() -> list[Path]:
    # Sorted, since the order of loading would otherwise vary with the file system.
    return sorted(Path(PROFILES_DIRECTORY).iterdir())


@cache
def _detectors() -> DetectorFactory:
    factory = DetectorFactory()
    factory.load_json_profile([profile.read_text(encoding="utf-8") for profile in _profiles()])
    factory.set_seed(0)
    return factory


@cache
def comparable(language: str) -> str:
    """Gives the code under which langdetect would report the language."""
    base = base_language(language)
    return "no" if base in ("nb", "nn") else base


@cache
def langdetect_knows(language: str) -> bool:
    """Says whether `identify` can ever answer with this language."""
    return comparable(language) in {comparable(profile.name) for profile in _profiles()}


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
        self._model.fit(
            [text for each in texts.values() for text in each], [code for code in texts for _ in texts[code]]
        )

    def __call__(self, texts: Sequence[str]) -> list[str | None]:
        guesses = self._model.predict(texts)
        return [str(guess) if any(map(str.isalpha, text)) else None for text, guess in zip(texts, guesses, strict=True)]
