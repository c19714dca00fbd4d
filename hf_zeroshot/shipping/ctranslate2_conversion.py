"""Converts a model to CTranslate2."""

from pathlib import Path

import numpy as np
import torch
from ctranslate2.converters import transformers as loaders
from ctranslate2.specs import ModelSpec, TransformerDecoderSpec, TransformerEncoderSpec, TransformerSpec
from transformers import PretrainedConfig, PreTrainedModel

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.stored import EXPORTED_CONFIG
from hf_zeroshot.models.backbones import OutputHead
from hf_zeroshot.models.family import Family, has_pretrained_encoder, text_config
from hf_zeroshot.models.pretrained_encoder import first_position

_SEVEN_BITS = np.float32(64 / 127)


class _PretrainedEncoderLoader(loaders.BartLoader):
    """Fills in the spec of a pretrained encoder with its decoder, for which CTranslate2 has no loader."""

    def get_model_spec(self, model: PreTrainedModel) -> ModelSpec:
        spec = TransformerSpec(self._encoder_spec(model.encoder), self._decoder_spec(model))
        # There is one for both. The decoder's states are too large to notice it.
        spec.config.layer_norm_epsilon = model.config.encoder.layer_norm_eps
        return spec

    def _encoder_spec(self, encoder: PreTrainedModel) -> TransformerEncoderSpec:
        config, embeddings = encoder.config, encoder.embeddings
        spec = TransformerEncoderSpec(
            config.num_hidden_layers,
            config.num_attention_heads,
            pre_norm=False,
            activation=loaders._SUPPORTED_ACTIVATIONS[config.hidden_act],
            layernorm_embedding=True,
        )
        spec.scale_embeddings = False
        self.set_embeddings(spec.embeddings[0], embeddings.word_embeddings)
        positions = embeddings.position_embeddings.weight[first_position(config) :]
        spec.position_encodings.encodings = positions + embeddings.token_type_embeddings.weight[0]
        self.set_layer_norm(spec.layernorm_embedding, embeddings.LayerNorm)
        for layer_spec, layer in zip(spec.layer, encoder.encoder.layer, strict=True):
            attention = layer.attention
            parts = attention.self.query, attention.self.key, attention.self.value
            layer_spec.self_attention.linear[0].weight = torch.cat([part.weight for part in parts])
            layer_spec.self_attention.linear[0].bias = torch.cat([part.bias for part in parts])
            self.set_linear(layer_spec.self_attention.linear[1], attention.output.dense)
            self.set_layer_norm(layer_spec.self_attention.layer_norm, attention.output.LayerNorm)
            self.set_linear(layer_spec.ffn.linear_0, layer.intermediate.dense)
            self.set_linear(layer_spec.ffn.linear_1, layer.output.dense)
            self.set_layer_norm(layer_spec.ffn.layer_norm, layer.output.LayerNorm)
        return spec

    def _decoder_spec(self, model: PreTrainedModel) -> TransformerDecoderSpec:
        config = model.config.decoder
        spec = TransformerDecoderSpec(
            config.decoder_layers,
            config.decoder_attention_heads,
            activation=loaders._SUPPORTED_ACTIVATIONS[config.activation_function],
            layernorm_embedding=True,
        )
        self.set_decoder(spec, model.decoder.model.decoder)
        self.set_linear(spec.projection, model.decoder.lm_head)
        # The spec has no place for the projection to the decoder's width, so each layer's keys and values take it in.
        if projection := getattr(model, "enc_to_dec_proj", None):
            for layer in spec.layer:
                linear = layer.attention.linear[1]
                linear.bias = linear.bias + linear.weight @ projection.bias
                linear.weight = linear.weight @ projection.weight
        return spec


def _spec(model: PreTrainedModel, family: Family, loader: loaders.ModelLoader) -> ModelSpec:
    """Copies the weights with CTranslate2's own loader, and takes the vocabulary and start token from the family."""
    with torch.no_grad():
        spec = loader.get_model_spec(model)
    known = {row: token for token, row in family.text_tokenizer.vocabulary().items()}
    tokens = [known.get(row, f"<unused {row}>") for row in range(family.vocabulary_size)]
    if has_pretrained_encoder(model.config):
        spec.register_source_vocabulary([known[row] for row in range(len(known))])
        spec.register_target_vocabulary(tokens)
    else:
        loader.set_vocabulary(spec, tokens)
    if not model.config.is_encoder_decoder:
        loader.set_config(spec.config, model, family.tokenizer)
        # Several loaders take a head's size to be the hidden size over the number of heads.
        if head_dim := getattr(text_config(model.config), "head_dim", None):
            for layer in spec.decoder.layer:
                vars(layer.self_attention).setdefault("head_dim", np.int32(head_dim))
    else:
        start = family.template.fixed_start_id
        spec.config.decoder_start_token = None if start is None else known[start]
        # The loaders go by whether the head is tied, which transformers 5 always says.
        if hasattr(model.config, "scale_decoder_outputs"):
            spec.decoder.scale_outputs = OutputHead(model).scale
    spec.config.bos_token = spec.config.eos_token = known[family.eos_id]
    spec.config.unk_token = family.tokenizer.unk_token or known[family.eos_id]
    return spec


def _prevent_overflow(spec: ModelSpec) -> None:
    """Narrows the int8 matrices that are multiplied to seven bits, in place.

    A processor without VNNI adds two products of an input and a weight in 16 bits, and clips what does not fit.
    That costs a pretrained encoder's model far more than the lost bit does. T5 gains nothing by it.
    """
    variables = spec.variables()
    for name, value in variables.items():
        if name.endswith("/weight_scale") and not name.startswith("encoder/embeddings"):
            weight = variables[name.removesuffix("_scale")]
            weight.array = np.rint(weight.array * _SEVEN_BITS).astype(np.int8)
            value.array *= _SEVEN_BITS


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
    """Writes the converted model into an empty folder, with the configs that `translate` needs."""
    config = model.config.to_json_string()
    if has_pretrained_encoder(model.config):
        loader = _PretrainedEncoderLoader()
    else:
        loader = loaders._MODEL_LOADERS.get(_architecture(model.config, family))
    if loader is None:
        raise UsageError(f"CTranslate2 has no '{model.config.model_type}' architecture. Use --format pipeline.")
    try:
        spec = _spec(model, family, loader)
        spec.validate()
        spec.optimize(quantization)
        if has_pretrained_encoder(model.config) and (quantization or "").startswith("int8"):
            _prevent_overflow(spec)
        folder.mkdir(exist_ok=True)
        spec.save(str(folder))
    except (ValueError, KeyError, AttributeError, NotImplementedError) as error:
        raise UsageError(f"CTranslate2 can't convert this model ({error}). Use --format pipeline.") from None
    (folder / EXPORTED_CONFIG).write_text(config, encoding="utf-8")
    model.generation_config.save_pretrained(folder)
