"""What the distributed tests launch: several recipes and then a command, since starting takes longer than those."""

import atexit
import gc
import json
import os
import signal
import sys
from collections import Counter
from itertools import count
from pathlib import Path
from unittest.mock import patch

import pytest
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from hf_zeroshot import cli
from hf_zeroshot.common.devices import leave_processes
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.runs import starting_model
from hf_zeroshot.runs.arguments import training_arguments
from hf_zeroshot.runs.train import TrainingJob, train
from hf_zeroshot.training.synthetic_data import SyntheticData


def allow_fsdp_on_cpus():
    """Torch can shard over CPU processes, but accelerate offers that only for accelerators."""
    start = AcceleratorState.__init__

    def started(state, *arguments, fsdp_plugin=None, **keywords):
        start(state, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin is not None:
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = started


def fail_if_gloo_still_runs():
    """Such a thread aborts only the odd exit. This fails every one."""
    if any("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm")):
        print("Gloo's threads outlived the work.", file=sys.stderr, flush=True)
        os._exit(1)


def train_unequally(recipe, report):
    """Gives only the second process synthetic batches, in passes of their own, and reports what DDP's reducer did."""
    job, seen = TrainingJob(recipe, training_arguments(recipe)), Counter()
    trainer, batches = job.trainer, SyntheticData.batches

    def reduce(group, bucket):
        seen["reductions"] += bucket.is_last()
        return allreduce_hook(group, bucket)

    def compute_loss(model, inputs, **keywords):
        if not seen["passes"]:
            model.register_comm_hook(None, reduce)
            seen["bucket_bytes"] = model.bucket_bytes_cap
        seen["passes"] += 1
        return type(trainer).compute_loss(trainer, model, inputs, **keywords)

    trainer.compute_loss = compute_loss
    with patch.object(SyntheticData, "batches", lambda self, step, place: batches(self, step, place) if place else []):
        trainer.train()
    seen["weights"] = [weight.sum().item() for weight in trainer.model.parameters()]
    report.write_text(json.dumps(seen))


def train_after_a_stop(recipe):
    """Sends only the second process SIGTERM, in step 16, and then gives the same command again."""
    steps = count(1)

    def stop(*_):
        if next(steps) == 16 and os.environ["RANK"] == "1":
            signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_post_hook(stop):
        with pytest.raises(SystemExit):
            train(recipe)
        train(recipe)
    assert next(steps) - 1 == recipe.training["max_steps"]


def train_all(runs):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if os.environ.get("ACCELERATE_USE_FSDP"):
        allow_fsdp_on_cpus()
    if not PartialState(cpu=True).is_main_process:
        starting_model.learn_tokenizer = None
    for path, *overrides in runs:
        recipe = load_recipe(path, overrides)
        if overrides[-1].endswith("unequal"):
            train_unequally(recipe, Path(path).with_name(f"unequal-{os.environ['RANK']}.json"))
        elif overrides[-1].endswith("stopped"):
            train_after_a_stop(recipe)
        else:
            train(recipe)
    if os.environ.get("ACCELERATE_USE_FSDP"):
        leave_processes()
        # Sharding keeps the group alive, so its threads can't be joined. Only this stand-in for GPUs shards over gloo.
        os._exit(0)


if __name__ == "__main__":
    # Each run collects garbage, which is slow while it has to visit all that has been imported.
    gc.freeze()
    atexit.register(fail_if_gloo_still_runs)
    train_all(json.loads(Path(sys.argv.pop(1)).read_text()))
    cli.main()
