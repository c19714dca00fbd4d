"""The one verifier, which every corpus passes whether a recipe or a script gives it."""

from collections.abc import Sequence

import numpy as np
import pyarrow
from pydantic import BaseModel

from hf_zeroshot.data.arrow_tables import gathered
from hf_zeroshot.data.cleaning.matching import bare_text
from hf_zeroshot.data.verification.alignment import alignment_problem
from hf_zeroshot.data.verification.preprocessing import preprocessing_of
from hf_zeroshot.data.verification.problems import Problem
from hf_zeroshot.data.verification.sample import Sample, SampledText
from hf_zeroshot.data.verification.wrong_language import language_problems
from hf_zeroshot.languages.directions import Direction, languages_of

_SAMPLED_ROWS = 400
_SAMPLED_CHARACTERS = 300


class Findings(BaseModel):
    """What the verifier found in one corpus. It is cached with the text."""

    problems: list[Problem] = []
    mixes_languages: bool = False  # whether some rows are in another language, so that the filter is worth its time
    preprocessing: dict[str, list[str]] = {}


def verify(
    text: pyarrow.Table, directions: Sequence[Direction], positions: range, languages: Sequence[str]
) -> Findings:
    """Checks a corpus's languages and form on a sample, and its alignment on all its rows.

    Args:
        text: One column a language, in chunks of `CHUNK_ROWS` rows.
        directions: Those that are used. Monolingual text has none, and all its columns are checked.
        positions: Where each row stands in the corpus, from 0.
        languages: All those of the run.
    """
    sample = _sample(text, languages_of(directions) or text.column_names, positions)
    problems, mixes_languages = language_problems(sample, list(dict.fromkeys([*text.column_names, *languages])))
    # A side that is out of line is so with every other, so one partner for each is enough.
    partners = {frozenset(pair): pair for code in sample for pair in [d for d in directions if code in d][:1]}
    misaligned = (alignment_problem(text, direction, positions) for direction in partners.values())
    if problem := max(filter(None, misaligned), key=lambda problem: problem.is_certain, default=None):
        problems.append(problem)
    done = {code: found for code, texts in sample.items() if (found := preprocessing_of(texts, code)) is not None}
    return Findings(problems=problems, mixes_languages=mixes_languages, preprocessing=done)


def _sample(text: pyarrow.Table, languages: Sequence[str], positions: range) -> Sample:
    """Takes one row from each of many equal stretches. Text that two sides share is left out, as it is in neither."""
    count = min(len(text), _SAMPLED_ROWS)
    bounds = np.arange(count + 1) * len(text) // max(count, 1)
    # Not at even steps, which could fall in with a pattern in the corpus.
    rows = np.random.default_rng(0).integers(bounds[:-1], bounds[1:])
    sample: Sample = {code: [] for code in languages}
    columns = [gathered(text[code], rows).to_pylist() for code in languages]
    for row, texts in zip(rows.tolist(), zip(*columns, strict=True), strict=True):
        words = [bare_text(sentence[:_SAMPLED_CHARACTERS]) for sentence in texts]
        for code, sentence, bare in zip(languages, texts, words, strict=True):
            if bare and words.count(bare) == 1:
                sample[code].append(SampledText(positions[row] + 1, sentence[:_SAMPLED_CHARACTERS]))
    return sample
