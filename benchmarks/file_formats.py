"""Times `translate` on a file of each keyed format, against the same text as lines.

python -m benchmarks.file_formats MODEL FILE --from en --to de --units 100000

The units are FILE's first distinct lines. The model's time is the same for every format, so it is measured once, as
lines. Its answers are then replayed, which leaves the time that a format adds.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from xml.sax.saxutils import escape

import polib

from benchmarks.shared import machine
from hf_zeroshot import Translator
from hf_zeroshot.decoding.text_translator import Translation
from hf_zeroshot.documents.filling import FileJob
from hf_zeroshot.documents.job import TranslateRequest
from hf_zeroshot.documents.lines import LinesJob
from hf_zeroshot.documents.messages import MessageTranslator
from hf_zeroshot.documents.streams import Input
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
    """Asks the model only for the texts that it has not translated yet."""

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self.answers: dict[str, Translation] = {}

    def translate_checked(self, texts: list[str], *arguments: object, **options: object) -> list[Translation]:
        if new := [text for text in texts if text not in self.answers]:
            self.answers.update(zip(new, super().translate_checked(new, *arguments, **options), strict=True))
        return [self.answers[text] for text in texts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("file", type=Path, help="A sentence a line.")
    parser.add_argument("--from", dest="source", required=True)
    parser.add_argument("--to", dest="target", required=True)
    parser.add_argument("--units", type=int, default=100_000)
    parser.add_argument("--beams", type=int)
    options = parser.parse_args()
    texts = list(dict.fromkeys(options.file.read_text(encoding="utf-8").splitlines()))
    if len(texts) < options.units:
        parser.error(f"{options.file} has only {len(texts):,} distinct lines.")
    translator = MessageTranslator(Replaying(options.model), beams=options.beams)

    def seconds(suffix: str, count: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / f"in.{suffix}"
            path.write_text(WRITERS[suffix](texts[:count]), encoding="utf-8")
            request = TranslateRequest([options.target], options.source, f"{folder}/out.{suffix}")
            began, kind = time.process_time(), format_of(path.name)
            (FileJob(Input(path), request, kind) if kind else LinesJob(Input(path), request)).run(translator)
            return time.process_time() - began

    as_lines, replayed = seconds("txt", options.units), seconds("txt", options.units)
    print(f"{machine()}; {options.units:,} units as lines: {as_lines:.1f} s of processor time")
    print(
        "| format | added for a tenth of the units | added for all | time ÷ that of lines |\n| --- | --- | --- | --- |"
    )
    for suffix in list(WRITERS)[1:]:
        tenth, whole = seconds(suffix, options.units // 10) - replayed / 10, seconds(suffix, options.units) - replayed
        print(f"| {suffix} | {tenth:.2f} s | {whole:.2f} s | {1 + whole / as_lines:.3f} |")


if __name__ == "__main__":
    main()
