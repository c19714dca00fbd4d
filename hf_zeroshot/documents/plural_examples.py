"""Gets a model to inflect a plural form, by showing it a number that takes the form in place of the placeholder."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from hf_zeroshot.formats.plurals import PluralRule

# A model would write a larger number with separators, and spell out a smaller ordinal.
_LARGEST_SHOWN, _SMALLEST_ORDINAL = 999, 13


@dataclass(frozen=True)
class Count:
    """The placeholder for a message's number, and a number to show in its place."""

    placeholder: str
    number: int

    def shown(self, words: str) -> str | None:
        """Puts the number in, unless it could not be found again in a translation."""
        if words.count(self.placeholder) != 1 or re.search(self._pattern, words):
            return None
        return words.replace(self.placeholder, str(self.number))

    def hidden(self, translation: str) -> str | None:
        """Puts the placeholder back, if the translation has the number exactly once."""
        restored, count = re.subn(self._pattern, lambda _: self.placeholder, translation)
        return restored if count == 1 else None

    @property
    def _pattern(self) -> str:
        return rf"(?<![\w%{{])(?<!\d[.,]){self.number}(?![.,]?\d)"


@dataclass(frozen=True)
class Form:
    """One of the target's plural forms."""

    name: str
    number: int | None  # one that takes this form, and so picks the source's form; None for a fraction

    def count(self, placeholder: str | None) -> Count | None:
        if placeholder is None or self.number is None or self.number > _LARGEST_SHOWN:
            return None
        return Count(placeholder, self.number)


# Translates a message's words. It may show the model a count's number, where one is given.
Say = Callable[[str, Count | None], str]


def cardinal_forms(rule: PluralRule, has_general_singular: bool) -> list[Form]:
    """Chooses a number for each form.

    Args:
        rule: The target's.
        has_general_singular: Whether the source's text for 1 has a placeholder, as `%d file` does and `One file` does
            not. Only then can it serve a form that 21 takes too, as in Russian.
    """
    forms = []
    for name, numbers in rule.items():
        larger = [number for number in numbers if number > 1]
        is_singular = 1 in numbers and 2 not in numbers and (has_general_singular or not larger)
        forms.append(Form(name, 1 if is_singular else next(iter(larger or numbers), None)))
    return forms


def ordinal_forms(rule: PluralRule) -> list[Form]:
    """Chooses a number for each form."""
    return [
        Form(name, next((n for n in numbers if n >= _SMALLEST_ORDINAL), max(numbers, default=None)))
        for name, numbers in rule.items()
    ]
