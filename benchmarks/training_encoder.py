"""An epoch of the encoder model, beside the stock trainer's: python -m benchmarks.training_encoder --help

Both train the same new decoder on the same Multi30k pairs, in as many steps, with the encoder frozen. Ours has the
optimiser and the precision that `method: auto` gives it, and the stock trainer has its own defaults.
"""

import argparse
import copy
import logging
import tempfile
from contextlib import redirect_stdout
from typing import Any

import torch
from datasets import Dataset
from transformers import (
    DataCollatorForSeq2Seq,
    PreTrainedModel,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    TrainerCallback,
)

from benchmarks.shared import machine, multi30k, now, ratio
from hf_zeroshot import ZeroShotTrainer, ZeroShotTrainingArguments
from hf_zeroshot.common.devices import has_fast_bf16
from hf_zeroshot.data.entries import Entries
from hf_zeroshot.models.families import DEFAULT_ENCODER
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.freezing import freeze_encoder
from hf_zeroshot.models.pretrained_encoder import assembled, planned_family
from hf_zeroshot.recipe.schema import Model

_BATCH_TOKENS = 1500


class Epochs(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._began = now()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(now() - self._began)


def starting_point(root: str | None, count: int) -> tuple[PreTrainedModel, Family, list[dict[str, str]]]:
    """Returns the default encoder with an untrained decoder, and so many English-German pairs."""
    test_sets = Entries(multi30k(root).data).test_sets("validation")
    texts = {pairs.direction[0]: pairs.sources for pairs in test_sets}
    settings = Model(name_or_path=DEFAULT_ENCODER)
    family = planned_family(settings, texts)
    model = assembled(settings, family)
    freeze_encoder(model, True)
    return model, family, [{"en": x, "de": y} for x, y in zip(texts["en"][:count], texts["de"], strict=False)]


def our_trainer(model: PreTrainedModel, family: Family, pairs: list[dict[str, str]], **settings: Any) -> Any:
    device = torch.device("cpu" if settings["use_cpu"] else "cuda")
    settings = {"muon": True, "bf16": has_fast_bf16(device), "max_tokens_per_batch": _BATCH_TOKENS} | settings
    text = Dataset.from_dict({"translation": pairs})
    args = ZeroShotTrainingArguments(**settings)
    return ZeroShotTrainer(copy.deepcopy(model), args, train_dataset=text, processing_class=family.tokenizer)


def stock_trainer(model: PreTrainedModel, family: Family, ours: Any, **settings: Any) -> Any:
    corpus, template = ours.data_module.corpus, family.template
    examples = [corpus.example(part, row) for part in corpus.pairs for row in range(len(part.rows))]
    rows = Dataset.from_list([template.stock_row(example.x, example.y) for example in examples])
    size = -(-len(rows) // len(ours.get_train_dataloader()))
    args = Seq2SeqTrainingArguments(**settings, per_device_train_batch_size=size, bf16=not settings["use_cpu"])
    model = copy.deepcopy(model)
    return Seq2SeqTrainer(model, args, DataCollatorForSeq2Seq(family.tokenizer, model), rows)


def epoch_seconds(trainer: Any) -> list[float]:
    trainer.add_callback(epochs := Epochs())
    with redirect_stdout(None):
        trainer.train()
    return epochs.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="Multi30k's folder; by default it is downloaded")
    parser.add_argument("--pairs", type=int, default=150, help="each is trained in both directions; at most 1,014")
    parser.add_argument("--rounds", type=int, default=3, help="epochs to time, after a first one")
    options = parser.parse_args()
    logging.getLogger("hf_zeroshot").setLevel(logging.ERROR)
    model, family, pairs = starting_point(options.root, options.pairs)
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"output_dir": scratch, "save_strategy": "no", "disable_tqdm": True, "label_smoothing_factor": 0.1}
        settings |= {"num_train_epochs": 1 + options.rounds, "use_cpu": not torch.cuda.is_available()}
        trainer = our_trainer(model, family, pairs, **settings)
        ours = epoch_seconds(trainer)[1:]
        stock = epoch_seconds(stock_trainer(model, family, trainer, **settings))[1:]
    print(machine())
    print(f"An epoch after the first ÷ the stock trainer's: {ratio(ours, stock)}, in {min(ours):.2f} s")


if __name__ == "__main__":
    main()
