"""Measures the checks on human translations, and what masks and recasing gain.

python -m benchmarks.real_text DATA PART... [--model google-t5/t5-small] [--source en] [--target de]

DATA holds ntrex/, tatoeba/ and godot/. All search is greedy.
"""

import argparse
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from pathlib import Path
from statistics import mean

import polib
import sacrebleu

from hf_zeroshot.decoding.batching import Engine, generate
from hf_zeroshot.decoding.hypotheses import resolved_config
from hf_zeroshot.decoding.text_translator import TextTranslator
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.text.checks import OFF_TARGET, find_faults
from hf_zeroshot.text.language_data import plain_code

# Not the product's own patterns, which would hide whatever they miss.
SPAN = re.compile(
    r"%(?:\d+\$)?[-+0]?\d*(?:\.\d+)?[sdfxXcv%]|\{\w*\}|\[/?(?:b|i|u|code|url|color|center|hint)(?:=[^\]]*)?\]"
    r"|https?://[\w./#?=-]*[\w/]"
)


def lines_of(path: Path) -> list[str]:
    return [line.strip() for line in path.read_bytes().decode("utf-8-sig").split("\n")[:-1]]


def chrf(outputs: Sequence[str], references: Sequence[str], lowercase: bool = False) -> float:
    return sacrebleu.CHRF(lowercase=lowercase).corpus_score(outputs, [references]).score


def is_intact(source: str, output: str) -> bool:
    """Tells whether the spans and line breaks are the same, and those that a program fills in order keep it."""
    wanted, written = (SPAN.findall(text) for text in (source, output))
    in_order = [[span for span in spans if re.fullmatch(r"%[^$%]+|\{\}", span)] for spans in (wanted, written)]
    return (
        Counter(wanted) == Counter(written) and in_order[0] == in_order[1] and source.count("\n") == output.count("\n")
    )


@dataclass
class Benchmark:
    data: Path
    model: str
    source: str
    target: str
    lines: int
    development: bool

    @cached_property
    def engine(self) -> Engine:
        return open_engine(self.model)

    @cached_property
    def ntrex(self) -> dict[str, list[str]]:
        return {plain_code(path.name.split(".")[1]): lines_of(path) for path in (self.data / "ntrex").glob("news*")}

    def news(self) -> tuple[list[str], list[str]]:
        """Takes lines at even steps from NTREX's first half, or from its second for development."""
        half = slice(1000, None) if self.development else slice(1000)
        sources, references = (self.ntrex[code][half] for code in (self.source, self.target))
        step = max(1, len(sources) // self.lines)
        return sources[::step][: self.lines], references[::step][: self.lines]

    def godot(self) -> dict[str, str]:
        """Takes a third of the English strings, with their translations."""
        entries = polib.pofile(self.data / "godot" / f"{self.target}.po").translated_entries()
        pairs = sorted(
            {e.msgid: e.msgstr for e in entries if e.msgstr}.items(), key=lambda p: zlib.crc32(p[0].encode())
        )
        return {text: other for text, other in pairs if zlib.crc32(text.encode()) % 3 == (not self.development)}

    def texts(self, texts: Sequence[str]) -> list[str]:
        return TextTranslator(self.engine).translate(texts, self.source, self.target, beams=1)

    def bare(self, texts: Sequence[str]) -> list[str]:
        """Gives the engine each text as it is."""
        family = self.engine.family
        config = resolved_config(self.engine.generation_config, family, {"num_beams": 1})
        found = generate(self.engine, family.text_tokenizer.sentences(texts, self.source), self.target, config)
        return [family.text_tokenizer.detokenize(best.ids) for best in found]

    def checks(self) -> None:
        """Counts false alarms on human references, and the sentences in a wrong language that are caught."""
        corpora = {f"NTREX en→{code}": ("en", code, self.ntrex["en"], self.ntrex[code]) for code in self.ntrex}
        corpora["NTREX de→en"] = ("de", "en", self.ntrex["de"], corpora.pop("NTREX en→en")[3])
        for folder in sorted((self.data / "tatoeba").glob("*-*")):
            for first, second in permutations(sorted(folder.iterdir())):
                codes = plain_code(first.suffix[1:]), plain_code(second.suffix[1:])
                corpora["Tatoeba {}→{}".format(*codes)] = (*codes, lines_of(first)[::40], lines_of(second)[::40])
        for name, (source, target, sources, references) in corpora.items():
            faults = [find_faults(*pair, source, target, self.ntrex) for pair in zip(sources, references, strict=True)]
            others = [code for code in self.ntrex if code != target]
            wrong = [self.ntrex[others[n % len(others)]][n] for n in range(0, 1997, 4)] if "NTREX" in name else sources
            caught = ["language" in find_faults("", x, source, target, self.ntrex) for x in wrong if len(x.split()) > 4]
            print(
                f"{name}: any fault {mean(map(bool, faults)):.1%}, off target "
                f"{mean(bool(each & OFF_TARGET) for each in faults):.1%}, wrong language caught {mean(caught):.1%}"
            )

    def spans(self) -> None:
        held_out = {text: other for text, other in self.godot().items() if SPAN.search(text)}
        texts, references = list(held_out)[: self.lines], list(held_out.values())[: self.lines]
        for name, run in (("bare", self.bare), ("protected", self.texts)):
            outputs = run(texts)
            print(f"{name}: {len(texts)} strings, intact {mean(map(is_intact, texts, outputs)):.0%}", end=", ")
            print(f"chrF {chrf(outputs, references):.1f}")

    def capitals(self) -> None:
        texts, references = self.news()
        print(f"as written: {chrf(self.texts(texts), references, True):.1f}")
        titled = [re.sub(r"(?<!\S)\w", lambda letter: letter[0].upper(), text) for text in texts]
        for name, cased in (("capitals", list(map(str.upper, texts))), ("Title Case", titled)):
            # In capitals, German has no ß.
            scores = [
                chrf(list(map(str.casefold, run(cased))), list(map(str.casefold, references)))
                for run in (self.bare, self.texts)
            ]
            print(f"{name}: {scores[0]:.1f} → {scores[1]:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="+", choices=["checks", "spans", "capitals"])
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--source", default="en")
    parser.add_argument("--target", default="de")
    parser.add_argument("--lines", type=int, default=200)
    parser.add_argument("--development", action="store_true", help="use the text that is for choosing settings")
    options = vars(parser.parse_args())
    parts, benchmark = options.pop("parts"), Benchmark(**options)
    for part in parts:
        print(f"\n{part}")
        getattr(benchmark, part)()


if __name__ == "__main__":
    main()
