"""The time and memory of training: python -m benchmarks.training --help"""

import argparse
import statistics
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from tabulate import tabulate
from transformers import M2M100Config, PretrainedConfig

from benchmarks.shared import in_turns, machine, multi30k, ratio
from benchmarks.training_systems import Sample, timed_eole_pass, timed_pass
from hf_zeroshot.common.devices import has_fast_bf16
from hf_zeroshot.data.batches import BatchPlan, BatchSize
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.models.creation import new_config
from hf_zeroshot.recipe.schema import Model
from hf_zeroshot.runs.starting_model import starting_family


@dataclass(frozen=True)
class Shape:
    config: dict[str, Any] | None  # None: the recipe's
    words: int
    tokens_per_batch: int
    batches: int
    rounds: int
    label_smoothing: float = 0.1
    checkpoint: PretrainedConfig | str | None = None  # whose shape to take, with random weights
    lora: bool = False


# M2M100 counts positions from the padding's id, which the sample's tokenizer puts last.
NLLB_600M = M2M100Config(vocab_size=256206, max_position_embeddings=4096, encoder_layerdrop=0.0, decoder_layerdrop=0.0)
SHAPES = {
    "recipe": Shape(None, 4000, 1500, batches=12, rounds=3),
    "base": Shape({}, 32000, 1500, batches=2, rounds=2),
    # One batch, so that the stock trainer's is of 4,000 tokens too; without smoothing, which would cost it more memory.
    "wide": Shape(None, 256000, 4000, batches=1, rounds=2, label_smoothing=0.0),
    "t5-small": Shape(None, 32128, 700, batches=3, rounds=2, label_smoothing=0.0, checkpoint="google-t5/t5-small"),
    "nllb": Shape(None, 256206, 700, batches=2, rounds=2, label_smoothing=0.0, checkpoint=NLLB_600M),
    "nllb-lora": Shape(None, 256206, 700, batches=2, rounds=2, label_smoothing=0.0, checkpoint=NLLB_600M, lora=True),
}
STOCK, OURS, PLAIN = "stock CE", "our CE (ZS)", "plain OT+AT, stock batches"
FLOAT32 = "our CE as init sets it, float32"


def systems(root: str | None, name: str) -> dict[str, tuple[str, dict[str, Any]]]:
    in_recipe = {key: value for key, value in multi30k(root).training.items() if key.startswith(("ot_", "agreement_"))}
    if SHAPES[name].checkpoint:
        frozen = {} if SHAPES[name].lora else {"freeze_embeddings": True}
        chosen = {STOCK: ("stock", {}), "our OT+AT": ("ours", in_recipe)}
        chosen |= {"our OT+AT, frozen embeddings": ("ours", in_recipe | frozen)} if frozen else {}
        if has_fast_bf16(torch.device("cuda" if torch.cuda.is_available() else "cpu")):
            chosen[FLOAT32] = "ours", frozen | {"bf16": False}
            chosen["our CE as init sets it, bf16"] = "ours", frozen | {"bf16": True}
        return chosen
    exact = {"ot_weight": 0.1, "agreement_weight": 0.1}
    rivals = {term: ("ours", {f"{term.lower()}_weight": 1.0}) for term in ("SRA", "CL", "CrossConST")}
    return {
        STOCK: ("stock", {}),
        "stock CE, grouped by length": ("stock", {"train_sampling_strategy": "group_by_length"}),
        PLAIN: ("plain", exact),
        "plain OT+AT, our batches": ("plain on our batches", exact),
        OURS: ("ours", {}),
        "our OT": ("ours", {"ot_weight": 0.1}),
        "our AT, every row": ("ours", {"agreement_weight": 0.1}),
        "our OT+AT, every row": ("ours", exact),
        "our OT+AT, as in ot_at.yaml": ("ours", in_recipe),
        **(rivals if name == "recipe" else {}),
    }


def draw_sample(root: str | None, shape: Shape, scale: int) -> Sample:
    """Whole batches of the Multi30k recipe, at evenly spaced ranks of sentence length."""
    recipe = multi30k(root)
    if isinstance(shape.checkpoint, str):
        # It can't spell Czech.
        recipe.model, recipe.data.train = Model(name_or_path=shape.checkpoint), recipe.data.train[:2]
    tokens = shape.tokens_per_batch * (6 if shape.checkpoint and torch.cuda.is_available() else 1)
    data = TrainingData(recipe)
    family = starting_family(recipe, data)
    corpus = data.corpus(family)
    plan = BatchPlan(corpus.lengths, corpus.shares.tolist(), BatchSize(tokens, 1), seed=0)
    batches = [[corpus.example(corpus.pairs[part], row) for part, row in plan.batch(n)] for n in range(len(plan))]
    batches.sort(key=lambda batch: max(family.template.framed_length(example) for example in batch))
    count = min(len(batches), shape.batches * scale)
    chosen = [batches[(2 * n + 1) * len(batches) // (2 * count)] for n in range(count)]
    if isinstance(shape.checkpoint, str):
        config = family.config
    elif config := shape.checkpoint:
        config.update({key: getattr(family.config, key) for key in ("pad_token_id", "eos_token_id", "zeroshot")})
    else:
        model = recipe.model if shape.config is None else recipe.model.model_copy(update={"config": shape.config})
        config = new_config(model, family.tokenizer, data.languages)
        config.vocab_size = config.decoder_vocab_size = shape.words
    return Sample(config, family.tokenizer, chosen, tokens, shape.label_smoothing, shape.lora)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="Multi30k's folder; by default it is downloaded")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--scale", type=int, default=1, help="multiplies the number of batches; try 20 on a GPU")
    parser.add_argument("--rounds", type=int, help="by default, the shape's")
    parser.add_argument("--jobs", type=int, default=1, help="processes at once, for a CPU with cores to spare")
    parser.add_argument("--eole", help="the Python of an environment that has Eole")
    options = parser.parse_args()
    print(machine())

    for name in options.shapes:
        shape = replace(SHAPES[name], rounds=options.rounds or SHAPES[name].rounds)
        sample = draw_sample(options.root, shape, 1 if name == "wide" else options.scale)
        jobs = {title: partial(timed_pass, *how, sample) for title, how in systems(options.root, name).items()}
        if options.eole and not shape.checkpoint:
            jobs["Eole CE"] = partial(timed_eole_pass, options.eole, sample)
        results = in_turns(jobs, shape.rounds, options.jobs)
        seconds, peaks = ({title: [one[n] for one in runs if one] for title, runs in results.items()} for n in (0, 1))

        tokens = sum(len(row["labels"]) for row in sample.rows())
        baselines = (OURS, STOCK, FLOAT32, PLAIN, "plain OT+AT, our batches", "Eole CE")
        against = [title for title in baselines if seconds.get(title)]
        rows = [
            [
                title,
                f"{tokens / statistics.median(times):,.0f}",
                f"{max(peaks[title]):.2f}",
                ratio(peaks[title], peaks[STOCK]),
                *(ratio(times, seconds[other]) for other in against),
            ]
            if times
            else [title, "failed" if title == "Eole CE" else "out of memory"]
            for title, times in seconds.items()
        ]
        print(f"\n{name}: {len(sample.rows())} examples, {tokens} target tokens, {shape.rounds} rounds\n")
        headers = ["system", "tokens/s", "peak GB", "memory ÷ stock", *(f"time ÷ {title}" for title in against)]
        print(tabulate(rows, headers, "github", disable_numparse=True), flush=True)


if __name__ == "__main__":
    main()
