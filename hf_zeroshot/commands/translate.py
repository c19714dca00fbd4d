"""The `translate` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from hf_zeroshot.commands.common import ModelName, without_tracebacks
from hf_zeroshot.commands.model_options import (
    MEMORY_ADVICE,
    BatchSize,
    Beams,
    Device,
    Dtype,
    GlossaryPath,
    open_translator,
)

FormatName = Literal["lines", "po", "xliff", "json", "properties", "android", "srt", "vtt", "markdown"]


@without_tracebacks(MEMORY_ADVICE)
def translate(
    model: ModelName,
    targets: Annotated[list[str], Option("--to", metavar="CODE", help="The language wanted. Repeatable.")],
    file: Annotated[Path | None, Argument(metavar="[FILE]", help="By default, stdin.")] = None,
    source: Annotated[
        str | None, Option("--from", metavar="CODE|auto", help="The text's language, unless the file names it.")
    ] = None,
    via: Annotated[
        list[str] | None,
        Option(metavar="CODE|auto", help="A pivot; repeat it for a chain. auto takes the route that scored best."),
    ] = None,
    output: Annotated[
        str | None, Option(metavar="PATH", help="A file, in which {lang} stands for --to. By default, stdout.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an --output that exists. One with keys is always filled in.")
    ] = False,
    format_name: Annotated[FormatName | None, Option("--format", help="By default, what the suffix says.")] = None,
    source_from: Annotated[
        Path | None, Option(metavar="FILE", help="Translate from this file's finished translations of the same keys.")
    ] = None,
    glossary: GlossaryPath = None,
    formality: Annotated[Literal["formal", "informal"] | None, Option(help="How to address the reader.")] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="REGEX", help="Leave its matches as they are. Repeatable.")
    ] = None,
    as_json: Annotated[
        bool, Option("--json", help="Write a JSON object for each translation: text, faults and confidence.")
    ] = False,
    strict: Annotated[bool, Option("--strict", help="Exit with 1 if any translation has a fault.")] = False,
    beams: Beams = None,
    language_contrast: Annotated[float | None, Option(help="Penalise words that wrong tags favour. Try 0.1.")] = None,
    device: Device = None,
    dtype: Dtype = None,
    batch_size: BatchSize = None,
) -> None:
    """Translate lines of text, a localisation file, subtitles or Markdown."""
    from hf_zeroshot.documents.filling import FileJob
    from hf_zeroshot.documents.job import TranslateRequest
    from hf_zeroshot.documents.lines import LinesJob
    from hf_zeroshot.documents.streams import Input
    from hf_zeroshot.formats import FORMATS, format_of
    from hf_zeroshot.text.protection import compiled_patterns

    compiled_patterns(keep)
    request, text = TranslateRequest(targets, source, output, overwrite, source_from, as_json), Input(file)
    kind = FORMATS.get(format_name) if format_name else format_of(text.file_name)
    job = FileJob(text, request, kind) if kind else LinesJob(text, request)
    options = {"keep": keep, "formality": formality, "beams": beams, "language_contrast": language_contrast}
    try:
        job.run(open_translator(model, device, dtype, batch_size, glossary, via, **options))
    finally:
        for target, summary in job.faults.items():
            summary.log(f"into {target}" if len(job.faults) > 1 else "")
    if strict and any(job.faults.values()):
        raise Exit(1)
