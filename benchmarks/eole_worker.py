"""Runs in Eole's own environment: trains one pass from the settings on stdin, and prints seconds and peak gigabytes.

Only its steps are timed, not its data loading, and the first step runs once more before the clock starts.
"""

import json
import resource
import sys
import time
from itertools import takewhile

import torch
from eole.bin.run.train import train
from eole.config.run import TrainConfig
from eole.trainer import Trainer

own_step, own_batches = Trainer._train_step, Trainer._accum_batches
durations: list[float] = []


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed_step(trainer: Trainer, *arguments: object, **keywords: object) -> None:
    trainer.model_saver = None
    if not durations:
        own_step(trainer, *arguments, **keywords)
    start = now()
    own_step(trainer, *arguments, **keywords)
    durations.append(now() - start)


Trainer._train_step = timed_step
# Eole reads a corpus round and round, even with single_pass. Its first bucket is the whole sample.
Trainer._accum_batches = lambda trainer, batches: own_batches(trainer, takewhile(lambda item: item[1] == 0, batches))
train(TrainConfig(**json.load(sys.stdin)))
peak = (
    torch.cuda.max_memory_allocated()
    if torch.cuda.is_available()
    else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
)
print(json.dumps([sum(durations), peak / 1e9]))
