"""Which real pairs give synthetic ones for which directions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from hf_zeroshot.languages.codes import base_language
from hf_zeroshot.languages.directions import Direction, languages_of, pivot_route, untrained_directions
from hf_zeroshot.models.family import NO_TAG, Family
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.training_args import BACK_TRANSLATION, DISTILLATION, RETENTION, ZeroShotTrainingArguments


@dataclass(frozen=True)
class Job:
    """Take real pairs of `anchor` and `partner`, and translate one side along `route` into a third language."""

    anchor: str
    partner: str
    route: tuple[str, ...]


def plan_jobs(kind: str, trained: Sequence[Direction], family: Family, args: ZeroShotTrainingArguments) -> list[Job]:
    if kind == RETENTION:
        return _retention_jobs(trained, family, args.retain or [])
    # Joined pairs are usually too few to train a direction by themselves.
    trained = [direction for direction in trained if direction not in family.metadata.joined]
    chosen = args.zero_shot_directions
    directions = (
        untrained_directions(trained) if chosen is None else [(family.code(s), family.code(t)) for s, t in chosen]
    )
    from_target = kind == BACK_TRANSLATION and args.back_translation_from == "target"
    jobs = [
        job_for(direction if kind == DISTILLATION else direction[::-1], trained, from_target)
        for direction in directions
        if direction not in trained and all(family.tag(side) != NO_TAG for side in direction)
    ]
    if not any(jobs):
        raise UsageError(
            f"{kind}_ratio is set, but there is no untrained direction that it could make pairs for. "
            "Train on three or more languages, or set zero_shot_directions, or set the ratio to 0."
        )
    return [job for job in jobs if job]


def written_directions(
    trained: Sequence[Direction], family: Family, args: ZeroShotTrainingArguments
) -> list[Direction]:
    """Those that back-translation and distillation ask of their writer."""
    kinds = [kind for kind in (BACK_TRANSLATION, DISTILLATION) if kind in args.synthetic_ratios]
    return [hop for kind in kinds for job in plan_jobs(kind, trained, family, args) for hop in pairwise(job.route)]


def job_for(real_and_generated: Direction, trained: Sequence[Direction], from_anchor: bool = False) -> Job | None:
    anchor, third = real_and_generated
    partners = [other for pair in trained if anchor in pair for other in pair if other not in (anchor, third)]
    if not partners:
        return None
    if from_anchor:
        return Job(anchor, partners[0], (anchor, third))
    # Without a trained chain, as into a language that only the checkpoint knows, go directly.
    routes = [(partner, *(pivot_route((partner, third), trained) or ()), third) for partner in partners]
    route = min(routes, key=lambda route: (len(route) == 2 and route not in trained, len(route)))
    return Job(anchor, route[0], route)


def _retention_jobs(trained: Sequence[Direction], family: Family, retained: Sequence[str]) -> list[Job]:
    """From English if the data has it, or else from the language that is paired with the most others."""
    uses = Counter(language for direction in trained for language in direction)
    anchor = max(uses, key=lambda language: (base_language(language) == "en", uses[language]))
    partner = next(other for pair in trained if anchor in pair for other in pair if other != anchor)
    for language in retained:
        if not family.can_write(language):
            raise UsageError(f"retain has '{language}', which the starting checkpoint can't write. Correct the code.")
        if family.code(language) in languages_of(trained):
            raise UsageError(f"retain has '{language}', which the training data has too. Remove it from retain.")
    return [Job(anchor, partner, (anchor, language)) for language in dict.fromkeys(retained)]
