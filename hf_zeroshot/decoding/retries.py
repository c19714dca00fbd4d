"""Translating pieces, and trying again where a check fails."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from transformers import GenerationConfig

from hf_zeroshot.decoding.engines.model import Engine
from hf_zeroshot.models.family import Sentence
from hf_zeroshot.text.checks import faults_of, rounds_in, without_loops
from hf_zeroshot.text.marked_text import MARK_RUN, MarkedText
from hf_zeroshot.text.masking import MaskStyle, usable_styles, with_stand_ins
from hf_zeroshot.text.restoration import read_output, restore
from hf_zeroshot.text.segments import halves, rejoined

_RETRY_BEAMS = 3
_UNREPEATED_TOKENS = 4


@dataclass(frozen=True)
class Attempt:
    """A piece's translation, with all of its spans."""

    translation: MarkedText
    faults: frozenset[str]
    guessed_runs: int = 0
    carried_runs: int = 0
    # Tokens that a sound translation of the piece would not exceed.
    room: int = 0

    @property
    def badness(self) -> tuple[bool, int, bool, int]:
        """Lost words weigh more than a changed number, and that more than a span's place."""
        broken = len(self.faults & {"loop", "length", "unfinished"})
        return "empty" in self.faults, broken, "numbers" in self.faults, self.guessed_runs


@dataclass(frozen=True)
class Retrier:
    """Translates pieces in one direction.

    Args:
        engine: The model.
        source: The pieces' language.
        target: The language wanted.
        config: From `resolved_config`, for the first attempt.
        batch_size: The most pieces in a batch, or None for the engine's choice.
        has_callers_limit: Whether the caller chose `config.max_length`. A piece that it leaves too little room
            for is neither tried again nor mended, since a short translation is what was asked for.
    """

    engine: Engine
    source: str
    target: str
    config: GenerationConfig
    batch_size: int | None
    has_callers_limit: bool

    def translate(self, pieces: Sequence[MarkedText]) -> list[Attempt]:
        """The best attempt at each piece. The first stands unless it has a fault and a later one is better."""
        styles = usable_styles(self.engine.family.text_tokenizer)
        style = styles[0] if styles else None
        best = self._attempts(pieces, style, self.config)

        # Where the source repeats itself too, the loop that was cut to its length is the translation.
        settled = {n for n, attempt in enumerate(best) if attempt.faults == {"loop"} and rounds_in(pieces[n].text) > 1}
        settled |= {n for n, attempt in enumerate(best) if not self._may_retry(attempt)}

        def faulty(*faults: str) -> list[int]:
            return [n for n, attempt in enumerate(best) if attempt.faults.intersection(faults) and n not in settled]

        def keep_better(numbers: list[int], attempts: list[Attempt]) -> None:
            for number, attempt in zip(numbers, attempts, strict=True):
                best[number] = min(best[number], attempt, key=lambda candidate: candidate.badness)

        def again(numbers: list[int], style: MaskStyle | None, **changes: float) -> list[Attempt]:
            config = copy.copy(self.config)
            # A loop would otherwise run to the limit again.
            config.max_length = min(config.max_length, max((best[number].room for number in numbers), default=0))
            vars(config).update(changes)
            return self._attempts([pieces[number] for number in numbers], style, config)

        placement = ["placement"] if style else []
        for other_style in styles[1:]:
            numbers = [n for n in faulty("placement", "empty", "length", "loop", "numbers") if pieces[n].spans]
            keep_better(numbers, again(numbers, other_style))
        numbers = faulty("empty", "length", "loop", "numbers", *placement)
        keep_better(numbers, again(numbers, style, num_beams=_RETRY_BEAMS if self.config.num_beams == 1 else 1))
        numbers = faulty("loop")
        keep_better(numbers, again(numbers, style, no_repeat_ngram_size=_UNREPEATED_TOKENS, language_contrast=0.0))
        numbers = [n for n in faulty("empty", "length", "numbers", *placement) if len(_clauses(pieces[n])) == 5]
        keep_better(numbers, self._in_clauses([pieces[number] for number in numbers], style))
        # A model that carries no stand-in is only confused by them.
        numbers = [number for number in faulty(*placement) if not best[number].carried_runs]
        for number, attempt in zip(numbers, again(numbers, None), strict=True):
            best[number] = min(attempt, best[number], key=lambda candidate: candidate.badness)
        return best

    def _may_retry(self, attempt: Attempt) -> bool:
        return not self.has_callers_limit or attempt.room <= self.config.max_length

    def _in_clauses(self, pieces: Sequence[MarkedText], style: MaskStyle | None) -> list[Attempt]:
        """Each piece in two halves, as a model that drops a clause may translate it alone."""
        cut = list(map(_clauses, pieces))
        attempts = self._attempts([clause for parts in cut for clause in parts[1::2]], style, self.config)
        return [
            Attempt(
                rejoined(parts, [first.translation, second.translation]),
                first.faults | second.faults,
                first.guessed_runs + second.guessed_runs,
                first.carried_runs + second.carried_runs,
                max(first.room, second.room) * 2,
            )
            for parts, first, second in zip(cut, attempts[::2], attempts[1::2], strict=True)
        ]

    def _attempts(
        self, pieces: Sequence[MarkedText], style: MaskStyle | None, config: GenerationConfig
    ) -> list[Attempt]:
        if not pieces:
            return []
        family = self.engine.family
        stand_ins = [
            list(islice(style.unused(piece.text), len(piece.runs()))) if style else [""] * len(piece.runs())
            for piece in pieces
        ]
        sources = family.tokenize(list(map(with_stand_ins, pieces, stand_ins)))
        attempts = []
        for piece, given, source, ids in zip(pieces, stand_ins, sources, self._generate(sources, config), strict=True):
            is_unfinished = len(family.prompt(self.target)) + len(ids) >= config.max_length
            attempt = Attempt(piece, frozenset(), room=4 * len(source) + 16)
            words, output = " ".join(MARK_RUN.sub(" ", piece.text).split()), family.detokenize(ids)
            parsed = read_output(output, piece, style, given)
            faults = faults_of(words, parsed.words) | ({"unfinished"} if is_unfinished else set())
            if "loop" in faults and self._may_retry(attempt):
                parsed = read_output(without_loops(words, output), piece, style, given)
                faults = faults_of(words, parsed.words) | {"loop"}
            if "empty" in faults and self._may_retry(attempt):
                attempts.append(replace(attempt, faults=faults))
                continue
            translation, guessed = restore(piece, parsed)
            faults |= {"placement"} if guessed else set()
            faults |= {"unwritable"} if family.text_tokenizer.writes_unknown(ids) else set()
            attempts.append(Attempt(translation, faults, guessed, len(parsed.offsets), attempt.room))
        return attempts

    def _generate(self, sources: Sequence[list[int]], config: GenerationConfig) -> list[list[int]]:
        # Equal pieces are translated once, unless chance is to make them differ.
        keys = [(number if config.do_sample else 0, *ids) for number, ids in enumerate(sources)]
        distinct = list(dict(zip(keys, sources, strict=True)).items())
        outputs = {}
        for batch in self.engine.batches([len(ids) for _, ids in distinct], config, self.batch_size):
            sentences = [Sentence(self.source, distinct[n][1], distinct[n][1]) for n in batch]
            for number, ids in zip(batch, self.engine.generate(sentences, self.target, config), strict=True):
                outputs[distinct[number][0]] = ids
        return [outputs[key] for key in keys]


def _clauses(piece: MarkedText) -> list[MarkedText]:
    """Gaps and clauses in turn: five parts if the piece has two clauses with words."""
    extents = halves(piece.text, (0, len(piece.text)), only_at_clause=True)
    return list(piece.cut([offset for extent in extents for offset in extent]))
