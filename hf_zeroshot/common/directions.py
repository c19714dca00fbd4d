"""Directions between languages, and pivot routes over them."""

from collections import Counter, deque
from collections.abc import Collection, Iterable
from itertools import permutations

Direction = tuple[str, str]


def languages_of(directions: Iterable[Direction]) -> list[str]:
    """Lists the directions' languages, each once."""
    return list(dict.fromkeys(language for direction in directions for language in direction))


def untrained_directions(trained: Collection[Direction], targets: Iterable[str] = ()) -> list[Direction]:
    """Lists the other directions among the trained languages, and those into `targets`, which have no pairs."""
    languages = languages_of(trained)
    among_them = [direction for direction in permutations(languages, 2) if direction not in trained]
    return among_them + [(source, target) for target in targets if target not in languages for source in languages]


def direction_kind(
    direction: Direction,
    trained: Collection[Direction],
    joined: Collection[Direction] = (),
    targets: Collection[str] = (),
    reads: Collection[str] = (),
) -> str:
    """Names the kind under which a direction is scored.

    Args:
        targets: The languages that were trained from monolingual text alone.
        reads: The languages that the model can read without any data.
    """
    if direction in joined:
        return "joined"
    if direction in trained:
        return "supervised"
    source, target = direction
    known = {*languages_of(trained), *targets}
    if target in known and source in known:
        return "monolingual" if source in targets or target in targets else "zero_shot"
    return "unseen_source" if target in known and source in reads else "retained"


def pivot_language(trained: Collection[Direction]) -> str | None:
    """Picks English, or else the language that is in the most trained directions."""
    counts = Counter(language for direction in trained for language in direction)
    return max(counts, key=lambda language: (_is_english(language), counts[language]), default=None)


def pivot_route(direction: Direction, trained: Collection[Direction]) -> list[str] | None:
    """Finds the languages in between on the shortest chain of trained directions, or None without a chain.

    Among chains of equal length, one through English wins: it usually has the most data.
    """
    source, target = direction
    hops = sorted(trained, key=lambda hop: (not _is_english(hop[1]), hop))
    routes = deque([[source]])
    reached = {source}
    while routes:
        route = routes.popleft()
        if route[-1] == target:
            return route[1:-1]
        for start, end in hops:
            if start == route[-1] and end not in reached:
                reached.add(end)
                routes.append([*route, end])
    return None


def _is_english(code: str) -> bool:
    # Not through `parse_code`, whose library an exported pipeline lacks.
    return code.lower().replace("-", "_").partition("_")[0] in ("en", "eng")
