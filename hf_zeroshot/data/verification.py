"""Checks that a corpus is the parallel text that it claims to be, whether a recipe or a script brings it."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow
import pyarrow.compute
from pydantic import BaseModel

from hf_zeroshot.common.cache import gathered
from hf_zeroshot.common.directions import Direction, languages_of
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.languages import english_name
from hf_zeroshot.data.cleaning import bare_text
from hf_zeroshot.text.checks import length_in_letters
from hf_zeroshot.text.identification import are_alike, can_identify, identify_language, other_language

logger = logging.getLogger(__name__)

_SAMPLED_ROWS, _SAMPLED_CHARACTERS, _QUOTED_CHARACTERS = 400, 300, 60

Lines = dict[int, str]  # text from all over one side of a corpus, in order, by its line from 1


class Problem(NamedTuple):
    """One finding, as sentences that follow the corpus's name."""

    evidence: str
    fix: str
    is_certain: bool  # or else it is a close call


def report(name: str, problems: Sequence[Problem], strict: bool = True) -> None:
    """Stops at a corpus with a certain problem, and gives one warning for a corpus with only close calls.

    Args:
        strict: False to warn of certain problems too, and go on.
    """
    certain = [problem for problem in problems if problem.is_certain]
    shown = certain or problems
    fixes = dict.fromkeys(problem.fix for problem in shown)
    message = " ".join([f"{name}:", *(problem.evidence for problem in shown), *fixes])
    if certain and strict:
        raise UsageError(
            f"{message} To use it as it is, set verify: false on its entry, or verify_data=False in a script."
        )
    if certain:
        logger.warning(f"warning: {message} Training would stop here, unless the entry has verify: false.")
    elif problems:
        logger.warning(f"warning: {message}")


# Finds stretches of a corpus whose sides do not translate each other, from their lengths alone.
#
# A long sentence has a long translation, in any language. So the sides' lengths are strongly correlated where the rows
# line up, and hardly at all where one side is shifted, shuffled or sorted by itself.

_WINDOW_ROWS = 50
_FEWEST_ROWS = 30
_MOST_SHIFT = 10
# Lengths say nothing in a word list, nor among rows of nearly equal length, as in a corpus that is sorted by it.
_LEAST_MEAN_CHARACTERS = 20  # on the longer side
_LEAST_MEAN_BYTES = 15  # on the shorter side
_LEAST_SPREAD = 0.2  # the standard deviation of the logarithms
# Correlations. A stretch of suspect windows is misaligned if it is unrelated on average, or far better when shifted.
_SUSPECT, _UNRELATED, _ALIGNED, _FAR_BETTER = 0.5, 0.3, 0.6, 0.35
# By chance, a sound corpus has a poor window or two in a row.
_FEWEST_WINDOWS = 3
_CERTAIN_FRACTION = 0.2
# In logarithms, two lengths that differ by more than this are simply unrelated.
_MOST_MISMATCH = 0.5


class _Stretch(NamedTuple):
    start: int
    end: int
    correlation: float
    shift: int  # how many rows later the second side has the translation; 0 if no shift explains it


def _alignment_problem(text: pyarrow.Table, direction: Direction, positions: range) -> Problem | None:
    """Checks all the rows of two languages, and names the line where the first misaligned stretch starts.

    Args:
        positions: Where each row of `text` stands in the corpus, from 0.
    """
    characters = [pyarrow.compute.utf8_length(text[code]).to_numpy() for code in direction]
    filled = np.flatnonzero((characters[0] > 0) & (characters[1] > 0))
    if len(filled) < _FEWEST_ROWS:
        return None
    sizes = [pyarrow.compute.binary_length(text[code]).to_numpy()[filled] for code in direction]
    characters = [side[filled] for side in characters]
    x, y = (np.log(side, dtype=np.float32) for side in characters)
    width = len(x) // max(1, len(x) // _WINDOW_ROWS) if len(x) < _WINDOW_ROWS**2 else _WINDOW_ROWS
    can_judge = (
        (np.maximum(*(_windows(side, width).mean(1) for side in characters)) >= _LEAST_MEAN_CHARACTERS)
        & (np.minimum(*(_windows(side, width).mean(1) for side in sizes)) >= _LEAST_MEAN_BYTES)
        & (np.minimum(_windows(x, width).std(1), _windows(y, width).std(1)) >= _LEAST_SPREAD)
    )
    stretches = _misaligned(x, y, width, np.flatnonzero(can_judge))
    if not stretches:
        return None

    first, count = stretches[0], sum(stretch.end - stretch.start for stretch in stretches)
    line = positions[filled[_first_misaligned_row(x, y, first, width)]] + 1
    if first.shift:
        lines = abs(first.shift) * positions.step
        where = f"{lines} {'line' if lines == 1 else 'lines'} {'later' if first.shift > 0 else 'earlier'}"
        evidence = f"The sides slip near line {line:,}: from there, the '{direction[1]}' translation stands {where}."
        fix = f"Compare the '{direction[0]}' and '{direction[1]}' text at that line, and restore the missing line."
    else:
        evidence = f"From near line {line:,}, the '{direction[0]}' and '{direction[1]}' sides do not match."
        fix = "Was one side shifted, shuffled or sorted by itself? Each row must hold translations of one sentence."
    evidence += (
        f" About {count:,} of {len(x):,} rows are out of line: the sides' lengths correlate at "
        f"{first.correlation:.2f} there, and those of translations at about 0.9."
    )
    is_certain = count >= _CERTAIN_FRACTION * len(x) and bool(first.shift or count >= _WINDOW_ROWS)
    return Problem(evidence, fix, is_certain)


def _windows(values: np.ndarray, width: int) -> np.ndarray:
    return values[: len(values) // width * width].reshape(-1, width)


def _correlations(x: np.ndarray, y: np.ndarray, width: int) -> np.ndarray:
    x, y = (side - side.mean(1, keepdims=True) for side in (_windows(x, width), _windows(y, width)))
    return (x * y).sum(1) / np.maximum(np.sqrt((x * x).sum(1) * (y * y).sum(1)), 1e-9)


def _shifted(y: np.ndarray, start: int, end: int, shift: int) -> np.ndarray:
    return y.take(np.arange(start, end) + shift, mode="clip")


def _misaligned(x: np.ndarray, y: np.ndarray, width: int, judged: np.ndarray) -> list[_Stretch]:
    correlations, stretches = _correlations(x, y, width), []
    for is_suspect, group in groupby(judged.tolist(), key=lambda window: correlations[window] < _SUSPECT):
        if not is_suspect:
            continue
        windows = list(group)
        start, end, correlation = windows[0] * width, (windows[-1] + 1) * width, float(correlations[windows].mean())
        # The sides may slip again further on, so the shift is looked for in the first windows.
        head = min(end, start + 2 * width)
        by_shift = {
            shift: float(_correlations(x[start:head], _shifted(y, start, head, shift), width).max())
            for shift in range(-_MOST_SHIFT, _MOST_SHIFT + 1)
        }
        shift = max(by_shift, key=by_shift.__getitem__)
        if by_shift[shift] > max(_ALIGNED, by_shift[0] + _FAR_BETTER):
            stretches.append(_Stretch(start, end, correlation, shift))
        elif correlation < _UNRELATED and len(windows) >= min(_FEWEST_WINDOWS, len(correlations)):
            stretches.append(_Stretch(start, end, correlation, 0))
    return stretches


def _first_misaligned_row(x: np.ndarray, y: np.ndarray, stretch: _Stretch, width: int) -> int:
    """Finds the row before which the lengths match best as they stand, and after which they match best shifted."""
    start, end = max(0, stretch.start - width), stretch.start + width
    usual = np.median(x) - np.median(y)

    def mismatch(shift: int) -> np.ndarray:
        return np.minimum(np.abs(x[start:end] - _shifted(y, start, end, shift) - usual), _MOST_MISMATCH)

    otherwise = mismatch(stretch.shift) if stretch.shift else _MOST_MISMATCH / 2
    return start + int(np.argmin(np.append(0, np.cumsum(mismatch(0) - otherwise))[:-1]))


# Finds text that was prepared for another toolkit: cut into subwords, tokenised or lower-cased.

SUBWORDS, TOKENISED, LOWER_CASED = "cut into subwords", "tokenised", "lower-cased"
_SUBWORD_MARK = re.compile(r"\w@@ \w|(?:^| )▁\w")
# Only full stops and commas tell, since French puts a space before other marks.
_STOP = re.compile(r"[.,](?: |$)")
_SPACED_STOP = re.compile(r"\w [.,](?: |$)")
_FEWEST_SENTENCES = 8
_FEWEST_WORDS = 3
_IDENTIFIED_SENTENCES = 20

# For each language whose sample is large enough to tell, what was done to its text. Plain text has an empty list.
Preprocessing = Mapping[str, Sequence[str]]


def _preprocessing_of(lines: Lines, language: str) -> list[str] | None:
    """Names what was done to one side's text, or returns None if it has too few sentences to tell."""
    sentences = [text for text in lines.values() if text.count(" ") >= _FEWEST_WORDS - 1]
    if len(sentences) < _FEWEST_SENTENCES:
        return None
    with_stops = list(filter(_STOP.search, sentences))
    cased = [sentence for sentence in sentences if sentence.islower() or sentence != sentence.lower()]
    found = {
        SUBWORDS: sum(bool(_SUBWORD_MARK.search(sentence)) for sentence in sentences) > 0.1 * len(sentences),
        TOKENISED: sum(bool(_SPACED_STOP.search(s)) for s in with_stops) > max(0.7 * len(with_stops), _FEWEST_WORDS),
        # Georgian letters count as small ones, though no sentence starts with a capital.
        LOWER_CASED: sum(s.islower() and s != s.title() for s in cased) > max(0.98 * len(cased), len(sentences) / 2),
    }
    names = [name for name, is_found in found.items() if is_found]
    # Nobody can say how a language that the identifier does not recognise is usually written.
    is_in_doubt, start = names and SUBWORDS not in names, " ".join(sentences[:_IDENTIFIED_SENTENCES])
    return None if is_in_doubt and not identify_language(start, [language]) else names


def warn_of_preprocessing(training: Mapping[str, Preprocessing], scored: Mapping[str, Preprocessing]) -> None:
    """Warns once of each corpus that has subword marks, or that is less plain than the text it will meet.

    Args:
        training: The training corpora, by name.
        scored: The validation and test corpora. Where no training text of a language is known, they meet plain text.
    """
    for corpora, others in ((training, scored), (scored, training)):
        for name, sides in corpora.items():
            found = []
            for language, done in sides.items():
                met = [other[language] for other in others.values() if language in other]
                met = met or ([()] if corpora is scored else [])
                if named := [step for step in done if step == SUBWORDS or any(step not in other for other in met)]:
                    found.append(f"the '{language}' text is {' and '.join(named)}")
            if found:
                logger.warning(f"warning: {name}: {', and '.join(found)}. That lowers scores. Use the original text.")


# Finds a side that is, in whole or in part, in another language than it claims.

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
_MISLABELLED = "If the sides are swapped or mislabelled, correct `files` or `columns`. Else remove those rows."
_FILTERED = "Training leaves such pairs out unless data.filters.wrong_language is false, and scoring keeps them."


def _language_problems(sample: dict[str, Lines], languages: Sequence[str]) -> tuple[list[Problem], bool]:
    """Returns a problem for each side with text that is clearly in another language, and whether to filter by it.

    Args:
        languages: All those of the run, which a side is the likeliest to be in by mistake.
    """
    sides = {code: passages for code, lines in sample.items() if len(passages := _passages(lines)) >= _FEWEST_PASSAGES}
    problems, has_strays = [], False
    for code, passages in sides.items():
        found = _other_languages(code, sides, languages)
        if len(found) < max(_FEWEST_PASSAGES, _WORTH_FILTERING * len(passages)):
            continue
        has_strays, language = True, Counter(found.values()).most_common(1)[0][0]
        strays = [line for line in found if found[line] == language]
        if len(strays) < max(_FEWEST_PASSAGES, _WORTH_A_WARNING * len(passages)):
            continue
        middle = strays[len(strays) // 2]
        evidence = (
            f"{len(strays)} of {len(passages)} samples of the '{code}' text are in {english_name(language)}, from "
            f"about line {strays[0]:,} to {strays[-1]:,} (line {middle:,}: {passages[middle][:_QUOTED_CHARACTERS]!r})."
        )
        is_certain = len(strays) / len(passages) >= (_CERTAIN if len(strays) >= _FEW else _NEARLY_ALL)
        fix = _MISLABELLED if is_certain else _FILTERED
        problems.append(Problem(evidence, fix, is_certain))
    # A corpus that is plainly mislabelled needs another entry, not a filter.
    return problems, has_strays and not any(problem.is_certain for problem in problems)


def _passages(lines: Lines) -> Lines:
    passages: Lines = {}
    start, words = 0, ""
    # Rows that differ only in their numbers are one piece of evidence, not many.
    for line in sorted({_NUMBER.sub("", text): line for line, text in lines.items()}.values()):
        start, words = (start, f"{words} {lines[line]}") if words else (line, lines[line])
        if length_in_letters(words) >= _SHORTEST_PASSAGE:
            passages[start], words = words, ""
    return passages


def _other_languages(code: str, sides: dict[str, Lines], languages: Sequence[str]) -> dict[int, str]:
    """Returns, by line, the language of each of a side's passages that is in another.

    A language that the identifier lacks is judged only if its side is in a known language, whose own side is not. The
    second condition spares a creole or a dialect, which may well look like the language beside it.
    """
    if can_identify(code):
        return {line: other for line, text in sides[code].items() if (other := other_language(text, code, languages))}
    for known in sides:
        if can_identify(known) and not are_alike(known, code):
            here, there = (
                [n for n, text in sides[s].items() if identify_language(text, [known])] for s in (code, known)
            )
            if len(here) >= _NEARLY_ALL * len(sides[code]) and len(there) < _CERTAIN * len(sides[known]):
                return dict.fromkeys(here, known)
    return {}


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
    problems, mixes_languages = _language_problems(sample, list(dict.fromkeys([*text.column_names, *languages])))
    # A side that is out of line is so with every other, so one partner for each is enough.
    partners = {frozenset(pair): pair for code in sample for pair in [d for d in directions if code in d][:1]}
    misaligned = (_alignment_problem(text, direction, positions) for direction in partners.values())
    if problem := max(filter(None, misaligned), key=lambda problem: problem.is_certain, default=None):
        problems.append(problem)
    done = {code: found for code, texts in sample.items() if (found := _preprocessing_of(texts, code)) is not None}
    return Findings(problems=problems, mixes_languages=mixes_languages, preprocessing=done)


def _sample(text: pyarrow.Table, languages: Sequence[str], positions: range) -> dict[str, Lines]:
    """Takes one row from each of many equal stretches. Text that two sides share is left out, as it is in neither."""
    count = min(len(text), _SAMPLED_ROWS)
    bounds = np.arange(count + 1) * len(text) // max(count, 1)
    # Not at even steps, which could fall in with a pattern in the corpus.
    rows = np.random.default_rng(0).integers(bounds[:-1], bounds[1:])
    sample: dict[str, Lines] = {code: {} for code in languages}
    columns = [gathered(text[code], rows).to_pylist() for code in languages]
    for row, texts in zip(rows.tolist(), zip(*columns, strict=True), strict=True):
        words = [bare_text(sentence[:_SAMPLED_CHARACTERS]) for sentence in texts]
        for code, sentence, bare in zip(languages, texts, words, strict=True):
            if bare and words.count(bare) == 1:
                sample[code][positions[row] + 1] = sentence[:_SAMPLED_CHARACTERS]
    return sample
