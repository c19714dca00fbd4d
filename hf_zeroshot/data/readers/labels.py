"""Columns that label a table's rows: with their split, or with the languages of their two texts."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from hf_zeroshot.data.readers.columns import header_language, holds_codes, holds_text, plain_name
from hf_zeroshot.data.readers.language_names import coded_language
from hf_zeroshot.data.readers.source import Doubt, Source, SplitLabel, sentence_of
from hf_zeroshot.data.readers.units import Side, open_units
from hf_zeroshot.languages.codes import parse_code
from hf_zeroshot.runtime.errors import UsageError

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

Cells = Sequence[object]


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
    guesses = [*source.guesses, *[guess] * (asked is None and default == "train")]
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
