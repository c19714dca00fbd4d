"""Which columns of a table hold which languages."""

from collections.abc import Mapping, Sequence
from typing import Any

from hf_zeroshot.errors import UsageError
from hf_zeroshot.languages import base_language, is_language, tidy_code

# Valid codes, of very small languages but for `id`, that in a header mean something else.
_ORDINARY_NAMES = frozenset(
    [
        "id",
        "src",
        "tgt",
        "trg",
        "ref",
        "hyp",
        "url",
        "uri",
        "key",
        "doc",
        "row",
        "num",
        "len",
        "tag",
        "set",
        "cat",
        "age",
        "day",
        "sid",
        "uid",
        "pid",
        "tid",
        "gid",
        "idx",
        "seg",
        "seq",
        "pos",
        "txt",
        "raw",
        "new",
        "old",
        "alt",
        "aux",
        "bio",
        "top",
        "end",
        "min",
        "max",
        "sum",
        "avg",
        "val",
        "dev",
        "mt",
        "ts",
        "dt",
        "nr",
        "to",
    ]
)


def _plain(name: Any) -> str:
    return " ".join(str(name).split()).strip('"').strip().casefold()


def find_columns(names: Sequence[Any], wanted: Mapping[str, str] | None) -> dict[str, list[int]]:
    """For each language, the positions of the names that fit it."""
    found: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        if name is None:
            continue
        if wanted:
            languages = [language for language, column in wanted.items() if _plain(column) == _plain(name)]
        else:
            code = tidy_code(str(name).strip().strip('"'))
            languages = [code] if _names_a_language(code) else []
        for language in languages:
            found.setdefault(language, []).append(position)
    return found


def _names_a_language(code: str) -> bool:
    language, *qualifiers = code.replace("-", "_").split("_")
    # A script or a region, as in zho_Hans and pt-BR, but not the rest of `en_notes` or `doc_id`.
    qualified = all(part.isupper() or (len(part) == 4 and part.istitle()) or len(part) == 2 for part in qualifiers)
    identifier = [part.lower() for part in qualifiers] == ["id"] and base_language(code) != "id"
    return is_language(code) and language not in _ORDINARY_NAMES and qualified and not identifier


def is_header(names: Sequence[Any], wanted: Mapping[str, str] | None, fewest: int) -> bool:
    return len(find_columns(names, wanted)) >= (len(wanted) if wanted else fewest)


def choose_columns(names: Sequence[Any], wanted: Mapping[str, str] | None, fewest: int, origin: str) -> dict[str, int]:
    found = find_columns(names, wanted)
    shown = ", ".join(str(name)[:40] for name in names[:20] if name is not None)
    if wanted and (missing := [column for language, column in wanted.items() if language not in found]):
        raise UsageError(f"{origin} has no column '{missing[0]}'. Its columns are: {shown}. Correct `columns`.")
    if len(found) < (1 if wanted else fewest):
        raise UsageError(
            f"{origin} has too few columns named by a language code. Its columns are: {shown}. "
            "Name them in a header, or say which is which, as in columns: {es: Castellano, qu: Runasimi}."
        )
    for language, positions in found.items():
        if len(positions) > 1:
            raise UsageError(f"{origin} has {len(positions)} columns for '{language}'. Rename all but one.")
    return {language: found[language][0] for language in wanted or found}


def flattened(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """A record with the languages of its `translation` column as columns of their own."""
    nested = next((value for key, value in record.items() if _plain(key) == "translation"), None)
    if not isinstance(nested, Mapping):
        return record
    if isinstance(nested.get("language"), list):
        return dict(zip(nested["language"], nested["translation"], strict=True))
    return nested
