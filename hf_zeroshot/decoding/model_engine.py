"""Generates with a transformers model: by our own search, or by `generate` for what that lacks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, PreTrainedModel

from hf_zeroshot.common.changes import evaluating
from hf_zeroshot.common.devices import without_cudnn_attention
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.decoding.hypotheses import (
    Hypothesis,
    Request,
    Search,
    forbidden_sequences,
    unusual_settings,
    usual_output_tokens,
)
from hf_zeroshot.decoding.search import Decoder, beam_search
from hf_zeroshot.models.backbones import backbone_of
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.memory import decoding_batch_size

# A sampled token outside the likeliest few is scored as the last of them.
_RECORDED_TOKENS = 16


class _ScoreRecorder(LogitsProcessor):
    """Keeps each step's likeliest tokens. `output_scores` would keep the whole vocabulary for every step."""

    def __init__(self, beams: int) -> None:
        self._steps: list[tuple[Tensor, Tensor]] = []
        self._beams = beams

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        # Beam search hands over log-probabilities, and the others logits.
        normalized = scores if self._beams > 1 else scores.log_softmax(1)
        best = normalized.topk(min(max(_RECORDED_TOKENS, 2 * self._beams), normalized.size(1)))
        self._steps.append((best.values, best.indices))
        return scores

    def log_probabilities(self, steps: slice, tokens: Tensor, rows: Tensor) -> Tensor:
        """Returns the scores (n,k) of k steps' tokens, each chosen in the given row of the search."""
        values, recorded = (torch.stack(parts) for parts in zip(*self._steps[steps], strict=True))
        where = torch.arange(tokens.size(1), device=rows.device), rows
        values, is_chosen = values[where].clamp_min(-1e4), recorded[where] == tokens.unsqueeze(2)
        return values.where(is_chosen, values[..., -1:]).amax(2)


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

    def decode(self, requests: Sequence[Request], target: str, config: GenerationConfig) -> list[Hypothesis]:
        family, search = self.family, Search(self.family, target, config)
        is_plain = not unusual_settings(config, family) and all(len(word) == 1 for word in forbidden_sequences(config))
        run = self._search if is_plain and self.model.config.model_type in family.kind.model_types else self._generate
        with evaluating(self.model), torch.no_grad(), without_cudnn_attention():
            return run(requests, search)

    def _search(self, requests: Sequence[Request], search: Search) -> list[Hypothesis]:
        backbone, template, pad_id = backbone_of(self.model), self.family.template, self.family.pad_id
        states = [backbone.begin([request.input_ids for request in requests], search.prompt, pad_id)]
        if search.config.language_contrast:
            for wrong in self._wrong_targets(requests[0].sentence.language, search.target):
                sources = [template.encoder_input(request.sentence, wrong) for request in requests]
                states.append(backbone.begin(sources, template.prompt(wrong), pad_id))
        return beam_search(Decoder(states, search, self.device), requests, search)

    def _wrong_targets(self, source: str, target: str) -> list[str]:
        """Returns English and the source's language, where the model has a tag for them."""
        languages = self.family.languages
        by_tag = {languages.tag(language): language for language in (source, "en") if languages.can_write(language)}
        return [language for tag, language in by_tag.items() if tag != languages.tag(target)]

    def _generate(self, requests: Sequence[Request], search: Search) -> list[Hypothesis]:
        """Searches with the model's own `generate`."""
        beams, sources = search.config.num_beams, [request.input_ids for request in requests]
        inputs, start = backbone_of(self.model).generate_arguments(
            sources, search.prompt, self.family.pad_id, search.max_length, self._generate_settings(search)
        )

        def has_gone_astray(input_ids: Tensor, _scores: Tensor, **_: object) -> Tensor:
            rows = enumerate(input_ids[:, start:].tolist())
            reasons = [requests[row * len(requests) // len(input_ids)].stop_reason(ids) for row, ids in rows]
            return torch.tensor(list(map(bool, reasons)), device=input_ids.device)

        recorder = _ScoreRecorder(beams)
        output = self.model.generate(**inputs, logits_processor=[recorder], stopping_criteria=[has_gone_astray])
        tokens = output.sequences[:, start:]
        if not tokens.size(1):
            return [search.hypothesis([], 0.0) for _ in requests]
        # An encoder-decoder generates its language tag, by force.
        steps = slice(len(search.prompt) - 1, len(search.prompt) - 1 + tokens.size(1))
        if beams > 1:
            rows = output.beam_indices[:, steps].long()
        else:
            rows = torch.arange(len(tokens), device=tokens.device).unsqueeze(1).expand_as(tokens)
        scores = recorder.log_probabilities(steps, tokens, rows.clamp_min(0)).tolist()
        lengths, hypotheses = (rows >= 0).sum(1).tolist(), []
        for row, ids in enumerate(tokens.tolist()):
            ends = (length for length, token in enumerate(ids, 1) if token in search.end_ids)
            ids, reason = requests[row].cut(ids[: min(lengths[row], next(ends, len(ids)))])
            hypotheses.append(search.hypothesis(ids, sum(scores[row][: len(ids)]), reason))
        return hypotheses

    def _generate_settings(self, search: Search) -> dict[str, object]:
        """Lists the settings as arguments, since `generate` would fill what a config turns off from the model's."""
        config, saved = search.config, vars(self.generation_config)
        if config.language_contrast:
            raise UsageError("language_contrast works with plain greedy and beam search. Drop the other settings.")
        settings = {
            key: value
            for key, value in vars(config).items()
            if value != saved.get(key) and not key.startswith(("_", "language_contrast", "transformers_version"))
        }
        settings |= {"use_cache": True, "eos_token_id": search.end_ids}
        settings |= {"num_return_sequences": 1, "return_dict_in_generate": True}
        if config.num_beams == 1:
            # `generate` would warn that they have no effect.
            settings |= {"length_penalty": 1.0, "early_stopping": False}
        if config.stop_strings:
            settings["tokenizer"] = self.family.tokenizer
        return settings
