"""Loads a model, an adapter or an export, and says what a fine-tuned model inherits from it.

A checkpoint's own code is never run.
"""

import copy
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml
from huggingface_hub import metadata_load
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    GenerationConfig,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from hf_zeroshot.common.errors import UsageError, did_you_mean
from hf_zeroshot.common.languages import parse_code, varieties
from hf_zeroshot.common.progress import without_library_bars
from hf_zeroshot.common.stored import ADAPTER_METADATA, EXPORTED_CONFIG
from hf_zeroshot.models.families import SMALL100_TOKENIZER, detect_family
from hf_zeroshot.models.family import Family, has_pretrained_encoder, is_bare_encoder, make_family, text_config
from hf_zeroshot.models.folders import (
    Adapter,
    is_ctranslate2,
    is_hub_id,
    opening,
    optional_file,
    refuse_damaged,
    refuse_unfit_weights,
)
from hf_zeroshot.models.metadata import LICENSE_KEYS, ModelMetadata
from hf_zeroshot.models.saving import FROZEN_ORIGIN, PIPELINE_KEYS

# Constants that older versions of transformers and fairseq stored with the weights.
_NOT_WEIGHTS = re.compile(r"(^|\.)(masked_bias|inv_freq|position_ids|version|_float_tensor|embed_positions\.weights)$")


def load_config(name: str | Path, changes: Mapping[str, object] | None = None) -> PretrainedConfig:
    """Reads a model's config and applies the recipe's changes. An adapter has its base's, with its own metadata."""
    if adapter := Adapter.find(name):
        config = load_config(adapter.base)
        if size := adapter.vocabulary_size:
            text_config(config).vocab_size = size
        if metadata := optional_file(name, ADAPTER_METADATA):
            refuse_damaged(metadata)
            config.zeroshot = json.loads(metadata.read_bytes())
    else:
        with opening(name):
            path = optional_file(name, EXPORTED_CONFIG) or name
            config = AutoConfig.from_pretrained(str(path), trust_remote_code=False)
    for key in (*PIPELINE_KEYS, FROZEN_ORIGIN):
        vars(config).pop(key, None)
    # With a pretrained encoder the changes are the decoder's, and a bare one has none yet.
    if changes and not is_bare_encoder(config):
        changed = config.decoder if has_pretrained_encoder(config) else config
        refuse_unknown_fields(changed, changes)
        changed.update(changes)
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
    # Marian's tokenizer asks for a normaliser that it never calls, each time that it is loaded or copied.
    warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")
    # An export's config.json is CTranslate2's, from which transformers would suspect a faulty tokenizer of Mistral's.
    options = {"fix_mistral_regex": False} if is_ctranslate2(name) else {}
    with opening(name):
        if get_tokenizer_config(str(name)).get("tokenizer_class") == SMALL100_TOKENIZER:
            # A stock class reads the same files. `replaces` lets the family be recognised.
            return transformers.M2M100Tokenizer.from_pretrained(str(name), replaces=SMALL100_TOKENIZER)
        tokenizer = AutoTokenizer.from_pretrained(str(name), config=config, trust_remote_code=False, **options)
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
    size, base_size = adapter.vocabulary_size, text_config(load_config(adapter.base)).vocab_size
    base_config = copy.deepcopy(config)
    text_config(base_config).vocab_size = base_size
    model = load_model(adapter.base, base_config, dtype)
    if size and size != base_size:
        model.resize_token_embeddings(size, mean_resizing=False)
    return adapter.merged_into(model)


def _whole_model(name: str | Path, config: PretrainedConfig, dtype: torch.dtype | str) -> PreTrainedModel:
    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with opening(name), _loading_quietly():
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
    if origin := saved_config.get(FROZEN_ORIGIN):
        missing = _without_frozen(model, missing, name, origin)
    refuse_unfit_weights(
        name,
        "Save or download the model again. If a recipe changes its sizes in model.config, remove that.",
        missing=["lm_head.weight"] if not missing and _has_lost_its_head(model, saved_config) else missing,
        unexpected=[key for key in report["unexpected_keys"] if key not in buffers and not _NOT_WEIGHTS.search(key)],
        misshapen=[key for key, *_ in report["mismatched_keys"]],
    )
    return model


def _without_frozen(model: PreTrainedModel, missing: list[str], checkpoint: str | Path, origin: str) -> list[str]:
    """Fetches the frozen weights that a checkpoint left out, and returns those that are still missing."""
    vocabulary = load_tokenizer(checkpoint, model.config).get_vocab()
    try:
        weights = load_encoder(origin, model.config.encoder, vocabulary).state_dict(prefix="encoder.")
    except UsageError as error:
        raise UsageError(
            f"{checkpoint} takes its frozen weights from the model that its run began with. {error}"
        ) from None
    model.load_state_dict({key: weights[key] for key in missing if key in weights}, strict=False)
    return [key for key in missing if key not in weights]


def load_encoder(name: str | Path, config: PretrainedConfig, vocabulary: Mapping[str, int]) -> PreTrainedModel:
    """Loads a bare encoder, or a model's pretrained one, with the layers of `config` and the rows of `vocabulary`."""
    own_config = load_config(name)
    if has_pretrained_encoder(own_config):
        encoder = load_model(name, own_config, torch.float32).encoder
    else:
        config = copy.deepcopy(config)
        config.vocab_size = own_config.vocab_size
        with opening(name), _loading_quietly():
            encoder, report = AutoModel.from_pretrained(
                str(name), config=config, dtype=torch.float32, output_loading_info=True
            )
        # Nothing reads the pooler, but stock loading wants one.
        missing = [key for key in report["missing_keys"] if not key.startswith("pooler.")]
        refuse_unfit_weights(name, "Save or download the model again.", missing=missing)
        for weight in encoder.pooler.parameters():
            weight.data = torch.zeros_like(weight)
        encoder.config.name_or_path = ""
    move_encoder_rows(encoder, load_tokenizer(name, own_config), vocabulary)
    return encoder


def move_encoder_rows(encoder: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, new: Mapping[str, int]) -> None:
    """Renumbers an encoder's embeddings from its own tokenizer's ids, in place. It reads a new token as `<unk>`."""
    old, unknown, embedding = tokenizer.get_vocab(), tokenizer.unk_token_id, encoder.get_input_embeddings()
    embedding.weight.data = embedding.weight.data[
        [old.get(token, unknown) for token in sorted(new, key=new.__getitem__)]
    ]
    embedding.num_embeddings = encoder.config.vocab_size = len(new)


def _has_lost_its_head(model: PreTrainedModel, saved_config: Mapping[str, Any]) -> bool:
    """Tells whether transformers has put the embeddings in place of a T5's own head, which it does without a word.

    Version 5 saves every T5 as tied, and then only the unscaled outputs show that it had a head of its own.
    """
    is_unscaled = saved_config.get("scale_decoder_outputs") is False and "zeroshot" not in saved_config
    had_its_own = saved_config.get("tie_word_embeddings") is False or is_unscaled
    return had_its_own and model.get_output_embeddings().weight is model.get_input_embeddings().weight


@contextmanager
def _loading_quietly() -> Iterator[None]:
    """Silences transformers' table of unloaded weights, and its advice on tying, since we check those ourselves."""
    # Given only pytorch_model.bin, it would have the Hub convert that, and download a second copy in a thread.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with without_library_bars():
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def inherited(family: Family, name: str | Path, checkpoint: Path | None = None) -> Family:
    """Returns the family with the metadata that a new training starts with, and writes that into its config.

    What described the parent's own training is cleared. Its licence and Hub id are kept, so they pass through any
    number of generations.

    Args:
        family: That of the parent.
        name: The parent's folder or Hub id.
        checkpoint: One that this training will load. It keeps the prompt and the language names that it learnt.
    """
    metadata = with_origin(family.metadata.before_training(), name)
    if checkpoint and (saved := ModelMetadata.read(load_config(checkpoint))) and saved.prompt:
        languages = {**saved.languages, **metadata.languages}
        replace(metadata, prompt=saved.prompt, chat=saved.chat, languages=languages).write(family.config)
        return detect_family(family.config, family.tokenizer)
    metadata.write(family.config)
    return make_family(family.config, family.tokenizer, metadata, family.languages.aliases)


def with_origin(metadata: ModelMetadata, name: str | Path) -> ModelMetadata:
    """Notes the Hub id and the licence of the model `name` in the metadata of one that is made from it.

    What its card says comes first, since its owner may have edited that. Without a card, what it inherited stays.
    """
    if adapter := Adapter.find(name):
        metadata = with_origin(metadata, adapter.base)
    card = _card(name)
    terms: dict[str, Any] = {key: _single(card.get(key)) for key in LICENSE_KEYS} if card.get("license") else {}
    base_model = _hub_id(name) or metadata.base_model or _hub_id(_single(card.get("base_model")) or "")
    return replace(metadata, base_model=base_model, **terms)


def encoder_languages(name: str | Path) -> list[str]:
    """Lists the codes of the languages on an encoder's card, without regions. No weights are downloaded."""
    card = _card(name)
    listed = []
    for key in ("language", "language_bcp47"):
        value = card.get(key) or []
        listed += value if isinstance(value, list) else [value]
    # YAML reads Norwegian's code as false.
    codes = ("no" if code is False else str(code).lower().partition("-")[0] for code in listed)
    # A group, such as `roa`, has no varieties. `aze` is listed as `az`.
    languages = {code: parse_code(code) for code in codes if len(code) <= 3 and varieties(code)}
    return sorted({min(code, parsed.language, key=len) for code, parsed in languages.items() if parsed})


def _hub_id(name: str | Path) -> str | None:
    """Returns the repository that a name or a folder of the Hub's cache stands for. Any other path stays private."""
    if (path := Path(name)).exists():
        repository = path.absolute().parent.parent.name
        is_cached = path.absolute().parent.name == "snapshots" and repository.startswith("models--")
        return repository.removeprefix("models--").replace("--", "/") if is_cached else None
    return str(name) if is_hub_id(name) else None


def _card(name: str | Path) -> Mapping[str, Any]:
    """Reads the front matter of a model's card. A card that is missing or not valid says nothing."""
    with suppress(ValueError, yaml.YAMLError):
        return (metadata_load(path) if (path := optional_file(name, "README.md")) else None) or {}
    return {}


def _single(value: object) -> str | None:
    """Takes the first of a card's values, which may be a list."""
    first = value[0] if isinstance(value, list) and value else value
    return first if isinstance(first, str) else None
