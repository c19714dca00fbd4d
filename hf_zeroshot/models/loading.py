"""Opening a folder or a Hub id."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError
from huggingface_hub.utils import validate_repo_id
from safetensors import SafetensorError, safe_open
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from hf_zeroshot.models.families.tagged import SMALL100_TOKENIZER
from hf_zeroshot.models.files import model_files
from hf_zeroshot.runtime.errors import UsageError, did_you_mean

# CTranslate2 claims the name config.json in an export.
EXPORTED_CONFIG = "transformers_config.json"


def _exported_config(name: str | Path) -> Path | None:
    if Path(name).is_dir():
        return Path(name, EXPORTED_CONFIG) if Path(name, EXPORTED_CONFIG).is_file() else None
    # Whatever is wrong with the id or the connection is reported when the model is opened.
    with suppress(EntryNotFoundError, OSError, ValueError):
        return Path(hf_hub_download(str(name), EXPORTED_CONFIG))
    return None


def is_ctranslate2(name: str | Path) -> bool:
    """Whether this folder or Hub id holds a CTranslate2 export."""
    return _exported_config(name) is not None


@contextmanager
def opening(name: str | Path) -> Iterator[None]:
    """Turns whatever goes wrong while a library reads this model into a `UsageError`."""
    if Path(name).is_dir():
        if not (Path(name) / "config.json").is_file():
            raise UsageError(f"{name} holds no model: it has no config.json. If a run stopped there, train again.")
    else:
        try:
            validate_repo_id(str(name))
        except HFValidationError:
            raise UsageError(f"The model folder {name} does not exist. Check its path.") from None
    try:
        yield
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # each reader of these files has its own errors, and tokenizers raises plain ones
        if "memory" in str(error).lower():
            raise
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        if not Path(name).is_dir():
            raise UsageError(
                f"Can't open the model '{name}'. Give a model's folder or its Hub id. ({reason})"
            ) from None
        for path in model_files(Path(name)):
            _refuse_damaged(path)
        raise UsageError(
            f"Can't open the model '{name}': one of its files is missing, damaged or of another kind. "
            f"Copy or download it again. ({reason})"
        ) from None


def _refuse_damaged(path: Path) -> None:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "pt")
    except (ValueError, OSError, SafetensorError) as error:
        raise UsageError(f"{path} is damaged or cut short. Copy or download it again. ({error})") from None


def load_config(name: str | Path, changes: Mapping[str, object] | None = None) -> PretrainedConfig:
    with opening(name):
        config = AutoConfig.from_pretrained(str(_exported_config(name) or name), trust_remote_code=False)
    refuse_unknown_fields(config, changes or {})
    config.update(changes or {})
    return config


def refuse_unknown_fields(config: PretrainedConfig, changes: Mapping[str, object]) -> None:
    known = config.to_dict()
    for key in changes:
        if key not in known:
            raise UsageError(f"model.config: a {config.model_type} model has no '{key}'.{did_you_mean(key, known)}")


def load_tokenizer(name: str | Path, config: PretrainedConfig) -> PreTrainedTokenizerBase:
    """A checkpoint's own code is never run. Where a stock class stands in for it, `replaces` keeps its name."""
    with opening(name):
        named_class = get_tokenizer_config(str(name)).get("tokenizer_class")
        if named_class == SMALL100_TOKENIZER:
            return transformers.M2M100Tokenizer.from_pretrained(str(name), replaces=named_class)
        tokenizer = AutoTokenizer.from_pretrained(str(name), config=config, trust_remote_code=False)
    # Without its files, transformers makes one with an empty vocabulary.
    files = {"tokenizer.json", *tokenizer.vocab_files_names.values()} - {"tokenizer_config.json"}
    if Path(name).is_dir() and not any(Path(name, file).is_file() for file in files):
        raise UsageError(f"{name} has no tokenizer: none of {', '.join(sorted(files))}. Save the model's one there.")
    return tokenizer


def load_model(name: str | Path, config: PretrainedConfig, dtype: torch.dtype | str = "auto") -> PreTrainedModel:
    if is_ctranslate2(name):
        raise UsageError(f"{name} is a CTranslate2 export, which can only translate. Use the model that it came from.")
    # transformers would go on without it, and decode otherwise.
    if (generation := Path(name, "generation_config.json")).is_file():
        _refuse_damaged(generation)
    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with opening(name):
        model, report = auto_class.from_pretrained(str(name), config=config, dtype=dtype, output_loading_info=True)
    if any("lora_" in key for key in report["unexpected_keys"]):
        raise UsageError(
            f"{name} is a checkpoint whose LoRA weights are not merged yet. Use the finished run's folder."
        )
    for module in model.modules():
        # Loading unfreezes fixed sinusoids, which saving then leaves out: what they learnt would be lost.
        if "Sinusoidal" in type(module).__name__:
            module.requires_grad_(False)
    return model


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: str | Path) -> None:
    """In a form that transformers 4.57 opens too."""
    tokenizer.save_pretrained(str(folder))
    path = Path(folder) / "tokenizer_config.json"
    config = json.loads(path.read_text(encoding="utf-8"))
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    path.write_text(json.dumps(config, indent=2, ensure_ascii=False), encoding="utf-8")


def local_folder(name: str | Path) -> Path:
    """The model's own folder, or a download of its Hub repository."""
    load_config(name)
    with opening(name):
        return Path(name) if Path(name).is_dir() else Path(snapshot_download(str(name)))
