"""The language that a header or a part of a file's name stands for."""

import re
from functools import lru_cache

import langcodes
from language_data.names import code_to_names, normalize_name

from hf_zeroshot.languages.codes import base_language, is_language, tidy_code

# Valid codes and names of very small languages, which in a header mean something else.
_ORDINARY_WORDS = re.compile(
    "src|tgt|trg|ref|hyp|url|uri|key|doc|row|num|len|tag|set|age|day|sid|uid|pid|tid|gid|idx|seg|seq|pos|txt|raw|new|"
    "old|alt|aux|bio|top|end|min|max|sum|avg|val|dev|dt|yes|the|and|label|tema|male"
)
_UNLISTED_NAMES = {"castellano": "es", "castilian": "es", "farsi": "fa", "mandarin": "zh", "tagalog": "tl"}
_LONGEST_NAME = 40
# Shorter names in third languages are too often ordinary words.
_SHORTEST_FOREIGN_NAME = 5


def coded_language(text: str) -> str | None:
    """The text as a tidy code, if it is one: `DE`, `zho_Hans` and `pt-BR`, but not `src`, `en_notes` or `doc_id`."""
    code = tidy_code(text)
    language, *qualifiers = code.replace("-", "_").split("_")
    if not is_language(code) or _ORDINARY_WORDS.fullmatch(language):
        return None
    qualified = all(part.isupper() or (len(part) == 4 and part.istitle()) or len(part) == 2 for part in qualifiers)
    identifier = [part.lower() for part in qualifiers] == ["id"] and base_language(code) != "id"
    return code if qualified and not identifier else None


@lru_cache(maxsize=1000)
def named_language(text: str) -> str | None:
    """The plain code of `German`, `Deutsch`, `alemán` or `German (Austria)`, but not of `German notes`."""
    name = normalize_name(re.sub(r"\s\([^()]*\)$", "", text)) if len(text) <= _LONGEST_NAME else ""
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
            return code
    return None


def is_major(code: str) -> bool:
    """Whether the language has a two-letter code."""
    return len(base_language(code)) == 2


def plain_tag(tag: str) -> str:
    """`de-DE`, `DE_at` and `de@euro` as `de`."""
    return re.split("[-_@.]", tidy_code(tag))[0]
