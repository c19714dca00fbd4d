"""Finds out what language a text is in: from its file's name, or from the text itself."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hf_zeroshot.languages.codes import parse_code
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.text.identification import can_identify, identify_language, other_language, rank_languages

AUTO = "auto"
_SAMPLE_TEXTS = 50
_QUALIFIERS = r"(?:[-_](?:[A-Z][a-z]{3}|r?[A-Z]{2}|\d{3})){0,2}(?:@[a-z]+)?"
# Nearly any three letters are some language's code, as `app`, `doc` and `run` are. So are a few common names.
_TAG = rf"(?!(?:in|my|to)$)(?:[a-z]{{2}}|q[a-t][a-z]|[a-z]{{3}}(?=_[A-Z][a-z]{{3}})){_QUALIFIERS}"
_SUFFIX = re.compile(rf"\.([a-z]{{2,3}}{_QUALIFIERS})$")
_STEM = re.compile(rf"^({_TAG})$")
_BUNDLE = re.compile(rf"[_-]({_TAG})$")
_ANDROID_FOLDER = re.compile(rf"^values-([a-z]{{2}}{_QUALIFIERS}|b\+[\w+]+)$")


@dataclass(frozen=True)
class Detection:
    """The likeliest language of a text, and its probability. That is 0 where the text gives no evidence."""

    language: str
    probability: float


def language_in_name(path: Path, is_keyed: bool = False) -> str | None:
    """Finds the language in `de.json`, `film.de.srt`, `test.de`, `de/common.json` or `values-de/strings.xml`.

    Args:
        path: The file's.
        is_keyed: Whether it is a localisation file, whose name may end as `messages_de.properties` does.
    """
    folder = path.parent.parent if path.parent.name == "LC_MESSAGES" else path.parent
    found = [
        None if is_keyed else _SUFFIX.search(path.name),
        _SUFFIX.search(path.stem),
        _STEM.search(path.stem),
        _BUNDLE.search(path.stem) if is_keyed else None,
        _STEM.search(folder.name) or _ANDROID_FOLDER.search(folder.name),
    ]
    codes = (parse_code(match[1]) for match in found if match)
    is_likely = re.compile("[a-z]{2}|q[a-t][a-z]").fullmatch
    return next((code.full for code in codes if code and (is_likely(code.base) or code.script)), None)


def main_language(texts: Sequence[str], languages: Sequence[str]) -> Detection:
    """Detects the language of texts that have one, among the model's, from a sample of the longest."""
    unknown = [language for language in languages if not can_identify(language)]
    if len(unknown) == len(languages):
        listed = ", ".join(languages) or "none that it lists"
        raise UsageError(f"This model's languages ({listed}) can't be detected. Name the source language.")
    sample = " ".join(text[:200] for text in sorted(texts, key=len, reverse=True)[:_SAMPLE_TEXTS])
    ranked = rank_languages(sample, languages)
    if not ranked:
        return Detection(languages[0], 0.0)
    # The language that a model was tuned for is often too small for the identifier.
    if len(unknown) == 1 and identify_language(sample, languages) is None:
        return Detection(unknown[0], 0.0)
    return Detection(*ranked[0])


def each_language(texts: Sequence[str], languages: Sequence[str]) -> list[Detection]:
    """Detects each text's language. A short text says little, so it can only get one that the others clearly show."""
    main = main_language(texts, languages)
    others = {other_language(text, main.language, languages) for text in texts}
    shown = [main.language, *(language for language in languages if language in others)]
    if len(shown) == 1:
        return [main] * len(texts)
    rankings = (rank_languages(text, shown) for text in texts)
    return [Detection(*ranked[0]) if ranked else Detection(main.language, 0.0) for ranked in rankings]
