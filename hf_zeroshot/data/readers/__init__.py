"""Every kind of recipe entry, as rows with one cell a language."""

from hf_zeroshot.data.readers.hub import open_dataset
from hf_zeroshot.data.readers.lines import open_lines
from hf_zeroshot.data.readers.source import Source
from hf_zeroshot.data.readers.tables import open_table
from hf_zeroshot.recipe import Entry
from hf_zeroshot.runtime.errors import UsageError

__all__ = ["Source", "open_entry"]


def open_entry(entry: Entry, root: str, split: str, streaming: bool = False) -> Source:
    """Finds the entry's files and languages, without a pass over its text."""
    fewest = 1 if split == "monolingual" else 2
    if entry.files:
        source = open_lines(entry.files, root, streaming)
    elif entry.table:
        source = open_table(entry, root, streaming, fewest)
    else:
        source = open_dataset(entry, root, "train" if split == "monolingual" else split, streaming, fewest)
    if len(source.languages) < fewest:
        raise UsageError(f"{source.name} gives only {source.languages}. An entry in data.{split} needs two languages.")
    for language in {language for direction in entry.directions or () for language in direction}:
        if language not in source.languages:
            raise UsageError(
                f"directions names '{language}', but {source.name} has only {', '.join(source.languages)}. Correct it."
            )
    return source
