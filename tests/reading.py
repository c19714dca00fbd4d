"""What tests of the readers share."""

import csv
import io

from hf_zeroshot.data.entries import Entries
from hf_zeroshot.readers import open_entry
from hf_zeroshot.recipe.schema import Data, Entry


def read(root, entry, direction=("en", "no")):
    sets = Entries(Data(root=str(root), test=[entry])).test_sets("test")
    found = next(pairs for pairs in sets if pairs.direction == direction)
    return list(zip(found.sources, found.references, strict=True))


def delimited(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def opened(folder, name, text, columns=None):
    (folder / name).write_bytes(text.encode())
    return open_entry(Entry(table=name, columns=columns), str(folder), "train")


def pairs_in(folder, name, text, columns=None):
    source = opened(folder, name, text, columns)
    return [tuple(row[source.languages.index(code)] for code in ("en", "de")) for row in source.rows()]
