"""Finds the spans of a text that a model must not change: placeholders, tags, addresses and a glossary's terms."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import regex

from hf_zeroshot.common.errors import UsageError

# Holds a text apart from its spans: the placeholders, tags and addresses that no model may change.

# One of these holds each span's place. Unicode sets them aside for a program's own use.
VALUE = "\ufdd0"  # part of the sentence's grammar: a placeholder, an address, a name
OPENING = "\ufdd1"
CLOSING = "\ufdd2"
ORNAMENT = "\ufdd3"  # no part of its grammar: an emoji, a tag without a partner
DIVIDER = "\ufdd4"  # no sentence goes on past it: <br>, </p>
MARKS = VALUE + OPENING + CLOSING + ORNAMENT + DIVIDER
MARK = regex.compile(f"[{MARKS}]")
MARK_RUN = regex.compile(f"[{MARKS}]+")

# For use within a character class: the scripts that put no space between words.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"


class Tokenizer(Protocol):
    """What this package asks of a model's tokenizer. `models.tokenizer.TextTokenizer` explains each method."""

    def tokenize(self, texts: Sequence[str], *, as_target: bool = False) -> list[list[int]]: ...

    def lost_characters(self, text: str, *, as_target: bool = False) -> set[str]: ...

    def has_unknown(self, text: str) -> bool: ...

    def composes_accents(self) -> bool: ...


@dataclass(frozen=True, slots=True)
class Span:
    """Text that comes out as it is: a part of the source, or a glossary's translation of one."""

    text: str
    mark: str
    keeps_order: bool = False  # among the others that do: a program fills `%s` and `%d` from left to right
    pair: int | None = None  # shared by an opening tag and its closing one
    is_unspelt: bool = False  # it is a span only because the tokenizer would lose some of it


@dataclass(frozen=True, slots=True)
class MarkedText:
    """A text with a mark in each span's place, and the spans in the order of their marks."""

    text: str
    spans: Sequence[Span] = ()

    def __str__(self) -> str:
        spans = iter(self.spans)
        return MARK.sub(lambda _: next(spans).text, self.text)

    def cut(self, offsets: Sequence[int]) -> Iterator["MarkedText"]:
        """Yields the parts before, between and after the ascending offsets."""
        taken = 0
        for start, end in zip([0, *offsets], [*offsets, len(self.text)], strict=True):
            text = self.text[start:end]
            count = sum(map(text.count, MARKS))
            yield MarkedText(text, self.spans[taken : taken + count])
            taken += count

    def runs(self) -> list["MarkedText"]:
        """Lists each stretch of spans with nothing between them. The model sees one mask for it."""
        if not self.spans:
            return []
        return list(self.cut([offset for run in MARK_RUN.finditer(self.text) for offset in run.span()]))[1::2]

    @classmethod
    def joined(cls, parts: Sequence["MarkedText"]) -> "MarkedText":
        """Joins the parts that `cut` gave."""
        return cls("".join(part.text for part in parts), [span for part in parts for span in part.spans])


# Finds placeholders, tags and addresses.
#
# No pattern scans past the next place where it could start again, so that time is linear in the text's length.

_URL_PART = (
    rf"""(?:[^\s<>"`()\[\].,;:!?'*\p{{Pi}}\p{{Pf}}\p{{So}}„…\u3000-\u303f\uff00-\uffef{UNSPACED}]"""
    rf"""|(?<=[/=#_])[{UNSPACED}]++|\([^\s<>()]*+\)|\[\w*+\](?==))"""
)
_URL_REST = rf"(?:[.,;:!?'*]*+{_URL_PART})*+"
_NAME_PART = rf"[^\W{UNSPACED}]"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IN_BRACES = r"[^{}\n]"
# The ends of domains and of file names that are seldom words, since `end.it` may only lack a space.
_NAME_ENDINGS = (
    "com|org|net|edu|gov|info|io|ai|app|dev|eu|uk|fr|nl|ru|ch|cn|jp|pl|cz|ro|br|kz|tr|ua|(?<=[a-z0-9]{3}\\.)(?:de|es|it|co)"
    "|html?|php|css|js|ts|jsonl?|xml|ya?ml|toml|ini|cfg|conf|md|txt|log|csv|tsv|pdf|docx?|xlsx?|pptx?|odt|py|sh|exe|dll"
    "|apk|zip|gz|tar|png|jpe?g|gif|svg|webp|mp[34]|wav|ogg"
)
_PATH_WORD = r"""[^\s\\/<>"`|?*:,;]++"""
# A folder's name may have spaces. The last name goes on through words with capitals, or to a file's ending.
_WINDOWS_PATH = (
    rf"(?<![\w\\])(?:[A-Z]:|\\\\\w++|%[A-Z_]++%)\\(?:{_PATH_WORD}(?:(?<![.!]) {_PATH_WORD}){{0,3}}\\)*+"
    rf"(?:[\w-]++(?: [\w-]++){{1,2}}\.(?:{_NAME_ENDINGS})\b|(?=\p{{Lu}})\w++(?: \p{{Lu}}\w*+){{1,3}}|){_URL_REST}"
)
_HTML_FLAGS = (
    "allowfullscreen|async|autofocus|autoplay|checked|controls|default|defer|disabled|download|hidden|inert|itemscope"
    "|loop|multiple|muted|novalidate|open|playsinline|readonly|required|reversed|selected|data-[\\w-]++"
)
_LINK_TARGET = r"""\]\((?:[^\s()\[\]]|\([^\s()]*+\))++(?: "[^"\n]*+")?\)"""
_PATTERNS = {
    "fence": r"(?<![^\n])[ ]{0,3}(?P<ticks>```|~~~)[^`\n]*+\n(?:(?!(?P=ticks))[\s\S])*+(?:(?P=ticks)|\Z)",
    # Elements whose content is code, XLIFF's and TMX's among them.
    "verbatim": r"<(?P<element>code|kbd|samp|pre|script|style|ph|bpt|ept|it|ut)(?:\s[^<>]*+)?(?<!/)>"
    r"(?:(?!</?(?P=element)\b)[\s\S])*+</(?P=element)>"
    r"|\[(?P<element>code|codeblock|kbd|img)(?:[ =][^\[\]]*+)?\](?:(?!\[/?(?P=element)\b)[\s\S])*+\[/(?P=element)\]"
    r"|```[^`]++```|``(?:[^`\n]|`(?!`))++``|`[^`\n]++`(?!\w)",
    "declaration": r"<!--(?:(?!<!--|-->)[\s\S])*+-->|<[!?][A-Za-z][^<>]*+>|\x1b\[[\d;]*+[A-Za-z]",
    # `a<b and c>d` is no tag: attributes have values, or are HTML's own flags, or there is only one.
    "html": r"""<(?P<slash>/)?(?P<name>[A-Za-z][\w:.-]*+|\d{1,3}+)"""
    r"""(?:(?=[\s=])(?=[^<>=]*+=)(?:"[^"<]*+"|[^<>])*+"""
    rf"""|(?:\s++(?:{_HTML_FLAGS})\b)*+(?:\s++[\w-]++)?(?:\s++(?:{_HTML_FLAGS})\b)*+\s*+/?)>""",
    # A Markdown link's text is translated, and its brackets and target are a pair of tags.
    "link": rf"!?\[(?=(?:[^\[\]]|!\[[^\[\]]*+{_LINK_TARGET})*+{_LINK_TARGET})",
    "link_target": _LINK_TARGET,
    # Weblate sends its placeholders like this.
    "numbered": r"\[X\d++X\]",
    "bbcode": r"\[(?P<slash>/)?(?P<name>[A-Za-z]\w*+|\*)(?P<value>(?: \w++)?=[^\[\]\n]*+)?\]",
    "address": rf"(?<![A-Za-z0-9])(?:[A-Za-z][A-Za-z0-9+]{{0,20}}+://|www\.(?=\w)|mailto:(?=\w)){_URL_REST}"
    rf"|(?<!{_NAME_PART}|[.+-])(?:{_NAME_PART}|[.+-]){{1,64}}+@(?:{_NAME_PART}|-)++(?:\.(?:{_NAME_PART}|-)++)++"
    rf"|(?<![\w.-])(?:[a-z0-9-]++\.){{1,5}}[a-z]{{2,6}}+/{_URL_REST}"
    rf"|(?<![\w.]){_OCTET}(?:\.{_OCTET}){{3}}(?::\d++)?(?!\.?\w)"
    rf"|(?<!{_NAME_PART}|[.-])(?:[A-Za-z0-9_-]++\.){{1,5}}(?:{_NAME_ENDINGS})(?!{_NAME_PART}|\.\w)"
    rf"|(?<![^\s(\"'])(?:~|\.\.?|/[\w.-]++)/(?=[\w.]){_URL_REST}|{_WINDOWS_PATH}",
    "placeholder": rf"[$#%]?\{{(?:{_IN_BRACES}|\{{(?:{_IN_BRACES}|\{{{_IN_BRACES}*+\}})*+\}})*+\}}"
    # Not `5%ige` or `100%-free`, and no flag that is a space: `5% of`.
    r"|%[A-Z][A-Z_]++%|%%|%(?:\d++\$)?#@\w++@|(?!%ig|(?<=\d ?)%-\p{L}{2}|(?<=\d)%\p{L}{3})"
    r"%(?:\d++\$|\(\w++\))?[-+#0]{0,3}+(?:\d++|\*)?(?:\.(?:\d++|\*))?"
    r"(?:hh|ll|[hlzjtL])?[diuoxXfFeEgGcsSprvq@]|%[1-9](?!\d)|(?<![\w$])\$[A-Za-z_][A-Za-z0-9_]++"
    r"|&(?:[A-Za-z][A-Za-z0-9]{1,30}+|#\d++|#[xX][0-9A-Fa-f]++);",
    "escape": r"\\[nrt]",
}
_MARKUP = regex.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _PATTERNS.items()))
# Much faster, and true wherever `_MARKUP` matches.
_MARKUP_SIGN = regex.compile(r"[%{<\[\]@&$\\`~/\x1b]|www\.|mailto:|\.\d+\.\d|\.[a-z]{2}")
_FILLED_IN_ORDER = regex.compile(r"%(?![%({]|\d+\$|\d$|\w+%$)|\{[}:!%]|\{\{[#/^]|<[be]pt")
_BBCODE_CLOSING = regex.compile(r"\[/(\w++)\]")
# Any other word in square brackets is a tag only with a value or a partner: `[sic]` is prose.
_BBCODE_NAMES = regex.compile(r"[bius*]|[bh]r|[lr]b|url|img|code|color|size|font|quote|list|center|left|right")
_DIVIDING_NAMES = regex.compile(
    r"[bh]r|p|div|h[1-6]|[uod]l|li|d[td]|table|t[rdh]|thead|tbody|blockquote|section|article|header|footer|nav|main"
    r"|html|head|body|title|option|caption|figcaption|list|quote|cell|\*"
)


def markup_spans(text: str) -> list[tuple[int, Span]]:
    """Lists each span with its offset, in order. Tags that open and close rightly are paired."""
    if not _MARKUP_SIGN.search(text):
        return []
    spans: list[tuple[int, Span]] = []
    open_tags: list[tuple[str, int]] = []
    open_counts: Counter[str] = Counter()
    for found in _markup_matches(text):
        span = _lone_span(found)
        name = "[]" if found["link"] or found["link_target"] else (found["name"] or "").lower()
        is_closing = found["slash"] or found["link_target"]
        if name and span.mark == ORNAMENT and not is_closing:
            open_tags.append((name, len(spans)))
            open_counts[name] += 1
        elif is_closing and open_counts[name]:
            opened = None
            while opened != name:
                opened, number = open_tags.pop()
                open_counts[opened] -= 1
            start, opening = spans[number]
            spans[number] = start, replace(opening, mark=OPENING, keeps_order=False, pair=number)
            span = Span(span.text, CLOSING, pair=number)
        spans.append((found.start(), span))
    return spans


def _markup_matches(text: str) -> Iterator[regex.Match[str]]:
    closed = {name.lower() for name in _BBCODE_CLOSING.findall(text)}
    for found in _MARKUP.finditer(text):
        name = (found["name"] or "").lower()
        if not found["bbcode"] or found["value"] or name in closed or _BBCODE_NAMES.fullmatch(name):
            yield found


def _lone_span(found: regex.Match[str]) -> Span:
    if found["escape"] or found["fence"] or _DIVIDING_NAMES.fullmatch((found["name"] or "").lower()):
        return Span(found[0], DIVIDER)
    is_tag = found["name"] and not found[0].endswith("/>")
    if is_tag or found["declaration"] or found["link"] or found["link_target"]:
        return Span(found[0], ORNAMENT, keeps_order=True)
    return Span(found[0], VALUE, keeps_order=bool(_FILLED_IN_ORDER.match(found[0])))


# Finds the terms of a glossary in a text.

# Korean joins particles to a word, so its syllables are units too.
_UNIT = regex.compile(rf"[{UNSPACED}\p{{Hangul}}]\p{{M}}*|[^\W{UNSPACED}\p{{Hangul}}]+|\S")
_WITHIN_KOREAN_WORD = regex.compile(r"(?<=\p{Hangul})\p{Hangul}")
_SENTENCE_START = regex.compile(r"(?<=(?:^|\n|\p{Sentence_Terminal}\s|[。！？])\s{0,20})")
_SENTENCE_END = regex.compile(r"(?<=\p{Sentence_Terminal})(?=\s)|(?<=[。！？])|[^\S\n]{0,20}(?:\n|$)")


@dataclass(frozen=True)
class FoundTerm:
    """Where a term stands in a text, and what must stand for it in the translation."""

    start: int
    end: int
    translation: str
    is_whole_sentence: bool


class Terms:
    """A glossary's entries for one direction.

    A term in small letters matches in any case. One with a capital matches as it is written, or in capitals, so that
    `Word` the product is not `word`. Of two entries for one term, the first counts.
    """

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self._entries: dict[tuple[str, ...], dict[str, str]] = {}
        # By a term's first two units, so that time does not grow with the glossary.
        self._lengths: dict[tuple[str, ...], set[int]] = {}
        for pair in pairs:
            if not all(isinstance(text, str) for text in pair):
                raise UsageError("A glossary maps each term to its translation, as in {'invoice': 'Rechnung'}.")
            term, translation = (unicodedata.normalize("NFC", text).strip() for text in pair)
            if term and translation:
                key = tuple(unit.casefold() for unit in _UNIT.findall(term))
                self._entries.setdefault(key, {}).setdefault(" ".join(term.split()), translation)
                self._lengths.setdefault(key[:2], set()).add(len(key))

    def __bool__(self) -> bool:
        return bool(self._entries)

    def find(self, text: str, may_cut_at: Callable[[int], bool]) -> list[FoundTerm]:
        """Finds the terms that stand in a text as whole words. Of two that overlap, the longer is taken.

        Args:
            text: With its accents composed.
            may_cut_at: Whether a term may start or end at an offset, as it may not within a tag or an address.
        """
        found: list[FoundTerm] = []
        taken = bytearray(len(text))
        for term in sorted(self._matches(text), key=lambda term: term.start - term.end):
            if may_cut_at(term.start) and may_cut_at(term.end) and not any(taken[term.start : term.end]):
                taken[term.start : term.end] = b"\1" * (term.end - term.start)
                found.append(term)
        return sorted(found, key=lambda term: term.start)

    def _matches(self, text: str) -> Iterator[FoundTerm]:
        units = list(_UNIT.finditer(text))
        keys = tuple(unit[0].casefold() for unit in units)
        for first, unit in enumerate(units):
            for length in self._lengths.get(keys[first : first + 1], set()) | self._lengths.get(
                keys[first : first + 2], set()
            ):
                if first + length > len(units) or not (entries := self._entries.get(keys[first : first + length])):
                    continue
                start, end = unit.start(), units[first + length - 1].end()
                starts_sentence = bool(_SENTENCE_START.match(text, start))
                is_whole = starts_sentence and bool(_SENTENCE_END.match(text, end))
                translation = _translation(entries, " ".join(text[start:end].split()), starts_sentence)
                if not translation or _WITHIN_KOREAN_WORD.match(text, start):
                    continue
                if translation.count("\n") == text.count("\n", start, end):
                    yield FoundTerm(start, end, translation, is_whole)


def _translation(entries: Mapping[str, str], written: str, starts_sentence: bool) -> str | None:
    if written in entries:
        return entries[written]
    for term, translation in entries.items():
        if written == term.upper():
            return translation.upper()
        if term.islower() and written.casefold() == term.casefold():
            takes_capital = starts_sentence and written[0].isupper() and translation.islower()
            return translation[0].upper() + translation[1:] if takes_capital else translation
    return None


class Glossary:
    """Terms and their translations, which are read and indexed once for each direction.

    Args:
        entries: A mapping from terms to translations, which holds for any direction. Or a function from a source
            and a target language to that direction's pairs.
    """

    def __init__(self, entries: Mapping[str, str] | Callable[[str, str], Iterable[tuple[str, str]]]) -> None:
        if not (isinstance(entries, Mapping) or callable(entries)):
            raise UsageError("Give the glossary as a mapping, as in glossary={'invoice': 'Rechnung'}.")
        self._entries = entries
        self._terms: dict[tuple[str, str], Terms] = {}

    def between(self, source: str, target: str) -> Terms:
        """Gives the entries for a direction. They are false if there are none."""
        if (source, target) not in self._terms:
            entries = self._entries
            self._terms[source, target] = Terms(
                entries.items() if isinstance(entries, Mapping) else entries(source, target)
            )
        return self._terms[source, target]

    def covers(self, source: str, target: str) -> bool:
        """Tells whether the glossary is meant for a direction, as a mapping always is."""
        return isinstance(self._entries, Mapping) or bool(self.between(source, target))
