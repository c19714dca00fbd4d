"""Cuts a text into segments that a sentence-level model can translate whole, and joins their translations."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import regex

from hf_zeroshot.text.marked_text import CLOSING, DIVIDER, MARK, OPENING, ORNAMENT, VALUE, MarkedText, Span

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
    depths = list(
        accumulate((1 if mark == OPENING else -1 for mark in _TAG_MARK.findall(text, first, last)), initial=0)
    )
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
