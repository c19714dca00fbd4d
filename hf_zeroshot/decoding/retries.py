"""Translates segments in one direction, and tries again where a check fails."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from transformers import GenerationConfig

from hf_zeroshot.decoding.engines.batching import Engine, generate
from hf_zeroshot.decoding.engines.hypotheses import Hypothesis
from hf_zeroshot.decoding.generation_config import resolved_config
from hf_zeroshot.models.text_tokenizer import Sentence
from hf_zeroshot.text.address import with_mark
from hf_zeroshot.text.checks import OFF_TARGET, find_faults, missing_character, rounds_in, without_loops
from hf_zeroshot.text.language_data import plain_code
from hf_zeroshot.text.marked_text import MARK_RUN, MarkedText
from hf_zeroshot.text.masking import MaskStyle, usable_styles, with_masks
from hf_zeroshot.text.restoration import read_output, restore
from hf_zeroshot.text.segments import Extent, Segmented, halves, sentence_extents

_RETRY_BEAMS = 3
_UNREPEATED_TOKENS = 4
# A source may fill this much of the output's limit, which leaves room for a longer translation.
_SOURCE_FRACTION = 2 / 3
_TOKENS_A_MASK = 5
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
        """Orders attempts. Having no translation is worst, then lost words, a changed number, and a span's place."""
        broken = len(self.faults & {"loop", "length", "unfinished"})
        return (
            "empty" in self.faults,
            bool(self.faults & OFF_TARGET),
            broken,
            "numbers" in self.faults,
            self.guessed_runs,
        )


def joined_attempts(texts: Sequence[Segmented], attempts: Sequence[Attempt]) -> list[Attempt]:
    """Makes one attempt for each text out of those at its segments, which come in the texts' order."""
    remaining, joined = iter(attempts), []
    for text in texts:
        own = list(islice(remaining, len(text.segments)))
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
    config: GenerationConfig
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
        segments = [MARK_RUN.subn(" ", text[start:end]) for start, end in extents]
        rows = self.engine.family.text_tokenizer.tokenize([self._marked(words) for words, _ in segments])
        for (start, end), (_, runs), ids in zip(extents, segments, rows, strict=True):
            if len(ids) + _TOKENS_A_MASK * runs <= limit or end - start < 2:
                yield start, end
            else:
                yield from self._fitting(text, halves(text, (start, end)), limit)

    def translate(self, segments: Sequence[MarkedText]) -> list[Attempt]:
        """Gives the best attempt at each segment. The first stands unless it has a fault and a later one is better."""
        styles = usable_styles(self.engine.family.text_tokenizer)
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
        numbers = faulty("empty", "length", "loop", "numbers", *placement)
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
        return best

    def needs_pivot(self, segment: MarkedText, attempt: Attempt) -> bool:
        """Tells whether an attempt is off target, and may be tried again."""
        return self.retries and bool(attempt.faults & OFF_TARGET) and self._may_retry(segment)

    def _is_worth_retrying(self, segment: MarkedText, attempt: Attempt) -> bool:
        # No other search cures the wrong language; a pivot may.
        if not attempt.faults or attempt.faults & OFF_TARGET or not self.retries:
            return False
        # Where the source repeats itself too, the loop that was cut to its length is the translation.
        return self._may_retry(segment) and not (attempt.faults == {"loop"} and rounds_in(segment.text) > 1)

    def _may_retry(self, segment: MarkedText) -> bool:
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
        found = generate(
            self.engine,
            [Sentence(self.source, ids, ids) for ids in rows],
            self.target,
            config,
            batch_size=self.batch_size,
            stop_early=not self.has_callers_limit,
        )
        best = {key: hypotheses[0] for key, hypotheses in zip(distinct, found, strict=True)}
        return [best[key] for key in keys]

    def _checked(
        self, segment: MarkedText, masks: Sequence[str], hypothesis: Hypothesis, style: MaskStyle | None
    ) -> Attempt:
        family = self.engine.family
        languages = self.code_of(self.source), self.code_of(self.target), list(family.metadata.languages)
        words = " ".join(MARK_RUN.sub(" ", segment.text).split())
        output = family.text_tokenizer.detokenize(hypothesis.ids)
        parsed = read_output(output, segment, style, masks)
        faults = find_faults(words, parsed.words, *languages)
        if "loop" in faults and self._may_retry(segment):
            parsed = read_output(without_loops(words, output), segment, style, masks)
            faults = find_faults(words, parsed.words, *languages) | {"loop"}
        elif not hypothesis.ended:
            faults |= {_FAULT_OF_STOP[hypothesis.stop]}
        if "empty" in faults and self._may_retry(segment):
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
            before += " " * (not tokenizer.detokenize(ids[max(0, place - 1) : place]))
            after = tokenizer.detokenize([*word, *ids[place + 1 : place + 4]]).removeprefix("a")
            guesses.add(missing_character(before, after, self.code_of(self.target), tokenizer))
        return frozenset(guesses - {""})


def _clauses(segment: MarkedText) -> Segmented:
    return Segmented.of(segment, halves(segment.text, (0, len(segment.text)), only_at_clause=True))
