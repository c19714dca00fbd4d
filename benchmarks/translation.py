"""The time of translating Multi30k's validation set from German to English: python -m benchmarks.translation MODEL"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from tabulate import tabulate
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from benchmarks.shared import machine, multi30k, ratio
from hf_zeroshot import Translator
from hf_zeroshot.data.entries import Entries
from hf_zeroshot.evaluation.scores import corpus_scores
from hf_zeroshot.export import export_model

ROUNDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a run of one of the Multi30k recipes")
    parser.add_argument("--root", help="Multi30k's folder; by default it is downloaded")
    options = parser.parse_args()
    pairs = next(
        own for own in Entries(multi30k(options.root).data).test_sets("validation") if own.direction == ("de", "en")
    )
    model = AutoModelForSeq2SeqLM.from_pretrained(options.model).to("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = AutoTokenizer.from_pretrained(options.model, src_lang="__de__")

    def stock() -> list[str]:
        lines = []
        for start in range(0, len(pairs.sources), 32):
            inputs = tokenizer(pairs.sources[start : start + 32], padding=True, return_tensors="pt").to(model.device)
            ids = model.generate(**inputs, num_beams=5, forced_bos_token_id=tokenizer.convert_tokens_to_ids("__en__"))
            lines += [line.strip() for line in tokenizer.batch_decode(ids, skip_special_tokens=True)]
        return lines

    translators = {"translate": Translator(options.model)}
    with tempfile.TemporaryDirectory() as scratch:
        for precision in ("float32", "int8"):
            export_model(options.model, Path(scratch, precision), "ctranslate2", precision)
            translators[f"translate, {precision} export"] = Translator(Path(scratch, precision))
    systems = {"generate, batches of 32": stock}
    systems |= {
        title: lambda own=own: own.translate(pairs.sources, "de", "en", beams=5) for title, own in translators.items()
    }
    seconds, outputs = {title: [] for title in systems}, {}
    for _ in range(ROUNDS):
        for title, run in systems.items():
            start = time.perf_counter()
            outputs[title] = run()
            seconds[title].append(time.perf_counter() - start)

    def same(first: list[str], second: list[str]) -> str:
        return f"{statistics.fmean(a == b for a, b in zip(first, second, strict=True)):.1%}"

    baseline = next(iter(systems))
    rows = [
        [
            title,
            f"{statistics.median(own):.1f}",
            ratio(own, seconds[baseline]),
            f"{corpus_scores(outputs[title], pairs.references, 'en')['bleu']:.1f}",
            same(outputs[title], outputs[baseline]),
        ]
        for title, own in seconds.items()
    ]
    print(machine())
    print(
        tabulate(
            rows,
            ["system", "seconds", "time ÷ generate", "BLEU", "lines as generate's"],
            "github",
            disable_numparse=True,
        )
    )
    greedy = (
        translators[title].translate(pairs.sources, "de", "en", beams=1)
        for title in ("translate", "translate, float32 export")
    )
    print(f"Greedy lines that the float32 export shares with the model: {same(*greedy)}")


if __name__ == "__main__":
    main()
