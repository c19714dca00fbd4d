"""Turns any accepted dataset into micro-batches that know the totals of their step."""

import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import replace
from functools import cached_property, partial
from itertools import count, permutations
from typing import Any, TypeAlias

import numpy as np
import torch
from accelerate import Accelerator
from datasets import Dataset, IterableDataset
from torch import nn
from transformers import DataCollatorForSeq2Seq, PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments
from transformers.trainer_utils import has_length

from hf_zeroshot.common.devices import to_device
from hf_zeroshot.common.directions import Direction, languages_of, untrained_directions
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.data import training_data as script_data
from hf_zeroshot.data.batches import (
    BatchPlan,
    BatchSize,
    KeepingLanguages,
    collate,
    row_direction,
    row_example,
    tokenised_rows,
)
from hf_zeroshot.data.cleaning import Cleaner, TextPair
from hf_zeroshot.data.corpus import Corpus
from hf_zeroshot.data.streaming import TextStream
from hf_zeroshot.models.backbones import IGNORED_LABEL, backbone_of
from hf_zeroshot.models.batch import BATCH_KEY, Batch, Inputs, StepShare
from hf_zeroshot.models.families import MODEL_TYPES, detect_family
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.loading import with_origin
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.readers.columns import flattened
from hf_zeroshot.readers.source import sentence_of
from hf_zeroshot.text.address import has_address_rule
from hf_zeroshot.training.defaults import DataFacts
from hf_zeroshot.training.synthetic_data import check_synthetic_data
from hf_zeroshot.training.validation import Validation
from hf_zeroshot.training_args import ZeroShotTrainingArguments

# Reads the datasets that users hand to the trainer: text in a `translation` column, or rows already tokenised.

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


# Deals out batches in an order that does not depend on how often training was stopped.


class StreamLoader:
    def __init__(self, batches: Callable[[], Iterator[Inputs]]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Inputs]:
        return self._batches()


class PlannedLoader(StreamLoader):
    """Deals batches 0, 1, 2, … to the processes in turn, starting wherever training stands.

    An epoch is rounded up to whole steps. The sequence just runs on across it, so nothing is repeated as padding.
    """

    def __init__(
        self,
        batch: Callable[[int], Inputs],
        per_epoch: int,
        dataset: Sized,
        args: TrainingArguments,
        step: Callable[[], int],
    ) -> None:
        per_step = args.gradient_accumulation_steps * args.world_size
        super().__init__(lambda: map(batch, count(step() * per_step + args.process_index, args.world_size)))
        self.dataset = dataset
        self.rows_per_batch = len(dataset) / per_epoch
        self._length = math.ceil(per_epoch / per_step) * args.gradient_accumulation_steps

    def __len__(self) -> int:
        return self._length


_SAMPLED_ROWS = 1000
# What a stream is taken to hold, since it can't be measured.
_STREAM_EXAMPLES, _STREAM_TOKENS = 10**9, 64


def without_peft(model: PreTrainedModel) -> PreTrainedModel:
    """Returns the model inside a PEFT wrapper, with its adapters in place, or else the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _length(row: Inputs) -> int:
    # A decoder-only model's row holds its prompt and its target together in `input_ids`.
    return max(len(row["input_ids"]), len(row.get("labels", ())))


class DataModule:
    """Feeds one dataset to one model.

    Args:
        dataset: The training data, in any form that the trainer takes.
        model: The model as the user gave it, perhaps under PEFT.
        tokenizer: The model's.
        args: The trainer's.
        scored: The evaluation data, whose sentences are kept out of training text.
    """

    def __init__(
        self,
        dataset: Rows | None,
        model: nn.Module,
        tokenizer: PreTrainedTokenizerBase | None,
        args: ZeroShotTrainingArguments,
        scored: Rows | None = None,
    ) -> None:
        self.dataset, self._scored = dataset, scored
        self.model = without_peft(model)
        self._learns_a_prompt = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
        self._tokenizer = tokenizer
        self._args = args
        self._recorded: set[Direction] = set()

    def with_arguments(self, args: ZeroShotTrainingArguments) -> "DataModule":
        """Returns a copy for other arguments, which need not read the data again."""
        other = copy.copy(self)
        other._args = args
        return other

    @property
    def has_known_passes(self) -> bool:
        """Tells whether the model's layers and head can be run apart, and give what its own forward pass gives."""
        return self.model.config.model_type in MODEL_TYPES and not self._learns_a_prompt

    @property
    def can_align(self) -> bool:
        """Tells whether the model can train on anything but cross-entropy."""
        return self.has_known_passes and self.family_if_any is not None and not self.family.cannot_align

    @cached_property
    def family(self) -> Family:
        if isinstance(self.dataset, Corpus):
            return self.dataset.family
        if self._tokenizer is None:
            raise UsageError("The trainer needs the tokenizer to place language tags. Pass processing_class=tokenizer.")
        return detect_family(self.model.config, self._tokenizer)

    @cached_property
    def family_if_any(self) -> Family | None:
        """Returns None for a model without language tags, which can still train on cross-entropy."""
        try:
            return self.family
        except UsageError:
            return None

    @cached_property
    def is_text(self) -> bool:
        """Tells text from rows that the user tokenised."""
        return isinstance(self.dataset, Corpus | TextStream) or is_text(self.dataset)

    @cached_property
    def corpus(self) -> Corpus:
        """Returns the dataset as sentences. Tokenised rows are decoded for it."""
        if isinstance(self.dataset, Corpus):
            return self.dataset
        with self._args.main_process_first(desc="reading the text"):
            if self.is_text:
                return text_corpus(self.dataset, self.family, self._scored, self._args.verify_data)
            return decoded_corpus(self.dataset, self.family)

    @property
    def uses_stock_loader(self) -> bool:
        is_planned = self._args.max_tokens_per_batch is not None or (self.is_text and has_length(self.dataset))
        return not (is_planned or isinstance(self.dataset, TextStream))

    def _sampled_rows(self) -> list[Inputs]:
        dataset = self.dataset
        assert dataset is not None
        spread = range(0, len(dataset), max(1, len(dataset) // _SAMPLED_ROWS)) if has_length(dataset) else ()
        rows = [dataset[number] for number in spread] or [first_row(dataset)]
        return [as_lists(row) for row in rows if "input_ids" in row]

    def facts(self) -> DataFacts:
        """Describes the data for choosing settings. Every process must call it."""
        if not has_length(self.dataset):
            return DataFacts(_STREAM_EXAMPLES, _STREAM_TOKENS, trained_directions=1, untrained_directions=0)
        if self.is_text:
            lengths, directions = np.concatenate(self.corpus.lengths), self.corpus.directions
        else:
            rows, family = self._sampled_rows(), self.family_if_any
            lengths = np.array([_length(row) for row in rows] or [1])
            directions = list(dict.fromkeys(row_direction(family, row) for row in rows)) if family else []
            directions = directions if all(map(all, directions)) else []
        return DataFacts(
            examples=len(lengths) if self.is_text else len(self.dataset or ()),
            tokens_per_example=float(lengths.mean()),
            trained_directions=len(directions),
            untrained_directions=len(self._args.zero_shot_directions or untrained_directions(directions)),
            has_address_rule=any(has_address_rule(target) for _, target in directions),
        )

    def refuse_impossible_terms(self) -> None:
        """Stops at a setting that this model or this data can't train with."""
        wanted, dataset = self._args.active_settings, self.dataset
        if wanted and self._learns_a_prompt:
            raise UsageError(
                f"Prompt tuning can't train with {', '.join(wanted)}: those run the model's parts one by one, "
                "which passes the learnt prompt by. Use LoRA, or set them to 0."
            )
        if not wanted or dataset is None:
            return
        if reason := self.family.cannot_align:
            raise UsageError(
                f"This checkpoint can't train with {', '.join(wanted)}: {reason}. Set that to 0, or use another model."
            )
        if self._args.uses_synthetic_data and not has_length(dataset):
            raise UsageError(
                "Synthetic batches are drawn from the whole corpus, which a stream never has. Turn one off."
            )
        if isinstance(dataset, Corpus):
            check_synthetic_data(dataset, self._args)
        for row in () if self.is_text else self._sampled_rows():
            row_example(self.family, row)

    def loader(self, size: BatchSize, collator: KeepingLanguages, step: Callable[[], int]) -> StreamLoader:
        """Makes the loader for all that the stock one does not serve."""
        args, dataset = self._args, self.dataset
        seed = args.seed if args.data_seed is None else args.data_seed
        if isinstance(dataset, TextStream):
            batches = dataset.batches(self.family, size, seed, args.process_index, args.world_size)
            return StreamLoader(lambda: (collate(self.family, examples).as_inputs() for examples in batches))
        if dataset is None or not has_length(dataset):
            raise UsageError(
                "max_tokens_per_batch sorts the rows by length, so it needs a dataset with a length. Unset it."
            )
        if not self.is_text:
            lengths = np.fromiter(map(_length, dataset), np.uint16)
            plan = BatchPlan([lengths], [1.0], size, seed)
            return PlannedLoader(
                lambda number: collator([dataset[row] for _, row in plan.batch(number)]), len(plan), dataset, args, step
            )
        corpus = self.corpus
        self._record(corpus.directions)
        plan = BatchPlan(corpus.lengths, corpus.shares.tolist(), size, seed)

        def batch(number: int) -> Inputs:
            examples = [corpus.example(corpus.pairs[part], row) for part, row in plan.batch(number)]
            return collate(self.family, examples).as_inputs()

        return PlannedLoader(batch, len(plan), corpus, args, step)

    def _record(self, directions: Sequence[Direction]) -> None:
        """Notes trained directions in the model's config, so that every checkpoint and the saved model have them."""
        if set(directions) <= self._recorded:
            return
        stored, name = ModelMetadata.read(self.model.config) or self.family.metadata, self.model.config.name_or_path
        # A recipe has noted the model's origin already.
        if name and not (self._recorded or isinstance(self.dataset, Corpus | TextStream)):
            stored = with_origin(stored, name)
        self._recorded.update(directions)
        family = self.family.with_metadata(**vars(stored)).with_directions(directions, stored.joined)
        family.metadata.write(self.model.config)

    def validation(self, text: Rows) -> Validation:
        """Prepares to score a text dataset. A direction counts as trained if the model or the training text has it."""
        stored = ModelMetadata.read(self.model.config) or self.family.metadata
        has_text = has_length(self.dataset) and self.is_text
        trained = list(dict.fromkeys([*(self.corpus.directions if has_text else ()), *stored.directions]))
        rows = (sentences_of(row["translation"]) for row in text)
        return Validation.of_rows(rows, self.family, trained, self._sampled_text if has_text else dict)

    def _sampled_text(self) -> dict[str, list[str]]:
        corpus, detokenize = self.corpus, self.family.text_tokenizer.detokenize
        return {
            language: [detokenize(each.as_source) for each in corpus.language_sample(language, _SAMPLED_ROWS)]
            for language in languages_of(corpus.directions)
        }

    def batch_of(self, inputs: Inputs) -> Batch:
        """Returns the inputs as a `Batch`. A user's rows are read back, and their directions noted as trained."""
        if BATCH_KEY in inputs:
            return inputs[BATCH_KEY].with_tensors_of(inputs)
        if "labels" not in inputs:
            raise UsageError("A training batch has no labels. Add that column, or give text in a `translation` column.")
        split, family = backbone_of(self.model).split_inputs(dict(inputs)), self.family_if_any
        batch = Batch(
            input_ids=split["input_ids"],
            attention_mask=split["attention_mask"],
            labels=split["labels"],
            decoder_input_ids=split["decoder_input_ids"],
            label_positions=(split["labels"].flatten() != IGNORED_LABEL).nonzero()[:, 0],
            decoder_attention_mask=split.get("decoder_attention_mask"),
        )
        if family is None:
            return batch
        rows = tokenised_rows(inputs, family.pad_id)
        directions = dict.fromkeys(row_direction(family, row) for row in rows)
        self._record([pair for pair in directions if all(map(family.languages.can_read, pair))])
        return replace(batch, examples=[row_example(family, row) for row in rows]) if self._args.uses_terms else batch

    def prepare_step(self, micro_batches: Sequence[Inputs], accelerator: Accelerator) -> list[Inputs]:
        """Moves one optimiser step's micro-batches to the device, and attaches the step's totals.

        Each loss is divided by the whole step's tokens, so the gradient does not depend on how the step is split.
        The totals are summed over all processes: every process must call this, or the others hang.
        """
        args, batches = self._args, [self.batch_of(inputs) for inputs in micro_batches]
        counts = torch.tensor([sum(batch.tokens for batch in batches), sum(batch.rows for batch in batches)])
        tokens, rows = (
            accelerator.reduce(to_device(counts, args.device), "sum") if args.world_size > 1 else counts.tolist()
        )
        shares = [StepShare(n * args.world_size + args.process_index, tokens, rows) for n in range(len(batches))]
        return [
            {**inputs, **replace(batch, share=share).to(args.device).as_inputs()}
            for inputs, batch, share in zip(micro_batches, batches, shares, strict=True)
        ]

    @property
    def rows_read(self) -> list[int]:
        """Returns how far each entry of a stream has been read."""
        return self.dataset.rows_read if isinstance(self.dataset, TextStream) else []

    def restore(self, rows_read: Sequence[int]) -> None:
        if isinstance(self.dataset, TextStream) and len(rows_read) == len(self.dataset.rows_read):
            self.dataset.rows_read[:] = rows_read
