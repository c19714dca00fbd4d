"""What a fine-tuned model inherits from the checkpoint that it starts from."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import hf_hub_download, metadata_load
from huggingface_hub.errors import EntryNotFoundError, HFValidationError
from huggingface_hub.utils import validate_repo_id
from transformers import AutoConfig

from hf_zeroshot.models.families.kinds import make_family
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.metadata import ModelMetadata

_LICENSE_KEYS = ("license", "license_name", "license_link")


def inherited(family: Family, name: str | Path, checkpoint: Path | None = None) -> Family:
    """Returns the family with the metadata that a new training starts with, and writes that into its config.

    What described the parent's own training is cleared. Its licence and Hub id are kept, from its card if it has one,
    so they pass through any number of generations.

    Args:
        family: That of the parent.
        name: The parent's folder or Hub id.
        checkpoint: One that this training will load. It keeps the prompt that it was trained with.
    """
    card, parent = _card(name), family.metadata
    terms = {key: _single(card.get(key)) for key in _LICENSE_KEYS} if card.get("license") else {}
    metadata = replace(
        parent,
        directions=(),
        joined=(),
        formality=(),
        routes={},
        from_scratch=False,
        base_model=_hub_id(name) or parent.base_model or _hub_id(_single(card.get("base_model")) or ""),
        **terms,
    )
    if checkpoint and (saved := ModelMetadata.read(AutoConfig.from_pretrained(checkpoint))) and saved.prompt:
        metadata = replace(metadata, prompt=saved.prompt, chat=saved.chat)
    metadata.write(family.config)
    return make_family(family.config, family.tokenizer, metadata, family.languages.aliases)


def _hub_id(name: str | Path) -> str | None:
    """Returns the repository that a name or a folder of the Hub's cache stands for. Any other path stays private."""
    if (path := Path(name)).exists():
        repository = path.absolute().parent.parent.name
        is_cached = path.absolute().parent.name == "snapshots" and repository.startswith("models--")
        return repository.removeprefix("models--").replace("--", "/") if is_cached else None
    with suppress(HFValidationError):
        validate_repo_id(str(name))
        return str(name)
    return None


def _card(name: str | Path) -> Mapping[str, Any]:
    """Reads the front matter of a model's card. A card that is missing or not valid says nothing."""
    with suppress(EntryNotFoundError, OSError, ValueError, yaml.YAMLError):
        path = Path(name, "README.md") if Path(name).is_dir() else hf_hub_download(str(name), "README.md")
        return metadata_load(path) or {}
    return {}


def _single(value: object) -> str | None:
    """Takes the first of a card's values, which may be a list."""
    first = value[0] if isinstance(value, list) and value else value
    return first if isinstance(first, str) else None
