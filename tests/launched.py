"""Trains several recipes in one launch, since starting the processes takes longer than the training."""

import json
import os
import sys
from pathlib import Path

from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState

from hf_zeroshot.recipe import load_recipe
from hf_zeroshot.workflows import starting_model
from hf_zeroshot.workflows.train import train


def allow_fsdp_on_cpus():
    """Torch can shard over CPU processes, but accelerate offers that only for accelerators."""
    start = AcceleratorState.__init__

    def started(state, *arguments, fsdp_plugin=None, **keywords):
        start(state, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin is not None:
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = started


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if os.environ.get("ACCELERATE_USE_FSDP"):
        allow_fsdp_on_cpus()
    if not PartialState(cpu=True).is_main_process:
        starting_model.learn_tokenizer = None
    for path, *overrides in json.loads(Path(sys.argv[1]).read_text()):
        train(load_recipe(path, overrides))
