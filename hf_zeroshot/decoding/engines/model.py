"""Token ids in, token ids out, for a transformers model."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from transformers import GenerationConfig, PreTrainedModel

from hf_zeroshot.decoding.generation_config import (
    check_first_tokens,
    forbidden_sequences,
    id_list,
    resolved_config,
    unusual_settings,
)
from hf_zeroshot.decoding.search import Search, search
from hf_zeroshot.models.backbone import backbone_of
from hf_zeroshot.models.family import Family, Sentence
from hf_zeroshot.models.padding import by_length
from hf_zeroshot.models.shallow_copies import for_decoding
from hf_zeroshot.runtime.errors import UsageError

__all__ = ["Engine", "ModelEngine", "resolved_config"]

# Bounds on one batch: source tokens times beams, and logits at one step.
_CPU_BATCH = (12_000, 2**24)
_ACCELERATOR_BATCH = (48_000, 2**28)


class Engine(Protocol):
    family: Family

    @property
    def generation_config(self) -> GenerationConfig: ...

    def batches(self, lengths: Sequence[int], config: GenerationConfig, most_rows: int | None) -> Iterator[list[int]]:
        """The positions of sentences with these lengths, in groups to give to `generate`."""

    def generate(self, sentences: Sequence[Sentence], target: str, config: GenerationConfig) -> list[list[int]]:
        """Each translation's tokens, ending in the family's `eos_id` unless they reached the limit."""


def cut_at_end(ids: list[int], end_ids: set[int], family: Family) -> list[int]:
    end = next((place for place, token in enumerate(ids) if token in end_ids), None)
    return ids if end is None else family.ended(ids[: end + 1])


class ModelEngine:
    def __init__(self, model: PreTrainedModel, family: Family) -> None:
        self.model = model
        self.family = family

    @property
    def generation_config(self) -> GenerationConfig:
        return self.model.generation_config

    def batches(
        self, lengths: Sequence[int], config: GenerationConfig, most_rows: int | None = None
    ) -> Iterator[list[int]]:
        tokens, logits = _CPU_BATCH if self.model.device.type == "cpu" else _ACCELERATOR_BATCH
        rows = most_rows or logits // self.family.vocabulary_size // config.num_beams
        return by_length([length + self.family.prompt_length for length in lengths], tokens // config.num_beams, rows)

    def generate(self, sentences: Sequence[Sentence], target: str, config: GenerationConfig) -> list[list[int]]:
        family = self.family
        check_first_tokens(config, family, target)
        end_ids = family.end_ids(id_list(config.eos_token_id))
        is_plain = not unusual_settings(config, family) and all(len(word) == 1 for word in forbidden_sequences(config))
        decode = (
            self._search if is_plain and self.model.config.model_type in family.model_types else self._stock_generate
        )
        # Where a source takes positions from its translation, its limit must not depend on the rest of the batch.
        by_limit: dict[int, list[int]] = {}
        for position, x in enumerate(sentences):
            room = family.output_room(len(family.encoder_input(x, target)))
            by_limit.setdefault(min(config.max_length, room), []).append(position)

        outputs: dict[int, list[int]] = {}
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            with torch.no_grad():
                for limit, positions in by_limit.items():
                    rows = decode([sentences[position] for position in positions], target, config, limit, end_ids)
                    outputs.update(zip(positions, rows, strict=True))
        finally:
            for module, was_training in modes.items():
                module.training = was_training
        ends = set(end_ids)
        return [cut_at_end(outputs[position], ends, family) for position in range(len(sentences))]

    def _search(
        self, sentences: Sequence[Sentence], target: str, config: GenerationConfig, max_length: int, end_ids: list[int]
    ) -> list[list[int]]:
        family = self.family
        # For one row, preparing the weights takes longer than it saves.
        backbone = backbone_of(for_decoding(self.model) if len(sentences) * config.num_beams > 1 else self.model)
        languages = [target, *(self._wrong_targets(sentences[0].language, target) if config.language_contrast else ())]
        continuations = [
            backbone.begin([family.encoder_input(x, tag) for x in sentences], family.prompt(tag), family.pad_id)
            for tag in languages
        ]
        settings = Search(
            max_length=max_length,
            prompt_length=len(family.prompt(target)),
            end_ids=end_ids,
            beams=config.num_beams,
            length_penalty=config.length_penalty,
            early_stopping=config.early_stopping or False,
            banned=[word[0] for word in forbidden_sequences(config)],
            forced_last=next(iter(id_list(config.forced_eos_token_id)), None),
            renormalizes=config.renormalize_logits is True,
            language_contrast=config.language_contrast,
        )
        return search(continuations, len(sentences), settings)

    def _wrong_targets(self, source: str, target: str) -> list[str]:
        """English and the source's language, where the model has a tag for them."""
        by_tag = {self.family.tag(language): language for language in (source, "en") if self.family.can_write(language)}
        return [language for tag, language in by_tag.items() if tag != self.family.tag(target)]

    def _stock_generate(
        self, sentences: Sequence[Sentence], target: str, config: GenerationConfig, max_length: int, end_ids: list[int]
    ) -> list[list[int]]:
        if config.language_contrast:
            raise UsageError("language_contrast works with plain greedy and beam search. Drop the other settings.")
        family, saved = self.family, vars(self.generation_config)
        # As arguments, since `generate` would fill what a config turns off from the model's own again.
        settings = {
            key: value
            for key, value in vars(config).items()
            if value != saved.get(key) and not key.startswith("_")
            if key not in ("max_length", "language_contrast", "transformers_version")
        }
        settings |= {"use_cache": True, "return_dict_in_generate": False, "eos_token_id": end_ids}
        if config.stop_strings:
            settings["tokenizer"] = family.tokenizer
        sources = [family.encoder_input(x, target) for x in sentences]
        return backbone_of(self.model).stock_generate(
            sources, family.prompt(target), family.pad_id, max_length, **settings
        )
