"""Converting a model to CTranslate2."""

from pathlib import Path
from typing import Any

import torch
from ctranslate2.converters import Converter
from ctranslate2.converters import transformers as loaders

from hf_zeroshot.errors import UsageError
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.loading import EXPORTED_CONFIG


class _Converter(Converter):
    """The stock loaders copy the weights. The vocabulary and the start token come from the family.

    The stock Marian loader drops the last row as padding and starts from a zero vector, which is wrong once a
    language was added or that row was trained. Marian's layers are BART's, so BART's loader serves.
    """

    def __init__(self, model: Any, family: Family) -> None:
        self._model = model
        self._family = family

    def _load(self) -> Any:
        model, family, tokenizer = self._model, self._family, self._family.tokenizer
        kind = model.config.model_type
        if kind in ("marian", "mbart"):
            model.config.normalize_before = model.config.normalize_embedding = kind == "mbart"
        loader = {"m2m_100": loaders.M2M100Loader, "t5": loaders.T5Loader, "mt5": loaders.MT5Loader}.get(
            kind, loaders.BartLoader
        )()
        with torch.no_grad():
            spec = loader.get_model_spec(model)
        if kind == "t5":
            spec.decoder.scale_outputs = model.config.d_model**-0.5 if model.config.scale_decoder_outputs else 1.0
        known = {row: token for token, row in family.vocabulary().items()}
        loader.set_vocabulary(spec, [known.get(row, f"<unused {row}>") for row in range(model.config.vocab_size)])
        spec.config.bos_token = spec.config.eos_token = tokenizer.eos_token
        spec.config.unk_token = tokenizer.unk_token
        spec.config.decoder_start_token = None if family.scheme == "mbart25" else known[family.start_id]
        return spec


def write_ctranslate2(model: Any, family: Family, folder: Path, quantization: str | None) -> None:
    if getattr(family.tokenizer, "separate_vocabs", False):
        raise UsageError(
            "CTranslate2 does not convert a Marian model with separate vocabularies. Use --format pipeline."
        )
    config = model.config.to_json_string()
    try:
        _Converter(model, family).convert(str(folder), quantization=quantization)
    except (ValueError, KeyError, NotImplementedError) as error:
        raise UsageError(f"CTranslate2 can't convert this model ({error}). Use --format pipeline.") from None
    (folder / EXPORTED_CONFIG).write_text(config, encoding="utf-8")
    model.generation_config.save_pretrained(folder)
