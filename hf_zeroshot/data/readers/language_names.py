"""Finds the language that a header or a part of a file's name stands for."""

import re
from functools import lru_cache

import langcodes
from language_data.names import code_to_names, normalize_name

from hf_zeroshot.languages.codes import base_language, parse_code, tidy_code

# Valid codes and names of very small languages, which in a header mean something else.
_ORDINARY_WORDS = re.compile(
    "src|tgt|trg|ref|hyp|url|uri|key|doc|row|num|len|tag|set|age|day|sid|uid|pid|tid|gid|idx|seg|seq|pos|txt|raw|new|"
    "old|alt|aux|bio|top|end|min|max|sum|avg|val|dev|dt|yes|the|and|label|tema|male"
)
_UNLISTED_NAMES = {"castellano": "es", "castilian": "es", "farsi": "fa", "mandarin": "zh", "tagalog": "tl"}
_QUALIFIED = re.compile(r"(?P<name>[^(\[]+?) ?[(\[](?P<qualifier>[^()\[\]]*)[)\]]")
_SCRIPT_OF = {"simplified": "Hans", "traditional": "Hant", "taiwan": "Hant", "hong kong": "Hant"} | {
    "latin": "Latn",
    "cyrillic": "Cyrl",
    "arabic": "Arab",
}
_LONGEST_NAME = 60
# Shorter names in third languages are too often ordinary words.
_SHORTEST_FOREIGN_NAME = 5


def coded_language(text: str) -> str | None:
    """Returns the text as a tidy code, if it is one: `DE`, `zho_Hans` and `pt-BR`, but not `src` or `en_notes`."""
    code = parse_code(text)
    if code is None or _ORDINARY_WORDS.fullmatch(_typed_language(text)):
        return None
    is_word = code.variant is not None and "@" not in text and code.variant.upper() not in text
    is_identifier = text.endswith(("_id", "-id", "_ID", "-ID")) and code.base != "id"
    return None if is_word or is_identifier else tidy_code(text)


@lru_cache(maxsize=1000)
def named_language(text: str) -> str | None:
    """Returns the code of `German`, `alemán`, `German(de)` or `Chinese (Traditional)`, but not of `German notes`."""
    if len(text) > _LONGEST_NAME:
        return None
    if not (parts := _QUALIFIED.fullmatch(text)):
        return _code_of_name(text)
    name, qualifier = parts["name"], parts["qualifier"].strip()
    if (coded := coded_language(name)) and base_language(coded) == base_language(_code_of_name(qualifier) or ""):
        return code_without_variety(coded)
    if (named := _code_of_name(name)) is None:
        return None
    if (coded := coded_language(qualifier)) and base_language(coded) == base_language(named):
        return code_without_variety(coded)
    script = next((script for word, script in _SCRIPT_OF.items() if word in qualifier.lower()), None)
    is_misplaced = script in ("Hans", "Hant") and base_language(named) not in ("zh", "yue")
    return code_without_variety(f"{named}-{script}") if script and not is_misplaced else named


def _code_of_name(text: str) -> str | None:
    name = normalize_name(text)
    if name in _UNLISTED_NAMES or not name or _ORDINARY_WORDS.fullmatch(name):
        return _UNLISTED_NAMES.get(name)
    for written_in in ("en", None):
        try:
            found = langcodes.find(name, written_in)
        except LookupError:
            continue
        # `find` also accepts whatever begins with a name.
        code = found.language or ""
        names = {place: normalize_name(spelt) for place, spelt in code_to_names(str(found)).items()}
        known_abroad = is_major(code) and len(name) >= _SHORTEST_FOREIGN_NAME and name in names.values()
        if known_abroad or name in (names.get("en"), names.get(code)):
            return code_without_variety(str(found))
    return None


def is_major(code: str) -> bool:
    """Tells whether the language has a two-letter code."""
    return len(base_language(code)) == 2


def code_without_variety(tag: str) -> str:
    """Drops a tag's region, but neither an unusual script nor its spelling: `deu-AT` is `deu`, `zh-TW` is `zh_Hant`."""
    code = parse_code(tag)
    script = code.plain.partition("_")[2] if code else ""
    return "_".join(filter(None, (_typed_language(tag), script)))


def _typed_language(tag: str) -> str:
    return re.split("[-_]", tidy_code(tag))[0]
