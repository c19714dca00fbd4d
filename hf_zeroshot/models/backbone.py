"""The backbone for a model."""

from transformers import PreTrainedModel

from hf_zeroshot.models.backbones.base import Backbone, Compiler
from hf_zeroshot.models.backbones.causal import CausalBackbone
from hf_zeroshot.models.backbones.encoder_decoder import EncoderDecoderBackbone
from hf_zeroshot.models.family import Family


def backbone_of(
    model: PreTrainedModel, compiler: Compiler = lambda module: module, family: Family | None = None
) -> Backbone:
    """Returns the backbone that runs a model's parts. The model itself is not changed.

    Args:
        model: A stock model, without a distributed or PEFT wrapper.
        compiler: Applied to each stack of layers, as `torch.compile` would be.
        family: Tells a decoder-only model which of a prompt's tokens are the sentence.
    """
    if model.config.is_encoder_decoder:
        return EncoderDecoderBackbone(model, compiler)
    return CausalBackbone(model, compiler, family)
