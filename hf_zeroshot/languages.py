"""Language codes, directions and pivot routes."""

import re
from collections import deque
from collections.abc import Collection, Iterable
from itertools import permutations, product
from string import ascii_lowercase

import langcodes
from langcodes.data_dicts import MACROLANGUAGES

Direction = tuple[str, str]

CODE_SHAPE = re.compile(r"[A-Za-z]{2,3}([_-][A-Za-z0-9]{2,8}){0,2}")


def bare_code(tag: str) -> str:
    """`>>deu<<` and `__de__` without their brackets."""
    return tag.strip().strip("<>_")


def tidy_code(code: str) -> str:
    """One spelling for a code as typed: ` DE ` is `de`, and `DEU_Latn` is `deu_Latn`."""
    return re.sub(r"^[A-Za-z]+", lambda language: language[0].lower(), bare_code(code))


def _parse(code: str) -> langcodes.Language:
    return langcodes.Language.get(re.split("[_-]", bare_code(code))[0])


def is_language(code: str) -> bool:
    return bool(CODE_SHAPE.fullmatch(bare_code(code))) and _parse(code).is_valid()


def base_language(code: str) -> str:
    """The plain code behind any spelling: `zho_Hans`, `cmn` and `zh-CN` are all `zh`."""
    return (_parse(code).prefer_macrolanguage().language or code) if is_language(code) else code


def spellings(code: str) -> list[set[str]]:
    """What a user may call the language of a model's tag, from the most exact name to the loosest."""
    own = [{code, bare_code(code)}]
    if not is_language(code):
        return own
    language = _parse(code)
    exact = {language.language or code, re.split("[_-]", bare_code(code))[0]}
    three_letters = {language.to_alpha3()} if language.language else set()
    return [*own, exact | three_letters, {base_language(code)}, {MACROLANGUAGES.get(language.language or "", code)}]


def english_name(code: str) -> str:
    return _parse(code).display_name()


def two_letter_codes() -> list[str]:
    return [code for code in map("".join, product(ascii_lowercase, repeat=2)) if is_language(code)]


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


def pivot_route(direction: Direction, trained: Collection[Direction]) -> list[str] | None:
    """The languages in between on the shortest chain of trained directions, or None without a chain.

    Among chains of equal length, one through English wins: it usually has the most data.
    """
    source, target = direction
    hops = sorted(trained, key=lambda hop: (base_language(hop[1]) != "en", hop))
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
