"""The estimate of a run's peak memory beside the measured one: python -m benchmarks.memory --help

Each run trains a random checkpoint for a few steps on Multi30k, and then translates with beam search, as scoring does.
"""

import argparse
import logging
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from benchmarks.random_checkpoints import SHAPES, learnt_pieces, write_checkpoint
from benchmarks.shared import in_processes, machine, multi30k, validation_lines
from hf_zeroshot.common.devices import peak_bytes
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.decoding.text_translator import TextTranslator
from hf_zeroshot.models.memory import GIGABYTE, ModelSize
from hf_zeroshot.recipe.schema import Recipe
from hf_zeroshot.runs.arguments import given_settings, training_arguments
from hf_zeroshot.runs.train import TrainingJob


@dataclass(frozen=True)
class Plan:
    lora: bool = False
    trains_embeddings: bool = False
    aligns: bool = False
    recomputes: bool = False


PLANS = {
    "frozen embeddings": Plan(),
    "every weight, OT+AT": Plan(trains_embeddings=True, aligns=True),
    "LoRA": Plan(lora=True),
    "LoRA, checkpointing": Plan(lora=True, recomputes=True),
}


def measured(folder: Path, plan: Plan, root: str | None, tokens: int, lines: list[str]) -> tuple[int, int, int]:
    """Returns the estimate, the peak after training, and the peak after translating too."""
    logging.getLogger("hf_zeroshot").setLevel(logging.ERROR)
    on_gpu, data = torch.cuda.is_available(), multi30k(root).data
    model: dict[str, Any] = {"name_or_path": str(folder), "freeze_embeddings": not plan.trains_embeddings}
    training = {"max_steps": 3, "max_tokens_per_batch": tokens, "bf16": on_gpu, "save_strategy": "no"}
    training |= {"activation_checkpointing": plan.recomputes, "learning_rate": 1e-5}
    training |= {"ot_weight": 0.1, "agreement_weight": 0.1, "agreement_fraction": 0.125} if plan.aligns else {}
    with tempfile.TemporaryDirectory() as scratch:
        recipe = Recipe(
            model=model | ({"lora": {"r": 16}} if plan.lora else {}),
            data={
                "root": data.root,
                "train": [entry.model_copy(update={"lines": ":2000"}) for entry in data.train[:2]],
            },
            training=training | {"output_dir": scratch},
        )
        job = TrainingJob(recipe, training_arguments(recipe))
        job.run()
        device = job.args.device
    after_training = peak_bytes(device)
    translator = TextTranslator(ModelEngine(job.model, job.family))
    # A GPU's batch grows to what is free, which says nothing of what is needed.
    settings = {"beams": 5, "max_new_tokens": 20, "retries": False, "batch_size": 16 if on_gpu else None}
    translator.translate_checked(lines, "de", "en", **settings)
    estimate = ModelSize.of(job.model.config).training_bytes(given_settings(recipe), device.type)
    return estimate, after_training, peak_bytes(device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="Multi30k's folder; by default it is downloaded")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--plans", nargs="+", choices=PLANS, default=list(PLANS))
    parser.add_argument("--tokens", type=int, default=4000 if torch.cuda.is_available() else 700, help="in a batch")
    parser.add_argument("--sentences", type=int, default=128, help="enough to fill a decoding batch")
    parser.add_argument("--jobs", type=int, default=1, help="processes at once")
    options = parser.parse_args()
    pieces, lines = learnt_pieces(options.root), validation_lines(options.root)[: options.sentences]
    runs = [(shape, plan) for shape in reversed(options.shapes) for plan in options.plans]
    with tempfile.TemporaryDirectory() as scratch:
        writers = [partial(write_checkpoint, shape, pieces, Path(scratch, shape)) for shape in options.shapes]
        in_processes(writers, options.jobs)
        run = partial(measured, root=options.root, tokens=options.tokens, lines=lines)
        results = in_processes([partial(run, Path(scratch, shape), PLANS[plan]) for shape, plan in runs], options.jobs)
    rows = [
        [*names, *(f"{size / GIGABYTE:.2f}" for size in sizes), f"{sizes[0] / sizes[2]:.2f}"]
        for names, sizes in zip(runs, results, strict=True)
    ]
    headers = ["shape", "trains", "estimate GB", "peak in training", "peak with translating", "estimate ÷ peak"]
    print(machine())
    print(tabulate(rows, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
