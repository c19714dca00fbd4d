"""What protecting, splitting and checking gain and cost, against the same model given each text as it is.

python -m benchmarks.protection MODEL en de --catalogues GODOT --prose SOURCE REFERENCE

GODOT holds a gettext catalogue for each language but English, such as de.po. Strings are matched by their English.
"""

import argparse
import re
import time
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import polib
import sacrebleu
from tabulate import tabulate

from benchmarks.shared import machine, ratio
from hf_zeroshot.decoding.engines.model import Engine, resolved_config
from hf_zeroshot.decoding.text_translator import TextTranslator
from hf_zeroshot.decoding.translator import open_engine

# Not the product's own patterns, which would hide whatever they miss.
SPAN = re.compile(
    r"%(?:\d+\$)?[-+0]?\d*(?:\.\d+)?[sdfxXcv%]|\{\w*\}|\[/?(?:b|i|u|code|url|color|center|hint)(?:=[^\]]*)?\]"
    r"|https?://[\w./#?=-]*[\w/]"
)
PARTS = {"development": (0,), "test": (1, 2), "all": (0, 1, 2)}

Pair = tuple[str, str]


def catalogue_pairs(folder: Path, source: str, target: str, part: str, only: Path | None) -> list[Pair]:
    """The strings with a span, in an order and a part that follow from their English alone."""
    catalogues = {
        language: {entry.msgid: entry.msgstr for entry in polib.pofile(folder / f"{language}.po").translated_entries()}
        for language in {source, target} - {"en"}
    }
    wanted = {" ".join(line.split()) for line in only.read_text(encoding="utf-8").splitlines()} if only else None
    english = [
        text
        for text in next(iter(catalogues.values()))
        if SPAN.search(text) and zlib.crc32(text.encode()) % 3 in PARTS[part]
        if all(catalogue.get(text) for catalogue in catalogues.values())
        if wanted is None or " ".join(text.split()) in wanted
    ]
    catalogues["en"] = {text: text for text in english}
    english.sort(key=lambda text: zlib.crc32(text.encode()))
    return [(catalogues[source][text], catalogues[target][text]) for text in english]


def is_intact(source: str, output: str) -> bool:
    """The same spans and line breaks, and the same order among those that a program fills from left to right."""
    wanted, written = (SPAN.findall(text) for text in (source, output))
    in_order = [[span for span in spans if re.fullmatch(r"%[^$%]+|\{\}", span)] for spans in (wanted, written)]
    return (
        Counter(wanted) == Counter(written) and in_order[0] == in_order[1] and source.count("\n") == output.count("\n")
    )


def unprotected(engine: Engine, texts: Sequence[str], source: str, target: str, beams: int) -> list[str]:
    family = engine.family
    config = resolved_config(engine.generation_config, family, {"num_beams": beams})
    sentences, outputs = family.text_tokenizer.sentences(texts, source), [""] * len(texts)
    for batch in engine.batches([len(sentence.as_source) for sentence in sentences], config, None):
        for number, ids in zip(batch, engine.generate([sentences[n] for n in batch], target, config), strict=True):
            outputs[number] = family.text_tokenizer.detokenize(ids)
    return outputs


def compare(engine: Engine, pairs: Sequence[Pair], source: str, target: str, beams: int, rounds: int) -> str:
    texts, references = [text for text, _ in pairs], [reference for _, reference in pairs]
    faults: Counter[str] = Counter()

    def protected() -> list[str]:
        translations = TextTranslator(engine).translate_checked(texts, source, target, beams=beams)
        faults.clear()
        faults.update(fault for translation in translations for fault in translation.faults)
        return [translation.text for translation in translations]

    systems: dict[str, Callable[[], list[str]]] = {
        "as it is": lambda: unprotected(engine, texts, source, target, beams),
        "protected": protected,
    }
    unprotected(engine, texts[:4], source, target, beams)
    outputs, seconds = {}, {name: [] for name in systems}
    for _ in range(rounds):
        for name, translate in systems.items():
            start = time.process_time()
            outputs[name] = translate()
            seconds[name].append(time.process_time() - start)
    rows = []
    for name, lines in outputs.items():
        intact = 100 * sum(map(is_intact, texts, lines)) / len(texts)
        rows.append([name, intact, sacrebleu.corpus_chrf(lines, [references]).score, min(seconds[name])])
    table = tabulate(rows, [f"{len(texts)} texts, {source}→{target}", "intact %", "chrF", "CPU s"], floatfmt=".1f")
    same = sum(map(str.__eq__, *outputs.values()))
    slowdown = ratio(seconds["protected"], seconds["as it is"])
    return f"{table}\ntime ratio {slowdown}; {same} outputs are the same; warned of: {dict(faults)}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "source", "target"):
        parser.add_argument(name)
    parser.add_argument("--catalogues", type=Path)
    parser.add_argument("--part", choices=PARTS, default="test", help="of the catalogues' strings")
    parser.add_argument("--only", type=Path, help="English strings, one a line: those that training held out")
    parser.add_argument("--strings", type=int, default=300)
    parser.add_argument("--prose", type=Path, nargs=2, metavar=("SOURCE", "REFERENCE"))
    parser.add_argument("--lines", type=int, default=200)
    parser.add_argument("--beams", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()

    engine, samples = open_engine(options.model), []
    if options.catalogues:
        pairs = catalogue_pairs(options.catalogues, options.source, options.target, options.part, options.only)
        samples.append(pairs[: options.strings])
    if options.prose:
        sides = (path.read_text(encoding="utf-8").splitlines() for path in options.prose)
        samples.append(list(zip(*sides, strict=True))[: options.lines])
    print(machine(), end="\n\n")
    for pairs in samples:
        print(compare(engine, pairs, options.source, options.target, options.beams, options.rounds))


if __name__ == "__main__":
    main()
