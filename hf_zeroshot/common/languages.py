"""Parses language codes, and knows the other codes and names that a language goes by."""

import re
from dataclasses import dataclass
from functools import cache, lru_cache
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

# What a recipe may use as a code. It need not be a real language's.
CODE_SHAPE = re.compile(r"[A-Za-z]{2,3}([_-][A-Za-z0-9]{2,8}){0,2}")

# The variety that a macrolanguage's code stands for: Unicode's choices, and those of the translation models.
# No other member may stand in for it. Indonesian is not what `ms` means.
_USUAL_MEMBERS = {"nb": "no", "pbt": "ps", "fuv": "ff", "quy": "qu", "taq": "tmh", "zlm": "ms", "gom": "kok"}
MACROLANGUAGE_OF = NORMALIZED_MACROLANGUAGES | _USUAL_MEMBERS
_WRITTEN = re.compile(
    r"(?:b\+)?(?P<language>[a-z]{2,3})(?P<subtags>(?:[-_+][a-z0-9]{2,8}){0,3})"
    r"(?:\.(?:utf|iso|cp|euc|koi|gb|big)[\w-]*)?(?:@(?P<modifier>[a-z]+))?",
    re.IGNORECASE | re.ASCII,
)
# How gettext's modifiers and Windows' subtags name scripts. `ijekavianlatin` ends in one.
_SCRIPT_WORDS = {"latin": "Latn", "latn": "Latn", "iqtelif": "Latn", "cyrillic": "Cyrl", "cyrl": "Cyrl"}
_SCRIPT_WORDS |= {"arabic": "Arab", "devanagari": "Deva", "shaw": "Shaw", "chs": "Hans", "cht": "Hant"}
# OPUS made these up.
_OTHER_SPELLINGS = {"pob": "pt-BR", "zhs": "zh-Hans", "zht": "zh-Hant"}
_NO_VARIETY = ("xx", "euro")  # mBART's region for "any", and a currency


@dataclass(frozen=True)
class LanguageCode:
    """What a code says. Two spellings of one thing, such as `deu` and `DE`, are equal. `parse_code` makes it.

    Attributes:
        language: The language's shortest current code.
        script: The script, if the code names one.
        region: The region, if the code names one.
        variant: Any other subtag, such as `valencia`.
    """

    language: str
    script: str | None = None
    region: str | None = None
    variant: str | None = None

    def __str__(self) -> str:
        """Writes the code as BCP 47 does: `sr-Latn-RS`."""
        return "-".join(filter(None, (self.language, self.script, self.region, self.variant)))

    @property
    def base(self) -> str:
        """The code that tools for a whole language go by: `zh` for `zho_Hant`, `cmn` and `zh-CN`."""
        return langcodes.Language.get(self.language).prefer_macrolanguage().language or self.language

    @property
    def written_in(self) -> str:
        """The script that is named, or else the likely one: `Hant` for `zh-TW`."""
        likely = scripts_by_region(self.language) or scripts_by_region(self.base)
        return self.script or likely.get(self.region or "") or likely.get("", "Latn")

    @property
    def plain(self) -> str:
        """The code to train under: the language, with its script where that is not the usual one.

        `de-AT` gives `de`, `zh-TW` gives `zh_Hant` and `sr@latin` gives `sr_Latn`. So codes in different scripts never
        have the same one, and codes that do have the same one differ at most in `variety`.
        """
        # langcodes takes Dari for Persian, and Serbo-Croatian for Serbian.
        language = self.language if "-" in LANGUAGE_REPLACEMENTS.get(self.language, "") else self.base
        script, usual = self.written_in, LanguageCode(language).written_in
        return language if script == usual or {script, usual} == {"Hang", "Kore"} else f"{language}_{script}"

    @property
    def variety(self) -> str | None:
        """What `plain` leaves out: the region and the variant."""
        return "_".join(filter(None, (self.region, self.variant))) or None

    @property
    def full(self) -> str:
        """The code to train under when varieties are kept apart: `pt_BR`."""
        return "_".join(filter(None, (self.plain, self.region or self.variant)))

    @property
    def name(self) -> str | None:
        """The English name of the language alone, if it has one."""
        name = langcodes.Language.get(self.language).language_name()
        return None if "[" in name else name


@lru_cache(maxsize=20_000)
def parse_code(text: str) -> LanguageCode | None:
    """Parses a code, or returns None if the text is not a real language's.

    It takes BCP 47 (`pt-BR`), POSIX locales (`sr_RS.UTF-8@latin`), Android's qualifiers (`pt-rBR`, `b+sr+Latn`) and
    models' tags (`zho_Hant`, `>>deu<<`, `en_XX`), in any letter case.
    """
    bare = bare_code(text)
    written = _WRITTEN.fullmatch(_OTHER_SPELLINGS.get(bare.lower(), bare))
    if not written or not langcodes.Language.get(typed := written["language"].lower()).is_valid():
        return None
    parts: dict[str, str] = {}
    for subtag in filter(None, [*re.split("[-_+]", written["subtags"]), written["modifier"]]):
        if subtag.lower() not in _NO_VARIETY:
            parts.setdefault(*_meaning(subtag))
    current = LANGUAGE_REPLACEMENTS.get(typed, typed)
    return LanguageCode(typed if "-" in current else current, **parts)


def _meaning(subtag: str) -> tuple[str, str]:
    """Returns the field of `LanguageCode` that a subtag fills, and its value."""
    if script := next((script for word, script in _SCRIPT_WORDS.items() if subtag.lower().endswith(word)), None):
        return "script", script
    if len(subtag) == 4 and subtag.isalpha() and langcodes.tag_is_valid(f"und-{subtag}"):
        return "script", subtag.title()
    if region := re.fullmatch(r"r?([A-Z]{2})|([A-Za-z]{2}|\d{3})", subtag):
        return "region", (region[1] or region[2]).upper()
    return "variant", subtag.lower()


def bare_code(tag: str) -> str:
    """Takes the brackets off a model's tag, such as `>>deu<<` or `__de__`."""
    return tag.strip().strip("<>_")


def tidy_code(text: str) -> str:
    """Keeps a code as the user typed it, since files are named after it, less the accidents of typing.

    ` DE ` gives `de` and `DEU_Latn` gives `deu_Latn`. A locale such as `sr@latin` gives `sr_Latn`.
    """
    if not CODE_SHAPE.fullmatch(bare_code(text)) and (code := parse_code(text)):
        return code.full
    return re.sub(r"^[A-Za-z]+", lambda language: language[0].lower(), bare_code(text))


def is_language(text: str) -> bool:
    """Tells whether the text is a real language's code."""
    return parse_code(text) is not None


def base_language(text: str) -> str:
    """Returns a code's `LanguageCode.base`. Text that is no language's code stands for itself."""
    return code.base if (code := parse_code(text)) else text


def english_name(text: str) -> str:
    """Names the language alone: `pt-BR` is Portuguese. A code without a name is its own."""
    return (code.name if (code := parse_code(text)) else None) or text


def full_english_name(text: str) -> str:
    """Names a language with its script or region, as in `Portuguese (Brazil)`. A code without a name is its own."""
    if (code := parse_code(text)) is None or code.name is None:
        return text
    return langcodes.Language.get(str(code)).display_name() if langcodes.tag_is_valid(str(code)) else code.name


def scripts_by_region(language: str) -> dict[str, str]:
    """Returns the script that a language is usually written in, under "", and the regions where it has another."""
    return _likely_scripts().get(MACROLANGUAGE_OF.get(language, language)) or _likely_scripts().get(language, {})


@cache
def _likely_scripts() -> dict[str, dict[str, str]]:
    scripts: dict[str, dict[str, str]] = {}
    for partial, whole in LIKELY_SUBTAGS.items():
        language, _, region = partial.partition("-")
        if len(region) in (0, 2, 3):
            scripts.setdefault(language, {})[region] = whole.split("-")[1]
    return scripts


# The other codes and the names that a language goes by, for matching users' codes to a model's tags.

_OTHER_CODES = LANGUAGE_REPLACEMENTS | {"ns": "nso"}  # M2M100 made that one up
_SAME_SCRIPTS = {"Hang": "Kore", "Kore": "Hang"}
_VARIETY_NAMES = {
    "pt-BR": "Brazilian Portuguese",
    "pt-PT": "European Portuguese",
    "fr-CA": "Canadian French",
    "es-MX": "Mexican Spanish",
    "es-419": "Latin American Spanish",
    "en-GB": "British English",
    "de-AT": "Austrian German",
    "de-CH": "Swiss High German",
    "nl-BE": "Flemish",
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
