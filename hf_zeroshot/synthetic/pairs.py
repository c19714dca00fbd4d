"""A synthetic pair as text, and as the ids that are trained on."""

from dataclasses import dataclass

from hf_zeroshot.models.family import Family
from hf_zeroshot.models.text_tokenizer import Example, Sentence
from hf_zeroshot.text.address import Formality, with_mark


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
