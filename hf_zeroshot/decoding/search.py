"""Greedy and beam search. They choose what `generate` chooses, but a sentence leaves the batch when it is done."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_zeroshot.decoding.hypotheses import EarlyStop, Hypothesis, Stop
from hf_zeroshot.models.backbones import DecoderState

_IMPOSSIBLE = -1e9


@dataclass(frozen=True)
class Search:
    """The settings of one search."""

    max_length: int  # of the decoder's whole sequence, its prompt included
    prompt_length: int
    end_ids: frozenset[int]
    beams: int = 1
    n_best: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    banned: Sequence[int] = ()
    forced_last: int | None = None
    renormalizes: bool = False
    language_contrast: float = 0.0

    def hypothesis(self, ids: list[int], total: float, reason: Stop | None = None) -> Hypothesis:
        """Returns the hypothesis of tokens with this total log-probability. An end token that was forced is no end."""
        was_forced = self.forced_last is not None and self.prompt_length + len(ids) >= self.max_length
        has_ended = bool(ids) and ids[-1] in self.end_ids and not was_forced
        return Hypothesis(ids, total / max(1, len(ids)), "end" if has_ended else reason or "limit")


def search(
    states: Sequence[DecoderState], early_stops: Sequence[EarlyStop | None], settings: Search
) -> list[list[Hypothesis]]:
    """Returns the best hypotheses for each source of a batch.

    Args:
        states: The decoder, ready for its first token. Any after the first hold the same sources under wrong language
            tags, and their probabilities count against a token.
        early_stops: For each source, the rule that stops its translation early, if any.
        settings: How to search.
    """
    if settings.max_length <= settings.prompt_length:
        return [[settings.hypothesis([], 0.0)] for _ in early_stops]
    return (_greedy if settings.beams == 1 else _beam)(states, early_stops, settings)


def _log_probabilities(states: Sequence[DecoderState], settings: Search, is_last: bool) -> Tensor:
    scores = states[0].logits()
    if len(states) > 1:
        scores = scores.softmax(1)
        for wrong in states[1:]:
            scores.sub_(wrong.logits().softmax(1), alpha=settings.language_contrast)
        scores.clamp_min_(1e-30).log_()
    elif not settings.renormalizes:
        torch.log_softmax(scores, 1, out=scores)
    if settings.banned:
        scores[:, list(settings.banned)] = _IMPOSSIBLE
    if is_last and settings.forced_last is not None:
        scores.fill_(_IMPOSSIBLE)[:, settings.forced_last] = 0
    return torch.log_softmax(scores, 1, out=scores) if settings.renormalizes else scores


def _greedy(
    states: Sequence[DecoderState], early_stops: Sequence[EarlyStop | None], settings: Search
) -> list[list[Hypothesis]]:
    running = list(range(len(early_stops)))
    outputs: list[list[int]] = [[] for _ in running]
    totals = [0.0 for _ in running]
    reasons: list[Stop | None] = [None for _ in running]
    for length in range(settings.prompt_length + 1, settings.max_length + 1):
        values, tokens = _log_probabilities(states, settings, length == settings.max_length).topk(1)
        unfinished = []
        for row, (index, (token,), (value,)) in enumerate(zip(running, tokens.tolist(), values.tolist(), strict=True)):
            outputs[index].append(token)
            totals[index] += value
            if early_stop := early_stops[index]:
                reasons[index] = early_stop.reason(outputs[index])
            if token not in settings.end_ids and not reasons[index]:
                unfinished.append(row)
        if not unfinished:
            break
        rows = None if len(unfinished) == len(running) else torch.tensor(unfinished, device=tokens.device)
        running = [running[row] for row in unfinished]
        for state in states:
            state.advance(tokens if rows is None else tokens[rows], rows, rows)
    return [[hypothesis] for hypothesis in map(settings.hypothesis, outputs, totals, reasons)]


def _candidates(scores: Tensor, end_ids: Tensor, beams: int) -> tuple[Tensor, Tensor]:
    """Returns each row's best ways to end and its best ways to go on. No other token can matter."""
    endings = scores[:, end_ids].topk(min(beams, len(end_ids)))
    values, tokens = scores.index_fill_(1, end_ids, -torch.inf).topk(min(beams, scores.size(1)))
    return torch.cat([endings.values, values], 1), torch.cat([end_ids[endings.indices], tokens], 1)


def _beam(
    states: Sequence[DecoderState], early_stops: Sequence[EarlyStop | None], settings: Search
) -> list[list[Hypothesis]]:
    beams, count = settings.beams, len(early_stops)
    ranked: list[list[tuple[float, Hypothesis]]] = [[] for _ in early_stops]
    for length in range(settings.prompt_length + 1, settings.max_length + 1):
        is_last = length == settings.max_length
        scores = _log_probabilities(states, settings, is_last)
        if length == settings.prompt_length + 1:
            end_ids = torch.tensor(sorted(settings.end_ids), device=scores.device)
            sentences = torch.arange(count, device=scores.device)
            history = sentences.new_zeros((count, 0))
            running, finished = scores.new_zeros((count, 1)), scores.new_full((count, beams), _IMPOSSIBLE)

        values, tokens = _candidates(scores, end_ids, beams)
        totals, order = (values + running.view(-1, 1)).view(len(sentences), -1).sort(descending=True)
        tokens = tokens.view(len(sentences), -1).gather(1, order)
        first_rows = torch.arange(len(sentences), device=scores.device).unsqueeze(1) * running.size(1)
        parents = order // values.size(1) + first_rows

        # As in `generate`, a forced tag counts towards the length and the start token does not.
        penalty = (length - 1) ** settings.length_penalty
        ends = torch.isin(tokens, end_ids) | is_last
        ending = (totals / penalty).masked_fill(~ends | (totals <= _IMPOSSIBLE), _IMPOSSIBLE)[:, :beams]
        good = (ending > finished[:, settings.n_best - 1 : settings.n_best]).nonzero(as_tuple=True)
        winners = torch.cat([history[parents[good]], tokens[good].unsqueeze(1)], 1)
        for index, ids, total in zip(sentences[good[0]].tolist(), winners.tolist(), totals[good].tolist(), strict=True):
            ranked[index].append((total / penalty, settings.hypothesis(ids, total)))
        finished = torch.cat([finished, ending], 1).topk(beams).values

        running, kept = totals.masked_fill(ends, _IMPOSSIBLE).topk(min(beams, totals.size(1)))
        rows, tokens = parents.gather(1, kept), tokens.gather(1, kept).unsqueeze(2)
        history = torch.cat([history[rows], tokens], 2)
        if settings.early_stopping == "never" and settings.length_penalty > 0:
            penalty = (settings.max_length - 1) ** settings.length_penalty
        hopeful = running[:, 0] / penalty > finished[:, -1]
        if settings.early_stopping is True:
            hopeful &= finished[:, -1] == _IMPOSSIBLE
        if not is_last and early_stops[0] and early_stops[0].is_due(history.size(2)):
            for row, (index, ids) in enumerate(zip(sentences.tolist(), history[:, 0].tolist(), strict=True)):
                if (early_stop := early_stops[index]) and (reason := early_stop.reason(ids)):
                    # The leading beam has gone astray, so it ranks below any hypothesis that has ended.
                    ranked[index].append((_IMPOSSIBLE, settings.hypothesis(ids, float(running[row, 0]), reason)))
                    hopeful[row] = False
        remaining = hopeful.nonzero()[:, 0]
        if is_last or not len(remaining):
            break
        sources = None if len(remaining) == len(sentences) else remaining
        for state in states:
            state.advance(tokens[remaining], rows[remaining].flatten(), sources)
        sentences, running, finished = sentences[remaining], running[remaining], finished[remaining]
        history = history[remaining].flatten(0, 1)
    # A model that gives NaN finishes nothing.
    nothing = [Hypothesis([], _IMPOSSIBLE, "limit")]
    return [
        [hypothesis for _, hypothesis in sorted(found, key=lambda entry: -entry[0])[: settings.n_best]] or nothing
        for found in ranked
    ]
