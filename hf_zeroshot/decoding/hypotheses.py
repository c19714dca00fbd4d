"""Defines what an engine is asked for and what it generates, and reads a generation config into those settings."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.tokenizer import Sentence
from hf_zeroshot.text.checks import rounds_in

# transformers' `GenerationConfig`, or an export's object with the same attributes.
Generation = Any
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


def usual_output_tokens(source_tokens: int) -> int:
    """Returns a length that few translations exceed, unless the tokenizer serves the target's script worse."""
    return 2 * source_tokens + 16


class Request:
    """Holds a source as an engine receives it, and tells when its translation loops or grows far longer than it.

    Length is judged on text, since a tokenizer may need five times as many tokens for one script as for another.
    No output is stopped before `least_tokens`, which may be infinite.
    """

    def __init__(self, family: Family, sentence: Sentence, target: str, least_tokens: float) -> None:
        self.sentence, self.input_ids = sentence, family.template.encoder_input(sentence, target)
        self.least_tokens = max(least_tokens, _SHORTEST_LOOP)
        self._detokenize = family.text_tokenizer.detokenize

    def is_due(self, length: int) -> bool:
        """Returns whether an output of this many tokens is checked."""
        return length >= self.least_tokens and length % _CHECK_EVERY == 0

    def stop_reason(self, ids: Sequence[int]) -> Stop | None:
        """Returns why the output should stop after these tokens, or None if it may go on."""
        if not self.is_due(len(ids)):
            return None
        if (rounds := _final_rounds(ids)) and rounds >= max(rounds_in(self._source_text), 1) + _EXTRA_ROUNDS:
            return "loop"
        is_long = len(ids) > usual_output_tokens(len(self.sentence.as_target))
        return "length" if is_long and len(self._detokenize(ids)) > self.most_characters else None

    def cut(self, ids: list[int]) -> tuple[list[int], Stop | None]:
        """Returns finished output as far as it would have been allowed to go, and why no further."""
        for length in range(_SHORTEST_LOOP, len(ids) + 1, _CHECK_EVERY):
            if reason := self.stop_reason(ids[:length]):
                return ids[:length], reason
        return ids, None

    @cached_property
    def most_characters(self) -> int:
        # Bytes count a Chinese character as three letters, which is about what it says.
        return _CHARACTERS_PER_SOURCE_BYTE * len(self._source_text.encode()) + _SPARE_CHARACTERS

    @cached_property
    def _source_text(self) -> str:
        return self._detokenize(self.sentence.as_target)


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


DEFAULT_MAX_LENGTH = 512
_SEARCH_SETTINGS = {
    *("max_length", "max_new_tokens", "num_beams", "length_penalty", "early_stopping", "language_contrast"),
    *("eos_token_id", "forced_eos_token_id", "bad_words_ids", "suppress_tokens", "renormalize_logits"),
    "decoder_start_token_id",
}
_NOT_ABOUT_CHOICE = {
    *("bos_token_id", "pad_token_id", "use_cache", "cache_implementation", "return_dict_in_generate"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "transformers_version"),
}
_OFF_AT_ONE = {
    *("repetition_penalty", "encoder_repetition_penalty", "guidance_scale", "num_beam_groups", "num_return_sequences"),
}
_SAMPLING_SETTINGS = {"temperature", "top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"}


def resolved_config(saved: Generation, family: Family, changes: Mapping[str, object]) -> Generation:
    """Gives the model's generation config with the caller's changes, and a length that the model can hold."""
    config = copy.deepcopy(saved)
    family.template.adapt_generation(config)
    config.language_contrast = getattr(config, "language_contrast", 0.0)
    changes = {key: value for key, value in changes.items() if value is not None}
    if given := changes.pop("generation_config", None):
        # As in `generate`, it fills its gaps from the model's.
        vars(config).update({key: value for key, value in vars(given).items() if value is not None})
        if vars(given)["max_length"] is not None:
            config.max_new_tokens = vars(given)["max_new_tokens"]
    # Saved tokens of this kind name one target, and the caller names another.
    config.decoder_start_token_id = None
    config.forced_bos_token_id = None if family.template.tags_decoder else config.forced_bos_token_id
    for key, value in changes.items():
        if not hasattr(config, key):
            raise UsageError(f"'{key}' is not a generation setting. See transformers' GenerationConfig for them.")
        setattr(config, key, value)
    if config.max_new_tokens is not None and ("max_length" not in changes or "max_new_tokens" in changes):
        config.max_length = config.max_new_tokens + 1
    if config.max_length is not None and config.max_length < 2:
        raise UsageError("There is no room for a translation. Set max_new_tokens to at least 1, or max_length to 2.")
    config.max_length = min(config.max_length or DEFAULT_MAX_LENGTH, family.max_positions)
    config.max_new_tokens = None
    config.num_beams = 1 if config.num_beams is None else config.num_beams
    config.length_penalty = 1.0 if config.length_penalty is None else config.length_penalty
    # From 0.5 on, two wrong tags could outweigh every word.
    if config.num_beams < 1 or not 0 <= config.language_contrast < 0.5:
        raise UsageError("The number of beams must be at least 1, and language_contrast at least 0 and below 0.5.")
    if (config.num_return_sequences or 1) != 1:
        raise UsageError("Each text gets one translation. For num_return_sequences, call the model's generate.")
    if config.early_stopping not in (None, True, False, "never"):
        raise UsageError("early_stopping is True, False or 'never'.")
    named = [*id_list(config.eos_token_id), *id_list(config.forced_eos_token_id), *id_list(config.suppress_tokens)]
    for token in named + [token for word in config.bad_words_ids or () for token in id_list(word)]:
        if not 0 <= token < family.vocabulary_size:
            raise UsageError(f"The generation settings name the token {token}, which this model does not have.")
    return config


def id_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def forbidden_sequences(config: Generation) -> list[list[int]]:
    """Lists the token sequences that may not be written. As in `generate`, an end token is never a bad word."""
    endings = [[token] for token in id_list(config.eos_token_id)]
    words = [id_list(word) for word in config.bad_words_ids or ()]
    return [word for word in words if word not in endings] + [[token] for token in id_list(config.suppress_tokens)]


def unusual_settings(config: Generation, family: Family) -> list[str]:
    """Names the settings that go beyond plain greedy and beam search."""
    handled = _SEARCH_SETTINGS | _NOT_ABOUT_CHOICE | (set() if config.do_sample else _SAMPLING_SETTINGS)
    unusual = [
        key
        for key, value in vars(config).items()
        if key not in {*handled, "forced_bos_token_id"} and not key.startswith(("_", "output_"))
        if value not in (None, 1 if key in _OFF_AT_ONE else 0, [])
    ]
    if config.forced_bos_token_id is not None and not family.template.tags_decoder:
        unusual.append("forced_bos_token_id")
    if len(id_list(config.forced_eos_token_id)) > 1:
        unusual.append("forced_eos_token_id")
    return unusual


class Search:
    """Says how the outputs of a search into one language begin and end.

    `max_length` counts the decoder's whole sequence, with its prompt.
    """

    def __init__(self, family: Family, target: str, config: Generation) -> None:
        self.config, self.target, self.max_length = config, target, config.max_length
        self.prompt = family.template.prompt(target)
        self.end_ids = sorted(set(family.template.end_ids(id_list(config.eos_token_id))))
        self.forced_last = id_list(config.forced_eos_token_id)[:1]
        first_tokens = {"decoder_start_token_id": self.prompt[0]}
        if family.template.tags_decoder:
            first_tokens["forced_bos_token_id"] = self.prompt[-1]
        for key, token in first_tokens.items():
            if getattr(config, key) not in (None, token):
                raise UsageError(f"{key} contradicts the target language '{target}', which sets it. Leave it out.")

    def hypothesis(self, ids: list[int], total: float, reason: Stop | None = None) -> Hypothesis:
        """Returns the hypothesis of tokens with this total log-probability. An end token that was forced is no end."""
        was_forced = self.forced_last and len(self.prompt) + len(ids) >= self.max_length
        has_ended = ids and ids[-1] in self.end_ids and not was_forced
        return Hypothesis(ids, total / max(1, len(ids)), "end" if has_ended else reason or "limit")
