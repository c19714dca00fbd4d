"""Decides which generated sentences are fit to train on. It reads only text, so it is the same for every tokenizer."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from hf_zeroshot.data.cleaning.cleaner import Cleaner
from hf_zeroshot.data.cleaning.filters import TextPair
from hf_zeroshot.evaluation.measures.identifiers import NgramIdentifier
from hf_zeroshot.synthetic.pairs import Sample
from hf_zeroshot.text.address import form_of_address
from hf_zeroshot.text.checks import find_faults
from hf_zeroshot.text.identification import can_identify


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
