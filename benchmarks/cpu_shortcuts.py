"""What each shortcut that only a CPU takes is worth: python -m benchmarks.cpu_shortcuts --help

Run it with OMP_NUM_THREADS=1, and with CUDA_VISIBLE_DEVICES= on a machine that has a GPU.
"""

import argparse
import logging
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

from tabulate import tabulate

from benchmarks.large_model import timed_translation
from benchmarks.random_checkpoints import learnt_pieces, write_checkpoint
from benchmarks.shared import in_turns, machine, now, ratio, validation_lines
from hf_zeroshot import Translator

_BACKBONES = "hf_zeroshot.models.backbones"
# What to replace, and with what, to do without each shortcut.
WITHOUT = {
    "nothing": {},
    "reading in groups": {f"{_BACKBONES}._CPU_READING_TOKENS": 10**9},
    "keys shared among beams": {f"{_BACKBONES}._CROSS_ATTENTIONS": ()},
    "scores": {"torch.log_softmax": lambda scores, dim, out: scores},
}
IN_DECODING = ("reading in groups", "keys shared among beams")
IN_GREEDY = ("reading in groups", "scores")


def seconds_without(shortcut: str, work: partial) -> float:
    logging.getLogger("hf_zeroshot").setLevel(logging.ERROR)
    for target, replacement in WITHOUT[shortcut].items():
        patch(target, replacement).start()
    return work()


def _greedy(folder: Path, lines: list[str]) -> float:
    translate = partial(Translator(folder).translate_checked, src_lang="de", tgt_lang="en", beams=1, retries=False)
    translate(lines[:1], max_new_tokens=2)
    began = now()
    translate(lines, max_new_tokens=20)
    return now() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="Multi30k's folder; by default it is downloaded")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sentences", type=int, default=96, help="how many to translate with beams")
    parser.add_argument("--jobs", type=int, default=1, help="processes at once")
    options = parser.parse_args()
    lines, rows = validation_lines(options.root), []
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_checkpoint("t5-small", learnt_pieces(options.root), Path(scratch))
        tasks = {
            "t5-small, beam 5": (IN_DECODING, partial(timed_translation, folder, lines[: options.sentences], False)),
            "t5-small, greedy": (IN_GREEDY, partial(_greedy, folder, lines[: 2 * options.sentences])),
        }
        systems = {
            f"{task}: {shortcut}": partial(seconds_without, shortcut, work)
            for task, (shortcuts, work) in tasks.items()
            for shortcut in ("nothing", *shortcuts)
        }
        seconds = in_turns(systems, options.rounds, options.jobs)
    for task, (shortcuts, _) in tasks.items():
        rows += [[one, task, ratio(seconds[f"{task}: nothing"], seconds[f"{task}: {one}"])] for one in shortcuts]
    print(machine())
    print(tabulate(rows, ["shortcut", "task", "time with it ÷ without"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
