"""Scored hypotheses from a model's own `generate`, for the settings and models that our search does not cover."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from hf_zeroshot.decoding.engines.hypotheses import Hypothesis, Request
from hf_zeroshot.decoding.search import Search
from hf_zeroshot.models.backbones.base import Backbone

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
) -> list[list[Hypothesis]]:
    """Returns the best hypotheses for each request, from `generate` called with `settings`."""
    recorder = _ScoreRecorder(search.beams)
    # An encoder-decoder generates its language tag, by force.
    forced_tokens = len(prompt) - 1
    inputs, prompt_width = backbone.generate_arguments(
        [request.input_ids for request in requests], prompt, pad_id, search.max_length, settings
    )
    output = backbone.model.generate(
        **inputs,
        num_return_sequences=search.n_best,
        return_dict_in_generate=True,
        logits_processor=LogitsProcessorList([recorder]),
        stopping_criteria=StoppingCriteriaList([_StopsEarly(requests, recorder, forced_tokens)]),
    )
    tokens = output.sequences[:, prompt_width:]
    if not tokens.size(1):
        return [[search.hypothesis([], 0.0)] for _ in requests]
    del recorder.steps[forced_tokens + tokens.size(1) :]
    if search.beams > 1:
        rows = output.beam_indices[:, forced_tokens : forced_tokens + tokens.size(1)].long()
    else:
        rows = torch.arange(len(tokens), device=tokens.device).unsqueeze(1).expand_as(tokens)
    scores, lengths = recorder.log_probabilities(tokens, rows.clamp_min(0)).tolist(), (rows >= 0).sum(1).tolist()

    hypotheses: list[list[Hypothesis]] = [[] for _ in requests]
    for row, ids in enumerate(tokens.tolist()):
        early_stop = requests[row // search.n_best].early_stop
        ends = (length for length, token in enumerate(ids, 1) if token in search.end_ids)
        ids = ids[: min(lengths[row], next(ends, len(ids)))]
        ids, reason = early_stop.cut(ids) if early_stop else (ids, None)
        hypotheses[row // search.n_best].append(search.hypothesis(ids, sum(scores[row][: len(ids)]), reason))
    return hypotheses
