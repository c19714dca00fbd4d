"""Turns any accepted dataset into micro-batches that know the totals of their step."""

import copy
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import count, islice, permutations
from typing import Any, TypeAlias

import numpy as np
import torch
from accelerate import Accelerator
from datasets import Dataset, IterableDataset
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, default_data_collator
from transformers.trainer_utils import has_length

from hf_zeroshot.common.devices import to_device
from hf_zeroshot.common.directions import Direction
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
from hf_zeroshot.data.cleaning import UNWRITABLE, Cleaner, TextPair
from hf_zeroshot.data.corpus import Corpus
from hf_zeroshot.data.pairs import NO_ROWS, text_by_language
from hf_zeroshot.data.streaming import TextStream
from hf_zeroshot.models.backbones import IGNORED_LABEL, backbone_of
from hf_zeroshot.models.batch import BATCH_KEY, Batch, Inputs, StepShare, pad_rows
from hf_zeroshot.models.families import MODEL_TYPES, detect_family, has_pretrained_encoder
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.loading import with_origin
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.models.tokenizer import Example
from hf_zeroshot.models.vocabulary import missing_characters
from hf_zeroshot.synthetic.kinds import kinds_of, start_steps, taught_directions
from hf_zeroshot.synthetic.teachers import ExternalTeacher
from hf_zeroshot.training_args import ZeroShotTrainingArguments

logger = logging.getLogger(__name__)

# The stock trainer takes anything that can be indexed or iterated.
Rows: TypeAlias = Any

SAMPLED_ROWS = 1000
_LISTED_CHARACTERS = 20
FROM_A_STREAM = "those are drawn from the whole corpus, which a stream never has. Load the data without streaming."
WITHOUT_SOURCES = "those need each row's source language, which the rows don't say. Add a src_lang column."
_PROMPT_TUNING = "running its parts one by one passes prompt tuning by, which is not so with LoRA"
# The terms that only an encoder learns from.
_OF_STATES = ("ot_weight", "ot_relative_weight", "sra_weight", "cl_weight")


def _columns(dataset: Rows) -> list[str]:
    columns = getattr(dataset, "column_names", None) or next(iter(dataset), None)
    if columns is None:
        raise UsageError("The dataset is empty. Give the trainer at least one row.")
    return list(columns)


def is_text(dataset: Rows) -> bool:
    columns = _columns(dataset)
    return "translation" in columns and "input_ids" not in columns


def _as_arrow(dataset: Rows) -> Dataset | IterableDataset:
    return dataset if isinstance(dataset, Dataset | IterableDataset) else Dataset.from_list(list(dataset))


def _as_lists(row: Inputs) -> Inputs:
    """Returns a tokenised row as plain lists, without any padding that it was stored with."""
    plain = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in row.items()}
    if "attention_mask" in plain:
        plain["input_ids"] = [t for t, real in zip(plain["input_ids"], plain["attention_mask"], strict=True) if real]
    plain["labels"] = [token for token in plain.get("labels", ()) if token != IGNORED_LABEL]
    return plain


def row_length(row: Inputs) -> int:
    # A decoder-only model's row holds its prompt and its target together in `input_ids`.
    return max(len(row["input_ids"]), len(row.get("labels", ())))


def tokenised(dataset: Rows, family: Family, is_training: bool) -> Dataset | IterableDataset:
    """Turns text into ordinary tokenised rows: for each row in turn, each of its directions.

    Only training text is filtered, so that predictions stay in line with the rows that were given.
    """
    dataset = _as_arrow(dataset).with_format(None)
    tokenise = partial(_every_direction, family=family, is_training=is_training)
    if isinstance(dataset, Dataset):
        return Dataset.from_dict(tokenise(dataset[:]))
    return dataset.map(tokenise, batched=True, remove_columns=_columns(dataset))


def _encoded_pairs(translations: Iterable[object], family: Family) -> Iterator[tuple[TextPair, Example]]:
    for texts in script_data.repaired_rows(translations):
        for direction in permutations(texts, 2):
            pair = TextPair(texts[direction[0]], texts[direction[1]], direction)
            yield pair, family.text_tokenizer.encode_pair(pair.source, pair.target, direction)


def _every_direction(batch: Inputs, family: Family, is_training: bool) -> Inputs:
    examples, cleaner = [], Cleaner()
    for pair, example in _encoded_pairs(batch["translation"], family):
        is_unfit = family.tokenizer.unk_token_id in example.y.as_target or cleaner.dropped_as(pair)
        if not (is_training and (is_unfit or family.template.framed_length(example) > family.max_positions)):
            examples.append(example)
    rows = [family.template.stock_row(example.x, example.y) for example in examples]
    return {
        "input_ids": [row["input_ids"] for row in rows],
        "attention_mask": [[1] * len(row["input_ids"]) for row in rows],
        "labels": [row["labels"] for row in rows],
        "src_lang": [example.x.language for example in examples],
        "tgt_lang": [example.y.language for example in examples],
    }


def _data_seed(args: ZeroShotTrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed


class PlannedLoader:
    """Deals batches 0, 1, 2, … to the processes in turn, starting at whichever `step` training has reached.

    An epoch is rounded up to whole steps. The sequence just runs on across it, so nothing is repeated as padding.
    `dataset` is a `Corpus`, or tokenised rows for the `collator`.
    """

    def __init__(
        self,
        dataset: Rows,
        size: BatchSize,
        args: ZeroShotTrainingArguments,
        collator: Callable[[list[Inputs]], Inputs] = default_data_collator,
        step: Callable[[], int] = lambda: 0,
    ) -> None:
        self.dataset, self._args, self._collator, self._step = dataset, args, collator, step
        if isinstance(dataset, Corpus):
            self._lengths, shares = dataset.lengths, dataset.shares.tolist()
        else:
            self._lengths, shares = [np.fromiter(map(row_length, dataset), np.uint16)], [1.0]
        self._plan = BatchPlan(self._lengths, shares, size, _data_seed(args))
        self._per_step = args.gradient_accumulation_steps * args.world_size
        self.rows_per_batch = len(dataset) / len(self._plan)
        self.steps_per_epoch = math.ceil(len(self._plan) / self._per_step)

    def __len__(self) -> int:
        return self.steps_per_epoch * self._args.gradient_accumulation_steps

    def __iter__(self) -> Iterator[Inputs]:
        args, dataset = self._args, self.dataset
        for rows in map(self._plan.batch, count(self._step() * self._per_step + args.process_index, args.world_size)):
            if isinstance(dataset, Corpus):
                examples = [dataset.example(dataset.pairs[part], row) for part, row in rows]
                yield collate(dataset.family, examples).as_inputs()
            else:
                yield self._collator([dataset[row] for _, row in rows])

    def row_length(self, number: int) -> int:
        """Returns the length of the rows of a batch, or 0 where batches are not sorted by it."""
        part, row = self._plan.batch(number)[-1]
        return int(self._lengths[part][row]) if self._args.max_tokens_per_batch else 0


def is_pretrained(model: PreTrainedModel) -> bool:
    """Tells a checkpoint from a new model, however its weights were loaded: a new model's norms hold one value each.

    Over a pretrained encoder it judges the decoder. Weights that this process can't see are taken as trained.
    """
    is_over_encoder = has_pretrained_encoder(model.config)
    # So `from_pretrained` leaves a model, and a recipe too takes whatever it loads for a checkpoint.
    if model.name_or_path and not model.training and not is_over_encoder:
        return True
    judged = model.get_decoder() if is_over_encoder else model
    norms = [weight for name, weight in judged.named_parameters() if weight.ndim == 1 and not name.endswith("bias")]
    return any(isinstance(w, DTensor) or w.is_meta or bool((w != w[:1]).any()) for w in norms) or not norms


def without_peft(model: PreTrainedModel) -> PreTrainedModel:
    """Returns the model inside a PEFT wrapper, with its adapters in place, or else the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


class DataModule:
    """Feeds one dataset to one model.

    Args:
        dataset: The training data, in any form that the trainer takes, or None.
        model: The model as the user gave it, perhaps under PEFT.
        tokenizer: The model's.
        args: The trainer's.
        scored: The evaluation data, whose sentences are kept out of training text.
    """

    def __init__(
        self,
        dataset: Rows,
        model: nn.Module,
        tokenizer: PreTrainedTokenizerBase | None,
        args: ZeroShotTrainingArguments,
        scored: Rows = None,
    ) -> None:
        self.dataset, self.tokenizer, self.scored, self._args = dataset, tokenizer, scored, args
        self.model = without_peft(model)
        self._learns_a_prompt = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
        self._recorded: set[Direction] = set()
        # Judged now, before a checkpoint's weights are loaded into it.
        self.is_pretrained = is_pretrained(self.model)

    def with_arguments(self, args: ZeroShotTrainingArguments) -> "DataModule":
        """Returns a copy for other arguments, which need not read the data again."""
        other = copy.copy(self)
        other._args = args
        return other

    # The model

    @cached_property
    def family(self) -> Family:
        if isinstance(self.dataset, Corpus):
            return self.dataset.family
        if self.tokenizer is None:
            raise UsageError("The trainer needs the tokenizer to place language tags. Pass processing_class=tokenizer.")
        return detect_family(self.model.config, self.tokenizer)

    @cached_property
    def family_if_any(self) -> Family | None:
        """Returns None for a model without language tags, which can still train on cross-entropy."""
        try:
            return self.family
        except UsageError:
            return None

    @property
    def has_known_passes(self) -> bool:
        """Tells whether the model's layers and head can be run apart, and give what its own forward pass gives."""
        return self.model.config.model_type in MODEL_TYPES and not self._learns_a_prompt

    @property
    def cannot_align(self) -> str | None:
        """Says why a model that has language tags can train on nothing but cross-entropy, if that is so."""
        return _PROMPT_TUNING if self._learns_a_prompt else self.family.cannot_align

    @property
    def has_frozen_encoder(self) -> bool:
        encoder = self.model.get_encoder() if self.model.config.is_encoder_decoder else self.model
        return not any(weight.requires_grad for weight in encoder.parameters())

    @property
    def metadata(self) -> ModelMetadata:
        return ModelMetadata.read(self.model.config) or self.family.metadata

    def note(self, **lists: Iterable[str]) -> None:
        """Sets lists in the model's metadata, so that every checkpoint and the saved model have them."""
        distinct: dict[str, Any] = {key: tuple(dict.fromkeys(names)) for key, names in lists.items()}
        replace(self.metadata, **distinct).write(self.model.config)

    def _note_trained(self, directions: Sequence[Direction]) -> None:
        if set(directions) <= self._recorded:
            return
        stored, name = self.metadata, self.model.config.name_or_path
        # A recipe has noted the model's origin already.
        if not (self._recorded or self.is_from_recipe):
            # An earlier verdict was on other weights.
            stored = replace(with_origin(stored, name) if name else stored, routes={}, unusable=())
        if stored.added_letters and not self.is_from_recipe:
            # A script's targets may have any letter that was added for another language, so none is forbidden in them.
            letters = "".join(sorted(set().union(*stored.added_letters.values())))
            freed = {self.family.languages.code(target): letters for _, target in directions}
            stored = replace(stored, added_letters={**stored.added_letters, **freed})
        self._recorded.update(directions)
        family = self.family.with_metadata(**vars(stored)).with_directions(directions, stored.joined)
        family.metadata.write(self.model.config)

    # The data

    @property
    def is_from_recipe(self) -> bool:
        return isinstance(self.dataset, Corpus | TextStream)

    @cached_property
    def is_whole_text(self) -> bool:
        """Tells text that is not streamed from a stream, and from rows that the user tokenised."""
        return has_length(self.dataset) and (self.is_from_recipe or is_text(self.dataset))

    @cached_property
    def corpus(self) -> Corpus:
        """Returns the dataset as sentences. Text is verified and cleaned as a recipe's is, and rows are decoded."""
        if isinstance(self.dataset, Corpus):
            return self.dataset
        with self._args.main_process_first(desc="reading the text"):
            if not self.is_whole_text:
                return script_data.decoded_corpus(self._decoded_rows(), self.family)
            others = self.scored.values() if isinstance(self.scored, dict) else [self.scored]
            scored = [_as_arrow(other) for other in others if isinstance(other, Dataset | list) and is_text(other)]
            return script_data.dataset_corpus(_as_arrow(self.dataset), self.family, scored, self._args.verify_data)

    def _decoded_rows(self) -> dict[Direction, list[tuple[str, str]]]:
        by_direction, text = defaultdict(list), self.family.text_tokenizer.detokenize
        for row in self.dataset:
            example = row_example(self.family, _as_lists(row))
            x, y = example.x, example.y
            if not x.language:
                raise UsageError(f"Synthetic batches are asked for, but {WITHOUT_SOURCES}")
            by_direction[x.language, y.language].append((text(x.as_source), text(y.as_target)))
        return by_direction

    def sampled_rows(self, most: int = SAMPLED_ROWS) -> list[Inputs]:
        """Takes rows at random, since a fixed stride would miss a language of interleaved rows, and tokenises text."""
        dataset = self.dataset
        if has_length(dataset):
            numbers = np.random.default_rng(0).choice(len(dataset), min(most, len(dataset)), replace=False)
            rows = [dataset[number] for number in np.sort(numbers).tolist()]
        else:
            rows = list(islice(dataset, most))
        rows = tokenised(rows, self.family, is_training=True) if is_text(rows) else rows
        return [_as_lists(row) for row in rows if "input_ids" in row]

    def sampled_text(self) -> dict[str, list[str]]:
        """Takes some of the corpus's sentences in each language."""
        return text_by_language(self.corpus.pairs, SAMPLED_ROWS)

    def warn_of_unwritable(self) -> None:
        """Says how many of a script's pairs are left out for a character of their target, and how to keep them."""
        if self.dataset is None or self.is_from_recipe or not is_text(self.dataset):
            return
        if self.is_whole_text:
            parts = self.corpus.all_pairs
            lost = [pair for part in parts for pair in part.text_pairs(part.dropped_rows.get(UNWRITABLE, NO_ROWS))]
            among = f"the {len(self.corpus) + len(lost):,} pairs"
        else:
            translations = (row["translation"] for row in islice(self.dataset, SAMPLED_ROWS))
            first = list(_encoded_pairs(translations, self.family))
            lost = [pair for pair, example in first if self.family.tokenizer.unk_token_id in example.y.as_target]
            among = f"the stream's first {len(first):,} pairs"
        if not lost or self._args.process_index > 0:
            return
        counts = missing_characters(self.family, [pair.target for pair in lost])
        missing = [one for one, _ in counts.most_common() if not self.family.text_tokenizer.has_plain_form(one)]
        logger.warning(
            f"warning: {len(lost):,} of {among} are left out, since the tokenizer can't write a character of their "
            f"target: {' '.join(missing[:_LISTED_CHARACTERS])}. To keep them, train from a recipe, which adds missing "
            "letters (`hf-zeroshot init DATA --model MODEL`), or replace those characters in your text."
        )

    # What is refused

    def refuse_impossible_terms(self) -> None:
        """Stops at a setting that this model or this data can't train with."""
        wanted, dataset = self._args.active_settings, self.dataset
        if not wanted or dataset is None:
            return
        if reason := self.cannot_align:
            raise UsageError(
                f"This checkpoint can't train with {', '.join(wanted)}: {reason}. Set that to 0, or use another model."
            )
        if self._args.synthetic_ratios and not has_length(dataset):
            raise UsageError(f"Synthetic batches are asked for, but {FROM_A_STREAM} Or set their ratios to 0.")
        if not (self.is_from_recipe or is_text(dataset)):
            for row in self.sampled_rows(SAMPLED_ROWS if has_length(dataset) else 1):
                row_example(self.family, row)

    def refuse_idle_terms(self, steps: int | None = None) -> None:
        """Stops before a run's first step unless every term and every kind of pair that is set will be trained.

        Args:
            steps: The run's length, if the trainer has worked it out.
        """
        args, starts = self._args, start_steps(self._args)
        # A recipe's message shows the override to type.
        prefix = "training." if self.is_from_recipe else ""
        if args.retain and not args.retention_ratio:
            raise UsageError(
                f"retain is set, but retention_ratio is 0. Set {prefix}retention_ratio=0.25, or remove retain."
            )
        for kind in kinds_of(args):
            if not kind.routes(self.corpus):
                raise UsageError(f"{kind.name}_ratio is set, but {kind.lack}, or set {prefix}{kind.name}_ratio=0.")
        if args.teacher:
            ExternalTeacher(args, taught_directions(args, self.corpus))
        if (idle := [name for name in args.active_terms if name in _OF_STATES]) and self.has_frozen_encoder:
            raise UsageError(
                f"{idle[0]} teaches only the encoder, which is frozen. Let it learn, or set {prefix}{idle[0]}=0."
            )
        if has_pretrained_encoder(self.model.config) and not self.has_frozen_encoder:
            starts["the encoder's layers"] = args.alignment_start_step
        steps = steps or self._steps()
        if late := [name for name, start in starts.items() if start >= steps]:
            keys = [key for key in ("alignment_start_step", "synthetic_start_step") if (vars(args)[key] or 0) >= steps]
            raise UsageError(
                f"The run ends after {steps:,} steps, but {' and '.join(f'{k} is {vars(args)[k]:,}' for k in keys)}, "
                f"so it would never train with {', '.join(late)}. "
                f"Set {' '.join(f'{prefix}{key}={steps // 2}' for key in keys)}, or train for longer."
            )

    def _steps(self) -> int:
        args = self._args
        if args.max_steps > 0:
            return args.max_steps
        size = BatchSize(args.max_tokens_per_batch, args.per_device_train_batch_size)
        return math.ceil(args.num_train_epochs * PlannedLoader(self.corpus, size, args).steps_per_epoch)

    # Batches

    @property
    def uses_stock_loader(self) -> bool:
        return not (self._args.max_tokens_per_batch or self.is_from_recipe or self.is_whole_text)

    def loader(self, size: BatchSize, collator: KeepingLanguages, step: Callable[[], int]) -> Iterable[Inputs]:
        """Makes the loader for all that the stock one does not serve."""
        args, dataset = self._args, self.dataset
        if isinstance(dataset, TextStream):
            batches = dataset.batches(self.family, size, _data_seed(args), args.process_index, args.world_size)
            return (collate(self.family, examples).as_inputs() for examples in batches)
        if not has_length(dataset):
            raise UsageError(
                "max_tokens_per_batch sorts the rows by length, so it needs a dataset with a length. Unset it."
            )
        if self.is_whole_text:
            dataset = self.corpus
            self._note_trained(dataset.directions)
        return PlannedLoader(dataset, size, args, collator, step)

    def in_own_tokens(self, inputs: Inputs) -> Inputs:
        """Spells a collator's labels anew for a decoder that writes only some tokens, and puts each row's tag first.

        A script's tokenizer knows nothing of that decoder. For any other model, the inputs come back as they are.
        """
        family, rows = self.family_if_any, []
        if BATCH_KEY in inputs or "labels" not in inputs or not (family and family.text_tokenizer.written):
            return inputs
        for row in tokenised_rows(inputs, family.pad_id):
            if not (target := row_direction(family, row)[1]):
                raise UsageError("This model's decoder starts from the target's tag. Add a tgt_lang column.")
            y = family.text_tokenizer.sentence(row["labels"], target, is_target=True)
            rows.append(family.template.prompt(target) + family.template.labels(y)[: family.max_positions])
        others = {name: value for name, value in inputs.items() if not name.startswith("decoder_")}
        return others | {"labels": pad_rows(rows, IGNORED_LABEL)[0].to(inputs["labels"].device)}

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
        self._note_trained([pair for pair in directions if all(map(family.languages.can_read, pair))])
        return replace(batch, examples=[row_example(family, row) for row in rows]) if self._args.active_terms else batch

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
