"""What translates real sentences for the synthetic pairs: the model itself, or an external teacher."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from accelerate import PartialState
from accelerate.utils import gather_object

from hf_zeroshot.decoding.engines.batching import Engine
from hf_zeroshot.decoding.text_translator import TextTranslator, Translation
from hf_zeroshot.languages.directions import Direction
from hf_zeroshot.text.address import Formality


class Generator(Protocol):
    """Takes text, and gives a scored candidate for each."""

    @property
    def formality(self) -> Collection[str]:
        """The languages in which it obeys a mark for the form of address."""

    def generate(self, texts: Sequence[str], direction: Direction, formality: Formality | None) -> list[Translation]:
        """Translates the texts. Every process must call it with the same ones, and gets all the translations."""


@dataclass(frozen=True)
class EngineGenerator:
    """Translates as `translate` does, but directly and with one attempt, since a faulty sentence can be dropped."""

    engine: Engine
    beams: int

    @property
    def formality(self) -> Collection[str]:
        return self.engine.family.metadata.formality

    def generate(self, texts: Sequence[str], direction: Direction, formality: Formality | None) -> list[Translation]:
        processes = PartialState()
        own = list(range(len(texts)))[processes.process_index :: processes.num_processes]
        translations = TextTranslator(self.engine).translate_checked(
            [texts[index] for index in own],
            *direction,
            via=(),
            formality=formality,
            retries=False,
            beams=self.beams,
            language_contrast=0.0,
            do_sample=False,
        )
        by_index = dict(gather_object(list(zip(own, translations, strict=True))))
        return [by_index[index] for index in range(len(texts))]
