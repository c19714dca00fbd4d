"""Starting to train on millions of pairs, and translating a million lines (Linux): python -m benchmarks.scale"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from tabulate import tabulate

from benchmarks.shared import multi30k
from hf_zeroshot.runs.arguments import training_arguments
from hf_zeroshot.runs.train import TrainingJob

_WORDS = 20_000
_CHUNK = 100_000
_STEPS = 20


def write_pairs(folder: Path, count: int) -> None:
    """Sentences of 5 to 15 made-up words with Zipf's frequencies. The first two words number the pair."""
    generator = np.random.default_rng(0)
    letters = {"en": list("abdeghilmnorst"), "de": list("cefijkpuvwyzäö")}
    words = {
        code: np.array(
            [*dict.fromkeys("".join(generator.choice(alphabet, 4 + n % 4)) for n in range(2 * _WORDS))][:_WORDS], object
        )
        for code, alphabet in letters.items()
    }
    with (folder / "en").open("w", encoding="utf-8") as english, (folder / "de").open("w", encoding="utf-8") as german:
        for start in range(0, count, _CHUNK):
            numbers = np.arange(start, min(count, start + _CHUNK))
            ranks = (_WORDS ** generator.random((len(numbers), 15))).astype(int) - 1
            ranks[:, 0], ranks[:, 1] = divmod(numbers, _WORDS)
            lengths = generator.integers(5, 16, len(numbers)).tolist()
            for code, file in (("en", english), ("de", german)):
                file.writelines(
                    " ".join(row[:n]) + "\n" for row, n in zip(words[code][ranks].tolist(), lengths, strict=True)
                )


def start_training(folder: str, workers: str) -> None:
    """In a child process: prints when the first batch was ready, and how much of a step is loading."""
    data = [
        "data.train=[{files: {en: en, de: de}}]",
        "data.validation=null",
        "data.test=null",
        f"data.workers={workers}",
    ]
    run = [f"training.output_dir={folder}/run", f"training.max_steps={_STEPS}", "training.save_strategy=no"]
    recipe = multi30k(folder, *data, *run)
    trainer, spans = TrainingJob(recipe, training_arguments(recipe)).trainer, []
    load = trainer.get_batch_samples

    def timed_load(*arguments: object) -> object:
        start, batches = time.time(), load(*arguments)
        spans.append((start, time.time()))
        return batches

    trainer.get_batch_samples = timed_load
    trainer.train()
    loading = sum(end - start for start, end in spans[1:]) / (spans[-1][1] - spans[0][1])
    print(json.dumps({"first_step": spans[0][1], "loading": loading, "pairs": len(trainer.train_dataset) // 2}))


def watched(arguments: list[str], output: Path, environment: dict[str, str] | None = None) -> float:
    """Runs a command. Returns the peak gigabytes of anonymous memory over all its processes; mapped files are not."""
    peak = 0
    with (
        output.open("w") as file,
        subprocess.Popen([sys.executable, *arguments], stdout=file, env=environment) as process,
    ):
        while process.poll() is None:
            with suppress(psutil.Error, OSError, TypeError):
                parent = psutil.Process(process.pid)
                rollups = [
                    Path(f"/proc/{each.pid}/smaps_rollup").read_text()
                    for each in (parent, *parent.children(recursive=True))
                ]
                peak = max(peak, sum(int(re.search(r"Pss_Anon:\s+(\d+)", rollup)[1]) for rollup in rollups))
            time.sleep(0.2)
    if process.returncode:
        raise SystemExit(f"{arguments} failed")
    return peak * 1024 / 1e9


def measure_training(count: int, workers: str) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, row = Path(scratch), []
        write_pairs(folder, count)
        program = f"from benchmarks.scale import start_training; start_training({scratch!r}, {workers!r})"
        for _ in ("first start", "second start"):
            start = time.time()
            peak = watched(["-c", program], folder / "out", {**os.environ, "HF_DATASETS_CACHE": f"{scratch}/cache"})
            report = json.loads((folder / "out").read_text().splitlines()[-1])
            row += [f"{report['first_step'] - start:.0f}", f"{peak:.2f}"]
    return [f"{report['pairs']:,}", *row, f"{report['loading']:.1%}"]


def measure_translation(model: str, count: int) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        text, output = Path(scratch, "de"), Path(scratch, "en")
        text.write_text("Ein Hund.\n" * count)
        peak = watched(
            ["-m", "hf_zeroshot", "translate", model, "--from", "de", "--to", "en", "--beams", "1", str(text)], output
        )
        return [f"{output.read_bytes().count(10):,}", f"{peak:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, nargs="*", default=[1_000_000, 10_000_000])
    parser.add_argument("--workers", default="null", help="data.workers")
    parser.add_argument("--model", help="a Multi30k run, to measure the memory of `translate` with")
    options = parser.parse_args()
    rows = [measure_training(count, options.workers) for count in options.pairs]
    print(
        tabulate(rows, ["pairs kept", "first start, s", "GB", "second start, s", "GB", "loading ÷ step"], "github"),
        flush=True,
    )
    if options.model:
        print(tabulate([measure_translation(options.model, n) for n in (20_000, 1_000_000)], ["lines", "GB"], "github"))


if __name__ == "__main__":
    main()
