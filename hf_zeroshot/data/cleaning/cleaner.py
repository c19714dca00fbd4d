"""The one list of repairs and filters that every pair goes through: a recipe's, a script's and a synthetic one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from hf_zeroshot.data.cleaning import filters
from hf_zeroshot.data.cleaning.filters import Filter, HeldOut, TextPair
from hf_zeroshot.data.cleaning.repairs import ByteOrderMarks, Entities, Mojibake, Repair
from hf_zeroshot.data.readers.source import sentence_of
from hf_zeroshot.recipe.schema import Filters


@dataclass(frozen=True)
class Cleaner:
    """Repairs a pair's text, and then finds the first filter that drops it.

    Attributes:
        settings: A recipe's `data.filters`.
        held_out: The filter for the validation and test sentences. Without any, it drops nothing.
        languages: All those of the run, for the language filter.
        for_joined: Whether the pairs were made by `join_on`, and not by a translator.
    """

    settings: Filters = field(default_factory=Filters)
    held_out: HeldOut = field(default_factory=HeldOut)
    languages: tuple[str, ...] = ()
    for_joined: bool = False

    @cached_property
    def steps(self) -> list[Repair | Filter]:
        """The steps that are on, in order. A pair that several filters would drop counts under the first."""
        settings = self.settings
        steps: list[tuple[Repair | Filter, object]] = [
            (Entities(), settings.repair),
            (Mojibake(), settings.repair),
            (ByteOrderMarks(), settings.repair),
            (filters.Empty(keeps_one_side=not settings.empty), True),
            (filters.Filler(), settings.damaged),
            (filters.LostCharacters(), settings.damaged),
            (filters.LengthRatio(settings.max_length_ratio or 1), settings.max_length_ratio),
            (filters.Untranslated(), settings.untranslated),
            (filters.WrongLanguage(self.languages), settings.wrong_language),
            (filters.OtherFormOfAddress(), self.for_joined),
            (self.held_out, settings.held_out and len(self.held_out.hashes)),
        ]
        return [step for step, is_on in steps if is_on]

    @cached_property
    def repairs(self) -> list[Repair]:
        """The steps that rewrite text."""
        return [step for step in self.steps if isinstance(step, Repair)]

    @cached_property
    def filters(self) -> list[Filter]:
        """The steps that drop pairs."""
        return [step for step in self.steps if not isinstance(step, Repair)]

    def for_mixed_languages(self) -> "Cleaner":
        """Returns a cleaner with the language filter on, unless the settings turn it off."""
        is_on = self.settings.wrong_language is not False
        return replace(self, settings=self.settings.model_copy(update={"wrong_language": is_on}))

    def clean(self, pair: TextPair) -> tuple[TextPair, str | None]:
        """Returns the repaired pair, and the name of the filter that drops it, or None if it is kept."""
        (source, target), _ = self.repair([pair.source, pair.target])
        pair = TextPair(source, target, pair.direction)
        return pair, self.dropped_as(pair)

    def repair(self, texts: Sequence[str]) -> tuple[list[str], list[str]]:
        """Repairs the translations of one sentence, and returns them with the names of the repairs that acted."""
        texts, names = list(texts), []
        for repair in self.repairs:
            if re.search(repair.trigger, "\n".join(texts)) and (repaired := repair.repaired(texts)) != texts:
                texts = list(map(sentence_of, repaired))
                names.append(repair.name)
        return texts, names

    def dropped_as(self, pair: TextPair) -> str | None:
        """Returns the name of the first filter that drops a pair, which is already repaired, or None."""
        for step in self.filters:
            if step.drops(pair):
                return step.name
        return None
