"""Opens a model's folder, Hub id or export, ready to translate."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import torch

from hf_zeroshot.common.devices import choose_device, inference_dtype
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.languages import parse_code
from hf_zeroshot.decoding.batching import Engine
from hf_zeroshot.decoding.ctranslate2_engine import CTranslate2Engine
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.decoding.text_translator import TextTranslator
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.models.loading import is_ctranslate2, load_config, load_model, load_tokenizer, local_folder
from hf_zeroshot.text.spans import Glossary


def open_engine(
    model: str | Path,
    device: str | torch.device | None = None,
    chosen_tags: Mapping[str, str] | None = None,
    prompt: str | None = None,
    dtype: str | torch.dtype | None = None,
) -> Engine:
    """Loads the engine that suits a model's folder, its Hub id, or its CTranslate2 export.

    Args:
        model: The folder or id.
        device: By default, a GPU if there is one.
        chosen_tags: As `model.languages` in a recipe.
        prompt: As `model.prompt` in a recipe.
        dtype: By default, the precision that suits the device.
    """
    device = choose_device(device)
    config = load_config(model)
    precision = inference_dtype(device, config.dtype, dtype)
    family = detect_family(config, load_tokenizer(model, config), chosen_tags, prompt)
    if is_ctranslate2(model):
        return CTranslate2Engine(local_folder(model), family, device, None if dtype in (None, "auto") else precision)
    return ModelEngine(load_model(model, config, precision).to(device), family)


def load_glossary(source: str | PathLike[str] | Mapping[str, str]) -> Glossary:
    """Reads a glossary once, to pass as `glossary=` to many calls.

    Args:
        source: A mapping from terms to translations, or the path of any table or catalogue that a recipe can name.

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

    rows = list(table_rows(source))
    headers = list(dict.fromkeys(header for row in rows for header in row))

    def pairs(source_language: str, target_language: str) -> list[tuple[str, str]]:
        term, translation = _column(headers, source_language), _column(headers, target_language)
        return [(row[term], row[translation]) for row in rows if term in row and translation in row]

    return Glossary(pairs)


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
        device: str | torch.device | None = None,
        *,
        dtype: str | torch.dtype | None = None,
        batch_size: int | None = None,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise UsageError("The batch size must be at least 1.")
        super().__init__(open_engine(model, device, dtype=dtype), batch_size)

    _open_glossary = staticmethod(load_glossary)
