"""The engine for a transformers model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from transformers import GenerationConfig, PreTrainedModel

from hf_zeroshot.decoding.engines.batching import search_settings
from hf_zeroshot.decoding.engines.hypotheses import Hypothesis, Request, usual_output_tokens
from hf_zeroshot.decoding.engines.stock_generation import stock_search
from hf_zeroshot.decoding.generation_config import forbidden_sequences, unusual_settings
from hf_zeroshot.decoding.search import Search, search
from hf_zeroshot.models.backbone import backbone_of
from hf_zeroshot.models.backbones.shallow_copies import for_decoding
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.footprint import decoding_batch_size
from hf_zeroshot.runtime.devices import without_cudnn_attention
from hf_zeroshot.runtime.errors import UsageError


class ModelEngine:
    """Generates with a model in memory, which is left as it was found."""

    def __init__(self, model: PreTrainedModel, family: Family) -> None:
        self.model = model
        self.family = family

    @property
    def generation_config(self) -> GenerationConfig:
        return self.model.generation_config

    @property
    def device(self) -> torch.device:
        return self.model.device

    def batch_size(self, longest: Request, config: GenerationConfig) -> int:
        output_tokens = min(config.max_length, usual_output_tokens(len(longest.sentence.as_source)))
        # Language contrast decodes each sentence under two more tags.
        rows = config.num_beams * (3 if config.language_contrast else 1)
        return decoding_batch_size(
            self.model.config, self.device, self.model.dtype, len(longest.input_ids), output_tokens, rows
        )

    def decode(
        self, requests: Sequence[Request], target: str, config: GenerationConfig, n_best: int
    ) -> list[list[Hypothesis]]:
        family, settings = self.family, search_settings(self.family, target, config, n_best)
        is_plain = not unusual_settings(config, family) and all(len(word) == 1 for word in forbidden_sequences(config))
        run = (
            self._search if is_plain and self.model.config.model_type in family.kind.model_types else self._stock_search
        )
        # Where a source takes positions from its translation, its limit must not depend on the rest of the batch.
        by_limit: dict[int, list[int]] = {}
        for index, request in enumerate(requests):
            by_limit.setdefault(min(config.max_length, family.template.output_room(len(request.input_ids))), []).append(
                index
            )

        outputs: dict[int, list[Hypothesis]] = {}
        with self._evaluating(), torch.no_grad(), without_cudnn_attention():
            for limit, indices in by_limit.items():
                found = run([requests[index] for index in indices], target, config, replace(settings, max_length=limit))
                outputs.update(zip(indices, found, strict=True))
        return [outputs[index] for index in range(len(requests))]

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        training = [module for module in self.model.modules() if module.training]
        for module in training:
            module.training = False
        try:
            yield
        finally:
            for module in training:
                module.training = True

    def _search(
        self, requests: Sequence[Request], target: str, config: GenerationConfig, settings: Search
    ) -> list[list[Hypothesis]]:
        family = self.family
        backbone = backbone_of(for_decoding(self.model))
        states = [
            backbone.begin([request.input_ids for request in requests], family.template.prompt(target), family.pad_id)
        ]
        for wrong in self._wrong_targets(requests[0].sentence.language, target) if config.language_contrast else ():
            sources = [family.template.encoder_input(request.sentence, wrong) for request in requests]
            states.append(backbone.begin(sources, family.template.prompt(wrong), family.pad_id))
        return search(states, [request.early_stop for request in requests], settings)

    def _wrong_targets(self, source: str, target: str) -> list[str]:
        """Returns English and the source's language, where the model has a tag for them."""
        by_tag = {
            self.family.languages.tag(language): language
            for language in (source, "en")
            if self.family.languages.can_write(language)
        }
        return [language for tag, language in by_tag.items() if tag != self.family.languages.tag(target)]

    def _stock_search(
        self, requests: Sequence[Request], target: str, config: GenerationConfig, settings: Search
    ) -> list[list[Hypothesis]]:
        if config.language_contrast:
            raise UsageError("language_contrast works with plain greedy and beam search. Drop the other settings.")
        family, saved = self.family, vars(self.generation_config)
        # As arguments, since `generate` would fill what a config turns off from the model's own again.
        ours = ("max_length", "language_contrast", "num_return_sequences", "return_dict_in_generate")
        arguments = {
            key: value
            for key, value in vars(config).items()
            if value != saved.get(key) and not key.startswith("_") and key not in (*ours, "transformers_version")
        }
        arguments |= {"use_cache": True, "eos_token_id": sorted(settings.end_ids)}
        if config.stop_strings:
            arguments["tokenizer"] = family.tokenizer
        backbone = backbone_of(self.model)
        return stock_search(backbone, requests, family.template.prompt(target), family.pad_id, settings, arguments)
