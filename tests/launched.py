"""What the distributed tests launch: a command, or several recipes, since starting takes longer than training."""

import atexit
import gc
import json
import os
import sys
from pathlib import Path

import torch
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState

from hf_zeroshot import cli
from hf_zeroshot.common.devices import leave_processes
from hf_zeroshot.common.errors import RunError
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.runs import starting_model
from hf_zeroshot.runs.train import train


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


def short_of_memory(step, most_rows=4):
    """A loss term whose backward pass runs out of memory in the second process alone."""

    def fail(_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    if os.environ.get("RANK") == "1" and len(step.h_x) > most_rows:
        step.h_x.register_hook(fail)
    return (step.h_x[..., 0] * step.mask_x).sum(1)


def without_memory(step):
    return short_of_memory(step, most_rows=0)


def train_all(runs):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if os.environ.get("ACCELERATE_USE_FSDP"):
        allow_fsdp_on_cpus()
    if not PartialState(cpu=True).is_main_process:
        starting_model.learn_tokenizer = None
    for path, *overrides in runs:
        try:
            train(load_recipe(path, overrides))
        except RunError as error:
            if "without_memory" not in str(overrides):
                raise
            Path(path).with_name(f"error-{os.environ['RANK']}").write_text(str(error))
    leave_processes()
    if os.environ.get("ACCELERATE_USE_FSDP"):
        # Sharding keeps the group alive, so its threads can't be joined. Only this stand-in for GPUs shards over gloo.
        os._exit(0)


if __name__ == "__main__":
    # Each run collects garbage, which is slow while it has to visit all that has been imported.
    gc.freeze()
    atexit.register(fail_if_gloo_still_runs)
    if sys.argv[1].endswith(".json"):
        train_all(json.loads(Path(sys.argv[1]).read_text()))
    else:
        cli.main()
