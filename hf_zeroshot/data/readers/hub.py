"""Anything that `load_dataset` opens."""

import os
from collections.abc import Iterator, Mapping

from datasets import Dataset, IterableDataset, load_dataset

from hf_zeroshot.data.readers.location import resolve, stop_if_disk_is_full
from hf_zeroshot.data.readers.records import open_records
from hf_zeroshot.data.readers.source import Source, Wanted
from hf_zeroshot.recipe import Entry
from hf_zeroshot.runtime.errors import UsageError

_TEXT_COLUMNS = ("text", "sentence")


def open_dataset(entry: Entry, root: str, split: str, streaming: bool, fewest: int) -> Source:
    """The entry's `dataset`. `split` is the one to read if the entry names none."""
    name = entry.dataset or ""
    if os.path.isdir(resolve(name, root)):
        name = resolve(name, root)
    split = entry.split or split
    if entry.configs:
        return _joined_by_id(name, entry.configs, split, entry.columns or {})
    return open_loaded(
        f"{name} ({entry.config or 'default'}, {split})",
        _load(name, entry.config, split, streaming),
        entry.columns,
        fewest,
    )


def open_loaded(name: str, dataset: Dataset | IterableDataset, wanted: Wanted = None, fewest: int = 2) -> Source:
    """A dataset that is already open."""

    def records() -> Iterator[dict[str, object]]:
        if not hasattr(dataset, "iter"):
            yield from dataset
            return
        for batch in dataset.iter(1000):
            yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))

    return open_records(name, getattr(dataset, "_fingerprint", name), records, wanted, fewest)


def _load(name: str, config: str | None, split: str, streaming: bool) -> Dataset | IterableDataset:
    try:
        return load_dataset(name, config, split=split, streaming=streaming)
    except Exception as error:  # network, access, format and naming errors share no base class
        stop_if_disk_is_full(error)
        raise UsageError(
            f"Can't open the dataset {name} (config {config}, split {split}): {error} "
            "Check those three names. For a gated dataset, accept its terms and run `hf auth login`."
        ) from None


def _joined_by_id(name: str, configs: Mapping[str, str], split: str, columns: Mapping[str, str]) -> Source:
    """One config a language, as in FLORES+."""
    datasets = {language: _load(name, config, split, streaming=False) for language, config in configs.items()}
    text_columns = {}
    for language, dataset in datasets.items():
        candidates = [columns[language]] if language in columns else _TEXT_COLUMNS
        present = [column for column in candidates if column in dataset.column_names]
        if not present or "id" not in dataset.column_names:
            raise UsageError(
                f"{name} ({configs[language]}) needs the columns id and {candidates[0]}, and has "
                f"{', '.join(dataset.column_names)}. Name the text's column in `columns`."
            )
        text_columns[language] = present[0]

    def cells() -> Iterator[list[object]]:
        texts = []
        for language, dataset in datasets.items():
            texts.append(dict(zip(dataset["id"][:], dataset[text_columns[language]][:], strict=True)))
            if len(texts[-1]) < len(dataset):
                raise UsageError(f"{name} ({configs[language]}) repeats an id, so its rows can't be aligned.")
        for row_id in dict.fromkeys(row_id for by_id in texts for row_id in by_id):
            yield [by_id.get(row_id) for by_id in texts]

    version = repr([text_columns, [dataset._fingerprint for dataset in datasets.values()]])
    return Source(f"{name} ({split})", list(configs), version, cells)
