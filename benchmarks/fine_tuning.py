"""Fine-tunes a model that translates directly already, once with each cure, for equal processor time on one thread.

python -m benchmarks.fine_tuning runs/encoder DATA godot

The model is the encoder model of `make tatoeba`. All scores are chrF on validation data, with greedy search.
"""

import argparse
import logging
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import polib
from datasets import Dataset
from sacrebleu import corpus_chrf
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, TrainerCallback

from benchmarks.corpora import HELD_OUT, lines_of, new_to_training, tatoeba_rows
from hf_zeroshot import Translator, ZeroShotTrainer, ZeroShotTrainingArguments
from hf_zeroshot.common.languages import base_language

PAPER = {"ot_relative_weight": 1.0, "agreement_weight": 0.1, "agreement_fraction": 0.125}
CURES: dict[str, dict[str, Any]] = {
    "plain": {},
    "ot_at": PAPER,
    "denoising": {"denoising_ratio": 0.25},
    "synthetic": {
        "distillation_ratio": 0.75,
        "back_translation_ratio": 0.75,
        "distillation_teacher_share": 0.7,
        "back_translation_teacher_share": 0.7,
        "synthetic_refresh_steps": 8,
        "teacher_average_steps": 8,
    },
    "autoencoding": {"autoencoding_ratio": 0.5},
    "autoencoding_ot_at": {"autoencoding_ratio": 0.5, **PAPER},
}
_SCORED_ROWS, _LONGEST_STRING, _WARM_UP = 250, 160, 0.1

Rows = list[dict[str, str]]  # each has a sentence in two or more languages


def _rows(pair: tuple[str, str], rows: list[tuple[str, ...]]) -> Rows:
    return [dict(zip(map(base_language, pair), row, strict=True)) for row in rows]


def godot(data: Path) -> tuple[Rows, Rows]:
    """Returns pairs with English to train on, and other strings in all the languages."""
    strings: dict[str, dict[str, str]] = {}
    for code in ("de", "fr", "es"):
        for entry in polib.pofile(str(data / "godot" / f"{code}.po")).translated_entries():
            if entry.msgstr and "\n" not in entry.msgid and len(entry.msgid) <= _LONGEST_STRING:
                strings.setdefault(entry.msgid, {"en": entry.msgid})[code] = entry.msgstr
    complete = [row for row in strings.values() if len(row) == 4]
    validation = complete[:: len(complete) // _SCORED_ROWS]
    training = [row for row in strings.values() if row not in validation]
    return [{"en": row["en"], code: row[code]} for row in training for code in row if code != "en"], validation


def multi30k(data: Path) -> tuple[Rows, Rows]:
    """Does the same for Multi30k, without Czech, which the model can't write."""

    def split(name: str) -> Rows:
        sides = {code: lines_of(data / "multi30k" / f"{name}.{code}.gz") for code in ("en", "de", "fr")}
        return [dict(zip(sides, row, strict=True)) for row in zip(*sides.values(), strict=True)]

    rows = split("train")
    pairs = [{"en": row["en"], code: row[code]} for first, code in enumerate(("de", "fr")) for row in rows[first::3]]
    return pairs, split("val")[:_SCORED_ROWS]


def tatoeba(data: Path) -> tuple[Rows, Rows]:
    """Does the same for the model's own data."""
    pairs = [("deu", "fra"), ("fra", "spa"), ("deu", "rus")]
    with_english = [("deu", "eng"), ("eng", "fra"), ("eng", "rus"), ("eng", "spa")]
    rows = {pair: _rows(pair, tatoeba_rows(data / "tatoeba", *pair)) for pair in pairs + with_english}
    validation = [row for pair in pairs for row in rows[pair][HELD_OUT["dev"]][:_SCORED_ROWS]]
    held_out = {text for row in validation + unseen_sources(data) for text in row.values()}
    return [row for pair in with_english for row in rows[pair] if held_out.isdisjoint(row.values())], validation


def unseen_sources(data: Path) -> Rows:
    pairs = [("deu", language) for language in ("ita", "nld", "ukr")]
    return [row for pair in pairs for row in _rows(pair, new_to_training(data, pair[1])[HELD_OUT["dev"]])]


class ProcessorBudget(TrainerCallback):
    """Lets the learning rate rise and fall by processor time, and ends the run when that is spent."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._began = seconds, 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.process_time()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        spent = (time.process_time() - self._began) / self._seconds
        for group in optimizer.param_groups:
            group["lr"] = args.learning_rate * max(0, min(spent / _WARM_UP, (1 - spent) / (1 - _WARM_UP)))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop = time.process_time() - self._began >= self._seconds


def fine_tune(options: argparse.Namespace, pairs: Rows, cure: dict[str, Any], folder: str) -> int:
    """Saves the fine-tuned model in the folder, and returns its steps."""
    model = AutoModelForSeq2SeqLM.from_pretrained(options.model)
    model.encoder.get_input_embeddings().requires_grad_(False)
    if options.frozen_layers:
        model.encoder.embeddings.requires_grad_(False)
        model.encoder.encoder.layer[: options.frozen_layers].requires_grad_(False)
    args = ZeroShotTrainingArguments(
        output_dir=folder,
        max_steps=10_000,
        max_tokens_per_batch=700,
        learning_rate=options.learning_rate,
        lr_scheduler_type="constant",
        synthetic_start_step=0,
        disable_dropout=True,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        seed=options.seed,
        **cure,
    )
    trainer = ZeroShotTrainer(
        model,
        args,
        train_dataset=Dataset.from_dict({"translation": pairs}),
        processing_class=AutoTokenizer.from_pretrained(options.model),
        callbacks=[ProcessorBudget(60 * options.minutes)],
    )
    steps = trainer.train().global_step
    trainer.save_model()
    return steps


def chrf(translator: Translator, rows: Rows, directions: str, via: tuple[str, ...] = ()) -> float:
    """Returns the mean score of those directions, such as "de-fr fr-de", that the rows have."""
    scores = []
    for source, target in (direction.split("-") for direction in directions.split()):
        if both := [row for row in rows if source in row and target in row]:
            texts = [row[source] for row in both]
            outputs = translator.translate(texts, src_lang=source, tgt_lang=target, via=via, beams=1)
            scores.append(corpus_chrf(outputs, [[row[target] for row in both]]).score)
    return statistics.fmean(scores)


def main() -> None:
    corpora = {"godot": godot, "multi30k": multi30k, "tatoeba": tatoeba}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path, help="The folder that .ci/fetch-data fills.")
    parser.add_argument("corpus", choices=corpora)
    parser.add_argument("--cures", nargs="+", choices=CURES, default=list(CURES)[:4])
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--frozen-layers", type=int, default=0, help="so many of the encoder's lowest")
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    parser.add_argument("--seed", type=int, default=42)
    options = parser.parse_args()
    logging.getLogger("hf_zeroshot").setLevel(logging.ERROR)
    pairs, validation = corpora[options.corpus](options.data)
    zero_shot, own, unseen = "de-fr fr-de fr-es de-ru", tatoeba(options.data)[1], unseen_sources(options.data)

    def report(title: str, steps: int, model: str) -> None:
        translator = Translator(model)
        scores = [chrf(translator, validation, zero_shot, via) for via in ((), ("en",))]
        scores.append(scores[0] if options.corpus == "tatoeba" else chrf(translator, own, zero_shot))
        scores.append(chrf(translator, unseen, "it-de nl-de uk-de"))
        print(f"| {title} | {steps} |", *(f"{score:.1f} |" for score in scores), flush=True)

    print("| cure | steps | direct | pivot | Tatoeba, direct | sources without data |")
    report("the starting model", 0, options.model)
    for name in options.cures:
        with tempfile.TemporaryDirectory() as folder:
            report(name, fine_tune(options, pairs, CURES[name], folder), folder)


if __name__ == "__main__":
    main()
