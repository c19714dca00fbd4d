"""Anything that `load_dataset` opens."""

import os
import re
from collections.abc import Iterator, Mapping

from datasets import Dataset, IterableDataset, load_dataset, load_dataset_builder

from hf_zeroshot.data.cache import cache_path, fingerprint
from hf_zeroshot.data.readers.keyed import TEXT_COLUMNS, paired_by_key, texts_by_id
from hf_zeroshot.data.readers.location import resolve, stop_if_disk_is_full
from hf_zeroshot.data.readers.records import Record, open_records
from hf_zeroshot.data.readers.source import Source, Wanted
from hf_zeroshot.recipe.schema import Entry
from hf_zeroshot.runtime.errors import UsageError


def open_dataset(entry: Entry, root: str, split: str, streaming: bool, fewest: int) -> Source:
    """Opens the entry's `dataset`. `split` is the one to read if the entry names none."""
    name = entry.dataset or ""
    if os.path.isdir(resolve(name, root)):
        name = resolve(name, root)
    split = entry.split or split
    if entry.configs:
        sides = {code: _load(name, config, split, entry.revision, False) for code, config in entry.configs.items()}
        return _joined_by_id(f"{name} ({split})", sides, entry.columns or {})
    dataset = _load(name, entry.config, split, entry.revision, streaming)
    return open_loaded(f"{name} ({entry.config or 'default'}, {split})", dataset, entry.columns, fewest)


def open_loaded(name: str, dataset: Dataset | IterableDataset, wanted: Wanted = None, fewest: int = 2) -> Source:
    """Opens a dataset that is already loaded."""
    return open_records(name, getattr(dataset, "_fingerprint", name), lambda: _records(dataset), wanted, fewest)


def _records(dataset: Dataset | IterableDataset) -> Iterator[Record]:
    for batch in dataset.iter(1000):
        yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def _load(
    name: str, config: str | None, split: str, revision: str | None, streaming: bool
) -> Dataset | IterableDataset:
    try:
        if streaming or "train" in split:
            return load_dataset(name, config, split=split, revision=revision, streaming=streaming)
        return _load_alone(name, config, split, revision)
    except Exception as error:  # network, access, format and naming errors share no base class
        stop_if_disk_is_full(error)
        version = f", revision {revision}" if revision else ""
        raise UsageError(
            f"Can't open the dataset {name} (config {config}, split {split}{version}): "
            f"{error} Check those names. For a gated dataset, accept its terms and run `hf auth login`."
        ) from None


def _load_alone(name: str, config: str | None, split: str, revision: str | None) -> Dataset:
    """Fetches only the files of this split, where `load_dataset` would fetch and convert those of all.

    It has a cache of its own, so that the library never takes it for the whole dataset, and yet finds it offline.
    """
    folder = cache_path(fingerprint("dataset", name, split, revision))
    builder = load_dataset_builder(name, config, revision=revision, cache_dir=str(folder))
    files, named = builder.config.data_files or {}, re.findall(r"[\w.]+", split)
    if any(other in named for other in files):
        for other in [other for other in files if other not in named]:
            del files[other]
    builder.download_and_prepare(verification_mode="no_checks")
    return builder.as_dataset(split)


def _joined_by_id(name: str, sides: Mapping[str, Dataset], columns: Mapping[str, str]) -> Source:
    """Opens one config a language, as FLORES+ has."""
    text_columns = {}
    for language, dataset in sides.items():
        candidates = [columns[language]] if language in columns else TEXT_COLUMNS
        present = [column for column in candidates if column in dataset.column_names]
        if not present or "id" not in dataset.column_names:
            raise UsageError(
                f"The '{language}' config of {name} needs the columns id and {candidates[0]}, and has "
                f"{', '.join(dataset.column_names)}. Name the text's column in `columns`."
            )
        text_columns[language] = present[0]

    def cells() -> Iterator[list[object]]:
        return paired_by_key([texts_by_id(_records(sides[code]), text_columns[code], name) for code in sides], name)

    return Source(name, list(sides), repr([text_columns, [side._fingerprint for side in sides.values()]]), cells)
