"""Looks up what py3langid and Unicode's CLDR know about a language.

The pipeline export runs without those libraries, so it replaces this module with one that holds its answers.
"""

import re
from collections.abc import Iterator
from functools import cache
from importlib.resources import files

from babel import Locale, localedata
from babel.numbers import format_compact_decimal, get_currency_name
from babel.units import format_unit

from hf_zeroshot.languages.codes import base_language, is_language, scripts_by_region

# py3langid knows these in two scripts, and every other language only in its usual one.
_IN_TWO_SCRIPTS = {"sr": ("Cyrl", "Latn"), "uz": ("Cyrl", "Latn"), "zh": ("Hans", "Hant"), "ko": ("Hang", "Kore")}
_UNITS = [
    f"{dimension}-{unit}"
    for dimension, units in {
        "length": "kilometer meter centimeter millimeter mile yard foot inch",
        "area": "square-kilometer square-meter square-mile square-foot hectare acre",
        "volume": "liter milliliter gallon pint",
        "mass": "kilogram gram milligram pound ounce stone",
        "speed": "kilometer-per-hour mile-per-hour knot",
        "temperature": "celsius fahrenheit",
        "duration": "year month week day hour minute second",
        "digital": "kilobyte megabyte gigabyte terabyte",
    }.items()
    for unit in units.split()
]
_CURRENCIES = ("USD", "EUR", "GBP", "JPY", "CNY", "CHF", "RUB", "INR", "PLN", "CZK", "TRY", "KRW")
# Between them, these take every plural form that a language has.
_COUNTS = (1, 2, 5, 11, 1.5)
_NUMBER = re.compile(r"\d+(?:[.,٫]\d+)?")


def ngram_model() -> bytes:
    """Reads py3langid's model: NumPy arrays, compressed with LZMA."""
    return (files("py3langid") / "data" / "model.npz.xz").read_bytes()


@cache
def plain_code(language: str) -> str:
    """Gives the code that the tables use: `deu_Latn` is `de`. A language in an unusual script keeps it: `hi-Latn`."""
    if not is_language(language):
        return language
    base = base_language(language)
    script = next((part.title() for part in re.split("[_-]", language)[1:] if len(part) == 4 and part.isalpha()), None)
    is_usual = script in (None, scripts_by_region(base).get(""), *_IN_TWO_SCRIPTS.get(base, ()))
    return base if is_usual else f"{base}-{script}"


@cache
def unit_names(code: str) -> dict[str, list[str]]:
    """Maps each lower-case name of a unit or currency in a language to what it may mean. `code` is a `plain_code`."""
    meanings: dict[str, set[str]] = {}
    for locale in _locales(code):
        for count in _COUNTS:
            for unit in _UNITS:
                for length in ("long", "short"):
                    name = _without_number(format_unit(count, unit, length, locale=locale))
                    meanings.setdefault(name, set()).add(unit)
            for currency in _CURRENCIES:
                # People say "dollars" for "US dollars".
                name = get_currency_name(currency, count, locale).lower()
                for word in (name, *(word for word in re.split(r"[\s-]", name) if len(word) > 3)):
                    meanings.setdefault(word, set()).add(currency)
    return {name: sorted(units) for name, units in meanings.items() if name}


@cache
def magnitude_names(code: str) -> dict[str, int]:
    """Maps each lower-case word such as `million` or `万` to its value. `code` is a `plain_code`."""
    values = {}
    for locale in _locales(code):
        for length in ("short", "long"):
            for power in range(3, 13):
                for count in _COUNTS:
                    text = format_compact_decimal(
                        count * 10**power, format_type=length, locale=locale, fraction_digits=1
                    )
                    if (shown := _NUMBER.search(text)) and re.sub("[,٫]", ".", shown[0]) == str(count):
                        values[_without_number(text)] = 10**power
    return {name: value for name, value in values.items() if name}


def _locales(code: str) -> Iterator[Locale]:
    for name in (code, *(f"{code}_{script}" for script in _IN_TWO_SCRIPTS.get(code, ()))):
        if localedata.exists(name):
            yield Locale.parse(name)


def _without_number(text: str) -> str:
    return " ".join(_NUMBER.sub("", text).lower().split()).rstrip(".")
