"""The rival of `init`: the stock `Seq2SeqTrainer` on the same pairs, for a given processor time on one thread."""

import argparse
import json
import time
from pathlib import Path

import torch
import transformers as hf

from benchmarks.tatoeba import write_split
from hf_zeroshot.common.languages import english_name
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.recipe.files import parse_recipe

_WARM_UP_SHARE = 0.05


class Clock(hf.TrainerCallback):
    """Lets the rate rise and fall with the time used, so that the schedule ends exactly when the time does."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._start = seconds, time.process_time()

    def used(self) -> float:
        return (time.process_time() - self._start) / self._seconds

    def rate_factor(self, _: int) -> float:
        return max(0.0, min(self.used() / _WARM_UP_SHARE, (1 - self.used()) / (1 - _WARM_UP_SHARE)))

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = self.used() >= 1


def train(model_name: str, data: TrainingData, rate: float, minutes: float, bf16: bool, folder: Path) -> None:
    tokenizer = hf.AutoTokenizer.from_pretrained(model_name)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(model_name, dtype=torch.float32)
    rows = []
    for part in data.pairs:
        prefix = "translate {} to {}: ".format(*map(english_name, part.direction))
        sources, targets = (part.stored.sentences(language, part.rows) for language in part.direction)
        encoded = tokenizer([prefix + source for source in sources], text_target=targets)
        rows += [dict(zip(encoded, row, strict=True)) for row in zip(*encoded.values(), strict=True)]
    args = hf.Seq2SeqTrainingArguments(
        output_dir=str(folder),
        max_steps=10**6,
        per_device_train_batch_size=32,
        train_sampling_strategy="group_by_length",
        bf16=bf16,
        use_cpu=True,
        save_strategy="no",
        logging_steps=50,
        disable_tqdm=True,
    )
    clock = Clock(60 * minutes)
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.0, fused=True)
    trainer = hf.Seq2SeqTrainer(
        model,
        args,
        hf.DataCollatorForSeq2Seq(tokenizer, model),
        rows,
        processing_class=tokenizer,
        callbacks=[clock],
        optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, clock.rate_factor)),
    )
    trainer.train()
    model.config.use_cache = True
    trainer.save_model()
    log = {"seed": args.seed, "steps": trainer.state.global_step, "seconds": round(60 * minutes * clock.used())}
    (folder / "training_log.json").write_text(json.dumps(log))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="Gets the model.")
    parser.add_argument("--tatoeba", type=Path, required=True, help="The folder of deu-eng/ and the rest.")
    parser.add_argument("--files", type=Path, required=True, help="Gets the split's files.")
    parser.add_argument("--rate", type=float, required=True)
    parser.add_argument("--minutes", type=float, default=45)
    parser.add_argument("--bf16", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    entries = write_split(options.tatoeba, options.files)
    data = TrainingData(parse_recipe({"data": {"root": str(options.files), **entries}}, "the split"))
    train(options.model, data, options.rate, options.minutes, options.bf16, options.folder)


if __name__ == "__main__":
    main()
