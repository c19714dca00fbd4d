"""Saves a model whole, in a form from which transformers 4.57 computes the same as version 5."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_zeroshot.common.changes import changed
from hf_zeroshot.common.files import write_whole
from hf_zeroshot.common.stored import ADAPTER_CONFIG, ADAPTER_METADATA, EXPORTED_CONFIG, PROCESSOR_FILES
from hf_zeroshot.models.family import CAUSAL, T5, has_pretrained_encoder
from hf_zeroshot.models.folders import optional_file
from hf_zeroshot.models.metadata import ModelMetadata

# What a pipeline export adds to the config. They are untrue of any model that is made from the export.
PIPELINE_KEYS = ("custom_pipelines", "zeroshot_aliases")
# The key of a checkpoint's config that names the model which has the frozen weights that it lacks.
FROZEN_ORIGIN = "zeroshot_frozen_weights"


def save_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: str | Path) -> None:
    """Saves a model or a `PeftModel` with its tokenizer and all else that belongs to it."""
    model.save_pretrained(str(folder))
    tokenizer.save_pretrained(str(folder))
    complete_saved_model(model, folder)


def complete_saved_model(model: PreTrainedModel, folder: str | Path) -> None:
    """Adds what `save_pretrained` leaves out to a folder that it has just written.

    That is the settings under the names that transformers 4.57 reads, a multimodal model's processor, and an adapter's
    metadata and generation settings. The config stops naming code that is not in the folder.
    """
    folder, config = Path(folder), model.config
    if (folder / "tokenizer_config.json").is_file():
        _add_older_tokenizer_names(folder)
    if (folder / ADAPTER_CONFIG).is_file() and hasattr(model, "peft_config"):
        if metadata := ModelMetadata.read(config):
            (folder / ADAPTER_METADATA).write_text(json.dumps(metadata.to_dict(), indent=2), encoding="utf-8")
        model.generation_config.save_pretrained(folder)
    elif (folder / "config.json").is_file():
        with _edited(folder / "config.json") as saved:
            _drop_absent_code(saved, folder)
            _add_older_rope_names(saved.get("text_config", saved))
            if config.model_type == "qwen3_moe":
                saved["num_experts"] = config.num_experts
            if config.model_type in T5.model_types and not saved.get("scale_decoder_outputs"):
                head, embeddings = model.get_output_embeddings().weight, model.get_input_embeddings().weight
                saved["tie_word_embeddings"] = head is embeddings
    if hasattr(config, "vision_config") and config.name_or_path:
        for file in PROCESSOR_FILES:
            if not (folder / file).exists() and (original := optional_file(config.name_or_path, file)):
                shutil.copyfile(original, folder / file)


def frozen_encoder_weights(model: nn.Module) -> set[str]:
    """Names the weights that a checkpoint may lack: those of a pretrained encoder, which stay as they started."""
    if not (isinstance(model, PreTrainedModel) and has_pretrained_encoder(model.config)):
        return set()
    return {name for name, _ in model.encoder.named_parameters("encoder")}


@contextmanager
def without_frozen_weights(model: PreTrainedModel) -> Iterator[None]:
    """Makes `save_pretrained` leave out a pretrained encoder's frozen weights, and note where they came from."""
    frozen = {name for name in frozen_encoder_weights(model) if not model.get_parameter(name).requires_grad}
    if not (frozen and (origin := model.config.name_or_path)):
        yield
        return
    noted = {FROZEN_ORIGIN: str(Path(origin).resolve()) if Path(origin).is_dir() else origin}
    with changed(model, _keys_to_ignore_on_save=frozen), changed(model.config, **noted):
        yield


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: str | Path) -> None:
    """Saves a tokenizer alone, as for a CTranslate2 export."""
    tokenizer.save_pretrained(str(folder))
    _add_older_tokenizer_names(Path(folder))


def update_metadata(folder: Path, **changes: Any) -> None:
    """Changes fields of the `ModelMetadata` of a saved model, adapter or export. The file is replaced at once."""
    path = next(filter(Path.is_file, (folder / file for file in (ADAPTER_METADATA, EXPORTED_CONFIG, "config.json"))))
    with _edited(path) as saved:
        holder = saved if path.name == ADAPTER_METADATA else saved["zeroshot"]
        metadata = replace(ModelMetadata.from_dict(holder), **changes)
        holder.clear()
        holder.update(metadata.to_dict())


@contextmanager
def _edited(path: Path) -> Iterator[dict[str, Any]]:
    saved = json.loads(path.read_bytes())
    yield saved
    write_whole(path, json.dumps(saved, indent=2, ensure_ascii=False) + "\n")


def _add_older_tokenizer_names(folder: Path) -> None:
    with _edited(folder / "tokenizer_config.json") as saved:
        if isinstance(saved.get("extra_special_tokens"), list):
            saved["additional_special_tokens"] = saved.pop("extra_special_tokens")
        if saved.get("tokenizer_class") == "TokenizersBackend":
            saved["tokenizer_class"] = "PreTrainedTokenizerFast"


def _drop_absent_code(saved: dict[str, Any], folder: Path) -> None:
    def is_absent(class_path: str) -> bool:
        # `repository--module.Class` names another repository's code.
        return "--" not in class_path and not (folder / f"{class_path.rpartition('.')[0]}.py").is_file()

    if any(is_absent(task["impl"]) for task in saved.get("custom_pipelines", {}).values()):
        for key in PIPELINE_KEYS:
            saved.pop(key, None)
    if any(map(is_absent, saved.get("auto_map", {}).values())):
        del saved["auto_map"]


def _add_older_rope_names(saved: dict[str, Any]) -> None:
    """Repeats `rope_parameters` under the keys of version 4, which would take its defaults without a word."""
    model_type, rope = saved.get("model_type"), saved.get("rope_parameters")
    if model_type not in CAUSAL.model_types or not rope:
        return
    if "full_attention" in rope:
        saved["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    scaling = {**rope, "type": rope["rope_type"]}
    saved["rotary_emb_base" if model_type == "gpt_neox" else "rope_theta"] = scaling.pop("rope_theta")
    if fraction := scaling.pop("partial_rotary_factor", None):
        saved["rotary_pct" if model_type == "gpt_neox" else "partial_rotary_factor"] = fraction
    if rope["rope_type"] != "default":
        # Version 4's Phi-3 refuses any other key.
        kept = ("type", "short_factor", "long_factor") if model_type == "phi3" else scaling
        saved["rope_scaling"] = {key: scaling[key] for key in kept if key in scaling}


def cast_for_saving(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Casts the weights in place. Buffers such as rotary frequencies stay exact, as they are after loading."""
    if dtype == model.dtype:
        return
    for weight in model.parameters():
        weight.data, weight.grad = weight.data.to(dtype), None
    saved = model.state_dict()
    for name, buffer in model.named_buffers():
        # M2M100 adds its fixed positions to the embeddings, so they must be of one type.
        if buffer.is_floating_point() and (name in saved or buffer.ndim == 2):
            buffer.data = buffer.data.to(dtype)
    for config in (model.config, *(getattr(model.config, name) for name in model.config.sub_configs)):
        config.dtype = dtype
