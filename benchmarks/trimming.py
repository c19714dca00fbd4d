"""What trimming a checkpoint to English, German and French saves and costs: python -m benchmarks.trimming --help

The vocabulary is chosen from Tatoeba's pairs with English. The translations are of NTREX's news, by greedy search.
"""

import argparse
import tempfile
from pathlib import Path

from sacrebleu import corpus_chrf
from tabulate import tabulate

from benchmarks.tatoeba import write_split
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.decoding.text_translator import TextTranslator
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.recipe.files import parse_recipe
from hf_zeroshot.runs.starting_model import trim_to_recipe

_FILES = {"en": "src.eng", "de": "ref.deu", "fr": "ref.fra"}
_TARGETS = ("de", "fr")


def translations(engine: ModelEngine, sources: list[str]) -> list[str]:
    translate = TextTranslator(engine).translate_checked
    return [one.text for code in _TARGETS for one in translate(sources, "en", code, via=(), beams=1, retries=False)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of tatoeba/ and ntrex/.")
    parser.add_argument("model")
    parser.add_argument("--every", type=int, default=10, help="takes every so many of NTREX's lines")
    options = parser.parse_args()
    lines = {
        code: (options.data / "ntrex" / f"newstest2019-{name}.txt").read_text("utf-8").splitlines()[:: options.every]
        for code, name in _FILES.items()
    }
    references = [line for code in _TARGETS for line in lines[code]]
    engine, rows = open_engine(options.model), []
    whole = translations(engine, lines["en"])

    def add_row(name: str, engine: ModelEngine, outputs: list[str]) -> None:
        same = sum(map(str.__eq__, outputs, whole))
        chrf = corpus_chrf(outputs, [references]).score
        rows.append([name, engine.family.vocabulary_size, f"{chrf:.2f}", f"{same} of {len(whole)}"])

    add_row("whole", engine, whole)
    with tempfile.TemporaryDirectory() as scratch:
        entries = write_split(options.data / "tatoeba", Path(scratch))
        recipe = parse_recipe({"data": {"root": scratch, **entries}}, "Tatoeba's split")
        trimmed = ModelEngine(engine.model, trim_to_recipe(engine.model, engine.family, recipe))
    add_row("trimmed", trimmed, translations(trimmed, lines["en"]))
    print(tabulate(rows, [options.model, "tokens", "chrF", "unchanged"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
