"""Finds which of a table's columns, labels or units hold which languages."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from itertools import islice

import langcodes
from language_data.names import code_to_names, normalize_name

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.languages import CODE_SHAPE, base_language, parse_code, tidy_code
from hf_zeroshot.readers.source import FIRST_RECORDS, Doubt, Source, SplitLabel, Wanted, sentence_of

Cells = Sequence[object]

# Valid codes and names of very small languages, which in a header mean something else.
_ORDINARY_WORDS = re.compile(
    "src|tgt|trg|ref|hyp|url|uri|key|doc|row|num|len|tag|set|age|day|sid|uid|pid|tid|gid|idx|seg|seq|pos|txt|raw|new|"
    "old|alt|aux|bio|top|end|min|max|sum|avg|val|dev|dt|yes|the|and|label|tema|male"
)
_UNLISTED_NAMES = {"castellano": "es", "castilian": "es", "farsi": "fa", "mandarin": "zh", "tagalog": "tl"}
_QUALIFIED = re.compile(r"(?P<name>[^(\[]+?) ?[(\[](?P<qualifier>[^()\[\]]*)[)\]]")
_SCRIPT_OF = {
    "simplified": "Hans",
    "traditional": "Hant",
    "taiwan": "Hant",
    "hong kong": "Hant",
    "latin": "Latn",
    "cyrillic": "Cyrl",
    "arabic": "Arab",
}
_LONGEST_NAME = 60
# Shorter names in third languages are too often ordinary words.
_SHORTEST_FOREIGN_NAME = 5


def coded_language(text: str) -> str | None:
    """Returns the text as a tidy code, if it is one: `DE`, `zho_Hans` and `pt-BR`, but not `src` or `en_notes`."""
    code = parse_code(text)
    if code is None or _ORDINARY_WORDS.fullmatch(_typed_language(text)):
        return None
    is_word = code.variant is not None and "@" not in text and code.variant.upper() not in text
    is_identifier = text.endswith(("_id", "-id", "_ID", "-ID")) and code.base != "id"
    return None if is_word or is_identifier else tidy_code(text)


@lru_cache(maxsize=1000)
def named_language(text: str) -> str | None:
    """Returns the code of `German`, `alemán`, `German(de)` or `Chinese (Traditional)`, but not of `German notes`."""
    if len(text) > _LONGEST_NAME:
        return None
    if not (parts := _QUALIFIED.fullmatch(text)):
        return _code_of_name(text)
    name, qualifier = parts["name"], parts["qualifier"].strip()
    if (coded := coded_language(name)) and base_language(coded) == base_language(_code_of_name(qualifier) or ""):
        return code_without_variety(coded)
    if (named := _code_of_name(name)) is None:
        return None
    if (coded := coded_language(qualifier)) and base_language(coded) == base_language(named):
        return code_without_variety(coded)
    script = next((script for word, script in _SCRIPT_OF.items() if word in qualifier.lower()), None)
    is_misplaced = script in ("Hans", "Hant") and base_language(named) not in ("zh", "yue")
    return code_without_variety(f"{named}-{script}") if script and not is_misplaced else named


def _code_of_name(text: str) -> str | None:
    name = normalize_name(text)
    if name in _UNLISTED_NAMES or not name or _ORDINARY_WORDS.fullmatch(name):
        return _UNLISTED_NAMES.get(name)
    for written_in in ("en", None):
        try:
            found = langcodes.find(name, written_in)
        except LookupError:
            continue
        # `find` also accepts whatever begins with a name.
        code = found.language or ""
        names = {place: normalize_name(spelt) for place, spelt in code_to_names(str(found)).items()}
        known_abroad = is_major(code) and len(name) >= _SHORTEST_FOREIGN_NAME and name in names.values()
        if known_abroad or name in (names.get("en"), names.get(code)):
            return code_without_variety(str(found))
    return None


def is_major(code: str) -> bool:
    """Tells whether the language has a two-letter code."""
    return len(base_language(code)) == 2


def code_without_variety(tag: str) -> str:
    """Drops a tag's region, but neither an unusual script nor its spelling: `deu-AT` is `deu`, `zh-TW` is `zh_Hant`."""
    code = parse_code(tag)
    script = code.plain.partition("_")[2] if code else ""
    return "_".join(filter(None, (_typed_language(tag), script)))


def _typed_language(tag: str) -> str:
    return re.split("[-_]", tidy_code(tag))[0]


# Formats that state each text's language themselves: TMX, XLIFF, gettext catalogues and WMT's XML.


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
            for side in unit:
                if not wanted and (side.role, side.tag) not in met:
                    met.add((side.role, side.tag))
                    language = code_without_variety(side.tag)
                    if merged := merged_varieties(language, [*tags[language].values(), side.tag]):
                        yield Doubt(f"unit {number}", merged)

    row_of(first[0])
    headers = {code: next(iter(found.values())) if len(found) == 1 else code for code, found in tags.items()}
    merges = [merged_varieties(code, found.values()) for code, found in tags.items() if not wanted]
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


# Which columns of a table hold which languages, from their names and from what they hold.

# Codes of large languages that are also short for identifier, machine translation, number, timestamp and category.
_TWO_MEANINGS = frozenset(["id", "mt", "no", "nr", "ts", "to", "cat"])
_IDENTIFIER = re.compile(r"\S*[\d_]\S*|\w+([./:#]\w+)+|[a-z]+[A-Z]\w*|\S+ \d+")
_JUDGED_ROWS = 200
_SENTENCE_LIKE = re.compile(r"\s|[.!?]$")
_MALTESE = re.compile(r"[ħĦġĠċĊ]|\b(il|l|tal|fil|mill)-\w")


@dataclass(frozen=True)
class Columns:
    """Where each language is among a table's columns, and the warnings that the choice calls for."""

    positions: dict[str, int]
    guesses: list[str] = field(default_factory=list)
    unknown: Sequence[str] = ()  # the headers of other text, which name no language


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
    for language, places in found.items():
        if len(places) > 1:
            raise UsageError(f"{origin} has {len(places)} columns for '{language}'. Rename all but one.")
    positions = {language: places[0] for language, places in found.items()}
    unknown = [] if wanted else _unknown_columns(names, sample, list(positions.values()))
    return Columns(positions, guesses, unknown)


def _unknown_columns(names: Cells, sample: Sequence[Cells], chosen: Sequence[int]) -> list[str]:
    columns = list(zip(*(texts_at(row, range(len(names))) for row in sample[:_JUDGED_ROWS]), strict=True))
    return [
        _header_text(name)
        for name, cells in zip(names, columns, strict=False)
        if holds_text(cells) and not header_language(name) and not _holds_labels(cells, [columns[n] for n in chosen])
    ]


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


# Columns that label a table's rows: with their split, or with the languages of their two texts.

SPLIT_WORDS = {
    "train": "train(?:ing)?",
    "test": "devtest|test(?:ing)?|tst|eval(?:uation)?|h[eo]ld[-_ ]?out",
    "validation": "dev(?:elopment)?|val(?:id(?:ation)?)?|tun(?:e|ing)",
}
_SPLIT_HEADERS = ("split", "set", "subset", "partition", "data split", "data_split", "dataset")
_SOURCE_HEADER = re.compile(r"(sl|src|source|from|input|orig(inal)?)([-_ ]?(text|sent\w*|seg\w*|lang\w*|code))*")
_TARGET_HEADER = re.compile(
    r"(tl|tgt|trg|target|to|output|ref(erence)?|translation)([-_ ]?(text|sent\w*|seg\w*|lang\w*|code))*"
)
# Many three-letter words are codes too, so a column of more different values is a word list.
_MOST_LABELS = 300


def texts_at(cells: Cells, positions: Iterable[int]) -> list[str]:
    """Takes the text of some cells of a row. It is empty where the row is too short."""
    return [sentence_of(cells[position]) if position < len(cells) else "" for position in positions]


def _split_named(label: str) -> str | None:
    return next((split for split, words in SPLIT_WORDS.items() if re.fullmatch(words, label, re.IGNORECASE)), None)


def split_column(names: Cells, sample: Sequence[Cells]) -> int | None:
    """Finds the column, if there is one, that says of each row whether it is for training, validation or testing."""
    for position, name in enumerate(names):
        if plain_name(name) in _SPLIT_HEADERS:
            labels = [label for row in sample for label in texts_at(row, [position]) if label]
            named = sum(bool(_split_named(label)) for label in labels)
            if named > (0 if "split" in plain_name(name) else len(labels) / 2):
                return position
    return None


def split_label(cells: Cells, position: int) -> SplitLabel:
    """Reads a row's split. A row without a label is for training."""
    label = texts_at(cells, [position])[0].lower()
    return SplitLabel(_split_named(label) or label or "train")


def rows_of_split(source: Source, asked: str | None, default: str) -> Source:
    """Narrows a table with a split column to the rows of one split.

    Args:
        asked: The entry's `split`, of which `all` takes every row.
        default: The split that the entry is listed under.
    """
    if asked == "all" or (asked is None and not source.has_splits):
        return source
    if not source.has_splits:
        raise UsageError(
            f"{source.name} has no `split` column of train, validation and test. Remove the entry's split."
        )
    wanted = split_label([asked or default], 0)

    def cells() -> Iterator[Cells | Doubt]:
        label, labels = wanted, set()
        for item in source.cells():
            if isinstance(item, SplitLabel):
                labels.add(label := item)
            elif label == wanted:
                yield item
        if wanted not in labels:
            found = ", ".join(sorted(label.name for label in labels)[:10])
            raise UsageError(f"{source.name} has no {wanted.name} rows, only {found}. Set `split` to one, or to all.")

    guess = (
        f"{source.name} has a `split` column, so only its {wanted.name} rows are read. For every row, set split: all."
    )
    guesses = [*source.guesses, guess] if asked is None and default == "train" else source.guesses
    return replace(source, version=f"{source.version}{wanted}", cells=cells, guesses=guesses)


@dataclass(frozen=True)
class LanguageLabels:
    """Where rows such as `deu, eng, Hallo, Hello` have their two codes, and the two texts in those languages."""

    codes: Sequence[int]
    texts: Sequence[int]
    has_header: bool


def language_labels(top: Sequence[Cells]) -> LanguageLabels | None:
    """Recognises, by its first rows, a table in which each row names its own languages."""
    first, rest = top[0], top[1:] or top
    columns = list(zip(*(texts_at(row, range(len(first))) for row in rest), strict=True))
    codes = [n for n, cells in enumerate(columns) if holds_codes(cells) and len(set(cells)) < _MOST_LABELS]
    texts = [n for n, cells in enumerate(columns) if n not in codes and holds_text(cells)]
    names = [plain_name(name) for name in first]
    if len(codes) < 2 or len(texts) < 2 or sum(bool(header_language(first[n])) for n in texts) > 1:
        return None

    def by_role(positions: list[int]) -> list[int]:
        return [
            n
            for role in (_SOURCE_HEADER, _TARGET_HEADER)
            for n in [p for p in positions if role.fullmatch(names[p])][:1]
        ]

    has_roles = len(by_role(texts)) == 2
    if not has_roles:
        # A column of a few values names the corpus or the domain.
        varied = [n for n in texts if 2 * len(set(columns[n])) > len(rest)]
        texts = varied if len(varied) > 1 else texts
    has_header = has_roles or not any(map(coded_language, texts_at(first, codes[:2])))
    return LanguageLabels(
        by_role(codes) if has_header and len(by_role(codes)) == 2 else codes[:2],
        by_role(texts) if has_roles else texts[:2],
        has_header,
    )


def open_labelled(
    name: str, version: str, rows: Callable[[], Iterable[Cells]], labels: LanguageLabels, split_at: int | None
) -> Source:
    """Opens rows that name their own languages. A row whose labels are not codes is left out, with a warning."""

    def units() -> Iterator[list[Side] | Doubt | SplitLabel]:
        for number, cells in enumerate(rows(), 1):
            codes = [parse_code(label) for label in texts_at(cells, labels.codes)]
            if split_at is not None:
                yield split_label(cells, split_at)
            if all(codes):
                texts = texts_at(cells, labels.texts)
                yield [Side("", code.full, text) for code, text in zip(codes, texts, strict=True) if code]
            else:
                yield Doubt(f"row {number}", "a row that does not name its two languages is left out.")

    return replace(open_units(name, f"{version}{labels}", units, None), headers={}, has_splits=split_at is not None)
