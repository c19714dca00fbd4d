"""Opens a model's folder, Hub id or export, ready to translate."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.languages import parse_code
from hf_zeroshot.decoding.batching import Engine
from hf_zeroshot.decoding.text_translator import TextTranslator
from hf_zeroshot.models.folders import is_ctranslate2, local_folder, opening
from hf_zeroshot.text.spans import Glossary, GlossaryEntry

if TYPE_CHECKING:
    import torch

_MEMORY_SUFFIXES = (".po", ".mo", ".tmx", ".xlf", ".xliff", ".sdlxliff", ".mqxliff", ".mxliff", ".xml")
_HEADERS_WITHOUT_LANGUAGES = (("source", "target"), ("term", "translation"), ("source", "translation"), ("src", "tgt"))


def open_engine(
    model: str | Path,
    device: "str | torch.device | None" = None,
    chosen_tags: Mapping[str, str] | None = None,
    prompt: str | None = None,
    dtype: "str | torch.dtype | None" = None,
) -> Engine:
    """Loads the engine that suits a model's folder, its Hub id, or its CTranslate2 export.

    Args:
        model: The folder or id.
        device: By default, a GPU if there is one.
        chosen_tags: As `model.languages` in a recipe.
        prompt: As `model.prompt` in a recipe.
        dtype: By default, the precision that suits the device.
    """
    # Each engine is imported only when it is needed, so that an export does not wait for torch.
    if is_ctranslate2(model):
        from hf_zeroshot.decoding.ctranslate2_engine import CTranslate2Engine
        from hf_zeroshot.decoding.exported import Export

        with opening(model):
            export = Export(local_folder(model), chosen_tags, prompt)
        return CTranslate2Engine(export, str(device or "auto"), str(dtype or "auto").lower().removeprefix("torch."))

    from hf_zeroshot.common.devices import choose_device, inference_dtype
    from hf_zeroshot.decoding.model_engine import ModelEngine
    from hf_zeroshot.models.families import detect_family
    from hf_zeroshot.models.loading import load_config, load_model, load_tokenizer

    device = choose_device(device)
    config = load_config(model)
    weights_dtype = inference_dtype(device, config.dtype, dtype, config.model_type)
    family = detect_family(config, load_tokenizer(model, config), chosen_tags, prompt)
    return ModelEngine(load_model(model, config, weights_dtype).to(device), family)


def load_glossary(source: str | PathLike[str] | Mapping[str, str]) -> Glossary:
    """Reads a glossary once, to pass as `glossary=` to many calls.

    Args:
        source: A mapping from terms to translations, or the path of any table or catalogue that a recipe can name.
            A table gives terms. A catalogue or a TMX file is a memory, whose entries stand only for whole sentences.

    Returns:
        The glossary, for every direction between the table's languages.

    Example:
        >>> from pathlib import Path
        >>> from hf_zeroshot.decoding.translator import load_glossary
        >>> _ = Path("terms.csv").write_text("en,de\\ninvoice,Rechnung\\n", encoding="utf-8")
        >>> load_glossary("terms.csv").covers("de", "en")
        True
    """
    if not isinstance(source, str | PathLike):
        return Glossary(source)
    # The readers are slow to import, and most translations have no glossary.
    from hf_zeroshot.readers import table_rows

    path = Path(source).expanduser().absolute()
    try:
        rows = list(table_rows(path))
    except UsageError as error:
        if "columns" not in str(error):
            raise
        return Glossary(_terms_without_languages(path))
    headers = list(dict.fromkeys(header for row in rows for header in row))
    suffixes = {suffix.lower() for suffix in path.suffixes}

    def entries(source_language: str, target_language: str) -> list[GlossaryEntry]:
        text, translation = _column(headers, source_language), _column(headers, target_language)
        if ".po" in suffixes and [text, translation] == headers:
            return list(_catalogue_entries(path))
        return [GlossaryEntry(row[text], (row[translation],)) for row in rows if text in row and translation in row]

    return Glossary(entries, is_memory=not suffixes.isdisjoint(_MEMORY_SUFFIXES))


def _terms_without_languages(path: Path) -> dict[str, str]:
    """Reads a table whose header is `source,target` or the like, which then holds for any direction."""
    from hf_zeroshot.readers import open_entry
    from hf_zeroshot.recipe.schema import Entry

    for term, translation in _HEADERS_WITHOUT_LANGUAGES:
        with suppress(UsageError):
            entry = Entry(table=str(path), columns={"qaa": term, "qab": translation}, split="all")
            rows = list(open_entry(entry, ".", "train").rows(keep_line_breaks=True))
            return {row[0]: row[1] for row in reversed(rows)}
    raise UsageError(
        f"Can't tell the languages of the glossary {path.name}. Give a table a header of language codes, such as "
        "en,de, or else source,target. A catalogue needs a Language header."
    )


def _catalogue_entries(path: Path) -> Iterator[GlossaryEntry]:
    """Reads a PO file's finished entries with their contexts and plural forms, which rows do not have."""
    from hf_zeroshot.common.sources import Location
    from hf_zeroshot.formats.document import SEVERAL, State, Text, texts_of
    from hf_zeroshot.formats.po import Catalogue

    with Location(str(path), ".").open() as file:
        catalogue = Catalogue.read(file, path.name)
    for unit in catalogue.units:
        if unit.state is State.FINISHED:
            context = unit.key.rpartition("\x04")[0]
            singular, *plurals = (text.written() for text in texts_of(unit.source))
            yield GlossaryEntry(singular, tuple(text.written() for text in texts_of(unit.target)), context)
            if plurals and not isinstance(unit.target, Text):
                yield GlossaryEntry(plurals[0], (unit.target.form_for(SEVERAL, catalogue.language).written(),), context)


def _column(headers: list[str], language: str) -> str:
    """Finds the header of a language's own variety, or else of another variety in the same script."""
    wanted = parse_code(language)
    if wanted is None:
        return language
    fitting = {header: code for header in headers if (code := parse_code(header)) and code.plain == wanted.plain}
    return min(fitting, key=lambda header: fitting[header].variety != wanted.variety, default=language)


class Translator(TextTranslator):
    """Translates with a model's folder, its Hub id, or its CTranslate2 export.

    Args:
        model: The folder or id.
        device: Such as "cpu" or "cuda:0". By default, a GPU if there is one.
        dtype: "float32", "bfloat16" or "float16". By default, the precision that suits the device.
        batch_size: The number of sentences in a batch. By default, as many as suit the free memory.

    Example:
        >>> from hf_zeroshot import Translator
        >>> translator = Translator("runs/mine")
        >>> sorted(translator.languages)
        ['de', 'en', 'fr']
        >>> len(translator.translate(["Click <b>Save</b>.", "Thank you."], "en", "de"))
        2
    """

    def __init__(
        self,
        model: str | Path,
        device: "str | torch.device | None" = None,
        *,
        dtype: "str | torch.dtype | None" = None,
        batch_size: int | None = None,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise UsageError("The batch size must be at least 1.")
        super().__init__(open_engine(model, device, dtype=dtype), batch_size, warns=True)

    _open_glossary = staticmethod(load_glossary)
