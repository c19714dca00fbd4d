"""Directions between languages, and pivot routes over them."""

from collections import Counter, deque
from collections.abc import Collection, Iterable
from itertools import permutations

Direction = tuple[str, str]


def languages_of(directions: Iterable[Direction]) -> list[str]:
    return list(dict.fromkeys(language for direction in directions for language in direction))


def untrained_directions(trained: Collection[Direction]) -> list[Direction]:
    return [(s, t) for s, t in permutations(languages_of(trained), 2) if (s, t) not in trained]


def direction_kind(direction: Direction, trained: Collection[Direction], joined: Collection[Direction] = ()) -> str:
    if direction in joined:
        return "joined"
    if direction in trained:
        return "supervised"
    return "zero_shot" if set(direction) <= set(languages_of(trained)) else "retained"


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
