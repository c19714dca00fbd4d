"""Finds what can be seen to be wrong with a translation, without a reference."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, cached_property
from itertools import filterfalse, islice, pairwise, product
from typing import Self

import regex

from hf_zeroshot.text.identification import are_alike, can_identify, evidence_of, other_language
from hf_zeroshot.text.language_data import letters_of, magnitude_names, plain_code, unit_names
from hf_zeroshot.text.spans import OPTION, PLACEHOLDERS, UNSPACED, Tokenizer, without_accelerator

_DIGIT = re.compile(r"\d")
_NUMBER = re.compile(
    r"(?P<time>(?<![\d.,:])(?P<hour>[01]?\d|2[0-4])(?::| ?h ?|[点時时])(?P<minute>[0-5]\d)(?![.,:]?\d))"
    r"|\d+(?:[.,]\d+)*"
)
_THOUSANDS_SPACE = re.compile(r"(?<=\d)['’\s](?=\d{3}(?!\d))")
_GROUPED = re.compile(r"([1-9]\d{0,2}(?:([.,])(?:\d\d\2)*\d{3})(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?")
_DOTTED_TIME = re.compile(r"([01]?\d|2[0-4])\.([0-5]\d)")
_TWELVE_HOUR_CLOCK = re.compile(r"\d ?[ap]\.?m\b")
_MINUS_SIGN = re.compile(r"(?<![^\s(\[:=\u3000-\u9fff])(?<!\d\s)[-−–][$€£¥]?$")
_MINUS_WORD = re.compile(
    r"minus|moins|menos?\b|минус|мінус|eksi|zero|null|cero|zéro|нуля|零下|负|負|マイナス|الصفر|سالب"
)
_CURRENCY_SIGNS = {"$": ["USD"], "€": ["EUR"], "£": ["GBP"], "¥": ["JPY", "CNY"], "₽": ["RUB"], "₹": ["INR"]}
_CURRENCY_CODES = {code.lower(): [code] for codes in _CURRENCY_SIGNS.values() for code in codes}
# CLDR lacks these, and has a few names that are far more often ordinary words.
_MORE_MAGNITUDES = {"bn": 10**9, "百": 100, "千": 1000, "百万": 10**6, "千万": 10**7, "百萬": 10**6, "千萬": 10**7}
_NOT_UNITS = {"in", "st", "a", "d", "j", "s", "c", "y", "w", "г", "с", "ч", "ac", "pt", "gal", "to", "des", "won"}
_MOST_SPELT_OUT = 12
# What a translator may convert, in the metric unit of its dimension.
_METRIC_SIZES = {
    **{"length-kilometer": 1000, "length-meter": 1, "length-centimeter": 0.01, "length-millimeter": 0.001},
    **{"length-mile": 1609, "length-yard": 0.914, "length-foot": 0.305, "length-inch": 0.0254},
    **{"mass-kilogram": 1, "mass-gram": 0.001, "mass-pound": 0.454, "mass-ounce": 0.0283, "mass-stone": 6.35},
    **{"volume-liter": 1, "volume-milliliter": 0.001, "volume-gallon": 3.79, "volume-pint": 0.473},
    **{"temperature-celsius": 1, "temperature-fahrenheit": 1 / 1.8},
}
_ROUNDING = 0.05
_MOST_COMPARED = 50  # numbers of one text that the other lacks as they are, which keeps time linear
_Value = Decimal | tuple[int, int]  # a tuple is a time of day


@dataclass(frozen=True)
class _Quantity:
    """A number as written, with every way to read it."""

    readings: frozenset[_Value]
    magnitude: int  # of the word after it, such as `million`
    units: frozenset[str]
    is_negative: bool

    @cached_property
    def values(self) -> set[_Value]:
        return {x * self.magnitude if isinstance(x, Decimal) and self.magnitude > 1 else x for x in self.readings}

    @cached_property
    def metric_sizes(self) -> list[tuple[str, float]]:
        """Its dimension and its size in metric units, if it has a unit that a translator may convert."""
        values = [float(-x if self.is_negative else x) for x in self.values if isinstance(x, Decimal)]
        return [
            (unit.partition("-")[0], (value - 32 if unit.endswith("fahrenheit") else value) * _METRIC_SIZES[unit])
            for unit, value in product(self.units & _METRIC_SIZES.keys(), values)
        ]

    def agrees_with(self, other: Self, signs_count: bool) -> bool:
        """Tells whether the two say the same, in one unit or rightly converted."""
        if self.units and other.units and not self.units & other.units:
            sizes = product(self.metric_sizes, other.metric_sizes)
            return any(kind == its and math.isclose(a, b, rel_tol=_ROUNDING) for (kind, a), (its, b) in sizes)
        # A word such as `million` may be there in a form that CLDR does not have.
        if 1 in (self.magnitude, other.magnitude):
            has_same_value = bool((self.values | self.readings) & (other.values | other.readings))
        else:
            has_same_value = bool(self.values & other.values)
        return has_same_value and (self.is_negative == other.is_negative or not signs_count)


@dataclass(frozen=True)
class _Vocabulary:
    """The words of one language that may follow a number."""

    units: dict[str, list[str]]
    magnitudes: dict[str, int]
    unit_pattern: re.Pattern[str]
    magnitude_pattern: re.Pattern[str]


def has_changed_quantities(source: str, translation: str, source_language: str, target_language: str) -> bool:
    """Tells whether a number of the source is missing from the translation, or has another value, sign or unit.

    A measure may be rightly converted, and a small number may be spelt out unless another has taken its place.
    A unit counts only where both texts have one that CLDR names, since a language may inflect it past recognition.
    """
    if not _DIGIT.search(source):
        return False
    source, translation = _normalised(source), _normalised(translation)
    on_twelve_hour_clock = bool(_TWELVE_HOUR_CLOCK.search(f"{source} {translation}"))
    signs_count = not (_MINUS_WORD.search(source) or _MINUS_WORD.search(translation))

    def readings(text: str, language: str) -> list[list[_Quantity]]:
        # `5 100` may be one number or two.
        forms = dict.fromkeys([_THOUSANDS_SPACE.sub("", text), text])
        return [_quantities(form, _vocabulary(plain_code(language)), on_twelve_hour_clock) for form in forms]

    written = readings(translation, target_language)
    return all(_differ(one, other, signs_count) for one in readings(source, source_language) for other in written)


def _differ(wanted: list[_Quantity], written: list[_Quantity], signs_count: bool) -> bool:
    def unmatched(own: list[_Quantity], others: list[_Quantity]) -> list[_Quantity]:
        unequal = islice(filterfalse(set(others).__contains__, own), _MOST_COMPARED)
        return [one for one in unequal if not any(one.agrees_with(other, signs_count) for other in others)]

    missing = [quantity for quantity in unmatched(wanted, written) if 0 not in quantity.readings]
    may_be_words = not any(quantity.readings.isdisjoint(range(_MOST_SPELT_OUT + 1)) for quantity in missing)
    return bool(missing and (not may_be_words or unmatched(written, wanted)))


def _normalised(text: str) -> str:
    if not text.isascii():
        text = _DIGIT.sub(lambda digit: str(unicodedata.decimal(digit[0])), text).replace("٫", ".").replace("٬", ",")
    return " ".join(text.lower().split())


def _quantities(text: str, vocabulary: _Vocabulary, on_twelve_hour_clock: bool) -> list[_Quantity]:
    quantities = []
    for found in _NUMBER.finditer(text):
        before = text[max(0, found.start() - 4) : found.start()]
        word = vocabulary.magnitude_pattern.match(text, found.end())
        units = _CURRENCY_SIGNS.get(before.rstrip()[-1:]) or _CURRENCY_CODES.get(before.strip())
        for end in ([word.end()] if word else []) + [found.end()]:
            if not units and (unit := vocabulary.unit_pattern.match(text, end)):
                units = vocabulary.units[unit[1]]
        is_negative = bool(_MINUS_SIGN.search(text, max(0, found.start() - 2), found.start()))
        for readings in _readings(found, on_twelve_hour_clock):
            magnitude = vocabulary.magnitudes[word[1]] if word else 1
            quantities.append(_Quantity(frozenset(readings), magnitude, frozenset(units or ()), is_negative))
    return quantities


def _readings(found: re.Match[str], on_twelve_hour_clock: bool) -> list[set[_Value]]:
    """Gives the ways to read each number in a match. A date or a version holds several numbers."""
    if found["time"]:
        return [_times(int(found["hour"]), int(found["minute"]), on_twelve_hour_clock)]
    parts = re.split("[.,]", found[0])
    readings: set[_Value] = set()
    if grouped := _GROUPED.fullmatch(found[0]):
        readings.add(Decimal(f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}"))
    # `1,000` is never 1, but `3.142` may be what `3.1420` is.
    if len(parts) <= 2 and not (grouped and parts[-1].endswith("00")):
        readings.add(Decimal(".".join(parts)))
    if time := _DOTTED_TIME.fullmatch(found[0]):
        readings |= _times(int(time[1]), int(time[2]), on_twelve_hour_clock)
    elif on_twelve_hour_clock and len(parts) == 1 and Decimal(parts[0]) <= 24:
        readings |= _times(int(parts[0]), 0, True)
    return [readings] if readings else [{Decimal(part)} for part in parts]


def _times(hour: int, minute: int, on_twelve_hour_clock: bool) -> set[_Value]:
    hours = {hour, hour % 12 + 12} if on_twelve_hour_clock else {hour}
    return {(each, minute) if minute else Decimal(each) for each in hours}


@cache
def _vocabulary(code: str) -> _Vocabulary:
    # Symbols such as `km` are the same nearly everywhere, and a model may leave an English name as it is.
    names = unit_names("en") | unit_names(code) | _CURRENCY_SIGNS | _CURRENCY_CODES
    units = {name: meanings for name, meanings in names.items() if name not in _NOT_UNITS}
    # Many languages have one word for both pounds.
    pounds = {"GBP", "mass-pound"}
    units |= {name: [*meanings, *pounds] for name, meanings in units.items() if pounds.intersection(meanings)}
    magnitudes = _MORE_MAGNITUDES | magnitude_names(code)
    lead = r"\.?[ -]?(?:d[ei] |d['’])?"  # French and its relatives say "2 millions de dollars".
    return _Vocabulary(units, magnitudes, _any_word(units, lead), _any_word(magnitudes, "[ -]?"))


def _any_word(names: Iterable[str], lead: str) -> re.Pattern[str]:
    """Matches the longest of the names. A long one may have an ending, and one in Chinese needs no space after it."""
    choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.compile(
        rf"{lead}({choices})(?:(?<=[\u0e00-\u0eff\u3040-\ud7af])|(?<=\w{{5}})\w{{0,3}}\b|(?![^\W\u3040-\u9fff]))"
    )


# Each fault's name, and how a warning puts it.
FAULTS = {
    "loop": "the model repeated itself",
    "empty": "the model gave no translation",
    "length": "the translation's length is far from the source's",
    "numbers": "a number or its unit has changed or is missing",
    "code": "something that looks like code has changed or is missing",
    "language": "the translation is in another language",
    "untranslated": "the source came back untranslated",
    "placement": "the place of a protected span is a guess",
    "unreadable": "the tokenizer can't spell most of the words, so they are left as they were",
    "foreign": "the text is in a language that the model does not read, so it is left as it was",
    "unwritable": "a character is missing, as the tokenizer has no way to write it",
    "unfinished": "the translation stopped at the limit on its length",
}
# Those that `find_faults` can tell from the two texts alone.
TEXT_FAULTS = ("loop", "empty", "length", "numbers", "code", "language", "untranslated")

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
# Whatever has a sigil and is no price, time, face or `R&D`. It catches the syntaxes that `PLACEHOLDERS` lacks.
_CODE = regex.compile(
    rf"{OPTION}|::|&&|{PLACEHOLDERS['MediaWiki']}|{PLACEHOLDERS['Laravel']}|\\[A-Za-z0-9_]++|\{{"
    r"|(?<![\w$]|\d )\$[^\s\w.,;:)'\"’”»/$-]?[A-Za-z_]\w*+\$?|(?<!\S)\$[?#@*](?![^\s.,])"
    r"|(?<!\d ?)%[^\s\w]{0,3}+\d*+[A-Za-z_][A-Za-z0-9_]*+(?!\w)(?<!%\d+\w\w+)"
    r"|(?<![\w&])&[A-Za-z_#][A-Za-z0-9_]++|(?<!\w)@[^\s\w]{0,2}+[A-Za-z_][A-Za-z0-9_]*+"
    r"|(?<![A-Za-z0-9_])[A-Za-z0-9_]++@[A-Za-z]{3,}+"
)
_SIGIL = re.compile(r"[$%@&{\\]|:[:\w]|--")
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
        "code": _has_lost_code(source, translation),
        "language": other_language(_without_names(source, translation), target_language, rivals) is not None,
        "untranslated": _is_untranslated(source, translation, source_language, target_language),
    }
    return frozenset(fault for fault, is_found in found.items() if is_found)


def _has_lost_code(source: str, translation: str) -> bool:
    if not _SIGIL.search(source):
        return False
    tokens = Counter(_CODE.findall(without_accelerator(source)[0]))
    # A plural in braces rightly has fewer branches in some languages, but never none.
    return any(translation.count(token) < (1 if token == "{" else count) for token, count in tokens.items())


def _without_names(source: str, translation: str) -> str:
    """Removes the capitalised words that the source has too, since a name says nothing of the language around it."""
    names = set(_CAPITALISED_WORD.findall(source))
    return _each_word_once(_CAPITALISED_WORD.sub(lambda word: "" if word[0] in names else word[0], translation))


def _each_word_once(text: str) -> str:
    """Drops repeats, so that `ha ha ha` is no more evidence of a language than `ha`."""
    return " ".join(dict.fromkeys(text.split()))


def _is_untranslated(source: str, translation: str, source_language: str, target_language: str) -> bool:
    """Tells whether the translation has just the source's words, and those are neither a name nor in the target."""
    own, theirs = ("".join(filter(str.isalpha, text)).casefold() for text in (source, translation))
    if own != theirs or are_alike(source_language, target_language):
        return False
    words = set(_WORD.findall(source))
    ordinary = sum(len(word) > 1 and word == word.lower() for word in words)
    if can_identify(target_language):
        evidence = evidence_of(_each_word_once(source))
        if words and can_identify(source_language) and evidence.favours(source_language, over=target_language):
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
    # Much faster than the pattern: a loop repeats a pair of words, or doubles a word, or lies within a long one.
    pairs = list(pairwise(["", *output.split()]))
    if len(set(pairs)) == len(pairs) and all(a != b and len(b) < _SHORTEST_LOOP for a, b in pairs):
        return output
    runs = [run for run in _REPEATED.finditer(f"{output} ") if len(run[0]) >= _SHORTEST_LOOP]
    kept, position, rounds = [], 0, rounds_in(source) if runs else 1
    for run in runs:
        if _rounds_of(run) > rounds + 1:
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
