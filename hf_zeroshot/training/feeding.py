"""The trainer's data: from any accepted dataset to micro-batches that know their share of the global batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import Seq2SeqTrainer
from transformers.trainer_utils import has_length

from hf_zeroshot.data.collation import LANGUAGE_COLUMNS, KeepingLanguages, collate, row_example
from hf_zeroshot.data.corpus import Corpus
from hf_zeroshot.data.sampling import BatchPlan, BatchSize
from hf_zeroshot.data.streaming import TextStream
from hf_zeroshot.errors import UsageError
from hf_zeroshot.losses.step import IGNORED_LABEL
from hf_zeroshot.models.detection import detect_family
from hf_zeroshot.models.family import Family
from hf_zeroshot.training import user_data
from hf_zeroshot.training.loaders import PlannedLoader, StreamLoader
from hf_zeroshot.training.synthetic import SyntheticData

_ROWS_CHECKED = 100


@dataclass(frozen=True)
class Share:
    """A micro-batch's place in its step, and the real tokens and rows of that whole step."""

    place: int
    tokens: Any
    rows: Any


def token_count(batch: dict[str, Any]) -> Any:
    known = batch.get("label_positions")
    return (batch["labels"] != IGNORED_LABEL).sum() if known is None else len(known)


class FeedingTrainer(Seq2SeqTrainer):
    data_collator: Any
    _synthetic: SyntheticData | None = None
    _uses_stock_loader = True

    @property
    def _base_model(self) -> Any:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    @cached_property
    def _family(self) -> Family | None:
        """None for a model without language tags, which can still train on cross-entropy."""
        try:
            return self._required_family
        except UsageError:
            return None

    @cached_property
    def _required_family(self) -> Family:
        if isinstance(self.train_dataset, Corpus):
            return self.train_dataset.family
        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        if tokenizer is None:
            raise UsageError("The trainer needs the tokenizer to place language tags. Pass processing_class=tokenizer.")
        return detect_family(self._base_model.config, tokenizer)

    @cached_property
    def _corpus(self) -> Corpus | None:
        dataset = self.train_dataset
        if isinstance(dataset, Corpus):
            return dataset
        if isinstance(dataset, TextStream) or not has_length(dataset) or not user_data.is_text(dataset):
            return None
        with self.args.main_process_first(desc="tokenising"):
            return user_data.text_corpus(dataset, self._required_family)

    def _refuse_impossible_terms(self) -> None:
        wanted, dataset = self.args.active_settings, self.train_dataset
        if not wanted or dataset is None:
            return
        if reason := self._required_family.cannot_align:
            raise UsageError(
                f"This checkpoint can't train with {', '.join(wanted)}: {reason}. "
                "Set that to 0, or use a multilingual model."
            )
        if self.args.uses_synthetic_data and not has_length(dataset):
            raise UsageError(
                "Synthetic batches are drawn from the whole corpus, which a stream never has. Turn one off."
            )
        if isinstance(dataset, Corpus | TextStream) or user_data.is_text(dataset):
            return
        spread = range(0, len(dataset), max(1, len(dataset) // _ROWS_CHECKED)) if has_length(dataset) else ()
        for row in [dataset[number] for number in spread] or [user_data.first_row(dataset)]:
            if "input_ids" in row:
                row_example(self._required_family, user_data.as_lists(row))

    def get_train_dataloader(self) -> Any:
        args, dataset = self.args, self.train_dataset
        if dataset is None:
            return super().get_train_dataloader()
        size = BatchSize(args.max_tokens_per_batch, self._train_batch_size)
        seed = args.seed if args.data_seed is None else args.data_seed
        self._uses_stock_loader = False
        if isinstance(dataset, TextStream):
            family = self._required_family
            family.record(dataset.directions)
            batches = dataset.batches(family, size, seed, args.process_index, args.world_size)
            return StreamLoader(lambda: (collate(family, examples) for examples in batches))
        if (corpus := self._corpus) is not None:
            corpus.family.record(corpus.directions)
            plan = BatchPlan(corpus.lengths, corpus.shares.tolist(), size, seed)

            def batch(number: int) -> dict[str, Any]:
                return collate(corpus.family, [corpus.example(corpus.pairs[n], row) for n, row in plan.batch(number)])

        elif size.tokens is None:
            self._uses_stock_loader = True
            self._prepare_synthetic_data(size, size.rows)
            return super().get_train_dataloader()
        elif not has_length(dataset):
            raise UsageError(
                "max_tokens_per_batch sorts the rows by length, so it needs a dataset with a length. Unset it."
            )
        else:
            lengths = np.fromiter((max(len(row["input_ids"]), len(row["labels"])) for row in dataset), np.uint16)
            plan = BatchPlan([lengths], [1.0], size, seed)
            collator = self._get_collator_with_removed_columns(KeepingLanguages(self.data_collator), "training")

            def batch(number: int) -> dict[str, Any]:
                return collator([dataset[row] for _, row in plan.batch(number)])

        examples = dataset if corpus is None else corpus
        self._prepare_synthetic_data(size, len(examples) / len(plan))
        return PlannedLoader(batch, len(plan), examples, args, lambda: self.state.global_step)

    def _prepare_synthetic_data(self, size: BatchSize, rows_per_batch: float) -> None:
        if self.args.uses_synthetic_data:
            with self.args.main_process_first(desc="reading the text"):
                corpus = self._corpus or user_data.decoded_corpus(self.train_dataset, self._required_family)
            self._synthetic = SyntheticData(corpus, self.args, size, rows_per_batch)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, StreamLoader):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _get_dataloader(self, dataset: Any, *arguments: Any, **keywords: Any) -> Any:
        if user_data.is_text(dataset):
            dataset = user_data.tokenised(dataset, self._required_family)
        users_collator = self.data_collator
        self.data_collator = KeepingLanguages(users_collator)
        try:
            return super()._get_dataloader(dataset, *arguments, **keywords)
        finally:
            self.data_collator = users_collator

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns: list[str] = list({*self._signature_columns, *LANGUAGE_COLUMNS})

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        batches = [dict(batch) for _, batch in zip(range(num_batches), epoch_iterator, strict=False)]
        if not batches:
            return [], None
        tokens, rows = sum(map(token_count, batches)), sum(len(batch["labels"]) for batch in batches)
        if self.args.world_size > 1:
            own = torch.stack([torch.as_tensor(count).to(device, non_blocking=True) for count in (tokens, rows)])
            tokens, rows = self.accelerator.reduce(own, "sum")
        for index, batch in enumerate(batches):
            batch["share"] = Share(index * self.args.world_size + self.args.process_index, tokens, rows)
        return batches, tokens
