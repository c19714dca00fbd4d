"""The one list of repairs and filters that every pair goes through: a recipe's, a script's and a synthetic one."""

import re
from collections.abc import Sequence

from hf_zeroshot.data.cleaning import filters
from hf_zeroshot.data.cleaning.filters import Filter, HeldOut, TextPair
from hf_zeroshot.data.cleaning.repairs import ByteOrderMarks, Entities, Mojibake, Repair
from hf_zeroshot.data.readers.source import sentence_of
from hf_zeroshot.recipe import Filters


class Cleaner:
    """Repairs a pair's text, and then finds the first filter that drops it.

    Args:
        settings: A recipe's `data.filters`. Without them, the defaults hold.
        held_out: The filter for the validation and test sentences, if there are any.

    Example:
        >>> from hf_zeroshot.data.cleaning.cleaner import Cleaner, TextPair
        >>> pair, dropped_as = Cleaner().clean(TextPair("The door", "Die TÃ¼r", ("en", "de")))
        >>> pair.target, dropped_as
        ('Die Tür', None)
    """

    def __init__(self, settings: Filters | None = None, held_out: HeldOut | None = None) -> None:
        self.settings = settings = settings or Filters()
        self.held_out = held_out if held_out and settings.held_out else HeldOut()
        # A pair that several filters would drop counts under the first.
        steps: list[tuple[Repair | Filter, object]] = [
            (Entities(), settings.repair),
            (Mojibake(), settings.repair),
            (ByteOrderMarks(), settings.repair),
            (filters.Empty(keeps_one_side=not settings.empty), True),
            (filters.Filler(), settings.damaged),
            (filters.LostCharacters(), settings.damaged),
            (filters.LengthRatio(settings.max_length_ratio or 1), settings.max_length_ratio),
            (filters.Untranslated(), settings.untranslated),
            (filters.WrongLanguage(), settings.wrong_language),
            (self.held_out, len(self.held_out.hashes)),
        ]
        self.repairs = [step for step, is_on in steps if is_on and isinstance(step, Repair)]
        self.filters = [step for step, is_on in steps if is_on and not isinstance(step, Repair)]
        self._triggers = [re.compile(repair.trigger) for repair in self.repairs]

    def clean(self, pair: TextPair) -> tuple[TextPair, str | None]:
        """Returns the repaired pair, and the name of the filter that drops it, or None if it is kept."""
        (source, target), _ = self.repair([pair.source, pair.target])
        pair = TextPair(source, target, pair.direction)
        return pair, self.dropped_as(pair)

    def repair(self, texts: Sequence[str]) -> tuple[list[str], list[str]]:
        """Repairs the translations of one sentence, and returns them with the names of the repairs that acted."""
        texts, names = list(texts), []
        for repair, trigger in zip(self.repairs, self._triggers, strict=True):
            if any(map(trigger.search, texts)) and (repaired := repair.repaired(texts)) != texts:
                texts = list(map(sentence_of, repaired))
                names.append(repair.name)
        return texts, names

    def dropped_as(self, pair: TextPair) -> str | None:
        """Returns the name of the first filter that drops a pair, which is already repaired, or None."""
        for step in self.filters:
            if step.drops(pair):
                return step.name
        return None
