"""The kinds of synthetic pair, one class each. The pool, the loss and the time estimate name none of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from hf_zeroshot.data.corpus import Corpus
from hf_zeroshot.languages.directions import Direction
from hf_zeroshot.models.language_tags import NO_TAG
from hf_zeroshot.models.text_tokenizer import Example, Sentence
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.synthetic.marks import marked_directions, marked_pairs
from hf_zeroshot.synthetic.noise import damaged
from hf_zeroshot.synthetic.pairs import EncodedPair, Sample, SyntheticPair, encode
from hf_zeroshot.synthetic.routes import Route, retention_routes, route_to, zero_shot_directions

# Reading a language fades more slowly than writing it, so only one retained sentence in this many is also a source.
_READ_BACK = 3
# Marks are learnt as soon as they join: in this fraction of the steps that are left, and in at most so many.
_INTENSIVE_FRACTION, _MOST_INTENSIVE_STEPS = 0.25, 200


@dataclass(frozen=True)
class Round:
    """What a kind makes one round's rows from.

    Attributes:
        corpus: The real pairs.
        number: The round's, counted from 0.
        rows: About how many rows the round trains on.
        seed: The run's.
        samples: What was generated along the kind's routes, and passed selection.
    """

    corpus: Corpus
    number: int
    rows: int
    seed: int
    samples: Sequence[Sample]


@dataclass(frozen=True)
class Kind:
    """A way to make training pairs. A subclass overrides `routes` and `pairs`, or else `rows` if it generates nothing.

    Attributes:
        ratio: Batches of this kind for each real batch.
        start_step: When they join.
        soft_target_weight: How much of each target is the teacher's distribution.
    """

    # Both are stored in checkpoints, so they never change. The kinds of one pool share what is generated for them.
    name: ClassVar[str]
    pool: ClassVar[str] = "synthetic"
    generates: ClassVar[bool] = True
    # Whether the model as it was before training generates and teaches, in place of the run's teacher.
    uses_starting_model: ClassVar[bool] = False

    ratio: float
    start_step: int = 0
    soft_target_weight: float = 0.0

    def batches_in(self, start: int, end: int, max_steps: int) -> float:
        """Counts this kind's batches between two steps of a run, for each real batch of a step."""
        return self.ratio * max(0, end - max(start, self.start_step))

    def routes(self, corpus: Corpus) -> list[Route]:
        """Plans what to generate, and raises a `UsageError` if this kind is impossible."""
        return []

    def pairs(self, samples: Sequence[Sample]) -> list[SyntheticPair]:
        raise NotImplementedError

    def rows(self, material: Round) -> list[EncodedPair]:
        return [encode(pair, material.corpus.family) for pair in self.pairs(material.samples)]


@dataclass(frozen=True)
class _ZeroShotKind(Kind):
    """A kind that teaches `directions`, by default every untrained one."""

    directions: Sequence[Sequence[str]] | None = None

    def routes(self, corpus: Corpus) -> list[Route]:
        # Joined pairs are usually too few to train a direction by themselves.
        trained = [direction for direction in corpus.directions if direction not in corpus.family.metadata.joined]
        wanted = zero_shot_directions(trained, corpus.family, self.directions)
        if routes := [route for direction in wanted if (route := self._route(direction, trained))]:
            return routes
        raise UsageError(
            f"{self.name}_ratio is set, but there is no untrained direction that it could make pairs for. "
            "Train on three or more languages, or set zero_shot_directions, or set the ratio to 0."
        )

    def _route(self, direction: Direction, trained: Sequence[Direction]) -> Route | None:
        raise NotImplementedError


@dataclass(frozen=True)
class BackTranslation(_ZeroShotKind):
    """Pairs a generated source with a real target (Zhang et al., 2020)."""

    name: ClassVar[str] = "back_translation"
    from_target: bool = False

    def _route(self, direction: Direction, trained: Sequence[Direction]) -> Route | None:
        return route_to(direction[1], direction[0], trained, self.from_target)

    def pairs(self, samples: Sequence[Sample]) -> list[SyntheticPair]:
        return [SyntheticPair(sample.generated, sample.real, teacher_source=sample.pivot) for sample in samples]


@dataclass(frozen=True)
class Distillation(_ZeroShotKind):
    """Pairs a real source with a generated target."""

    name: ClassVar[str] = "distillation"

    def _route(self, direction: Direction, trained: Sequence[Direction]) -> Route | None:
        return route_to(*direction, trained)

    def pairs(self, samples: Sequence[Sample]) -> list[SyntheticPair]:
        return [SyntheticPair(sample.real, sample.generated, teacher_source=sample.origin) for sample in samples]


@dataclass(frozen=True)
class Retention(Kind):
    """Keeps `languages` by training on the starting checkpoint's own translations into them."""

    name: ClassVar[str] = "retention"
    pool: ClassVar[str] = "retention"
    uses_starting_model: ClassVar[bool] = True
    languages: Sequence[str] = ()

    def routes(self, corpus: Corpus) -> list[Route]:
        return retention_routes(corpus.directions, corpus.family, self.languages)

    def pairs(self, samples: Sequence[Sample]) -> list[SyntheticPair]:
        written = [SyntheticPair(sample.real, sample.generated, teacher_source=sample.origin) for sample in samples]
        return written + [SyntheticPair(sample.generated, sample.real) for sample in samples[::_READ_BACK]]


@dataclass(frozen=True)
class FormalityMarks(Kind):
    """Puts a mark before the source of real pairs, so that the model learns to write the form of address asked for.

    It starts with a marked batch for each real one, so that the teacher obeys marks before it generates any pair.

    Attributes:
        first_marked_step: Where that start is. It is not 0 in a run that continues one without marks.
    """

    name: ClassVar[str] = "formality"
    pool: ClassVar[str] = "formality"
    generates: ClassVar[bool] = False
    first_marked_step: int = 0

    def batches_in(self, start: int, end: int, max_steps: int) -> float:
        intensive_steps = min(int(_INTENSIVE_FRACTION * (max_steps - self.first_marked_step)), _MOST_INTENSIVE_STEPS)
        extra = max(0, 1 - self.ratio) * max(0, min(end, self.first_marked_step + intensive_steps) - start)
        return super().batches_in(start, end, max_steps) + extra

    def rows(self, material: Round) -> list[EncodedPair]:
        corpus, directions = material.corpus, marked_directions(material.corpus)
        return [
            encode(pair, corpus.family)
            for direction in directions
            for pair in marked_pairs(
                corpus, direction, math.ceil(material.rows / len(directions)), material.number, material.seed
            )
        ]


@dataclass(frozen=True)
class Denoising(Kind):
    """Rebuilds a sentence from a damaged copy of it (Wang et al., 2021). The damage is done to its ids."""

    name: ClassVar[str] = "denoising"
    generates: ClassVar[bool] = False

    def rows(self, material: Round) -> list[EncodedPair]:
        corpus, family, tokenizer = material.corpus, material.corpus.family, material.corpus.family.tokenizer
        parts = [p for p in (*corpus.pairs, *corpus.monolingual) if family.languages.tag(p.direction[1]) != NO_TAG]
        languages = list(dict.fromkeys(part.direction[1] for part in parts))
        count = math.ceil(material.rows / len(languages))
        random = np.random.default_rng([material.seed, material.number])
        masks = (tokenizer.mask_token_id if tokenizer.mask_token else None, tokenizer.unk_token_id, family.pad_id)
        mask_id = next(mask for mask in masks if mask is not None)
        rows = []
        for language in languages:
            in_language = [part for part in parts if part.direction[1] == language]
            for example in corpus.draw(in_language, material.number * count, count, material.seed):
                ids = damaged(example.y.as_source, mask_id, random)
                rows.append(EncodedPair(Example(Sentence(language, ids, ids), example.y)))
        return rows
