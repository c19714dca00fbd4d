"""Finds the spans of a text that a model must not change: placeholders, tags, code and a glossary's terms."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, pairwise
from typing import Protocol

import regex

from hf_zeroshot.common.errors import UsageError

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

    written: int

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

    @property
    def is_bound(self) -> bool:
        """Whether its place among the others matters."""
        return self.keeps_order or self.pair is not None


Placed = tuple[int, int, Span]  # with its start and end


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


# No pattern below scans past the next place where it could start again, so that time is linear in the text's length.

_PRINTF_START = r"%(?:\d++\$|\(\w++\)|\[\d++\]|<\w++>|<)?[-+#0,']{0,3}+(?:\d++|\*(?:\d\$)?)?(?:\.(?:\d++|\*(?:\d\$)?))?"
_PRINTF_LENGTH = r"(?:hh|ll|I64|I32|[hlzjtL])?"
# One conversion, or `%%`, in a text that is known to be a format.
PRINTF = regex.compile(
    rf"%%|%(?:\d++\$)?[-+#0']*+\d*+<PRI\w++>|%L[1-9]\d?"
    rf"|{_PRINTF_START}(?:[tT][A-Za-z]|{_PRINTF_LENGTH}[A-Za-z@])|%[1-9]\d?"
)
_IN_BRACES = r"[^{}\n]"
_NAME_PART = rf"[^\W{UNSPACED}]"
_BEFORE_PRICE = r"\b(?i:costs?|pa(?:ys?|id)|price[sd]?|worth|spen[dt]s?|owe[sd]?|earn(?:s|ed)?|charge[sd]?)"
_AFTER_PRICE = (
    r"[.,]?\d|(?i:[kmb]|bn)\b|[ -](?:[mb]illion|trillion|bn|bills?|coins?|an? (?:hour|day|week|month|year))\b"
)
# The syntaxes of placeholders, as they are told from prose. Of two that match at one place, the first counts.
PLACEHOLDERS = {
    "braces": rf"[$#%]?\{{(?:{_IN_BRACES}|\{{(?:{_IN_BRACES}|\{{{_IN_BRACES}*+\}})*+\}})*+\}}",
    "Windows and Symfony": r"%[A-Z][A-Z_]++%|%[a-z_]{3,}+%(?![\w%])",
    "Apple": r"%(?:\d++\$)?#@\w++@",
    "gettext": r"%(?:\d++\$)?[-+#0']*+\d*+<PRI\w++>",
    # Not `5%ige`, `100%-free` or `5%,so`, and no flag that is a space: `5% of`.
    "printf": rf"(?!%ig|(?<=\d ?)%(?:-\p{{L}}{{2}}|[,'])|(?<=\d)%\p{{L}}{{3}}){_PRINTF_START}"
    rf"(?:[tT][A-Za-z](?!\p{{L}})|{_PRINTF_LENGTH}[diuoxXfFeEgGcsSprvqn@])",
    "strftime": r"(?<!\d)%(?:\d\$|-)?[A-Za-z](?![\p{L}\d])",
    "Qt": r"%L?[1-9](?!\d)|%L\d\d",
    "Chrome": r"\$[A-Za-z_][A-Za-z0-9_@]*+\$",
    # `$2` may be a price, by the verb before it. `$4` is one unless the text has an earlier argument.
    "MediaWiki": rf"(?<!{_NAME_PART}|\$)\$(?:1|(?<!{_BEFORE_PRICE}(?: \w{{1,20}}){{0,2}} \$)"
    rf"(?:[23]|(?<=\$[1-3]\D.{{0,200}})[4-9]))(?!{_AFTER_PRICE})",
    "shell and i18next": rf"(?<!{_NAME_PART}|\$)\$(?:t?\([^\s()][^()\n]*+\)|[A-Za-z_][A-Za-z0-9_]*+)",
    "Vue": r"@(?:\.[a-z]++)?:(?:\([\w.-]++\)|\{'[^'{}]++'\}|\w++(?:[.-]\w++)*+)",
    "ERB and EJS": r"<%[=\s-][^%\n]*+%>",
    "Swift": r"\\\([\w.]++\)",
    "Drupal": r"(?<![\w@.])@[A-Za-z_][A-Za-z0-9_]++",
    # Two letters at least, since `:D` is a face.
    "Laravel": rf"""(?<![^\s(\["'«„“>/#{UNSPACED}-]):[A-Za-z_][A-Za-z0-9_]++""",
}
_PLACEHOLDER = "|".join(PLACEHOLDERS.values())
OPTION = r"(?<![\w-])--[A-Za-z][A-Za-z0-9]*+(?:[-_][A-Za-z0-9]++)*+"

_URL_PART = (
    rf"""(?:[^\s<>"`()\[\].,;:!?'*\p{{Pi}}\p{{Pf}}\p{{So}}„…\u3000-\u303f\uff00-\uffef{UNSPACED}]"""
    rf"""|(?<=[/=#_])[{UNSPACED}]++|\([^\s<>()]*+\)|\[\w*+\](?==))"""
)
_URL_REST = rf"(?:[.,;:!?'*]*+{_URL_PART})*+"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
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
    # A Markdown or wiki link's text is translated, and its brackets and target are a pair of tags.
    "link": rf"!?\[(?=(?:[^\[\]]|!\[[^\[\]]*+{_LINK_TARGET})*+{_LINK_TARGET})|\[\[[^\[\]|\n]++\|(?=[^\[\]\n]*+\]\])",
    "link_target": rf"{_LINK_TARGET}|\]\](?!\()",
    "anchor": r"\[\[[^\[\]\n]++\]\]",
    # Weblate sends its placeholders like this.
    "numbered": r"\[X\d++X\]",
    "bbcode": r"\[(?P<slash>/)?(?P<name>[A-Za-z]\w*+|\*)(?P<value>(?: \w++)?=[^\[\]\n]*+)?\]",
    "address": rf"(?<![A-Za-z0-9])(?:[A-Za-z][A-Za-z0-9+]{{0,20}}+://|www\.(?=\w)|mailto:(?=\w)){_URL_REST}"
    rf"|(?<!{_NAME_PART}|[.+-])(?:{_NAME_PART}|[.+-]){{1,64}}+@(?:{_NAME_PART}|-)++(?:\.(?:{_NAME_PART}|-)++)++"
    rf"|(?<![\w.-])(?:[a-z0-9-]++\.){{1,5}}[a-z]{{2,6}}+/{_URL_REST}"
    rf"|(?<![\w.]){_OCTET}(?:\.{_OCTET}){{3}}(?::\d++)?(?!\.?\w)"
    rf"|(?<!{_NAME_PART}|[.-])(?:[A-Za-z0-9_-]++\.){{1,5}}(?:{_NAME_ENDINGS})(?!{_NAME_PART}|\.\w)"
    rf"|(?<![^\s(\"'])(?:~|\.\.?|/[\w.-]++)/(?=[\w.]){_URL_REST}|{_WINDOWS_PATH}",
    "percent": "%%",
    "placeholder": rf"(?=[$#%{{@:<\\])(?:{_PLACEHOLDER})",
    "entity": r"&(?:[A-Za-z][A-Za-z0-9]{1,30}+|#\d++|#[xX][0-9A-Fa-f]++);",
    "code": rf"{OPTION}(?:=[\w<>/-]++(?:[.:]\w++)*+)?|&&|\|\||\\(?![nrt])[A-Za-z][A-Za-z0-9]*+"
    r"|(?<![A-Za-z0-9_:])[A-Za-z0-9_]*+(?:::~?[A-Za-z_][A-Za-z0-9_]*+)++(?:\(\))?",
    # A call, or a name with underscores. One with a single capital is a label with an accelerator, as `E_xit` is.
    "identifier": rf"(?<!{_NAME_PART}|\w\.)(?:[A-Za-z_][A-Za-z0-9_]*+\.)*+[A-Za-z_][A-Za-z0-9_]*+\(\)"
    rf"|(?<!{_NAME_PART})(?:__[a-z][a-z0-9]*+__|_*+[a-z][a-z0-9]*+(?:_++[A-Za-z0-9]++)++_*+"
    rf"|[A-Z][A-Z0-9]*+(?:_[A-Z0-9]++)++)(?!{_NAME_PART})",
    # A capital after a dash may start a line of dialogue: `-I know.`
    "short_option": r"""(?<=(?:^|[\s(])["']?)-(?:[a-z]|(?<=[\w,] -)[A-Z]|[A-Z](?=, -))(?![\w-]|['’]\w)""",
    # reStructuredText's, before a block of code.
    "colons": r"::++",
    # Vue and Laravel put a bar between plural forms, and Laravel a range before each. Hindi types it for a full stop.
    "divider": r"\\[nrt]|(?<![\p{Devanagari}\p{Bengali}] ?)\||(?<![^|])\[\d++, ?(?:\d++|\*)\]",
}
_MARKUP = regex.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _PATTERNS.items()))
# Much faster, and true wherever `_MARKUP` matches.
_MARKUP_SIGN = re.compile(r"[%{<\[\]@&$\\`~/|_\x1b]|www\.|:[:\w]|--|(?<!\w)-[A-Za-z]|\(\)|\.\d+\.\d|\.[a-z]{2}")
# Matches a start tag whose element must not be translated.
UNTRANSLATABLE_TAG = regex.compile(
    r"""<(?!(?:img|input|meta|area|br|hr)\b)[^<>]*?\s"""
    r"""(?:(?:its:)?translate\s*+=\s*+\\?["']?no\b|class\s*+=\s*+\\?["']?[\w\s-]*?\bnotranslate\b)[^<>]*+(?<!/)>""",
    regex.IGNORECASE,
)
_WRAP = regex.compile(r"(?<=\S)[ \t]*+\r?\n[ \t]*+(?=\S)")
_FILLED_IN_ORDER = regex.compile(
    r"%(?![%({\[]|\d+\$|L?\d+$|\w+%$|<(?!PRI)\w+>|-?[A-DH-RT-WYZabjkmnwyz]$)|\{[}:!%]|\{\{[#/^]|<[be]pt"
)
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
    for found, end in _markup_matches(text):
        if end > found.end():
            is_block = _DIVIDING_NAMES.fullmatch(found["name"].lower())
            spans.append((found.start(), Span(text[found.start() : end], DIVIDER if is_block else VALUE)))
            continue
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


def _markup_matches(text: str) -> Iterator[tuple[regex.Match[str], int]]:
    """Yields each match and where its span ends, which for `translate="no"` is after the whole element."""
    closed = {name.lower() for name in _BBCODE_CLOSING.findall(text)}
    end = 0
    while found := _MARKUP.search(text, end):
        name = (found["name"] or "").lower()
        end = _element_end(found) if found["html"] and UNTRANSLATABLE_TAG.match(found[0]) else found.end()
        if not found["bbcode"] or found["value"] or name in closed or _BBCODE_NAMES.fullmatch(name):
            yield found, end


def _element_end(start_tag: regex.Match[str]) -> int:
    depth, namesakes = 1, regex.compile(rf"(?i)<(/?){regex.escape(start_tag['name'])}(?:\s[^<>]*+)?(?<!/)>")
    for tag in namesakes.finditer(start_tag.string, start_tag.end()):
        depth += -1 if tag[1] else 1
        if not depth:
            return tag.end()
    return len(start_tag.string)


def _lone_span(found: regex.Match[str]) -> Span:
    if found["divider"] or found["fence"] or _DIVIDING_NAMES.fullmatch((found["name"] or "").lower()):
        return Span(found[0], DIVIDER)
    if found["colons"]:
        return Span(found[0], ORNAMENT)
    is_tag = found["name"] and not found[0].endswith("/>")
    if is_tag or found["declaration"] or found["link"] or found["link_target"]:
        return Span(found[0], ORNAMENT, keeps_order=True)
    return Span(found[0], VALUE, keeps_order=bool(_FILLED_IN_ORDER.match(found[0])))


def placeholders(text: str) -> list[str]:
    """Lists a text's placeholders of any syntax, in order. Tags, addresses, entities and `%%` are none."""
    return [found[0] for found in _MARKUP.finditer(text) if found["placeholder"]]


def unwrapped(text: str, *, is_html: bool = False) -> str:
    """Joins the lines of HTML's prose, where a line break is only a space.

    Unless the whole text `is_html`, that is the prose between two tags such as `<p>` and `</p>`.
    """
    if "\n" not in text or not (is_html or "</" in text):
        return text
    tags = [(start, span) for start, span in markup_spans(text) if span.mark == DIVIDER and span.text.startswith("<")]
    blocks = [(start, start + len(span.text)) for start, span in tags]
    hidden, kept, position = with_spans_hidden(text), [], 0
    for (_, start), (end, _) in pairwise([(0, 0), *blocks, (len(text), 0)] if is_html else blocks):
        for wrap in _WRAP.finditer(hidden[start:end]):
            kept.append(text[position : start + wrap.start()])
            position = start + wrap.end()
    return " ".join([*kept, text[position:]])


_DATE_LETTER = "[AaDdEeGHhKkLMmQSsXYyZzc]"
_DATE_FIELD = rf"(?:(?:(?P<letter>{_DATE_LETTER})(?P=letter)++|[TZ])++|Do|{_DATE_LETTER})(?![A-Za-z])"
_DATE_GAP = r"(?:'[^']*+'|\[[^\[\]]*+\]|[\s,./:()年月日년월일-])"
_SETTING = regex.compile(
    r"true|false|null|undefined|TRUE|FALSE|NULL|NaN|ltr|rtl|utf-?8|[a-z]{2}[-_](?:[A-Z]{2}|Han[st]|Latn|Cyrl)"
    r"|#[0-9A-Fa-f]{3,8}|0x[0-9A-Fa-f]++|(?:rgb|hsl)a?\([\d\s.,%]++\)|-?[\d.]++(?:px|r?em|pt|dp|sp|v[hw])"
    r"|(?:Ctrl|Cmd|CmdOrCtrl|Alt|Shift|Meta)\+\S++|(?:application|text|image|audio|video)/[a-z0-9.+-]++"
    # F5 and ISO-8859-1, a version, a UUID, a file's path or pattern, and a regular expression.
    r"|[A-Z]++-?\d[\d-]*+|v\d++\.\d\S*+|[0-9a-f]{8}-[0-9a-f-]{27}|(?:\*|[\w-]++(?:/[\w-]++)++)\.[a-z]\w++|\^\S*\$"
    # Names in a program: snake_case, camelCase and a.dotted.key.
    r"|[A-Za-z0-9]++(?:_++[A-Za-z0-9]++)++|[a-z]++(?:[A-Z][a-z0-9]++)++|[a-z]{2,}+(?:\.[A-Za-z]\w++){2,}+"
    # A date's pattern has a doubled letter, or single ones as in `M/d/y` and `F j, Y`.
    rf"|(?=.*?\b(?P<twice>{_DATE_LETTER})(?P=twice)){_DATE_GAP}*+(?:{_DATE_FIELD}{_DATE_GAP}*+)++"
    r"|[A-Za-z](?:[ ,./:-]++[A-Za-z]\b){2,}+"
)
_LONGEST_SETTING = 80


def is_setting(text: str) -> bool:
    """Tells whether a whole text is a value for a program, such as `true`, `#ff0000` or `MMMM d, yyyy`."""
    return len(text) <= _LONGEST_SETTING and bool(_SETTING.fullmatch(text.strip()))


def is_prose(text: str) -> bool:
    """Tells whether a text has words to translate: it is no setting, and has letters outside its spans."""
    text, _ = without_accelerator(text)
    in_spans = sum(character.isalpha() for _, span in markup_spans(text) for character in span.text)
    return sum(map(str.isalpha, text)) > in_spans and not is_setting(text)


# The mark before a menu's or a button's shortcut letter: `&` in Qt and Windows, `_` in GTK and `~` in LibreOffice.
_ACCELERATOR = regex.compile(
    r" ?\((?P<key>[&_~][A-Z0-9])\)"
    r"""|(?<![^\s("'«„“>/-])(?=(?P<key>&\p{L}|[_~]\p{Lu}))."""
    # Within a word it is told from `R&D`, `rock&roll` and `snake_case` by the case and length of both parts.
    r"|(?P<within>(?<=\b(?:\p{Lu}\p{Ll}{0,20}|\p{Ll}{1,3}(?=&..)))(?=(?P<key>[&_~]\p{Ll}))(?!.\w*+=).)"
)
_LONGEST_LABEL = 6  # words
_LABEL_END = regex.compile(r"(?r)[\s.…:：]*+")


def without_accelerator(text: str) -> tuple[str, str]:
    """Takes the one accelerator's mark out of a label such as `Save &as`, and gives that with its letter: `&a`."""
    if not ("&" in text or "_" in text or "~" in text):
        return text, ""
    hidden = with_spans_hidden(text)
    is_sentence = text.endswith(".") and not text.endswith("...")
    is_label = len(text.split()) <= _LONGEST_LABEL and not is_sentence
    # In a sentence, or with a second one, `_` and `~` are emphasis or part of a name: `_Very_ good`.
    signs = ["&", *(sign for sign in "_~" if hidden.count(sign) == 1 and not is_sentence)]
    found = islice(_ACCELERATOR.finditer(hidden), 2)
    marks = [mark for mark in found if mark["key"][0] in signs and (is_label or not mark["within"])]
    if len(marks) != 1:
        return text, ""
    return text[: marks[0].start()] + text[marks[0].end() :], marks[0]["key"]


def with_accelerator(translation: str, key: str) -> str:
    """Puts the mark of `key` before the same letter if the translation has it, and else before its first letter.

    Chinese, Japanese and Korean keep the source's key, in brackets at the end.
    """
    if not key or without_accelerator(translation)[1]:
        return translation
    sign, letter, hidden = key[0], regex.escape(key[1]), with_spans_hidden(translation)
    if not regex.search(rf"[{UNSPACED}\p{{Hangul}}]", hidden):
        for place in (rf"(?i)\b{letter}", rf"(?i){letter}", r"\p{L}"):
            if found := regex.search(place, hidden):
                return translation[: found.start()] + sign + translation[found.start() :]
    end = _LABEL_END.match(translation).start()
    return f"{translation[:end]}({key.upper()}){translation[end:]}"


def with_spans_hidden(text: str, filler: str = ">") -> str:
    """Puts the filler for each character of a span, so that the rest keeps its offsets."""
    characters = list(text)
    for start, span in markup_spans(text):
        characters[start : start + len(span.text)] = filler * len(span.text)
    return "".join(characters)


# Korean joins particles to a word, so its syllables are units too.
_UNIT = regex.compile(rf"[{UNSPACED}\p{{Hangul}}]\p{{M}}*|[^\W{UNSPACED}\p{{Hangul}}]+|\S")
_WITHIN_KOREAN_WORD = regex.compile(r"(?<=\p{Hangul})\p{Hangul}")
_SENTENCE_START = regex.compile(r"(?<=(?:^|\n|\p{Sentence_Terminal}\s|[。！？])\s{0,20})")
_SENTENCE_END = regex.compile(r"(?<=\p{Sentence_Terminal})(?=\s)|(?<=[。！？])|[^\S\n]{0,20}(?:\n|$)")


class Terms:
    """Finds a glossary's entries for one direction in a text, or with `only_sentences` those that are a whole one.

    A term in small letters matches in any case. One with a capital matches as it is written, or in capitals, so that
    `Word` the product is not `word`. Of two entries for one term, the first counts.
    """

    def __init__(self, pairs: Iterable[tuple[str, str]], *, only_sentences: bool = False) -> None:
        self._only_sentences = only_sentences
        self._entries: dict[tuple[str, ...], dict[str, str]] = {}
        # By a term's first unit, so that time does not grow with the glossary.
        self._lengths: dict[str, set[int]] = {}
        for term, translation in pairs:
            key = tuple(unit.casefold() for unit in _UNIT.findall(term))
            self._entries.setdefault(key, {}).setdefault(" ".join(term.split()), translation)
            self._lengths.setdefault(key[0], set()).add(len(key))

    def __bool__(self) -> bool:
        return bool(self._entries)

    def find(self, text: str, within_spans: Container[int] = ()) -> list[Placed]:
        """Gives a span with the translation of each term that stands as whole words. Of two, the longer is taken.

        The text's accents must be composed. No term starts or ends at an offset `within_spans`, such as a tag's.
        """
        found: list[Placed] = []
        taken = bytearray(len(text))
        for start, end, span in sorted(self._matches(text), key=lambda term: term[0] - term[1]):
            if not (start in within_spans or end in within_spans or any(taken[start:end])):
                taken[start:end] = b"\1" * (end - start)
                found.append((start, end, span))
        return found

    def _matches(self, text: str) -> Iterator[Placed]:
        units = list(_UNIT.finditer(text))
        keys = tuple(unit[0].casefold() for unit in units)
        for first, unit in enumerate(units):
            for length in self._lengths.get(keys[first], ()):
                if first + length > len(units) or not (entries := self._entries.get(keys[first : first + length])):
                    continue
                start, end = unit.start(), units[first + length - 1].end()
                starts_sentence = bool(_SENTENCE_START.match(text, start))
                is_whole = starts_sentence and bool(_SENTENCE_END.match(text, end))
                if (self._only_sentences and not is_whole) or _WITHIN_KOREAN_WORD.match(text, start):
                    continue
                translation = _translation(entries, " ".join(text[start:end].split()), starts_sentence)
                if translation and translation.count("\n") == text.count("\n", start, end):
                    yield start, end, Span(translation, DIVIDER if is_whole else VALUE)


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


@dataclass(frozen=True)
class GlossaryEntry:
    """A text and its translation, or a singular and each plural form of its translation."""

    text: str
    translations: tuple[str, ...]
    context: str = ""


class Glossary:
    """Holds approved translations, which are read and indexed once for each direction.

    Args:
        entries: A mapping from terms to translations, which holds for any direction. Or a function from a source
            and a target language to that direction's entries.
        is_memory: Whether they are whole messages, as a catalogue's are. `No` is then not a term of `No files`.
    """

    def __init__(
        self, entries: Mapping[str, str] | Callable[[str, str], Iterable[GlossaryEntry]], *, is_memory: bool = False
    ) -> None:
        self._entries: Callable[[str, str], Iterable[GlossaryEntry]]
        if isinstance(entries, Mapping) and all(isinstance(text, str) for pair in entries.items() for text in pair):
            self._entries = lambda *_: [GlossaryEntry(term, (translation,)) for term, translation in entries.items()]
        elif callable(entries):
            self._entries = entries
        else:
            raise UsageError("Give the glossary as a mapping of strings, as in glossary={'invoice': 'Rechnung'}.")
        self._is_mapping, self._is_memory = isinstance(entries, Mapping), is_memory
        self._by_context = cache(self._index_by_context)
        self.between = cache(self._index_terms)

    def covers(self, source: str, target: str) -> bool:
        """Tells whether the glossary is meant for a direction, as a mapping always is."""
        return self._is_mapping or bool(self._by_context(source, target))

    def recall(self, text: str, source: str, target: str, context: str = "") -> tuple[str, ...]:
        """Gives the approved translation of a whole text, with all its forms if it is a plural, or else nothing.

        The entry with that context counts, then one without any. Those of other contexts count only if they agree.
        """
        known = self._by_context(source, target).get(_tidy(text), {})
        agreed = next(iter(known.values())) if len(set(known.values())) == 1 else ()
        return known.get(context) or known.get("") or agreed

    def _index_by_context(self, source: str, target: str) -> dict[str, dict[str, tuple[str, ...]]]:
        known: dict[str, dict[str, tuple[str, ...]]] = {}
        for entry in self._entries(source, target):
            if entry.text.strip() and all(map(str.strip, entry.translations)):
                known.setdefault(_tidy(entry.text), {}).setdefault(entry.context, tuple(map(_tidy, entry.translations)))
        return known

    def _index_terms(self, source: str, target: str) -> Terms:
        recalled = ((text, self.recall(text, source, target)) for text in self._by_context(source, target))
        return Terms(((text, forms[0]) for text, forms in recalled if forms), only_sentences=self._is_memory)


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()
