"""Trains several recipes in one launch, since starting the processes takes longer than the training."""

import json
import os
import sys
from pathlib import Path

from accelerate import PartialState

from hf_zeroshot.recipe import load_recipe
from hf_zeroshot.workflows import starting_model
from hf_zeroshot.workflows.train import train

if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if not PartialState(cpu=True).is_main_process:
        starting_model.learn_tokenizer = None
    for path, *overrides in json.loads(Path(sys.argv[1]).read_text()):
        train(load_recipe(path, overrides))
