"""`Translator`: a model's folder, Hub id or export, ready to translate."""

from collections.abc import Mapping
from pathlib import Path

import torch

from hf_zeroshot.decoding.engines.ctranslate2_export import CTranslate2Engine
from hf_zeroshot.decoding.engines.model import Engine, ModelEngine
from hf_zeroshot.decoding.text_translator import TextTranslator
from hf_zeroshot.models.detection import detect_family
from hf_zeroshot.models.loading import is_ctranslate2, load_config, load_model, load_tokenizer, local_folder
from hf_zeroshot.runtime.errors import UsageError


def open_engine(
    model: str | Path, device: str | torch.device | None = None, chosen_tags: Mapping[str, str] | None = None
) -> Engine:
    """The engine that suits a model's folder, its Hub id, or its CTranslate2 export.

    Args:
        model: The folder or id.
        device: By default, a GPU if there is one.
        chosen_tags: As `model.languages` in a recipe.

    Example:
        >>> open_engine("google-t5/t5-small", "cpu").family.check("en", "de")
    """
    try:
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError):
        raise UsageError(f"There is no device '{device}' here. Name one like cpu or cuda:0.") from None
    config = load_config(model)
    family = detect_family(config, load_tokenizer(model, config), chosen_tags)
    if is_ctranslate2(model):
        return CTranslate2Engine(local_folder(model), family, device)
    # Half precision is slow on most CPUs.
    return ModelEngine(load_model(model, config, torch.float32 if device.type == "cpu" else "auto").to(device), family)


class Translator(TextTranslator):
    """Translates with a model's folder, its Hub id, or its CTranslate2 export; on a GPU if there is one.

    Args:
        model: The folder or id.
        device: Such as `cpu` or `cuda:0`.

    Example:
        >>> Translator("google-t5/t5-small").translate(["Click <b>Save</b>."], "en", "de")
    """

    def __init__(self, model: str | Path, device: str | torch.device | None = None) -> None:
        super().__init__(open_engine(model, device))
