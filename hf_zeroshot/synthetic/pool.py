"""Generates each round's synthetic pairs, keeps those that are fit to train on, and deals them out as batches."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NotRequired, TypedDict

import numpy as np
import xxhash

from hf_zeroshot.common.directions import Direction, languages_of
from hf_zeroshot.data.batches import BatchSize, collate
from hf_zeroshot.data.cleaning import Cleaner, TextPair
from hf_zeroshot.data.corpus import Corpus
from hf_zeroshot.decoding.text_translator import Translation
from hf_zeroshot.evaluation.measures import NgramIdentifier
from hf_zeroshot.models.batch import Batch
from hf_zeroshot.models.tokenizer import Example, Sentence
from hf_zeroshot.synthetic.kinds import EncodedPair, Kind, Round, Route, Sample, Segment
from hf_zeroshot.synthetic.teachers import Generator
from hf_zeroshot.text.address import FORMALITIES, Formality, form_in_translation, form_of_address
from hf_zeroshot.text.checks import find_faults
from hf_zeroshot.text.identification import can_identify

logger = logging.getLogger(__name__)


# Decides which generated sentences are fit to train on. It reads only text, so it is the same for every tokenizer.


class Selection:
    """Drops what `translate` would flag, what cleaning would drop of real pairs, and a changed form of address.

    Args:
        cleaner: The run's own, so that a generated test sentence is dropped as a real one is.
        real_text: Some real sentences of each training language.
    """

    def __init__(self, cleaner: Cleaner, real_text: Mapping[str, Sequence[str]]) -> None:
        self._cleaner, self._real_text = cleaner, real_text

    def reasons(self, samples: Sequence[Sample]) -> list[str | None]:
        """Returns why each sample is dropped, or None for one that is kept."""
        reasons = list(map(self._reason, samples))
        unjudged = [
            index
            for index, sample in enumerate(samples)
            if reasons[index] is None and sample.generated.language in self._unidentifiable
        ]
        guesses = self._fitted_identifier([samples[index].generated.text for index in unjudged]) if unjudged else ()
        for index, guess in zip(unjudged, guesses, strict=True):
            if guess not in (samples[index].generated.language, None):
                reasons[index] = "language"
        return reasons

    def _reason(self, sample: Sample) -> str | None:
        real, generated = sample.real, sample.generated
        direction = real.language, generated.language
        if faults := find_faults(real.text, generated.text, *direction, self._real_text):
            return min(faults)
        form = sample.formality and form_of_address(generated.text, generated.language, known_to_address=True)
        if form and form != sample.formality:
            return "form_of_address"
        return self._cleaner.dropped_as(TextPair(real.text, generated.text, direction))

    @cached_property
    def _unidentifiable(self) -> set[str]:
        """The training languages that the general identifier lacks, as it does most with little text."""
        return {language for language in self._real_text if not can_identify(language)}

    @cached_property
    def _fitted_identifier(self) -> NgramIdentifier:
        return NgramIdentifier(self._real_text)


# Draws real pairs, has them translated into a third language, and keeps the translations that pass selection.

_IDENTIFIER_SENTENCES = 2000


@dataclass(frozen=True)
class Selected:
    """The samples of one route that were kept, and how many were dropped for each reason."""

    samples: list[Sample]
    dropped: Counter[str]


class Sampler:
    """Makes the samples of one corpus."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus

    def samples(
        self, route: Route, rows: range, seed: int, generator: Generator, student_marks: Collection[str]
    ) -> Selected:
        """Translates real pairs along a route, in the form of address that their real side shows.

        Args:
            route: Which pairs to draw, and through which languages.
            rows: Which of them, as steps of the corpus's endless walk.
            seed: Of that walk.
            generator: Every process must call it, so every process must call this.
            student_marks: The languages in which the teacher that gives soft targets obeys a mark.
        """
        pairs = self._real_pairs(route, rows, seed)
        forms = [form_in_translation(real.text, real.language, pivot.text) for real, pivot in pairs]
        origins = outputs = [real if route.languages[0] == route.real else pivot for real, pivot in pairs]
        reasons: list[str | None] = [None] * len(pairs)
        for hop in route.hops:
            translations = _generate(generator, [segment.text for segment in outputs], forms, hop)
            origins, outputs = outputs, [Segment(hop[1], translation.text) for translation in translations]
            reasons = [old or min(new.faults, default=None) for old, new in zip(reasons, translations, strict=True)]

        def for_teacher(source: Segment, target: Segment, form: Formality | None) -> Segment:
            return source.marked(form if target.language in student_marks else None, target.language)

        sound = [
            Sample(real, for_teacher(pivot, real, form), for_teacher(origin, output, form), output, form)
            for (real, pivot), origin, output, form, reason in zip(pairs, origins, outputs, forms, reasons, strict=True)
            if reason is None
        ]
        judged = self._selection.reasons(sound)
        kept = [sample for sample, reason in zip(sound, judged, strict=True) if reason is None]
        return Selected(kept, Counter(filter(None, reasons + judged)))

    def _real_pairs(self, route: Route, rows: range, seed: int) -> list[tuple[Segment, Segment]]:
        corpus, direction = self._corpus, (route.real, route.pivot)
        parts = [part for part in corpus.pairs if part.direction == direction]
        parts = parts or [part for part in corpus.pairs if part.direction == direction[::-1]]
        pairs = []
        for pair in corpus.draw_text(parts, rows.start, len(rows), seed):
            text = dict(zip(pair.direction, (pair.source, pair.target), strict=True))
            pairs.append((Segment(route.real, text[route.real]), Segment(route.pivot, text[route.pivot])))
        return pairs

    @cached_property
    def _selection(self) -> Selection:
        corpus, text = self._corpus, {}
        for language in languages_of(corpus.directions):
            parts = [part for part in corpus.pairs if language in part.direction]
            pairs = corpus.draw_text(parts, 0, min(_IDENTIFIER_SENTENCES, len(corpus)), seed=0)
            text[language] = [pair.source if pair.direction[0] == language else pair.target for pair in pairs]
        return Selection(corpus.cleaner, text)


def _generate(
    generator: Generator, texts: Sequence[str], forms: Sequence[Formality | None], direction: Direction
) -> list[Translation]:
    """Translates each text under its own mark, if the generator obeys marks in the target language."""
    marks = forms if direction[1] in generator.formality else [None] * len(texts)
    found: dict[int, Translation] = {}
    for mark in (None, *FORMALITIES):
        if indices := [index for index, each in enumerate(marks) if each == mark]:
            translations = generator.generate([texts[index] for index in indices], direction, mark)
            found.update(zip(indices, translations, strict=True))
    return [found[index] for index in range(len(texts))]


# Holds the synthetic rows of the current round, and deals them out as batches.

_LOW_KEPT_FRACTION = 0.25


class SavedPool(TypedDict):
    """A pool in a checkpoint. A row is its source, its target and maybe the teacher's source, as `Sentence` fields."""

    round: int | None
    pool: dict[str, list[list[tuple[str, list[int], list[int]]]]]
    kept: NotRequired[dict[str, float]]


@dataclass(frozen=True)
class Schedule:
    """How a run's steps use a pool.

    Attributes:
        max_steps: The run's length.
        refresh_steps: The length of a round.
        reuse: How often each generated sentence is trained on.
        micro_batches: The real ones of a step, over all processes.
        batch_size: Of a real micro-batch.
        rows_per_batch: How many rows one holds on average.
        seed: The run's.
    """

    max_steps: int
    refresh_steps: int
    reuse: float
    micro_batches: int
    batch_size: BatchSize
    rows_per_batch: float
    seed: int


class SyntheticPool:
    """Renews the rows of some kinds once a round. A step's batches depend only on its number, as the real ones do."""

    def __init__(self, corpus: Corpus, kinds: Sequence[Kind], schedule: Schedule) -> None:
        self.kinds = list(kinds)
        self.generates = any(kind.generates for kind in kinds)
        self._corpus, self._schedule, self._sampler = corpus, schedule, Sampler(corpus)
        self._steps = range(kinds[0].start_step, schedule.max_steps)
        self._routes = {kind.name: kind.routes(corpus) for kind in kinds}
        self._round: int | None = None
        self._rows: dict[str, list[EncodedPair]] = {}
        self._batches: dict[str, list[list[EncodedPair]]] = {}
        self._warned: set[Route] = set()
        # The fraction of the round's generated sentences that was kept, in all and for each pair of languages.
        self.kept: dict[str, float] = {}

    def is_due(self, step: int) -> bool:
        return step in self._steps and self._round_of(step) != self._round

    def _round_of(self, step: int) -> int:
        return (step - self._steps.start) // self._schedule.refresh_steps

    def _ratio(self, kind: Kind, number: int) -> float:
        """Returns the kind's mean ratio over a round."""
        start, steps = self._steps.start + number * self._schedule.refresh_steps, max(1, self._steps_in(number))
        return round(kind.batches_in(start, start + steps, self._schedule.max_steps) / steps, 9)

    def _rows_in(self, kind: Kind, number: int) -> float:
        """Counts the rows that a whole round trains on."""
        schedule = self._schedule
        return schedule.rows_per_batch * schedule.micro_batches * schedule.refresh_steps * self._ratio(kind, number)

    def renew(self, step: int, generator: Generator | None, student_marks: Collection[str]) -> None:
        """Makes the rows of the round that this step is in. Every process must call it."""
        schedule, number = self._schedule, self._round_of(step)
        wanted = {
            kind.name: math.ceil(self._rows_in(kind, number) / schedule.reuse / len(routes))
            for kind in self.kinds
            if (routes := self._routes[kind.name])
        }
        # One translation serves every kind that has its route.
        counts: dict[Route, int] = {}
        for name, count in wanted.items():
            counts |= {route: max(count, counts.get(route, 0)) for route in self._routes[name]}
        selected = {}
        for index, (route, count) in enumerate(counts.items()):
            length = math.ceil(count * self._steps_in(number) / schedule.refresh_steps)
            rows = range(number * count, number * count + length)
            assert generator is not None
            selected[route] = self._sampler.samples(route, rows, schedule.seed + index, generator, student_marks)
        self._report(selected)

        template, made = self._corpus.family.template, {}
        for kind in self.kinds:
            samples = [one for route in self._routes[kind.name] for one in selected[route].samples[: wanted[kind.name]]]
            material = Round(self._corpus, number, math.ceil(self._rows_in(kind, number)), schedule.seed, samples)
            fitting = (row for row in kind.rows(material) if self._length(row) <= template.max_positions)
            made[kind.name] = list(fitting)
        self._adopt(number, made)

    def _steps_in(self, number: int) -> int:
        """Counts a round's steps. The last round may be cut short."""
        return min(self._schedule.refresh_steps, len(self._steps) - number * self._schedule.refresh_steps)

    def _length(self, row: EncodedPair) -> int:
        sources = [row.example.x, *filter(None, [row.teacher_source])]
        return max(self._corpus.family.template.framed_length(Example(x, row.example.y)) for x in sources)

    def _report(self, selected: Mapping[Route, Selected]) -> None:
        kept: Counter[str] = Counter()
        drawn: Counter[str] = Counter()
        for route, result in selected.items():
            count, generated = len(result.samples) + result.dropped.total(), route.languages[-1]
            for key in ("", f"_{route.real}-{generated}"):
                kept[key] += len(result.samples)
                drawn[key] += count
            if len(result.samples) < _LOW_KEPT_FRACTION * count and route not in self._warned:
                self._warned.add(route)
                logger.warning(
                    f"warning: only {len(result.samples):,} of {count:,} sentences generated in '{generated}' for "
                    f"{route.real}↔{generated} are fit to train on. The commonest fault is "
                    f"'{result.dropped.most_common(1)[0][0]}'. The teacher may not know '{generated}' well enough yet."
                )
        self.kept = {key: kept[key] / count for key, count in drawn.items()}

    def _adopt(self, number: int, rows: dict[str, list[EncodedPair]]) -> None:
        self._round, self._rows, self._batches = number, rows, {}
        length = self._corpus.family.template.framed_length
        for kind in self.kinds:
            ratio = self._ratio(kind, number)
            size = self._schedule.batch_size.scaled(ratio / math.ceil(ratio))
            random = np.random.default_rng([self._schedule.seed, number, xxhash.xxh32_intdigest(kind.name.encode())])
            # A teacher scores all the rows of a batch or none.
            groups = [[row for row in rows[kind.name] if bool(row.teacher_source) == has] for has in (True, False)]
            batches = [
                [group[index] for index in indices]
                for group in filter(None, groups)
                for indices in size.split([length(row.example) for row in group], random)
            ]
            self._batches[kind.name] = [batches[index] for index in random.permutation(len(batches))]

    def batches(self, step: int, place: int) -> list[Batch]:
        """Returns the synthetic batches that go with the step's real micro-batch number `place`.

        If selection left too few rows for the round, some steps get none, so that no row is repeated much.
        """
        if self._round is None:
            return []
        schedule, chosen = self._schedule, []
        offset = (step - self._steps.start) % schedule.refresh_steps
        for kind in self.kinds:
            batches, each = self._batches[kind.name], math.ceil(self._ratio(kind, self._round))
            uses = math.ceil(schedule.reuse if kind.generates else 1) + 1
            # Counted in whole steps, since under FSDP every process must make the same passes.
            steps = self._steps_in(self._round)
            served = min(steps, len(batches) * uses // (each * schedule.micro_batches))
            before, after = (-(-done * served // steps) for done in (offset, offset + 1))
            first = (before * schedule.micro_batches + place) * each
            for index in range(first, first + each) if after > before else ():
                chosen.append(self._collated(kind, batches[index % len(batches)]))
        return chosen

    def _collated(self, kind: Kind, rows: Sequence[EncodedPair]) -> Batch:
        return replace(
            collate(self._corpus.family, [row.example for row in rows]),
            origin=kind.name,
            teacher_sources=[row.teacher_source for row in rows if row.teacher_source],
            soft_target_weight=kind.soft_target_weight if rows[0].teacher_source else 0.0,
        )

    def state(self) -> SavedPool:
        def stored(row: EncodedPair) -> list[tuple[str, list[int], list[int]]]:
            sides = filter(None, (row.example.x, row.example.y, row.teacher_source))
            return [(side.language, side.as_source, side.as_target) for side in sides]

        pool = {name: list(map(stored, rows)) for name, rows in self._rows.items()}
        return {"round": self._round, "pool": pool, "kept": self.kept}

    def restore(self, state: SavedPool) -> None:
        """Takes up a checkpoint's round, unless that was made for other kinds."""

        def restored(x: Sentence, y: Sentence, teacher_source: Sentence | None = None) -> EncodedPair:
            return EncodedPair(Example(x, y), teacher_source)

        if state["round"] is not None and state["pool"].keys() == self._routes.keys():
            self.kept = state.get("kept", {})
            rows = {
                name: [restored(*(Sentence(*side) for side in row)) for row in rows]
                for name, rows in state["pool"].items()
            }
            self._adopt(state["round"], rows)
