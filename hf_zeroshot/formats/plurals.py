"""Messages with a form for each kind of number, and the rules that say which number takes which form."""

import gettext
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from babel import Locale, localedata
from babel.messages.plurals import get_plural

from hf_zeroshot.formats.inline_codes import Text
from hf_zeroshot.languages.codes import parse_code

# Each form's name, with examples of the whole numbers that take it. A form for fractions has none.
PluralRule = Mapping[str, Sequence[int]]

CATEGORIES = ("zero", "one", "two", "few", "many", "other")
# Not 2, which has a form of its own in Arabic and Slovene.
SEVERAL = 3
_EXAMPLES = (*range(201), 1_000_000)
_MOST_FORMS = 10


@dataclass(frozen=True, slots=True)
class Plural:
    """A message's forms, by their CLDR categories or, where the file has a rule of its own, by that rule's names."""

    forms: Mapping[str, Text]
    rule: PluralRule | None = None

    def form_for(self, number: int | None, language: str) -> Text:
        """Returns the form that a number takes in the message's language. None stands for a fraction."""
        rule = self.rule or cldr_rule(language)
        name = next((name for name, numbers in rule.items() if number in numbers), "other")
        if self.rule and name == "other":
            name = list(rule)[-1]
        return self.forms.get(name) or self.forms.get("other") or Text("")


@cache
def cldr_rule(language: str, ordinal: bool = False) -> PluralRule:
    """Returns the language's plural or ordinal categories. A language that CLDR lacks gets those of English."""
    locale = _locale(language)
    category = locale.ordinal_form if ordinal else locale.plural_form
    names = [name for name in CATEGORIES if name in category.tags or name == "other"]
    return {name: [number for number in _EXAMPLES if category(number) == name] for name in names}


def plural_forms_header(language: str) -> str:
    """Returns the value of a catalogue's Plural-Forms for the language."""
    return get_plural(_locale(language)).plural_forms


@cache
def gettext_rule(header: str) -> PluralRule:
    """Returns the rule in a catalogue's Plural-Forms, with each msgstr's index as its name.

    Raises:
        ValueError: The header can't be read.
    """
    count, formula = re.search(r"nplurals\s*=\s*(\d+)", header), re.search(r"\bplural\s*=([^;]+)", header)
    if not (count and formula and 0 < int(count[1]) <= _MOST_FORMS):
        raise ValueError(f"it needs nplurals, from 1 to {_MOST_FORMS}, and plural")
    try:
        indices = list(map(gettext.c2py(formula[1].strip()), _EXAMPLES))
    except ZeroDivisionError as error:
        raise ValueError(error) from None
    numbered = list(zip(_EXAMPLES, indices, strict=True))
    return {str(form): [number for number, index in numbered if index == form] for form in range(int(count[1]))}


def _locale(language: str) -> Locale:
    code = parse_code(language)
    for name in (f"{code.base}_{code.region}", code.base) if code else ():
        if localedata.exists(name):
            return Locale.parse(name)
    return Locale("en")
