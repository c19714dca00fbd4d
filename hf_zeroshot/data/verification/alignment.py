"""Finds stretches of a corpus whose sides do not translate each other, from their lengths alone.

A long sentence has a long translation, in any language. So the sides' lengths are strongly correlated where the rows
line up, and hardly at all where one side is shifted, shuffled or sorted by itself.
"""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pyarrow
import pyarrow.compute

from hf_zeroshot.data.verification.problems import Problem
from hf_zeroshot.languages.directions import Direction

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


@dataclass(frozen=True)
class _Stretch:
    start: int
    end: int
    correlation: float
    shift: int  # how many rows later the second side has the translation; 0 if no shift explains it


def alignment_problem(text: pyarrow.Table, direction: Direction, positions: range) -> Problem | None:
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
        where = f"{lines} line{'s' * (lines > 1)} {'later' if first.shift > 0 else 'earlier'}"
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
