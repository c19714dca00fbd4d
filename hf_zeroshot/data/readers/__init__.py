"""Opens every kind of recipe entry as rows with one cell a language."""

import os
from collections.abc import Iterator

from hf_zeroshot.data.readers.hub import open_dataset
from hf_zeroshot.data.readers.keyed import has_keys, open_keyed
from hf_zeroshot.data.readers.labels import rows_of_split
from hf_zeroshot.data.readers.lines import open_lines
from hf_zeroshot.data.readers.location import Location
from hf_zeroshot.data.readers.source import Source
from hf_zeroshot.data.readers.tables import open_table
from hf_zeroshot.recipe.schema import Entry
from hf_zeroshot.runtime.errors import UsageError


def open_entry(entry: Entry, root: str, split: str, streaming: bool = False) -> Source:
    """Finds the entry's files and languages, without a pass over its text.

    Args:
        split: The list of the recipe's `data` that the entry is in.
    """
    fewest, wanted_split = (1, "train") if split == "monolingual" else (2, split)
    if entry.files:
        sides = {language: Location(name, root, streaming) for language, name in entry.files.items()}
        source = open_keyed(sides) if any(map(has_keys, sides.values())) else open_lines(sides)
    elif entry.table:
        source = rows_of_split(open_table(entry, root, streaming, fewest), entry.split, wanted_split)
    else:
        source = open_dataset(entry, root, wanted_split, streaming, fewest)
    if len(source.languages) < fewest:
        raise UsageError(f"{source.name} gives only {source.languages}. An entry in data.{split} needs two languages.")
    for language in {language for direction in entry.directions or () for language in direction}:
        if language not in source.languages:
            raise UsageError(
                f"directions names '{language}', but {source.name} has only {', '.join(source.languages)}. Correct it."
            )
    return source


def table_rows(path: str | os.PathLike[str]) -> Iterator[dict[str, str]]:
    """Yields the rows of any table that names its languages, as text by language code, without cleaning them."""
    source = open_entry(Entry(table=os.path.abspath(os.path.expanduser(path)), split="all"), ".", "train")
    for row in source.rows(keep_line_breaks=True):
        yield {language: text for language, text in zip(source.languages, row, strict=True) if text}
