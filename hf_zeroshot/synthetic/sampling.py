"""Draws real pairs, has them translated into a third language, and keeps the translations that pass selection."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from hf_zeroshot.data.corpus import Corpus
from hf_zeroshot.decoding.text_translator import Translation
from hf_zeroshot.languages.directions import Direction, languages_of
from hf_zeroshot.synthetic.generators import Generator
from hf_zeroshot.synthetic.pairs import Sample, Segment
from hf_zeroshot.synthetic.routes import Route
from hf_zeroshot.synthetic.selection import Selection
from hf_zeroshot.text.address import FORMALITIES, Formality, form_in_translation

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
