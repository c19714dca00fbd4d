"""Greedy and beam search. They choose what `generate` chooses, but a sentence leaves the batch when it is done."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_zeroshot.models.backbones.base import DecoderState

_BLOCK = 32
_IMPOSSIBLE = -1e9


@dataclass(frozen=True)
class Search:
    max_length: int  # of the decoder's whole sequence, its prompt included
    prompt_length: int
    end_ids: Sequence[int]
    beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    banned: Sequence[int] = ()
    forced_last: int | None = None
    renormalizes: bool = False
    language_contrast: float = 0.0


def search(continuations: Sequence[DecoderState], count: int, settings: Search) -> list[list[int]]:
    """The tokens after the prompt for each of `count` sources, ending in an end token unless they reached the limit.

    Continuations after the first are the same sources under wrong language tags, whose probabilities count against
    a word.
    """
    return (_greedy if settings.beams == 1 else _beam)(continuations, count, settings)


def _scores(continuations: Sequence[DecoderState], settings: Search, is_last: bool) -> Tensor:
    scores = continuations[0].logits()
    if len(continuations) > 1:
        scores = scores.softmax(1)
        for wrong in continuations[1:]:
            scores.sub_(wrong.logits().softmax(1), alpha=settings.language_contrast)
        scores.clamp_min_(1e-30).log_()
    elif settings.beams > 1 and not settings.renormalizes:
        scores = scores.log_softmax(1)
    if settings.banned:
        scores[:, list(settings.banned)] = _IMPOSSIBLE
    if is_last and settings.forced_last is not None:
        scores.fill_(_IMPOSSIBLE)[:, settings.forced_last] = 0
    return scores.log_softmax(1) if settings.beams > 1 and settings.renormalizes else scores


def top_of_rows(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` along each row. On a CPU it is much faster to find the best blocks first."""
    whole = scores.size(1) // _BLOCK * _BLOCK
    if scores.device.type != "cpu" or whole < 4 * count * _BLOCK:
        best = scores.topk(min(count, scores.size(1)))
        return best.values, best.indices
    blocks = scores[:, :whole].unflatten(1, (-1, _BLOCK)).amax(2).topk(count, sorted=False).indices
    rest = torch.arange(whole, scores.size(1)).expand(len(scores), -1)
    candidates = torch.cat([(blocks.unsqueeze(2) * _BLOCK + torch.arange(_BLOCK)).flatten(1), rest], 1)
    best = scores.gather(1, candidates).topk(count)
    return best.values, candidates.gather(1, best.indices)


def _greedy(continuations: Sequence[DecoderState], count: int, settings: Search) -> list[list[int]]:
    outputs: list[list[int]] = [[] for _ in range(count)]
    running, end_ids = outputs, set(settings.end_ids)
    for length in range(settings.prompt_length + 1, settings.max_length + 1):
        tokens = top_of_rows(_scores(continuations, settings, length == settings.max_length), 1)[1][:, 0]
        for output, token in zip(running, tokens.tolist(), strict=True):
            output.append(token)
        unfinished = [row for row, output in enumerate(running) if output[-1] not in end_ids]
        if not unfinished:
            break
        rows = None if len(unfinished) == len(running) else torch.tensor(unfinished, device=tokens.device)
        running = [running[row] for row in unfinished]
        for continuation in continuations:
            continuation.advance(tokens if rows is None else tokens[rows], rows, rows)
    return outputs


def _candidates(scores: Tensor, end_ids: Tensor, beams: int) -> tuple[Tensor, Tensor]:
    """Each row's best ways to end and its best ways to go on. No other word can matter."""
    endings = scores[:, end_ids].topk(min(beams, len(end_ids)))
    values, words = top_of_rows(scores.index_fill_(1, end_ids, -torch.inf), beams)
    return torch.cat([endings.values, values], 1), torch.cat([end_ids[endings.indices], words], 1)


def _beam(continuations: Sequence[DecoderState], count: int, settings: Search) -> list[list[int]]:
    beams = settings.beams
    outputs: list[list[int]] = [[] for _ in range(count)]
    for length in range(settings.prompt_length + 1, settings.max_length + 1):
        is_last = length == settings.max_length
        scores = _scores(continuations, settings, is_last)
        if length == settings.prompt_length + 1:
            end_ids = torch.tensor(sorted(set(settings.end_ids)), device=scores.device)
            sentences = torch.arange(count, device=scores.device)
            history = sentences.new_zeros((count, 0))
            running, finished = scores.new_zeros((count, 1)), scores.new_full((count, beams), _IMPOSSIBLE)

        values, words = _candidates(scores, end_ids, beams)
        totals, places = (values + running.view(-1, 1)).view(len(sentences), -1).sort(descending=True)
        tokens = words.view(len(sentences), -1).gather(1, places)
        first_rows = torch.arange(len(sentences), device=scores.device).unsqueeze(1) * running.size(1)
        parents = places // values.size(1) + first_rows

        # As in `generate`, a forced tag counts towards the length and the start token does not.
        penalty = (length - 1) ** settings.length_penalty
        ends = torch.isin(tokens, end_ids) | is_last
        ending = (totals / penalty).masked_fill(~ends | (totals <= _IMPOSSIBLE), _IMPOSSIBLE)[:, :beams]
        best, place = ending.max(1, keepdim=True)
        improved = (best[:, 0] > finished[:, 0]).nonzero()[:, 0]
        winners = torch.cat([history[parents.gather(1, place)[improved, 0]], tokens.gather(1, place)[improved]], 1)
        for sentence, winner in zip(sentences[improved].tolist(), winners.tolist(), strict=True):
            outputs[sentence] = winner
        finished = torch.cat([finished, ending], 1).topk(beams).values

        running, kept = totals.masked_fill(ends, _IMPOSSIBLE).topk(min(beams, totals.size(1)))
        if settings.early_stopping == "never" and settings.length_penalty > 0:
            penalty = (settings.max_length - 1) ** settings.length_penalty
        hopeful = running[:, 0] / penalty > finished[:, -1]
        if settings.early_stopping is True:
            hopeful &= finished[:, -1] == _IMPOSSIBLE
        remaining = hopeful.nonzero()[:, 0]
        if is_last or not len(remaining):
            break
        rows, tokens = parents.gather(1, kept)[remaining].flatten(), tokens.gather(1, kept)[remaining].view(-1, 1)
        for continuation in continuations:
            continuation.advance(tokens, rows, None if len(remaining) == len(sentences) else remaining)
        sentences, running, finished = sentences[remaining], running[remaining], finished[remaining]
        history = torch.cat([history[rows], tokens], 1)
    return outputs
