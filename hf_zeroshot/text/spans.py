"""Finds placeholders, tags and addresses.

No pattern scans past the next place where it could start again, so that time is linear in the text's length.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import regex

from hf_zeroshot.text.marked_text import CLOSING, DIVIDER, OPENING, ORNAMENT, UNSPACED, VALUE, Span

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
