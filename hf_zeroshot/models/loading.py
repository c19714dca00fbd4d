"""Opening a folder or a Hub id."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer

from hf_zeroshot.errors import UsageError, did_you_mean

# CTranslate2 claims the name config.json in an export.
EXPORTED_CONFIG = "transformers_config.json"


def is_ctranslate2(name: str | Path) -> bool:
    return (Path(name) / EXPORTED_CONFIG).is_file()


@contextmanager
def _opening(name: str | Path) -> Iterator[None]:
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
    except UsageError:
        raise
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UsageError(f"Can't open the model '{name}'. Give a model's folder or its Hub id. ({reason})") from None


def load_config(name: str | Path, changes: dict[str, Any] | None = None) -> Any:
    with _opening(name):
        config = AutoConfig.from_pretrained(str(Path(name) / EXPORTED_CONFIG if is_ctranslate2(name) else name))
    refuse_unknown_fields(config, changes or {})
    config.update(changes or {})
    return config


def refuse_unknown_fields(config: Any, changes: dict[str, Any]) -> None:
    known = config.to_dict()
    for key in changes:
        if key not in known:
            raise UsageError(f"model.config: a {config.model_type} model has no '{key}'.{did_you_mean(key, known)}")


def load_tokenizer(name: str | Path, config: Any) -> Any:
    with _opening(name):
        return AutoTokenizer.from_pretrained(str(name), config=config)


def load_model(name: str | Path, config: Any, dtype: Any = "auto") -> Any:
    if is_ctranslate2(name):
        raise UsageError(f"{name} is a CTranslate2 export, which can only translate. Use the model that it came from.")
    with _opening(name):
        model, report = AutoModelForSeq2SeqLM.from_pretrained(
            str(name), config=config, dtype=dtype, output_loading_info=True
        )
    if any("lora_" in key for key in report["unexpected_keys"]):
        raise UsageError(
            f"{name} is a checkpoint whose LoRA weights are not merged yet. Use the finished run's folder."
        )
    if config.model_type == "marian":
        # Loading unfreezes the sinusoids, which saving then leaves out: what they learnt would be lost.
        for side in (model.get_encoder(), model.get_decoder()):
            side.embed_positions.requires_grad_(False)
    return model


def save_tokenizer(tokenizer: Any, folder: str | Path) -> None:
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
    with _opening(name):
        return Path(name) if Path(name).is_dir() else Path(snapshot_download(str(name)))
