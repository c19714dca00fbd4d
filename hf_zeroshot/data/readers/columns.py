"""Which columns of a table hold which languages, from their names and from what they hold."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hf_zeroshot.data.readers.language_names import coded_language, is_major, named_language
from hf_zeroshot.data.readers.source import Wanted, sentence_of
from hf_zeroshot.languages.codes import parse_code
from hf_zeroshot.runtime.errors import UsageError

# Codes of large languages that are also short for identifier, machine translation, number, timestamp and category.
_TWO_MEANINGS = frozenset(["id", "mt", "no", "nr", "ts", "to", "cat"])
_IDENTIFIER = re.compile(r"\S*[\d_]\S*|\w+([./:#]\w+)+|[a-z]+[A-Z]\w*|\S+ \d+")
_SENTENCE_LIKE = re.compile(r"\s|[.!?]$")
_MALTESE = re.compile(r"[ħĦġĠċĊ]|\b(il|l|tal|fil|mill)-\w")


@dataclass(frozen=True)
class Columns:
    """Where each language is among a table's columns, and the warnings that the choice calls for."""

    positions: dict[str, int]
    guesses: list[str] = field(default_factory=list)


def plain_name(name: object) -> str:
    """Returns a header whatever its case, spaces and quotes."""
    return _header_text(name).casefold()


def _header_text(name: object) -> str:
    return " ".join(sentence_of(name).replace("\ufeff", "").split()).strip('"').strip()


def header_language(name: object) -> str | None:
    """Returns the language that a header gives by code or by name."""
    text = _header_text(name)
    return coded_language(text) or named_language(text)


def find_columns(names: Sequence[object], wanted: Wanted) -> dict[str, list[int]]:
    """Finds each language's positions among the names. A code goes before a name of the same language."""
    found: dict[str, list[int]] = {}
    if wanted:
        for language, column in wanted.items():
            if positions := [n for n, name in enumerate(names) if plain_name(name) == plain_name(column)]:
                found[language] = positions
        return found
    codes = [coded_language(_header_text(name)) for name in names]
    coded = {parsed.plain for code in codes if code and (parsed := parse_code(code))}
    for position, (name, code) in enumerate(zip(names, codes, strict=True)):
        if (named := header_language(name)) and (code or getattr(parse_code(named), "plain", named) not in coded):
            found.setdefault(named, []).append(position)
    return found


def is_header(names: Sequence[object], wanted: Wanted, fewest: int) -> bool:
    """Tells whether the row names all the wanted columns, or else at least `fewest` languages."""
    return len(find_columns(names, wanted)) >= (len(wanted) if wanted else fewest)


def choose_columns(
    names: Sequence[object],
    sample: Sequence[Sequence[object]],
    wanted: Wanted,
    fewest: int,
    origin: str,
    all_languages: bool = False,
) -> Columns:
    """Chooses the columns to read.

    Args:
        names: The header.
        sample: The first rows under it.
        wanted: The entry's `columns`, which are taken whatever they hold.
        fewest: How many languages the entry needs.
        origin: The table's name, for messages.
        all_languages: Whether the format keeps nothing but languages here, as a `translation` record does.
    """
    found = find_columns(names, wanted)
    shown = ", ".join(str(name)[:40] for name in names[:20] if name is not None)
    if wanted and (missing := [column for language, column in wanted.items() if language not in found]):
        raise UsageError(f"{origin} has no column '{missing[0]}'. Its columns are: {shown}. Correct `columns`.")
    guesses = [] if wanted else _settle_by_content(found, names, sample, origin, all_languages)
    if len(found) < (1 if wanted else fewest):
        raise UsageError(
            f"{origin} has too few columns named by a language code or name. Its columns are: {shown}. Say which is "
            "which, as in columns: {es: Original, qu: Traducción}, or, if it has no header, columns: {es: 1, qu: 2}."
        )
    for language, positions in found.items():
        if len(positions) > 1:
            raise UsageError(f"{origin} has {len(positions)} columns for '{language}'. Rename all but one.")
    return Columns({language: positions[0] for language, positions in found.items()}, guesses)


def _settle_by_content(
    found: dict[str, list[int]],
    names: Sequence[object],
    sample: Sequence[Sequence[object]],
    origin: str,
    all_languages: bool,
) -> list[str]:
    """Takes out of `found` the columns that only look like languages, and returns a warning for each close call."""
    texts = {
        position: [sentence_of(row[position]) if position < len(row) else "" for row in sample]
        for positions in found.values()
        for position in positions
    }
    has_words = {position: any(map(str.isalpha, "".join(cells))) for position, cells in texts.items()}
    guesses = []
    for language, position in [(language, n) for language, positions in found.items() for n in positions]:
        name, cells = _header_text(names[position]), texts[position]
        others = [texts[n] for n in texts if n != position and has_words[n]]
        small_and_named = not coded_language(name) and not is_major(language)
        if not (language in _TWO_MEANINGS and plain_name(name) == language) and not small_and_named:
            # Many a short header, such as `Loc` or `ln`, is also a code.
            beside_text = sum(map(holds_text, others)) > (1 if is_major(language) else 0)
            is_other = not holds_text(cells) or (
                not is_major(language) and len(others) > 1 and _holds_labels(cells, others)
            )
            is_language = not any(cells) or not others or (has_words[position] and not (beside_text and is_other))
        elif not holds_text(cells):
            is_language = False
        elif all_languages or (language == "mt" and _fraction(_MALTESE, cells) > 0.2):
            is_language = True
        else:
            is_language = not _holds_labels(cells, others) and not (len(others) > 1 and _echoes(cells, others))
            if not is_language:
                guesses.append(f"{origin}: the column '{name}' is not read as a language. If it is, set `columns`.")
            elif language != "no" and len(others) > 1:
                guesses.append(f"{origin}: the column '{name}' is read as a language. If it is not, set `columns`.")
        if not is_language:
            found[language].remove(position)
            if not found[language]:
                del found[language]
    return guesses


def holds_text(cells: Sequence[str]) -> bool:
    """Tells whether most of the filled cells are words, and not numbers, dates or identifiers."""
    filled = [cell[:200] for cell in cells if cell]
    return 2 * sum(_has_more_letters_than_digits(cell) and not _IDENTIFIER.fullmatch(cell) for cell in filled) > len(
        filled
    )


def holds_codes(cells: Sequence[str]) -> bool:
    """Tells whether at least half of the filled cells are codes of languages."""
    filled = [cell for cell in cells if cell]
    return bool(filled) and 2 * sum(len(cell) < 20 and bool(coded_language(cell)) for cell in filled) >= len(filled)


def _has_more_letters_than_digits(cell: str) -> bool:
    return sum(map(str.isalpha, cell)) > sum(map(str.isdigit, cell))


def _fraction(pattern: re.Pattern[str], cells: Sequence[str]) -> float:
    return sum(bool(pattern.search(cell)) for cell in cells) / max(1, sum(map(bool, cells)))


def _holds_labels(cells: Sequence[str], others: Sequence[Sequence[str]]) -> bool:
    """Tells whether it repeats a few values, or has bare words where the other columns have sentences."""
    if not others:
        return False
    repeats = 2 * len(set(cells)) <= min(len(set(other)) for other in others) and all(cells)
    return repeats or (
        _fraction(_SENTENCE_LIKE, cells) == 0 and all(_fraction(_SENTENCE_LIKE, o) > 0.5 for o in others)
    )


def _echoes(cells: Sequence[str], others: Sequence[Sequence[str]]) -> bool:
    """Tells whether half of its words are those of another column, as a machine translation's are the reference's."""
    words = [set(re.findall(r"\w+", cell.casefold())) for cell in cells]
    return any(
        2 * sum(len(row.intersection(re.findall(r"\w+", cell.casefold()))) for row, cell in zip(words, o, strict=True))
        >= sum(map(len, words))
        for o in others
    )


def flattened(record: Mapping[str, object]) -> Mapping[str, object]:
    """Returns a record with the languages of its `translation` column as columns of their own."""
    nested = next((value for key, value in record.items() if key.strip().casefold() == "translation"), None)
    if not isinstance(nested, Mapping):
        return record
    if isinstance(nested.get("language"), list) and isinstance(nested.get("translation"), list):
        return dict(zip(nested["language"], nested["translation"], strict=False))
    return nested
