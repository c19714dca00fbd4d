"""Compares the numbers of two texts by their values, signs, units and currencies, however each language writes them."""

import math
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import cache

from hf_zeroshot.text.language_data import magnitude_names, plain_code, unit_names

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
}
_ROUNDING = 0.05
_MOST_CONVERTED = 50  # numbers of one translation, which keeps time linear


@dataclass(frozen=True)
class _Quantity:
    """A number as written, with every way to read it."""

    readings: frozenset[Decimal | tuple[int, int]]  # a tuple is a time of day
    magnitude: int  # of the word after it, such as `million`
    units: frozenset[str]
    is_negative: bool

    @property
    def values(self) -> set[Decimal | tuple[int, int]]:
        return {
            value * self.magnitude if isinstance(value, Decimal) and self.magnitude > 1 else value
            for value in self.readings
        }

    @property
    def metric_sizes(self) -> set[tuple[str, float]]:
        """Its dimension and its size in metric units, if it has a unit that a translator may convert."""
        values = [float(value) for value in self.values if isinstance(value, Decimal)]
        sizes = {
            (unit[:4], value * _METRIC_SIZES[unit]) for unit in self.units & _METRIC_SIZES.keys() for value in values
        }
        for degrees in (-value if self.is_negative else value for value in values):
            sizes |= {("heat", degrees)} if "temperature-celsius" in self.units else set()
            sizes |= {("heat", (degrees - 32) / 1.8)} if "temperature-fahrenheit" in self.units else set()
        return sizes

    @property
    def may_be_a_word(self) -> bool:
        return any(value in range(_MOST_SPELT_OUT + 1) for value in self.readings)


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
    by_value: dict[object, set[_Quantity]] = {}
    for quantity in written:
        for value in quantity.values | quantity.readings:
            by_value.setdefault(value, set()).add(quantity)
    missing, added = [], set(written)
    for quantity in set(wanted):
        candidates = {other for value in quantity.values | quantity.readings for other in by_value.get(value, ())}
        matches = {other for other in candidates if _agree(quantity, other, signs_count)}
        if not matches and quantity.metric_sizes:
            matches = {other for other in written[:_MOST_CONVERTED] if _is_converted(quantity, other)}
        added -= matches
        if not matches and 0 not in quantity.readings:
            missing.append(quantity)
    return any(added or not quantity.may_be_a_word for quantity in missing)


def _agree(one: _Quantity, other: _Quantity, signs_count: bool) -> bool:
    # A word such as `million` may be there in a form that CLDR does not have.
    has_same_value = bool(one.values & other.values) or 1 in (one.magnitude, other.magnitude)
    has_same_unit = not one.units or not other.units or bool(one.units & other.units)
    return has_same_value and has_same_unit and (one.is_negative == other.is_negative or not signs_count)


def _is_converted(one: _Quantity, other: _Quantity) -> bool:
    return not one.units & other.units and any(
        dimension == other_dimension and math.isclose(size, other_size, rel_tol=_ROUNDING)
        for dimension, size in one.metric_sizes
        for other_dimension, other_size in other.metric_sizes
    )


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


def _readings(found: re.Match[str], on_twelve_hour_clock: bool) -> list[set[Decimal | tuple[int, int]]]:
    """Gives the ways to read each number in a match. A date or a version holds several numbers."""
    if found["time"]:
        return [_times(int(found["hour"]), int(found["minute"]), on_twelve_hour_clock)]
    parts = re.split("[.,]", found[0])
    readings: set[Decimal | tuple[int, int]] = set()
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


def _times(hour: int, minute: int, on_twelve_hour_clock: bool) -> set[Decimal | tuple[int, int]]:
    hours = {hour, hour % 12 + 12} if on_twelve_hour_clock else {hour}
    return {(each, minute) if minute else Decimal(each) for each in hours}


@cache
def _vocabulary(code: str) -> _Vocabulary:
    # Symbols such as `km` are the same nearly everywhere, and a model may leave an English name as it is.
    own = unit_names(code)
    units = {name: meanings for name, meanings in (unit_names("en") | own).items() if name not in _NOT_UNITS}
    units |= _CURRENCY_SIGNS | _CURRENCY_CODES
    # Many languages have one word for both pounds.
    pounds = {"GBP", "mass-pound"}
    units = {
        name: sorted({*meanings, *pounds}) if pounds & {*meanings} else meanings for name, meanings in units.items()
    }
    magnitudes = _MORE_MAGNITUDES | magnitude_names(code)
    # French and its relatives say "2 millions de dollars".
    return _Vocabulary(
        units, magnitudes, _any_word(units, r"\.?[ -]?(?:d[ei] |d['’])?"), _any_word(magnitudes, "[ -]?")
    )


def _any_word(names: Iterable[str], lead: str) -> re.Pattern[str]:
    """Matches the longest of the names. A long one may have an ending, and one in Chinese needs no space after it."""
    choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.compile(
        rf"{lead}({choices})(?:(?<=[\u0e00-\u0eff\u3040-\ud7af])|(?<=\w{{5}})\w{{0,3}}\b|(?![^\W\u3040-\u9fff]))"
    )
