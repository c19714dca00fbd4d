"""Which language a sentence is in."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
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
    """The code under which langdetect would report the language."""
    base = base_language(language)
    return "no" if base in ("nb", "nn") else base


@cache
def langdetect_knows(language: str) -> bool:
    """Whether `identify` can ever answer with this language."""
    return comparable(language) in {comparable(profile.name) for profile in _profiles()}


@lru_cache(maxsize=100_000)
def identify(text: str) -> str | None:
    """Seeded langdetect's answer, as a `comparable` code; None for text without letters."""
    detector = _detectors().create()
    detector.append(text)
    try:
        return comparable(detector.detect())
    except LangDetectException:
        return None


class NgramIdentifier:
    """Naive Bayes on character n-grams, for languages that langdetect lacks. It knows only those it was fitted on."""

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


class TokenIdentifier:
    """Naive Bayes on token ids: fast enough to check every sentence that training generates."""

    def __init__(self, sentences: Mapping[str, Sequence[Sequence[int]]], vocab_size: int) -> None:
        self._languages = list(sentences)
        tokens = [np.fromiter((token for ids in each for token in ids), np.int64) for each in sentences.values()]
        rates = np.stack([np.bincount(ids, minlength=vocab_size) / max(len(ids), 1) for ids in tokens], axis=1)
        self._scores = np.log(rates + 1e-6).astype(np.float32)

    def __call__(self, ids: Sequence[int]) -> str:
        return self._languages[self._scores[list(ids)].sum(0).argmax()]
