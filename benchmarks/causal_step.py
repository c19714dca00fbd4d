"""A decoder-only model's cross-entropy step beside that of TRL's `SFTTrainer`, on the same rows.

Each system runs in a process of its own, on one thread. It needs `pip install trl`.
"""

import argparse
import logging
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers as hf
from datasets import disable_progress_bars
from tabulate import tabulate

from benchmarks.shared import machine, ratio
from benchmarks.trl_finetuning import Pair, conversations, training_pairs, with_lora
from hf_zeroshot import ZeroShotTrainer, ZeroShotTrainingArguments
from hf_zeroshot.models.families import detect_family

RIVAL, RECOMPUTING_RIVAL, OURS = "TRL", "TRL, with its default activation checkpointing", "ours"


class StepTimes(hf.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._last = time.process_time()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds.append(time.process_time() - self._last)
        self._last = time.process_time()


def measured(system: str, name: str, pairs: Sequence[Pair], rows: int, lora: bool) -> tuple[list[float], float, float]:
    """Each step's seconds, the process's peak gigabytes, and the first loss."""
    torch.set_num_threads(1)
    disable_progress_bars()
    logging.getLogger("hf_zeroshot").setLevel(logging.ERROR)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    family, times = detect_family(model.config, tokenizer), StepTimes()
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"output_dir": scratch, "num_train_epochs": 1, "per_device_train_batch_size": rows, "bf16": False}
        settings |= {"train_sampling_strategy": "sequential", "save_strategy": "no", "use_cpu": True}
        settings |= {"learning_rate": 2e-5, "logging_steps": 1, "disable_tqdm": True}
        shared = {"model": with_lora(model) if lora else model, "processing_class": tokenizer, "callbacks": [times]}
        if system == OURS:
            sentences = [
                (*family.text_tokenizer.sentences([x], source), *family.text_tokenizer.sentences([y], target))
                for x, y, source, target in pairs
            ]
            dataset = [family.template.stock_row(x, y) for x, y in sentences]
            trainer = ZeroShotTrainer(args=ZeroShotTrainingArguments(**settings), train_dataset=dataset, **shared)
        else:
            from trl import SFTConfig, SFTTrainer

            args = SFTConfig(**settings, activation_checkpointing=system == RECOMPUTING_RIVAL)
            trainer = SFTTrainer(args=args, train_dataset=conversations(pairs), **shared)
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return times.seconds, peak, trainer.state.log_history[0]["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tatoeba", type=Path, required=True, help="The folder of deu-eng/ and the rest.")
    parser.add_argument("--files", type=Path, required=True, help="Gets the split's files.")
    parser.add_argument("--rows", type=int, default=16, help="In a step.")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--lora", action="store_true")
    options = parser.parse_args()
    pairs, count = training_pairs(options.tatoeba, options.files), options.rows * options.steps
    # Rows of like length share a step, so that neither system pays much for padding.
    sample = sorted(pairs[:: len(pairs) // count][:count], key=lambda pair: len(pair[0]) + len(pair[1]))
    results = {}
    for system in (RIVAL, OURS, RECOMPUTING_RIVAL):
        with multiprocessing.get_context("spawn").Pool(1) as process:
            results[system] = process.apply(measured, (system, options.model, sample, options.rows, options.lora))
    table = [
        [system, f"{statistics.fmean(times):.1f}", ratio(results[OURS][0], times), f"{peak:.2f}", f"{loss:.2f}"]
        for system, (times, peak, loss) in results.items()
    ]
    print(machine())
    print(tabulate(table, ["system", "seconds a step", "ours ÷ its time", "peak GB", "first loss"], "github"))


if __name__ == "__main__":
    main()
