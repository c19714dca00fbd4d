"""Turns any accepted dataset into micro-batches that know the totals of their step."""

import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count, islice, permutations
from typing import Any, TypeAlias

import numpy as np
import torch
from accelerate import Accelerator
from datasets import Dataset, IterableDataset
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import DataCollatorForSeq2Seq, PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments
from transformers.trainer_utils import has_length

from hf_zeroshot.common.devices import to_device
from hf_zeroshot.common.directions import Direction, languages_of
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
from hf_zeroshot.data.pairs import Pairs, text_by_language
from hf_zeroshot.data.streaming import TextStream
from hf_zeroshot.models.backbones import IGNORED_LABEL, backbone_of
from hf_zeroshot.models.batch import BATCH_KEY, Batch, Inputs, StepShare
from hf_zeroshot.models.families import MODEL_TYPES, detect_family, has_pretrained_encoder
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.languages import NO_TAG
from hf_zeroshot.models.loading import with_origin
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.synthetic.kinds import kinds_of
from hf_zeroshot.synthetic.teachers import ExternalTeacher
from hf_zeroshot.text.address import has_address_rule
from hf_zeroshot.training.defaults import WITHOUT_A_CURE
from hf_zeroshot.training.validation import Validation
from hf_zeroshot.training_args import ZeroShotTrainingArguments

# The stock trainer takes anything that can be indexed or iterated.
Rows: TypeAlias = Any

_SAMPLED_ROWS = 1000
# What a stream is taken to hold, since it can't be counted.
_STREAM_EXAMPLES = 10**9
_FROM_A_STREAM = "those are drawn from the whole corpus, which a stream never has. Load the data without streaming."
_WITHOUT_SOURCES = "those need each row's source language, which the rows don't say. Add a src_lang column."
_PROMPT_TUNING = "running the model's parts one by one passes a learnt prompt by, which is not so with LoRA"
# The terms that only an encoder learns from.
_OF_STATES = ("ot_weight", "ot_relative_weight", "sra_weight", "cl_weight")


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
            raise UsageError(f"Synthetic batches are asked for, but {_WITHOUT_SOURCES}")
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
    for texts in script_data.repaired_rows(batch["translation"]):
        for direction in permutations(texts, 2):
            pair = TextPair(texts[direction[0]], texts[direction[1]], direction)
            example = family.text_tokenizer.encode_pair(pair.source, pair.target, direction)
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


class StreamLoader:
    """Gives the stock loop batches that are ready made."""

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


@dataclass(frozen=True)
class DataSummary:
    """Describes training data of any form, for choosing settings.

    Attributes:
        directions: Those with pairs, less the joined ones. A source that is not known is the empty string.
        text: Some sentences of each language.
        cannot_draw: Why no synthetic batch can be drawn, and the fix.
        pairs: The text, where it has been read.
    """

    directions: Sequence[Direction]
    examples: int
    tokens_per_example: float
    text: Mapping[str, Sequence[str]]
    cannot_draw: str | None = None
    pairs: Sequence[Pairs] = ()
    monolingual: Sequence[Pairs] = ()

    @classmethod
    def of_pairs(
        cls, pairs: Sequence[Pairs], monolingual: Sequence[Pairs], tokens: float, text: Mapping[str, Sequence[str]]
    ) -> "DataSummary":
        directions = list(dict.fromkeys(part.direction for part in pairs if len(part.rows) and not part.joined))
        return cls(directions, sum(len(part.rows) for part in pairs), tokens, text, None, pairs, monolingual)

    @classmethod
    def of_corpus(cls, corpus: Corpus, text: Mapping[str, Sequence[str]]) -> "DataSummary":
        tokens = sum(int(lengths.sum()) for lengths in corpus.lengths) / len(corpus)
        return cls.of_pairs(corpus.pairs, corpus.monolingual, tokens, text)

    @classmethod
    def of_stream(
        cls, directions: Sequence[Direction], tokens: float, text: Mapping[str, Sequence[str]]
    ) -> "DataSummary":
        return cls(directions, _STREAM_EXAMPLES, tokens, text, _FROM_A_STREAM)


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
        self._plan: tuple[BatchPlan, Sequence[np.ndarray]] | None = None
        # Judged now, before a checkpoint's weights are loaded into it.
        self.is_pretrained = is_pretrained(self.model)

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
    def cannot_align(self) -> str | None:
        """Says why the model can train on nothing but cross-entropy, if that is so."""
        if self._learns_a_prompt:
            return _PROMPT_TUNING
        return self.family.cannot_align if self.family_if_any else "it has no language tags"

    @property
    def has_frozen_encoder(self) -> bool:
        encoder = self.model.get_encoder() if self.model.config.is_encoder_decoder else self.model
        return not any(weight.requires_grad for weight in encoder.parameters())

    @property
    def best_metric(self) -> str | None:
        """Names what evaluation logs that can choose among checkpoints."""
        if self._scored is None:
            return None
        name, rows = next(iter(self._scored.items())) if isinstance(self._scored, dict) else ("", self._scored)
        is_translated = isinstance(rows, Validation) or (self._args.predict_with_generate and is_text(rows))
        return f"{name}_{'chrf' if is_translated else 'loss'}".removeprefix("_")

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

    def _sampled_rows(self, most: int) -> list[Inputs]:
        """Takes rows at random, since a fixed stride would miss a language of interleaved rows, and tokenises text."""
        dataset = self.dataset
        assert dataset is not None
        if has_length(dataset):
            numbers = np.random.default_rng(0).choice(len(dataset), min(most, len(dataset)), replace=False)
            rows = [dataset[number] for number in np.sort(numbers).tolist()]
        else:
            rows = list(islice(dataset, most))
        return [
            as_lists(row)
            for row in (tokenised(rows, self.family, True) if self.is_text else rows)
            if "input_ids" in row
        ]

    def summary(self) -> DataSummary:
        """Describes a script's dataset. Every process must call it."""
        is_stream = not has_length(self.dataset)
        if self.is_text and not is_stream:
            return DataSummary.of_corpus(self.corpus, self._sampled_text())
        rows = self._sampled_rows(_SAMPLED_ROWS)
        tokens, directions = float(np.mean([_length(row) for row in rows] or [1])), self._directions_of(rows)
        text = defaultdict(list)
        for row, (source, target) in zip(rows, directions, strict=False):
            example = self.family.template.read_example(row["input_ids"], row["labels"], source or target, target)
            text[source].append(self.family.text_tokenizer.detokenize(example.x.as_source))
            text[target].append(self.family.text_tokenizer.detokenize(example.y.as_target))
        trained = list(dict.fromkeys(directions))
        if is_stream:
            return DataSummary.of_stream(trained, tokens, text)
        summary = DataSummary(trained, len(self.dataset or ()), tokens, text)
        if not all(source for source, _ in trained):
            return replace(summary, cannot_draw=_WITHOUT_SOURCES)
        # Decoding every row takes long, and is of no use where no synthetic batch could follow.
        may_draw = len(languages_of(trained)) > 2 or any(has_address_rule(target) for _, target in trained)
        if may_draw and not self.cannot_align:
            return DataSummary.of_corpus(self.corpus, self._sampled_text())
        return summary

    def _directions_of(self, rows: Sequence[Inputs]) -> list[Direction]:
        """Reads each row's languages, and gives none where the model could not be asked for another direction."""
        if self._args.zero_shot_directions != [] and self._tokenizer is None:
            raise UsageError(
                f"method='auto' reads the rows' languages. Pass processing_class=tokenizer. {WITHOUT_A_CURE}"
            )
        if self.family_if_any is None or self.family.kind.new_tag == NO_TAG:
            return []
        directions = [row_direction(self.family, row) for row in rows]
        if directions and all(target for _, target in directions):
            return directions
        if self._args.zero_shot_directions == []:
            return []
        raise UsageError(
            "method='auto' can't tell which directions the data lacks, since the rows have no input_ids with language "
            f"tags. Add src_lang and tgt_lang columns, or give text in a `translation` column. {WITHOUT_A_CURE}"
        )

    def refuse_impossible_terms(self) -> None:
        """Stops at a setting that this model or this data can't train with."""
        wanted, dataset = self._args.active_settings, self.dataset
        if not wanted or dataset is None:
            return
        if self._learns_a_prompt:
            raise UsageError(f"Prompt tuning can't train with {', '.join(wanted)}: {_PROMPT_TUNING}. Set that to 0.")
        if reason := self.family.cannot_align:
            raise UsageError(
                f"This checkpoint can't train with {', '.join(wanted)}: {reason}. Set that to 0, or use another model."
            )
        if self._args.uses_synthetic_data and not has_length(dataset):
            raise UsageError(f"Synthetic batches are asked for, but {_FROM_A_STREAM} Or set their ratios to 0.")
        if isinstance(dataset, Corpus):
            self.external_teacher()
        if not self.is_text:
            for row in self._sampled_rows(_SAMPLED_ROWS if has_length(dataset) else 1):
                row_example(self.family, row)

    def external_teacher(self) -> ExternalTeacher | None:
        """Opens `teacher` if there is one, and stops unless it and the model have the languages of every route."""
        args = self._args
        routes = {kind: kind.routes(self.corpus) for kind in kinds_of(args) if kind.generates}
        if not args.teacher:
            return None
        teacher = ExternalTeacher(str(args.teacher), args.teacher_languages or {}, args.synthetic_beams, args.device)
        taught = [route for kind in routes if not kind.uses_starting_model for route in routes[kind]]
        teacher.check_languages(hop for route in taught for hop in route.hops)
        return teacher

    def refuse_idle_terms(self, steps: int | None = None) -> None:
        """Stops before a run's first step unless every term and every kind of pair that is set will be trained.

        Args:
            steps: The run's length, if the trainer has worked it out.
        """
        args = self._args
        # A recipe's message shows the override to type.
        prefix = "training." if isinstance(self.dataset, Corpus | TextStream) else ""
        if args.retain and not args.retention_ratio:
            raise UsageError(
                f"retain is set, but retention_ratio is 0. Set {prefix}retention_ratio=0.25, or remove retain."
            )
        for kind in kinds_of(args):
            if not kind.routes(self.corpus):
                raise UsageError(f"{kind.name}_ratio is set, but {kind.lack}, or set {prefix}{kind.name}_ratio=0.")
        if (idle := [name for name in args.active_terms if name in _OF_STATES]) and self.has_frozen_encoder:
            raise UsageError(
                f"{idle[0]} teaches only the encoder, which is frozen. Let it learn, or set {prefix}{idle[0]}=0."
            )
        waiting = {"alignment_start_step": args.active_terms, "synthetic_start_step": []}
        if has_pretrained_encoder(self.model.config) and not self.has_frozen_encoder:
            waiting["alignment_start_step"].append("the encoder's layers")
        setting = "alignment_start_step" if args.synthetic_start_step is None else "synthetic_start_step"
        waiting[setting] += [f"{kind.name}_ratio" for kind in kinds_of(args) if kind.start_step]
        starts = {name: getattr(args, name) for name, names in waiting.items() if names and getattr(args, name)}
        steps = (steps or self._steps()) if starts else 0
        if late := {name: start for name, start in starts.items() if start >= steps}:
            facts = " and ".join(f"{name} is {start:,}" for name, start in late.items())
            raise UsageError(
                f"The run ends after {steps:,} steps, but {facts}, so it would never train with "
                f"{', '.join(each for name in late for each in waiting[name])}. "
                f"Set {' '.join(f'{prefix}{name}={steps // 2}' for name in late)}, or train for longer."
            )

    def _steps(self) -> int:
        args = self._args
        if args.max_steps > 0:
            return args.max_steps
        batches = len(self._planned(BatchSize(args.max_tokens_per_batch, args.per_device_train_batch_size)))
        return math.ceil(
            args.num_train_epochs * math.ceil(batches / args.gradient_accumulation_steps / args.world_size)
        )

    @property
    def _seed(self) -> int:
        return self._args.seed if self._args.data_seed is None else self._args.data_seed

    def _planned(self, size: BatchSize) -> BatchPlan:
        if self.is_text:
            lengths, shares = self.corpus.lengths, self.corpus.shares.tolist()
        else:
            lengths, shares = [np.fromiter(map(_length, self.dataset or ()), np.uint16)], [1.0]
        self._plan = BatchPlan(lengths, shares, size, self._seed), lengths
        return self._plan[0]

    def batch_length(self, number: int) -> int:
        """Returns the length of a real micro-batch's rows, or 0 where batches are not sorted by it."""
        if self._plan is None or self._args.max_tokens_per_batch is None:
            return 0
        plan, lengths = self._plan
        part, row = plan.batch(number)[-1]
        return int(lengths[part][row])

    def loader(self, size: BatchSize, collator: KeepingLanguages, step: Callable[[], int]) -> StreamLoader:
        """Makes the loader for all that the stock one does not serve."""
        args, dataset = self._args, self.dataset
        if isinstance(dataset, TextStream):
            batches = dataset.batches(self.family, size, self._seed, args.process_index, args.world_size)
            return StreamLoader(lambda: (collate(self.family, examples).as_inputs() for examples in batches))
        if dataset is None or not has_length(dataset):
            raise UsageError(
                "max_tokens_per_batch sorts the rows by length, so it needs a dataset with a length. Unset it."
            )
        plan = self._planned(size)
        if not self.is_text:
            return PlannedLoader(
                lambda number: collator([dataset[row] for _, row in plan.batch(number)]), len(plan), dataset, args, step
            )
        corpus = self.corpus
        self._record(corpus.directions)

        def batch(number: int) -> Inputs:
            examples = [corpus.example(corpus.pairs[part], row) for part, row in plan.batch(number)]
            return collate(self.family, examples).as_inputs()

        return PlannedLoader(batch, len(plan), corpus, args, step)

    def add_to_metadata(self, **languages: Iterable[str]) -> None:
        """Adds languages to lists of the model's metadata, such as `formality`."""
        stored = ModelMetadata.read(self.model.config) or self.family.metadata
        lists: dict[str, Any] = {key: (*getattr(stored, key), *new) for key, new in languages.items()}
        lists = {key: tuple(dict.fromkeys(codes)) for key, codes in lists.items()}
        replace(stored, **lists).write(self.model.config)

    def record_methods(self, names: Sequence[str]) -> None:
        """Notes in the model's metadata the terms and the kinds of pair that this run has trained with so far."""
        stored = ModelMetadata.read(self.model.config)
        if names or stored:
            replace(stored or self.family.metadata, methods=tuple(dict.fromkeys(names))).write(self.model.config)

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
        rows = script_data.repaired_rows(row["translation"] for row in text)
        return Validation.of_rows(rows, self.family, trained, self._sampled_text if has_text else dict)

    def _sampled_text(self) -> dict[str, list[str]]:
        return text_by_language(self.corpus.pairs, _SAMPLED_ROWS)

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
