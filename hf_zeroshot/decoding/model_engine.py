"""Generates with a transformers model: by our own search, or by `generate` for what that lacks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteria,
    StoppingCriteriaList,
)

from hf_zeroshot.common.devices import release_memory, without_cudnn_attention
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.decoding.hypotheses import (
    Hypothesis,
    Request,
    Search,
    forbidden_sequences,
    search_settings,
    unusual_settings,
    usual_output_tokens,
)
from hf_zeroshot.decoding.search import search
from hf_zeroshot.models.backbones import Backbone, backbone_of
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.memory import decoding_batch_size

# A sampled token outside the likeliest few is scored as the last of them.
_RECORDED_TOKENS = 16


class _ScoreRecorder(LogitsProcessor):
    """Keeps each step's likeliest tokens. `output_scores` would keep the whole vocabulary for every step."""

    def __init__(self, beams: int) -> None:
        self.steps: list[tuple[Tensor, Tensor]] = []
        self._beams = beams

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        # Beam search hands over log-probabilities, and the others logits.
        normalized = scores if self._beams > 1 else scores.log_softmax(1)
        best = normalized.topk(min(max(_RECORDED_TOKENS, 2 * self._beams), normalized.size(1)))
        self.steps.append((best.values, best.indices))
        return scores

    def log_probabilities(self, tokens: Tensor, rows: Tensor) -> Tensor:
        """Returns the scores (n,k) of the last k steps' tokens, each chosen in the given row of the search."""
        values, recorded = (torch.stack(parts[-tokens.size(1) :]) for parts in zip(*self.steps, strict=True))
        where = torch.arange(tokens.size(1), device=rows.device), rows
        values, is_chosen = values[where].clamp_min(-1e4), recorded[where] == tokens.unsqueeze(2)
        return values.where(is_chosen, values[..., -1:]).amax(2)


class _StopsEarly(StoppingCriteria):
    def __init__(self, requests: Sequence[Request], recorder: _ScoreRecorder, forced_tokens: int) -> None:
        self._stops = [request.early_stop for request in requests]
        self._recorder, self._forced_tokens = recorder, forced_tokens

    def __call__(self, input_ids: Tensor, scores: Tensor, **_: object) -> Tensor:
        length, stopped = len(self._recorder.steps) - self._forced_tokens, [False] * len(input_ids)
        if self._stops[0] and self._stops[0].is_due(length):
            for row, ids in enumerate(input_ids[:, -length:].tolist()):
                early_stop = self._stops[row * len(self._stops) // len(input_ids)]
                stopped[row] = bool(early_stop and early_stop.reason(ids))
        return torch.tensor(stopped, device=input_ids.device)


def stock_search(
    backbone: Backbone,
    requests: Sequence[Request],
    prompt: Sequence[int],
    pad_id: int,
    search: Search,
    settings: dict[str, object],
) -> list[Hypothesis]:
    """Returns the best hypothesis for each request, from `generate` called with `settings`."""
    recorder = _ScoreRecorder(search.beams)
    # An encoder-decoder generates its language tag, by force.
    forced_tokens = len(prompt) - 1
    inputs, prompt_width = backbone.generate_arguments(
        [request.input_ids for request in requests], prompt, pad_id, search.max_length, settings
    )
    output = backbone.model.generate(
        **inputs,
        num_return_sequences=1,
        return_dict_in_generate=True,
        logits_processor=LogitsProcessorList([recorder]),
        stopping_criteria=StoppingCriteriaList([_StopsEarly(requests, recorder, forced_tokens)]),
    )
    tokens = output.sequences[:, prompt_width:]
    if not tokens.size(1):
        return [search.hypothesis([], 0.0) for _ in requests]
    del recorder.steps[forced_tokens + tokens.size(1) :]
    if search.beams > 1:
        rows = output.beam_indices[:, forced_tokens : forced_tokens + tokens.size(1)].long()
    else:
        rows = torch.arange(len(tokens), device=tokens.device).unsqueeze(1).expand_as(tokens)
    scores, lengths = recorder.log_probabilities(tokens, rows.clamp_min(0)).tolist(), (rows >= 0).sum(1).tolist()

    hypotheses = []
    for row, ids in enumerate(tokens.tolist()):
        early_stop = requests[row].early_stop
        ends = (length for length, token in enumerate(ids, 1) if token in search.end_ids)
        ids = ids[: min(lengths[row], next(ends, len(ids)))]
        ids, reason = early_stop.cut(ids) if early_stop else (ids, None)
        hypotheses.append(search.hypothesis(ids, sum(scores[row][: len(ids)]), reason))
    return hypotheses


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
        family, settings = self.family, search_settings(self.family, target, config)
        is_plain = not unusual_settings(config, family) and all(len(word) == 1 for word in forbidden_sequences(config))
        run = (
            self._search if is_plain and self.model.config.model_type in family.kind.model_types else self._stock_search
        )
        # Where a source takes positions from its translation, its limit must not depend on the rest of the batch.
        by_limit: dict[int, list[int]] = {}
        for index, request in enumerate(requests):
            room = family.template.output_room(len(request.input_ids))
            by_limit.setdefault(min(config.max_length, room), []).append(index)

        outputs: dict[int, Hypothesis] = {}
        with self._evaluating(), torch.no_grad(), without_cudnn_attention():
            for limit, indices in by_limit.items():
                found = run([requests[index] for index in indices], target, config, replace(settings, max_length=limit))
                outputs.update(zip(indices, found, strict=True))
        return [outputs[index] for index in range(len(requests))]

    def release_memory(self) -> None:
        release_memory(self.device)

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
    ) -> list[Hypothesis]:
        family = self.family
        backbone = backbone_of(self.model)
        states = [
            backbone.begin([request.input_ids for request in requests], family.template.prompt(target), family.pad_id)
        ]
        for wrong in self._wrong_targets(requests[0].sentence.language, target) if config.language_contrast else ():
            sources = [family.template.encoder_input(request.sentence, wrong) for request in requests]
            states.append(backbone.begin(sources, family.template.prompt(wrong), family.pad_id))
        return search(states, [request.early_stop for request in requests], settings, self.device)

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
    ) -> list[Hypothesis]:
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
        if config.num_beams == 1:
            # `generate` would warn that they have no effect.
            arguments |= {"length_penalty": 1.0, "early_stopping": False}
        if config.stop_strings:
            arguments["tokenizer"] = family.tokenizer
        backbone = backbone_of(self.model)
        return stock_search(backbone, requests, family.template.prompt(target), family.pad_id, settings, arguments)
