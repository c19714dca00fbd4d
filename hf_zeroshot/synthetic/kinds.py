"""Defines the kinds of synthetic pair, one class each, and the routes that they are generated on."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from random import Random
from typing import ClassVar

import numpy as np

from hf_zeroshot.common.directions import Direction, languages_of, pivot_language, pivot_route, untrained_directions
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.data.cleaning import TextPair
from hf_zeroshot.data.corpus import Corpus
from hf_zeroshot.data.pairs import Pairs, evenly_spaced
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.languages import NO_TAG
from hf_zeroshot.models.tokenizer import Example, Sentence
from hf_zeroshot.text.address import FORMALITIES, Formality, form_in_translation, has_address_rule, with_mark
from hf_zeroshot.text.masking import mask_styles, with_practice_masks
from hf_zeroshot.training_args import ZeroShotTrainingArguments

# A source and its target. For soft targets a third sentence follows, which the teacher reads in place of the source.
Row = tuple[Sentence, ...]
Directions = Sequence[Direction]

# Reading a language fades more slowly than writing it, so only one retained sentence in this many is also a source.
_READ_BACK = 3
# Marks are learnt as soon as they join: in this fraction of the steps that are left, and in at most so many.
_INTENSIVE_FRACTION, _MOST_INTENSIVE_STEPS = 0.25, 200
# A direction is marked if this many of the rows looked at show each form.
_FEWEST_OF_A_FORM, _ROWS_LOOKED_AT = 10, 5000
# Formal address is in about one sentence in twenty, so that many rows are searched for every two that are wanted.
_ROWS_SEARCHED = 50
# Users mark every sentence of a text, so a fifth of the marks may go on a sentence that addresses nobody.
_MARKED_FORMS = [("formal",), ("informal",)] * 4 + [("formal", None), ("informal", None)]
# The encoder has to read each masked row anew, so there are few.
_ROWS_FOR_A_MASKED_PAIR, _ROWS_FOR_A_MASKED_COPY = 4, 32
_DELETED, _MASKED, _SHUFFLE_WINDOW = 0.1, 0.2, 3


@dataclass(frozen=True)
class Route:
    """Takes real pairs of `real` and `pivot`, and translates one side along `languages` into the last of them.

    For monolingual text, `pivot` is `real`. Without `languages`, nothing is translated.
    """

    real: str
    pivot: str
    languages: tuple[str, ...] = ()

    @property
    def hops(self) -> list[Direction]:
        return list(pairwise(self.languages))

    def parts(self, corpus: Corpus) -> list[Pairs]:
        """Finds the real pairs, in whichever direction the corpus has them."""
        parts = (*corpus.pairs, *corpus.monolingual)
        forward = [part for part in parts if part.direction == (self.real, self.pivot)]
        return forward or [part for part in parts if part.direction == (self.pivot, self.real)]


@dataclass(frozen=True)
class Sample:
    """A real sentence, and a translation of it into another language.

    Attributes:
        number: Its place among all that its route gives.
        real: The side that the generated sentence is paired with.
        generated: What the generator wrote.
        pivot: The real pair's other side, usually the English.
        origin: What the generator read. That is `pivot`, unless the route has several hops or starts from `real`.
    """

    number: int
    real: Sentence
    generated: Sentence
    pivot: Sentence
    origin: Sentence


def route_to(real: str, generated: str, trained: Directions, from_real: bool = False) -> Route | None:
    """Finds the shortest chain of trained directions into `generated` from a language that is paired with `real`."""
    pivots = [other for pair in trained if real in pair for other in pair if other not in (real, generated)]
    if not pivots:
        return None
    if from_real:
        return Route(real, pivots[0], (real, generated))
    chains = [_chain(pivot, generated, trained) for pivot in pivots]
    chain = min(chains, key=lambda chain: (len(chain) == 2 and chain not in trained, len(chain)))
    return Route(real, chain[0], chain)


def _chain(source: str, target: str, trained: Directions) -> tuple[str, ...]:
    # Without a trained chain, as for a language that only the checkpoint knows, go directly.
    return (source, *(pivot_route((source, target), trained) or ()), target)


def marked_directions(parts: Sequence[Pairs], margin: int = 1) -> list[Direction]:
    """Lists the directions whose targets show both forms of address, from a language that has no rule to show them.

    `margin` asks for so many times as much evidence, where the parts may still lose rows.
    """

    def shows_both(direction: Direction) -> bool:
        own, counts = [part for part in parts if part.direction == direction], dict.fromkeys((*FORMALITIES, None), 0)
        fraction = min(1, _ROWS_LOOKED_AT / max(1, sum(len(part.rows) for part in own)))
        for part in own:
            for pair in part.text_pairs(evenly_spaced(part.rows, round(fraction * len(part.rows)))):
                counts[form_in_translation(pair.target, direction[1], pair.source)] += 1
                if all(counts[form] >= margin * _FEWEST_OF_A_FORM for form in FORMALITIES):
                    return True
        return False

    directions = dict.fromkeys(part.direction for part in parts)
    return [(s, t) for s, t in directions if has_address_rule(t) and not has_address_rule(s) and shows_both((s, t))]


def pairs_by_form(
    corpus: Corpus, parts: Sequence[Pairs], language: str, numbers: range, seed: int, forms: Sequence[Collection]
) -> Iterator[tuple[TextPair, bool]]:
    """Yields for each number a pair whose side in `language` shows a wanted form of address, and True.

    The numbers take the entries of `forms` in turn. Where a short search finds none, any pair comes, with False.
    """
    side, first = parts[0].direction.index(language), numbers.start // 2
    pairs = corpus.draw_text(parts, first * _ROWS_SEARCHED, ((numbers.stop + 1) // 2 - first) * _ROWS_SEARCHED, seed)

    def form_of(pair: TextPair) -> Formality | None:
        texts = pair.source, pair.target
        return form_in_translation(texts[side], language, texts[1 - side])

    for number in numbers:
        start, wanted = (number // 2 - first) * _ROWS_SEARCHED, forms[number % len(forms)]
        searched = pairs[start : start + _ROWS_SEARCHED] if wanted else ()
        found = next((pair for pair in searched if form_of(pair) in wanted), None)
        yield found or pairs[start + number % 2], found is not None


def damaged(ids: list[int], mask_id: int, generator: np.random.Generator) -> list[int]:
    """Moves tokens by a few places, deletes some and masks some. A run of masks becomes one."""
    order = np.argsort(np.arange(len(ids)) + generator.uniform(0, _SHUFFLE_WINDOW, len(ids)))
    kept: list[int] = []
    for position, draw in zip(order.tolist(), generator.random(len(ids)).tolist(), strict=True):
        token = mask_id if draw < _DELETED + _MASKED else ids[position]
        if draw >= _DELETED and not (token == mask_id and kept[-1:] == [mask_id]):
            kept.append(token)
    return kept or [mask_id]


@dataclass(frozen=True, eq=False)
class Kind:
    """A way to make training pairs. A subclass has `routes`, and `rows` or, if it generates nothing, `real_rows`.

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
    # At most this fraction of its sources are sentences that the corpus does not have.
    new_source_fraction: ClassVar[float] = 1.0
    # What is wrong where it has no route, for the message.
    lack: ClassVar[str] = ""

    ratio: float
    start_step: int = 0
    soft_target_weight: float = 0.0

    def batches_in(self, start: int, end: int, max_steps: int) -> float:
        """Counts this kind's batches between two steps of a run, for each real batch of a step."""
        return self.ratio * max(0, end - max(start, self.start_step))

    def routes(self, corpus: Corpus) -> list[Route]:
        """Plans which text to use. Each route gives equally many rows."""
        raise NotImplementedError

    def rows(self, sample: Sample) -> list[Row]:
        """Makes the rows of a sentence that was generated, and passed selection."""
        raise NotImplementedError

    def real_rows(self, corpus: Corpus, route: Route, numbers: range, seed: int) -> Iterator[Row]:
        """Yields a stretch of a route's endless rows. A row depends only on its number, and not on the stretch."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class _ZeroShotKind(Kind):
    """A kind that teaches `directions`, by default every untrained one."""

    lack = (
        "there is no untrained direction that it could make pairs for. "
        "Train on three or more languages, or set zero_shot_directions"
    )
    directions: Sequence[Sequence[str]] | None = None

    def routes(self, corpus: Corpus) -> list[Route]:
        # Joined pairs are usually too few to train a direction by themselves.
        trained = [direction for direction in corpus.directions if direction not in corpus.family.metadata.joined]
        return self.routes_for(trained, [part.direction[0] for part in corpus.monolingual], corpus.family)

    def routes_for(self, trained: Directions, monolingual: Sequence[str], family: Family | None) -> list[Route]:
        """Finds the routes from the data's languages alone. `family` is None for a model that is not made yet."""
        wanted = untrained_directions(trained, dict.fromkeys(monolingual))
        if self.directions is not None:
            code = family.languages.code if family else str
            wanted = [pair for s, t in self.directions if (pair := (code(s), code(t))) not in trained]
        wanted = [pair for pair in wanted if not family or NO_TAG not in map(family.languages.tag, pair)]
        routes = self._plan(trained, wanted, monolingual)
        return [route for route in routes if route and (not family or family.languages.can_write(route.languages[-1]))]

    def _plan(self, trained: Directions, wanted: Directions, monolingual: Sequence[str]) -> Iterator[Route | None]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class BackTranslation(_ZeroShotKind):
    """Pairs a generated source with a real target, from a pair (Zhang et al., 2020) or from monolingual text."""

    name = "back_translation"
    generated_from: str = "pivot"

    def _plan(self, trained: Directions, wanted: Directions, monolingual: Sequence[str]) -> Iterator[Route | None]:
        if self.generated_from != "monolingual":
            yield from (route_to(target, source, trained, self.generated_from == "target") for source, target in wanted)
        for source, target in (*trained, *wanted):
            if target in monolingual:
                yield Route(target, target, _chain(target, source, trained))

    def rows(self, sample: Sample) -> list[Row]:
        if sample.pivot.language == sample.real.language:
            return [(sample.generated, sample.real)]
        return [(sample.generated, sample.real, sample.pivot)]


class Distillation(_ZeroShotKind):
    """Pairs a real source with a generated target."""

    name = "distillation"
    new_source_fraction = 0.0

    def _plan(self, trained: Directions, wanted: Directions, monolingual: Sequence[str]) -> Iterator[Route | None]:
        # The model is still learning to write a language that has nothing but monolingual text.
        unlearnt = set(monolingual) - set(languages_of(trained))
        return (route_to(source, target, trained) for source, target in wanted if target not in unlearnt)

    def rows(self, sample: Sample) -> list[Row]:
        return [(sample.real, sample.generated, sample.origin)]


@dataclass(frozen=True, eq=False)
class Retention(Kind):
    """Keeps `languages` by training on the starting checkpoint's translations of the pivot's sentences into them."""

    name = pool = "retention"
    uses_starting_model = True
    languages: Sequence[str] = ()

    def routes(self, corpus: Corpus) -> list[Route]:
        trained, tags = corpus.directions, corpus.family.languages
        for code in self.languages:
            if not tags.can_write(code):
                raise UsageError(f"retain has '{code}', which the starting checkpoint can't write. Correct the code.")
            if tags.code(code) in languages_of(trained):
                raise UsageError(f"retain has '{code}', which the training data has too. Remove it from retain.")
        real = pivot_language(trained)
        assert real is not None
        other = next(side for pair in trained if real in pair for side in pair if side != real)
        return [Route(real, other, (real, language)) for language in dict.fromkeys(self.languages)]

    def rows(self, sample: Sample) -> list[Row]:
        written = (sample.real, sample.generated, sample.origin)
        return [written] if sample.number % _READ_BACK else [written, (sample.generated, sample.real)]


@dataclass(frozen=True, eq=False)
class FormalityMarks(Kind):
    """Puts a mark before the source of real pairs, so that the model learns to write the form of address asked for.

    It starts with a marked batch for each real one, so that the teacher obeys marks before it generates any pair.

    Attributes:
        first_marked_step: Where that start is. It is not 0 in a run that continues one without marks.
    """

    name = pool = "formality"
    generates = False
    lack = (
        "no language in the data shows both forms of address often enough, or has a rule to read them. Add such pairs"
    )
    first_marked_step: int = 0

    def batches_in(self, start: int, end: int, max_steps: int) -> float:
        intensive_steps = min(int(_INTENSIVE_FRACTION * (max_steps - self.first_marked_step)), _MOST_INTENSIVE_STEPS)
        extra = max(0, 1 - self.ratio) * max(0, min(end, self.first_marked_step + intensive_steps) - start)
        return super().batches_in(start, end, max_steps) + extra

    def routes(self, corpus: Corpus) -> list[Route]:
        return [Route(source, target) for source, target in marked_directions(corpus.pairs)]

    def real_rows(self, corpus: Corpus, route: Route, numbers: range, seed: int) -> Iterator[Row]:
        target = route.pivot
        found = pairs_by_form(corpus, route.parts(corpus), target, numbers, seed, _MARKED_FORMS)
        marked = [
            (with_mark(pair.source, FORMALITIES[number % 2], target), pair.target)
            for number, (pair, has_form) in zip(numbers, found, strict=True)
            if has_form
        ]
        for example in corpus.family.text_tokenizer.encode_pairs(marked, (route.real, target)):
            yield example.x, example.y


class Autoencoding(Kind):
    """Makes each sentence its own target, so that the decoder learns to write from states that are not the pivot's."""

    name = pool = "autoencoding"
    generates = False
    new_source_fraction = 1 / _ROWS_FOR_A_MASKED_PAIR
    lack = "the data has no target language but the pivot. Train in the other direction too"

    def parts(self, corpus: Corpus) -> list[Pairs]:
        """Lists the parts of the corpus whose targets are used."""
        pivot = pivot_language(corpus.directions)
        return [*(part for part in corpus.pairs if part.direction[1] != pivot), *corpus.monolingual]

    def routes(self, corpus: Corpus) -> list[Route]:
        languages = dict.fromkeys(part.direction[1] for part in self.parts(corpus))
        return [Route(language, language) for language in languages if corpus.family.languages.tag(language) != NO_TAG]

    def real_rows(self, corpus: Corpus, route: Route, numbers: range, seed: int) -> Iterator[Row]:
        parts = [part for part in self.parts(corpus) if part.direction[1] == route.real]
        for number, example in zip(numbers, corpus.draw(parts, numbers.start, len(numbers), seed), strict=True):
            yield self._row(corpus, example, number, seed)

    def _row(self, corpus: Corpus, example: Example, number: int, seed: int) -> Row:
        """Makes a row of a real pair. For a pretrained encoder's decoder some have masks, which it has never seen.

        Those are best learnt from the pair itself, if its sides share a word. In two scripts they never do.
        """
        x, y, tokenizer = example.x, example.y, corpus.family.text_tokenizer
        if number % _ROWS_FOR_A_MASKED_PAIR or not tokenizer.written:
            return y, y
        random = Random(f"{seed} {number}")
        pair = (y, x) if random.random() < 0.5 and (y.language, x.language) in corpus.directions else (x, y)
        for sides, is_due in ((pair, x.language != y.language), ((y, y), number % _ROWS_FOR_A_MASKED_COPY == 0)):
            texts = [tokenizer.detokenize(side.as_target) for side in sides] if is_due else None
            if texts and (masked := with_practice_masks(texts, mask_styles(tokenizer)[0], random)):
                return tuple(tokenizer.sentences([t], side.language)[0] for t, side in zip(masked, sides, strict=True))
        return y, y


class Denoising(Autoencoding):
    """Rebuilds a sentence of any language from a damaged copy of its ids (Wang et al., 2021)."""

    name = "denoising"
    pool = "synthetic"
    new_source_fraction = 1.0

    def parts(self, corpus: Corpus) -> list[Pairs]:
        return [*corpus.pairs, *corpus.monolingual]

    def _row(self, corpus: Corpus, example: Example, number: int, seed: int) -> Row:
        family, tokenizer = corpus.family, corpus.family.tokenizer
        masks = (tokenizer.mask_token_id if tokenizer.mask_token else None, tokenizer.unk_token_id, family.pad_id)
        mask_id = next(mask for mask in masks if mask is not None)
        ids = damaged(example.y.as_source, mask_id, np.random.default_rng([seed, number]))
        return Sentence(example.y.language, ids, ids), example.y


def kinds_of(args: ZeroShotTrainingArguments, first_marked_step: int = 0) -> list[Kind]:
    """Lists the kinds of synthetic pair that the arguments turn on."""
    start, directions, origin = args.first_synthetic_step, args.zero_shot_directions, args.back_translation_from
    kinds = [
        BackTranslation(args.back_translation_ratio, start, args.back_translation_teacher_share, directions, origin),
        Distillation(args.distillation_ratio, start, args.distillation_teacher_share, directions),
        Autoencoding(args.autoencoding_ratio, start),
        Denoising(args.denoising_ratio, start),
        Retention(args.retention_ratio if args.retain else 0, soft_target_weight=1.0, languages=args.retain or ()),
        FormalityMarks(args.formality_ratio, first_marked_step=first_marked_step),
    ]
    return [kind for kind in kinds if kind.ratio]


def taught_directions(args: ZeroShotTrainingArguments, corpus: Corpus) -> list[Direction]:
    """Lists the directions that the run's teacher is asked to translate in."""
    routes = (route for kind in kinds_of(args) if not kind.uses_starting_model for route in kind.routes(corpus))
    return [hop for route in routes for hop in route.hops]


def start_steps(args: ZeroShotTrainingArguments) -> dict[str, int]:
    """Returns the step at which each weight and each ratio that is on joins the loss."""
    terms = dict.fromkeys(args.active_terms, args.alignment_start_step)
    return terms | {f"{kind.name}_ratio": kind.start_step for kind in kinds_of(args)}
