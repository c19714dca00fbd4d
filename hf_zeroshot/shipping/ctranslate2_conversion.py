"""Converting a model to CTranslate2."""

from pathlib import Path

import numpy as np
import torch
from ctranslate2.converters import Converter
from ctranslate2.converters import transformers as loaders
from ctranslate2.specs import ModelSpec
from transformers import PretrainedConfig, PreTrainedModel

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.stored import EXPORTED_CONFIG
from hf_zeroshot.models.backbones import OutputHead
from hf_zeroshot.models.family import Family


class _Converter(Converter):
    """Copies the weights with CTranslate2's own loader, and takes the vocabulary and start token from the family."""

    def __init__(self, model: PreTrainedModel, family: Family, loader: loaders.ModelLoader) -> None:
        self._model, self._family, self._loader = model, family, loader

    def _load(self) -> ModelSpec:
        model, family, loader, tokenizer = self._model, self._family, self._loader, self._family.tokenizer
        with torch.no_grad():
            spec = loader.get_model_spec(model)
        known = {row: token for token, row in family.text_tokenizer.vocabulary().items()}
        loader.set_vocabulary(spec, [known.get(row, f"<unused {row}>") for row in range(family.vocabulary_size)])
        if not model.config.is_encoder_decoder:
            loader.set_config(spec.config, model, tokenizer)
            # Several loaders take a head's size to be the hidden size over the number of heads.
            if head_dim := getattr(model.config.get_text_config(), "head_dim", None):
                for layer in spec.decoder.layer:
                    vars(layer.self_attention).setdefault("head_dim", np.int32(head_dim))
        else:
            start = family.template.fixed_start_id
            spec.config.decoder_start_token = None if start is None else known[start]
            # The loaders go by whether the head is tied, which transformers 5 always says.
            if hasattr(model.config, "scale_decoder_outputs"):
                spec.decoder.scale_outputs = OutputHead(model).scale
        spec.config.bos_token = spec.config.eos_token = known[family.eos_id]
        spec.config.unk_token = tokenizer.unk_token or known[family.eos_id]
        return spec


def _architecture(config: PretrainedConfig, family: Family) -> str:
    """Names the config class whose loader copies the weights, and adds to the config what that loader reads."""
    if getattr(family.tokenizer, "separate_vocabs", False):
        raise UsageError(
            "CTranslate2 does not convert a Marian model with separate vocabularies. Use --format pipeline."
        )
    if config.model_type not in ("marian", "mbart"):
        return type(config).__name__
    # Marian's loader drops the last row as padding and starts from a zero vector, which is wrong once a language has
    # been added or that row has been trained.
    config.normalize_before = config.normalize_embedding = config.model_type == "mbart"
    return "BartConfig"


def write_ctranslate2(model: PreTrainedModel, family: Family, folder: Path, quantization: str | None) -> None:
    """Writes the converted model into a new folder, with the configs that `translate` needs."""
    config = model.config.to_json_string()
    loader = loaders._MODEL_LOADERS.get(_architecture(model.config, family))
    if loader is None:
        raise UsageError(f"CTranslate2 has no '{model.config.model_type}' architecture. Use --format pipeline.")
    try:
        _Converter(model, family, loader).convert(str(folder), quantization=quantization)
    except (ValueError, KeyError, AttributeError, NotImplementedError) as error:
        raise UsageError(f"CTranslate2 can't convert this model ({error}). Use --format pipeline.") from None
    (folder / EXPORTED_CONFIG).write_text(config, encoding="utf-8")
    model.generation_config.save_pretrained(folder)
