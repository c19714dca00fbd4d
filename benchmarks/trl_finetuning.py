"""The rival for decoder-only models: TRL's `SFTTrainer` with LoRA, for a given processor time on one thread.

It needs `pip install trl`.
"""

import argparse
import json
import os
from collections.abc import Sequence
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import peft
import torch
import transformers as hf
from datasets import Dataset

from benchmarks.stock_finetuning import Clock
from benchmarks.tatoeba import write_split
from hf_zeroshot.common.languages import english_name
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.models.prompts import CHAT_PROMPT
from hf_zeroshot.recipe.files import parse_recipe

# A source, its translation, and their languages.
Pair = tuple[str, str, str, str]


def training_pairs(tatoeba: Path, files: Path) -> list[Pair]:
    data = TrainingData(parse_recipe({"data": {"root": str(files), **write_split(tatoeba, files)}}, "the split"))
    return [
        (x, y, *part.direction)
        for part in data.pairs
        for x, y in zip(*(part.stored.sentences(language, part.rows) for language in part.direction), strict=True)
    ]


def conversations(pairs: Sequence[Pair]) -> Dataset:
    """In our default prompt, so that `hf-zeroshot evaluate` asks the result as it was trained."""
    rows = []
    for x, y, source, target in pairs:
        names = {"source_language": english_name(source), "target_language": english_name(target)}
        request = {"role": "user", "content": CHAT_PROMPT.template.format(**names, text=x)}
        rows.append({"prompt": [request], "completion": [{"role": "assistant", "content": y}]})
    return Dataset.from_list(rows)


def with_lora(model: hf.PreTrainedModel) -> peft.PeftModel:
    """As `model.lora: {}` gives."""
    return peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"))


def train(model_name: str, pairs: Sequence[Pair], rate: float, minutes: float, folder: Path) -> None:
    from trl import SFTConfig, SFTTrainer

    tokenizer = hf.AutoTokenizer.from_pretrained(model_name)
    model = with_lora(hf.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32))
    args = SFTConfig(
        output_dir=str(folder),
        max_steps=10**6,
        per_device_train_batch_size=8,
        train_sampling_strategy="group_by_length",
        # Its two defaults here would each cost it steps.
        activation_checkpointing=False,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = SFTTrainer(model, args, train_dataset=conversations(pairs), processing_class=tokenizer)
    clock = Clock(60 * minutes)
    trainer.add_callback(clock)
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    trainer.optimizer = torch.optim.AdamW(learning, rate, weight_decay=0.0, fused=True)
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, clock.rate_factor)
    trainer.train()
    log = {"seed": args.seed, "steps": trainer.state.global_step, "seconds": round(60 * minutes * clock.used())}
    model.config.use_cache = True
    for part in (model.merge_and_unload(), tokenizer):
        part.save_pretrained(folder)
    (folder / "training_log.json").write_text(json.dumps(log))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="Gets the model.")
    parser.add_argument("--tatoeba", type=Path, required=True, help="The folder of deu-eng/ and the rest.")
    parser.add_argument("--files", type=Path, required=True, help="Gets the split's files.")
    parser.add_argument("--rate", type=float, default=1e-3)
    parser.add_argument("--minutes", type=float, default=9)
    parser.add_argument("--rows", type=int, default=8000, help="A sample to tokenise: more than the time allows.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    pairs = training_pairs(options.tatoeba, options.files)
    sample = pairs[:: max(1, len(pairs) // options.rows)]
    train(options.model, sample, options.rate, options.minutes, options.folder)


if __name__ == "__main__":
    main()
