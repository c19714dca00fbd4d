"""The host's time for a step with synthetic pairs, beside plain cross-entropy: python -m benchmarks.host_time --help

The model has NLLB's depth and a width of 16, and the batches are small, so that arithmetic costs next to nothing, as on
a fast card. Multi30k's own translations stand in for generated ones, and the step that draws them is not timed.
"""

import argparse
import logging
import statistics
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from itertools import pairwise
from typing import Any
from unittest.mock import patch

from datasets import Dataset
from transformers import M2M100Config, M2M100ForConditionalGeneration, NllbTokenizer, TrainerCallback

from benchmarks.shared import machine, multi30k, now, ratio
from hf_zeroshot import ZeroShotTrainer, ZeroShotTrainingArguments
from hf_zeroshot.data.entries import Entries
from hf_zeroshot.decoding.text_translator import Translation
from hf_zeroshot.synthetic.teachers import EngineGenerator

# What `method: auto` gives a checkpoint that can't translate directly. Multi30k addresses nobody, so denoising takes
# the place of the batches that teach the form of address.
AUTO = {
    "distillation_ratio": 0.75,
    "back_translation_ratio": 0.75,
    "distillation_teacher_share": 0.7,
    "back_translation_teacher_share": 0.7,
    "denoising_ratio": 0.25,
    "synthetic_start_step": 0,
    "synthetic_refresh_steps": 100,
    "teacher_average_steps": 300,
}
_SENTENCES, _VOCABULARY = 300, 500


class StepEnds(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(now())


def step_seconds(texts: dict[str, list[str]], tokenizer: NllbTokenizer, **settings: Any) -> float:
    """Trains, and returns the mean time of the steps after the first."""
    shape = {"d_model": 16, "vocab_size": len(tokenizer)}
    for side in ("encoder", "decoder"):
        shape |= {f"{side}_ffn_dim": 16, f"{side}_attention_heads": 1, f"{side}_layerdrop": 0.0}
    model = M2M100ForConditionalGeneration(M2M100Config(**shape))
    rows = [{"en": x, code: y} for code in ("de", "fr") for x, y in zip(texts["en"], texts[code], strict=True)]

    def translated(_: object, sources: Sequence[str], direction: tuple[str, str], __: object) -> list[Translation]:
        known = dict(zip(texts[direction[0]], texts[direction[1]], strict=True))
        return [Translation(known.get(source, ""), frozenset()) for source in sources]

    with tempfile.TemporaryDirectory() as scratch, patch.object(EngineGenerator, "generate", translated):
        args = ZeroShotTrainingArguments(
            scratch, save_strategy="no", disable_tqdm=True, disable_dropout=True, **settings
        )
        dataset, ends = Dataset.from_dict({"translation": rows}), StepEnds()
        with redirect_stdout(None):
            ZeroShotTrainer(model, args, train_dataset=dataset, processing_class=tokenizer, callbacks=[ends]).train()
    return statistics.mean(after - before for before, after in pairwise(ends.times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="Multi30k's folder; by default it is downloaded")
    parser.add_argument("--tokens", type=int, default=100, help="in a real batch")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    logging.getLogger("hf_zeroshot").setLevel(logging.ERROR)
    test_sets = Entries(multi30k(options.root).data).test_sets("validation")
    texts = {pairs.direction[0]: list(pairs.sources[:_SENTENCES]) for pairs in test_sets}
    tokenizer = NllbTokenizer().train_new_from_iterator(texts.values(), _VOCABULARY + 200, show_progress=False)
    shared = {"max_steps": options.steps, "max_tokens_per_batch": options.tokens, "verify_data": False}
    plain, auto = [], []
    for _ in range(options.rounds):
        plain.append(step_seconds(texts, tokenizer, **shared))
        auto.append(step_seconds(texts, tokenizer, **shared, **AUTO))
    print(machine())
    print(f"A step of auto ÷ plain cross-entropy: {ratio(auto, plain)}; {min(auto):.3f} s and {min(plain):.3f} s")


if __name__ == "__main__":
    main()
