"""Finds a side that is, in whole or in part, in another language than it claims."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from hf_zeroshot.data.verification.problems import Problem
from hf_zeroshot.data.verification.sample import Sample, SampledText
from hf_zeroshot.languages.codes import english_name
from hf_zeroshot.text.checks import length_in_letters
from hf_zeroshot.text.identification import are_alike, can_identify, identify_language, other_language

_NUMBER = re.compile(r"\d+")
# Shorter rows, such as those of a word list, are identified a few together.
_SHORTEST_PASSAGE = 25
_FEWEST_PASSAGES = 3
# Fractions of the passages. The identifier's own mistakes stay well under the first.
_WORTH_FILTERING = 0.015
_WORTH_A_WARNING = 0.03
_CERTAIN = 0.3
# A few passages are certain evidence only if they are nearly all that there is.
_FEW, _NEARLY_ALL = 5, 0.8


@dataclass(frozen=True)
class _Strays:
    """The passages of one side that are in one other language."""

    language: str
    passages: list[SampledText]
    among: list[SampledText]

    @property
    def fraction(self) -> float:
        return len(self.passages) / len(self.among)


def language_problems(sample: Sample, languages: Sequence[str]) -> tuple[list[Problem], bool]:
    """Returns a problem for each side with text that is clearly in another language, and whether to filter by it.

    Args:
        languages: All those of the run, which a side is the likeliest to be in by mistake.
    """
    sides = {code: kept for code, texts in sample.items() if len(kept := _passages(texts)) >= _FEWEST_PASSAGES}
    strays = {code: side for code in sides if (side := _strays(code, sides, languages))}
    problems = []
    for code, found in strays.items():
        if found.fraction < _WORTH_A_WARNING or len(found.passages) < _FEWEST_PASSAGES:
            continue
        first, last = found.passages[0].line, found.passages[-1].line
        between = sum(first <= passage.line <= last for passage in found.among)
        is_one_stretch = between < _NEARLY_ALL * len(found.among) and 2 * len(found.passages) > between
        evidence = (
            f"{len(found.passages)} of {len(found.among)} samples of the '{code}' text are in "
            f"{english_name(found.language)}{f', from about line {first:,} to {last:,}' * is_one_stretch} "
            f"({found.passages[len(found.passages) // 2].quoted()})."
        )
        is_certain = found.fraction >= (_CERTAIN if len(found.passages) >= _FEW else _NEARLY_ALL)
        if not is_certain:
            fix = "Training leaves such pairs out unless data.filters.wrong_language is false, and scoring keeps them."
        elif is_one_stretch or found.fraction < 0.5:
            fix = "Remove those rows, or leave them out with `lines`."
        elif found.language in sample:
            fix = "The sides seem to be swapped or given twice: correct `files` or `columns`."
        else:
            fix = "Correct the language's code, or name another file."
        problems.append(Problem(evidence, fix, is_certain))
    # A corpus that is plainly mislabelled needs another entry, not a filter.
    return problems, bool(strays) and not any(problem.is_certain for problem in problems)


def _passages(texts: Sequence[SampledText]) -> list[SampledText]:
    passages, unfinished = [], None
    # Rows that differ only in their numbers are one piece of evidence, not many.
    distinct = {_NUMBER.sub("", sampled.text): sampled for sampled in texts}
    for sampled in sorted(distinct.values(), key=lambda sampled: sampled.line):
        passage = SampledText(unfinished.line, f"{unfinished.text} {sampled.text}") if unfinished else sampled
        unfinished = passage if length_in_letters(passage.text) < _SHORTEST_PASSAGE else None
        if unfinished is None:
            passages.append(passage)
    return passages


def _strays(code: str, sides: Sample, languages: Sequence[str]) -> _Strays | None:
    """Returns the commonest other language of a side, if all the others together are worth filtering."""
    passages = sides[code]
    if not can_identify(code):
        return _swapped_with_known(code, sides)
    found = [other_language(passage.text, code, languages) for passage in passages]
    counts = Counter(filter(None, found))
    if counts.total() < max(_FEWEST_PASSAGES, _WORTH_FILTERING * len(passages)):
        return None
    language = counts.most_common(1)[0][0]
    return _Strays(language, [p for p, its in zip(passages, found, strict=True) if its == language], passages)


def _swapped_with_known(code: str, sides: Sample) -> _Strays | None:
    """Judges a language that the identifier lacks: is its side in a known language, whose own side is not?

    The second condition spares a creole or a dialect, which may well look like the language beside it.
    """
    for known in sides:
        if can_identify(known) and not are_alike(known, code):
            here, there = ([p for p in sides[side] if identify_language(p.text, [known])] for side in (code, known))
            if len(here) >= _NEARLY_ALL * len(sides[code]) and len(there) < _CERTAIN * len(sides[known]):
                return _Strays(known, here, sides[code])
    return None
