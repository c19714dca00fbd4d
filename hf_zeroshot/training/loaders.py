"""Feeding the Trainer from a plan in which a step's batches depend only on its number."""

import math
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any


class StreamLoader:
    def __init__(self, batches: Callable[[], Iterator[dict[str, Any]]]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self._batches()


class PlannedLoader(StreamLoader):
    """Deals batches 0, 1, 2, … to the processes in turn, starting wherever training stands.

    An epoch is rounded up to whole steps. The sequence just runs on across it, so nothing is repeated as padding.
    """

    def __init__(
        self, batch: Callable[[int], dict[str, Any]], per_epoch: int, dataset: Any, args: Any, step: Callable[[], int]
    ) -> None:
        per_step = args.gradient_accumulation_steps * args.world_size
        super().__init__(lambda: map(batch, count(step() * per_step + args.process_index, args.world_size)))
        self.dataset = dataset
        self._length = math.ceil(per_epoch / per_step) * args.gradient_accumulation_steps

    def __len__(self) -> int:
        return self._length
