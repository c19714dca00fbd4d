"""Examples as a batch of tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hf_zeroshot.errors import UsageError
from hf_zeroshot.languages import Direction
from hf_zeroshot.models.family import Example, Family, Sentence
from hf_zeroshot.models.padding import pad_rows

LANGUAGE_COLUMNS = ("src_lang", "tgt_lang")
_CODE_WIDTH = 32


@dataclass(frozen=True)
class Examples:
    """What a batch was made from. As one object, the Trainer passes it along without walking through it."""

    rows: Sequence[Example]
    teacher_sources: Sequence[Sentence] = ()


def framed_length(family: Family, example: Example) -> int:
    return max(len(family.encoder_input(example.x, example.y.language)), len(family.labels(example.y)))


def collate(family: Family, examples: Sequence[Example], teacher_sources: Sequence[Sentence] = ()) -> dict[str, Any]:
    input_ids, attention_mask = pad_rows([family.encoder_input(e.x, e.y.language) for e in examples], family.pad_id)
    labels, label_mask = pad_rows([family.labels(e.y) for e in examples], -100)
    return {
        "input_ids": input_ids,
        "attention_mask": attention_mask.long(),
        "labels": labels,
        "decoder_input_ids": pad_rows([family.decoder_input(e.y) for e in examples], family.pad_id)[0],
        "label_positions": label_mask.flatten().nonzero()[:, 0],
        "examples": Examples(examples, teacher_sources),
    }


@dataclass
class KeepingLanguages:
    """A user's collator, with the rows' language columns carried around it. They travel as a tensor of bytes."""

    collator: Callable[[list[dict[str, Any]]], Mapping[str, Any]]

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        batch = dict(self.collator([{k: v for k, v in row.items() if k not in LANGUAGE_COLUMNS} for row in rows]))
        if any(column in rows[0] for column in LANGUAGE_COLUMNS):
            codes = [[list((row.get(c) or "").encode().ljust(_CODE_WIDTH)) for c in LANGUAGE_COLUMNS] for row in rows]
            batch["languages"] = torch.tensor(codes, dtype=torch.uint8)
        return batch


def tokenised_rows(batch: Mapping[str, Any], pad_id: int) -> list[dict[str, Any]]:
    """The unpadded rows of a batch from a user's collator."""
    ids = batch["input_ids"].tolist()
    masks = batch["attention_mask"].tolist() if "attention_mask" in batch else [[t != pad_id for t in r] for r in ids]
    rows: list[dict[str, Any]] = [
        {"input_ids": [token for token, real in zip(row, mask, strict=True) if real]}
        for row, mask in zip(ids, masks, strict=True)
    ]
    for row, labels in zip(rows, batch["labels"].tolist() if "labels" in batch else (), strict=False):
        row["labels"] = [token for token in labels if token not in (-100, pad_id)]
    for row, codes in zip(rows, batch["languages"].tolist() if "languages" in batch else (), strict=False):
        row.update(zip(LANGUAGE_COLUMNS, (bytes(code).decode().strip() for code in codes), strict=True))
    return rows


def row_direction(family: Family, row: Mapping[str, Any]) -> Direction:
    """From the tags in the ids, else from the language columns. An unknown side is the empty string."""
    source, target = family.read_direction(row["input_ids"], row.get("labels", []))
    return source or row.get("src_lang") or "", target or row.get("tgt_lang") or ""


def row_example(family: Family, row: Mapping[str, Any]) -> Example:
    source, target = row_direction(family, row)
    if not target or (not source and family.needs_source_language):
        raise UsageError(
            "The zero-shot terms need each row's languages, but a row has no language tags in its ids and no src_lang "
            "and tgt_lang columns. Tokenise with the languages set, or add those columns."
        )
    family.check(source or target, target)
    return family.read_example(row["input_ids"], row["labels"], source, target)
