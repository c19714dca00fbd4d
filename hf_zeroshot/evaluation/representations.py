"""How far the model has merged the languages: a map, and two numbers that do without it."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hf_zeroshot.common.changes import evaluating
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.evaluation.records import Representations
from hf_zeroshot.losses.paper import state_movers_distance
from hf_zeroshot.models.backbones import backbone_of
from hf_zeroshot.models.batch import pad_rows

_BATCH_ROWS = 32
# Exact transport is solved for at most this many pairs of translations, spread over the pairs of languages.
_DISTANCE_PAIRS = 1200


@torch.no_grad()
def analyse_representations(
    engine: ModelEngine, meanings: Sequence[dict[str, str]], target: str
) -> Representations | None:
    """Encodes the same sentences in each language, and measures how close their states are.

    An encoder that is told a target gets the same `target` for every sentence, so that only the text differs.
    """
    languages = sorted({language for meaning in meanings for language in meaning})
    with evaluating(engine.model):
        states = {language: _encode(engine, meanings, language, target) for language in languages}
    pooled = {language: {n: rows.mean(0) for n, rows in encoded.items()} for language, encoded in states.items()}
    pairs = [
        (a, b, shared)
        for a, b in combinations(languages, 2)
        if len(shared := sorted(states[a].keys() & states[b].keys())) > 1
    ]
    if not pairs:
        return None
    found, related, unrelated = [], [], []
    for a, b, shared in pairs:
        vectors_a, vectors_b = (functional.normalize(torch.stack([pooled[side][n] for n in shared])) for side in (a, b))
        similarity = vectors_a @ vectors_b.T
        found += [float((similarity.argmax(axis) == torch.arange(len(shared))).float().mean()) for axis in (0, 1)]
        sample = shared[: max(2, _DISTANCE_PAIRS // len(pairs))]
        for same, other in zip(sample, np.roll(sample, len(sample) // 2).tolist(), strict=True):
            related.append(_distance(states[a][same], states[b][same]))
            unrelated.append(_distance(states[a][same], states[b][other]))
    return Representations(
        sentences=len(meanings),
        nearest_neighbour=100 * float(np.mean(found)),
        relative_distance=sum(related) / sum(unrelated) if sum(unrelated) else None,
        map=_map(pooled),
    )


def _encode(engine: ModelEngine, meanings: Sequence[dict[str, str]], language: str, target: str) -> dict[int, Tensor]:
    family, model = engine.family, engine.model
    numbers = [number for number, meaning in enumerate(meanings) if language in meaning]
    sentences = family.text_tokenizer.sentences([meanings[number][language] for number in numbers], language)
    rows = [family.template.encoder_input(sentence, target)[: family.max_positions] for sentence in sentences]
    states = []
    for start in range(0, len(rows), _BATCH_ROWS):
        ids, mask = pad_rows(rows[start : start + _BATCH_ROWS], family.pad_id)
        reading = backbone_of(model, family=family).read(ids.to(model.device), mask.to(model.device))
        states += [row[real] for row, real in zip(reading.states.float().cpu(), reading.mask.cpu(), strict=True)]
    return dict(zip(numbers, states, strict=True))


def _distance(x: Tensor, y: Tensor) -> float:
    return float(state_movers_distance(x[None], y[None], torch.ones(1, len(x)), torch.ones(1, len(y)), "exact"))


def _map(pooled: dict[str, dict[int, Tensor]]) -> dict[str, list[list[float]]]:
    from sklearn.manifold import TSNE

    vectors = torch.stack([vector for by_sentence in pooled.values() for vector in by_sentence.values()]).numpy()
    tsne = TSNE(perplexity=min(30, (len(vectors) - 1) / 3), max_iter=500, random_state=0)
    points = iter(tsne.fit_transform(vectors).astype(float).round(2).tolist())
    return {language: [next(points) for _ in by_sentence] for language, by_sentence in pooled.items()}
