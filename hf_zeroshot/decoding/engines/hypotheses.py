"""What an engine generates, and the rule that stops an output that has gone astray."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from hf_zeroshot.models.family import Family
from hf_zeroshot.models.text_tokenizer import Sentence
from hf_zeroshot.text.checks import rounds_in

Stop = Literal["end", "loop", "length", "limit"]

_CHECK_EVERY = 4  # tokens
_SHORTEST_LOOP = 16  # tokens
# A loop has this many more rounds than anything in the source.
_EXTRA_ROUNDS = 3
_CHARACTERS_PER_SOURCE_BYTE = 3
_SPARE_CHARACTERS = 32


@dataclass(frozen=True)
class Hypothesis:
    """One generated translation.

    Attributes:
        ids: The tokens after the decoder's prompt, with the end token if there is one.
        log_probability: The mean over those tokens.
        stop: Why generation stopped. `end`: the model ended it. `loop`: it repeated itself. `length`: its text grew
            far longer than the source's. `limit`: it reached `max_length` or the model's last position.
    """

    ids: list[int]
    log_probability: float
    stop: Stop = "end"

    @property
    def ended(self) -> bool:
        return self.stop == "end"


def usual_output_tokens(source_tokens: int) -> int:
    """Returns a length that few translations exceed, unless the tokenizer serves the target's script worse."""
    return 2 * source_tokens + 16


class EarlyStop:
    """Tells when one source's translation loops, or has grown far longer than the source.

    Length is judged on text, since a tokenizer may need five times as many tokens for one script as for another.
    """

    def __init__(self, family: Family, source: Sentence, least_tokens: int = 0) -> None:
        self._family, self._source = family, source
        self._least_tokens = max(least_tokens, _SHORTEST_LOOP)

    def is_due(self, length: int) -> bool:
        """Returns whether an output of this many tokens is checked."""
        return length >= self._least_tokens and length % _CHECK_EVERY == 0

    def reason(self, ids: Sequence[int]) -> Stop | None:
        """Returns why the output should stop after these tokens, or None if it may go on."""
        if not self.is_due(len(ids)):
            return None
        if (rounds := _final_rounds(ids)) and rounds >= self._source_rounds + _EXTRA_ROUNDS:
            return "loop"
        is_long = len(ids) > usual_output_tokens(len(self._source.as_target))
        return "length" if is_long and len(self._family.text_tokenizer.detokenize(ids)) > self.most_characters else None

    def cut(self, ids: list[int]) -> tuple[list[int], Stop | None]:
        """Returns finished output as far as it would have been allowed to go, and why no further."""
        for length in range(_SHORTEST_LOOP, len(ids) + 1, _CHECK_EVERY):
            if reason := self.reason(ids[:length]):
                return ids[:length], reason
        return ids, None

    @cached_property
    def most_characters(self) -> int:
        # Bytes count a Chinese character as three letters, which is about what it says.
        return _CHARACTERS_PER_SOURCE_BYTE * len(self._source_text.encode()) + _SPARE_CHARACTERS

    @cached_property
    def _source_text(self) -> str:
        return self._family.text_tokenizer.detokenize(self._source.as_target)

    @cached_property
    def _source_rounds(self) -> int:
        return max(rounds_in(self._source_text), 1)


def _final_rounds(ids: Sequence[int]) -> int:
    """Returns how often the last tokens repeat in a row, or 0 if that is too little to be a loop."""
    if ids.count(ids[-1]) <= _EXTRA_ROUNDS:
        return 0
    for period in range(1, len(ids) // (_EXTRA_ROUNDS + 1) + 1):
        span = period
        while span < len(ids) and ids[-1 - span] == ids[-1 - span + period]:
            span += 1
        if span >= _SHORTEST_LOOP and span // period > _EXTRA_ROUNDS:
            return span // period
    return 0


@dataclass(frozen=True)
class Request:
    """A source as an engine receives it, with the rule that may stop its translation early."""

    sentence: Sentence
    input_ids: list[int]
    early_stop: EarlyStop | None
