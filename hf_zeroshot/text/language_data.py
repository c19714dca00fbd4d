"""Looks up what py3langid and Unicode's CLDR know about a language.

The pipeline export runs without those libraries, so it replaces this module with one that holds its answers.
"""

import io
import lzma
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import numpy as np
from babel import Locale, localedata
from babel.numbers import format_compact_decimal, get_currency_name
from babel.units import format_unit
from huggingface_hub.constants import HF_ASSETS_CACHE

from hf_zeroshot.common.errors import RunError
from hf_zeroshot.common.files import replacing
from hf_zeroshot.common.languages import parse_code

_NGRAM_ARRAYS = ("classes", "nextmove", "nextmove_row", "out_feat", "ptc")
# py3langid knows these in two scripts, and every other language only in its usual one.
_IN_TWO_SCRIPTS = {"sr": ("Cyrl", "Latn"), "uz": ("Cyrl", "Latn"), "zh": ("Hans", "Hant")}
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


def ngram_arrays() -> dict[str, np.ndarray]:
    """Maps the model's arrays from a copy in the Hub's cache. Unpacking their 68 MB takes half a second."""
    folder = Path(HF_ASSETS_CACHE, "hf_zeroshot", f"py3langid-{version('py3langid')}")
    with suppress(OSError, ValueError, EOFError):
        return {name: np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in _NGRAM_ARRAYS}
    arrays = dict(np.load(io.BytesIO(lzma.decompress(ngram_model()))))
    with suppress(OSError, RunError):
        folder.mkdir(parents=True, exist_ok=True)
        for name in _NGRAM_ARRAYS:
            with replacing(folder / f"{name}.npy") as scratch, scratch.open("wb") as file:
                np.save(file, arrays[name])
    return arrays


@cache
def plain_code(language: str) -> str:
    """Gives the code that the tables use: `deu_Latn` is `de`. A language in an unusual script keeps it: `hi_Latn`."""
    code = parse_code(language)
    if code is None:
        return language
    return code.base if code.written_in in _IN_TWO_SCRIPTS.get(code.base, ()) else code.plain


@cache
def unit_names(code: str) -> dict[str, list[str]]:
    """Maps each lower-case name of a unit or currency in a language to what it may mean. `code` is a `plain_code`."""
    meanings: dict[str, set[str]] = {}
    for locale in _locales(code):
        for count in _COUNTS:
            for unit in _UNITS:
                for length in ("long", "short"):
                    name = _without_number(format_unit(count, unit, length, locale=locale))
                    # "Per hour" can be said in many ways, so a speed also passes for its distance.
                    distance = unit.replace("speed-", "length-").removesuffix("-per-hour")
                    meanings.setdefault(name, set()).update({unit, distance})
            for currency in _CURRENCIES:
                # People say "dollars" for "US dollars".
                name = get_currency_name(currency, count, locale).lower()
                for word in (name, *(word for word in re.split(r"[\s-]", name) if len(word) > 2)):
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


@cache
def letters_of(code: str) -> str:
    """Gives the letters that are common in a language's names for countries and languages, in both cases."""
    names = [name for locale in _locales(code) for name in (*locale.territories.values(), *locale.languages.values())]
    counts = Counter(filter(str.isalpha, "".join(names).lower()))
    return "".join(
        sorted({form[0] for letter, count in counts.items() if count > 2 for form in (letter, letter.upper())})
    )


def _locales(code: str) -> Iterator[Locale]:
    for name in (code, *(f"{code}_{variety}" for variety in (*_IN_TWO_SCRIPTS.get(code, ()), "GB"))):
        if localedata.exists(name):
            yield Locale.parse(name)


def _without_number(text: str) -> str:
    return " ".join(_NUMBER.sub("", text).lower().split()).rstrip(".")
