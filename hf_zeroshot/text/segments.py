"""Cuts a text into segments that a sentence-level model can translate, in ordinary case."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import regex

from hf_zeroshot.text.spans import (
    CLOSING,
    DIVIDER,
    MARK,
    OPENING,
    ORNAMENT,
    VALUE,
    MarkedText,
    Span,
    Tokenizer,
    with_spans_hidden,
)

try:
    import sentencex
except ImportError:  # A pipeline export needs only transformers and torch.
    sentencex = None

Extent = tuple[int, int]

LINE_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
_STRETCH = regex.compile(f"[^{LINE_BREAKS}\t{DIVIDER}]+")
_LETTER = regex.compile(r"\p{L}")
_OUTSIDE_GRAMMAR = OPENING + CLOSING + ORNAMENT
_LEADING = regex.compile(rf"(?:[\s{_OUTSIDE_GRAMMAR}]|[-–—•·*>#]++(?=\s)|[0-9]{{1,2}}\)(?=\s))*+")
_TRAILING = regex.compile(rf"(?r)[\s{_OUTSIDE_GRAMMAR}]*+")
_TAG_MARK = regex.compile(f"[{OPENING}{CLOSING}]")

_QUOTE = r"[\p{Ps}\p{Pe}\p{Quotation_Mark}]"
# sentencex never cuts within quotes or brackets, but a model drops a sentence there too.
_HIDDEN_FROM_SPLITTER = regex.compile(rf"{_QUOTE}(?<!\w['’](?=\w))|[{_OUTSIDE_GRAMMAR}]")
_TERMINATORS = regex.compile(r"[\p{Sentence_Terminal}…]++")
_CLOSERS = regex.compile(
    rf"(?:{_QUOTE}|[{CLOSING}{ORNAMENT}]|\s[»›])*(?=[\s{OPENING}]|$)|[\p{{Pe}}\p{{Pf}}{CLOSING}]*+"
)
_COMMAS = ",;:،，、"
_NEXT_SIGN = regex.compile(rf"[^\w{VALUE}{_COMMAS}]{{0,20}}+(.?)")
_LAST_WORD = regex.compile(rf"(?r)[\w.{VALUE}]{{0,20}}")
_DOTTED_ABBREVIATION = regex.compile(r"(?:\p{L}{1,2}\.)++\p{L}{0,2}")
# Languages that write `3.` for `third`.
_DOTTED_ORDINALS = regex.compile("bs|cs|da|de|et|eu|fi|fo|hr|hu|is|lb|lv|n[bno]|pl|sk|sl|sr|tr")
# Where to cut a segment that is still too long, from the best place to the worst.
_CLAUSE_END = regex.compile(r"[,;:،] |[，、；：]| (?=[-–—] |\()")
_WEAKER_ENDS = (regex.compile(r"\p{Sentence_Terminal}[\"'”’»)\]]{0,3} "), _CLAUSE_END, regex.compile(" "))
# Each opening mark, and those that may close it in some language.
_CLOSED_BY = {
    **{'"': '"”', "'": "'", "“": '”"', "„": '“”"', "”": "”", "‘": "’", "‚": "‘’", "«": "»", "»": "«»", "‹": "›"},
    **{"›": "‹", "「": "」", "『": "』", "(": ")", "（": "）"},
}
_QUOTE_OR_BRACKET = regex.compile(r"[\p{Quotation_Mark}()（）](?<!\w['’](?=\w))")
_UNSPACED_END = regex.compile("[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]$")


def sentence_extents(text: str, language: str) -> Iterator[Extent]:
    """Finds where each sentence of a marked text starts and ends. What lies between them needs no translation.

    Args:
        text: That of a `MarkedText`.
        language: A two-letter code, for its abbreviations. An unknown one gets those of English.
    """
    for stretch in _STRETCH.finditer(text):
        for start, end in pairwise([0, *_sentence_ends(stretch[0], language), len(stretch[0])]):
            yield from _trimmed(text, stretch.start() + start, stretch.start() + end)


def passages(text: str, language: str, size: int) -> list[str]:
    """Cuts a long text into parts of about `size` characters that can be translated apart.

    The cuts are at the ends of sentences, outside spans and short quotations. A very long sentence is halved.
    """
    if len(text) <= size:
        return [text]
    hidden = with_spans_hidden(text, ORNAMENT)
    extents = list(sentence_extents(hidden, language))
    quoted = {n for start, end in _pairs_across(hidden, extents) if end - start < 4 * size for n in range(start, end)}
    cuts, waiting = [0], extents[::-1]
    while waiting:
        start, end = extent = waiting.pop()
        if end - start > 4 * size:
            waiting += reversed(halves(hidden, extent))
        elif waiting and end - cuts[-1] >= size and end not in quoted:
            cuts.append(end)
    return [text[start:end] for start, end in pairwise([*cuts, len(text)])]


def joined_passages(translations: Sequence[str]) -> str:
    """Joins the translations of `passages`, with the space between sentences that Chinese did not need."""
    joined = translations[0]
    for translation in translations[1:]:
        needs_space = joined.endswith((".", "!", "?")) and translation[:1].isalnum()
        joined += f" {translation}" if needs_space else translation
    return joined


def halves(text: str, extent: Extent, *, only_at_clause: bool = False) -> list[Extent]:
    """Cuts a segment at the best kind of boundary that it has, as near the middle as there is one."""
    start, end = extent
    middle = (start + end) // 2
    for boundary in [_CLAUSE_END] if only_at_clause else _WEAKER_ENDS:
        if cuts := [found.end() for found in boundary.finditer(text, start, end) if found.end() < end]:
            middle = min(cuts, key=lambda cut: abs(2 * cut - start - end))
            break
    else:
        if only_at_clause:
            return []
    return [*_trimmed(text, start, middle), *_trimmed(text, middle, end)]


@dataclass(frozen=True)
class Segmented:
    """A text as the segments to translate, and the gaps before, between and after them."""

    segments: Sequence[MarkedText]
    gaps: Sequence[MarkedText]

    @classmethod
    def of(cls, text: MarkedText, extents: Sequence[Extent]) -> "Segmented":
        """Cuts a text at the ends of its segments.

        Quotation marks and brackets that enclose several segments become spans, since a model drops one that has no
        partner.
        """
        if len(extents) > 1 and (pairs := _pairs_across(text.text, extents)):
            text = _with_pairs_marked(text, pairs)
            extents = [trimmed for extent in extents for trimmed in _trimmed(text.text, *extent)]
        parts = list(text.cut([offset for extent in extents for offset in extent]))
        return cls(parts[1::2], parts[::2])

    def rejoined(self, translations: Sequence[MarkedText]) -> MarkedText:
        """Puts each segment's translation in its place.

        Gaps stay as they were, but for the space that one script puts between sentences and another does not.
        """
        joined = [self.gaps[0]]
        for number, (segment, translation) in enumerate(zip(self.segments, translations, strict=True), 1):
            gap = self.gaps[number]
            was_unspaced, is_unspaced = (bool(_UNSPACED_END.search(part.text[-1:])) for part in (segment, translation))
            if was_unspaced != is_unspaced and number < len(translations):
                if is_unspaced and gap.text == " ":
                    gap = MarkedText("")
                elif was_unspaced and not gap.text.strip(_OUTSIDE_GRAMMAR):
                    after_space = gap.text.lstrip(CLOSING + ORNAMENT)
                    gap = MarkedText(f"{gap.text.removesuffix(after_space)} {after_space}", gap.spans)
            joined += [translation, gap]
        return MarkedText.joined(joined)


def _pairs_across(text: str, extents: Sequence[Extent]) -> list[Extent]:
    """Finds the offsets of the quotation marks and brackets that open in one segment and close in a later one."""
    starts = [start for start, _ in extents]
    pairs: list[Extent] = []
    opened: list[int] = []
    for found in _QUOTE_OR_BRACKET.finditer(text):
        offset, mark = found.start(), found[0]
        before, after = text[offset - 1 : offset], text[offset + 1 : offset + 2]
        # These marks both open and close, so only the spaces around them tell which.
        may_open = mark not in "'\"”»" or (not before.isalnum() and not after.isspace())
        may_close = mark not in "'\"" or not before.isspace()
        # One mark that never closed, such as an apostrophe, may lie in between.
        depth = next((n for n in (1, 2) if n <= len(opened) and mark in _CLOSED_BY[text[opened[-n]]]), 0)
        if depth and may_close:
            opening = opened[-depth]
            del opened[-depth:]
            if bisect_right(starts, opening) != bisect_right(starts, offset):
                pairs.append((opening, offset))
        elif mark in _CLOSED_BY and may_open:
            opened.append(offset)
    return pairs


def _with_pairs_marked(text: MarkedText, pairs: Sequence[Extent]) -> MarkedText:
    spans = dict(zip((found.start() for found in MARK.finditer(text.text)), text.spans, strict=True))
    characters = list(text.text)
    for pair in pairs:
        for offset, mark in zip(pair, (OPENING, CLOSING), strict=True):
            # Tags are numbered from 0 upwards.
            spans[offset] = Span(characters[offset], mark, pair=-1 - pair[0])
            characters[offset] = mark
    return MarkedText("".join(characters), [spans[offset] for offset in sorted(spans)])


def _sentence_ends(text: str, language: str) -> Iterator[int]:
    # A sign without case is neither an initial nor an ordinal.
    plain = _HIDDEN_FROM_SPLITTER.sub(" ", text).replace(VALUE, "字")
    if sentencex is None:
        ends = [found.end() for found in _TERMINATORS.finditer(plain)]
    else:
        sentences = sentencex.get_sentence_boundaries(language, plain)
        ends = [sentence["start_index"] + len(sentence["text"].rstrip()) for sentence in sentences]
    previous, has_capitals = 0, text != text.lower()
    for end in ends:
        cut = _CLOSERS.match(text, end, end + 20).end()
        if previous < end and cut < len(text) and not _is_doubtful(text, end, cut, language, has_capitals):
            yield cut
            previous = cut


def _is_doubtful(text: str, end: int, cut: int, language: str, has_capitals: bool) -> bool:
    """Tells whether a full stop may belong to an abbreviation or a number, or the sentence may go on after it."""
    terminator, following = text[end - 1], _NEXT_SIGN.match(text, cut)[1]
    if (following and following in _COMMAS) or (terminator.isascii() and text[cut].strip() not in ("", OPENING)):
        return True
    # Georgian letters count as small, but no sentence starts with a capital.
    goes_on = following.islower() and following.title() != following
    if goes_on and (cut > end or terminator == "…" or sentencex is None):
        return True
    word = _LAST_WORD.match(text, 0, end - 1)[0]
    if terminator != "." or VALUE in word or (cut > end and word.isalpha()):
        return False
    if word.isdecimal():
        return len(word) < 4 and bool(_DOTTED_ORDINALS.fullmatch(language))
    # sentencex knows many abbreviations, but not all. Without it, any short word with a capital may be one.
    is_title = (word.istitle() or text[max(0, end - 20) : cut + 20].isupper()) and len(word) < (3 if sentencex else 5)
    is_short = len(word) < 2 or (len(word) < 5 and goes_on and has_capitals)
    return (word.isalpha() and (is_title or is_short)) or bool(_DOTTED_ABBREVIATION.fullmatch(word))


def _trimmed(text: str, start: int, end: int) -> Iterator[Extent]:
    """Drops the space, bullets, emoji and unpartnered tags around a segment. Without a letter, it yields nothing."""
    if not _LETTER.search(text, start, end):
        return
    first, last = _LEADING.match(text, start, end).end(), _TRAILING.match(text, start, end).start()
    depths = [0, *accumulate(1 if mark == OPENING else -1 for mark in _TAG_MARK.findall(text, first, last))]
    unopened, unclosed = -min(depths), depths[-1] - min(depths)
    for position in reversed(range(start, first)):
        if unopened and text[position] in (OPENING, CLOSING):
            unopened += 1 if text[position] == CLOSING else -1
            first = position
    for position in range(last, end):
        if unclosed and text[position] in (OPENING, CLOSING):
            unclosed += 1 if text[position] == OPENING else -1
            last = position + 1
    yield first, last


_WORD = regex.compile(r"(?:\p{Lu}\.){2,}|[\p{L}\p{M}]+(?:['’][\p{L}\p{M}]{1,2}\b)?")
# A title may leave a word small after a hyphen or a quotation mark, so only those after a space count.
_SMALL_WORD = regex.compile(r"(?<!\S)\p{Ll}\w*|\p{Lo}")
_CAPITALISED_WORD = regex.compile(r"(?<![\w-])\p{Lu}")
_LEAST_CAPITALS = 0.8
_LEAST_TITLE_WORDS = 3
_SMALL_IN_ENGLISH_TITLES = regex.compile("a|an|the|and|but|or|nor|as|at|by|for|from|in|into|of|on|to|vs|with")
_DOTLESS_I = ("tr", "az")
# Any word is often seen with a capital, at the start of a sentence.
_COST_OF_A_CAPITAL = 0.7
# The vocabulary says little about a rare German word, but its ending tells a noun from a verb or an adjective.
_GERMAN_NOUN = regex.compile(r"(?:ung|heit|keit|schaft|ion|tät|nis|mus|tum|ment|enz|anz|ur|ik|ie|ler|rin)(?:e?n|s)?$")
_GERMAN_NON_NOUN = regex.compile(r"(?:(?:lich|isch|ig|bar|los|sam|haft|end|iv|ell|voll)(?:e[nmrs]?)?|ieren|t|ten?)$")


def in_ordinary_case(segment: MarkedText, language: str, tokenizer: Tokenizer) -> MarkedText:
    """Recases a segment that is in capitals or in Title Case, which models translate badly. Any other is left.

    Each word takes the form that is commonest by the tokenizer's vocabulary. That keeps the capitals of most
    acronyms, names and German nouns, in any language that the model knows.
    """
    if _is_in_capitals(segment.text):
        segment = _with_spellable_words(segment, tokenizer)
        words = _WORD.findall(segment.text)
        choices = [_forms(word, language) if _is_in_capitals(word * 2) else [word] for word in words]
    elif _is_title(segment.text, language):
        words = _WORD.findall(segment.text)
        choices = [_forms(x, language)[:2] if x in (x.title(), x.capitalize()) else [x] for x in words]
    else:
        return segment
    choices = [[form for form in forms if not tokenizer.lost_characters(form)] or forms[-1:] for forms in choices]
    # After another word, since some tokenizers spell the first one without its space.
    first, *rows = tokenizer.tokenize(["a", *(f"a {form}" for forms in choices for form in forms)])
    spelt = iter([row[len(first) :] for row in rows])
    chosen = [_commonest(forms, [next(spelt) for _ in forms], language) for forms in choices]
    if not tokenizer.lost_characters(words[0][0]) and not segment.text.startswith(VALUE):
        chosen[0] = words[0][0] + chosen[0][1:]
    remaining = iter(chosen)
    return MarkedText(_WORD.sub(lambda _: next(remaining), segment.text), segment.spans)


def _with_spellable_words(segment: MarkedText, tokenizer: Tokenizer) -> MarkedText:
    """Puts back the words that are spans only because the tokenizer lacks a capital, as T5's lacks `Ö`."""
    parts = segment.cut([offset for mark in MARK.finditer(segment.text) for offset in mark.span()])
    spellable = {span for span in segment.spans if span.is_unspelt and not tokenizer.lost_characters(span.text.lower())}
    return MarkedText.joined([MarkedText(str(part)) if spellable.intersection(part.spans) else part for part in parts])


def with_case_of(source: MarkedText, translation: MarkedText, language: str) -> MarkedText:
    """Gives the translation of a recased segment its capitals back. Spans are left as they are.

    Capitals come back throughout. Title Case is an English habit, so it comes back only for the words that the model
    copied, which are mostly names.
    """
    as_written = {word.lower(): word for word in _WORD.findall(source.text) if not word.isupper()}
    is_in_capitals = _is_in_capitals(source.text)

    def restored(found: regex.Match[str]) -> str:
        word = found[0]
        if not is_in_capitals:
            return as_written.get(word, word) if len(word) > 3 else word
        return as_written.get(word.lower()) or (word.replace("i", "İ") if language in _DOTLESS_I else word).upper()

    return MarkedText(_WORD.sub(restored, translation.text), translation.spans)


def _is_in_capitals(text: str) -> bool:
    """Tells whether nearly all of the letters are capitals. A unit or a name such as `iPhone` may be among them."""
    capitals = sum(map(str.isupper, text))
    return capitals > 1 and capitals > _LEAST_CAPITALS * (sum(map(str.isalpha, text)) - text.count("ß"))


def _is_title(text: str, language: str) -> bool:
    small = _SMALL_WORD.findall(text)
    may_be_small = not small or (language == "en" and all(map(_SMALL_IN_ENGLISH_TITLES.fullmatch, small)))
    return may_be_small and len(_CAPITALISED_WORD.findall(text)) >= _LEAST_TITLE_WORDS


def _forms(word: str, language: str) -> list[str]:
    """Gives the word in small letters, with a capital, and as it is."""
    if "." in word:
        return [word]
    small = (word.replace("I", "ı") if language in _DOTLESS_I else word).replace("İ", "i").lower()
    if language == "en" and small.replace("’", "'").partition("'")[0] == "i":
        return [small.capitalize()]
    return [small] if len(word) == 1 else [small, word[0] + small[1:], word]


def _commonest(forms: Sequence[str], rows: Sequence[Sequence[int]], language: str) -> str:
    # Vocabularies list common tokens first, so by Zipf's law this is about minus the word's log-probability.
    costs = [sum(math.log(token + 10) + 2.5 for token in ids) for ids in rows]
    costs[0] -= _COST_OF_A_CAPITAL
    if len(rows) == 3:
        # Single capitals come early in a vocabulary of bytes.
        costs[2] += _COST_OF_A_CAPITAL * (len(rows[2]) - 1)
    if language == "de" and len(rows[0]) > 1:
        costs[0] += 9 if _GERMAN_NOUN.search(forms[0]) else -3 if _GERMAN_NON_NOUN.search(forms[0]) else 3
    return forms[costs.index(min(costs))]
