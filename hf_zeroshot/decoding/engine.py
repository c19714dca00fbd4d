"""Token ids in, token ids out, for a transformers model."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch

from hf_zeroshot.decoding.search import Reader, Search, search
from hf_zeroshot.errors import UsageError
from hf_zeroshot.models.family import Family, Sentence
from hf_zeroshot.models.padding import pad_rows

DEFAULT_MAX_LENGTH = 512
# Bounds on one batch: source tokens times beams, and logits at one step.
_CPU_BATCH = (12_000, 2**24)
_ACCELERATOR_BATCH = (48_000, 2**28)
_OWN_SETTINGS = {
    *("max_length", "max_new_tokens", "num_beams", "length_penalty", "early_stopping", "language_contrast"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id"),
    *("forced_eos_token_id", "bad_words_ids", "renormalize_logits", "use_cache", "transformers_version"),
}


class Engine(Protocol):
    family: Family

    @property
    def generation_config(self) -> Any: ...

    def batches(self, lengths: Sequence[int], config: Any, most_rows: int | None) -> Iterator[list[int]]: ...

    def generate(self, sentences: Sequence[Sentence], target: str, config: Any) -> list[list[int]]: ...


def resolved_config(saved: Any, family: Family, changes: Mapping[str, Any]) -> Any:
    """The model's generation config with the caller's changes, and a length that the model can hold."""
    changes = {key: value for key, value in changes.items() if value is not None}
    config = copy.deepcopy(changes.pop("generation_config", saved))
    config.language_contrast = getattr(config, "language_contrast", 0.0)
    for key, value in changes.items():
        if not hasattr(config, key):
            raise UsageError(f"'{key}' is not a generation setting. See transformers' GenerationConfig for them.")
        setattr(config, key, value)
    if config.max_new_tokens is not None and ("max_length" not in changes or "max_new_tokens" in changes):
        config.max_length = config.max_new_tokens + 1
    config.max_length = min(config.max_length or DEFAULT_MAX_LENGTH, family.max_positions)
    config.max_new_tokens = config.forced_bos_token_id = None
    config.num_beams = 1 if config.num_beams is None else config.num_beams
    config.length_penalty = 1.0 if config.length_penalty is None else config.length_penalty
    # From 0.5 on, two wrong tags could outweigh every word.
    if config.num_beams < 1 or not 0 <= config.language_contrast < 0.5:
        raise UsageError("The number of beams must be at least 1, and language_contrast at least 0 and below 0.5.")
    if (config.num_return_sequences or 1) != 1:
        raise UsageError("Each text gets one translation. For num_return_sequences, call the model's generate.")
    return config


def by_length(lengths: Sequence[int], most_tokens: int, most_rows: int) -> Iterator[list[int]]:
    order = sorted(range(len(lengths)), key=lambda position: -lengths[position])
    start = 0
    while start < len(order):
        size = max(1, min(most_rows, most_tokens // (lengths[order[start]] + 2)))
        yield order[start : start + size]
        start += size


class ModelEngine:
    def __init__(self, model: Any, family: Family) -> None:
        self.model = model
        self.family = family

    @property
    def generation_config(self) -> Any:
        return self.model.generation_config

    def batches(self, lengths: Sequence[int], config: Any, most_rows: int | None = None) -> Iterator[list[int]]:
        tokens, logits = _CPU_BATCH if self.model.device.type == "cpu" else _ACCELERATOR_BATCH
        rows = most_rows or logits // self.model.config.vocab_size // config.num_beams
        return by_length(lengths, tokens // config.num_beams, rows)

    def generate(self, sentences: Sequence[Sentence], target: str, config: Any) -> list[list[int]]:
        was_training = self.model.training
        self.model.eval()
        try:
            with torch.no_grad():
                if _needs_generate(config):
                    return self._stock_generate(sentences, target, config)
                return self._search(sentences, target, config)
        finally:
            self.model.train(was_training)

    def _search(self, sentences: Sequence[Sentence], target: str, config: Any) -> list[list[int]]:
        family = self.family
        languages = [target, *(self._wrong_targets(sentences[0].language, target) if config.language_contrast else ())]
        readers = [
            Reader(self.model, [family.encoder_input(x, tag) for x in sentences], family.prompt(tag), family.pad_id)
            for tag in languages
        ]
        settings = Search(
            max_length=config.max_length,
            beams=config.num_beams,
            length_penalty=config.length_penalty,
            early_stopping=config.early_stopping is True,
            banned=tuple(word[0] for word in config.bad_words_ids or ()),
            forces_eos=config.forced_eos_token_id == family.eos_id,
            language_contrast=config.language_contrast,
        )
        return search(readers, settings, family.eos_id)

    def _wrong_targets(self, source: str, target: str) -> list[str]:
        """English and the source's language, where the model has a tag for them."""
        by_tag = {self.family.tag(language): language for language in (source, "en") if self.family.can_write(language)}
        return [language for tag, language in by_tag.items() if tag != self.family.tag(target)]

    def _stock_generate(self, sentences: Sequence[Sentence], target: str, config: Any) -> list[list[int]]:
        if config.language_contrast:
            raise UsageError("language_contrast works with plain greedy and beam search. Drop the other settings.")
        family, device = self.family, self.model.device
        ids, mask = pad_rows([family.encoder_input(x, target) for x in sentences], family.pad_id)
        prompt = family.prompt(target)
        config = copy.deepcopy(config)
        config.use_cache, config.return_dict_in_generate = True, False
        config.decoder_start_token_id = prompt[0]
        config.forced_bos_token_id = prompt[1] if len(prompt) > 1 else None
        rows = self.model.generate(input_ids=ids.to(device), attention_mask=mask.to(device), generation_config=config)
        return [
            row[: row.index(family.eos_id) + 1] if family.eos_id in row else row
            for row in rows[:, len(prompt) :].tolist()
        ]


def unusual_settings(config: Any) -> list[str]:
    """Those beyond plain greedy and beam search."""
    defaults = config._get_default_generation_params()
    return [
        key
        for key, value in config.to_diff_dict().items()
        if key not in _OWN_SETTINGS and not key.startswith(("_", "output_")) and value not in (None, defaults.get(key))
    ]


def _needs_generate(config: Any) -> bool:
    long_bans = any(len(word) > 1 for word in config.bad_words_ids or ())
    return bool(unusual_settings(config)) or long_bans or config.early_stopping == "never"
