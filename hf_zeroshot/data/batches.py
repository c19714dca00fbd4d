"""Chooses the examples of each micro-batch, and collates them into tensors."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from hf_zeroshot.common.directions import Direction
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.models.backbones import IGNORED_LABEL
from hf_zeroshot.models.batch import BATCH_KEY, Batch, Inputs, pad_rows
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.tokenizer import Example

LANGUAGE_COLUMNS = ("src_lang", "tgt_lang")
LANGUAGES_KEY = "languages"
_CODE_WIDTH = 32


@dataclass(frozen=True)
class BatchSize:
    """How much a micro-batch may hold."""

    tokens: int | None  # rows × the length of the longest, as the model's template counts it
    rows: int  # used when there is no limit in tokens

    def bounds(self, lengths: np.ndarray) -> np.ndarray:
        """Finds where to cut examples into batches. For a limit in tokens, the lengths must ascend."""
        if self.tokens is None:
            return np.append(np.arange(0, len(lengths), self.rows), len(lengths))
        ends = [len(lengths)]
        while ends[-1] > 0:
            ends.append(max(0, ends[-1] - max(1, self.tokens // int(lengths[ends[-1] - 1]))))
        return np.array(ends[::-1])

    def split(self, lengths: Sequence[int], generator: np.random.Generator) -> list[list[int]]:
        """Groups the positions of a pool of examples into batches, in random order."""
        order = generator.permutation(len(lengths))
        if self.tokens is not None:
            order = order[np.argsort(np.take(lengths, order), kind="stable")]
        bounds = self.bounds(np.take(lengths, order))
        return [order[bounds[n] : bounds[n + 1]].tolist() for n in generator.permutation(len(bounds) - 1)]

    def scaled(self, factor: float) -> "BatchSize":
        """Multiplies both limits by the factor."""
        return BatchSize(self.tokens and max(1, round(self.tokens * factor)), max(1, round(self.rows * factor)))


class BatchPlan:
    """Lays out an endless sequence of micro-batches, in which batch n is found without drawing those before it.

    Every epoch takes the same number of examples of each length from each part, so it has the same number of
    batches. A part that is sampled down goes on, each epoch, from where the last one stopped.
    """

    def __init__(self, lengths: Sequence[np.ndarray], shares: Sequence[float], size: BatchSize, seed: int) -> None:
        self._seed = seed
        self._offsets = np.cumsum([0, *map(len, lengths)])
        total = int(self._offsets[-1])
        self._strata: dict[int, list[tuple[np.ndarray, int]]] = defaultdict(list)
        generator = np.random.default_rng([seed, 0])
        for offset, part, share in zip(self._offsets, lengths, shares, strict=False):
            part = part if size.tokens else np.ones(len(part), np.uint16)
            members = (np.argsort(part, kind="stable") + offset).astype(np.uint32)
            counts = np.bincount(part)
            values = np.flatnonzero(counts)
            ends = np.cumsum(counts[values])
            drawn = np.maximum(1, np.diff(np.round(ends * (share * total / len(part))), prepend=0))
            for length, stratum, count in zip(values.tolist(), np.split(members, ends[:-1]), drawn, strict=True):
                generator.shuffle(stratum)
                self._strata[length].append((stratum, int(count)))
        ascending = sorted(self._strata)
        counts = np.array([sum(count for _, count in self._strata[length]) for length in ascending])
        self._bounds = size.bounds(np.repeat(np.array(ascending, np.uint16), counts))
        self._current: tuple[int, np.ndarray, np.ndarray] | None = None

    def __len__(self) -> int:
        """Counts the batches in an epoch."""
        return len(self._bounds) - 1

    def batch(self, number: int) -> list[tuple[int, int]]:
        """Returns each example of a batch as its part's number and its position in that part."""
        epoch, place = divmod(number, len(self))
        if self._current is None or self._current[0] != epoch:
            self._current = (epoch, *self._lay_out(epoch))
        _, examples, order = self._current
        chosen = examples[self._bounds[order[place]] : self._bounds[order[place] + 1]]
        parts = np.searchsorted(self._offsets, chosen, side="right") - 1
        return list(zip(parts.tolist(), (chosen - self._offsets[parts]).tolist(), strict=True))

    def _lay_out(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        generator = np.random.default_rng([self._seed, 1, epoch])
        by_length = []
        for length in sorted(self._strata):
            drawn = [
                np.resize(np.roll(rows, -(epoch * count % len(rows))), count) for rows, count in self._strata[length]
            ]
            by_length.append(generator.permutation(np.concatenate(drawn)))
        return np.concatenate(by_length), generator.permutation(len(self))


def collate(family: Family, examples: Sequence[Example]) -> Batch:
    """Frames each example with its tags or prompt, and pads them into one batch."""
    input_ids, attention_mask = pad_rows(
        [family.template.encoder_input(e.x, e.y.language) for e in examples], family.pad_id
    )
    labels, label_mask = pad_rows([family.template.labels(e.y) for e in examples], IGNORED_LABEL)
    return Batch(
        input_ids=input_ids,
        attention_mask=attention_mask.long(),
        labels=labels,
        decoder_input_ids=pad_rows([family.template.decoder_input(e.y) for e in examples], family.pad_id)[0],
        label_positions=label_mask.flatten().nonzero()[:, 0],
        examples=examples,
    )


@dataclass
class KeepingLanguages:
    """Calls a user's collator, and adds the rows' language columns to its batch, as a tensor of bytes."""

    collator: Callable[[list[Inputs]], Inputs]
    columns: Collection[str] | None  # those that the collator gets, if not all

    def __call__(self, rows: list[Inputs]) -> Inputs:
        passed = [
            {
                name: value
                for name, value in row.items()
                if name not in LANGUAGE_COLUMNS and (self.columns is None or name in self.columns)
            }
            for row in rows
        ]
        batch = dict(self.collator(passed))
        if any(column in rows[0] for column in LANGUAGE_COLUMNS):
            codes = [[list((row.get(c) or "").encode().ljust(_CODE_WIDTH)) for c in LANGUAGE_COLUMNS] for row in rows]
            batch[LANGUAGES_KEY] = torch.tensor(codes, dtype=torch.uint8)
        return batch


def tokenised_rows(batch: Inputs, pad_id: int) -> list[Inputs]:
    """Recovers the unpadded rows of a batch from a user's collator."""
    ids = batch["input_ids"].tolist()
    masks = batch["attention_mask"].tolist() if "attention_mask" in batch else [[t != pad_id for t in r] for r in ids]
    rows: list[Inputs] = [
        {"input_ids": [token for token, real in zip(row, mask, strict=True) if real]}
        for row, mask in zip(ids, masks, strict=True)
    ]
    if "labels" in batch:
        for row, labels in zip(rows, batch["labels"].tolist(), strict=True):
            row["labels"] = [token for token in labels if token not in (IGNORED_LABEL, pad_id)]
    if LANGUAGES_KEY in batch:
        for row, codes in zip(rows, batch[LANGUAGES_KEY].tolist(), strict=True):
            row.update(zip(LANGUAGE_COLUMNS, (bytes(code).decode().strip() for code in codes), strict=True))
    return rows


def model_inputs(inputs: Inputs) -> Inputs:
    """Leaves only the inputs that the model's own forward pass takes."""
    return {key: value for key, value in inputs.items() if key not in (BATCH_KEY, LANGUAGES_KEY)}


def row_direction(family: Family, row: Inputs) -> Direction:
    """Reads a row's languages from its tags, or else its language columns. An unknown one is the empty string."""
    source, target = family.template.read_direction(row["input_ids"], row.get("labels", []))
    return source or row.get("src_lang") or "", target or row.get("tgt_lang") or ""


def row_example(family: Family, row: Inputs) -> Example:
    """Reads a tokenised row back into its two sentences, and stops if its languages are unknown."""
    source, target = row_direction(family, row)
    if not target or (not source and family.languages.needs_source):
        raise UsageError(
            "The zero-shot terms need each row's languages, but a row has no language tags in its ids and no src_lang "
            "and tgt_lang columns. Tokenise with the languages set, or add those columns."
        )
    family.template.check(source or target, target)
    return family.template.read_example(row["input_ids"], row["labels"], source, target)
