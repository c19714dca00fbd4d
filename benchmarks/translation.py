"""The time of translating at beam 5, beside `generate`: python -m benchmarks.translation MODEL

By default, of Multi30k's validation set from German to English. With one thread, the time is the processor's.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tabulate import tabulate

from benchmarks.shared import machine, multi30k, now, ratio
from hf_zeroshot import Translator
from hf_zeroshot.data.entries import Entries, TestSet
from hf_zeroshot.decoding.hypotheses import resolved_config
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.evaluation.measures import corpus_scores
from hf_zeroshot.models.backbones import backbone_of
from hf_zeroshot.shipping.export import export_model

BEAMS = 5
STOCK = "generate, batches of 32"


def chosen_pairs(options: argparse.Namespace) -> TestSet:
    if options.files:
        sides = [path.read_text(encoding="utf-8").splitlines()[:: options.every] for path in options.files]
        return TestSet("files", (options.files[0].suffix[1:], options.files[1].suffix[1:]), *sides)
    test_sets = Entries(multi30k(options.root).data).test_sets("validation")
    return next(pairs for pairs in test_sets if pairs.direction == ("de", "en"))


def generated(engine: ModelEngine, texts: list[str], source: str, target: str, **settings: object) -> list[list[int]]:
    """Translates with the model's own `generate`, in batches of 32 in the order given."""
    family, backbone, rows = engine.family, backbone_of(engine.model), []
    longest = resolved_config(engine.generation_config, family, settings).max_length
    for start in range(0, len(texts), 32):
        sentences = family.text_tokenizer.sentences(texts[start : start + 32], source)
        sources, prompt = [family.template.encoder_input(x, target) for x in sentences], family.template.prompt(target)
        arguments, first = backbone.generate_arguments(sources, prompt, family.pad_id, longest, {"num_beams": BEAMS})
        rows += engine.model.generate(**arguments)[:, first:].tolist()
    return rows


def same(first: list[str], second: list[str]) -> str:
    return f"{statistics.fmean(a == b for a, b in zip(first, second, strict=True)):.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a run of one of the Multi30k recipes, or any checkpoint with --files")
    parser.add_argument("--root", help="Multi30k's folder; by default it is downloaded")
    parser.add_argument("--files", type=Path, nargs=2, help="sources and references, whose names end in their codes")
    parser.add_argument("--every", type=int, default=1, help="take one line in this many of those files")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--exports", nargs="*", default=["float32", "int8"], help="CTranslate2's precisions to time")
    options = parser.parse_args()
    pairs, engine = chosen_pairs(options), open_engine(options.model)
    assert isinstance(engine, ModelEngine)

    translators = {"translate": Translator(options.model)}
    with tempfile.TemporaryDirectory() as scratch:
        for precision in options.exports:
            export_model(options.model, Path(scratch, precision), "ctranslate2", precision)
            translators[f"translate, {precision} export"] = Translator(Path(scratch, precision))
    detokenize = engine.family.text_tokenizer.detokenize
    systems: dict[str, Callable[[], list[str]]] = {
        STOCK: lambda: list(map(detokenize, generated(engine, pairs.sources, *pairs.direction)))
    }
    for title, translator in translators.items():
        systems[title] = partial(translator.translate, pairs.sources, *pairs.direction, beams=BEAMS)
    seconds, outputs = {title: [] for title in systems}, {}
    for _ in range(options.rounds):
        for title, run in systems.items():
            start = now()
            outputs[title] = run()
            seconds[title].append(now() - start)

    rows = [
        [
            title,
            f"{statistics.median(times):.1f}",
            ratio(times, seconds[STOCK]),
            f"{corpus_scores(outputs[title], pairs.references, pairs.direction[1])['bleu']:.1f}",
            same(outputs[title], outputs[STOCK]),
        ]
        for title, times in seconds.items()
    ]
    headers = ["system", "seconds", "time ÷ generate", "BLEU", "lines as generate's"]
    print(machine())
    print(tabulate(rows, headers, "github", disable_numparse=True))
    if "float32" in options.exports:
        greedy = (
            translators[title].translate(pairs.sources, *pairs.direction, beams=1)
            for title in ("translate", "translate, float32 export")
        )
        print(f"Greedy lines that the float32 export shares with the model: {same(*greedy)}")


if __name__ == "__main__":
    main()
