"""Turns examples into a batch of tensors, and a user's tokenised batch back into examples."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch

from hf_zeroshot.languages.directions import Direction
from hf_zeroshot.models.backbones.base import IGNORED_LABEL
from hf_zeroshot.models.batch import BATCH_KEY, Batch, Inputs
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.padding import pad_rows
from hf_zeroshot.models.text_tokenizer import Example
from hf_zeroshot.runtime.errors import UsageError

LANGUAGE_COLUMNS = ("src_lang", "tgt_lang")
LANGUAGES_KEY = "languages"
_CODE_WIDTH = 32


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
    for row, labels in zip(rows, batch["labels"].tolist() if "labels" in batch else (), strict=False):
        row["labels"] = [token for token in labels if token not in (IGNORED_LABEL, pad_id)]
    for row, codes in zip(rows, batch[LANGUAGES_KEY].tolist() if LANGUAGES_KEY in batch else (), strict=False):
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
