"""Loading a model, an adapter or an export from a folder or a Hub id. A checkpoint's own code is never run."""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    GenerationConfig,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from hf_zeroshot.models.families.tagged import SMALL100_TOKENIZER
from hf_zeroshot.models.folders.adapters import Adapter
from hf_zeroshot.models.folders.opening import opening, optional_file, refuse_damaged, refuse_unfit_weights
from hf_zeroshot.models.saving import PIPELINE_KEYS
from hf_zeroshot.runtime.errors import UsageError, did_you_mean
from hf_zeroshot.storage.model_files import ADAPTER_METADATA, EXPORTED_CONFIG

# Constants that older versions of transformers and fairseq stored with the weights.
_NOT_WEIGHTS = re.compile(r"(^|\.)(masked_bias|inv_freq|position_ids|version|_float_tensor|embed_positions\.weights)$")


def is_ctranslate2(name: str | Path) -> bool:
    """Tells whether this folder or Hub id holds a CTranslate2 export."""
    return optional_file(name, EXPORTED_CONFIG) is not None


def load_config(name: str | Path, changes: Mapping[str, object] | None = None) -> PretrainedConfig:
    """Reads a model's config and applies the recipe's changes. An adapter has its base's, with its own metadata."""
    if adapter := Adapter.find(name):
        config = load_config(adapter.base)
        if size := adapter.vocabulary_size:
            _text_config(config).vocab_size = size
        if metadata := optional_file(name, ADAPTER_METADATA):
            refuse_damaged(metadata)
            config.zeroshot = json.loads(metadata.read_bytes())
    else:
        with opening(name):
            path = optional_file(name, EXPORTED_CONFIG) or name
            config = AutoConfig.from_pretrained(str(path), trust_remote_code=False)
    for key in PIPELINE_KEYS:
        vars(config).pop(key, None)
    refuse_unknown_fields(config, changes or {})
    config.update(changes or {})
    return config


def refuse_unknown_fields(config: PretrainedConfig, changes: Mapping[str, object]) -> None:
    known = config.to_dict()
    for key in changes:
        if key not in known:
            raise UsageError(f"model.config: a {config.model_type} model has no '{key}'.{did_you_mean(key, known)}")


def refuse_untrainable(name: str | Path) -> None:
    """Raises a `UsageError` if a recipe can't start from this model. It reads the config alone, so it is quick."""
    config = load_config(name)
    _refuse_export(name)
    if quantization := getattr(config, "quantization_config", None):
        method = dict(quantization).get("quant_method", "bitsandbytes")
        raise UsageError(
            f"{name} is quantised ({method}), and a recipe can't train quantised weights, even with LoRA. "
            "Name the full-precision checkpoint that it was made from, and set model.lora to save memory."
        )


def _refuse_export(name: str | Path) -> None:
    if is_ctranslate2(name):
        raise UsageError(f"{name} is a CTranslate2 export, which can only translate. Use the model that it came from.")


def load_tokenizer(name: str | Path, config: PretrainedConfig) -> PreTrainedTokenizerBase:
    """Loads a model's tokenizer. An adapter that has none uses its base's."""
    if optional_file(name, "tokenizer_config.json") is None and (adapter := Adapter.find(name)):
        return load_tokenizer(adapter.base, config)
    with opening(name):
        if get_tokenizer_config(str(name)).get("tokenizer_class") == SMALL100_TOKENIZER:
            # A stock class reads the same files. `replaces` lets the family be recognised.
            return transformers.M2M100Tokenizer.from_pretrained(str(name), replaces=SMALL100_TOKENIZER)
        tokenizer = AutoTokenizer.from_pretrained(str(name), config=config, trust_remote_code=False)
    # Without its files, transformers makes one with an empty vocabulary.
    files = {"tokenizer.json", *tokenizer.vocab_files_names.values()} - {"tokenizer_config.json"}
    if Path(name).is_dir() and not any(Path(name, file).is_file() for file in files):
        raise UsageError(f"{name} has no tokenizer: none of {', '.join(sorted(files))}. Save the model's one there.")
    return tokenizer


def load_model(name: str | Path, config: PretrainedConfig, dtype: torch.dtype | str = "auto") -> PreTrainedModel:
    """Loads a model's weights, or merges an adapter into its base's. A missing or unknown weight is an error."""
    _refuse_export(name)
    # transformers would go on without it, and decode otherwise.
    if generation := optional_file(name, "generation_config.json"):
        refuse_damaged(generation)
    adapter = Adapter.find(name)
    model = _adapted_model(adapter, config, dtype) if adapter else _whole_model(name, config, dtype)
    if adapter and generation:
        model.generation_config = GenerationConfig.from_pretrained(generation.parent)
    for module in model.modules():
        # Loading unfreezes fixed sinusoids, which saving then leaves out: what they learnt would be lost.
        if "Sinusoidal" in type(module).__name__:
            module.requires_grad_(False)
    return model


def _adapted_model(adapter: Adapter, config: PretrainedConfig, dtype: torch.dtype | str) -> PreTrainedModel:
    size, base_size = adapter.vocabulary_size, _text_config(load_config(adapter.base)).vocab_size
    base_config = copy.deepcopy(config)
    _text_config(base_config).vocab_size = base_size
    model = load_model(adapter.base, base_config, dtype)
    if size and size != base_size:
        model.resize_token_embeddings(size, mean_resizing=False)
    return adapter.merged_into(model)


def _text_config(config: PretrainedConfig) -> PretrainedConfig:
    return config if config.is_encoder_decoder else config.get_text_config()


def _whole_model(name: str | Path, config: PretrainedConfig, dtype: torch.dtype | str) -> PreTrainedModel:
    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with opening(name), _without_load_report():
        model, report = auto_class.from_pretrained(
            str(name), config=config, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
        )
        saved_config, _ = PretrainedConfig.get_config_dict(str(name))
    if any("lora_" in key for key in report["unexpected_keys"]):
        raise UsageError(
            f"{name} is a checkpoint whose LoRA weights are not merged yet. Use the finished run's folder."
        )
    buffers = dict(model.named_buffers(remove_duplicate=False))
    missing = [key for key in report["missing_keys"] if key not in buffers]
    refuse_unfit_weights(
        name,
        "Save or download the model again. If a recipe changes its sizes in model.config, remove that.",
        missing=missing or ["lm_head.weight"] * _has_lost_its_head(model, saved_config),
        unexpected=[key for key in report["unexpected_keys"] if key not in buffers and not _NOT_WEIGHTS.search(key)],
        misshapen=[key for key, *_ in report["mismatched_keys"]],
    )
    return model


def _has_lost_its_head(model: PreTrainedModel, saved_config: Mapping[str, Any]) -> bool:
    """Tells whether transformers has put the embeddings in place of a T5's own head, which it does without a word.

    Version 5 saves every T5 as tied, and then only the unscaled outputs show that it had a head of its own.
    """
    is_unscaled = saved_config.get("scale_decoder_outputs") is False and "zeroshot" not in saved_config
    had_its_own = saved_config.get("tie_word_embeddings") is False or is_unscaled
    return had_its_own and model.get_output_embeddings().weight is model.get_input_embeddings().weight


@contextmanager
def _without_load_report() -> Iterator[None]:
    """Silences transformers' table of unloaded weights, and its advice on tying, since we check those ourselves."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def local_folder(name: str | Path) -> Path:
    """Returns the model's own folder, or downloads its Hub repository."""
    load_config(name)
    with opening(name):
        return Path(name) if Path(name).is_dir() else Path(snapshot_download(str(name)))
