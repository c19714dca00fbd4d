"""The form of address that a sentence shows (du or Sie, tu or vous), and the mark that asks a model for one.

The rules are model-written, and no native speaker has checked them. They read pronouns, possessives and a few verb
forms that can be nothing else, so they often find no form, and seldom the wrong one.
"""

import re
from dataclasses import dataclass
from functools import cache
from typing import Literal

Formality = Literal["formal", "informal"]
FORMALITIES: tuple[Formality, ...] = ("formal", "informal")


@dataclass(frozen=True)
class _Rule:
    """Patterns of whole words. An `ambiguous` one is formal only in a sentence that is known to address someone."""

    codes: str
    marks: tuple[str, str]  # the informal and the formal "you"; models are trained on them, so they never change
    informal: str
    formal: str
    ambiguous: str | None = None


# A capital tells nothing at the start of a sentence.
_WITHIN = r"(?<=[\w,;] )"
_SIE = "(?-i:Sie|Ihnen|Ihr(?:e[mnrs]?)?)(?! (?:Majestät|Hoheit|Königliche|Exzellenz))"
_LEI = "(?-i:Lei|Su[oae]|Suoi)(?! (?:Maestà|Altezza|Santità|Eccellenza|Eminenza))"
# A French verb in -ez has a capital only where a sentence starts, and there a surname is told by what follows it.
_START = r"(?<![\w,;’'-] )(?<![\w’'-])(?<!\b[A-Z]\. )(?<!\b(?:MM|Dr|Pr|Me|Mr)\. )"
_SURNAMES = "(?:s[aá]nch|l[oó]p|g[oó]m|ram[ií]r|mart[ií]n|rodr[ií]gu|gonz[aá]l|[hf]ern[aá]nd|ch[aá]v|su[aá]r|per|su)ez"
_NOT_VERBS = f"(?!(?:assez|chez|merguez|rendez-vous|laissez-passer|{_SURNAMES})\\b)"
_EZ = "(?-i:[a-zàâçéèêîôû]{2,})ez"
_VERB_IN_EZ = rf"{_NOT_VERBS}(?:(?-i:[a-zéêô]){_EZ}|{_START}\w{_EZ}(?! (?:est|a|était|avait|se|s['’])\b))"
_RULES = (
    _Rule("de deu ger", ("du", "Sie"), "du|dich|dir|dein(?:e[mnrs]?|s)?", _WITHIN + _SIE, _SIE),
    # Tu is also "kept silent", ton "tone", and tienne "hold".
    _Rule(
        "fr fra fre",
        ("tu", "vous"),
        r"(?<!\best )(?<!\bétait )tu|te|t(?=['’])|toi|ta|tes|(?:la|les?|du|des|aux?) tien(?:ne)?s?"
        r"|(?<!\b(?:le|ce|un|du|au) )(?<!\b[mbs]on )(?<!\b(?:même|leur|quel) )ton",
        rf"(?<!rendez-)(?<!garde-à-)vous|votre|vos|vôtres?|{_VERB_IN_EZ}",
    ),
    _Rule(
        "es spa",
        ("tú", "usted"),
        "t[úu]|te|ti|tus|tuy[oa]s?|contigo|eres|estás|tienes|puedes|quieres|sabes|has|deberías|podrías",
        "usted(?:es)?|[uv]ds?(?=\\.)",
    ),
    _Rule("it ita", ("tu", "Lei"), "tu|ti|te|tu[oae]|tuoi|hai|puoi|vuoi|devi|stai", _WITHIN + _LEI, _LEI),
    # Você is familiar in Brazil and distant in Portugal, so it counts as neither.
    _Rule(
        "pt por",
        ("tu", "o senhor"),
        r"tu|ti|te|teus?|tuas?|contigo|és|estás|tens|podes|queres",
        "[oa]s? senhor(?:a|es|as)?(?! (?-i:[A-Z]))",
    ),
    _Rule("nl nld dut", ("jij", "u"), "jij|je|jouw?|jezelf", r"(?<!\d )u|uw|uzelf"),
    _Rule(
        "ru rus",
        ("ты", "вы"),
        r"ты|теб[яе]|тобо[йю]|тво(?:[йяеёюи]|его|ему|ей|[её]м|ими?|их)|(?!брешь|плешь)\w{2,}[еёи]шь(?:ся)?",
        # A noun in -йт or -льт, such as сайт, ends in one case as an imperative does.
        r"вы|вас|вами?|ваш(?:[аеуи]|его|ему?|ей|ими?|их)?|\w{2,}[йьие]тесь"
        r"|(?!\w*(?:сай|флей|кувей|спрай|(?:кило|мега|гига)бай|детрой|[ауе]ль)те\b|байте)\w{2,}[йь]те",
    ),
    _Rule(
        "uk ukr",
        ("ти", "ви"),
        "ти|тебе|тобі|тобою|твій|тво(?:[яєїю]|го|єму|єї|їй|їми?|їх|єю)",
        "ви|вас|вами?|ваш(?:[аеіу]|ого|ому|ої|ій|ими?|их|ою)?",
    ),
    _Rule(
        "pl pol",
        ("ty", "pan"),
        "ty|ciebie|cię|tobie|tobą|twój|two(?:j[aąe]|jego|jej|jemu|i|ich|imi?)",
        r"(?:pan(?:a|u|em|ie|i|ią)?)(?! (?-i:[A-ZĆŁŚŹŻ]))|pańsk(?:i|a|ie|iego|iej|im|ich|ą)",
    ),
    # Ty and ti also mean "those".
    _Rule(
        "cs ces cze",
        ("ty", "vy"),
        "tebe|tě|tobě|tebou|jsi|tvůj|tvoj[eií]|tv(?:á|é|ého|ému|ém|ou|ými?|ých)",
        "vy|vás|vám|vámi|jste|váš|vaš(?:e|i|í|eho|emu|em|ich|imi?|ím)",
    ),
    _Rule(
        "ro ron rum",
        ("tu", "dumneavoastră"),
        "tu|tine|te|[țţ]ie|î[țţ]i|tău|ta|tăi|tale|e[șş]ti",
        r"dumneavoastră|dvs|vă|sunte[țţ]i",
    ),
    _Rule("tr tur", ("sen", "siz"), "sen|seni|sana|senin(?:le|ki)?|senden?", "siz|siz[ie]|sizin(?:le|ki)?|sizden?"),
)
_RULE_OF = {code: rule for rule in _RULES for code in rule.codes.split()}
_ENGLISH_YOU = re.compile(r"\byou(?:rs?|rself)?\b", re.IGNORECASE)


def has_address_rule(language: str) -> bool:
    """Tells whether `form_of_address` can ever find a form in this language."""
    return _rule_of(language) is not None


def form_of_address(text: str, language: str, known_to_address: bool = False) -> Formality | None:
    """Finds the form that a text shows. It is None for neither or both, and for a language without a rule.

    `known_to_address` says that the text speaks to someone, so that a German `Sie` at its start is not "she".
    """
    rule = _rule_of(language)
    if rule is None:
        return None
    informal, formal = (_has_word(pattern, text) for pattern in (rule.informal, rule.formal))
    if informal != formal:
        return "informal" if informal else "formal"
    is_formal = known_to_address and not informal and rule.ambiguous and _has_word(rule.ambiguous, text)
    return "formal" if is_formal else None


def form_in_translation(text: str, language: str, original: str) -> Formality | None:
    """Finds the form that a text shows, helped by a "you" in the sentence that it translates."""
    return form_of_address(text, language, known_to_address=bool(_ENGLISH_YOU.search(original)))


def lost_form(source: str, translation: str, direction: tuple[str, str]) -> Formality | None:
    """Returns the form that a source shows, if its translation shows the other one, alone or beside it."""
    form, rule = form_of_address(source, direction[0]), _rule_of(direction[1])
    if form is None or rule is None:
        return None
    is_mixed = _has_word(rule.informal, translation) and _has_word(rule.formal, translation)
    return form if is_mixed or form_of_address(translation, direction[1], True) not in (form, None) else None


def with_mark(source: str, formality: str | None, language: str) -> str:
    """Puts the mark that asks for a form of address in the target `language` before a source, as in `du: Come in.`

    The mark is that language's own "you". A model learns to obey it much sooner than a word such as "informal".
    """
    rule = _rule_of(language)
    return f"{rule.marks[formality == 'formal']}: {source}" if formality and rule else source


@cache
def _rule_of(language: str) -> _Rule | None:
    return _RULE_OF.get(re.split("[-_@]", language.lower())[0])


def _has_word(pattern: str, text: str) -> bool:
    """Finds a word of a pattern. One in capitals is an acronym, such as TU or TI, unless the whole text is in them."""
    return any(len(word[0]) == 1 or not word[0].isupper() or text.isupper() for word in _words(pattern).finditer(text))


@cache
def _words(pattern: str) -> re.Pattern[str]:
    # Not within a unit, a placeholder, an address or an abbreviation, as in km/u, %u, te.example.com and U.S.
    return re.compile(rf"\b(?<![/\\%${{@])(?<!\w\.)(?:{pattern})\b(?!\.\w|/)", re.IGNORECASE)
