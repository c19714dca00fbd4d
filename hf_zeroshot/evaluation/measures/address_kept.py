"""Whether a translation keeps the form of address: tu or vous, du or Sie, ты or вы.

The rules read pronouns and possessives, not verbs. Spanish has none, since it mostly leaves its pronouns out.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hf_zeroshot.evaluation.records import AddressCounts
from hf_zeroshot.languages.codes import base_language
from hf_zeroshot.languages.directions import Direction


@dataclass(frozen=True)
class _Rule:
    """Patterns of whole words."""

    familiar: str
    polite: str
    maybe_polite: str | None = None


_GERMAN_POLITE = "(?-i:Sie|Ihnen|Ihr(?:e[mnrs]?)?)"
_RULES = {
    # At the start of a sentence, Sie may as well be "she" or "they".
    "de": _Rule("du|dich|dir|dein(?:e[mnrs]?|s)?", rf"(?<=[\w,;] ){_GERMAN_POLITE}", _GERMAN_POLITE),
    "fr": _Rule(
        r"(?<!\best )tu|te|t(?=['’])|toi|(?<!\ble )(?<!\bce )(?<!\bun )ton|ta|tes|tien|tiennes?",
        "(?<!rendez-)vous|votre|vos|vôtres?",
    ),
    "ru": _Rule(
        "ты|теб[яе]|тобо[йю]|тво(?:[йяеёюи]|его|ему|ей|[её]м|ими?|их)",
        "вы|вас|вами?|ваш(?:[аеуи]|его|ему?|ей|ими?|их)?",
    ),
}


def form_of_address(text: str, language: str, known_to_address: bool = False) -> str | None:
    """`familiar` or `polite`; None for a text that shows neither or both, and for a language without a rule."""
    rule = _RULES.get(base_language(language))
    if rule is None:
        return None

    def shows(pattern: str | None) -> bool:
        return bool(pattern and re.search(rf"\b(?:{pattern})\b", text, re.IGNORECASE))

    familiar, polite = shows(rule.familiar), shows(rule.polite)
    if familiar != polite:
        return "familiar" if familiar else "polite"
    return "polite" if known_to_address and not familiar and shows(rule.maybe_polite) else None


def addressed_lines(
    sources: Sequence[str], references: Sequence[str], direction: Direction
) -> Iterator[tuple[int, str]]:
    """The position and form of each pair whose two sides show the same form."""
    if all(base_language(language) in _RULES for language in direction):
        for position, (source, reference) in enumerate(zip(sources, references, strict=False)):
            if (form := form_of_address(source, direction[0])) and form == form_of_address(reference, direction[1]):
                yield position, form


def count_address(
    sources: Sequence[str], outputs: Sequence[str], references: Sequence[str], direction: Direction
) -> AddressCounts | None:
    """None without such pairs."""
    forms = [
        (wanted, form_of_address(outputs[position], direction[1], known_to_address=True))
        for position, wanted in addressed_lines(sources, references, direction)
    ]
    if not forms:
        return None
    return {
        "pairs": len(forms),
        "polite_pairs": sum(wanted == "polite" for wanted, _ in forms),
        "kept": sum(wanted == written for wanted, written in forms),
        "switched": sum(written not in (wanted, None) for wanted, written in forms),
    }


def share_kept(counts: Sequence[AddressCounts | None]) -> float | None:
    """In percent of all their pairs, since one direction may have only a few."""
    pairs = sum(count["pairs"] for count in counts if count)
    return 100 * sum(count["kept"] for count in counts if count) / pairs if pairs else None
