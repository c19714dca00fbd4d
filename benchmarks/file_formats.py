"""Times `translate` on a file of each keyed format, against the same text as lines.

python -m benchmarks.file_formats MODEL FILE --from en --to de --units 100000

The units are FILE's lines, numbered so that no two are equal. The model's time is the same for every format and grows
in proportion, so it is measured once, on a sample of the lines. Its answers are then replayed for all the units, which
leaves the time that a format adds.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from xml.sax.saxutils import escape

import polib

from benchmarks.shared import machine
from hf_zeroshot import Translator
from hf_zeroshot.decoding.text_translator import Translation
from hf_zeroshot.documents.files import FileJob, LinesJob
from hf_zeroshot.documents.job import Input, TranslateRequest
from hf_zeroshot.documents.messages import MessageTranslator
from hf_zeroshot.formats import format_of


def each(template: str, texts: Sequence[str], quoted: Callable[[str], str]) -> str:
    return "".join(template.format(number, quoted(text)) for number, text in enumerate(texts))


def android(text: str) -> str:
    return escape(polib.escape(text).replace("'", "\\'"))


WRITERS: dict[str, Callable[[Sequence[str]], str]] = {
    "txt": lambda texts: each("{1}\n", texts, str),
    "po": lambda texts: each('#: a.c:{}\nmsgid "{}"\nmsgstr ""\n\n', texts, polib.escape),
    "xlf": lambda texts: (
        '<xliff version="1.2"><file><body>\n'
        + each('<trans-unit id="{}"><source>{}</source></trans-unit>\n', texts, escape)
        + "</body></file></xliff>"
    ),
    "json": lambda texts: json.dumps({f"key{number}": text for number, text in enumerate(texts)}, indent=1),
    "properties": lambda texts: each("key{}={}\n", texts, lambda text: text.replace("\\", "\\\\")),
    "xml": lambda texts: "<resources>\n" + each('<string name="k{}">{}</string>\n', texts, android) + "</resources>",
}


class Replaying(Translator):
    """Asks the model until `replay` is called, and then repeats its answers."""

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._answers: list[Translation] = []
        self._replayed: Iterator[Translation] | None = None

    def replay(self) -> None:
        self._replayed = cycle(self._answers)

    def translate_checked(self, texts: list[str], *arguments: object, **options: object) -> list[Translation]:
        if self._replayed:
            return list(islice(self._replayed, len(texts)))
        answers = super().translate_checked(texts, *arguments, **options)
        self._answers += answers
        return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("file", type=Path, help="A sentence a line.")
    parser.add_argument("--from", dest="source", required=True)
    parser.add_argument("--to", dest="target", required=True)
    parser.add_argument("--units", type=int, default=100_000)
    parser.add_argument("--sample", type=int, default=1000, help="How many lines the model translates.")
    options = parser.parse_args()
    lines = list(dict.fromkeys(options.file.read_text(encoding="utf-8").splitlines()))
    sample = lines[: options.sample]
    units = [f"{line} {number}" for number, line in enumerate(islice(cycle(lines), options.units))]
    model = Replaying(options.model)
    translator = MessageTranslator(model)

    def seconds(suffix: str, texts: Sequence[str]) -> float:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / f"in.{suffix}"
            path.write_text(WRITERS[suffix](texts), encoding="utf-8")
            request = TranslateRequest([options.target], options.source, f"{folder}/out.{suffix}")
            began, kind = time.process_time(), format_of(path.name)
            (FileJob(Input(path), request, kind) if kind else LinesJob(Input(path), request)).run(translator)
            return time.process_time() - began

    seconds("txt", sample[:10])
    as_lines = seconds("txt", sample) * len(units) / len(sample)
    model.replay()
    replayed = seconds("txt", units)
    print(f"{machine()}; {len(units):,} units as lines: {as_lines:.0f} s of processor time, going by {len(sample):,}")
    print(f"of which reading and writing the lines: {replayed:.1f} s")
    print("| format | added for a tenth | added for all | time ÷ that of lines |\n| --- | --- | --- | --- |")
    for suffix in list(WRITERS)[1:]:
        tenth, whole = seconds(suffix, units[: len(units) // 10]) - replayed / 10, seconds(suffix, units) - replayed
        print(f"| {suffix} | {tenth:.2f} s | {whole:.2f} s | {1 + whole / as_lines:.3f} |", flush=True)


if __name__ == "__main__":
    main()
