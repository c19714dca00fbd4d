"""Beam search, which with one beam is greedy. It chooses what `generate` does, but a sentence leaves when it is done.

The host waits for the device once for each token: it fetches the best candidates, and keeps the books itself.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hf_zeroshot.common.devices import to_device
from hf_zeroshot.decoding.hypotheses import Hypothesis, Request, Search, forbidden_sequences
from hf_zeroshot.models.backbones import DecoderState

_IMPOSSIBLE = -1e9


class Decoder:
    """Runs the decoder on its device, and speaks to the search in NumPy arrays.

    Any state after the first holds the same sources under a wrong language tag, and counts against a token.
    """

    def __init__(self, states: Sequence[DecoderState], search: Search, device: torch.device) -> None:
        self._states, self._search, self._device = states, search, device
        self._banned = self._sent([token for (token,) in forbidden_sequences(search.config)])
        self._end_ids = self._sent(search.end_ids)

    def _sent(self, numbers: Sequence[int] | np.ndarray) -> Tensor:
        return to_device(torch.as_tensor(numbers, dtype=torch.long), self._device)

    def candidates(self, is_last: bool) -> tuple[np.ndarray, np.ndarray]:
        """Returns the log-probabilities and ids of each row's best ways to end, and of its best ways to go on."""
        scores, beams = self._log_probabilities(is_last), self._search.config.num_beams
        endings = scores.index_select(1, self._end_ids).topk(min(beams, len(self._end_ids)))
        others = scores.index_fill_(1, self._end_ids, -torch.inf).topk(min(beams, scores.size(1)))
        values = torch.cat([endings.values, others.values], 1)
        tokens = torch.cat([self._end_ids[endings.indices], others.indices], 1)
        # One copy fetches both, and float32 holds any id exactly.
        fetched = torch.stack([values, tokens.to(values.dtype)]).cpu().numpy()
        return fetched[0], fetched[1].astype(np.int64)

    def _log_probabilities(self, is_last: bool) -> Tensor:
        config, scores = self._search.config, self._states[0].logits()
        if len(self._states) > 1:
            scores = scores.softmax(1)
            for wrong in self._states[1:]:
                scores.sub_(wrong.logits().softmax(1), alpha=config.language_contrast)
            scores.clamp_min_(1e-30).log_()
        elif not config.renormalize_logits:
            torch.log_softmax(scores, 1, out=scores)
        scores.index_fill_(1, self._banned, _IMPOSSIBLE)
        if is_last and self._search.forced_last:
            scores.fill_(_IMPOSSIBLE)[:, self._search.forced_last[0]].fill_(0)
        return torch.log_softmax(scores, 1, out=scores) if config.renormalize_logits else scores

    def advance(self, tokens: np.ndarray, rows: np.ndarray, sources: np.ndarray | None) -> None:
        """Appends the tokens to the given rows, as `DecoderState.advance` does."""
        stays_in_place = sources is None and self._search.config.num_beams == 1
        sent_rows = None if stays_in_place else self._sent(rows)
        for state in self._states:
            state.advance(self._sent(tokens), sent_rows, None if sources is None else self._sent(sources))


def beam_search(decoder: Decoder, requests: Sequence[Request], search: Search) -> list[Hypothesis]:
    """Returns the best hypothesis for each request of a batch."""
    config, count = search.config, len(requests)
    beams, early_stopping = config.num_beams, config.early_stopping if config.num_beams > 1 else True
    # A model that gives NaN finishes nothing.
    best = [Hypothesis([], _IMPOSSIBLE, "limit")] * count
    sentences = np.arange(count)
    history: np.ndarray = np.zeros((count, 0), np.int64)
    # Each sentence's scores, the best first: the totals of its beams, and the penalised ones of those that ended.
    running, finished = np.zeros((count, 1), np.float32), np.full((count, beams), _IMPOSSIBLE, np.float32)
    for length in range(len(search.prompt) + 1, search.max_length + 1):
        is_last = length == search.max_length
        values, tokens = decoder.candidates(is_last)
        totals = (values + running.reshape(-1, 1)).reshape(len(sentences), -1)
        order, each = np.argsort(-totals, kind="stable"), np.arange(len(sentences))[:, None]
        totals, tokens = totals[each, order], tokens.reshape(len(sentences), -1)[each, order]
        parents = order // values.shape[1] + each * running.shape[1]

        # As in `generate`, a forced tag counts towards the length and the start token does not.
        penalty = (length - 1) ** config.length_penalty
        ends = np.isin(tokens, search.end_ids) | is_last
        ending = np.where(ends & (totals > _IMPOSSIBLE), totals / penalty, _IMPOSSIBLE)[:, :beams]
        for row in np.flatnonzero(ending.max(1) > finished[:, 0]).tolist():
            winner = row, ending[row].argmax()
            ids = [*history[parents[winner]].tolist(), int(tokens[winner])]
            best[sentences[row]] = search.hypothesis(ids, float(totals[winner]))
        finished = -np.sort(-np.concatenate([finished, ending], 1))[:, :beams]

        totals = np.where(ends, _IMPOSSIBLE, totals)
        kept = np.argsort(-totals, kind="stable")[:, :beams]
        running, rows, tokens = totals[each, kept], parents[each, kept], tokens[each, kept][..., None]
        history = np.concatenate([history[rows], tokens], 2)
        if early_stopping == "never" and config.length_penalty > 0:
            penalty = (search.max_length - 1) ** config.length_penalty
        hopeful = running[:, 0] / penalty > finished[:, -1]
        if early_stopping is True:
            hopeful &= finished[:, -1] == _IMPOSSIBLE
        if not is_last and requests[0].is_due(history.shape[2]):
            for row, (index, ids) in enumerate(zip(sentences.tolist(), history[:, 0].tolist(), strict=True)):
                if reason := requests[index].stop_reason(ids):
                    hopeful[row] = False
                    # The leading beam has gone astray, so it ranks below any hypothesis that has ended.
                    if finished[row, 0] == _IMPOSSIBLE:
                        best[index] = search.hypothesis(ids, float(running[row, 0]), reason)
        remaining = np.flatnonzero(hopeful)
        if is_last or not len(remaining):
            break
        decoder.advance(tokens[remaining], rows[remaining].ravel(), None if hopeful.all() else remaining)
        sentences, running, finished = sentences[remaining], running[remaining], finished[remaining]
        history = history[remaining].reshape(-1, history.shape[2])
    return best
