"""The options that `translate` and `serve` share, and the translator that they describe."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from hf_zeroshot.commands.common import tune_process

if TYPE_CHECKING:
    from hf_zeroshot.documents.messages import MessageTranslator

GlossaryPath = Annotated[
    Path | None, Option("--glossary", metavar="FILE", help="A table of terms, or a PO or TMX file of translations.")
]
Beams = Annotated[int | None, Option(min=1, help="By default, the model's own.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:0. By default, a GPU if there is one.")]
Dtype = Annotated[str | None, Option(help="Such as float32 or bfloat16. By default, what suits the device.")]
BatchSize = Annotated[int | None, Option(min=1, help="The most sentences in a batch. By default, what fits.")]

MEMORY_ADVICE = "Lower --batch-size or --beams, or use --dtype bfloat16, --device cpu or an int8 export."


def open_translator(
    model: str,
    device: str | None,
    dtype: str | None,
    batch_size: int | None,
    glossary: Path | None,
    via: Sequence[str] | None,
    **options: Any,
) -> "MessageTranslator":
    """Loads the glossary and then the model, so that a mistake in the glossary shows before a download."""
    from hf_zeroshot.decoding.translator import Translator, load_glossary
    from hf_zeroshot.documents.messages import MessageTranslator

    terms = load_glossary(glossary) if glossary else None
    tune_process()
    translator = Translator(model, device, dtype=dtype, batch_size=batch_size)
    return MessageTranslator(translator, via, terms, **options)
