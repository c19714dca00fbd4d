"""What the distributed tests launch: a command, or several recipes, since starting takes longer than training."""

import atexit
import json
import os
import sys
from pathlib import Path

from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState

from hf_zeroshot import cli
from hf_zeroshot.recipe import load_recipe
from hf_zeroshot.runs import starting_model
from hf_zeroshot.runs.train import train
from hf_zeroshot.runtime.processes import leave_processes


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


def train_all(runs):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if os.environ.get("ACCELERATE_USE_FSDP"):
        allow_fsdp_on_cpus()
    if not PartialState(cpu=True).is_main_process:
        starting_model.learn_tokenizer = None
    for path, *overrides in runs:
        train(load_recipe(path, overrides))
    leave_processes()
    if os.environ.get("ACCELERATE_USE_FSDP"):
        # Sharding keeps the group alive, so its threads can't be joined. Only this stand-in for GPUs shards over gloo.
        os._exit(0)


if __name__ == "__main__":
    atexit.register(fail_if_gloo_still_runs)
    if sys.argv[1].endswith(".json"):
        train_all(json.loads(Path(sys.argv[1]).read_text()))
    else:
        cli.main()
