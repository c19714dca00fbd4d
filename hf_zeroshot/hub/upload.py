"""What goes to the Hub, and what must not."""

import json
import shlex
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import CommitOperationAdd, HfApi, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from hf_zeroshot.errors import RunError, UsageError
from hf_zeroshot.hub.card import model_card
from hf_zeroshot.models.files import model_files
from hf_zeroshot.models.loading import local_folder
from hf_zeroshot.recipe import dump_recipe, load_recipe

_LOCAL_SETTINGS = ("output_dir", "continue_from", "resume_from_checkpoint", "run_name")


def check_access(repository: str, token: str | None) -> None:
    try:
        validate_repo_id(repository)
    except HFValidationError:
        raise UsageError(f"'{repository}' is not a Hub repository's name. Write one like my-name/my-model.") from None
    if not (token or get_token()):
        raise UsageError("Uploading needs a Hub token with write access. Run `hf auth login`, or set HF_TOKEN.")


def push(
    model: str | Path,
    repository: str,
    private: bool = False,
    token: str | None = None,
    revision: str | None = None,
    message: str | None = None,
) -> str:
    """Uploads the model, its tokenizer, recipe and results, and a card. Returns the repository's address."""
    check_access(repository, token)
    folder = local_folder(model)
    files: dict[str, Path | bytes] = {path.name: path for path in model_files(folder)}
    for name in files.keys() & {"config.json", "tokenizer_config.json", "transformers_config.json"}:
        settings = json.loads((folder / name).read_bytes())
        files[name] = json.dumps({k: v for k, v in settings.items() if not _is_path_setting(k, v)}, indent=2).encode()
    if (folder / "results.json").is_file():
        files["results.json"] = folder / "results.json"
    if (folder / "recipe.yaml").is_file():
        files["recipe.yaml"] = _public_recipe(folder / "recipe.yaml").encode()

    api = HfApi(token=token)
    try:
        address = api.create_repo(repository, private=private or None, exist_ok=True)
        files["README.md"] = model_card(folder, address.repo_id).encode()
        operations = [CommitOperationAdd(name, content) for name, content in sorted(files.items())]
        api.create_commit(address.repo_id, operations, commit_message=message or "Upload the model", revision=revision)
    except Exception as error:  # the client's errors and those of its transport share no base class
        retry = shlex.join(["hf-zeroshot", "push", str(model), repository, *(["--private"] if private else [])])
        raise RunError(f"The upload failed: {error}\nThe model is safe in {model}. To try again: {retry}") from None
    return str(address)


def _is_path_setting(key: str, value: Any) -> bool:
    return key.endswith("name_or_path") or (
        isinstance(value, str) and key.endswith(("_file", "_spm", "vocab")) and PurePath(value).name != value
    )


def _public_recipe(path: Path) -> str:
    recipe = load_recipe(path)
    recipe.training = {key: value for key, value in recipe.training.items() if key not in _LOCAL_SETTINGS}
    keys = _without_local_paths(recipe.model_dump(mode="json"))
    if "://" not in keys["data"]["root"]:
        keys["data"]["root"] = "."
    return dump_recipe(type(recipe).model_validate(keys))


def _without_local_paths(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _without_local_paths(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_local_paths(item, key) for item in value]
    if not isinstance(value, str):
        return value
    if "::" in value and "://" in value:
        return "::".join(map(_without_local_paths, value.split("::")))
    if "://" in value and not value.startswith("file:"):
        # A password or a signed query is as secret as a token.
        address = urlsplit(value)
        return address._replace(netloc=address.netloc.rpartition("@")[2], query="").geturl()
    is_local = PurePath(value).is_absolute() or value.startswith(("~", "./", "../", "file:"))
    return PurePath(value).name if is_local or (key == "name_or_path" and Path(value).exists()) else value
