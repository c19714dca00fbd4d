"""Hashes that tell whether two sentences are the same, exactly or loosely."""

import re
import unicodedata

import numpy as np
import xxhash

# As in `ファイル(&F)`. Other accelerator marks are punctuation, and go with the rest.
_ADDED_ACCELERATOR = re.compile(r"[(（][&_~][A-Za-z0-9][)）]")


class _WordCharacters(dict[int, str | None]):
    """A table for `str.translate` that folds letters, marks and digits to lower case, and deletes the rest."""

    def __missing__(self, code: int) -> str | None:
        character = chr(code)
        # Turkish pairs I with ı, and İ with i, which lower-cases elsewhere to i and a combining dot.
        folded = character.casefold().replace("ı", "i").replace("\u0307", "")
        self[code] = folded if unicodedata.category(character)[0] in "LMN" else None
        return self[code]


_WORD_CHARACTERS = _WordCharacters()


def bare_text(text: str) -> str:
    """Returns the text without case, punctuation, spacing and accelerator marks: `&Rename...` gives `rename`."""
    if "(" in text or "（" in text:
        text = _ADDED_ACCELERATOR.sub("", text)
    return text.translate(_WORD_CHARACTERS)


def sentence_hash(text: str) -> int:
    """Hashes a sentence whatever its spacing. The empty sentence gives 0. Holdouts depend on it never changing."""
    return xxhash.xxh3_64_intdigest(" ".join(text.split()).encode(errors="replace")) if text else 0


def loose_hash(text: str) -> int:
    """Hashes a sentence's `bare_text`, or the sentence itself if it has only punctuation."""
    bare = bare_text(text)
    return xxhash.xxh3_64_intdigest(bare.encode()) if bare else sentence_hash(text)


def combined_hash(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Hashes ordered pairs, given the hashes of their sides."""
    return first * np.uint64(0x9E3779B97F4A7C15) + second


def among(hashes: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Tells which hashes are in a sorted array, as `np.isin` does but in less memory."""
    if not len(ordered):
        return np.zeros(len(hashes), bool)
    return ordered.take(np.searchsorted(ordered, hashes), mode="clip") == hashes
