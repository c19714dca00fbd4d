"""Replaces what a model can't spell or must not change by masks, and puts it back into the translation."""

import html
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count, pairwise
from random import Random

import regex

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.text.language_data import letters_of
from hf_zeroshot.text.spans import (
    CLOSING,
    MARK,
    MARK_RUN,
    MARKS,
    OPENING,
    ORNAMENT,
    UNSPACED,
    VALUE,
    MarkedText,
    Placed,
    Span,
    Terms,
    Tokenizer,
    markup_spans,
    without_accelerator,
)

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


@cache
def script_of(character: str) -> str:
    """Returns the first word of a letter's Unicode name, such as LATIN or CJK, and nothing for what scripts share."""
    is_letter = unicodedata.category(character) in ("Ll", "Lu", "Lt", "Lo")
    return unicodedata.name(character, "").partition(" ")[0] if is_letter else ""


@cache
def scripts_of(language: str) -> frozenset[str]:
    """Names the scripts of a language's letters, as `script_of` does."""
    return frozenset(map(script_of, letters_of(language)))


def unwritable_patterns(text: str, language: str, tokenizer: Tokenizer) -> list[regex.Pattern[str]]:
    """Gives `protect` a pattern for the symbols and foreign names that a model can read but not write.

    Words in the script of the text's own language are there to be translated, and so is a text that is mostly foreign.
    """
    if not (lost := tokenizer.lost_characters(text, as_target=True)):
        return []
    foreign = set(map(script_of, lost)) - {"", *scripts_of(language)}
    letters = [character for character in text if script_of(character) in foreign]
    kept = {character for character in lost if unicodedata.category(character) in ("Sc", "Sm", "So")}
    if letters_of(language) and 2 * len(letters) < sum(map(str.isalpha, text)):
        kept.update(letters)
    # Emoji are spans already, together with what joins them.
    signs = regex.escape("".join(sorted(character for character in kept if not _EMOJI.match(character))))
    return [regex.compile(rf"(?:[{signs}](?![\ufe0f\u20e3])[\p{{M}}\p{{Lm}}]*+)++")] if signs else []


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
    found = _without_overlaps(matches, text)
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


def _with_terms(found: list[Placed], text: str, terms: Terms) -> list[Placed]:
    """Adds a span for each term that lies within no other span. Its translation replaces the spans within it."""
    within = {offset for start, end, _ in found for offset in range(start + 1, end)}
    others = {start: (start, end, span) for start, end, span in found}
    for start, end, term in terms.find(text, within):
        # A catalogue may have an entry for a lone sign or placeholder, which is no term.
        is_span = start in others and others[start][1] == end
        if not is_span and any(map(str.isalpha, text[start:end])):
            held = [others.pop(offset)[2] for offset in range(start, end) if offset in others]
            others[start] = start, end, replace(term, keeps_order=any(span.is_bound for span in held))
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


def _without_overlaps(found: list[tuple[int, Span]], text: str) -> list[Placed]:
    """Drops each span that lies within another, and joins two that overlap."""
    kept: list[Placed] = []
    for start, span in sorted(found, key=lambda item: (item[0], -len(item[1].text))):
        end = start + len(span.text)
        if not kept or start >= kept[-1][1]:
            kept.append((start, end, span))
        elif end > kept[-1][1] or (span.is_bound and not kept[-1][2].keeps_order):
            start, end = kept[-1][0], max(end, kept[-1][1])
            kept[-1] = start, end, Span(text[start:end], VALUE, keeps_order=True)
    return kept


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


@dataclass(frozen=True)
class MaskStyle:
    """Writes the mask that a model reads in a span's place, such as `[1]`, and finds it again."""

    template: str
    pattern: regex.Pattern[str]

    @property
    def characters(self) -> str:
        """The characters that its masks are written with."""
        return self.template.format("1234567890")

    def unused(self, text: str) -> Iterator[str]:
        """Yields its masks in order, skipping those that the text has already."""
        taken = {self.template.format(found[1]) for found in self.pattern.finditer(text)}
        return (mask for mask in map(self.template.format, count(1)) if mask not in taken)


# Models are trained on the first that `mask_styles` gives them, so the order must not change.
MASK_STYLES = (
    MaskStyle("[{}]", regex.compile(r"\[ ?([0-9]{1,3}) ?\]")),
    MaskStyle("X{}", regex.compile(r"(?<![A-Za-z0-9])X ?([0-9]{1,3})(?![0-9])")),
)


def mask_styles(tokenizer: Tokenizer) -> Sequence[MaskStyle]:
    """Lists the styles, the best first. A pretrained encoder takes `[1]` for a footnote, outside the grammar."""
    return MASK_STYLES[::-1] if tokenizer.written else MASK_STYLES


def usable_styles(tokenizer: Tokenizer) -> list[MaskStyle]:
    """Lists the styles that the tokenizer can both read and write, the best first."""
    return [
        style
        for style in mask_styles(tokenizer)
        if not any(tokenizer.lost_characters(style.characters, as_target=side) for side in (False, True))
    ]


def padding_around(run: regex.Match[str]) -> tuple[bool, bool]:
    """Tells whether a space goes before, and after, the mask for a run of marks, to keep it apart from a word."""
    before, after = run.string[run.start() - 1 : run.start()].strip(), run.string[run.end() : run.end() + 1].strip()
    return (
        before.isalnum() or (bool(before) and run[0][0] == CLOSING),
        after.isalnum() or (bool(after) and run[0][-1] == OPENING),
    )


def with_masks(text: MarkedText, masks: Sequence[str | None]) -> str:
    """Writes the text with a mask for each of its runs of spans. None leaves a run as it was written."""
    runs = zip(text.runs(), masks, strict=True)

    def written(marks: regex.Match[str]) -> str:
        run, mask = next(runs)
        before, after = padding_around(marks)
        return str(run) if mask is None else f"{' ' if before else ''}{mask}{' ' if after else ''}"

    return MARK_RUN.sub(written, text.text)


def training_text(translations: Sequence[str], side: int, tokenizer: Tokenizer) -> str:
    """Gives one of a sentence's translations, with a mask for each span that they all share.

    A span has the same mask in every one, wherever it stands, so a model learns to carry it over.

    Args:
        translations: The same sentence in several languages. An empty one is ignored.
        side: Which of them to return.
        tokenizer: The model's.
    """
    text, _ = without_accelerator(unicodedata.normalize("NFC", translations[side]))
    if not (has_spans(text) or tokenizer.lost_characters(text)):
        return text
    marked = protect(text, tokenizer)
    if not marked.spans or not (styles := usable_styles(tokenizer)):
        return str(marked)
    texts = [
        marked if number == side else protect(without_accelerator(translation)[0], tokenizer)
        for number, translation in enumerate(translations)
        if translation
    ]
    first, *others = ([str(run) for run in text.runs()] for text in texts)
    counts, other_counts = Counter(first), list(map(Counter, others))
    unused = styles[0].unused(" ".join(text.text for text in texts))
    masks: dict[str, list[str]] = {}
    for run in first:
        if all(other[run] == counts[run] for other in other_counts):
            masks.setdefault(run, []).append(next(unused))
    remaining = {run: iter(numbered) for run, numbered in masks.items()}
    return with_masks(marked, [next(remaining[run]) if run in remaining else None for run in map(str, marked.runs())])


_MASKABLE = regex.compile(rf"[{UNSPACED}]{{2}}|[^\W{UNSPACED}]++")
_MOST_PRACTICE_MASKS = 3
# A shorter word in small letters is seldom a noun, and two languages often share it by chance.
_FEWEST_MASKED_BYTES = 5


def with_practice_masks(translations: Sequence[str], style: MaskStyle, random: Random) -> list[str] | None:
    """Masks a few of the words that each of a sentence's translations has once, if there are any."""
    first, *others = (Counter(_MASKABLE.findall(text)) for text in translations)
    shared = [word for word in first if all(counts[word] == 1 for counts in (first, *others))]
    words = [w for w in shared if len(w.encode()) >= _FEWEST_MASKED_BYTES or (len(w) > 2 and w.istitle())]
    if not words or first.total() < 2:
        return None
    count = random.randint(1, min(_MOST_PRACTICE_MASKS, first.total() // 2))
    drawn = random.choices(words, [3 if word.istitle() else 1 for word in words], k=count)
    masks = dict(zip(filter(drawn.__contains__, words), style.unused(" ".join(translations)), strict=False))
    return [_MASKABLE.sub(lambda word: masks.get(word[0], word[0]), text) for text in translations]


_SPACED_LETTER = regex.compile(rf"[^\W{UNSPACED}]")
# Korean joins its particles to a placeholder, where other languages need a space.
_JOINING_LETTER = regex.compile(rf"[{UNSPACED}\p{{Hangul}}]")
_WORD = regex.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+(?:['’.,-][^\W{UNSPACED}]+)*")
_EXTRA_SPACES = regex.compile(" {2,}")


@dataclass(frozen=True)
class ParsedOutput:
    """A model's output without its masks, and where each of those stood, by its number in the source's runs."""

    words: str
    offsets: dict[int, int]


def read_output(output: str, source: MarkedText, style: MaskStyle | None, masks: Sequence[str]) -> ParsedOutput:
    """Takes the masks out of a model's output and notes their places. Those that it made up or repeated are dropped.

    Args:
        output: What the model wrote.
        source: The segment.
        style: That of the masks, if the model was given any.
        masks: One for each run of spans in the segment.
    """
    output = MARK.sub("", output)
    for start, span in reversed(markup_spans(output) if source.spans else []):
        # A price may look like a placeholder in the target language alone.
        is_price = span.text.startswith("$") and span.text[1:] in source.text
        if not (is_price or (style and style.pattern.search(span.text))):
            output = output[:start] + output[start + len(span.text) :]
    if style is None:
        return ParsedOutput(output, {})
    numbers = {mask: number for number, mask in enumerate(masks)}
    literal = set(style.pattern.findall(source.text))
    words, position = "", 0
    offsets: dict[int, int] = {}
    for found in style.pattern.finditer(output):
        if found[1] not in literal:
            words += output[position : found.start()]
            position = found.end()
            if (number := numbers.get(style.template.format(found[1]))) is not None:
                offsets.setdefault(number, len(words))
    return ParsedOutput(words + output[position:], offsets)


def restore(source: MarkedText, parsed: ParsedOutput) -> tuple[MarkedText, int]:
    """Puts each span of the source back once, with tags nested as they were, and counts the runs placed by a guess."""
    if not source.spans:
        return MarkedText(_EXTRA_SPACES.sub(" ", parsed.words).strip()), 0
    runs, marks = source.runs(), list(MARK_RUN.finditer(source.text))
    offsets = _without_emptied_pairs(parsed, marks)
    guessed = set(range(len(runs))) - offsets.keys()
    for number in sorted(guessed):
        offsets[number] = _guessed_offset(number, marks, offsets, parsed.words)
    # The model's own order decides between two at one offset.
    written = {number: rank for rank, number in enumerate(parsed.offsets) if not guessed}
    order = sorted(offsets, key=lambda number: (offsets[number], written.get(number, number)))
    places = [offsets[number] for number in order]
    if _structure([span for number in order for span in runs[number].spans]) != _structure(source.spans):
        bound = [n for n, run in enumerate(runs) if any(span.is_bound for span in run.spans)]
        in_source_order = iter(bound)
        repaired = [next(in_source_order) if number in bound else number for number in order]
        guessed |= {old for old, new in zip(order, repaired, strict=True) if old != new}
        order = repaired

    text = parsed.words[: places[0]] if places else parsed.words
    for number, start, end in zip(order, places, [*places[1:], None], strict=False):
        text = _attached(text, marks[number], parsed.words[start:end])
    spans = [span for number in order for span in runs[number].spans]
    return MarkedText(_EXTRA_SPACES.sub(" ", text).strip(), spans), len(guessed)


def _without_emptied_pairs(parsed: ParsedOutput, marks: Sequence[regex.Match[str]]) -> dict[int, int]:
    """Forgets the places of tags that the model wrote with no word between them, as those places mean nothing."""
    offsets = dict(parsed.offsets)
    for number, (opening, closing) in enumerate(pairwise(marks)):
        is_pair = opening[0][-1] == OPENING and closing[0][0] == CLOSING
        if is_pair and {number, number + 1} <= offsets.keys():
            had_words = _WORD.search(opening.string, opening.end(), closing.start())
            if had_words and not _WORD.search(parsed.words[offsets[number] : offsets[number + 1]]):
                del offsets[number], offsets[number + 1]
    return offsets


def _guessed_offset(number: int, marks: Sequence[regex.Match[str]], offsets: dict[int, int], words: str) -> int:
    """Finds the word boundary that lies, between the neighbours that have a place, as the run lay in the source."""
    run, source = marks[number], marks[number].string
    if run.start() == 0 or run.end() == len(source):
        return 0 if run.start() == 0 else len(words)
    later = next((n for n in range(number + 1, len(marks)) if n in offsets), None)
    source_start, start = (marks[number - 1].end(), offsets[number - 1]) if number else (0, 0)
    source_end, end = (len(source), len(words)) if later is None else (marks[later].start(), offsets[later])
    end = end if end >= start else len(words)
    signs = source[run.start() - 1] + source[run.end()]
    if not regex.search(r"[\w\s]", signs) and (empty_quotes := words.find(signs, start, end)) >= 0:
        return empty_quotes + 1
    found = list(_WORD.finditer(words, start, end))
    before, after = (
        len(_WORD.findall(source, *ends)) for ends in ((source_start, run.start()), (run.end(), source_end))
    )
    passed = round(len(found) * before / max(1, before + after))
    if not found:
        return start
    if run[0][0] == CLOSING:
        return found[max(passed, 1) - 1].end()
    if run[0][-1] == OPENING:
        return found[min(passed, len(found) - 1)].start()
    leans_left = passed == len(found) or (passed > 0 and signs[1] in ",.:;!?")
    return found[passed - 1].end() if leans_left else found[passed].start()


def _structure(spans: Sequence[Span]) -> tuple[list[int], dict[int, tuple[int | None, int]]]:
    """Describes what must not change: the order of the spans that keep it, and which tag each tag lies in."""
    opened = {span.pair for span in spans if span.mark == OPENING}
    whole = opened & {span.pair for span in spans if span.mark == CLOSING}
    ordered: list[int] = []
    within: dict[int, tuple[int | None, int]] = {}
    open_pairs: list[int | None] = [None]
    # A tag whose partner is in another segment encloses all that lies on one side of it.
    halves_passed = 0
    for span in spans:
        is_half = span.pair is not None and span.pair not in whole
        halves_passed += is_half
        if span.keeps_order or is_half:
            ordered.append(id(span))
        if span.pair is not None or (span.keeps_order and span.mark != VALUE):
            within[id(span)] = open_pairs[-1], halves_passed
        if span.pair in whole and span.mark == OPENING:
            open_pairs.append(span.pair)
        elif span.pair in whole and open_pairs[-1] == span.pair:
            open_pairs.pop()
    return ordered, within


def _attached(before: str, run: regex.Match[str], after: str) -> str:
    """Puts the run between two stretches of the translation, joined to them or apart as it was in the source."""
    neighbours = run.string[run.start() - 1 : run.start()], run.string[run.end() : run.end() + 1]
    hugs = run[0][0] == CLOSING, run[0][-1] == OPENING
    sides = [before[::-1], after]
    for side, was_padded in enumerate(padding_around(run)):
        text, neighbour = sides[side], neighbours[side]
        nearest = text.lstrip(" ")[:1]
        is_same_kind = bool(_JOINING_LETTER.match(neighbour)) == bool(_JOINING_LETTER.match(nearest))
        if nearest == neighbour or (was_padded and (hugs[side] or (nearest.isalnum() and is_same_kind))):
            sides[side] = text.lstrip(" ")
        elif (_SPACED_LETTER.match(text) and not _JOINING_LETTER.match(text)) or (
            neighbour == " " and MARK.match(text)
        ):
            sides[side] = f" {text}"
    return sides[0][::-1] + run[0] + sides[1]
