"""Cutting a line into pieces that a sentence-level model can translate whole, and joining their translations."""

import re
from collections.abc import Sequence

_SENTENCE_END = re.compile(r"[.!?…؟।][\"'”’»)\]]{0,3} |[。！？][”’」』）]{0,3} ?")
# Where to cut a piece that is still too long, from the best place to the worst.
_WEAKER_ENDS = (_SENTENCE_END, re.compile(r"[,;:،] |[，、；：]"), re.compile(" "))
_ABBREVIATIONS = frozenset(
    [
        "mrs",
        "prof",
        "gen",
        "gov",
        "sen",
        "rep",
        "rev",
        "sgt",
        "col",
        "capt",
        "mme",
        "mlle",
        "sra",
        "srta",
        "dott",
        "ing",
        "etc",
        "bzw",
        "usw",
        "ggf",
        "evtl",
        "vgl",
        "inkl",
        "sog",
        "tzv",
        "např",
        "resp",
        "vs",
        "ca",
        "inc",
        "ltd",
        "corp",
        "fig",
        "vol",
        "approx",
    ]
)
_UNSPACED_END = re.compile("[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]$")


def split_sentences(line: str) -> list[str]:
    """Only at sure ends: a model trained on sentences drops the last of several, but a wrong cut also does harm."""
    line = " ".join(line.split())
    sentences, start = [], 0
    for end in _SENTENCE_END.finditer(line):
        following = line[end.end() : end.end() + 4].lstrip("\"'“‘„«¿¡( ")[:1]
        word = line[max(start, end.start() - 20) : end.start()].rpartition(" ")[2]
        doubtful = end[0][0] == "." and _may_be_abbreviation(word)
        if following.isalpha() and not following.islower() and not doubtful:
            sentences.append(line[start : end.end()].strip())
            start = end.end()
    return [sentence for sentence in (*sentences, line[start:]) if sentence]


def _may_be_abbreviation(word: str) -> bool:
    word = word.lstrip("\"'“‘„«(")
    is_title = len(word) == 2 and word[0].isupper()
    is_ordinal = word.isdecimal() and len(word) < 4
    return len(word) < 2 or is_title or is_ordinal or "." in word or word.lower() in _ABBREVIATIONS


def halves(text: str) -> list[str]:
    """The text cut at the best kind of boundary that it has, as near the middle as there is one."""
    for boundary in _WEAKER_ENDS:
        if cuts := [found.end() for found in boundary.finditer(text) if found.end() < len(text)]:
            cut = min(cuts, key=lambda position: abs(2 * position - len(text)))
            return [text[:cut].strip(), text[cut:].strip()]
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def join_pieces(pieces: Sequence[str]) -> str:
    return "".join(piece if _UNSPACED_END.search(piece) else f"{piece} " for piece in pieces if piece).strip()
