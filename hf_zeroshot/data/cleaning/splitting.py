"""Splitting a pair of paragraphs into pairs of sentences."""

from itertools import pairwise

from hf_zeroshot.data.cleaning.filters import TextPair
from hf_zeroshot.languages.codes import base_language
from hf_zeroshot.text.segments import sentence_extents


def sentence_pairs(pair: TextPair) -> list[TextPair]:
    """Pairs the sentences of the two sides in order, if they have equally many and more than one. Else gives none."""
    sources, targets = map(_sentences, (pair.source, pair.target), pair.direction)
    if len(sources) != len(targets) or len(sources) < 2:
        return []
    return [TextPair(source, target, pair.direction) for source, target in zip(sources, targets, strict=True)]


def _sentences(text: str, language: str) -> list[str]:
    ends = [end for _, end in sentence_extents(text, base_language(language))]
    return [text[start:end].strip() for start, end in pairwise([0, *ends[:-1], len(text)])]
