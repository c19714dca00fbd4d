"""Takes out of a text what a model can't spell or must not change."""

import html
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import regex

from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.text.glossary import Terms
from hf_zeroshot.text.marked_text import DIVIDER, MARK, MARKS, ORNAMENT, UNSPACED, VALUE, MarkedText, Span, Tokenizer
from hf_zeroshot.text.spans import markup_spans

# Of a user's pattern on one text. One that backtracks could otherwise take for ever.
_PATTERN_SECONDS = 2
_MOST_NAMES = 5
_EMOJI = regex.compile(r"\p{Emoji_Presentation}|[\ufe0f\u20e3]")
_WORD_OR_SIGN = regex.compile(
    rf"[{MARKS}\s]|(?:(?![{UNSPACED}]|.[\ufe0f\u20e3])[\p{{L}}\p{{N}}][\p{{M}}\p{{Cf}}]*+)++"
    r"|.(?:\p{M}|\p{Emoji_Modifier}|[\U000e0020-\U000e007f]|\u200d\p{Extended_Pictographic}?)*+"
)
# Signs within a word that have a plainer form. They are no reason to leave the word untranslated.
_WITHIN_WORD = regex.compile(r"(?<=[\p{L}\p{M}])[’ʼ‐‑\p{Cf}](?=\p{L})")
_PLAINER = {"’": "'", "ʼ": "'", "‐": "-", "‑": "-"}
_ENTITY = regex.compile(r"&(?:[A-Za-z]{3,8}|#[0-9]{2,6}|#[xX][0-9A-Fa-f]{2,5});")
_SAME_MEANING = ("<wide>", "<narrow>", "<small>", "<vertical>", "<isolated>", "<initial>", "<medial>", "<final>")


def compiled_patterns(keep: Iterable[str | re.Pattern[str]] | str | None) -> list[regex.Pattern[str]]:
    """Compiles the user's patterns for `protect`, and raises a `UsageError` for one that is not valid."""
    patterns = []
    for pattern in [keep] if isinstance(keep, str | re.Pattern) else keep or ():
        try:
            # Python's own syntax is the one that users know; only `regex` can stop a search in time.
            checked = re.compile(pattern)
            flags = sum(getattr(regex, flag) for flag in "AIMSX" if checked.flags & getattr(re, flag))
            patterns.append(regex.compile(unicodedata.normalize("NFC", checked.pattern), flags))
        except (re.error, regex.error, TypeError, OverflowError, RecursionError) as error:
            raise UsageError(
                f"keep: '{pattern}' is not a regular expression ({error}). Put \\ before a sign that means itself."
            ) from None
    return patterns


def protect(
    text: str, tokenizer: Tokenizer, keep: Sequence[regex.Pattern[str]] = (), terms: Terms | None = None
) -> MarkedText:
    """Puts a mark in each span's place, and composes the text's accents.

    Args:
        text: Any text.
        tokenizer: The model's. A word that it can't spell is a span.
        keep: From `compiled_patterns`. Each match is a span.
        terms: A glossary's. Each term becomes a span that holds its translation.
    """
    text = _with_letters_unescaped(text)
    if keep or terms:
        text = unicodedata.normalize("NFC", text)
    matches = markup_spans(text) + [match for pattern in keep for match in _matches(pattern, text)]
    found = [(start, start + len(span.text), span) for start, span in _without_overlaps(matches, text)]
    if terms:
        found = _with_terms(found, text, terms)
    parts, position = [], 0
    for start, end, span in found:
        parts += [_protect_spelling(text[position:start], tokenizer), MarkedText(span.mark, [span])]
        position = end
    rest = _protect_spelling(text[position:], tokenizer)
    return MarkedText.joined([*parts, rest]) if parts else rest


def _with_letters_unescaped(text: str) -> str:
    """Writes `caf&eacute;` and `don&#39;t` as the words that they are. Entities in tags and code stay."""
    if "&" not in text:
        return text
    parts, position = [], 0
    for start, span in markup_spans(text):
        end = start + len(span.text)
        character = html.unescape(span.text) if _ENTITY.fullmatch(span.text) else ""
        is_within_word = text[start - 1 : start].isalpha() and text[end : end + 1].replace("&", "a").isalpha()
        if character.isalpha() or (is_within_word and character in ("'", "’", "\xad")):
            parts += [text[position:start], character]
            position = end
    return "".join([*parts, text[position:]])


def _with_terms(found: list[tuple[int, int, Span]], text: str, terms: Terms) -> list[tuple[int, int, Span]]:
    """Adds a span for each term that lies within no other span. Its translation replaces the spans within it."""
    within = {offset for start, end, _ in found for offset in range(start + 1, end)}
    others = {start: (start, end, span) for start, end, span in found}
    for term in terms.find(text, lambda offset: offset not in within):
        # A catalogue may have an entry for a lone sign or placeholder, which is no term.
        is_span = term.start in others and others[term.start][1] == term.end
        if not is_span and any(map(str.isalpha, text[term.start : term.end])):
            held = [others.pop(offset)[2] for offset in range(term.start, term.end) if offset in others]
            keeps_order = any(span.keeps_order or span.pair is not None for span in held)
            span = Span(term.translation, DIVIDER if term.is_whole_sentence else VALUE, keeps_order)
            others[term.start] = term.start, term.end, span
    return [others[start] for start in sorted(others)]


def has_spans(text: str) -> bool:
    """Tells whether a text has markup or an emoji, which are spans whatever the tokenizer."""
    return bool(markup_spans(text) or (not text.isascii() and _EMOJI.search(text)))


def is_unreadable(text: MarkedText) -> bool:
    """Tells whether the tokenizer can't spell most of a text. A few words in Latin letters are taken for names."""
    words = [word for span in text.spans if span.is_unspelt for word in span.text.split() if len(word) > 1]
    letters = [letter for span in text.spans if span.is_unspelt for letter in span.text if letter.isalpha()]
    may_be_names = len(words) <= _MOST_NAMES and any(map(str.isascii, letters))
    return not may_be_names and len(letters) > max(2, sum(map(str.isalpha, text.text)))


def _changes_meaning(character: str) -> bool:
    """Tells whether a character's compatibility form says something else, as that of `²` does and of `ﬁ` does not."""
    folded = unicodedata.normalize("NFKC", character)
    is_ligature = len(folded) > 1 and unicodedata.category(character)[0] in "LMP"
    return not (is_ligature or unicodedata.decomposition(character).startswith(_SAME_MEANING))


def _matches(pattern: regex.Pattern[str], text: str) -> list[tuple[int, Span]]:
    try:
        matches = list(pattern.finditer(text, timeout=_PATTERN_SECONDS))
    except TimeoutError:
        raise UsageError(
            f"keep: '{pattern.pattern}' took over {_PATTERN_SECONDS} seconds on one text. Write it without a "
            "repeat inside a repeat."
        ) from None
    return [(found.start(), Span(found[0], VALUE)) for found in matches if found[0]]


def _without_overlaps(found: list[tuple[int, Span]], text: str) -> Iterator[tuple[int, Span]]:
    """Drops each span that lies within another, and joins two that overlap."""
    groups: list[list[tuple[int, Span]]] = []
    ends: list[int] = []
    for start, span in sorted(found, key=lambda item: (item[0], -len(item[1].text))):
        if not ends or start >= ends[-1]:
            groups.append([])
            ends.append(start)
        groups[-1].append((start, span))
        ends[-1] = max(ends[-1], start + len(span.text))
    for ((start, first), *others), end in zip(groups, ends, strict=True):
        if any(span.keeps_order or span.pair is not None for _, span in others) or end > start + len(first.text):
            first = Span(text[start:end], VALUE, keeps_order=True)
        yield start, first


def _protect_spelling(text: str, tokenizer: Tokenizer) -> MarkedText:
    text = unicodedata.normalize("NFC", text)
    lost = {character for character in tokenizer.lost_characters(text) if not character.isspace()}
    if not lost and (text.isascii() or not (_EMOJI.search(text) or MARK.search(text))):
        return MarkedText(text)
    text = _WITHIN_WORD.sub(lambda sign: _plainer(sign[0], tokenizer) if sign[0] in lost else sign[0], text)
    parts: list[str] = []
    spans: list[Span] = []
    for found in _WORD_OR_SIGN.finditer(text):
        unit = found[0]
        if _EMOJI.search(unit) or unit in MARKS:
            span = Span(unit, ORNAMENT)
        elif spelt := unit if lost.isdisjoint(unit) else _spelling(unit, tokenizer):
            parts.append(spelt)
            continue
        else:
            span = Span(unit, _mark_of(found), is_unspelt=True)
        # A first name and a surname need only one mask. The bound keeps joining linear.
        if span.mark == VALUE and parts[-2:] == [VALUE, " "] and len(spans[-1].text) < 200:
            span = replace(span, text=f"{spans.pop().text} {unit}")
            del parts[-2:]
        parts.append(span.mark)
        spans.append(span)
    return MarkedText("".join(parts), spans)


def _plainer(sign: str, tokenizer: Tokenizer) -> str:
    return _PLAINER.get(sign, "") if tokenizer.has_unknown(sign) else sign


def _spelling(unit: str, tokenizer: Tokenizer) -> str | None:
    """Finds a form of the word or sign that reaches the model with its meaning, if there is one."""
    for character in tokenizer.lost_characters(unit):
        category = unicodedata.category(character)
        if category == "Cs" or character == "▁":
            return None
        if unicodedata.is_normalized("NFKC", character):
            is_dropped = not tokenizer.has_unknown(character) and not (category == "Cf" and unit[0].isalnum())
            if is_dropped:
                return None
        elif _changes_meaning(character):
            return None
    # A letter may exist only within longer pieces.
    if not tokenizer.has_unknown(unit):
        return unit
    # A model may have been trained on decomposed text. Any other would drop the loose accents.
    decomposed = unicodedata.normalize("NFD", unit)
    return None if tokenizer.composes_accents() or tokenizer.has_unknown(decomposed) else decomposed


def _mark_of(found: regex.Match[str]) -> str:
    category = unicodedata.category(found[0][0])
    neighbours = found.string[max(0, found.start() - 1) : found.end() + 1]
    is_loose_symbol = category == "So" and not any(map(str.isalnum, neighbours))
    return ORNAMENT if category[0] in "PC" or is_loose_symbol else VALUE
