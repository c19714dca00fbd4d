"""Formats that state each text's language themselves: TMX, XLIFF, gettext catalogues and WMT's XML."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice

from hf_zeroshot.data.readers.language_names import code_without_variety
from hf_zeroshot.data.readers.source import FIRST_RECORDS, Doubt, Source, SplitLabel, Wanted
from hf_zeroshot.languages.codes import CODE_SHAPE, parse_code
from hf_zeroshot.runtime.errors import UsageError


@dataclass(frozen=True, slots=True)
class Side:
    """One language's text in a unit."""

    role: str  # the format's name for it, such as msgid; empty where it has none
    tag: str  # such as de-DE; empty where the file does not say
    text: str


Units = Callable[[], Iterable[list[Side] | Doubt | SplitLabel]]


def open_units(name: str, version: str, units: Units, wanted: Wanted) -> Source:
    """Opens a file's units as rows. `columns` may name tags or roles.

    `de-DE` counts as `de`, unless `columns` asks for it by its whole name. A script always stays: `zh-TW` is `zh_Hant`.
    """
    first = [unit for unit in islice(units(), FIRST_RECORDS) if isinstance(unit, list)]
    kinds = list(dict.fromkeys((side.role, side.tag) for unit in first for side in unit))
    if not kinds:
        raise UsageError(f"{name} is empty: it holds no finished translation. Check that it is the right file.")
    asked = {_spelling(column): language for language, column in (wanted or {}).items()}

    @cache
    def language_of(role: str, tag: str) -> str | None:
        if wanted:
            return asked.get(role) or asked.get(_spelling(tag)) or asked.get(_spelling(code_without_variety(tag)))
        if not CODE_SHAPE.fullmatch(code_without_variety(tag)):
            source, target = (side.role or side.tag for side in (first[0][0], first[0][-1]))
            raise UsageError(
                f"{name} does not say what language its {role or 'text'} is in. "
                f"Set columns: {{en: {source}, de: {target}}}."
            )
        return code_without_variety(tag)

    tags: dict[str, dict[str, str]] = {}  # for each language, its tags or else its role, by their spelling
    for role, tag in kinds:
        if language := language_of(role, tag):
            tags.setdefault(language, {})[_spelling(tag)] = tag or role
    if missing := [column for language, column in (wanted or {}).items() if language not in tags]:
        shown = ", ".join(dict.fromkeys(label for kind in kinds for label in kind if label))
        raise UsageError(f"{name} has no column '{missing[0]}'. Its columns are: {shown}. Correct `columns`.")
    languages = list(wanted or tags)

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

    def cells() -> Iterator[list[str] | Doubt | SplitLabel]:
        met = set(kinds)
        for number, unit in enumerate(units(), 1):
            if not isinstance(unit, list):
                yield unit
                continue
            yield row_of(unit)
            for side in () if wanted else unit:
                if (side.role, side.tag) not in met:
                    met.add((side.role, side.tag))
                    language = code_without_variety(side.tag)
                    if merged := merged_varieties(language, [*tags[language].values(), side.tag]):
                        yield Doubt(f"unit {number}", merged)

    row_of(first[0])
    headers = {code: next(iter(found.values())) if len(found) == 1 else code for code, found in tags.items()}
    merges = () if wanted else (merged_varieties(code, found.values()) for code, found in tags.items())
    return Source(name, languages, f"{version}{wanted}", cells, headers, [f"{name}: {m}" for m in merges if m])


def merged_varieties(language: str, tags: Iterable[str]) -> str | None:
    """Words what happens if the tags, which all count as one language, name different varieties of it."""
    varieties = {code.variety: code for tag in tags if (code := parse_code(tag))}
    if len(varieties) < 2:
        return None
    named = [code for code in varieties.values() if code.variety]
    return (
        f"{' and '.join(map(str, varieties.values()))} are merged as '{language}'. To keep a variety apart, give it a "
        f"code of its own, such as {named[0].full}, in `files` or `columns`."
    )


def _spelling(tag: str) -> str:
    return tag.strip().casefold().replace("_", "-")
