"""Deals out batches in an order that does not depend on how often training was stopped."""

import math
from collections.abc import Callable, Iterator, Sized
from itertools import count

from transformers import TrainingArguments

from hf_zeroshot.models.batch import Inputs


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
