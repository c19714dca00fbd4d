"""Proposes how to read the files that hold several languages."""

import re
from dataclasses import replace
from itertools import islice
from pathlib import Path

from hf_zeroshot.data.discovery.file_names import pair_in, side_names, suffix_of
from hf_zeroshot.data.discovery.proposals import SAMPLE_ROWS, Proposal
from hf_zeroshot.data.readers import open_entry
from hf_zeroshot.data.readers.catalogues import is_keyed
from hf_zeroshot.data.readers.columns import holds_text
from hf_zeroshot.data.readers.keyed import text_column
from hf_zeroshot.data.readers.labels import SPLIT_WORDS
from hf_zeroshot.data.readers.language_names import code_without_variety, coded_language
from hf_zeroshot.data.readers.location import Location
from hf_zeroshot.data.readers.source import SplitLabel, sentence_of
from hf_zeroshot.data.readers.tables import DELIMITED, TABLE_SUFFIXES, WORKBOOKS
from hf_zeroshot.languages.codes import base_language
from hf_zeroshot.recipe.schema import Entry
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.text.identification import identify_language

# Where a table without a header may have its text: first, after a row's id, or after each side's id.
_USUAL_POSITIONS = ((1, 2), (2, 3), (2, 4), (3, 4))


def is_table(file: str, root: str) -> bool:
    """Tells whether the file holds several languages. One whose suffix allows both is judged by its first lines."""
    suffix = suffix_of(file)
    if suffix not in TABLE_SUFFIXES:
        return False
    location = Location(file, root)
    if suffix == ".txt":
        lines = [line for line in islice(location.lines(), SAMPLE_ROWS) if line.strip()]
        return 2 * sum("\t" in line.strip() for line in lines) > len(lines) or not side_names(file)
    if suffix == ".xml":
        with location.open() as opened:
            has_languages = re.search(rb"<(tmx|xliff|ref)\s", opened.read(1_000_000))
        return bool(has_languages) or not (side_names(file) or is_keyed(location))
    if text_column(location):
        return not side_names(file) or _opens_as_table(file, root)
    return not is_keyed(location) or (suffix == ".json" and not side_names(file) and _opens_as_table(file, root))


def _opens_as_table(file: str, root: str) -> bool:
    try:
        return bool(open_entry(Entry(table=file), root, "train"))
    except UsageError:
        return False


def table_proposals(file: str, sheet: str | None, root: str) -> list[Proposal]:
    """Proposes one corpus, or one for each split if the table has a split column."""
    try:
        source = open_entry(Entry(table=file, sheet=sheet, split="all"), root, "train")
    except UsageError:
        if suffix_of(file) in (*DELIMITED, *WORKBOOKS) and (proposal := _without_header(file, sheet, root)):
            return [proposal]
        raise
    headers = source.headers or {language: language for language in source.languages}
    tags = {header: coded_language(header) or language for language, header in headers.items()}
    # With `columns` in the recipe, a guess is settled, and training does not warn of it again.
    needs_columns = bool(source.guesses) or list(map(code_without_variety, tags.values())) != source.languages
    proposal = Proposal(tags, file, sheet, None, needs_columns, not source.headers, notes=list(source.guesses))
    if not source.has_splits:
        return [proposal]
    labels = dict.fromkeys(item.name for item in source.cells() if isinstance(item, SplitLabel))
    if unknown := [label for label in labels if label not in SPLIT_WORDS]:
        proposal.notes.append(f"{file}: the rows whose split is {', '.join(unknown[:5])} are left out.")
    return [replace(proposal, split=split) for split in SPLIT_WORDS if split in labels]


def _without_header(file: str, sheet: str | None, root: str) -> Proposal | None:
    """Takes the languages from the file's name: both, or one beside English. The text may show them the other way."""
    pair = pair_in(f"{Path(root).name}/{file}/{sheet or ''}")
    languages = pair or next((("en", name.tag) for name in side_names(file)), None)
    if languages is None or not (sides := _text_columns(file, sheet, root)):
        return None
    found = [identify_language(text, languages) for text in sides.values()]
    straight, swapped = (sum(a == b for a, b in zip(found, way, strict=True)) for way in (languages, languages[::-1]))
    if pair is None and (found.count("en") != 1 or base_language(languages[1]) == "en"):
        return None
    tags = dict(zip(sides, languages[::-1] if swapped > straight else languages, strict=True))
    order = " and ".join(f"column {position} as {tag}" for position, tag in tags.items())
    note = f"{file} names no languages in a header. By its name and text, read {order}."
    return Proposal(tags, file, sheet, needs_columns=True, notes=[note])


def _text_columns(file: str, sheet: str | None, root: str) -> dict[str, str]:
    """Finds the first two columns that hold text, and returns the top of each by its position."""
    for positions in _USUAL_POSITIONS:
        columns = dict(zip(("en", "de"), map(str, positions), strict=True))
        try:
            cells = islice(
                open_entry(Entry(table=file, sheet=sheet, columns=columns), root, "train").cells(), SAMPLE_ROWS
            )
            sides = list(zip(*(map(sentence_of, row) for row in cells if isinstance(row, list)), strict=True))
        except UsageError:
            break
        if sides and all(map(holds_text, sides)):
            return dict(zip(columns.values(), map(" ".join, sides), strict=True))
    return {}
