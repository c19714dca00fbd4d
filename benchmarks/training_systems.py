"""One timed pass of one system over a sample."""

import copy
import json
import logging
import resource
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch
from datasets import Dataset, disable_progress_bars
from torch.profiler import profile, supported_activities
from transformers import (
    AutoModelForSeq2SeqLM,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    TrainerCallback,
)

from benchmarks.shared import now
from hf_zeroshot import ZeroShotTrainer, ZeroShotTrainingArguments
from hf_zeroshot.data.batches import collate
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.models.freezing import freeze
from hf_zeroshot.models.tokenizer import Example
from hf_zeroshot.recipe.schema import Lora, Model
from tests.reference import plain_loss


@dataclass(frozen=True)
class Sample:
    config: Any
    tokenizer: Any
    batches: list[list[Example]]
    tokens_per_batch: int
    label_smoothing: float
    lora: bool = False

    def rows(self) -> list[dict[str, list[int]]]:
        family = detect_family(self.config, self.tokenizer)
        sources = [
            (family.template.encoder_input(e.x, e.y.language), family.template.labels(e.y))
            for batch in self.batches
            for e in batch
        ]
        return [{"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels} for ids, labels in sources]


class Stopwatch(TrainerCallback):
    """Times, and maybe profiles, the steps of a run. What a trainer does once before and after them is left out."""

    def __init__(self, is_profiled: bool) -> None:
        self._profiler = profile(activities=supported_activities()) if is_profiled else None

    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step == 0:
            if self._profiler:
                self._profiler.start()
            self.start = now()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.seconds = now() - self.start
        if self._profiler:
            self._profiler.stop()

    def print_profile(self) -> None:
        if self._profiler:
            _print_profile(self._profiler)


def _trainer(kind: str, settings: dict[str, Any], sample: Sample, model: Any, scratch: str, optimizer: Any) -> Any:
    family, rows = detect_family(model.config, sample.tokenizer), sample.rows()
    on_gpu = torch.cuda.is_available()
    arguments = {
        "output_dir": scratch,
        "num_train_epochs": 1,
        # As many steps as there are batches of tokens.
        "per_device_train_batch_size": -(-len(rows) // len(sample.batches)),
        "label_smoothing_factor": sample.label_smoothing,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": not on_gpu,
        "bf16": on_gpu,
    }
    arguments |= settings
    shared = {"model": model, "optimizers": (optimizer, None)}
    if kind == "stock":
        args = Seq2SeqTrainingArguments(**arguments)
        collator = DataCollatorForSeq2Seq(sample.tokenizer, model)
        return Seq2SeqTrainer(args=args, train_dataset=Dataset.from_list(rows), data_collator=collator, **shared)
    if kind == "ours":
        args = ZeroShotTrainingArguments(**arguments, max_tokens_per_batch=sample.tokens_per_batch)
        return ZeroShotTrainer(
            args=args, train_dataset=Dataset.from_list(rows), processing_class=sample.tokenizer, **shared
        )

    class PlainTrainer(Seq2SeqTrainer):
        def compute_loss(self, model: Any, inputs: Any, **_: Any) -> Any:
            with self.accelerator.autocast():
                return plain_loss(model, family, inputs, self.args)

    if kind == "plain on our batches":
        arguments["per_device_train_batch_size"] = 1
    items = sample.batches if kind == "plain on our batches" else [[e] for batch in sample.batches for e in batch]
    return PlainTrainer(
        args=ZeroShotTrainingArguments(**arguments, remove_unused_columns=False),
        train_dataset=items,
        data_collator=lambda parts: collate(family, [example for part in parts for example in part]).as_inputs(),
        **shared,
    )


def _limit_memory() -> None:
    """Makes too large a step fail to allocate, in this process or a child, so that the machine stays usable."""
    if not torch.cuda.is_available():
        resource.setrlimit(resource.RLIMIT_DATA, (int(0.8 * psutil.virtual_memory().available),) * 2)


def _print_profile(profiler: Any) -> None:
    measure = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
    times = {event.key: getattr(event, measure) for event in profiler.key_averages() if event.key.startswith("aten::")}
    total = sum(times.values())
    products = sum(time for name, time in times.items() if name.rstrip("_").endswith("mm"))
    slowest = ", ".join(f"{name[6:]} {times[name] / total:.1%}" for name in sorted(times, key=times.get)[:-13:-1])
    print(f"Matrix products take {products / total:.0%} of {total / 1e6:.2f} s in operators: {slowest}", flush=True)


def timed_pass(kind: str, settings: dict[str, Any], sample: Sample) -> tuple[float, float] | None:
    """Returns the seconds and the peak gigabytes of a pass, or None if it runs out of memory."""
    disable_progress_bars()
    logging.getLogger("hf_zeroshot").setLevel(logging.ERROR)
    _limit_memory()
    config, settings = copy.deepcopy(sample.config), dict(settings)
    config.vocab_size = settings.pop("vocab_size", config.vocab_size)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForSeq2SeqLM.from_config(config)
    frozen, stopwatch = settings.pop("freeze_embeddings", False), Stopwatch(settings.pop("profile", False))
    if sample.lora or frozen:
        freeze(model, Model(name_or_path="random", lora=Lora() if sample.lora else None, freeze_embeddings=frozen), [])
    try:
        with tempfile.TemporaryDirectory() as scratch, open(f"{scratch}/log", "w") as log, redirect_stdout(log):
            # A GPU loads its kernels on first use, so it warms up on whole batches.
            first = sample.batches[:2] if torch.cuda.is_available() else [sample.batches[0][:4]]
            warm_up = _trainer(kind, settings, replace(sample, batches=first), model, scratch, None)
            warm_up.train()
            trainer = _trainer(kind, settings, sample, model, scratch, warm_up.optimizer.optimizer)
            trainer.add_callback(stopwatch)
            trainer.train()
        stopwatch.print_profile()
    except RuntimeError as error:
        if "memory" not in str(error):
            raise
        return None
    peak = (
        torch.cuda.max_memory_allocated()
        if torch.cuda.is_available()
        else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    )
    return stopwatch.seconds, peak / 1e9


def timed_eole_pass(python: str, sample: Sample) -> tuple[float, float] | None:
    """The same ids, written as words. Eole adds the end token itself."""
    _limit_memory()
    config, rows = sample.config, sample.rows()
    on_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, key in (("src", "input_ids"), ("tgt", "labels")):
            kept = slice(None, -1 if name == "tgt" else None)
            (folder / name).write_text("".join(" ".join(f"w{n}" for n in row[key][kept]) + "\n" for row in rows))
        (folder / "vocab").write_text("".join(f"w{n}\t1\n" for n in range(config.vocab_size)))
        settings = {
            "data": {"corpus": {"path_src": f"{folder}/src", "path_tgt": f"{folder}/tgt"}},
            "src_vocab": f"{folder}/vocab",
            "src_vocab_size": config.vocab_size,
            "share_vocab": True,
            "model": {
                "architecture": "transformer",
                "layers": config.encoder_layers,
                "hidden_size": config.d_model,
                "heads": config.encoder_attention_heads,
                "transformer_ff": config.encoder_ffn_dim,
                "share_embeddings": True,
                "share_decoder_embeddings": True,
                "embeddings": {"word_vec_size": config.d_model, "position_encoding_type": "SinusoidalInterleaved"},
            },
            "training": {
                "model_path": f"{folder}/model",
                "bucket_size": len(rows),
                "batch_type": "tokens",
                "normalization": "tokens",
                # Eole counts a start token too, and should need no more batches than we do.
                "batch_size": sample.tokens_per_batch + max(map(len, sample.batches)),
                "num_workers": 0,
                "optim": "adamw",
                "learning_rate": 5e-5,
                "max_grad_norm": 1,
                "label_smoothing": sample.label_smoothing,
                "dropout": [config.dropout],
                "attention_dropout": [0.0],
                "log_attention_entropy": False,
                "self_attn_backend": "pytorch",
                "compute_dtype": "bf16" if on_gpu else "fp32",
                "gpu_ranks": [0] if on_gpu else [],
            },
        }
        worker = [python, str(Path(__file__).with_name("eole_worker.py"))]
        result = subprocess.run(worker, input=json.dumps(settings), capture_output=True, text=True, timeout=1800)
    if result.returncode:
        print(f"Eole failed: {result.stderr[-800:]}", file=sys.stderr)
        return None
    seconds, peak = json.loads(result.stdout.splitlines()[-1])
    return seconds, peak
