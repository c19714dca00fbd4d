"""Holds the one list of repairs and filters that every pair goes through: a recipe's, a script's or a synthetic one."""

import html.entities
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice, pairwise
from typing import NamedTuple

import ftfy
import numpy as np
import xxhash

from hf_zeroshot.common.directions import Direction
from hf_zeroshot.common.languages import base_language
from hf_zeroshot.common.sources import sentence_of
from hf_zeroshot.recipe.schema import Filters
from hf_zeroshot.text.address import form_of_address
from hf_zeroshot.text.checks import length_in_letters
from hf_zeroshot.text.identification import other_language
from hf_zeroshot.text.segments import sentence_extents

NO_HASHES = np.zeros(0, np.uint64)
# As in `ファイル(&F)`. Other accelerator marks are punctuation, and go with the rest.
_ADDED_ACCELERATOR = re.compile(r"[(（][&_~][A-Za-z0-9][)）]")
_ENTITY = re.compile(r"&(#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6}|[A-Za-z][A-Za-z0-9]{1,30});")
_TAG = re.compile(r"</?[A-Za-z][\w:.-]{0,40}(?:\s[^<>]{0,500})?/?>")
_MOST_ESCAPINGS = 4
_WRAPPED = re.compile(r"<([A-Za-z][\w:.-]{0,40})(?:\s[^<>]{0,500})?>((?:(?!</\1>).)*+)</\1>", re.IGNORECASE)
_ALL_WRAPPED = re.compile(rf"(?:{_WRAPPED.pattern}\s*)+", re.IGNORECASE)
_NEARLY_EVERY, _FEWEST_WRAPPED, JUDGED_ROWS = 0.9, 3, 1000
# ftfy registers the sloppy codecs, which decode every byte.
_MISTAKEN_FOR = ("latin-1", "sloppy-windows-1252", "sloppy-windows-1251", "sloppy-windows-1250", "macroman", "cp437")
# In Bible corpora, it stands for a verse whose text is part of the verse before.
MERGED_VERSE = "<range>"
_FILLER_WORDS = frozenset([MERGED_VERSE, "translator-credits", "translator_credits", "#N/A"])
_FILLER_SIGNS = re.compile(r"[-–—]|[-–—?@*_#]{2,}")
# Added to both lengths, since the ratio of two short strings says little.
_LENGTH_SLACK = 10
_COMPARED_FIRST = 8
# The reasons for dropping a pair that other modules ask about. The last three depend on more than the pair itself.
EMPTY, FILLER, HELD_OUT = "empty", "filler", "held_out"
TOO_LONG, UNWRITABLE, DUPLICATE = "too_long", "unknown_character", "duplicate"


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


def loose_hashes(texts: Iterable[str]) -> np.ndarray:
    """Returns each text's `loose_hash`."""
    return np.fromiter(map(loose_hash, texts), np.uint64)


def combined_hash(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Hashes ordered pairs, given the hashes of their sides."""
    return first * np.uint64(0x9E3779B97F4A7C15) + second


def distinct_hashes(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Sorts the hashes of several arrays into one, without repeats and without that of the empty sentence."""
    hashes = np.unique(np.concatenate([NO_HASHES, *arrays]))
    return hashes[hashes != 0]


def among(hashes: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Tells which hashes are in a sorted array, as `np.isin` does but in less memory."""
    if not len(ordered):
        return np.zeros(len(hashes), bool)
    return ordered.take(np.searchsorted(ordered, hashes), mode="clip") == hashes


class Repair(NamedTuple):
    """Rewrites the translations of one sentence together, so that they stay alike."""

    trigger: str  # a pattern, valid in both `re` and Arrow, that any text to be repaired has
    repaired: Callable[[Sequence[str]], list[str]]


def _without_entities(texts: Sequence[str]) -> list[str]:
    """Undoes entities that only escape the text, as in `L&apos;eau`. In a row with tags they are markup, and stay."""
    for _ in range(_MOST_ESCAPINGS):
        if any("&" in text for text in texts) and not any(map(_TAG.search, texts)):
            texts = [_ENTITY.sub(_character, text) for text in texts]
    return list(texts)


def _character(entity: re.Match[str]) -> str:
    # `html.unescape` alone would also find `&copy` in `&copyright;`.
    is_known = entity[1].startswith("#") or f"{entity[1]};" in html.entities.html5
    return html.unescape(entity[0]) if is_known else entity[0]


def _two_bytes_misread(encoding: str) -> str:
    """Returns a pattern for the first two bytes of a UTF-8 character, as this encoding shows them."""
    first, second = (bytes(values).decode(encoding) for values in (range(0xC2, 0xF5), range(0x80, 0xC0)))
    return f"[{first}][{second}]"


# The second byte of `à` is a no-break space, which often became a plain one or was stripped.
_MOJIBAKE = "|".join([*map(_two_bytes_misread, _MISTAKEN_FOR), "[ÂÃ] "])
_REPAIRS = {
    "entities": Repair("&#?[0-9A-Za-z]{1,31};", _without_entities),
    "mojibake": Repair(_MOJIBAKE, lambda texts: list(map(ftfy.fix_encoding, texts))),
    "byte_order_mark": Repair("\ufeff", lambda texts: [text.replace("\ufeff", "") for text in texts]),
}


def _wrapping_depth(texts: Sequence[str]) -> int:
    """Counts the elements, one inside another, that enclose nearly every line, as `<s id="1">…</s>` does."""
    filled = [text for text in texts if _TAG.sub("", text).strip()]
    inside = [_unwrapped(text, 1) for text in filled if _ALL_WRAPPED.fullmatch(text)]
    is_wrapped = len(inside) >= max(_FEWEST_WRAPPED, _NEARLY_EVERY * len(filled))
    return 1 + _wrapping_depth(inside) if is_wrapped else 0


def _unwrapped(text: str, depth: int) -> str:
    for _ in range(depth):
        if not _TAG.sub("", text).strip():
            return ""
        if _ALL_WRAPPED.fullmatch(text):
            text = " ".join(inside.strip() for _, inside in _WRAPPED.findall(text))
    return text


@dataclass(frozen=True, slots=True)
class TextPair:
    """A sentence and its translation, with their two languages."""

    source: str
    target: str
    direction: Direction


def _has_filler(pair: TextPair) -> bool:
    """Tells whether something stands in for a missing translation, such as `<range>` or `???`."""
    if pair.source in _FILLER_WORDS or pair.target in _FILLER_WORDS:
        return True
    is_signs = _FILLER_SIGNS.fullmatch(pair.source) or _FILLER_SIGNS.fullmatch(pair.target)
    return bool(is_signs) and any(map(str.isalpha, pair.source + pair.target))


def _differs_in_length(pair: TextPair, most: float) -> bool:
    first, second = length_in_letters(pair.source) + _LENGTH_SLACK, length_in_letters(pair.target) + _LENGTH_SLACK
    return first > most * second or second > most * first


def _is_untranslated(pair: TextPair) -> bool:
    """Tells whether the sides have the same words. A number is its own translation, as is monolingual text."""
    if pair.direction[0] == pair.direction[1]:
        return False
    first, second = pair.source[:_COMPARED_FIRST], pair.target[:_COMPARED_FIRST]
    # Most pairs differ in their first letter, which is much quicker to see.
    if first[:1].isalnum() and second[:1].isalnum() and bare_text(first)[:1] != bare_text(second)[:1]:
        return False
    words = bare_text(pair.source)
    return words == bare_text(pair.target) and any(map(str.isalpha, words))


def _has_other_language(pair: TextPair, likely: Sequence[str]) -> bool:
    """Tells whether a side is clearly in another language. One that is not `likely` needs stronger evidence."""
    sides = zip((pair.source, pair.target), pair.direction, strict=True)
    return any(other_language(text, language, (*pair.direction, *likely)) for text, language in sides)


def _differs_in_address(pair: TextPair) -> bool:
    """Tells whether it says `du` on one side and `vous` on the other, as joining through English often makes."""
    source = form_of_address(pair.source, pair.direction[0])
    return source is not None and form_of_address(pair.target, pair.direction[1]) not in (source, None)


def sentence_pairs(pair: TextPair) -> list[TextPair]:
    """Pairs the sentences of the two sides in order, if they have equally many and more than one. Else gives none."""
    sources, targets = map(_sentences, (pair.source, pair.target), pair.direction)
    if len(sources) != len(targets) or len(sources) < 2:
        return []
    return [TextPair(source, target, pair.direction) for source, target in zip(sources, targets, strict=True)]


def _sentences(text: str, language: str) -> list[str]:
    ends = [end for _, end in sentence_extents(text, base_language(language))]
    return [text[start:end].strip() for start, end in pairwise([0, *ends[:-1], len(text)])]


@dataclass(frozen=True, eq=False)
class Cleaner:
    """Repairs a pair's text, and then finds the first filter that drops it.

    Attributes:
        settings: A recipe's `data.filters`.
        held_out: The `loose_hash` of each validation and test sentence, sorted. No training pair may have one.
        languages: All those of the run, for the language filter.
        for_joined: Whether the pairs were made by `join_on`, and not by a translator.
        wrapping: For each side of one corpus, how many elements enclose its lines. `for_rows` finds it.
    """

    settings: Filters = field(default_factory=Filters)
    held_out: np.ndarray = field(default_factory=NO_HASHES.copy)
    languages: tuple[str, ...] = ()
    for_joined: bool = False
    wrapping: tuple[int, ...] = ()

    @cached_property
    def repairs(self) -> dict[str, Repair]:
        """The repairs that are on, by name and in order."""
        if not any(self.wrapping):
            return _REPAIRS if self.settings.repair else {}
        wrappers = Repair("<|&lt;", lambda texts: list(map(_unwrapped, _without_entities(texts), self.wrapping)))
        return {"wrappers": wrappers, **_REPAIRS}

    @cached_property
    def filters(self) -> dict[str, Callable[[TextPair], bool]]:
        """The filters that are on, by name and in order. Each gives the same answer for a pair's reverse."""
        settings, needs = self.settings, all if self.settings.empty else any
        filters: list[tuple[str, object, Callable[[TextPair], bool]]] = [
            (EMPTY, True, lambda pair: not needs((pair.source, pair.target))),
            (FILLER, settings.damaged, _has_filler),
            ("lost_characters", settings.damaged, lambda pair: "\ufffd" in pair.source or "\ufffd" in pair.target),
            (
                "length_ratio",
                settings.max_length_ratio,
                partial(_differs_in_length, most=settings.max_length_ratio or 1),
            ),
            ("untranslated", settings.untranslated, _is_untranslated),
            ("wrong_language", settings.wrong_language, partial(_has_other_language, likely=self.languages)),
            ("form_of_address", self.for_joined, _differs_in_address),
        ]
        return {name: drops for name, is_on, drops in filters if is_on}

    def for_rows(self, rows: Iterable[Iterable[str]]) -> "Cleaner":
        """Returns a cleaner for the corpus that starts with these rows, which removes its wrappers too."""
        if not (self.settings.wrappers and self.settings.repair):
            return self
        sides = zip(*(_without_entities(list(row)) for row in islice(rows, JUDGED_ROWS)), strict=True)
        return replace(self, wrapping=tuple(map(_wrapping_depth, sides)))

    def for_mixed_languages(self) -> "Cleaner":
        """Returns a cleaner with the language filter on, unless the settings turn it off."""
        is_on = self.settings.wrong_language is not False
        return replace(self, settings=self.settings.model_copy(update={"wrong_language": is_on}))

    def repair(self, texts: Sequence[str]) -> tuple[list[str], list[str]]:
        """Repairs the translations of one sentence, and returns them with the names of the repairs that acted."""
        texts, names = list(texts), []
        for name, repair in self.repairs.items():
            if re.search(repair.trigger, "\n".join(texts)) and (repaired := repair.repaired(texts)) != texts:
                texts = list(map(sentence_of, repaired))
                names.append(name)
        return texts, names

    def dropped_as(self, pair: TextPair) -> str | None:
        """Returns the name of the first filter that drops a pair, which is already repaired, or None."""
        for name, drops in self.filters.items():
            if drops(pair):
                return name
        is_held_out = len(self.held_out) and among(loose_hashes((pair.source, pair.target)), self.held_out).any()
        return HELD_OUT if is_held_out else None
