"""The host's time for synthetic pairs, in a step and in a round: python -m benchmarks.host_time --help

The model has NLLB's depth and a width of 16, and the batches are small, so that arithmetic costs next to nothing, as on
a fast card. Multi30k's own translations stand in for the model's search. Several processes are simulated by one, which
makes its own part of a round and receives that many copies of it.
"""

import argparse
import logging
import pickle
import statistics
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any
from unittest.mock import patch

from datasets import Dataset
from transformers import M2M100Config, M2M100ForConditionalGeneration, NllbTokenizer, TrainerCallback, TrainerControl

from benchmarks.shared import machine, multi30k, now, ratio
from hf_zeroshot import ZeroShotTrainer, ZeroShotTrainingArguments
from hf_zeroshot.data.entries import Entries
from hf_zeroshot.decoding.hypotheses import Hypothesis, Request
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.synthetic import pool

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
_VOCABULARY, _ROUND_TOKENS, _PROCESSES = 4000, 200, 8
_renew = pool.SyntheticPool.renew


@dataclass
class Times(TrainerCallback):
    """Notes when each step ends and how long the first round takes, and stops the run after `steps`."""

    steps: int
    step_ends: list[float] = field(default_factory=list)
    round_seconds: float = 0.0
    sentences: int = 0

    def on_step_end(self, _: object, __: object, control: TrainerControl, **___: object) -> None:
        self.step_ends.append(now())
        control.should_training_stop = len(self.step_ends) == self.steps

    @property
    def step_seconds(self) -> float:
        return statistics.mean(after - before for before, after in pairwise(self.step_ends))


def timed(texts: dict[str, list[str]], tokenizer: NllbTokenizer, steps: int, processes: int = 1, **more: Any) -> Times:
    """Trains for the first steps of a run."""
    shape = {"d_model": 16, "vocab_size": len(tokenizer)}
    for side in ("encoder", "decoder"):
        shape |= {f"{side}_ffn_dim": 16, f"{side}_attention_heads": 1, f"{side}_layerdrop": 0.0}
    model, times = M2M100ForConditionalGeneration(M2M100Config(**shape)), Times(steps)
    rows = [{"en": x, code: y} for code in ("de", "fr") for x, y in zip(texts["en"], texts[code], strict=True)]
    ids = {code: tokenizer(lines, add_special_tokens=False).input_ids for code, lines in texts.items()}
    line_of = {tuple(row): number for number, row in enumerate(ids["en"])}

    def decode(_: object, requests: Sequence[Request], target: str, __: object) -> list[Hypothesis]:
        times.sentences += len(requests)
        lines = (line_of.get(tuple(request.sentence.as_source), 0) for request in requests)
        return [Hypothesis([*ids[target][line], tokenizer.eos_token_id], -1.0) for line in lines]

    def renew(*arguments: Any) -> None:
        began = now()
        _renew(*arguments)
        times.round_seconds = now() - began

    def gathered(own: list[object]) -> list[object]:
        sent = pickle.dumps(own)
        return [each for _ in range(processes) for each in pickle.loads(sent)]

    settings = {"max_steps": 100, "gradient_accumulation_steps": processes, "verify_data": False, **more}
    with (
        tempfile.TemporaryDirectory() as scratch,
        redirect_stdout(None),
        patch.object(ModelEngine, "decode", decode),
        patch.object(pool.SyntheticPool, "renew", renew),
        patch.object(pool, "own_part", lambda numbers: numbers[: len(numbers) // processes]),
        patch.object(pool, "gather_object", gathered if processes > 1 else list),
    ):
        args = ZeroShotTrainingArguments(scratch, save_strategy="no", disable_dropout=True, **settings)
        dataset = Dataset.from_dict({"translation": rows})
        ZeroShotTrainer(model, args, train_dataset=dataset, processing_class=tokenizer, callbacks=[times]).train()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="Multi30k's folder; by default it is downloaded")
    parser.add_argument("--tokens", type=int, default=50, help="in a real batch of a timed step")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    logging.getLogger("hf_zeroshot").setLevel(logging.ERROR)
    test_sets = Entries(multi30k(options.root).data).test_sets("validation")
    texts = {pairs.direction[0]: list(pairs.sources) for pairs in test_sets}
    tokenizer = NllbTokenizer().train_new_from_iterator(texts.values(), _VOCABULARY, show_progress=False)
    plain, auto, alone, among = [], [], [], []
    for _ in range(options.rounds):
        plain.append(timed(texts, tokenizer, options.steps, max_tokens_per_batch=options.tokens).step_seconds)
        auto.append(timed(texts, tokenizer, options.steps, max_tokens_per_batch=options.tokens, **AUTO).step_seconds)
        for processes, milliseconds in ((1, alone), (_PROCESSES, among)):
            times = timed(texts, tokenizer, 1, processes, max_tokens_per_batch=_ROUND_TOKENS, **AUTO)
            milliseconds.append(1000 * times.round_seconds / times.sentences)
    print(machine())
    print(f"A step of auto ÷ plain cross-entropy: {ratio(auto, plain)}; {min(auto):.3f} s and {min(plain):.3f} s")
    print(f"A round without the model, for each sentence: {statistics.median(alone):.2f} ms")
    print(f"The same on each of {_PROCESSES} processes ÷ on one: {ratio(among, alone)}")


if __name__ == "__main__":
    main()
