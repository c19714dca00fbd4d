"""Greedy and beam search. They choose what `generate` chooses, but a sentence leaves the batch when it is done.

The host waits for the device once for each token: it fetches the best candidates, and keeps the books itself.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hf_zeroshot.common.devices import to_device
from hf_zeroshot.decoding.hypotheses import EarlyStop, Hypothesis, Search, Stop
from hf_zeroshot.models.backbones import DecoderState

_IMPOSSIBLE = -1e9


def search(
    states: Sequence[DecoderState], early_stops: Sequence[EarlyStop | None], settings: Search, device: torch.device
) -> list[Hypothesis]:
    """Returns the best hypothesis for each source of a batch.

    Args:
        states: The decoder, ready for its first token. Any after the first hold the same sources under wrong language
            tags, and their probabilities count against a token.
        early_stops: For each source, the rule that stops its translation early, if any.
        settings: How to search.
        device: The decoder's.
    """
    if settings.max_length <= settings.prompt_length:
        return [settings.hypothesis([], 0.0) for _ in early_stops]
    return (_greedy if settings.beams == 1 else _beam)(_Decoder(states, settings, device), early_stops, settings)


class _Decoder:
    """Runs the decoder on its device, and speaks to the search in NumPy arrays."""

    def __init__(self, states: Sequence[DecoderState], settings: Search, device: torch.device) -> None:
        self._states, self._settings, self._device = states, settings, device
        self._banned, self._end_ids = self._sent(settings.banned), self._sent(sorted(settings.end_ids))

    def _sent(self, numbers: Sequence[int] | np.ndarray) -> Tensor:
        return to_device(torch.as_tensor(numbers, dtype=torch.long), self._device)

    def candidates(self, is_last: bool) -> tuple[np.ndarray, np.ndarray]:
        """Returns the log-probabilities and ids of each row's best token or, for beams, best ways to end and go on."""
        scores, beams = self._log_probabilities(is_last), self._settings.beams
        if beams == 1:
            values, tokens = scores.topk(1)
        else:
            endings = scores.index_select(1, self._end_ids).topk(min(beams, len(self._end_ids)))
            others = scores.index_fill_(1, self._end_ids, -torch.inf).topk(min(beams, scores.size(1)))
            values = torch.cat([endings.values, others.values], 1)
            tokens = torch.cat([self._end_ids[endings.indices], others.indices], 1)
        # One copy fetches both, and float32 holds any id exactly.
        fetched = torch.stack([values, tokens.to(values.dtype)]).cpu().numpy()
        return fetched[0], fetched[1].astype(np.int64)

    def _log_probabilities(self, is_last: bool) -> Tensor:
        settings, scores = self._settings, self._states[0].logits()
        if len(self._states) > 1:
            scores = scores.softmax(1)
            for wrong in self._states[1:]:
                scores.sub_(wrong.logits().softmax(1), alpha=settings.language_contrast)
            scores.clamp_min_(1e-30).log_()
        elif not settings.renormalizes:
            torch.log_softmax(scores, 1, out=scores)
        if settings.banned:
            scores.index_fill_(1, self._banned, _IMPOSSIBLE)
        if is_last and settings.forced_last is not None:
            scores.fill_(_IMPOSSIBLE)[:, settings.forced_last].fill_(0)
        return torch.log_softmax(scores, 1, out=scores) if settings.renormalizes else scores

    def advance(self, tokens: np.ndarray, rows: np.ndarray | None, sources: np.ndarray | None) -> None:
        """Appends the tokens to the given rows, as `DecoderState.advance` does."""
        sent_rows, sent_sources = (None if numbers is None else self._sent(numbers) for numbers in (rows, sources))
        for state in self._states:
            state.advance(self._sent(tokens), sent_rows, sent_sources)


def _greedy(decoder: _Decoder, early_stops: Sequence[EarlyStop | None], settings: Search) -> list[Hypothesis]:
    running = list(range(len(early_stops)))
    outputs: list[list[int]] = [[] for _ in running]
    totals = [0.0 for _ in running]
    reasons: list[Stop | None] = [None for _ in running]
    for length in range(settings.prompt_length + 1, settings.max_length + 1):
        values, tokens = decoder.candidates(length == settings.max_length)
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
        rows = None if len(unfinished) == len(running) else np.array(unfinished)
        running = [running[row] for row in unfinished]
        decoder.advance(tokens[unfinished], rows, rows)
    return list(map(settings.hypothesis, outputs, totals, reasons))


def _beam(decoder: _Decoder, early_stops: Sequence[EarlyStop | None], settings: Search) -> list[Hypothesis]:
    beams, count = settings.beams, len(early_stops)
    # A model that gives NaN finishes nothing.
    best = [Hypothesis([], _IMPOSSIBLE, "limit")] * count
    sentences = np.arange(count)
    history: np.ndarray = np.zeros((count, 0), np.int64)
    # Each sentence's scores, the best first: the totals of its beams, and the penalised ones of those that ended.
    running, finished = np.zeros((count, 1), np.float32), np.full((count, beams), _IMPOSSIBLE, np.float32)
    for length in range(settings.prompt_length + 1, settings.max_length + 1):
        is_last = length == settings.max_length
        values, tokens = decoder.candidates(is_last)
        totals = (values + running.reshape(-1, 1)).reshape(len(sentences), -1)
        order, each = np.argsort(-totals, kind="stable"), np.arange(len(sentences))[:, None]
        totals, tokens = totals[each, order], tokens.reshape(len(sentences), -1)[each, order]
        parents = order // values.shape[1] + each * running.shape[1]

        # As in `generate`, a forced tag counts towards the length and the start token does not.
        penalty = (length - 1) ** settings.length_penalty
        ends = np.isin(tokens, list(settings.end_ids)) | is_last
        ending = np.where(ends & (totals > _IMPOSSIBLE), totals / penalty, _IMPOSSIBLE)[:, :beams]
        for row in np.flatnonzero(ending.max(1) > finished[:, 0]).tolist():
            winner = row, ending[row].argmax()
            ids = [*history[parents[winner]].tolist(), int(tokens[winner])]
            best[sentences[row]] = settings.hypothesis(ids, float(totals[winner]))
        finished = -np.sort(-np.concatenate([finished, ending], 1))[:, :beams]

        totals = np.where(ends, _IMPOSSIBLE, totals)
        kept = np.argsort(-totals, kind="stable")[:, :beams]
        running, rows, tokens = totals[each, kept], parents[each, kept], tokens[each, kept][..., None]
        history = np.concatenate([history[rows], tokens], 2)
        if settings.early_stopping == "never" and settings.length_penalty > 0:
            penalty = (settings.max_length - 1) ** settings.length_penalty
        hopeful = running[:, 0] / penalty > finished[:, -1]
        if settings.early_stopping is True:
            hopeful &= finished[:, -1] == _IMPOSSIBLE
        if not is_last and early_stops[0] and early_stops[0].is_due(history.shape[2]):
            for row, (index, ids) in enumerate(zip(sentences.tolist(), history[:, 0].tolist(), strict=True)):
                if (early_stop := early_stops[index]) and (reason := early_stop.reason(ids)):
                    hopeful[row] = False
                    # The leading beam has gone astray, so it ranks below any hypothesis that has ended.
                    if finished[row, 0] == _IMPOSSIBLE:
                        best[index] = settings.hypothesis(ids, float(running[row, 0]), reason)
        remaining = np.flatnonzero(hopeful)
        if is_last or not len(remaining):
            break
        decoder.advance(tokens[remaining], rows[remaining].ravel(), None if hopeful.all() else remaining)
        sentences, running, finished = sentences[remaining], running[remaining], finished[remaining]
        history = history[remaining].reshape(-1, history.shape[2])
    return best
