"""Takes models through the commands on the simulated card: python -m tests.simulated_runs PLAN.json REPORT.json"""

import copy
import gc
import json
import os
import sys
from collections import Counter
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.simulated_cuda import Card

card = Card()
card.install()

from accelerate.state import AcceleratorState  # noqa: E402

from hf_zeroshot import Translator, cli  # noqa: E402
from hf_zeroshot.decoding.model_engine import ModelEngine  # noqa: E402

# Only the head of a tiny model is wider.
_WIDEST_LAYER = 128


def quietest(snapshots):
    """Returns the waits between the two snapshots that have the fewest between them. The others log, save or end."""
    return min((after - before for before, after in pairwise(snapshots)), key=Counter.total, default=None)


def briefly(engine, requests, target, config, decode=ModelEngine.decode):
    """Stops a random model after a few tokens, since every operation on the card passes through Python."""
    config = copy.copy(config)
    config.max_length = min(config.max_length, 8)
    return decode(engine, requests, target, config)


def command(*arguments):
    """Runs a command, and returns the waits of one optimiser step with the types that products were taken in."""
    snapshots, products = [], []

    def note(optimizer, *_):
        # A subclass's step calls its parent's.
        if not products or products[-1] != card.product_types:
            snapshots.append(card.waits.copy())
            products.append(card.product_types.copy())

    sys.argv = ["hf-zeroshot", *arguments]
    with register_optimizer_step_post_hook(note):
        try:
            cli.main()
        except SystemExit as stop:
            assert not stop.code, arguments
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)
    return {"waits": quietest(snapshots), "products": products[-1] - products[-2] if len(products) > 1 else {}}


def translation(folder, text, source, target, beams):
    """Returns the waits for one decoded token, and the type of the weights."""
    snapshots, types = [], set()

    def note(module, *_):
        if isinstance(module, torch.nn.Linear) and module.out_features > _WIDEST_LAYER:
            snapshots.append(card.waits.copy())
            types.add(str(module.weight.dtype))

    translator = Translator(folder)
    with torch.nn.modules.module.register_module_forward_hook(note):
        translator.translate([text], source, target, via=(), beams=beams, max_new_tokens=6)
    return {"waits": quietest(snapshots), "types": sorted(types)}


if __name__ == "__main__":
    plan, output = map(Path, sys.argv[1:])
    on_card = torch.ones(2, device="cuda")
    (on_card + torch.ones(2)).sum().item()
    noticed = {"faults": card.faults.total(), "waits": card.waits.total()}
    report = {"planted": {"noticed": noticed, "faults": {}}}
    patch("hf_zeroshot.runs.dry_run._MOST_STEPS", 2).start()
    patch("hf_zeroshot.training.encoder_states._ACCELERATOR_ROWS", 256).start()
    # Each run collects garbage, which is slow while it has to visit all that has been imported.
    gc.freeze()
    for name, has_bf16, action, *arguments in json.loads(plan.read_bytes()):
        card.has_bf16 = has_bf16
        card.faults.clear()
        with nullcontext() if name == "taught" else patch.object(ModelEngine, "decode", briefly):
            report[name] = translation(*arguments) if action == "translate" else command(action, *arguments)
        report[name]["faults"] = card.faults.copy()
    output.write_text(json.dumps(report))
