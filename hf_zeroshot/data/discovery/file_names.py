"""What a corpus file's path proposes: its language, its pair of languages and its split."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import babel
import langcodes
from fsspec.utils import infer_compression

from hf_zeroshot.data.readers.labels import SPLIT_WORDS
from hf_zeroshot.data.readers.language_names import coded_language, is_major, named_language
from hf_zeroshot.languages.codes import base_language, parse_code

_WORD = re.compile(
    r"(?:b\+)?(?P<letters>[^\W\d_]+)"
    r"(?:[-_+](?:r?[A-Z]{2}|[A-Z][a-z]{3}|419|han[st]|latn|cyrl)(?![^\W_])){0,2}(?:@[a-z]+)?"
)
_PAIR = re.compile(
    r"(?<![^\W_])(?=([A-Za-z]{2,3}(?:_[A-Z][A-Za-z]{1,3})?)[-_2]([A-Za-z]{2,3}(?:_[A-Z][A-Za-z]{1,3})?)(?![^\W_]))"
)
# Valid codes that in a file's name mean something else.
_NOT_LANGUAGES = re.compile(
    "ids|bak|log|tmp|bpe|spm|tok|bin|out|xml|sgm|csv|tsv|tab|yml|ini|cfg|png|jpg|pdf|zip|tar|all|wmt|ted|tst|npy|pkl|sh"
)
_SIDE_ROLE = re.compile(r"(?<![^\W_])(?:(?P<source>src|source)|ref|tgt|trg|target)(?![^\W_])")
_SPLIT = re.compile(
    rf"(?<![a-z])(?:news[a-z]*?)?(?:{'|'.join(f'(?P<{split}>{words})' for split, words in SPLIT_WORDS.items())})"
    r"(?:sets?|data)?(?![a-z])"
)
# These are also subjects, as in Sustainable_Development.
_ALSO_A_SUBJECT = ("development", "evaluation", "testing", "tuning", "tune")
_WORDS_FOR_DATA = re.compile(r"corpus|corpora|data|dataset|sets?|split|text|parallel|final|mt|\d+")


@dataclass(frozen=True)
class SideName:
    """One way to read a path as that of a file in one language."""

    tag: str
    pattern: str  # the path with * for the language, which the other sides share


def uncompressed(path: str) -> str:
    """Takes .gz or the like off a path."""
    return path.rpartition(".")[0] if infer_compression(path.lower()) else path


def suffix_of(path: str) -> str:
    """Returns the suffix that tells a file's format, in lower case."""
    return PurePosixPath(uncompressed(path)).suffix.lower()


def words_of(path: str) -> list[str]:
    """Splits a path into its words and numbers, in lower case: `corpusTest.de` has corpus, test and de."""
    return re.findall(r"[^\W\d_]+|\d+", _lower_case(path))


def _lower_case(path: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", path).lower()


def splits_of(paths: Sequence[str]) -> list[str]:
    """Gives each path `train`, `validation` or `test`: by its name, else by the nearest folder that tells."""
    paths = list(map(_lower_case, paths))
    around_train = {_around(path, match) for path in paths for match in _SPLIT.finditer(path) if match["train"]}

    def split_of(path: str) -> str:
        for match in reversed(list(_SPLIT.finditer(path))):
            before, after = re.split("[./]", path[: match.start()])[-1], re.split("[./]", path[match.end() :])[0]
            stands_alone = all(_WORDS_FOR_DATA.fullmatch(w) or _language(w) for w in words_of(f"{before} {after}"))
            if match[0] not in _ALSO_A_SUBJECT or stands_alone or _around(path, match) in around_train:
                return match.lastgroup or ""
        return "train"

    return list(map(split_of, paths))


def _around(path: str, match: re.Match[str]) -> tuple[str, str]:
    return path[: match.start()], path[match.end() :]


def _language(word: str) -> str | None:
    if _NOT_LANGUAGES.fullmatch(word.lower()):
        return None
    named = named_language(word) if len(word) > 3 else None
    return coded_language(word) or (named if named and is_major(named) else None)


def _pairs(text: str) -> list[re.Match[str]]:
    return [
        match
        for match in _PAIR.finditer(text)
        if _language(match[1]) and _language(match[2]) and not _is_qualified(f"{match[1]}-{match[2]}")
    ]


def _is_qualified(tag: str) -> bool:
    """Tells a language with its region or script, such as `pt-BR`, from a pair, such as `DE-EN` or `de-en`."""
    code = parse_code(tag)
    if code is None or not tag[:2].islower() or not langcodes.tag_is_valid(str(code)):
        return False
    return bool(code.script or (code.region and not tag.islower()))


def _is_locale(language: str, region: str) -> bool:
    try:
        return babel.Locale.parse(f"{language}_{region}").territory == region.upper()
    except (ValueError, babel.UnknownLocaleError):
        return False


def pair_in(path: str) -> tuple[str, str] | None:
    """Finds the two languages of `train.de-en.tsv` or `deu-eng/x.txt`, in that order."""
    for part in reversed(PurePosixPath(path).parts):
        pairs = [(_language(match[1]) or "", _language(match[2]) or "") for match in _pairs(part)]
        if pairs := [pair for pair in pairs if any(map(is_major, pair)) and len(set(map(base_language, pair))) == 2]:
            return max(reversed(pairs), key=lambda pair: sum(map(is_major, pair)))
    return None


def is_source(path: str) -> bool | None:
    """Tells whether the file is named as a source, or as a reference or target. It is None for neither."""
    roles = list(_SIDE_ROLE.finditer(PurePosixPath(path).name))
    return bool(roles[-1]["source"]) if roles else None


def side_names(path: str) -> list[SideName]:
    """Lists the ways to read the path, likeliest first. A major language that ends the name rules out other words."""
    path = uncompressed(path)
    pairs = [match for match in _pairs(path) if is_major(match[1]) and is_major(match[2])]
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
        if match[2].islower() and len(match[2]) == 2 and _is_locale(match[1], match[2]):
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
