"""The datasets that users hand to the trainer: text in a `translation` column, or rows already tokenised."""

import copy
import inspect
import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import permutations
from typing import Any, TypeAlias

import numpy as np
from datasets import Dataset, IterableDataset
from transformers import DataCollatorForSeq2Seq, PreTrainedModel, PreTrainedTokenizerBase

from hf_zeroshot.data.collation import row_example
from hf_zeroshot.data.corpus import Corpus, warn_of_unknown_tokens
from hf_zeroshot.data.entries import StoredEntry
from hf_zeroshot.data.pairs import clean_pairs
from hf_zeroshot.data.readers.columns import flattened
from hf_zeroshot.data.readers.hub import open_loaded
from hf_zeroshot.data.readers.source import sentence_of
from hf_zeroshot.languages.directions import Direction
from hf_zeroshot.models.backbone import IGNORED_LABEL
from hf_zeroshot.models.batch import Inputs
from hf_zeroshot.models.family import Example, Family
from hf_zeroshot.recipe import Entry, Filters
from hf_zeroshot.runtime.errors import UsageError

logger = logging.getLogger(__name__)

# The stock trainer takes anything that can be indexed or iterated.
Rows: TypeAlias = Any

_ONLY_WHAT_CANNOT_TRAIN = Filters(max_length_ratio=None, untranslated=False, duplicates=False, held_out=False)


def first_row(dataset: Rows) -> Inputs:
    row = next(iter(dataset), None)
    if row is None:
        raise UsageError("The dataset is empty. Give the trainer at least one row.")
    return row


def is_text(dataset: Rows) -> bool:
    columns = getattr(dataset, "column_names", None) or first_row(dataset)
    return "translation" in columns and "input_ids" not in columns


def used_columns(model: PreTrainedModel, label_names: Sequence[str]) -> set[str]:
    """Those that the stock trainer's `remove_unused_columns` keeps."""
    return {*inspect.signature(type(model).forward).parameters, "label", "label_ids", *label_names}


def default_collator(tokenizer: PreTrainedTokenizerBase) -> DataCollatorForSeq2Seq:
    """Many decoder-only models have no padding token. The user's tokenizer stays without one."""
    if tokenizer.pad_token is None:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.pad_token = tokenizer.eos_token
    return DataCollatorForSeq2Seq(tokenizer)


def _as_arrow(dataset: Rows) -> Dataset | IterableDataset:
    return dataset if isinstance(dataset, Dataset | IterableDataset) else Dataset.from_list(list(dataset))


def _stored(dataset: Rows, languages: list[str], directions: list[Direction] | None = None) -> StoredEntry:
    source = open_loaded("train_dataset", dataset, {language: language for language in languages})
    return StoredEntry(Entry(dataset="train_dataset", directions=directions), source)


def text_corpus(dataset: Rows, family: Family) -> Corpus:
    """Every direction of every row."""
    dataset = _as_arrow(dataset).with_format(None)
    feature = dataset.features["translation"]
    languages = getattr(feature, "languages", None) or list(feature)
    pairs = clean_pairs([_stored(dataset, list(languages))], _ONLY_WHAT_CANNOT_TRAIN, np.zeros(0, np.uint64))
    for part in pairs:
        if len(part.rows):
            family.check(*part.direction)
    corpus = Corpus(pairs, family)
    if too_long := sum(part.dropped["too_long"] for part in pairs):
        logger.warning(
            f"{too_long} examples are longer than the model's {family.max_positions} positions, and are left out."
        )
    warn_of_unknown_tokens(corpus.unknown_rates())
    return corpus


def decoded_corpus(dataset: Rows, family: Family) -> Corpus:
    """The text of tokenised rows, to generate synthetic pairs from."""
    by_direction = defaultdict(list)
    for row in dataset:
        example = row_example(family, as_lists(row))
        if not example.x.language:
            raise UsageError("Synthetic batches need each row's source language. Add a src_lang column.")
        texts = family.detokenize(example.x.as_source), family.detokenize(example.y.as_target)
        by_direction[example.x.language, example.y.language].append(texts)
    stored = [
        _stored(
            Dataset.from_dict(dict(zip(direction, zip(*texts, strict=True), strict=True))), list(direction), [direction]
        )
        for direction, texts in by_direction.items()
    ]
    return Corpus(clean_pairs(stored, _ONLY_WHAT_CANNOT_TRAIN, np.zeros(0, np.uint64)), family)


def as_lists(row: Inputs) -> Inputs:
    """A tokenised row as plain lists, without any padding that it was stored with."""
    plain = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in row.items()}
    if "attention_mask" in plain:
        plain["input_ids"] = [t for t, real in zip(plain["input_ids"], plain["attention_mask"], strict=True) if real]
    plain["labels"] = [token for token in plain.get("labels", ()) if token != IGNORED_LABEL]
    return plain


def tokenised(dataset: Rows, family: Family) -> Dataset | IterableDataset:
    """A text dataset as ordinary tokenised rows: for each row in turn, each of its directions."""
    dataset = _as_arrow(dataset)
    columns = dataset.column_names or list(first_row(dataset))
    return dataset.map(partial(_every_direction, family=family), batched=True, remove_columns=columns)


def _every_direction(batch: Inputs, family: Family) -> Inputs:
    examples = []
    for translation in batch["translation"]:
        texts = {language: sentence_of(text) for language, text in flattened({"translation": translation}).items()}
        sentences = [family.sentences([text], language)[0] for language, text in texts.items() if text]
        examples += [Example(x, y) for x, y in permutations(sentences, 2)]
    rows = [family.stock_row(example.x, example.y) for example in examples]
    return {
        "input_ids": [row["input_ids"] for row in rows],
        "attention_mask": [[1] * len(row["input_ids"]) for row in rows],
        "labels": [row["labels"] for row in rows],
        "src_lang": [example.x.language for example in examples],
        "tgt_lang": [example.y.language for example in examples],
    }
