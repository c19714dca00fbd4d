"""Translates text with any engine, directly or through pivots: mask, split, translate, check and restore."""

import copy
import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from os import PathLike
from typing import Any

from hf_zeroshot.common.directions import pivot_route
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.decoding.batching import Engine, generate
from hf_zeroshot.decoding.hypotheses import Generation, Hypothesis, resolved_config
from hf_zeroshot.models.family import Family, has_pretrained_encoder
from hf_zeroshot.models.tokenizer import Sentence
from hf_zeroshot.text.address import FORMALITIES, form_of_address, lost_form, with_mark
from hf_zeroshot.text.checks import FAULTS, OFF_TARGET, find_faults, missing_character, rounds_in, without_loops
from hf_zeroshot.text.language_data import plain_code
from hf_zeroshot.text.masking import (
    MaskStyle,
    compiled_patterns,
    is_unreadable,
    mask_styles,
    protect,
    read_output,
    restore,
    unwritable_patterns,
    usable_styles,
    with_masks,
)
from hf_zeroshot.text.names import with_lost_names_protected
from hf_zeroshot.text.segments import (
    LINE_BREAKS,
    Extent,
    Segmented,
    halves,
    in_ordinary_case,
    sentence_extents,
    with_case_of,
)
from hf_zeroshot.text.spans import (
    DIVIDER,
    MARK_RUN,
    Glossary,
    MarkedText,
    Span,
    is_setting,
    unwrapped,
    with_accelerator,
    without_accelerator,
)

logger = logging.getLogger(__name__)

_RETRY_BEAMS = 3
_UNREPEATED_TOKENS = 4
# A source may fill this much of the output's limit, which leaves room for a longer translation.
_SOURCE_FRACTION = 2 / 3
_TOKENS_A_MASK = 5
# A mask is always easy to write. Unless it is this much likelier, in nats, the model knew how to translate the word.
_LEAST_GAIN_OF_A_MASK = 1
_FAULT_OF_STOP = {"loop": "loop", "length": "length", "limit": "unfinished"}


@dataclass(frozen=True)
class Attempt:
    """A translation with all the spans of its source, and what is known of its quality.

    Attributes:
        translation: The text.
        faults: Names from `FAULTS`.
        log_probability: The mean over its tokens. Through a pivot, the sum of each hop's mean.
        tokens: How many tokens the model wrote.
        guessed_runs: How many runs of spans were placed by a guess.
        carried_runs: How many masks the model wrote.
        missing_characters: Those that the model seems to have wanted, and that its tokenizer lacks.
    """

    translation: MarkedText
    faults: frozenset[str] = frozenset()
    log_probability: float = 0.0
    tokens: int = 0
    guessed_runs: int = 0
    carried_runs: int = 0
    missing_characters: frozenset[str] = frozenset()

    @property
    def badness(self) -> tuple[bool, bool, int, bool, int]:
        """Orders attempts. No translation is worst, then lost words, a changed number or code, and a span's place."""
        broken = len(self.faults & {"loop", "length", "unfinished"})
        has_changed = bool(self.faults & {"numbers", "code"})
        return "empty" in self.faults, bool(self.faults & OFF_TARGET), broken, has_changed, self.guessed_runs


def joined_attempts(texts: Sequence[Segmented], attempts: Sequence[Attempt]) -> list[Attempt]:
    """Makes one attempt for each text out of those at its segments, which come in the texts' order."""
    remaining, joined = iter(attempts), []
    for text in texts:
        own = list(islice(remaining, len(text.segments)))
        if len(own) == 1 and not any(gap.text for gap in text.gaps):
            joined += own
            continue
        tokens = sum(attempt.tokens for attempt in own)
        joined.append(
            Attempt(
                text.rejoined([attempt.translation for attempt in own]),
                frozenset().union(*(attempt.faults for attempt in own)),
                sum(attempt.log_probability * attempt.tokens / tokens for attempt in own if attempt.tokens),
                tokens,
                sum(attempt.guessed_runs for attempt in own),
                sum(attempt.carried_runs for attempt in own),
                frozenset().union(*(attempt.missing_characters for attempt in own)),
            )
        )
    return joined


@dataclass(frozen=True)
class Retrier:
    """Translates segments in one direction.

    Attributes:
        engine: The model.
        source: The segments' language.
        target: The language wanted.
        config: From `resolved_config`, for the first attempt.
        batch_size: The number of segments in a batch, or None for the engine's choice.
        has_callers_limit: Whether the caller chose `config.max_length`. A segment that it leaves too little room
            for is neither tried again nor repaired, since a short translation is what was asked for.
        retries: Whether a segment with a fault is tried again.
        formality: The form of address to ask for.
    """

    engine: Engine
    source: str
    target: str
    config: Generation
    batch_size: int | None
    has_callers_limit: bool
    retries: bool
    formality: str | None = None

    def code_of(self, language: str) -> str:
        """Gives the code under which the checks know a language, which a prompted model also takes by its name."""
        is_name = language.isalpha() and len(language) > 3
        return plain_code(self.engine.family.languages.plain_code(language) if is_name else language)

    def _marked(self, source: str) -> str:
        return with_mark(source, self.formality, self.code_of(self.target)) if self.formality else source

    def split(self, texts: Sequence[MarkedText]) -> list[Segmented]:
        """Cuts each text into sentences, and a sentence that is too long for the model into parts."""
        family = self.engine.family
        # The model's own limit, so that asking for a shorter output does not chop the input.
        length = max(self.config.max_length, resolved_config(self.engine.generation_config, family, {}).max_length)
        overhead = family.template.overhead(self.source, self.target)[0]
        limit = max(1, min(int(length * _SOURCE_FRACTION), family.max_positions - overhead))
        language = family.languages.plain_code(self.source)
        return [
            Segmented.of(text, list(self._fitting(text.text, list(sentence_extents(text.text, language)), limit)))
            for text in texts
        ]

    def _fitting(self, text: str, extents: list[Extent], limit: int) -> Iterator[Extent]:
        for start, end in extents:
            words, runs = MARK_RUN.subn(" ", text[start:end])
            words, room = self._marked(words), limit - _TOKENS_A_MASK * runs
            # No token is shorter than a byte, so most sentences need not be tokenised to know that they fit.
            is_short = end - start < 2 or len(words.encode(errors="replace")) < room
            if is_short or len(self.engine.family.text_tokenizer.tokenize([words])[0]) <= room:
                yield start, end
            else:
                yield from self._fitting(text, halves(text, (start, end)), limit)

    def translate(self, segments: Sequence[MarkedText]) -> list[Attempt]:
        """Gives the best attempt at each segment. The first stands unless it has a fault and a later one is better."""
        has_spans = any(segment.spans for segment in segments)
        styles = usable_styles(self.engine.family.text_tokenizer) if has_spans else []
        style = styles[0] if styles else None
        best = self._attempts(segments, style)
        unsettled = [n for n, attempt in enumerate(best) if self._is_worth_retrying(segments[n], attempt)]

        def faulty(*faults: str) -> list[int]:
            return [n for n in unsettled if best[n].faults.intersection(faults)]

        def keep_better(numbers: list[int], attempts: list[Attempt]) -> None:
            for number, attempt in zip(numbers, attempts, strict=True):
                best[number] = min(best[number], attempt, key=lambda candidate: candidate.badness)

        def again(numbers: list[int], style: MaskStyle | None, **changes: float) -> list[Attempt]:
            return self._attempts([segments[number] for number in numbers], style, **changes)

        placement = ["placement"] if style else []
        for other_style in styles[1:]:
            numbers = [n for n in faulty("placement", "empty", "length", "loop", "numbers") if segments[n].spans]
            keep_better(numbers, again(numbers, other_style))
        numbers = faulty("empty", "length", "loop", "numbers", "code", *placement)
        keep_better(numbers, again(numbers, style, num_beams=_RETRY_BEAMS if self.config.num_beams == 1 else 1))
        numbers = faulty("loop")
        keep_better(numbers, again(numbers, style, no_repeat_ngram_size=_UNREPEATED_TOKENS, language_contrast=0.0))
        # A model that drops a clause may translate it alone.
        clauses = {n: _clauses(segments[n]) for n in faulty("empty", "length", "numbers", *placement)}
        clauses = {number: cut for number, cut in clauses.items() if len(cut.segments) == 2}
        attempts = self._attempts([clause for cut in clauses.values() for clause in cut.segments], style)
        keep_better(list(clauses), joined_attempts(list(clauses.values()), attempts))
        # A model that carries no mask is only confused by them.
        numbers = [number for number in faulty(*placement) if not best[number].carried_runs]
        for number, attempt in zip(numbers, again(numbers, None), strict=True):
            best[number] = min(attempt, best[number], key=lambda candidate: candidate.badness)
        if self.retries and self.engine.family.text_tokenizer.written:
            self._keep_names(segments, best)
        return best

    def _keep_names(self, segments: Sequence[MarkedText], best: list[Attempt]) -> None:
        """Replaces each attempt that has lost a name, if the model is surer of one with a mask in its place."""
        tokenizer, direction = self.engine.family.text_tokenizer, (self.code_of(self.source), self.code_of(self.target))
        masked = {}
        for number, (segment, attempt) in enumerate(zip(segments, best, strict=True)):
            protected = with_lost_names_protected(segment, attempt.translation.text, direction, tokenizer)
            if len(protected.spans) > len(segment.spans) and self.may_retry(segment):
                masked[number] = protected
        for number, new in zip(masked, self._attempts(list(masked.values()), mask_styles(tokenizer)[0]), strict=True):
            old, names = best[number], len(masked[number].spans) - len(segments[number].spans)
            gain = new.log_probability * new.tokens - old.log_probability * old.tokens
            if new.badness <= old.badness and gain > _LEAST_GAIN_OF_A_MASK * names:
                best[number] = new

    def needs_pivot(self, segment: MarkedText, attempt: Attempt) -> bool:
        """Tells whether an attempt is off target, and may be tried again."""
        return self.retries and bool(attempt.faults & OFF_TARGET) and self.may_retry(segment)

    @property
    def is_helped_by_marks(self) -> bool:
        """Tells whether a mark helps the model to keep the source's form of address, in this direction.

        It learns marks from real pairs. Only over a pretrained encoder do they carry over to other sources.
        """
        family = self.engine.family
        direction = family.languages.code(self.source), family.languages.code(self.target)
        is_learnt = direction in family.metadata.directions or has_pretrained_encoder(family.config)
        return is_learnt and _obeys_marks(family, self.target)

    def _is_worth_retrying(self, segment: MarkedText, attempt: Attempt) -> bool:
        # No other search cures the wrong language; a pivot may.
        if not attempt.faults or attempt.faults & OFF_TARGET or not self.retries:
            return False
        # Where the source repeats itself too, the loop that was cut to its length is the translation.
        return self.may_retry(segment) and not (attempt.faults == {"loop"} and rounds_in(segment.text) > 1)

    def may_retry(self, segment: MarkedText) -> bool:
        """Tells whether the caller's limit, if any, leaves room for a whole translation."""
        if not self.has_callers_limit:
            return True
        (ids,) = self.engine.family.text_tokenizer.tokenize([MARK_RUN.sub(" ", segment.text)])
        return 4 * len(ids) + 16 <= self.config.max_length

    def _attempts(self, segments: Sequence[MarkedText], style: MaskStyle | None, **changes: float) -> list[Attempt]:
        if not segments:
            return []
        masks = [
            list(islice(style.unused(segment.text), len(segment.runs()))) if style else [""] * len(segment.runs())
            for segment in segments
        ]
        sources = [self._marked(source) for source in map(with_masks, segments, masks)]
        hypotheses = self._generate(sources, changes)
        return [self._checked(*each, style) for each in zip(segments, masks, hypotheses, strict=True)]

    def _generate(self, sources: Sequence[str], changes: dict[str, float]) -> list[Hypothesis]:
        config = copy.copy(self.config)
        vars(config).update(changes)
        # Equal segments are translated once, unless chance is to make them differ.
        keys = [(number if config.do_sample else 0, source) for number, source in enumerate(sources)]
        distinct = list(dict.fromkeys(keys))
        rows = self.engine.family.text_tokenizer.tokenize([source for _, source in distinct])
        sentences, stop_early = [Sentence(self.source, ids, ids) for ids in rows], not self.has_callers_limit
        found = generate(self.engine, sentences, self.target, config, batch_size=self.batch_size, stop_early=stop_early)
        best = dict(zip(distinct, found, strict=True))
        return [best[key] for key in keys]

    def _checked(
        self, segment: MarkedText, masks: Sequence[str], hypothesis: Hypothesis, style: MaskStyle | None
    ) -> Attempt:
        family = self.engine.family
        languages = self.code_of(self.source), self.code_of(self.target), list(family.metadata.languages)
        words = " ".join(MARK_RUN.sub(" ", segment.text).split())
        output = family.text_tokenizer.detokenize(hypothesis.ids)
        # A model may make a mask up where it was given none.
        style = style if segment.spans else mask_styles(family.text_tokenizer)[0]
        parsed = read_output(output, segment, style, masks)
        faults = find_faults(words, parsed.words, *languages)
        if "loop" in faults and self.may_retry(segment):
            parsed = read_output(without_loops(words, output), segment, style, masks)
            faults = find_faults(words, parsed.words, *languages) | {"loop"}
        elif hypothesis.stop != "end":
            faults |= {_FAULT_OF_STOP[hypothesis.stop]}
        if "empty" in faults and self.may_retry(segment):
            return Attempt(segment, faults, -math.inf, tokens=1)
        translation, guessed = restore(segment, parsed)
        faults |= {"placement"} if guessed else set()
        attempt = Attempt(
            translation, faults, hypothesis.log_probability, len(hypothesis.ids), guessed, len(parsed.offsets)
        )
        if not family.text_tokenizer.writes_unknown(hypothesis.ids):
            return attempt
        return replace(attempt, faults=faults | {"unwritable"}, missing_characters=self._missing(hypothesis.ids))

    def _missing(self, ids: list[int]) -> frozenset[str]:
        """Guesses the character behind each `<unk>`, from the tokens around it."""
        tokenizer, unknown = self.engine.family.text_tokenizer, self.engine.family.tokenizer.unk_token_id
        guesses = set()
        for place in [place for place, token in enumerate(ids[:-1]) if token == unknown][:5]:
            # Decoding drops a space at either end, and a word there keeps it.
            (word,) = tokenizer.tokenize(["a"], as_target=True)
            before = tokenizer.detokenize(ids[max(0, place - 3) : place])
            if not tokenizer.detokenize(ids[max(0, place - 1) : place]):
                before += " "
            after = tokenizer.detokenize([*word, *ids[place + 1 : place + 4]]).removeprefix("a")
            guesses.add(missing_character(before, after, self.code_of(self.target), tokenizer))
        return frozenset(guesses - {""})


def _clauses(segment: MarkedText) -> Segmented:
    return Segmented.of(segment, halves(segment.text, (0, len(segment.text)), only_at_clause=True))


def _translate_texts(hops: Sequence[Retrier], fallback: Sequence[Retrier], texts: list[MarkedText]) -> list[Attempt]:
    """Translates each text segment by segment, and takes the `fallback` for output in the wrong language.

    Spans stay out of the text from the first hop to the last.
    """
    first, last = hops[0], hops[-1]
    source, target = first.code_of(first.source), last.code_of(last.target)
    cut = first.split(texts)
    segments = [segment for text in cut for segment in text.segments]
    recased = [in_ordinary_case(segment, source, first.engine.family.text_tokenizer) for segment in segments]

    best = _along(hops, recased)
    if fallback and (astray := [n for n, attempt in enumerate(best) if first.needs_pivot(recased[n], attempt)]):
        for number, attempt in zip(astray, _along(fallback, [recased[n] for n in astray]), strict=True):
            if not attempt.faults & {*OFF_TARGET, "empty"}:
                best[number] = attempt
    if last.retries and not last.formality and last.is_helped_by_marks:
        _keep_address(hops, recased, best)

    for number, (segment, attempt) in enumerate(zip(segments, best, strict=True)):
        if recased[number] is not segment:
            best[number] = replace(attempt, translation=with_case_of(segment, attempt.translation, target))
    return joined_attempts(cut, best)


def _keep_address(hops: Sequence[Retrier], segments: Sequence[MarkedText], best: list[Attempt]) -> None:
    """Replaces each attempt that switches its segment's form of address, if asking for that form gives a better one."""
    source, target = hops[0].code_of(hops[0].source), hops[-1].code_of(hops[-1].target)
    lost = [lost_form(x.text, y.translation.text, (source, target)) for x, y in zip(segments, best, strict=True)]
    for form in FORMALITIES:
        switched = [n for n, each in enumerate(lost) if each == form and hops[0].may_retry(segments[n])]
        asking = [*hops[:-1], replace(hops[-1], formality=form)]
        for number, attempt in zip(switched, _along(asking, [segments[n] for n in switched]), strict=True):
            is_kept = form_of_address(attempt.translation.text, target, known_to_address=True) == form
            if is_kept and attempt.badness <= best[number].badness:
                best[number] = attempt


def _along(hops: Sequence[Retrier], segments: Sequence[MarkedText]) -> list[Attempt]:
    attempts = hops[0].translate(segments)
    for hop in hops[1:]:
        cut = hop.split([attempt.translation for attempt in attempts])
        later = joined_attempts(cut, hop.translate([segment for text in cut for segment in text.segments]))
        attempts = [
            replace(new, faults=old.faults | new.faults, log_probability=old.log_probability + new.log_probability)
            for old, new in zip(attempts, later, strict=True)
        ]
    return attempts


def _pivots(direct: Retrier, via: str | Sequence[str] | None) -> tuple[Sequence[str], Sequence[str]]:
    """Gives the languages in between, and those to try for output in the wrong language."""
    chain = [via] if isinstance(via, str) else list(via or ())
    if via is not None and chain != ["auto"]:
        return chain, ()
    family = direct.engine.family
    family.template.check(direct.source, direct.target)
    direction = family.languages.code(direct.source), family.languages.code(direct.target)
    known = _known_pivots(family, *direction)
    # Only in the directions that it has real pairs for does a model obey a mark against the source's own form.
    needs_pivot = direct.formality and direction not in family.metadata.directions
    return (known, ()) if needs_pivot or (via and family.metadata.routes.get(direction)) else ((), known)


def _hops(direct: Retrier, pivots: Sequence[str]) -> list[Retrier]:
    """Gives the hops through the pivots, if the model can take them. Only the last is told the formality."""
    hops = [replace(direct, source=a, target=b) for a, b in pairwise([direct.source, *pivots, direct.target])]
    for hop in hops:
        direct.engine.family.template.check(hop.source, hop.target)
    return [*(replace(hop, formality=None) for hop in hops[:-1]), hops[-1]]


def _known_pivots(family: Family, source: str, target: str) -> Sequence[str]:
    """Gives the chain that scoring chose, or else one of trained directions, or else English. It may be empty."""
    metadata, languages = family.metadata, family.languages
    if languages.plain_code(source) == languages.plain_code(target):
        return ()
    others = [direction for direction in metadata.directions if direction != (source, target)]
    english = () if "en" in map(languages.plain_code, (source, target)) else ("en",)
    for chain in (metadata.routes.get((source, target)), pivot_route((source, target), others), english):
        # Trimming may have taken a language away.
        if chain and all(languages.can_write(pivot) and languages.can_read(pivot) for pivot in chain):
            return chain
    return ()


def _obeys_marks(family: Family, target: str) -> bool:
    return family.languages.code(target) in map(family.languages.code, family.metadata.formality)


def _check_formality(family: Family, target: str, formality: str | None) -> None:
    if formality not in (None, *FORMALITIES):
        raise UsageError(f"'{formality}' is not a formality. Use formal or informal.")
    marked = family.metadata.formality
    if formality and not _obeys_marks(family, target):
        others = f", but only in {', '.join(marked)}" if marked else ""
        raise UsageError(
            f"This model was not trained to obey a form of address in '{target}'{others}. Leave the formality out, or "
            "train with method: auto."
        )


MAX_TEXT_CHARACTERS = 1_000_000
_MOST_LABELS = 10

GlossarySource = Glossary | Mapping[str, str] | str | PathLike[str]


@dataclass(frozen=True)
class Translation:
    """A translated text, and what is known of its quality.

    Attributes:
        text: The translation.
        faults: The names of what was still wrong after the last attempt, such as `numbers` or `language`.
        confidence: From 0 to 1: the geometric mean of the probabilities that the model gave its tokens.
        missing_characters: With the fault `unwritable`, the characters that the model probably wanted.
    """

    text: str
    faults: frozenset[str]
    confidence: float = 1.0
    missing_characters: str = ""


class TextTranslator:
    """Translates text with an engine from `open_engine`, or with a `ModelEngine` around a model in memory.

    Args:
        engine: The model.
        batch_size: The number of sentences in a batch, or None for the engine's choice.
        warns: Whether to warn of a direction that the model's verdict found unusable.
    """

    # It takes only a mapping, since a pipeline export has no readers of files.
    _open_glossary: Callable[[Any], Glossary] = Glossary

    def __init__(self, engine: Engine, batch_size: int | None = None, *, warns: bool = False) -> None:
        self._unusable = set(engine.family.metadata.unusable if warns else ())
        self._engine = engine
        self._batch_size = batch_size

    @property
    def languages(self) -> list[str]:
        """The codes that the model was trained on or retained here, or else those that its checkpoint has learnt."""
        family = self._engine.family
        codes = [*family.metadata.languages, *family.metadata.retained] or family.known_languages
        return list(dict.fromkeys(map(family.languages.code, codes)))

    @property
    def sources(self) -> list[str]:
        """The codes that it translates from, with those that only its pretrained encoder has learnt."""
        family = self._engine.family
        return list(filter(family.languages.can_read, dict.fromkeys([*self.languages, *family.metadata.reads])))

    def translate(
        self, texts: Iterable[str], src_lang: str, tgt_lang: str, via: str | Sequence[str] | None = None, **options: Any
    ) -> list[str]:
        """Translates texts, and logs a summary of the faults that remain.

        Placeholders, tags, addresses, emoji, line breaks and words that the model can't spell come out as they
        went in.

        Args:
            texts: Strings of up to a million characters each.
            src_lang: Their language.
            tgt_lang: The language wanted.
            via: A pivot language, a chain of them, or "auto" for the route that the model's scores chose. By
                default the translation is direct, and a sentence that comes out in the wrong language is tried
                again through the pivot. `via=()` never uses a pivot.
            **options: Those of `translate_checked`.

        Returns:
            One translation for each text, in order. A blank text gives a blank one.

        Example:
            >>> from hf_zeroshot import Translator
            >>> translator = Translator("runs/mine")
            >>> translator.translate(["<b>Save</b>"], "en", "de", glossary={"Save": "Speichern"})
            ['<b>Speichern</b>']
        """
        translations = self.translate_checked(texts, src_lang, tgt_lang, via, **options)
        FaultSummary(translations).log()
        return [translation.text for translation in translations]

    def translate_checked(
        self,
        texts: Iterable[str],
        src_lang: str,
        tgt_lang: str,
        via: str | Sequence[str] | None = None,
        *,
        keep: Iterable[str | re.Pattern[str]] | None = None,
        glossary: GlossarySource | None = None,
        formality: str | None = None,
        beams: int | None = None,
        batch_size: int | None = None,
        retries: bool = True,
        **generation: object,
    ) -> list[Translation]:
        """Translates texts, and returns each with its faults and the model's confidence.

        Args:
            texts: Strings of up to a million characters each.
            src_lang: Their language.
            tgt_lang: The language wanted.
            via: As in `translate`.
            keep: Regular expressions whose matches are left as they are.
            glossary: A mapping from terms to their translations, or the path of a table or catalogue of them.
            formality: "formal" or "informal", for a model that was trained to obey a form of address.
            beams: By default, the model's own number.
            batch_size: The number of sentences in a batch. By default, as many as suit the free memory.
            retries: Whether a sentence with a fault is tried again.
            **generation: `language_contrast` and the fields of transformers' `GenerationConfig`. What is not
                given comes from the model's generation_config.json.

        Returns:
            One `Translation` for each text, in order.

        Example:
            >>> from hf_zeroshot import Translator
            >>> (translation,) = Translator("runs/mine").translate_checked(["Hello."], "en", "de")
            >>> 0 <= translation.confidence <= 1
            True
        """
        lines, family = _checked_texts(texts), self._engine.family
        if not (isinstance(src_lang, str) and isinstance(tgt_lang, str)):
            raise UsageError("src_lang and tgt_lang each take one code, such as 'de'. Call once for each language.")
        config = resolved_config(self._engine.generation_config, family, {"num_beams": beams, **generation})
        has_limit = any(generation.get(key) for key in ("max_length", "max_new_tokens", "generation_config"))
        batch_size = self._batch_size if batch_size is None else batch_size
        direct = Retrier(self._engine, src_lang, tgt_lang, config, batch_size, has_limit, retries, formality)
        pivots, other_pivots = _pivots(direct, via)
        hops, fallback = _hops(direct, pivots), _hops(direct, other_pivots) if other_pivots else []
        _check_formality(family, tgt_lang, formality)
        family.warn_of_untrained([src_lang, *pivots, tgt_lang])
        if lines:
            self._warn_of_unusable(src_lang, tgt_lang, pivots)
        patterns, opened = compiled_patterns(keep), self._glossary(glossary, src_lang, tgt_lang)
        terms = opened.between(src_lang, tgt_lang) if opened else None

        marked, accelerators, tokenizer, language = [], [], family.text_tokenizer, direct.code_of(src_lang)
        for line in lines:
            text, accelerator = without_accelerator(unwrapped(line))
            if opened and (approved := opened.recall(line, src_lang, tgt_lang)):
                marked.append(MarkedText(DIVIDER, [Span(line.replace(line.strip(), approved[0], 1), DIVIDER)]))
            elif is_setting(text):
                marked.append(MarkedText(DIVIDER, [Span(text, DIVIDER)]))
            else:
                # A decoder over a pretrained encoder writes fewer characters than that reads.
                names = unwritable_patterns(text, language, tokenizer) if tokenizer.written else []
                marked.append(protect(text, tokenizer, [*patterns, *names], terms))
            accelerators.append(accelerator)
        return list(map(_as_translation, marked, _translate_texts(hops, fallback, marked), accelerators))

    def _warn_of_unusable(self, src_lang: str, tgt_lang: str, pivots: Sequence[str]) -> None:
        """Says once for each direction that the verdict found it unusable, unless a pivot saves it and is taken."""
        family = self._engine.family
        direction = family.languages.code(src_lang), family.languages.code(tgt_lang)
        has_way_out = family.metadata.routes.get(direction)
        if direction in self._unusable and not (has_way_out and pivots):
            self._unusable.remove(direction)
            advice = " Its pivot is usable: pass --via auto, or via='auto' in Python." if has_way_out else ""
            logger.warning(
                f"warning: this model's verdict found {'→'.join(direction)} unusable: when it was scored, it was no "
                f"better than copying the source.{advice}"
            )

    def _glossary(self, source: GlossarySource | None, src_lang: str, tgt_lang: str) -> Glossary | None:
        if source is None:
            return None
        glossary = source if isinstance(source, Glossary) else self._open_glossary(source)
        if not glossary.covers(src_lang, tgt_lang):
            raise UsageError(
                f"The glossary has no entry from '{src_lang}' into '{tgt_lang}'. "
                "Give it a column for each language, with the language's code as the header."
            )
        return glossary


def _as_translation(source: MarkedText, attempt: Attempt, accelerator: str) -> Translation:
    text = with_accelerator(str(attempt.translation), accelerator)
    if is_unreadable(source):
        return Translation(text, attempt.faults | {"unreadable"}, 0.0)
    confidence = min(1.0, math.exp(attempt.log_probability))
    return Translation(text, attempt.faults, confidence, "".join(sorted(attempt.missing_characters)))


class FaultSummary:
    """Counts the faults of many translations, to warn of each kind once. It is true if any of them had a fault."""

    def __init__(self, translations: Sequence[Translation] = ()) -> None:
        self._total = 0
        self._counts: Counter[str] = Counter()
        self._labels: dict[str, list[object]] = {}
        self._missing_characters: set[str] = set()
        self.add(translations)

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, translations: Sequence[Translation], labels: Iterable[object] | None = None) -> None:
        """Counts more translations. `labels` are their line numbers, which by default go on from the last call."""
        numbers = range(self._total + 1, self._total + len(translations) + 1)
        for label, translation in zip(numbers if labels is None else labels, translations, strict=True):
            self._counts.update(translation.faults)
            self._missing_characters.update(translation.missing_characters)
            for fault in translation.faults:
                if self._counts[fault] <= _MOST_LABELS:
                    self._labels.setdefault(fault, []).append(label)
        self._total += len(translations)

    def log(self, subject: str = "") -> None:
        """Logs one warning for each kind of fault, with the first lines that have it, after the subject if any."""
        for fault, reason in FAULTS.items():
            if count := self._counts[fault]:
                lines = f"{'lines' if count > 1 else 'line'} {', '.join(map(str, self._labels[fault]))}"
                lines += f" and {count - _MOST_LABELS:,} more" if count > _MOST_LABELS else ""
                if fault == "unwritable" and self._missing_characters:
                    reason += f" (probably {', '.join(sorted(self._missing_characters))})"
                logger.warning(f"warning: {subject and subject + ', '}{lines}: {reason}.")


def _checked_texts(texts: Iterable[str]) -> list[str]:
    lines = [texts] if isinstance(texts, str) else list(texts)
    for number, line in enumerate(lines, 1):
        if not isinstance(line, str):
            raise UsageError("Every text to translate must be a string. Replace missing values with ''.")
        if len(line) > MAX_TEXT_CHARACTERS:
            raise UsageError(f"Text {number} is over {MAX_TEXT_CHARACTERS:,} characters long. Give it in parts.")
    return [line if line.strip() or any(map(line.__contains__, LINE_BREAKS)) else "" for line in lines]
