"""Times translating, beside `generate`, the pivot, and CTranslate2 without our checks.

python -m benchmarks.translation MODEL SOURCES REFERENCES

The names of the two files end in their languages, as `test.de` does. With one thread, the time is the processor's.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tabulate import tabulate

from benchmarks.shared import machine, now, ratio
from hf_zeroshot import Translator
from hf_zeroshot.decoding.batching import Engine, generate
from hf_zeroshot.decoding.hypotheses import resolved_config
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.evaluation.measures import corpus_scores
from hf_zeroshot.models.backbones import backbone_of
from hf_zeroshot.shipping.export import export_model

BEAMS = 5
RATIOS = [
    ("translate", "generate"),
    ("translate", "through the pivot"),
    ("int8 export", "generate"),
    ("int8 export", "its bare engine"),
]
# A child's peak memory starts at its parent's, so a small process starts the one that is measured.
MEASURING = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
megabytes = used.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
print(f"{time.perf_counter() - began:.2f} s, {used.ru_utime + used.ru_stime:.2f} processor s, {megabytes:.0f} MB")
"""


def generated(
    engine: ModelEngine, texts: list[str], source: str, target: str, beams: int = BEAMS, **settings: object
) -> list[list[int]]:
    """Translates with the model's own `generate`, in batches of 32 in the order given."""
    family, backbone, rows = engine.family, backbone_of(engine.model), []
    longest = resolved_config(engine.generation_config, family, settings).max_length
    for start in range(0, len(texts), 32):
        sentences = family.text_tokenizer.sentences(texts[start : start + 32], source)
        sources, prompt = [family.template.encoder_input(x, target) for x in sentences], family.template.prompt(target)
        arguments, first = backbone.generate_arguments(sources, prompt, family.pad_id, longest, {"num_beams": beams})
        rows += engine.model.generate(**arguments)[:, first:].tolist()
    return rows


def same(first: list[str], second: list[str]) -> str:
    return f"{statistics.fmean(a == b for a, b in zip(first, second, strict=True)):.1%}"


def bare(engine: Engine, texts: list[str], source: str, target: str, beams: int) -> list[str]:
    """Tokenises, decodes and detokenises, without masks, splitting, checks or retries."""
    tokenizer = engine.family.text_tokenizer
    config = resolved_config(engine.generation_config, engine.family, {"num_beams": beams})
    return [
        tokenizer.detokenize(best.ids) for best in generate(engine, tokenizer.sentences(texts, source), target, config)
    ]


def one_line(export: Path, text: str, source: str, target: str) -> str:
    """Measures a whole `translate` command for one line."""
    command = [sys.executable, "-m", "hf_zeroshot", "translate", str(export), "--from", source, "--to", target]
    return subprocess.check_output([sys.executable, "-c", MEASURING, *command], input=text, encoding="utf-8").strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("files", type=Path, nargs=2, help="sources and references")
    parser.add_argument("--sentences", type=int, default=200, help="so many, spread evenly over the files")
    parser.add_argument("--via", default="en", help="the pivot, which is left out if it is one of the two languages")
    parser.add_argument("--beams", type=int, default=BEAMS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    sides = [path.read_text(encoding="utf-8-sig").splitlines() for path in options.files]
    texts, references = (lines[:: max(1, len(lines) // options.sentences)][: options.sentences] for lines in sides)
    engine, beams = open_engine(options.model), options.beams
    assert isinstance(engine, ModelEngine)
    source, target = (engine.family.languages.plain_code(path.suffix[1:]) for path in options.files)
    detokenize, translator = engine.family.text_tokenizer.detokenize, Translator(options.model)

    with tempfile.TemporaryDirectory() as scratch:
        export = Path(scratch, "int8")
        export_model(options.model, export, "ctranslate2", "int8")
        systems: dict[str, Callable[[list[str]], list[str]]] = {
            "generate": lambda lines: list(map(detokenize, generated(engine, lines, source, target, beams))),
            "translate": partial(translator.translate, src_lang=source, tgt_lang=target, beams=beams),
            "int8 export": partial(Translator(export).translate, src_lang=source, tgt_lang=target, beams=beams),
            "its bare engine": partial(bare, open_engine(export), source=source, target=target, beams=beams),
        }
        if options.via not in (source, target):
            systems["through the pivot"] = partial(systems["translate"], via=options.via)
        for run in systems.values():
            run(texts[:2])
        seconds, outputs = {title: [] for title in systems}, {}
        for _ in range(options.rounds):
            for title, run in systems.items():
                start = now()
                outputs[title] = run(texts)
                seconds[title].append(now() - start)
        start_up = one_line(export, texts[0], source, target)

    rows = [
        [
            title,
            f"{statistics.median(times):.2f}",
            f"{corpus_scores(outputs[title], references, target)['chrf']:.1f}",
            same(outputs[title], outputs["generate"]),
        ]
        for title, times in seconds.items()
    ]
    print(f"{machine()}; {len(texts)} sentences, {beams} beams, {options.rounds} rounds")
    print(tabulate(rows, ["system", "seconds", "chrF", "lines as generate's"], "github", disable_numparse=True))
    for ours, theirs in RATIOS:
        if theirs in seconds:
            print(f"{ours} ÷ {theirs}: {ratio(seconds[ours], seconds[theirs])}")
    print(f"translate with the export, for one line: {start_up}")


if __name__ == "__main__":
    main()
