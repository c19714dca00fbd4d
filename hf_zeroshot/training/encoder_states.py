"""Lets a frozen encoder read each sentence once, by keeping its states in the data cache."""

import logging
import os
import shutil
from collections.abc import Mapping, Sequence, Sized
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import xxhash
from filelock import FileLock
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.masking_utils import create_bidirectional_mask
from transformers.trainer_utils import has_length

from hf_zeroshot.common.cache import cache_path, fingerprint
from hf_zeroshot.common.devices import to_device
from hf_zeroshot.data.corpus import Corpus
from hf_zeroshot.models.memory import GIGABYTE
from hf_zeroshot.training_args import ZeroShotTrainingArguments

logger = logging.getLogger(__name__)

# One encoder's states may take this much of the disk's free room, and no more than so many bytes.
_DISK_FRACTION, _MOST_BYTES = 0.5, 50 * GIGABYTE
# Every matrix product has this many rows, since kernels round otherwise for other shapes.
_CPU_ROWS, _ACCELERATOR_ROWS = 256, 4096
_ENTRY = np.dtype([("key", "<u8"), ("start", "<i8"), ("end", "<i8")])


class PackedEncoder:
    """Runs an encoder's lowest layers on sentences laid end to end, so that no work is spent on padding.

    A sentence's states come out the same to the bit, whatever other sentences are read with it.

    Args:
        encoder: Of the BERT or XLM-R kind.
        depth: How many of its layers to run.
        dtype: That of the matrix products. Sums and norms are in float32.
    """

    def __init__(self, encoder: PreTrainedModel, depth: int, dtype: torch.dtype) -> None:
        self._encoder, self._layers, self._dtype = encoder, encoder.encoder.layer[:depth], dtype
        self._device = encoder.device
        self._rows = _CPU_ROWS if self._device.type == "cpu" else _ACCELERATOR_ROWS
        self._cast: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self._token_hashes = np.zeros(encoder.config.vocab_size, np.uint64)

    def identity(self) -> str:
        """Hashes all that decides the states, but for the tokens' embeddings, which go into each sentence's key."""
        config, hasher = self._encoder.config, xxhash.xxh3_128()
        for weight in (*self._encoder.embeddings.parameters(), *self._layers.parameters()):
            if weight is not self._encoder.get_input_embeddings().weight:
                hasher.update(weight.detach().float().cpu().numpy())
        settings = config.model_type, config.num_attention_heads, config.hidden_act, config.layer_norm_eps
        return fingerprint(hasher.hexdigest(), settings, self._device.type, str(self._dtype))

    def keys(self, sentences: Sequence[np.ndarray]) -> list[int]:
        """Hashes each sentence by its tokens' embeddings, so that a run which numbers them otherwise finds it too."""
        ids = np.concatenate(sentences)
        if len(unmet := np.unique(ids[self._token_hashes[ids] == 0])):
            rows = self._encoder.get_input_embeddings().weight.detach()[unmet.tolist()].float().cpu().numpy()
            self._token_hashes[unmet] = np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64)
        return [xxhash.xxh3_64_intdigest(self._token_hashes[sentence]) for sentence in sentences]

    @torch.no_grad()
    def states(self, sentences: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the states of all tokens in half precision. The sentences must be sorted by length."""
        groups = [np.stack(list(group)) for _, group in groupby(sentences, len)]
        with torch.autocast(self._device.type, enabled=False):
            embedded = (self._encoder.embeddings(to_device(torch.from_numpy(ids), self._device)) for ids in groups)
            states = torch.cat([part.flatten(0, 1) for part in embedded]).float()
            count = len(states)
            states = functional.pad(states, (0, 0, 0, -count % self._rows))
            for layer in self._layers:
                context = self._attended(layer.attention.self, states, [ids.shape for ids in groups])
                for part, attended in zip(states.split(self._rows), context.split(self._rows), strict=True):
                    middle = self._added(layer.attention.output, attended, part)
                    inner = layer.intermediate.intermediate_act_fn(self._linear(layer.intermediate.dense, middle))
                    part.copy_(self._added(layer.output, inner, middle))
        return states[:count].half().cpu().numpy()

    def _linear(self, linear: nn.Linear, inputs: Tensor) -> Tensor:
        if linear not in self._cast:
            self._cast[linear] = linear.weight.detach().to(self._dtype), linear.bias.detach().to(self._dtype)
        return functional.linear(inputs.to(self._dtype), *self._cast[linear])

    def _added(self, output: Any, inputs: Tensor, residual: Tensor) -> Tensor:
        norm, total = output.LayerNorm, residual + self._linear(output.dense, inputs)
        return functional.layer_norm(total, norm.normalized_shape, norm.weight.float(), norm.bias.float(), norm.eps)

    def _attended(self, attention: Any, states: Tensor, shapes: Sequence[tuple[int, ...]]) -> Tensor:
        """Runs self-attention for each group of sentences of one length, which then needs no mask."""
        parts = states.to(self._dtype).split(self._rows)
        projected = [
            torch.cat([self._linear(linear, part) for part in parts]).float()
            for linear in (attention.query, attention.key, attention.value)
        ]
        context, start = torch.zeros_like(states), 0
        for sentences, length in shapes:
            rows = slice(start, start := start + sentences * length)
            heads = (one[rows].view(sentences, length, attention.num_attention_heads, -1) for one in projected)
            query, key, value = (one.transpose(1, 2) for one in heads)
            attended = functional.scaled_dot_product_attention(query, key, value)
            context[rows] = attended.transpose(1, 2).reshape(sentences * length, -1)
        return context


class StateFile:
    """Keeps sentences' states in a file that only grows, and that any number of processes map and add to.

    A sentence enters the index only once its states are on the disk, so a kill leaves nothing half-written in use.

    Attributes:
        starts: For each sentence's key, the row of its first state.
        limit: The most bytes that the file may grow to.
    """

    def __init__(self, folder: Path, width: int) -> None:
        folder.mkdir(exist_ok=True)
        self._states_path, self._index_path, self._lock = folder / "states", folder / "index", FileLock(folder / "lock")
        self._states_path.touch()
        self._index_path.touch()
        self._entries = 0
        self.rows: np.ndarray = np.zeros((0, width), np.float16)
        self.starts: dict[int, int] = {}
        self.refresh()
        self.limit = min(_MOST_BYTES, _DISK_FRACTION * (shutil.disk_usage(folder).free + self.rows.nbytes))

    def refresh(self) -> None:
        """Takes in what has been added since the last call, by this process or by another."""
        count = self._index_path.stat().st_size // _ENTRY.itemsize - self._entries
        if count > 0:
            entries = np.fromfile(self._index_path, _ENTRY, count, offset=self._entries * _ENTRY.itemsize)
            self.starts.update(zip(entries["key"].tolist(), entries["start"].tolist(), strict=True))
            self.rows = np.memmap(self._states_path, np.float16, "r", shape=(entries["end"][-1], self.rows.shape[1]))
            self._entries += count

    def find(self, sentences: Mapping[int, Sized]) -> dict[int, np.ndarray]:
        """Returns the states that the file has of these sentences, by their keys."""
        if not sentences.keys() <= self.starts.keys():
            self.refresh()
        rows, starts = np.asarray(self.rows), self.starts
        return {key: rows[starts[key] : starts[key] + len(ids)] for key, ids in sentences.items() if key in starts}

    def add(self, states: Mapping[int, np.ndarray]) -> None:
        """Stores sentences' states by their keys, if there is room and no other process has stored them meanwhile."""
        if self.rows.nbytes + sum(one.nbytes for one in states.values()) > self.limit:
            return
        try:
            with self._lock:
                self.refresh()
                if not (keys := [key for key in states if key not in self.starts]):
                    return
                entries, lengths = np.zeros(len(keys), _ENTRY), [len(states[key]) for key in keys]
                entries["key"], entries["end"] = np.array(keys, np.uint64), len(self.rows) + np.cumsum(lengths)
                entries["start"] = entries["end"] - lengths
                _write_at(self._states_path, self.rows.nbytes, np.concatenate([states[key] for key in keys]))
                _write_at(self._index_path, self._entries * _ENTRY.itemsize, entries)
            self.refresh()
        except OSError as error:
            logger.warning(f"Can't keep more of the encoder's states, so the rest are computed each time: {error}")
            self.limit = 0


def _write_at(path: Path, offset: int, content: np.ndarray) -> None:
    """Writes over whatever a killed process left after `offset`."""
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(content.tobytes())
        file.flush()
        os.fsync(file.fileno())


class FrozenStates:
    """Reads sources for a model in training, and for its teachers. What its frozen layers make of each is kept.

    Before `alignment_start_step` every layer counts as frozen, so that a new decoder's first gradients can't harm it.

    Args:
        encoder: The model's. It reads through this object while that is its `frozen_states`.
        args: The trainer's.
        dataset: The training data. The states of a stream are not kept, and those of a `Corpus` are sized beforehand.
        is_plain: False if it is sharded or has adapters, so that its layers can't be run apart.
    """

    def __init__(
        self, encoder: PreTrainedModel, args: ZeroShotTrainingArguments, dataset: object, is_plain: bool = True
    ) -> None:
        self._encoder, self._first_learning_step, self._is_plain = encoder, args.alignment_start_step, is_plain
        self._dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else torch.float32
        self._keeps = has_length(dataset)
        lengths = dataset.source_lengths() if isinstance(dataset, Corpus) else np.zeros(1)
        self._tokens, self._mean_length = int(lengths.sum()), float(lengths.mean())
        self._depth = self._told = 0
        self._waits = False
        self._packed: PackedEncoder | None = None
        self._file: StateFile | None = None

    def __deepcopy__(self, _: object) -> Self:
        return self

    def expect(self, sentences: float) -> None:
        """Adds sentences that the run will make, and the dataset does not have, to the size that is stated."""
        self._tokens += round(sentences * self._mean_length)

    def begin_step(self, step: int) -> None:
        """Settles how many layers are frozen in this step."""
        self._waits = step < self._first_learning_step
        frozen = [self._encoder.embeddings, *self._encoder.encoder.layer]
        if not self._waits:
            frozen = list(takewhile(lambda part: not any(w.requires_grad for w in part.parameters()), frozen))
        if self._is_plain and (depth := max(0, len(frozen) - 1)) != self._depth:
            self._depth, self._packed = depth, PackedEncoder(self._encoder, depth, self._dtype) if depth else None
            self._file = self._opened(self._packed.identity()) if self._packed and self._keeps else None

    def _opened(self, identity: str) -> StateFile:
        folder, width = cache_path(f"states-{identity}"), self._encoder.config.hidden_size
        file, needed = StateFile(folder, width), 2 * width * self._tokens
        size = f"up to {_size(needed)}" if needed else f"{2 * width / 1000:.1f} kB a token"
        message = f"The encoder's frozen layers read each sentence once. Their states take {size} in {folder}"
        message += f", which has {_size(file.rows.nbytes)} already." if len(file.rows) else "."
        if needed > file.limit:
            message += f" Past {_size(file.limit)}, the rest are computed each time."
        logger.info(message)
        self._told = len(file.rows)
        return file

    def read(self, encoder: PreTrainedModel, ids: Tensor, mask: Tensor) -> Tensor:
        """Returns the states (B,n,d) that `encoder`, the model's own or a copy of it, gives these sources."""
        if self._packed is None:
            with torch.set_grad_enabled(torch.is_grad_enabled() and not self._waits):
                return encoder(input_ids=ids, attention_mask=mask)[0]
        on_host = ids.where(mask.bool(), -1).cpu().numpy()
        real = on_host >= 0
        sentences = np.split(on_host[real], real.sum(1).cumsum()[:-1])
        padded = np.zeros((*real.shape, encoder.config.hidden_size), np.float16)
        padded[real] = self._states_of(sentences, self._packed)
        states = to_device(torch.from_numpy(padded), ids.device).to(encoder.dtype)
        if layers := encoder.encoder.layer[self._depth :]:
            visible = create_bidirectional_mask(config=encoder.config, inputs_embeds=states, attention_mask=mask)
            for layer in layers:
                states = layer(states, visible)
        return states

    def _states_of(self, sentences: Sequence[np.ndarray], packed: PackedEncoder) -> np.ndarray:
        """Returns the sentences' states end to end: from the file if it has them, and else computed and added to it."""
        keys, file = packed.keys(sentences), self._file
        by_key = dict(zip(keys, sentences, strict=True))
        found = file.find(by_key) if file else {}
        if unread := sorted((key for key in by_key if key not in found), key=lambda key: len(by_key[key])):
            lengths = [len(by_key[key]) for key in unread]
            computed = packed.states([by_key[key] for key in unread])
            found.update(zip(unread, np.split(computed, np.cumsum(lengths)[:-1]), strict=True))
            if file:
                file.add({key: found[key] for key in unread})
                self._tell_progress(file)
        return np.concatenate([found[key] for key in keys])

    def _tell_progress(self, file: StateFile) -> None:
        if self._tokens and len(file.rows) >= self._told + self._tokens / 4:
            self._told = len(file.rows)
            logger.info(f"The encoder has read {len(file.starts):,} sentences, in {_size(file.rows.nbytes)} of states.")


def _size(size: float) -> str:
    return f"{size / GIGABYTE:.1f} GB" if size >= GIGABYTE else f"{size / 10**6:.0f} MB"
