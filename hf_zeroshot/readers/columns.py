"""Finds which of a table's columns, labels or units hold which languages, and which rows are of which split."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.languages import CODE_SHAPE, parse_code
from hf_zeroshot.common.sources import FIRST_RECORDS, Cells, RowWarning, Source, Wanted, sentence_of
from hf_zeroshot.readers.names import (
    code_without_variety,
    coded_language,
    is_major,
    merged_varieties,
    named_language,
    split_named,
)

ONLY_LATE = f"only after row {FIRST_RECORDS:,}. List the languages to read in `columns`."
SPLIT_HEADERS = ("split", "set", "subset", "partition", "data split", "data_split", "dataset")


@dataclass(frozen=True)
class Columns:
    """Where each language is among a table's columns, and the warnings that the choice calls for."""

    positions: dict[str, int]
    guesses: list[str] = field(default_factory=list)
    unknown: Sequence[str] = ()  # the headers of other text, which name no language


@dataclass(frozen=True)
class LanguageLabels:
    """Where rows such as `deu, eng, Hallo, Hello` have their two codes, and the two texts in those languages."""

    codes: Sequence[int]
    texts: Sequence[int]
    has_header: bool
    guesses: list[str] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class Table:
    """A sheet or a list of records, whose languages have been found."""

    name: str
    version: str
    header: Cells
    sample: Sequence[Cells]  # the first rows under the header
    layout: Columns | LanguageLabels
    cells_at: Callable[[Sequence[int]], Iterable[Cells | RowWarning]]  # reads these columns of every row


def open_table(table: Table, asked: str | None, default: str) -> Source:
    """Opens a table's languages. If it has a split column, only the rows of one split are read.

    Args:
        asked: The entry's `split`, of which `all` takes every row.
        default: The split that the entry is listed under.
    """
    position = _split_column(table)
    if position is None:
        refuse_split(table.name, asked)
        return _open_layout(table)
    if asked == "all":
        return replace(_open_layout(table), splits=partial(_splits_in, table, position))
    wanted = _split_of(asked or default)

    def cells_at(positions: Sequence[int]) -> Iterator[Cells | RowWarning]:
        is_empty = True
        for cells in table.cells_at([*positions, position]):
            if isinstance(cells, RowWarning):
                yield cells
            elif _split_of(cells[-1]) == wanted:
                is_empty = False
                yield cells[:-1]
        if is_empty:
            found = ", ".join(sorted(_splits_in(table, position))[:10])
            raise UsageError(f"{table.name} has no {wanted} rows, only {found}. Set `split` to one, or to all.")

    source = _open_layout(replace(table, version=table.version + wanted, cells_at=cells_at))
    guess = f"{table.name} has a `split` column, so only its {wanted} rows are read. For every row, set split: all."
    return replace(source, guesses=[*source.guesses, guess]) if asked is None and default == "train" else source


def refuse_split(name: str, asked: str | None) -> None:
    """Stops at an entry that asks for one split of a table that has none."""
    if asked not in (None, "all"):
        raise UsageError(f"{name} has no `split` column of train, validation and test. Remove the entry's split.")


def _split_column(table: Table) -> int | None:
    for position, name in enumerate(map(plain_name, table.header)):
        if name in SPLIT_HEADERS:
            labels = list(filter(None, _column(table.sample, position)))
            if sum(bool(split_named(label)) for label in labels) > (0 if "split" in name else len(labels) / 2):
                return position
    return None


def _split_of(cell: object) -> str:
    """Reads a row's split. A row without a label is for training."""
    label = sentence_of(cell).lower()
    return split_named(label) or label or "train"


def _splits_in(table: Table, position: int) -> set[str]:
    return {_split_of(cells[0]) for cells in table.cells_at([position]) if not isinstance(cells, RowWarning)}


def _open_layout(table: Table) -> Source:
    layout = table.layout
    if isinstance(layout, LanguageLabels):
        units = partial(_labelled_units, table, layout)
        source = open_units(table.name, f"{table.version}{layout}", units, None)
        return replace(source, headers={}, guesses=[*source.guesses, *layout.guesses])
    languages, positions = list(layout.positions), list(layout.positions.values())
    return Source(
        name=table.name,
        languages=languages,
        version=f"{table.version}{layout.positions}",
        cells=partial(table.cells_at, positions),
        headers=dict(zip(languages, texts_at(table.header, positions), strict=True)),
        guesses=layout.guesses,
        unknown_columns=layout.unknown,
    )


def texts_at(cells: Cells, positions: Iterable[int]) -> list[str]:
    """Takes the text of some cells of a row. It is empty where the row is too short."""
    return [sentence_of(cells[position]) if position < len(cells) else "" for position in positions]


def _column(rows: Iterable[Cells], position: int) -> list[str]:
    return [texts_at(row, [position])[0] for row in rows]


# Which columns of a table hold which languages, from their names and from what they hold.

# Codes of large languages that are also short for identifier, machine translation, number, timestamp and category.
_TWO_MEANINGS = frozenset(["id", "mt", "no", "nr", "ts", "to", "cat"])
_IDENTIFIER = re.compile(r"\S*[\d_]\S*|\w+([./:#]\w+)+|[a-z]+[A-Z]\w*|\S+ \d+")
_JUDGED_ROWS = 200
_SENTENCE_LIKE = re.compile(r"\s|[.!?]$")
_MALTESE = re.compile(r"[ħĦġĠċĊ]|\b(il|l|tal|fil|mill)-\w")


def plain_name(name: object) -> str:
    """Returns a header whatever its case, spaces and quotes."""
    return _header_text(name).casefold()


def _header_text(name: object) -> str:
    return " ".join(sentence_of(name).replace("\ufeff", "").split()).strip('"').strip()


def header_language(name: object) -> str | None:
    """Returns the language that a header gives by code or by name."""
    text = _header_text(name)
    return coded_language(text) or named_language(text)


def find_columns(names: Cells, wanted: Wanted) -> dict[str, list[int]]:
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


def is_header(names: Cells, wanted: Wanted, fewest: int) -> bool:
    """Tells whether the row names all the wanted columns, or else at least `fewest` languages."""
    return len(find_columns(names, wanted)) >= (len(wanted) if wanted else fewest)


def choose_columns(
    origin: str, names: Cells, sample: Sequence[Cells], wanted: Wanted, fewest: int, all_languages: bool = False
) -> Columns:
    """Chooses the columns to read.

    Args:
        origin: The table's name, for messages.
        names: The header.
        sample: The first rows under it.
        wanted: The entry's `columns`, which are taken whatever they hold.
        fewest: How many languages the entry needs.
        all_languages: Whether the format keeps nothing but languages here, as a `translation` record does.
    """
    found = find_columns(names, wanted)
    shown = ", ".join(str(name)[:40] for name in names[:20] if name is not None)
    if wanted and (missing := [column for language, column in wanted.items() if language not in found]):
        raise UsageError(f"{origin} has no column '{missing[0]}'. Its columns are: {shown}. Correct `columns`.")
    texts = {} if wanted else {position: _column(sample, position) for places in found.values() for position in places}
    worded = [position for position, cells in texts.items() if any(map(str.isalpha, "".join(cells)))]
    positions, guesses = dict[str, int](), []
    for language, position in [(language, position) for language, places in found.items() for position in places]:
        name, others = _header_text(names[position]), [texts[n] for n in worded if n != position]
        if wanted:
            is_language = True
        elif _is_ambiguous(name, language):
            is_language, guess = _settle(language, texts[position], others, all_languages)
            if guess:
                guesses.append(f"{origin}: the column '{name}' {guess}, set `columns`.")
        else:
            is_language = not _only_looks_like(language, texts[position], others)
        if is_language and positions.setdefault(language, position) != position:
            raise UsageError(f"{origin} has {len(found[language])} columns for '{language}'. Rename all but one.")
    if len(positions) < (1 if wanted else fewest):
        raise UsageError(
            f"{origin} has too few columns named by a language code or name. Its columns are: {shown}. Say which is "
            "which, as in columns: {es: Original, qu: Traducción}, or, if it has no header, columns: {es: 1, qu: 2}."
        )
    return Columns(positions, guesses, [] if wanted else _unknown_columns(names, sample, positions.values()))


def _is_ambiguous(name: str, language: str) -> bool:
    """Tells whether a header as often means something else: a code such as `id`, or a small language's name."""
    if coded_language(name):
        return name.casefold() == language and language in _TWO_MEANINGS
    return not is_major(language)


def _settle(language: str, cells: list[str], others: list[list[str]], all_languages: bool) -> tuple[bool, str]:
    """Tells by its text whether a column under an ambiguous header is a language, and words a close call."""
    if not holds_text(cells):
        return False, ""
    if all_languages or (language == "mt" and _fraction(_MALTESE, cells) > 0.2):
        return True, ""
    if _holds_labels(cells, others) or (len(others) > 1 and _echoes(cells, others)):
        return False, "is not read as a language. If it is"
    return True, "is read as a language. If it is not" if language != "no" and len(others) > 1 else ""


def _only_looks_like(language: str, cells: list[str], others: list[list[str]]) -> bool:
    """Tells whether a column holds numbers or labels, since many a short header, such as `Loc`, is also a code."""
    if not (any(cells) and others):
        return False
    is_beside_text = sum(map(holds_text, others)) > (1 if is_major(language) else 0)
    has_labels = not is_major(language) and len(others) > 1 and _holds_labels(cells, others)
    return not any(map(str.isalpha, "".join(cells))) or (is_beside_text and (has_labels or not holds_text(cells)))


def _unknown_columns(names: Cells, sample: Sequence[Cells], chosen: Iterable[int]) -> list[str]:
    columns = [_column(sample[:_JUDGED_ROWS], position) for position in range(len(names))]
    texts = [columns[position] for position in chosen]
    return [
        _header_text(name)
        for name, cells in zip(names, columns, strict=True)
        if holds_text(cells) and not header_language(name) and not _holds_labels(cells, texts)
    ]


def holds_text(cells: Sequence[str]) -> bool:
    """Tells whether most of the filled cells are words, and not numbers, dates or identifiers."""
    filled = [cell[:200] for cell in cells if cell]
    wordy = [cell for cell in filled if sum(map(str.isalpha, cell)) > sum(map(str.isdigit, cell))]
    return 2 * sum(not _IDENTIFIER.fullmatch(cell) for cell in wordy) > len(filled)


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


# Rows that name their own languages.

_SOURCE_HEADER = re.compile(r"(sl|src|source|from|input|orig(inal)?)([-_ ]?(text|sent\w*|seg\w*|lang\w*|code))*")
_TARGET_HEADER = re.compile(
    r"(tl|tgt|trg|target|to|output|ref(erence)?|translation)([-_ ]?(text|sent\w*|seg\w*|lang\w*|code))*"
)
# Many three-letter words are codes too, so a column of more different values is a word list.
_MOST_LABELS = 300


def language_labels(top: Sequence[Cells]) -> LanguageLabels | None:
    """Recognises, by its first rows, a table in which each row names its own languages."""
    first, rest = top[0], top[1:] or top
    columns = [_column(rest, position) for position in range(len(first))]
    codes = [n for n, cells in enumerate(columns) if _holds_codes(cells)]
    texts = [n for n, cells in enumerate(columns) if n not in codes and holds_text(cells)]
    if len(codes) < 2 or len(texts) < 2 or sum(bool(header_language(first[n])) for n in texts) > 1:
        return None
    if named_texts := _source_and_target(first, texts):
        return LanguageLabels(_source_and_target(first, codes) or codes[:2], named_texts, has_header=True)
    # A column of a few values names the corpus or the domain.
    varied = [n for n in texts if 2 * len(set(columns[n])) > len(rest)]
    has_header = not any(map(coded_language, texts_at(first, codes[:2])))
    named_codes = _source_and_target(first, codes) if has_header else None
    return LanguageLabels(named_codes or codes[:2], (varied if len(varied) > 1 else texts)[:2], has_header)


def _holds_codes(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells if cell]
    coded = sum(len(cell) < 20 and bool(coded_language(cell)) for cell in filled)
    return 0 < len(filled) <= 2 * coded and len(set(cells)) < _MOST_LABELS


def _source_and_target(header: Cells, positions: Sequence[int]) -> list[int] | None:
    found = [
        [n for n in positions if role.fullmatch(plain_name(header[n]))] for role in (_SOURCE_HEADER, _TARGET_HEADER)
    ]
    return [named[0] for named in found] if all(found) else None


def _labelled_units(table: Table, labels: LanguageLabels) -> Iterator[list["Side"] | RowWarning]:
    rows = (row for row in table.cells_at([*labels.codes, *labels.texts]) if not isinstance(row, RowWarning))
    for number, row in enumerate(rows, 1):
        source, target, source_text, target_text = map(sentence_of, row)
        if (source_code := parse_code(source)) and (target_code := parse_code(target)):
            yield [Side("", source_code.full, source_text), Side("", target_code.full, target_text)]
        else:
            yield RowWarning(f"row {number}", "a row that does not name its two languages is left out.")


# Units that state each text's language: those rows, TMX, XLIFF, gettext's catalogues and WMT's XML.


class Side(NamedTuple):
    """One language's text in a unit."""

    role: str  # the format's name for it, such as msgid; empty where it has none
    tag: str  # such as de-DE; empty where the file does not say
    text: str


def open_units(
    name: str, version: str, units: Callable[[], Iterable[list[Side] | RowWarning]], wanted: Wanted
) -> Source:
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
        sides: dict[str | None, Side] = {}
        for side in unit:
            language = language_of(side.role, side.tag)
            other = sides.setdefault(language, side)
            if not wanted and _spelling(other.tag) != _spelling(side.tag):
                raise UsageError(
                    f"{name} has both {other.tag} and {side.tag}. Choose, as in columns: {{{language}: {side.tag}, …}}."
                )
            if language and language not in languages:
                raise UsageError(f"{name} has '{side.tag}' {ONLY_LATE}")
        return [sides[language].text if language in sides else "" for language in languages]

    def cells() -> Iterator[list[str] | RowWarning]:
        return (unit if isinstance(unit, RowWarning) else row_of(unit) for unit in units())

    row_of(first[0])
    headers = {code: next(iter(found.values())) if len(found) == 1 else code for code, found in tags.items()}
    merges = [merged_varieties(code, found.values()) for code, found in tags.items() if not wanted]
    return Source(name, languages, f"{version}{wanted}", cells, headers, [f"{name}: {m}" for m in merges if m])


def _spelling(tag: str) -> str:
    return tag.strip().casefold().replace("_", "-")
