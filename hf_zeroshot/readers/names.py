"""Finds what a name says: the language in a column's header, and the languages and the split in a file's path."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import PurePath, PurePosixPath
from typing import NamedTuple

import babel
import langcodes
from fsspec.utils import infer_compression
from language_data.names import code_to_names, normalize_name

from hf_zeroshot.common.languages import base_language, parse_code, tidy_code

# Valid codes and names of very small languages, which in a header mean something else.
_ORDINARY_WORDS = re.compile(
    "src|tgt|trg|ref|hyp|url|uri|key|doc|row|num|len|tag|set|age|day|sid|uid|pid|tid|gid|idx|seg|seq|pos|txt|raw|new|"
    "old|alt|aux|bio|top|end|min|max|sum|avg|val|dev|dt|yes|the|and|label|tema|male"
)
_UNLISTED_NAMES = {"castellano": "es", "castilian": "es", "farsi": "fa", "mandarin": "zh", "tagalog": "tl"}
_QUALIFIED = re.compile(r"(?P<name>[^(\[]+?) ?[(\[](?P<qualifier>[^()\[\]]*)[)\]]")
_SCRIPT_OF = {
    "simplified": "Hans",
    "traditional": "Hant",
    "taiwan": "Hant",
    "hong kong": "Hant",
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


def merged_varieties(language: str, tags: Iterable[str]) -> str | None:
    """Words what happens if the tags, which all count as one language, name different varieties of it."""
    varieties = {code.variety: code for tag in tags if (code := parse_code(tag))}
    if len(varieties) < 2:
        return None
    named = [code for code in varieties.values() if code.variety]
    return (
        f"{' and '.join(map(str, varieties.values()))} are merged as '{language}'. To keep a variety apart, give it a "
        f"code of its own, such as {named[0].full}, in `files` or `columns`."
    )


# The languages in a file's path.

_WORD = re.compile(
    r"(?:b\+)?(?P<letters>[^\W\d_]+)"
    r"(?:[-_+](?:r?[A-Z]{2}|[A-Z][a-z]{3}|419|han[st]|latn|cyrl)(?![^\W_])){0,2}(?:@[a-z]+)?"
)
_PAIR = re.compile(
    r"(?<![^\W_])(?=([A-Za-z]{2,3}(?:_[A-Z][A-Za-z]{1,3})?)[-_2]([A-Za-z]{2,3}(?:_[A-Z][A-Za-z]{1,3})?)(?![^\W_]))"
)
# Valid codes that in a file's name mean something else.
_NOT_LANGUAGES = re.compile(
    "ids|bak|log|tmp|bpe|spm|tok|bin|out|xml|sgm|csv|tsv|tab|yml|ini|cfg|png|jpg|pdf|zip|tar|all|wmt|ted|tst|npy|pkl"
)
# In `ENG_no_tag` and `de_at_home`, the second word is neither a language nor a region.
_PHRASE = re.compile(r"(no|in|at|to|is|as|be|by|my|so)[-_][^\W\d_]")
_SIDE_ROLE = re.compile(r"(?<![^\W_])(?:(?P<source>src|source)|ref|tgt|trg|target)(?![^\W_])")
# Where a language is all of a name, or all of a part after a dot, and not just one of its words.
_AS_SUFFIX = re.compile(r"\.\*(?P<format>\.[^./]+)?$")
_AS_NAME = re.compile(r"/\*(\.[^./]+)?$|^/(values-)?\*/")
_AS_BUNDLE = re.compile(r"[-_]\*(\.[^./]+)?$")
_SHORT_CODE = re.compile(r"[a-z]{2,3}(?![a-z])")
# Nearly any three letters are some language's code, as `app`, `doc` and `run` are.
_PLAIN_CODE = re.compile(r"(b\+\w+|[a-z]{2}|q[a-t][a-z]|[a-z]{3}_[A-Z][a-z]{3})(?![a-z])")


class SideName(NamedTuple):
    """One way to read a path as that of a file in one language."""

    tag: str
    pattern: str  # the path with * for the language, which the other sides share


def uncompressed(path: str) -> str:
    """Takes .gz or the like off a path."""
    return path.rpartition(".")[0] if infer_compression(path.lower()) else path


def suffix_of(path: str) -> str:
    """Returns the suffix that tells a file's format, in lower case."""
    return PurePosixPath(uncompressed(path)).suffix.lower()


def language_in_name(path: PurePath, is_keyed: bool = False) -> str | None:
    """Finds the language in `de.json`, `film.de.srt`, `test.de`, `de/common.json` or `values-de/strings.xml`.

    No other side bears the guess out, so it is stricter than `side_names`.

    Args:
        is_keyed: Whether it is a localisation file, whose name may end as `messages_de.properties` does.
    """
    if path.parent.name == "LC_MESSAGES" and (code := parse_code(path.parent.parent.name)):
        return code.full
    name = uncompressed(f"/{path.parent.name}/{path.name}")
    for place, tag in _languages_in(name, pairs=()):
        word, pattern = name[place.start : place.stop], _pattern(name, [place])
        if suffix := _AS_SUFFIX.search(pattern):
            fits = bool(_SHORT_CODE.match(word) and (suffix["format"] or not is_keyed))
        else:
            is_placed = _AS_NAME.search(pattern) or (is_keyed and _AS_BUNDLE.search(pattern))
            is_word = word in ("in", "my", "to") and not pattern.startswith("/values-*")
            fits = bool(is_placed and _PLAIN_CODE.match(word) and not is_word)
        if fits and (code := parse_code(tag)) and (code.script or _PLAIN_CODE.match(code.base)):
            return code.full
    return None


def side_names(path: str) -> list[SideName]:
    """Lists the ways to read the path, likeliest first. A major language that ends the name rules out other words."""
    path = uncompressed(path)
    pairs = [
        match for match in _pairs(path) if is_major(match[1]) and is_major(match[2]) and not _ends_in_phrase(match)
    ]
    places = list(_languages_in(path, [range(match.start(), match.end(2)) for match in pairs]))
    ends_in_language = bool(places) and places[0][0].stop == len(path) and is_major(places[0][1])
    names = []
    for place, tag in places[:1] if ends_in_language else places:
        names.append(SideName(tag, _pattern(path, [place])))
        # As in de/train.de.
        if len(repeats := [other for other, its in places if its == tag]) > 1:
            names.append(SideName(tag, _pattern(path, repeats)))
    if ends_in_language:
        return names
    if (role := is_source(path)) is not None and (pair := pair_in(path)):
        return [*names, SideName(pair[not role], _SIDE_ROLE.sub("*", path))]
    # What looks like a pair may be a locale in lower case, such as fr-ca.
    for match in _PAIR.finditer(path):
        if (match[1] + match[2]).islower() and not _ends_in_phrase(match) and _is_locale(match[1], match[2]):
            place = range(match.start(), match.end(2))
            names.insert(0, SideName(f"{match[1]}-{match[2].upper()}", _pattern(path, [place])))
    return names


def _languages_in(path: str, pairs: Sequence[range]) -> Iterator[tuple[range, str]]:
    """Yields each word that names a language, from the last. Neither half of a pair is the file's own language."""
    for word in reversed(list(_WORD.finditer(path))):
        start, end = word.span() if _is_qualified(word[0]) or "@" in word[0] else word.span("letters")
        is_free = not any(start in pair for pair in pairs) and not path[end : end + 1].isdigit()
        if is_free and (tag := _language(path[start:end])):
            yield range(start, end), tag


def _pattern(path: str, places: Sequence[range]) -> str:
    """Puts * in these places, which run from the last to the first."""
    for place in places:
        path = f"{path[: place.start]}*{path[place.stop :]}"
    return _SIDE_ROLE.sub("side", path)


def _language(word: str) -> str | None:
    if _NOT_LANGUAGES.fullmatch(word.lower()):
        return None
    named = named_language(word) if len(word) > 3 else None
    return coded_language(word) or (named if named and is_major(named) else None)


def _pairs(text: str) -> list[re.Match[str]]:
    pairs: list[re.Match[str]] = []
    for match in _PAIR.finditer(text):
        # In ENG-DEU.ENG_hi_quality, the second ENG is the file's language, and starts no pair.
        earlier = [pair.groups() for pair in pairs if re.fullmatch("[^/]+", text[pair.end(2) : match.start()])]
        is_side = any(match[1] in pair and match[2] not in pair for pair in earlier)
        if _language(match[1]) and _language(match[2]) and not (is_side or _is_qualified(f"{match[1]}-{match[2]}")):
            pairs.append(match)
    return pairs


def _ends_in_phrase(pair: re.Match[str]) -> bool:
    return bool(_PHRASE.match(pair.string, pair.start(2)))


def _is_qualified(tag: str) -> bool:
    """Tells a language with its region or script, such as `pt-BR`, from a pair, such as `DE-EN` or `de-en`."""
    code = parse_code(tag)
    if code is None or not tag[:2].islower() or not langcodes.tag_is_valid(str(code)):
        return False
    return bool(code.script or (code.region and (code.region.isdigit() or not tag.islower())))


def _is_locale(language: str, region: str) -> bool:
    try:
        return len(region) == 2 and babel.Locale.parse(f"{language}_{region}").territory == region.upper()
    except (ValueError, babel.UnknownLocaleError):
        return False


def pair_in(path: str) -> tuple[str, str] | None:
    """Finds the two languages of `train.de-en.tsv` or `deu-eng/x.txt`, in that order."""
    for part in reversed(PurePosixPath(path).parts):
        matches = [match for match in _pairs(part) if not _ends_in_phrase(match)] or _pairs(part)
        pairs = [(_language(match[1]) or "", _language(match[2]) or "") for match in matches]
        if pairs := [pair for pair in pairs if any(map(is_major, pair)) and len(set(map(base_language, pair))) == 2]:
            return max(reversed(pairs), key=lambda pair: sum(map(is_major, pair)))
    return None


def is_source(path: str) -> bool | None:
    """Tells whether the file is named as a source, or as a reference or target. It is None for neither."""
    roles = list(_SIDE_ROLE.finditer(PurePosixPath(path).name))
    return bool(roles[-1]["source"]) if roles else None


# The split in a path, or in a table's `split` column.

SPLIT_WORDS = {
    "train": "train(?:ing)?",
    "test": "devtest|test(?:ing)?|tst|eval(?:uation)?|h[eo]ld[-_ ]?out",
    "validation": "dev(?:elopment)?|val(?:id(?:ation)?)?|tun(?:e|ing)",
}
_SPLIT = re.compile(
    rf"(?<![a-z])(?:news[a-z]*?)?(?:{'|'.join(f'(?P<{split}>{words})' for split, words in SPLIT_WORDS.items())})"
    r"(?:sets?|data)?(?![a-z])"
)
# These are also subjects, as in Sustainable_Development.
_ALSO_A_SUBJECT = ("development", "evaluation", "testing", "tuning", "tune")
_WORDS_FOR_DATA = re.compile(r"corpus|corpora|data|dataset|sets?|split|text|parallel|final|mt|\d+")


def split_named(label: str) -> str | None:
    """Returns `train`, `validation` or `test`, if the label is a word for one of them."""
    return next((split for split, words in SPLIT_WORDS.items() if re.fullmatch(words, label, re.IGNORECASE)), None)


def words_of(path: str) -> list[str]:
    """Splits a path into its words and numbers, in lower case: `corpusTest.de` has corpus, test and de."""
    return re.findall(r"[^\W\d_]+|\d+", _lower_case(path))


def _lower_case(path: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", path).lower()


def splits_of(paths: Sequence[str]) -> list[str]:
    """Gives each path `train`, `validation` or `test`: by its name, else by the nearest folder that tells."""
    paths = list(map(_lower_case, paths))
    around_train = {_around(match) for path in paths for match in _SPLIT.finditer(path) if match["train"]}

    def split_of(path: str) -> str:
        for match in reversed(list(_SPLIT.finditer(path))):
            before, after = re.split("[./]", path[: match.start()])[-1], re.split("[./]", path[match.end() :])[0]
            stands_alone = all(_WORDS_FOR_DATA.fullmatch(w) or _language(w) for w in words_of(f"{before} {after}"))
            if match[0] not in _ALSO_A_SUBJECT or stands_alone or _around(match) in around_train:
                return match.lastgroup or ""
        return "train"

    return list(map(split_of, paths))


def _around(match: re.Match[str]) -> tuple[str, str]:
    return match.string[: match.start()], match.string[match.end() :]
