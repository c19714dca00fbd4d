"""Generates each round's synthetic pairs, keeps those that are fit to train on, and deals them out as batches."""

import logging
import marshal
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import xxhash
from accelerate import PartialState
from accelerate.utils import gather_object

from hf_zeroshot.common.directions import Direction, languages_of
from hf_zeroshot.data.batches import BatchSize, collate
from hf_zeroshot.data.cleaning import TextPair
from hf_zeroshot.data.corpus import Corpus
from hf_zeroshot.decoding.text_translator import Translation
from hf_zeroshot.evaluation.measures import NgramIdentifier
from hf_zeroshot.models.batch import Batch
from hf_zeroshot.models.families import has_pretrained_encoder
from hf_zeroshot.models.tokenizer import Example, Sentence
from hf_zeroshot.synthetic.kinds import Kind, Route, Row, Sample, pairs_by_form
from hf_zeroshot.synthetic.teachers import Generator
from hf_zeroshot.text.address import (
    FORMALITIES,
    Formality,
    form_in_translation,
    form_of_address,
    has_address_rule,
    with_mark,
)
from hf_zeroshot.text.identification import can_identify
from hf_zeroshot.training_args import ZeroShotTrainingArguments

logger = logging.getLogger(__name__)

_IDENTIFIER_SENTENCES = 2000
_LOW_KEPT_FRACTION = 0.25
# Of three pairs that teach the form of address, one is formal, one informal, and one is any.
_PREFERRED_FORMS = [("formal",), ("informal",), ()]

# A `Row` with its length and its number of sides. Every process gets all the rows of a round, and unpacks only those
# of its own batches. As lists or named tuples, they would keep the garbage collector busy.
PackedRow = tuple[int, int, bytes]


class Sampler:
    """Has real sentences translated, and keeps the translations that are fit to train on.

    It drops what `translate` would flag, what cleaning would drop of real pairs, and a changed form of address. It
    judges only text, so it is the same for every tokenizer.
    """

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self._parts = [*corpus.pairs, *corpus.monolingual]
        self._languages = languages_of(part.direction for part in self._parts)

    def samples(
        self, route: Route, numbers: range, seed: int, generator: Generator, student_marks: Collection[str]
    ) -> tuple[list[Sample], list[str]]:
        """Translates real pairs along a route, in the form of address that their real side shows.

        Args:
            route: Which pairs to draw, and through which languages.
            numbers: This process's pairs, as steps of the corpus's endless walk.
            seed: Of that walk.
            generator: What translates them.
            student_marks: The languages in which the teacher that gives soft targets obeys a mark.

        Returns:
            The samples that are kept, and the reason for each that is dropped.
        """
        parts, language = route.parts(self._corpus), route.languages[-1]
        teaches_address = self._teaches_address(route)
        if teaches_address:
            pairs = [
                pair for pair, _ in pairs_by_form(self._corpus, parts, route.real, numbers, seed, _PREFERRED_FORMS)
            ]
        else:
            pairs = self._corpus.draw_text(parts, numbers.start, len(numbers), seed)
        reals, pivots = [pair.source for pair in pairs], [pair.target for pair in pairs]
        if parts[0].direction[0] != route.real:
            reals, pivots = pivots, reals
        forms = [form_in_translation(real, route.real, pivot) for real, pivot in zip(reals, pivots, strict=True)]
        origins = outputs = reals if route.languages[0] == route.real else pivots
        faults: list[str | None] = [None] * len(pairs)
        for hop in route.hops:
            translations = _generate(generator, outputs, forms, hop)
            origins, outputs = outputs, [translation.text for translation in translations]
            faults = [old or min(new.faults, default=None) for old, new in zip(faults, translations, strict=True)]
        reasons = [
            fault or self._reason(TextPair(real, output, (route.real, language)), form, teaches_address)
            for fault, real, output, form in zip(faults, reals, outputs, forms, strict=True)
        ]
        if language in self._languages and not can_identify(language) and outputs:
            for index, guess in enumerate(self._fitted_identifier(outputs)):
                if guess not in (language, None):
                    reasons[index] = reasons[index] or "language"

        def marked(source: str, form: Formality | None, target: str) -> str:
            return with_mark(source, form, target) if target in student_marks else source

        kept = [index for index, reason in enumerate(reasons) if reason is None]
        texts = [
            (reals[n], outputs[n], marked(pivots[n], forms[n], route.real), marked(origins[n], forms[n], language))
            for n in kept
        ]
        samples = map(Sample, (numbers[index] for index in kept), *self._encoded(texts, route))
        return list(samples), list(filter(None, reasons))

    def _teaches_address(self, route: Route) -> bool:
        """Tells whether a route's pairs are there for the form of address, which is all that autoencoding loses."""
        has_rules = has_address_rule(route.real) and has_address_rule(route.languages[-1])
        return has_rules and route.pivot != route.real and has_pretrained_encoder(self._corpus.family.config)

    def _reason(self, pair: TextPair, real_form: Formality | None, must_show_it: bool) -> str | None:
        form = real_form and form_of_address(pair.target, pair.direction[1], known_to_address=True)
        if form != real_form and (form or must_show_it):
            return "form_of_address"
        return self._corpus.cleaner.dropped_as(pair)

    def _encoded(self, texts: Sequence[tuple[str, ...]], route: Route) -> list[list[Sentence]]:
        """Encodes the columns of `Sample` together, so that a span has the same mask in all of them."""
        encode = self._corpus.family.text_tokenizer.encode_side
        languages = route.real, route.languages[-1], route.pivot
        reals, outputs, pivots = (encode(texts, side, language) for side, language in enumerate(languages))
        # Most origins are the pivot side itself.
        others = [n for n, row in enumerate(texts) if row[3] != row[2] or route.languages[-2] != route.pivot]
        origins = dict(zip(others, encode([texts[n] for n in others], 3, route.languages[-2]), strict=True))
        return [reals, outputs, pivots, [origins.get(n, pivot) for n, pivot in enumerate(pivots)]]

    @cached_property
    def _fitted_identifier(self) -> NgramIdentifier:
        """Tells the training languages apart where the general identifier lacks one, as it does most rare ones."""
        text = {}
        for language in self._languages:
            parts = [part for part in self._parts if language in part.direction]
            pairs = self._corpus.draw_text(parts, 0, min(_IDENTIFIER_SENTENCES, len(self._corpus)), seed=0)
            text[language] = [pair.source if pair.direction[0] == language else pair.target for pair in pairs]
        return NgramIdentifier(text)


def _generate(
    generator: Generator, texts: Sequence[str], forms: Sequence[Formality | None], direction: Direction
) -> list[Translation]:
    """Translates each text under its own mark, if the generator obeys marks in the target language."""
    if direction[1] not in generator.formality:
        return generator.generate(texts, direction, None)
    found: dict[int, Translation] = {}
    for mark in (None, *FORMALITIES):
        indices = [index for index, form in enumerate(forms) if form == mark]
        found.update(zip(indices, generator.generate([texts[n] for n in indices], direction, mark), strict=True))
    return [found[index] for index in range(len(texts))]


class RealBatches(NamedTuple):
    """Describes a run's real micro-batches, which the synthetic ones are made to match."""

    size: BatchSize
    rows: float  # how many one holds on average
    row_length: Callable[[int], int] = lambda _: 0  # by a batch's number in the run; 0 unless they are sorted by it


class SyntheticPool:
    """Renews the rows of some kinds once a round. A step's batches depend only on its number, as the real ones do.

    `args` must have values for `max_steps` and `synthetic_refresh_steps`.
    """

    def __init__(
        self, corpus: Corpus, kinds: Sequence[Kind], args: ZeroShotTrainingArguments, real: RealBatches
    ) -> None:
        self.kinds, self.routes = kinds, {kind: kind.routes(corpus) for kind in kinds}
        self.generates = any(kind.generates for kind in kinds)
        self._corpus, self._args, self._real, self._sampler = corpus, args, real, Sampler(corpus)
        self._steps = range(kinds[0].start_step, args.max_steps)
        self._round_steps = args.synthetic_refresh_steps or args.max_steps
        self._per_step = args.gradient_accumulation_steps * args.world_size
        self._round: int | None = None
        self._rows: dict[str, list[bytes]] = {}
        self._dealt: dict[int, list[tuple[Kind, list[int]]]] = {}  # by the number of a real micro-batch
        self._warned: set[Route] = set()
        # The fraction of the round's generated sentences that was kept, in all and for each pair of languages.
        self.kept: dict[str, float] = {}

    def is_due(self, step: int) -> bool:
        return step in self._steps and self._round_of(step) != self._round

    def _round_of(self, step: int) -> int:
        return (step - self._steps.start) // self._round_steps

    def _steps_of(self, number: int) -> range:
        """Returns a round's steps. The last round may be cut short."""
        return self._steps[number * self._round_steps : (number + 1) * self._round_steps]

    def _ratio(self, kind: Kind, steps: range) -> float:
        return round(kind.batches_in(steps.start, steps.stop, self._args.max_steps) / len(steps), 9)

    def _reuse(self, kind: Kind) -> float:
        return self._args.synthetic_reuse if kind.generates else 1

    def new_sources(self) -> float:
        """Estimates, from above, how many sources the whole run makes that the corpus does not have."""
        end = self._args.max_steps
        batches = sum(k.batches_in(0, end, end) * k.new_source_fraction / self._reuse(k) for k in self.kinds)
        return batches * self._per_step * self._real.rows

    def renew(self, step: int, generator: Generator | None, student_marks: Collection[str] = ()) -> None:
        """Makes the rows of the round that this step is in. Every process must call it, and makes its part of them."""
        steps = self._steps_of(number := self._round_of(step))
        real_rows = self._real.rows * self._per_step * self._round_steps
        # One translation serves every kind that has its route.
        wanted: dict[Route, dict[Kind, int]] = defaultdict(dict)
        for kind, routes in self.routes.items():
            for route in routes:
                wanted[route][kind] = math.ceil(real_rows * self._ratio(kind, steps) / self._reuse(kind) / len(routes))
        made: dict[str, list[PackedRow]] = {kind.name: [] for kind in self.kinds}
        outcomes: dict[Route, Counter[str | None]] = {}
        for seed, (route, counts) in enumerate(wanted.items(), self._args.seed):
            most, fraction = max(counts.values()), len(steps) / self._round_steps
            first = number * most
            numbers = own_part(range(first, first + math.ceil(most * fraction)))
            if route.hops:
                assert generator is not None
                samples, reasons = self._sampler.samples(route, numbers, seed, generator, student_marks)
                outcomes[route] = sum(gather_object([Counter(reasons) + Counter({None: len(samples)})]), Counter())
            for kind, count in counts.items():
                rows: Iterable[Row]
                if kind.generates:
                    rows = chain.from_iterable(kind.rows(s) for s in samples if s.number < first + count * fraction)
                else:
                    rows = kind.real_rows(self._corpus, route, numbers, seed)
                made[kind.name] += gather_object(self._packed(rows))
        self._report(outcomes)
        self._deal(number, made)

    def _packed(self, rows: Iterable[Row]) -> list[PackedRow]:
        """Packs the rows, and leaves out those that are too long or whose target has `<unk>`."""
        template, packed, counts = self._corpus.family.template, [], []
        overhead = cache(template.overhead)
        unknown = self._corpus.family.tokenizer.unk_token_id
        for row in (row for row in rows if unknown not in row[1].as_target):
            packed.append((len(row), marshal.dumps([(side.language, side.as_source, side.as_target) for side in row])))
            target = row[1].language
            read = max(len(source.as_source) + overhead(source.language, target)[0] for source in row[::2])
            counts.append((read, len(row[1].as_target) + overhead(row[0].language, target)[1]))
        lengths = template.row_lengths(*np.array(counts, int).reshape(-1, 2).T).tolist()
        return [(length, *row) for length, row in zip(lengths, packed, strict=True) if length <= template.max_positions]

    def _report(self, outcomes: Mapping[Route, Counter[str | None]]) -> None:
        """Notes what was kept, from each route's count of every reason for dropping. None counts those kept."""
        kept: Counter[str] = Counter()
        drawn: Counter[str] = Counter()
        for route, counts in outcomes.items():
            total, generated = counts.total(), route.languages[-1]
            for key in ("", f"_{route.real}-{generated}"):
                kept[key] += counts[None]
                drawn[key] += total
            if counts[None] < _LOW_KEPT_FRACTION * total and route not in self._warned:
                self._warned.add(route)
                commonest = max(filter(None, counts), key=counts.__getitem__)
                logger.warning(
                    f"warning: only {counts[None]:,} of {total:,} sentences generated in '{generated}' for "
                    f"{route.real}↔{generated} are fit to train on. The commonest fault is '{commonest}'. "
                    f"The teacher may not know {route.languages[-2]}→{generated} well enough yet."
                )
        self.kept = {key: kept[key] / count for key, count in drawn.items()}

    def _deal(self, number: int, made: Mapping[str, Sequence[PackedRow]]) -> None:
        """Gives each real micro-batch of a round synthetic ones of like length, so that they can share a pass.

        If selection left too few rows for the round, some steps get none, so that no row is repeated much.
        """
        steps, per_step = self._steps_of(number), self._per_step
        self._round, self._dealt = number, defaultdict(list)
        self._rows = {name: [row for _, _, row in rows] for name, rows in made.items()}
        lengths = {real: self._real.row_length(real) for real in range(steps.start * per_step, steps.stop * per_step)}
        for kind in self.kinds:
            ratio = self._ratio(kind, steps)
            each = math.ceil(ratio)
            random = np.random.default_rng([self._args.seed, number, xxhash.xxh32_intdigest(kind.name.encode())])
            batches = _batches_by_length(made[kind.name], self._real.size.scaled(ratio / each), random)
            # Counted in whole steps, since under FSDP every process must make the same passes.
            served = min(len(steps), len(batches) * (math.ceil(self._reuse(kind)) + 1) // (each * per_step))
            reals = [
                steps[n * len(steps) // served] * per_step + place for n in range(served) for place in range(per_step)
            ]
            ranked = np.repeat(sorted(random.permutation(reals).tolist(), key=lengths.__getitem__), each).tolist()
            for rank, real in enumerate(ranked):
                self._dealt[real].append((kind, batches[(2 * rank + 1) * len(batches) // (2 * len(ranked))]))

    def batches(self, step: int, place: int) -> list[Batch]:
        """Returns the synthetic batches that go with the step's real micro-batch number `place`."""
        batches = []
        for kind, indices in self._dealt.get(step * self._per_step + place, ()):
            rows = [_sentences(marshal.loads(self._rows[kind.name][index])) for index in indices]
            batch = collate(self._corpus.family, [Example(*row[:2]) for row in rows])
            teachers = [source for row in rows for source in row[2:]]
            weight = kind.soft_target_weight if teachers else 0.0
            batches.append(replace(batch, origin=kind.name, teacher_sources=teachers, soft_target_weight=weight))
        return batches

    def state(self) -> dict[str, Any]:
        rows = {name: list(map(marshal.loads, packed)) for name, packed in self._rows.items()}
        return {"round": self._round, "pool": rows, "kept": self.kept}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Takes up a checkpoint's round, unless that was made for other kinds or another schedule."""
        number, rows = state["round"], state["pool"]
        if number is not None and self._steps_of(number) and rows.keys() == {kind.name for kind in self.kinds}:
            self.kept = state.get("kept", {})
            self._deal(number, {name: self._packed(map(_sentences, rows[name])) for name in rows})


def own_part(numbers: range) -> range:
    """Cuts a range into one stretch for each process, in order, and returns this process's."""
    index, count = PartialState().process_index, PartialState().num_processes
    return numbers[len(numbers) * index // count : len(numbers) * (index + 1) // count]


def _sentences(row: Sequence[tuple[str, list[int], list[int]]]) -> Row:
    return tuple(Sentence(*side) for side in row)


def _batches_by_length(rows: Sequence[PackedRow], size: BatchSize, random: np.random.Generator) -> list[list[int]]:
    """Groups the indices of rows into batches, the shortest first. A teacher scores all the rows of a batch or none."""
    lengths, sides = np.array([length for length, _, _ in rows]), np.array([count for _, count, _ in rows])
    groups = [np.flatnonzero(sides == count) for count in np.unique(sides)]
    batches = [group[batch].tolist() for group in groups for batch in size.split(lengths[group].tolist(), random)]
    return sorted(batches, key=lambda batch: lengths[batch[-1]])
