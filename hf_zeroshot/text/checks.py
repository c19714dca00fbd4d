"""Finds what can be seen to be wrong with a translation, without a reference."""

import re
from collections.abc import Iterable

import regex

from hf_zeroshot.text.identification import are_alike, can_identify, evidence_of, other_language
from hf_zeroshot.text.language_data import letters_of
from hf_zeroshot.text.marked_text import UNSPACED, Tokenizer
from hf_zeroshot.text.quantities import has_changed_quantities

# Each fault's name, and how a warning puts it.
FAULTS = {
    "loop": "the model repeated itself",
    "empty": "the model gave no translation",
    "length": "the translation's length is far from the source's",
    "numbers": "a number or its unit has changed or is missing",
    "language": "the translation is in another language",
    "untranslated": "the source came back untranslated",
    "placement": "the place of a protected span is a guess",
    "unreadable": "the tokenizer can't spell most of the words, so they are left as they were",
    "unwritable": "a character is missing, as the tokenizer has no way to write it",
    "unfinished": "the translation stopped at the limit on its length",
}
# Those that `find_faults` can tell from the two texts alone.
TEXT_FAULTS = ("loop", "empty", "length", "numbers", "language", "untranslated")

# The faults of output that is not in the target language, which a pivot may cure.
OFF_TARGET = frozenset({"language", "untranslated"})

_REPEATED = re.compile(r"(.{1,120}?)\1{2,}", re.DOTALL)
_SHORTEST_LOOP = 16
# Added to both lengths, since the ratio of two short strings says little.
_LETTERS_OF_SLACK = 15
_MOST_LENGTH_RATIO = 2
# How many letters a sign stands for, where it spells a word or a syllable.
_LETTERS_IN = {
    re.compile("[\u3400-\u9fff\uf900-\ufaff]"): 3,
    re.compile("[\u1200-\u139f\u3040-\u30ff\uac00-\ud7af]"): 2,
}
_DENSE_SCRIPT = re.compile("|".join(script.pattern for script in _LETTERS_IN))
_WORD = regex.compile(rf"[{UNSPACED}]{{1,2}}|(?:(?![{UNSPACED}])[\p{{L}}\p{{M}}])+")
_CAPITALISED_WORD = regex.compile(r"\p{Lu}[\p{Ll}\p{Lu}\p{M}]*")
_SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}\W*$")
_LONGEST_NAME = 4
_MOST_CANDIDATES = 80


def find_faults(
    source: str, translation: str, source_language: str, target_language: str, languages: Iterable[str] = ()
) -> frozenset[str]:
    """Finds which of `TEXT_FAULTS` a translation has.

    Args:
        source: The text that was translated. Masks such as `[1]` may be in it, and count as numbers.
        translation: Its translation.
        source_language: The source's language, in any spelling.
        target_language: The language wanted.
        languages: Others that the model writes. Output in one of these, in English or in the source's language is
            caught on less evidence than output in any other language.

    Example:
        >>> from hf_zeroshot.text.checks import find_faults
        >>> find_faults("It costs 15 euros.", "Es kostet 50 Euro.", "en", "de")
        frozenset({'numbers'})
    """
    if not any(map(str.isalnum, translation)):
        has_lost_all = any(map(str.isalnum, source)) or (source.strip() and not translation.strip())
        return frozenset({"empty"} if has_lost_all else ())
    lengths = (length_in_letters(" ".join(text.split())) for text in (source, translation))
    shorter, longer = sorted(length + _LETTERS_OF_SLACK for length in lengths)
    rivals = [source_language, "en", *languages]
    found = {
        "loop": without_loops(source, translation) != translation,
        "length": longer > _MOST_LENGTH_RATIO * shorter,
        "numbers": has_changed_quantities(source, translation, source_language, target_language),
        "language": other_language(_without_names(source, translation), target_language, rivals) is not None,
        "untranslated": _is_untranslated(source, translation, source_language, target_language),
    }
    return frozenset(fault for fault, is_found in found.items() if is_found)


def _without_names(source: str, translation: str) -> str:
    """Removes the capitalised words that the source has too, since a name says nothing of the language around it."""
    names = set(_CAPITALISED_WORD.findall(source))
    return _each_word_once(_CAPITALISED_WORD.sub(lambda word: "" if word[0] in names else word[0], translation))


def _each_word_once(text: str) -> str:
    """Drops repeats, so that `ha ha ha` is no more evidence of a language than `ha`."""
    return " ".join(dict.fromkeys(text.split()))


def _is_untranslated(source: str, translation: str, source_language: str, target_language: str) -> bool:
    """Tells whether the translation has just the source's words, and those are neither a name nor in the target."""
    words = _WORD.findall(source)
    if not words or are_alike(source_language, target_language):
        return False
    if "".join(words).casefold() != "".join(_WORD.findall(translation)).casefold():
        return False
    words = set(words)
    ordinary = sum(len(word) > 1 and word == word.lower() for word in words)
    if can_identify(target_language):
        evidence = evidence_of(_each_word_once(source))
        if can_identify(source_language) and evidence.favours(source_language, over=target_language):
            return ordinary > 0 or len(words) > _LONGEST_NAME or bool(_SENTENCE_END.search(source[-20:]))
        if evidence.fits(target_language):
            return False
    return ordinary > max(1, len(words) / 2)


def missing_character(before: str, after: str, language: str, tokenizer: Tokenizer) -> str:
    """Guesses which letter a model wanted where it wrote `<unk>`: of those that it can't write, the one that fits best.

    It gives "" where no letter of the language is lost, or far too many are.
    """
    lost = sorted(tokenizer.lost_characters(letters_of(language), as_target=True))
    if not lost or len(lost) > _MOST_CANDIDATES or not can_identify(language):
        return ""
    # The identifier knows small letters best, so the place decides between a small letter and its capital.
    lost = [letter for letter in lost if letter.islower() or not before[-1:].isalpha()] or lost
    starts_text = not before.strip()
    return max(
        lost,
        key=lambda letter: (
            evidence_of(before + letter.lower() + after).score(language),
            letter.isupper() == starts_text,
        ),
    )


def without_loops(source: str, output: str) -> str:
    """Cuts each loop in the output to as many rounds as the source has of anything."""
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
    """Counts the most times that the text says anything in a row. A `www` or a `...` is too short to count."""
    # The last round may end in a full stop where the others have a comma.
    words = re.sub(r"\W+", " ", f"{text} ").casefold()
    runs = [*_REPEATED.finditer(text), *_REPEATED.finditer(words)]
    long_runs = (run for run in runs if length_in_letters(" ".join(run[0].split())) > _SHORTEST_LOOP / 4)
    return max(map(_rounds_of, long_runs), default=1)


def _rounds_of(run: re.Match[str]) -> int:
    return len(run[0]) // len(run[1])


def length_in_letters(text: str) -> int:
    """Measures a text's length alike in every script: a sign that spells a word or a syllable counts as several."""
    if text.isascii() or not _DENSE_SCRIPT.search(text):
        return len(text)
    return len(text) + sum((letters - 1) * len(script.findall(text)) for script, letters in _LETTERS_IN.items())
