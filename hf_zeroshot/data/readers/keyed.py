"""Files of one language each whose texts are paired by key, not by line: messages of programs, and FLORES+."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from hf_zeroshot.data.readers.catalogues import is_keyed, texts_by_key
from hf_zeroshot.data.readers.location import Location
from hf_zeroshot.data.readers.records import RECORD_READERS, Record
from hf_zeroshot.data.readers.source import Source
from hf_zeroshot.runtime.errors import UsageError

TEXT_COLUMNS = ("text", "sentence")


def has_keys(location: Location) -> bool:
    """Tells whether a file in `files` is of a format that is paired by key."""
    return location.suffix in (".po", ".properties", *RECORD_READERS) or (
        location.suffix == ".xml" and is_keyed(location)
    )


def text_column(location: Location) -> str | None:
    """Returns the column with the text, if the file holds records of one language, as those of FLORES+ do."""
    if location.suffix not in RECORD_READERS:
        return None
    try:
        first = list(islice(RECORD_READERS[location.suffix](location), 2))
    except UsageError:
        if location.suffix == ".json":
            return None
        raise
    # A .json file of one line is an object of messages, which may well have a key called "text".
    if len(first) < (2 if location.suffix == ".json" else 1):
        return None
    return next((column for column in TEXT_COLUMNS if isinstance(first[0].get(column), str)), None)


def open_keyed(sides: Mapping[str, Location]) -> Source:
    """Opens one file a language. A key that a file lacks leaves that language's cell empty."""
    if lines := [side.name for side in sides.values() if not has_keys(side)]:
        raise UsageError(f"{lines[0]} has lines of text, and another side has keys. Give all sides in one format.")

    def texts_of(language: str, side: Location) -> Mapping[object, object]:
        if column := text_column(side):
            return texts_by_id(RECORD_READERS[side.suffix](side), column, side.name)
        if side.suffix in RECORD_READERS and side.suffix != ".json":
            raise UsageError(f"{side.name} has no column `text`. If it holds several languages, list it as a `table`.")
        return dict(texts_by_key(side, language).items())

    name = " and ".join(side.name for side in sides.values())
    version = repr(["by key", *(side.version for side in sides.values())])
    return Source(name, list(sides), version, lambda: paired_by_key(list(map(texts_of, sides, sides.values())), name))


def texts_by_id(records: Iterable[Record], column: str, name: str) -> dict[object, object]:
    """Maps each record's `id`, or else its number, to its text."""
    texts: dict[object, object] = {}
    for number, record in enumerate(records):
        if (key := str(record.get("id", number))) in texts:
            raise UsageError(f"{name} repeats an id, {key}, so its rows can't be aligned. Give each row its own.")
        texts[key] = record.get(column)
    return texts


def paired_by_key(sides: list[Mapping[object, object]], name: str) -> Iterator[list[object]]:
    """Yields a row for each key that any side has, in the order of the first side."""
    keys = dict.fromkeys(key for texts in sides for key in texts)
    if len(sides) > 1 and len(keys) == sum(map(len, sides)):
        raise UsageError(f"{name} share no key, so nothing can be paired. Check that they translate the same messages.")
    return ([texts.get(key) for texts in sides] for key in keys)
