"""Reads the datasets that users hand to the trainer: text in a `translation` column, or rows already tokenised."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import permutations
from typing import Any, TypeAlias

from datasets import Dataset, IterableDataset
from transformers import DataCollatorForSeq2Seq, PreTrainedModel, PreTrainedTokenizerBase

from hf_zeroshot.data import script_data
from hf_zeroshot.data.cleaning.cleaner import Cleaner
from hf_zeroshot.data.cleaning.filters import TextPair
from hf_zeroshot.data.collation import row_example
from hf_zeroshot.data.corpus import Corpus
from hf_zeroshot.data.readers.columns import flattened
from hf_zeroshot.data.readers.source import sentence_of
from hf_zeroshot.models.backbones.base import IGNORED_LABEL
from hf_zeroshot.models.batch import Inputs
from hf_zeroshot.models.family import Family
from hf_zeroshot.runtime.errors import UsageError

# The stock trainer takes anything that can be indexed or iterated.
Rows: TypeAlias = Any


def first_row(dataset: Rows) -> Inputs:
    row = next(iter(dataset), None)
    if row is None:
        raise UsageError("The dataset is empty. Give the trainer at least one row.")
    return row


def is_text(dataset: Rows) -> bool:
    columns = getattr(dataset, "column_names", None) or first_row(dataset)
    return "translation" in columns and "input_ids" not in columns


def used_columns(model: PreTrainedModel, label_names: Sequence[str]) -> set[str]:
    """Names the columns that the stock trainer's `remove_unused_columns` keeps."""
    return {*inspect.signature(type(model).forward).parameters, "label", "label_ids", *label_names}


def default_collator(tokenizer: PreTrainedTokenizerBase) -> DataCollatorForSeq2Seq:
    """Returns the stock collator, with a copy of the tokenizer if that needs a padding token."""
    if tokenizer.pad_token is None:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.pad_token = tokenizer.eos_token
    return DataCollatorForSeq2Seq(tokenizer)


def _as_arrow(dataset: Rows) -> Dataset | IterableDataset:
    return dataset if isinstance(dataset, Dataset | IterableDataset) else Dataset.from_list(list(dataset))


def text_corpus(dataset: Rows, family: Family, scored: Rows | None, verify: bool) -> Corpus:
    """Verifies and cleans text as a recipe does. Pairs that share a sentence with the `scored` text are dropped."""
    others = scored.values() if isinstance(scored, dict) else [scored]
    texts = [_as_arrow(other) for other in others if isinstance(other, Dataset | list) and is_text(other)]
    return script_data.dataset_corpus(_as_arrow(dataset), family, texts, verify)


def decoded_corpus(dataset: Rows, family: Family) -> Corpus:
    """Decodes tokenised rows, to generate synthetic pairs from their text."""
    by_direction = defaultdict(list)
    for row in dataset:
        example = row_example(family, as_lists(row))
        if not example.x.language:
            raise UsageError("Synthetic batches need each row's source language. Add a src_lang column.")
        texts = (
            family.text_tokenizer.detokenize(example.x.as_source),
            family.text_tokenizer.detokenize(example.y.as_target),
        )
        by_direction[example.x.language, example.y.language].append(texts)
    return script_data.decoded_corpus(by_direction, family)


def as_lists(row: Inputs) -> Inputs:
    """Returns a tokenised row as plain lists, without any padding that it was stored with."""
    plain = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in row.items()}
    if "attention_mask" in plain:
        plain["input_ids"] = [t for t, real in zip(plain["input_ids"], plain["attention_mask"], strict=True) if real]
    plain["labels"] = [token for token in plain.get("labels", ()) if token != IGNORED_LABEL]
    return plain


def sentences_of(translation: object) -> dict[str, str]:
    """Returns a row's sentences by language, without the empty ones."""
    texts = {language: sentence_of(text) for language, text in flattened({"translation": translation}).items()}
    return {language: text for language, text in texts.items() if text}


def tokenised(dataset: Rows, family: Family, is_training: bool) -> Dataset | IterableDataset:
    """Turns text into ordinary tokenised rows: for each row in turn, each of its directions.

    Only training text is filtered, so that predictions stay in line with the rows that were given.
    """
    dataset = _as_arrow(dataset).with_format(None)
    tokenise = partial(_every_direction, family=family, is_training=is_training)
    if isinstance(dataset, Dataset):
        return Dataset.from_dict(tokenise(dataset[:]))
    return dataset.map(tokenise, batched=True, remove_columns=dataset.column_names or list(first_row(dataset)))


def _every_direction(batch: Inputs, family: Family, is_training: bool) -> Inputs:
    examples, cleaner = [], Cleaner()
    for texts in map(sentences_of, batch["translation"]):
        for source, target in permutations(texts, 2):
            pair, dropped_as = cleaner.clean(TextPair(texts[source], texts[target], (source, target)))
            example = family.text_tokenizer.encode_pair(pair.source, pair.target, pair.direction)
            if not (is_training and (dropped_as or family.template.framed_length(example) > family.max_positions)):
                examples.append(example)
    rows = [family.template.stock_row(example.x, example.y) for example in examples]
    return {
        "input_ids": [row["input_ids"] for row in rows],
        "attention_mask": [[1] * len(row["input_ids"]) for row in rows],
        "labels": [row["labels"] for row in rows],
        "src_lang": [example.x.language for example in examples],
        "tgt_lang": [example.y.language for example in examples],
    }
