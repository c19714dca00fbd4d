"""What a fine-tuned model inherits from the checkpoint that it starts from."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from hf_zeroshot.models.detection import detect_family
from hf_zeroshot.models.families.kinds import make_family
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.folders.adapters import Adapter
from hf_zeroshot.models.folders.opening import is_hub_id, optional_file
from hf_zeroshot.models.loading import load_config
from hf_zeroshot.models.metadata import ModelMetadata

_LICENSE_KEYS = ("license", "license_name", "license_link")


def inherited(family: Family, name: str | Path, checkpoint: Path | None = None) -> Family:
    """Returns the family with the metadata that a new training starts with, and writes that into its config.

    What described the parent's own training is cleared. Its licence and Hub id are kept, so they pass through any
    number of generations.

    Args:
        family: That of the parent.
        name: The parent's folder or Hub id.
        checkpoint: One that this training will load. It keeps the prompt and the language names that it learnt.
    """
    cleared = replace(family.metadata, directions=(), joined=(), formality=(), routes={}, from_scratch=False)
    metadata = with_origin(cleared, name)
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
    terms: dict[str, Any] = {key: _single(card.get(key)) for key in _LICENSE_KEYS} if card.get("license") else {}
    base_model = _hub_id(name) or metadata.base_model or _hub_id(_single(card.get("base_model")) or "")
    return replace(metadata, base_model=base_model, **terms)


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
