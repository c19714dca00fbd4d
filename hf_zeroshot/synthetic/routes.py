"""Plans which real pairs are translated into which third language, and through which languages."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from hf_zeroshot.languages.directions import Direction, languages_of, pivot_language, pivot_route, untrained_directions
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.language_tags import NO_TAG
from hf_zeroshot.runtime.errors import UsageError


@dataclass(frozen=True)
class Route:
    """Takes real pairs of `real` and `pivot`, and translates one side along `languages` into the last of them."""

    real: str
    pivot: str
    languages: tuple[str, ...]

    @property
    def hops(self) -> list[Direction]:
        return list(pairwise(self.languages))


def zero_shot_directions(
    trained: Sequence[Direction], family: Family, chosen: Sequence[Sequence[str]] | None
) -> list[Direction]:
    """Lists the directions to make pairs for: those chosen, or else every untrained one that the model has tags for."""
    tags = family.languages
    wanted = untrained_directions(trained) if chosen is None else [(tags.code(s), tags.code(t)) for s, t in chosen]
    return [pair for pair in wanted if pair not in trained and all(tags.tag(side) != NO_TAG for side in pair)]


def route_to(real: str, generated: str, trained: Sequence[Direction], from_real: bool = False) -> Route | None:
    """Finds the shortest chain of trained directions into `generated` from a language that is paired with `real`."""
    pivots = [other for pair in trained if real in pair for other in pair if other not in (real, generated)]
    if not pivots:
        return None
    if from_real:
        return Route(real, pivots[0], (real, generated))
    # Without a trained chain, as into a language that only the checkpoint knows, go directly.
    chains = [(pivot, *(pivot_route((pivot, generated), trained) or ()), generated) for pivot in pivots]
    chain = min(chains, key=lambda chain: (len(chain) == 2 and chain not in trained, len(chain)))
    return Route(real, chain[0], chain)


def retention_routes(trained: Sequence[Direction], family: Family, retained: Sequence[str]) -> list[Route]:
    """Plans to translate the pivot language's real sentences into each retained language."""
    for language in retained:
        if not family.languages.can_write(language):
            raise UsageError(f"retain has '{language}', which the starting checkpoint can't write. Correct the code.")
        if family.languages.code(language) in languages_of(trained):
            raise UsageError(f"retain has '{language}', which the training data has too. Remove it from retain.")
    real = pivot_language(trained)
    assert real is not None
    other = next(side for pair in trained if real in pair for side in pair if side != real)
    return [Route(real, other, (real, language)) for language in dict.fromkeys(retained)]
