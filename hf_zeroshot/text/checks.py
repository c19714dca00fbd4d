"""What can be seen to be wrong with a translation without knowing either language."""

import re
import unicodedata

# Each fault's name, and how a warning puts it. Only the first four can be told from the two texts alone.
FAULTS = {
    "loop": "the model repeated itself",
    "empty": "the model gave no translation",
    "length": "the translation's length is far from the source's",
    "numbers": "a number has changed or is missing",
    "placement": "the place of a protected span is a guess",
    "unreadable": "the tokenizer can't spell most of the words, so they are left as they were",
    "unwritable": "a character is missing, as the tokenizer has no way to write it",
    "unfinished": "the translation stopped at the limit on its length",
}

_REPEATED = re.compile(r"(.{1,120}?)\1{2,}", re.DOTALL)
_SHORTEST_LOOP = 16
# Added to both lengths, since the ratio of two short strings says little.
_LETTERS_OF_SLACK = 15
_MOST_LENGTH_RATIO = 2
_WORD_SIGNS = re.compile("[\u3400-\u9fff\uf900-\ufaff]")
_SYLLABLE_SIGNS = re.compile("[\u1200-\u139f\u3040-\u30ff\uac00-\ud7af]")
_THOUSANDS_MARK = re.compile(r"(?<=\d)[,.'’٬\s](?=\d{3}(?!\d))")
_DIGITS = re.compile(r"\d+")
_SMALL_INTEGER = re.compile(r"(?<!\d)(?<!\d[.,])(?:1[0-2]|\d)(?![.,]?\d)")
_TWELVE_HOUR_CLOCK = re.compile(r"\d ?[ap]\.?m\b", re.IGNORECASE)


def faults_of(source: str, output: str) -> frozenset[str]:
    """Which of `loop`, `empty`, `length` and `numbers` a translation shows.

    Args:
        source: The text that was translated.
        output: Its translation.

    Example:
        >>> faults_of("It costs 15 euros.", "Es kostet 50 Euro.")
        frozenset({'numbers'})
    """
    if not any(map(str.isalnum, output)):
        has_lost_all = any(map(str.isalnum, source)) or (source.strip() and not output.strip())
        return frozenset({"empty"} if has_lost_all else ())
    shorter, longer = sorted(_letters_in(text) + _LETTERS_OF_SLACK for text in (source, output))
    found = {
        "loop": without_loops(source, output) != output,
        "length": longer > _MOST_LENGTH_RATIO * shorter,
        "numbers": _has_changed_numbers(source, output),
    }
    return frozenset(fault for fault, is_found in found.items() if is_found)


def without_loops(source: str, output: str) -> str:
    """The output with each loop cut to as many rounds as the source has of anything.

    Example:
        >>> without_loops("no no no", "nein " * 50 + "nein")
        'nein nein nein'
    """
    if all(len(run[0]) < _SHORTEST_LOOP for run in _REPEATED.finditer(f"{output} ")):
        return output
    rounds = rounds_in(source)

    kept, position = [], 0
    for run in _REPEATED.finditer(f"{output} "):
        if len(run[0]) >= _SHORTEST_LOOP and _rounds_of(run) > rounds + 1:
            kept += [output[position : run.start()], run[1] * rounds]
            # The limit on length may have ended the loop within a round.
            position = len(output) if run[1].startswith(output[run.end() :]) else run.end()
    return "".join([*kept, output[position:]]).strip() if kept else output


def rounds_in(text: str) -> int:
    """The most times that the text says anything in a row. A `www` or a `...` is too short to count."""
    # The last round may end in a full stop where the others have a comma.
    words = re.sub(r"\W+", " ", f"{text} ").casefold()
    runs = [*_REPEATED.finditer(text), *_REPEATED.finditer(words)]
    return max((_rounds_of(run) for run in runs if _letters_in(run[0]) > _SHORTEST_LOOP / 4), default=1)


def _rounds_of(run: re.Match[str]) -> int:
    return len(run[0]) // len(run[1])


def _letters_in(text: str) -> int:
    """A sign that spells a word or a syllable counts as several."""
    return len(" ".join(text.split())) + 2 * len(_WORD_SIGNS.findall(text)) + len(_SYLLABLE_SIGNS.findall(text))


def _has_changed_numbers(source: str, output: str) -> bool:
    if not _DIGITS.search(source):
        return False
    # `5 100` may be one number or two.
    if _numbers_in(source) <= _numbers_in(output):
        return False
    source, output = (_THOUSANDS_MARK.sub("", text) for text in (source, output))
    wanted, written = _numbers_in(source), _numbers_in(output)
    missing, added = wanted - written, written - wanted
    if _TWELVE_HOUR_CLOCK.search(f"{source} {output}"):
        for hour in range(1, 13):
            if (both := {str(hour), str(hour + 12)}) & missing and both & written:
                missing, added = missing - both, added - both
    # A small number may be spelt out, unless another has taken its place.
    may_be_words = _numbers_in(" ".join(_SMALL_INTEGER.findall(source)))
    return bool(missing if added else missing - may_be_words)


def _numbers_in(text: str) -> set[str]:
    """In ASCII digits. Zeros are left out, as `10:00` may become `10`."""
    numbers = ("".join(str(unicodedata.decimal(digit)) for digit in run).lstrip("0") for run in _DIGITS.findall(text))
    return set(filter(None, numbers))
