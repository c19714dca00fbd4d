"""What a corpus file's path says about it: its language, its pair of languages and its split."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple

import langcodes
from fsspec.utils import infer_compression

from hf_zeroshot.data.readers.language_names import coded_language, is_major, named_language
from hf_zeroshot.languages.codes import base_language

_WORD = re.compile(r"(?P<letters>[^\W\d_]+)(?:[-_](?P<qualifier>[A-Z]{2}|[A-Z][a-z]{3}|419)(?![^\W_]))?")
_PAIR = re.compile(
    r"(?<![^\W_])(?=([A-Za-z]{2,3}(?:_[A-Z][A-Za-z]{1,3})?)[-_2]([A-Za-z]{2,3}(?:_[A-Z][A-Za-z]{1,3})?)(?![^\W_]))"
)
# Valid codes that in a file's name mean something else.
_NOT_LANGUAGES = re.compile(
    "ids|bak|log|tmp|bpe|spm|tok|bin|out|xml|sgm|csv|tsv|tab|yml|ini|cfg|png|jpg|pdf|zip|tar|all|wmt|ted|tst|npy|pkl|sh"
)
_SIDE_ROLE = re.compile(r"(?<![^\W_])(src|source|ref|tgt|trg|target)(?![^\W_])")
_SPLIT = re.compile(
    r"(?<![a-z])(?:news[a-z]*?)?(?:(?P<train>train(?:ing)?)|(?P<test>devtest|test(?:ing)?|tst|eval)"
    r"|(?P<validation>dev(?:elopment)?|val(?:id(?:ation)?)?))(?:sets?|data)?(?![a-z])"
)


class SideName(NamedTuple):
    """One way to read a path as that of a file in one language."""

    tag: str
    pattern: str  # the path with * for the language, which the other sides share


def uncompressed(path: str) -> str:
    """The path without .gz or the like."""
    return path.rpartition(".")[0] if infer_compression(path.lower()) else path


def split_of(path: str) -> str:
    """`train`, `validation` or `test`: by the file's name, else by the nearest folder that tells, else `train`."""
    for part in reversed(PurePosixPath(path.lower()).parts):
        if splits := [match.lastgroup or "" for match in _SPLIT.finditer(part)]:
            return splits[-1]
    return "train"


def _language(word: str) -> str | None:
    if _NOT_LANGUAGES.fullmatch(word.lower()):
        return None
    named = named_language(word) if len(word) > 3 else None
    return coded_language(word) or (named if named and is_major(named) else None)


def _pairs(text: str) -> list[re.Match[str]]:
    return [
        match
        for match in _PAIR.finditer(text)
        if _language(match[1]) and _language(match[2]) and not _is_qualified(match[1], match[2])
    ]


def _is_qualified(language: str, qualifier: str) -> bool:
    """As `pt-BR` is, and the pair `DE-EN` is not."""
    return language.islower() and not qualifier.islower() and langcodes.tag_is_valid(f"{language}-{qualifier}")


def pair_in(path: str) -> tuple[str, str] | None:
    """The two languages of `train.de-en.tsv` or `deu-eng/x.txt`, in that order."""
    for part in reversed(PurePosixPath(path).parts):
        pairs = [(_language(match[1]) or "", _language(match[2]) or "") for match in _pairs(part)]
        if pairs := [pair for pair in pairs if any(map(is_major, pair)) and len(set(map(base_language, pair))) == 2]:
            return max(reversed(pairs), key=lambda pair: sum(map(is_major, pair)))
    return None


def side_names(path: str) -> list[SideName]:
    """The ways to read the path, likeliest first. A language that ends the name is the only one."""
    path = uncompressed(path)
    # Neither half of a pair is the file's own language.
    paired = [range(m.start(), m.end(2)) for m in _pairs(path) if is_major(m[1]) and is_major(m[2])]
    names = []
    for word in reversed(list(_WORD.finditer(path))):
        if any(word.start() in span for span in paired):
            continue
        end = word.end() if _is_qualified(word["letters"], word["qualifier"] or "x") else word.end("letters")
        tag = _language(path[word.start() : end])
        if tag and not path[end : end + 1].isdigit():
            names.append(SideName(tag, _SIDE_ROLE.sub("side", f"{path[: word.start()]}*{path[end:]}")))
            if end == len(path):
                return names
    roles = list(_SIDE_ROLE.finditer(path, path.rfind("/") + 1))
    if roles and (pair := pair_in(path)):
        names.append(SideName(pair[roles[-1][0] not in ("src", "source")], _SIDE_ROLE.sub("*", path)))
    return names
