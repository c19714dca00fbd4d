"""Chooses the languages that a translation goes through, and takes text along them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from hf_zeroshot.decoding.retries import Attempt, Retrier, joined_attempts
from hf_zeroshot.languages.directions import pivot_route
from hf_zeroshot.models.family import Family
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.text.casing import in_ordinary_case, with_case_of
from hf_zeroshot.text.checks import OFF_TARGET
from hf_zeroshot.text.marked_text import MarkedText

_FORMALITIES = ("formal", "informal")


@dataclass(frozen=True)
class PivotPlan:
    """The hops from a source to a target language, and those to try for output in the wrong language."""

    hops: Sequence[Retrier]
    fallback: Sequence[Retrier]

    def translate(self, texts: Sequence[MarkedText]) -> list[Attempt]:
        """Translates each text, segment by segment. Spans stay out of it from the first hop to the last."""
        first, last = self.hops[0], self.hops[-1]
        source, target = first.code_of(first.source), last.code_of(last.target)
        cut = first.split(texts)
        segments = [segment for text in cut for segment in text.segments]
        recased = [in_ordinary_case(segment, source, first.engine.family.text_tokenizer) for segment in segments]

        best = _along(self.hops, recased)
        if self.fallback and (
            astray := [n for n, attempt in enumerate(best) if first.needs_pivot(recased[n], attempt)]
        ):
            for number, attempt in zip(astray, _along(self.fallback, [recased[n] for n in astray]), strict=True):
                if not attempt.faults & {*OFF_TARGET, "empty"}:
                    best[number] = attempt

        for number, (segment, attempt) in enumerate(zip(segments, best, strict=True)):
            if recased[number] is not segment:
                best[number] = replace(attempt, translation=with_case_of(segment, attempt.translation, target))
        return joined_attempts(cut, best)


def _along(hops: Sequence[Retrier], segments: Sequence[MarkedText]) -> list[Attempt]:
    attempts = hops[0].translate(segments)
    for hop in hops[1:]:
        cut = hop.split([attempt.translation for attempt in attempts])
        later = joined_attempts(cut, hop.translate([segment for text in cut for segment in text.segments]))
        attempts = [
            replace(new, faults=old.faults | new.faults, log_probability=old.log_probability + new.log_probability)
            for old, new in zip(attempts, later, strict=True)
        ]
    return attempts


def plan_pivots(direct: Retrier, via: str | Sequence[str] | None) -> PivotPlan:
    """Works out the hops for a request, and raises a `UsageError` unless the model can take them.

    Args:
        direct: How the request would be translated without a pivot. Its formality goes to the last hop.
        via: As in `Translator.translate`.
    """
    family, source, target = direct.engine.family, direct.source, direct.target
    chain = None if via is None else [via] if isinstance(via, str) else list(via)
    fallback: Sequence[str] = ()
    if chain in (None, ["auto"]):
        family.template.check(source, target)
        direction = family.languages.code(source), family.languages.code(target)
        pivots = _known_pivots(family, *direction)
        # A model learns to obey the mark only in the directions that it has real pairs for.
        needs_pivot = direct.formality and direction not in family.metadata.directions
        chain = list(pivots if needs_pivot else family.metadata.routes.get(direction, ()) if chain else ())
        fallback = () if chain else pivots
    assert chain is not None
    for hop in pairwise([source, *chain, target]):
        family.template.check(*hop)
    _check_formality(family, target, direct.formality)
    return PivotPlan(_hops(direct, chain), _hops(direct, fallback) if fallback else ())


def _hops(direct: Retrier, pivots: Sequence[str]) -> list[Retrier]:
    *earlier, (last_source, _) = pairwise([direct.source, *pivots, direct.target])
    unmarked = [replace(direct, source=source, target=target, formality=None) for source, target in earlier]
    return [*unmarked, replace(direct, source=last_source)]


def _known_pivots(family: Family, source: str, target: str) -> Sequence[str]:
    """Gives the chain that scoring chose, or else one of trained directions, or else English. It may be empty."""
    metadata, languages = family.metadata, family.languages
    if languages.plain_code(source) == languages.plain_code(target):
        return ()
    others = [direction for direction in metadata.directions if direction != (source, target)]
    if chain := metadata.routes.get((source, target)) or pivot_route((source, target), others):
        return chain
    has_english_end = "en" in map(languages.plain_code, (source, target))
    return ("en",) if not has_english_end and languages.can_write("en") and languages.can_read("en") else ()


def _check_formality(family: Family, target: str, formality: str | None) -> None:
    if formality is None:
        return
    if formality not in _FORMALITIES:
        raise UsageError(f"'{formality}' is not a formality. Use formal or informal.")
    marked = family.metadata.formality
    if not marked:
        raise UsageError(
            "This model was not trained to obey a form of address. Leave the formality out, or train with method: auto."
        )
    if family.languages.code(target) not in map(family.languages.code, marked):
        raise UsageError(
            f"This model obeys a form of address in {', '.join(marked)}, not in '{target}'. Leave the formality out."
        )
