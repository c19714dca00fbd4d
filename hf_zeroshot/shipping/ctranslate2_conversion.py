"""Converting a model to CTranslate2."""

from pathlib import Path

import torch
from ctranslate2.converters import Converter
from ctranslate2.converters import transformers as loaders
from ctranslate2.specs import ModelSpec
from transformers import PreTrainedModel

from hf_zeroshot.models.family import Family
from hf_zeroshot.models.head import OutputHead
from hf_zeroshot.models.loading import EXPORTED_CONFIG
from hf_zeroshot.runtime.errors import UsageError


class _Converter(Converter):
    """The stock loaders copy the weights. The vocabulary and the start token come from the family."""

    def __init__(self, model: PreTrainedModel, family: Family, loader: loaders.ModelLoader) -> None:
        self._model, self._family, self._loader = model, family, loader

    def _load(self) -> ModelSpec:
        model, family, loader, tokenizer = self._model, self._family, self._loader, self._family.tokenizer
        with torch.no_grad():
            spec = loader.get_model_spec(model)
        known = {row: token for token, row in family.vocabulary().items()}
        loader.set_vocabulary(spec, [known.get(row, f"<unused {row}>") for row in range(family.vocabulary_size)])
        if not model.config.is_encoder_decoder:
            loader.set_config(spec.config, model, tokenizer)
        else:
            start = family.ctranslate2_start()
            spec.config.decoder_start_token = None if start is None else known[start]
            # The loaders go by whether the head is tied, which transformers 5 always says.
            if hasattr(model.config, "scale_decoder_outputs"):
                spec.decoder.scale_outputs = OutputHead(model).scale
        spec.config.bos_token = spec.config.eos_token = known[family.eos_id]
        spec.config.unk_token = tokenizer.unk_token or known[family.eos_id]
        return spec


def write_ctranslate2(model: PreTrainedModel, family: Family, folder: Path, quantization: str | None) -> None:
    config = model.config.to_json_string()
    loader = loaders._MODEL_LOADERS.get(family.ctranslate2_architecture())
    if loader is None:
        raise UsageError(f"CTranslate2 has no '{model.config.model_type}' architecture. Use --format pipeline.")
    try:
        _Converter(model, family, loader).convert(str(folder), quantization=quantization)
    except (ValueError, KeyError, AttributeError, NotImplementedError) as error:
        raise UsageError(f"CTranslate2 can't convert this model ({error}). Use --format pipeline.") from None
    (folder / EXPORTED_CONFIG).write_text(config, encoding="utf-8")
    model.generation_config.save_pretrained(folder)
