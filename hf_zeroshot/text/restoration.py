"""Puts a segment's spans back into its translation: each once, and tags nested as they were."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import regex

from hf_zeroshot.text.marked_text import CLOSING, MARK, MARK_RUN, OPENING, UNSPACED, VALUE, MarkedText, Span
from hf_zeroshot.text.masking import MaskStyle, padding_around
from hf_zeroshot.text.spans import markup_spans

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
        if not (style and style.pattern.search(span.text)):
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
    """Gives the translation with every span of the source, and how many runs of them were placed by a guess."""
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
        bound = [n for n, run in enumerate(runs) if any(s.keeps_order or s.pair is not None for s in run.spans)]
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
