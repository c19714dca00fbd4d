"""The other codes and the names that a language goes by, for matching users' codes to a model's tags."""

import re
from functools import cache
from itertools import product
from string import ascii_lowercase

import langcodes
from langcodes.data_dicts import LANGUAGE_REPLACEMENTS, LIKELY_SUBTAGS, MACROLANGUAGES, VALIDITY
from language_data.population_data import LANGUAGE_SPEAKING_POPULATION

from hf_zeroshot.languages.codes import MACROLANGUAGE_OF, bare_code, parse_code

_OTHER_CODES = LANGUAGE_REPLACEMENTS | {"ns": "nso"}  # M2M100 made that one up
_SAME_SCRIPTS = {"Hang": "Kore", "Kore": "Hang"}
_VARIETY_NAMES = {
    **{"pt-BR": "Brazilian Portuguese", "pt-PT": "European Portuguese", "fr-CA": "Canadian French"},
    **{"es-MX": "Mexican Spanish", "es-419": "Latin American Spanish", "en-GB": "British English"},
    **{"de-AT": "Austrian German", "de-CH": "Swiss High German", "nl-BE": "Flemish"},
}


@cache
def _codes_of(language: str) -> list[str]:
    """Lists a language's two-letter, three-letter and former codes, the given one first."""
    usual = LANGUAGE_REPLACEMENTS.get(language, language)
    return list(dict.fromkeys([language, *(old for old, new in _OTHER_CODES.items() if new == usual)]))


def spellings(tag: str) -> list[list[str]]:
    """Lists what a user may call the language of a model's tag, from the most exact names to the loosest."""
    ranks = [[tag, bare_code(tag)]]
    if (code := parse_code(tag)) is None:
        return ranks
    language, script = code.language, code.written_in
    subtags = re.split("[_-]", bare_code(tag))[1:] or str(code).split("-")[1:]
    # Dari is also fa-AF.
    if "-" in LANGUAGE_REPLACEMENTS.get(language, ""):
        ranks[0].append(LANGUAGE_REPLACEMENTS[language])
    partners = [
        macro if member == language else member
        for member, macro in MACROLANGUAGE_OF.items()
        if language in (member, macro)
    ]
    for names in (_codes_of(language), [name for partner in partners for name in _codes_of(partner)]):
        in_script = [f"{name}_{same}" for name in names for same in (script, _SAME_SCRIPTS.get(script, script))]
        ranks += [
            ["_".join([name, *subtags]) for name in names],
            in_script if len(subtags) == bool(code.script) else [],
            in_script + names,
        ]
    return ranks


def varieties(text: str) -> set[str]:
    """Lists every code for a language, its macrolanguage and its members, and none for a group such as `roa`."""
    if (code := parse_code(text)) is None or re.search(r"languages\b|^Unknown", code.name or "Unknown"):
        return set()
    members = [member for member, macro in MACROLANGUAGES.items() if macro == code.language]
    related = (code.language, MACROLANGUAGE_OF.get(code.language, code.language), *members)
    return {name for language in related for name in _codes_of(language)}


@cache
def codes_of_length(length: int) -> list[str]:
    """Lists every code of so many letters that names a language."""
    codes = map("".join, product(ascii_lowercase, repeat=length))
    return [code for code in codes if code in LANGUAGE_REPLACEMENTS or VALIDITY.match(code)]


@cache
def common_names() -> dict[str, str]:
    """Names, in English, the languages that have a two-letter code or a counted number of speakers."""
    counted = [code for code in LANGUAGE_SPEAKING_POPULATION if len(code) == 3 and code not in MACROLANGUAGE_OF]
    codes = filter(None, map(parse_code, codes_of_length(2) + counted))
    names = {code.language: code.name for code in codes if code.name and code.language != "und"}
    return dict(sorted(names.items())) | {"zh-Hant": "Traditional Chinese", "sr-Latn": "Serbian (Latin)", "prs": "Dari"}


@cache
def variety_names() -> dict[str, str]:
    """Names the regional varieties of common languages, such as `es-AR`.

    A language's main region, as in `de-DE` or `en-US`, needs no name, and nor does one that only implies a script.
    """
    names = {}
    for tag in LANGUAGE_SPEAKING_POPULATION:
        code = parse_code(tag)
        if code and code.region and not code.script and len(code.language) == 2 and code.plain == code.language:
            is_main = LIKELY_SUBTAGS.get(code.language, "").endswith(f"-{code.region}")
            if not is_main:
                region = langcodes.Language.make(territory=code.region).territory_name()
                names[str(code)] = f"{code.name} ({region})"
    return names | _VARIETY_NAMES
