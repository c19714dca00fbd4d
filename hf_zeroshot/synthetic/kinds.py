"""Defines the kinds of synthetic pair, one class each, and the routes that they are generated on."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import cycle, pairwise
from typing import ClassVar

import numpy as np

from hf_zeroshot.common.directions import Direction, languages_of, pivot_language, pivot_route, untrained_directions
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.data.cleaning import TextPair
from hf_zeroshot.data.corpus import Corpus
from hf_zeroshot.data.pairs import Pairs
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.languages import NO_TAG
from hf_zeroshot.models.tokenizer import Example, Sentence
from hf_zeroshot.text.address import FORMALITIES, Formality, form_in_translation, has_address_rule, with_mark

# A synthetic pair as text, and as the ids that are trained on.


@dataclass(frozen=True)
class Segment:
    """A piece of text and its language."""

    language: str
    text: str

    def marked(self, formality: Formality | None, target_language: str) -> "Segment":
        """Returns it as a source that asks for a form of address."""
        return Segment(self.language, with_mark(self.text, formality, target_language))


@dataclass(frozen=True)
class Sample:
    """A real pair, and a translation of it into a third language.

    Attributes:
        real: The side that the generated sentence is paired with.
        pivot: The real pair's other side, usually the English.
        origin: What the generator read. That is `pivot`, unless the route has several hops or starts from `real`.
        generated: What the generator wrote.
        formality: The form of address that `real` shows.
    """

    real: Segment
    pivot: Segment
    origin: Segment
    generated: Segment
    formality: Formality | None = None


@dataclass(frozen=True)
class SyntheticPair:
    """A pair to train on. For soft targets, the teacher reads `teacher_source` in place of the source."""

    source: Segment
    target: Segment
    teacher_source: Segment | None = None


@dataclass(frozen=True)
class EncodedPair:
    """A `SyntheticPair` in the student's ids."""

    example: Example
    teacher_source: Sentence | None = None


def encode(pair: SyntheticPair, family: Family) -> EncodedPair:
    """Turns a pair into ids as a real one is, masks included."""

    def with_target(source: Segment) -> Example:
        direction = source.language, pair.target.language
        return family.text_tokenizer.encode_pair(source.text, pair.target.text, direction)

    example = with_target(pair.source)
    if pair.teacher_source is None:
        return EncodedPair(example)
    teachers = with_target(pair.teacher_source)
    # Masks are numbered in the source's order, so the teacher could expect other numbers in the target.
    return EncodedPair(example, teachers.x if teachers.y == example.y else None)


# Plans which real pairs are translated into which third language, and through which languages.


@dataclass(frozen=True)
class Route:
    """Takes real pairs of `real` and `pivot`, and translates one side along `languages` into the last of them."""

    real: str
    pivot: str
    languages: tuple[str, ...]

    @property
    def hops(self) -> list[Direction]:
        return list(pairwise(self.languages))


def zero_shot_directions(
    trained: Sequence[Direction], family: Family, chosen: Sequence[Sequence[str]] | None
) -> list[Direction]:
    """Lists the directions to make pairs for: those chosen, or else every untrained one that the model has tags for."""
    tags = family.languages
    wanted = untrained_directions(trained) if chosen is None else [(tags.code(s), tags.code(t)) for s, t in chosen]
    return [pair for pair in wanted if pair not in trained and all(tags.tag(side) != NO_TAG for side in pair)]


def route_to(real: str, generated: str, trained: Sequence[Direction], from_real: bool = False) -> Route | None:
    """Finds the shortest chain of trained directions into `generated` from a language that is paired with `real`."""
    pivots = [other for pair in trained if real in pair for other in pair if other not in (real, generated)]
    if not pivots:
        return None
    if from_real:
        return Route(real, pivots[0], (real, generated))
    # Without a trained chain, as into a language that only the checkpoint knows, go directly.
    chains = [(pivot, *(pivot_route((pivot, generated), trained) or ()), generated) for pivot in pivots]
    chain = min(chains, key=lambda chain: (len(chain) == 2 and chain not in trained, len(chain)))
    return Route(real, chain[0], chain)


def retention_routes(trained: Sequence[Direction], family: Family, retained: Sequence[str]) -> list[Route]:
    """Plans to translate the pivot language's real sentences into each retained language."""
    for language in retained:
        if not family.languages.can_write(language):
            raise UsageError(f"retain has '{language}', which the starting checkpoint can't write. Correct the code.")
        if family.languages.code(language) in languages_of(trained):
            raise UsageError(f"retain has '{language}', which the training data has too. Remove it from retain.")
    real = pivot_language(trained)
    assert real is not None
    other = next(side for pair in trained if real in pair for side in pair if side != real)
    return [Route(real, other, (real, language)) for language in dict.fromkeys(retained)]


# Makes damaged copies of sentences, for denoising.

DELETED = 0.1
MASKED = 0.2
SHUFFLE_WINDOW = 3


def damaged(ids: list[int], mask_id: int, generator: np.random.Generator) -> list[int]:
    """Moves tokens by a few places, deletes some and masks some. A run of masks becomes one."""
    order = np.argsort(np.arange(len(ids)) + generator.uniform(0, SHUFFLE_WINDOW, len(ids)))
    kept: list[int] = []
    for position, draw in zip(order.tolist(), generator.random(len(ids)).tolist(), strict=True):
        token = mask_id if draw < DELETED + MASKED else ids[position]
        if draw >= DELETED and not (token == mask_id and kept[-1:] == [mask_id]):
            kept.append(token)
    return kept or [mask_id]


# Finds the real pairs that teach a model to obey a mark for the form of address.

# A direction is marked if this many of the rows first looked at show each form.
_FEWEST_OF_A_FORM, _ROWS_LOOKED_AT = 10, 5000
# Formal address is in about one sentence in twenty, so that many rows are searched for each one that is wanted.
_ROWS_SEARCHED = 20
# Users mark every sentence of a text, so the model must also meet marks on sentences that address nobody.
_NEUTRAL_FRACTION = 0.2


@lru_cache(maxsize=1)
def marked_directions(corpus: Corpus) -> list[Direction]:
    """Lists the trained directions whose targets show both forms, from a language that has no rule to show them."""
    return [
        (source, target)
        for source, target in corpus.directions
        if has_address_rule(target) and not has_address_rule(source)
        for found in [_by_form(corpus, (source, target), 0, _ROWS_LOOKED_AT, seed=0)]
        if all(len(found[form]) >= _FEWEST_OF_A_FORM for form in FORMALITIES)
    ]


def marked_pairs(corpus: Corpus, direction: Direction, count: int, number: int, seed: int) -> list[SyntheticPair]:
    """Draws up to `count` marked pairs for round `number`, evenly of both forms if the rarer one has enough."""
    found = _by_form(corpus, direction, number * count * _ROWS_SEARCHED, count * _ROWS_SEARCHED, seed)
    each = math.ceil(count * (1 - _NEUTRAL_FRACTION) / len(FORMALITIES))
    marked = [(pair, form) for form in FORMALITIES for pair in found[form][:each]]
    marked += zip(found[None][: round(count * _NEUTRAL_FRACTION)], cycle(FORMALITIES))
    source, target = direction
    return [
        SyntheticPair(Segment(source, p.source).marked(form, target), Segment(target, p.target)) for p, form in marked
    ]


def _by_form(
    corpus: Corpus, direction: Direction, start: int, count: int, seed: int
) -> dict[Formality | None, list[TextPair]]:
    parts = [part for part in corpus.pairs if part.direction == direction]
    found: dict[Formality | None, list[TextPair]] = {form: [] for form in (*FORMALITIES, None)}
    for pair in corpus.draw_text(parts, start, min(count, sum(len(part.rows) for part in parts)), seed):
        found[form_in_translation(pair.target, direction[1], pair.source)].append(pair)
    return found


# The kinds of synthetic pair, one class each. The pool, the loss and the time estimate name none of them.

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
class Autoencoding(Kind):
    """Makes each sentence its own target, so that the decoder learns to write from states that are not the pivot's."""

    name: ClassVar[str] = "autoencoding"
    pool: ClassVar[str] = "autoencoding"
    generates: ClassVar[bool] = False

    def parts(self, corpus: Corpus) -> list[Pairs]:
        """Lists the parts of the corpus whose targets are used."""
        pivot = pivot_language(corpus.directions)
        return [*(part for part in corpus.pairs if part.direction[1] != pivot), *corpus.monolingual]

    def routes(self, corpus: Corpus) -> list[Route]:
        if not self._by_language(corpus):
            raise UsageError(
                f"{self.name}_ratio is set, but the model is trained to write no language that it could be used for. "
                f"Train into another language too, or set {self.name}_ratio to 0."
            )
        return []

    def rows(self, material: Round) -> list[EncodedPair]:
        corpus, by_language = material.corpus, self._by_language(material.corpus)
        count = math.ceil(material.rows / len(by_language))
        return [
            EncodedPair(Example(example.y, example.y))
            for parts in by_language.values()
            for example in corpus.draw(parts, material.number * count, count, material.seed)
        ]

    def _by_language(self, corpus: Corpus) -> dict[str, list[Pairs]]:
        found = defaultdict(list)
        for part in self.parts(corpus):
            if corpus.family.languages.tag(part.direction[1]) != NO_TAG:
                found[part.direction[1]].append(part)
        return found


@dataclass(frozen=True)
class Denoising(Autoencoding):
    """Rebuilds a sentence of any language from a damaged copy of its ids (Wang et al., 2021)."""

    name: ClassVar[str] = "denoising"
    pool: ClassVar[str] = "synthetic"

    def parts(self, corpus: Corpus) -> list[Pairs]:
        return [*corpus.pairs, *corpus.monolingual]

    def rows(self, material: Round) -> list[EncodedPair]:
        family, tokenizer = material.corpus.family, material.corpus.family.tokenizer
        random = np.random.default_rng([material.seed, material.number])
        masks = (tokenizer.mask_token_id if tokenizer.mask_token else None, tokenizer.unk_token_id, family.pad_id)
        mask_id = next(mask for mask in masks if mask is not None)
        rows = []
        for row in super().rows(material):
            sentence = row.example.y
            ids = damaged(sentence.as_source, mask_id, random)
            rows.append(EncodedPair(Example(Sentence(sentence.language, ids, ids), sentence)))
        return rows
