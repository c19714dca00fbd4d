"""Greedy and beam search. They choose what `generate` chooses, but a sentence leaves the batch when it is done."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_zeroshot.models.head import OutputHead
from hf_zeroshot.models.padding import pad_rows

_BLOCK = 32
_IMPOSSIBLE = -1e9


@dataclass(frozen=True)
class Search:
    max_length: int  # of the decoder's whole sequence, its prompt included
    beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool = False
    banned: tuple[int, ...] = ()
    forces_eos: bool = False
    language_contrast: float = 0.0


class Reader:
    """The decoder's state for a batch of sources under one prompt."""

    def __init__(self, model: Any, sources: Sequence[Sequence[int]], prompt: Sequence[int], pad_id: int) -> None:
        ids, self._mask = (part.to(model.device) for part in pad_rows(sources, pad_id))
        self._states = model.get_encoder()(input_ids=ids, attention_mask=self._mask)[0]
        self._decoder = model.get_decoder()
        self._head = OutputHead(model)
        self._cache: Any = None
        self.prompt_length = len(prompt)
        self.tokens = torch.tensor(prompt, device=model.device).expand(len(sources), -1)

    def logits(self) -> Tensor:
        output = self._decoder(
            input_ids=self.tokens,
            encoder_hidden_states=self._states,
            encoder_attention_mask=self._mask,
            cache=self._cache,
            use_cache=True,
        )
        self._cache = output.cache
        return self._head(output[0][:, -1]).float()

    def advance(self, tokens: Tensor, rows: Tensor | None, same_sources: bool) -> None:
        """Go on from the given rows, or from all. Beams of one source share what the encoder gave."""
        self.tokens = tokens.reshape(-1, 1)
        if rows is None:
            return
        self._cache.self_attention_cache.reorder_cache(rows)
        if not same_sources:
            self._cache.cross_attention_cache.reorder_cache(rows)
            # From now on the cache stands in for the states, of which only the shape is read.
            self._states = self._states[:1].expand(len(rows), -1, -1)
            self._mask = self._mask[rows]


def search(readers: Sequence[Reader], settings: Search, eos_id: int) -> list[list[int]]:
    """Each source's tokens after the prompt, ending in `eos_id` unless they reached the limit.

    Readers after the first are the same sources under wrong language tags, whose probabilities count against a word.
    """
    return (_greedy if settings.beams == 1 else _beam)(readers, settings, eos_id)


def _scores(readers: Sequence[Reader], settings: Search, is_last: bool, eos_id: int) -> Tensor:
    scores = readers[0].logits()
    if len(readers) > 1:
        scores = scores.softmax(1)
        for reader in readers[1:]:
            scores.sub_(reader.logits().softmax(1), alpha=settings.language_contrast)
        scores.clamp_min_(1e-30).log_()
    elif settings.beams > 1:
        scores = scores.log_softmax(1)
    if settings.banned:
        scores[:, list(settings.banned)] = _IMPOSSIBLE
    if is_last and settings.forces_eos:
        scores.fill_(_IMPOSSIBLE)[:, eos_id] = 0
    return scores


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


def _greedy(readers: Sequence[Reader], settings: Search, eos_id: int) -> list[list[int]]:
    outputs: list[list[int]] = [[] for _ in readers[0].tokens]
    running = outputs
    for length in range(readers[0].prompt_length + 1, settings.max_length + 1):
        tokens = top_of_rows(_scores(readers, settings, length == settings.max_length, eos_id), 1)[1][:, 0]
        for output, token in zip(running, tokens.tolist(), strict=True):
            output.append(token)
        running = [output for output in running if output[-1] != eos_id]
        if not running:
            break
        rows = None if len(running) == len(tokens) else (tokens != eos_id).nonzero()[:, 0]
        for reader in readers:
            reader.advance(tokens if rows is None else tokens[rows], rows, same_sources=False)
    return outputs


def _beam(readers: Sequence[Reader], settings: Search, eos_id: int) -> list[list[int]]:
    beams, count, device = settings.beams, len(readers[0].tokens), readers[0].tokens.device
    outputs: list[list[int]] = [[] for _ in range(count)]
    sentences = torch.arange(count, device=device)
    history = torch.zeros((count, 0), dtype=torch.long, device=device)
    running = torch.zeros((count, 1), device=device)
    finished = torch.full((count, beams), _IMPOSSIBLE, device=device)

    for length in range(readers[0].prompt_length + 1, settings.max_length + 1):
        is_last = length == settings.max_length
        # A beam can end in one way only, so one word more than there are beams is enough.
        values, words = top_of_rows(_scores(readers, settings, is_last, eos_id), beams + 1)
        totals = (values + running.view(-1, 1)).view(len(sentences), -1)
        totals, places = totals.topk(min(2 * beams, totals.size(1)))
        tokens = words.view(len(sentences), -1).gather(1, places)
        parents = places // values.size(1) + torch.arange(len(sentences), device=device).unsqueeze(1) * running.size(1)

        # As in `generate`, a forced tag counts towards the length and the start token does not.
        penalty = (length - 1) ** settings.length_penalty
        ends = (tokens == eos_id) | is_last
        ending = (totals / penalty).masked_fill(~ends, _IMPOSSIBLE)[:, :beams]
        best, place = ending.max(1, keepdim=True)
        improved = (best[:, 0] > finished[:, 0]).nonzero()[:, 0]
        winners = torch.cat([history[parents.gather(1, place)[improved, 0]], tokens.gather(1, place)[improved]], 1)
        for sentence, winner in zip(sentences[improved].tolist(), winners.tolist(), strict=True):
            outputs[sentence] = winner
        finished = torch.cat([finished, ending], 1).topk(beams).values

        running, kept = totals.masked_fill(ends, _IMPOSSIBLE).topk(min(beams, totals.size(1)))
        hopeful = running[:, 0] / penalty > finished[:, -1]
        if settings.early_stopping:
            hopeful &= finished[:, -1] == _IMPOSSIBLE
        if is_last or not hopeful.any():
            break
        rows, tokens = parents.gather(1, kept)[hopeful].flatten(), tokens.gather(1, kept)[hopeful].view(-1, 1)
        same_sources = len(rows) == len(history) and bool(hopeful.all())
        sentences, running, finished = sentences[hopeful], running[hopeful], finished[hopeful]
        history = torch.cat([history[rows], tokens], 1)
        for reader in readers:
            reader.advance(tokens, rows, same_sources)
    return outputs
