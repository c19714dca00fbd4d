"""The trainer's data: from any accepted dataset to micro-batches that know their share of the step."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from accelerate import Accelerator
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.trainer_utils import has_length

from hf_zeroshot.data.collation import KeepingLanguages, collate, row_direction, row_example, tokenised_rows
from hf_zeroshot.data.corpus import Corpus
from hf_zeroshot.data.sampling import BatchPlan, BatchSize
from hf_zeroshot.data.streaming import TextStream
from hf_zeroshot.models.backbone import IGNORED_LABEL, backbone_of
from hf_zeroshot.models.batch import BATCH_KEY, Batch, Inputs, StepShare
from hf_zeroshot.models.detection import detect_family
from hf_zeroshot.models.family import Family
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.synthetic.routes import plan_jobs
from hf_zeroshot.training.feeding import user_data
from hf_zeroshot.training.feeding.loaders import PlannedLoader, StreamLoader
from hf_zeroshot.training.feeding.user_data import Rows
from hf_zeroshot.training_args import DENOISING, ZeroShotTrainingArguments

_ROWS_CHECKED = 100


class DataModule:
    """Of one dataset for one model."""

    def __init__(
        self,
        dataset: Rows | None,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None,
        args: ZeroShotTrainingArguments,
    ) -> None:
        self.dataset = dataset
        self.model = model
        self._tokenizer = tokenizer
        self._args = args

    @cached_property
    def family(self) -> Family:
        if isinstance(self.dataset, Corpus):
            return self.dataset.family
        if self._tokenizer is None:
            raise UsageError("The trainer needs the tokenizer to place language tags. Pass processing_class=tokenizer.")
        return detect_family(self.model.config, self._tokenizer)

    @cached_property
    def family_if_any(self) -> Family | None:
        """None for a model without language tags, which can still train on cross-entropy."""
        try:
            return self.family
        except UsageError:
            return None

    @cached_property
    def is_text(self) -> bool:
        """Or else rows that the user tokenised."""
        return isinstance(self.dataset, Corpus | TextStream) or user_data.is_text(self.dataset)

    @cached_property
    def corpus(self) -> Corpus:
        """The dataset as sentences. Tokenised rows are decoded for it."""
        if isinstance(self.dataset, Corpus):
            return self.dataset
        with self._args.main_process_first(desc="reading the text"):
            return (user_data.text_corpus if self.is_text else user_data.decoded_corpus)(self.dataset, self.family)

    @property
    def uses_stock_loader(self) -> bool:
        is_planned = self._args.max_tokens_per_batch is not None or (self.is_text and has_length(self.dataset))
        return not (is_planned or isinstance(self.dataset, TextStream))

    def refuse_impossible_terms(self) -> None:
        wanted, dataset = self._args.active_settings, self.dataset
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
            for kind in self._args.synthetic_ratios.keys() - {DENOISING}:
                plan_jobs(kind, dataset.directions, self.family, self._args)
        if self.is_text:
            return
        spread = range(0, len(dataset), max(1, len(dataset) // _ROWS_CHECKED)) if has_length(dataset) else ()
        for row in [dataset[number] for number in spread] or [user_data.first_row(dataset)]:
            if "input_ids" in row:
                row_example(self.family, user_data.as_lists(row))

    def loader(self, size: BatchSize, collator: KeepingLanguages, step: Callable[[], int]) -> StreamLoader:
        """For all that the stock loader does not serve."""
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
            lengths = np.fromiter(
                (max(len(row["input_ids"]), len(row.get("labels", ()))) for row in dataset), np.uint16
            )
            plan = BatchPlan([lengths], [1.0], size, seed)
            return PlannedLoader(
                lambda number: collator([dataset[row] for _, row in plan.batch(number)]), len(plan), dataset, args, step
            )
        corpus = self.corpus
        self.family.record(corpus.directions, self.family.metadata.joined)
        plan = BatchPlan(corpus.lengths, corpus.shares.tolist(), size, seed)

        def batch(number: int) -> Inputs:
            examples = [corpus.example(corpus.pairs[part], row) for part, row in plan.batch(number)]
            return collate(self.family, examples).as_inputs()

        return PlannedLoader(batch, len(plan), corpus, args, step)

    def batch_of(self, inputs: Inputs) -> Batch:
        """A user's tokenised batch is read back into sentences, and its directions are noted as trained."""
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
        family.record(pair for pair in directions if all(map(family.can_read, pair)))
        return replace(batch, examples=[row_example(family, row) for row in rows]) if self._args.uses_terms else batch

    def shared_out(self, micro_batches: Sequence[Inputs], accelerator: Accelerator) -> list[Inputs]:
        """One step's micro-batches on the device, each with its share. Every process must call it."""
        args, batches = self._args, [self.batch_of(inputs) for inputs in micro_batches]
        counts = torch.tensor([sum(batch.tokens for batch in batches), sum(batch.rows for batch in batches)])
        tokens, rows = (
            accelerator.reduce(counts.to(args.device, non_blocking=True), "sum")
            if args.world_size > 1
            else counts.tolist()
        )
        shares = [StepShare(n * args.world_size + args.process_index, tokens, rows) for n in range(len(batches))]
        return [
            {**inputs, **replace(batch, share=share).to(args.device).as_inputs()}
            for inputs, batch, share in zip(micro_batches, batches, shares, strict=True)
        ]

    @property
    def rows_read(self) -> list[int]:
        """Of each entry of a stream."""
        return self.dataset.rows_read if isinstance(self.dataset, TextStream) else []

    def restore(self, rows_read: Sequence[int]) -> None:
        if isinstance(self.dataset, TextStream) and len(rows_read) == len(self.dataset.rows_read):
            self.dataset.rows_read[:] = rows_read
