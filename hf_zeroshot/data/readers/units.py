"""Formats that state each text's language themselves: TMX, XLIFF, gettext catalogues and WMT's XML."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import islice
from typing import NamedTuple

from hf_zeroshot.data.readers.language_names import plain_tag
from hf_zeroshot.data.readers.records import FIRST_RECORDS
from hf_zeroshot.data.readers.source import Doubt, Source, Wanted
from hf_zeroshot.languages.codes import CODE_SHAPE
from hf_zeroshot.runtime.errors import UsageError


class Side(NamedTuple):
    """One language's text in a unit."""

    role: str  # the format's name for it, such as msgid; empty where it has none
    tag: str  # such as de-DE; empty where the file does not say
    text: str


Units = Callable[[], Iterable[list[Side] | Doubt]]


def open_units(name: str, version: str, units: Units, wanted: Wanted) -> Source:
    """`de-DE` counts as `de`, unless `columns` asks for it by its whole name. `columns` may also name roles."""
    first = [unit for unit in islice(units(), FIRST_RECORDS) if not isinstance(unit, Doubt)]
    kinds = list(dict.fromkeys((side.role, side.tag) for unit in first for side in unit))
    if not kinds:
        raise UsageError(f"{name} is empty: it holds no finished translation. Check that it is the right file.")
    asked = {_spelling(column): language for language, column in (wanted or {}).items()}

    def example(unit: list[Side]) -> str:
        return f"columns: {{en: {unit[0].role or unit[0].tag}, de: {unit[-1].role or unit[-1].tag}}}"

    @cache
    def language_of(role: str, tag: str) -> str | None:
        if wanted:
            return asked.get(role) or asked.get(_spelling(tag)) or asked.get(plain_tag(tag))
        if not CODE_SHAPE.fullmatch(plain_tag(tag)):
            raise UsageError(f"{name} does not say what language its {role or 'text'} is in. Set {example(first[0])}.")
        return plain_tag(tag)

    headers = {language: tag or role for role, tag in kinds if (language := language_of(role, tag))}
    if missing := [column for language, column in (wanted or {}).items() if language not in headers]:
        shown = ", ".join(dict.fromkeys(label for kind in kinds for label in kind if label))
        raise UsageError(f"{name} has no column '{missing[0]}'. Its columns are: {shown}. Correct `columns`.")
    languages = list(wanted or headers)

    def row_of(unit: list[Side]) -> list[str]:
        sides: dict[str, Side] = {}
        for side in unit:
            if (language := language_of(side.role, side.tag)) is None:
                continue
            other = sides.setdefault(language, side)
            if not wanted and _spelling(other.tag) != _spelling(side.tag):
                raise UsageError(
                    f"{name} has both {other.tag} and {side.tag}. Choose, as in columns: {{{language}: {side.tag}, …}}."
                )
            if language not in languages:
                raise UsageError(
                    f"{name} has '{side.tag}' only after row {FIRST_RECORDS:,}. List its languages in `columns`."
                )
        return [sides[language].text if language in sides else "" for language in languages]

    def cells() -> Iterator[list[str] | Doubt]:
        return (unit if isinstance(unit, Doubt) else row_of(unit) for unit in units())

    row_of(first[0])
    return Source(name, languages, f"{version}{wanted}", cells, headers)


def _spelling(tag: str) -> str:
    return tag.strip().casefold().replace("_", "-")
