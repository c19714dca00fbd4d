"""Language codes and their spellings."""

import re
from functools import cache
from itertools import product
from string import ascii_lowercase

import langcodes
from langcodes.data_dicts import (
    LANGUAGE_REPLACEMENTS,
    LIKELY_SUBTAGS,
    MACROLANGUAGES,
    NORMALIZED_MACROLANGUAGES,
    VALIDITY,
)
from language_data.population_data import LANGUAGE_SPEAKING_POPULATION

CODE_SHAPE = re.compile(r"[A-Za-z]{2,3}([_-][A-Za-z0-9]{2,8}){0,2}")

# The variety that a macrolanguage's code stands for: Unicode's choices, and those of the translation models.
# No other member may stand in for it. Indonesian is not what `ms` means.
_MACROLANGUAGE_OF = NORMALIZED_MACROLANGUAGES | {
    **{"nb": "no", "pbt": "ps", "fuv": "ff", "quy": "qu", "taq": "tmh", "zlm": "ms", "gom": "kok"}
}
_OTHER_CODES = LANGUAGE_REPLACEMENTS | {"ns": "nso"}  # M2M100 made that one up
_SAME_SCRIPTS = {"Hang": "Kore", "Kore": "Hang"}


def bare_code(tag: str) -> str:
    """`>>deu<<` and `__de__` without their brackets."""
    return tag.strip().strip("<>_")


def tidy_code(code: str) -> str:
    """One spelling for a code as typed: ` DE ` is `de`, and `DEU_Latn` is `deu_Latn`."""
    return re.sub(r"^[A-Za-z]+", lambda language: language[0].lower(), bare_code(code))


def _parse(code: str) -> langcodes.Language:
    return langcodes.Language.get(re.split("[_-]", bare_code(code))[0])


def is_language(code: str) -> bool:
    return bool(CODE_SHAPE.fullmatch(bare_code(code))) and _parse(code).is_valid()


def base_language(code: str) -> str:
    """The plain code behind any spelling: `zho_Hans`, `cmn` and `zh-CN` are all `zh`."""
    return (_parse(code).prefer_macrolanguage().language or code) if is_language(code) else code


def _identity(code: str) -> str:
    """One code for each language. Unlike in langcodes, Dari is not Persian and Serbo-Croatian is not Serbian."""
    subtag = re.split("[_-]", bare_code(code))[0].lower()
    replacement = LANGUAGE_REPLACEMENTS.get(subtag, subtag)
    return subtag if "-" in replacement else replacement


@cache
def _codes_of(language: str) -> list[str]:
    """Its two-letter, three-letter and former codes, the usual one first."""
    usual = LANGUAGE_REPLACEMENTS.get(language, language)
    return list(dict.fromkeys([language, *(old for old, new in _OTHER_CODES.items() if new == usual)]))


@cache
def scripts_by_region(code: str) -> dict[str, str]:
    """The script that a language is usually written in, under "", and the regions where it has another."""
    language = _MACROLANGUAGE_OF.get(_identity(code), _identity(code))
    return _likely_scripts().get(language) or _likely_scripts().get(_identity(code), {})


@cache
def _likely_scripts() -> dict[str, dict[str, str]]:
    scripts: dict[str, dict[str, str]] = {}
    for partial, whole in LIKELY_SUBTAGS.items():
        language, _, region = partial.partition("-")
        if len(region) in (0, 2, 3):
            scripts.setdefault(language, {})[region] = whole.split("-")[1]
    return scripts


def spellings(code: str) -> list[list[str]]:
    """What a user may call the language of a model's tag, from the most exact names to the loosest."""
    ranks = [[code, bare_code(code)]]
    if not is_language(code):
        return ranks
    language, subtags = _identity(code), re.split("[_-]", bare_code(code))[1:]
    is_script = [len(subtag) == 4 and subtag.isalpha() for subtag in subtags]
    likely = scripts_by_region(code) or scripts_by_region(base_language(code))
    if any(is_script):
        script = subtags[is_script.index(True)].title()
    else:
        script = likely.get("".join(subtags[:1]).upper()) or likely.get("", "Latn")
    # Dari is also fa-AF.
    if "-" in LANGUAGE_REPLACEMENTS.get(language, ""):
        ranks[0].append(LANGUAGE_REPLACEMENTS[language])
    partners = [
        macro if member == language else member
        for member, macro in _MACROLANGUAGE_OF.items()
        if language in (member, macro)
    ]
    for names in (_codes_of(language), [name for partner in partners for name in _codes_of(partner)]):
        in_script = [f"{name}_{same}" for name in names for same in (script, _SAME_SCRIPTS.get(script, script))]
        ranks += [
            ["_".join([name, *subtags]) for name in names],
            in_script if all(is_script) else [],
            in_script + names,
        ]
    return ranks


def varieties(code: str) -> set[str]:
    """Every code for a language, its macrolanguage and its own members. None for a group such as `roa` or `mul`."""
    if not is_language(code) or re.search(r"languages\b|^Unknown", english_name(code)):
        return set()
    language = _identity(code)
    members = [member for member, macro in MACROLANGUAGES.items() if macro == language]
    return {name for one in (language, _MACROLANGUAGE_OF.get(language, language), *members) for name in _codes_of(one)}


def english_name(code: str) -> str:
    """Of the language alone: `pt-BR` is Portuguese."""
    return _parse(code).display_name()


def full_english_name(code: str) -> str:
    """With its script or region, as in `Portuguese (Brazil)`. A code that has no name stands for itself."""
    if not is_language(code) or "[" in english_name(code):
        return code
    return langcodes.Language.get(code).display_name() if langcodes.tag_is_valid(code) else english_name(code)


@cache
def codes_of_length(length: int) -> list[str]:
    """Every code of so many letters that names a language."""
    codes = map("".join, product(ascii_lowercase, repeat=length))
    return [code for code in codes if code in LANGUAGE_REPLACEMENTS or VALIDITY.match(code)]


def two_letter_codes() -> list[str]:
    return codes_of_length(2)


@cache
def common_names() -> dict[str, str]:
    """The English names of the languages that have a two-letter code or a counted number of speakers."""
    counted = [code for code in LANGUAGE_SPEAKING_POPULATION if len(code) == 3 and code not in _MACROLANGUAGE_OF]
    names = {code: english_name(code) for code in sorted({*map(_identity, two_letter_codes() + counted)} - {"und"})}
    names |= {"zh-Hant": "Traditional Chinese", "sr-Latn": "Serbian (Latin)", "prs": "Dari"}
    return {code: name for code, name in names.items() if "[" not in name}
