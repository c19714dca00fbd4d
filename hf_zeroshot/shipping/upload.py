"""What goes to the Hub, and what must not."""

import json
import re
import shlex
from collections import Counter
from pathlib import Path, PurePath
from typing import cast
from urllib.parse import urlsplit

from huggingface_hub import CommitOperationAdd, HfApi, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from hf_zeroshot.models.files import model_files
from hf_zeroshot.models.loading import local_folder
from hf_zeroshot.recipe import dump_recipe, load_recipe
from hf_zeroshot.runtime.errors import RunError, UsageError
from hf_zeroshot.shipping.card import model_card
from hf_zeroshot.storage import released
from hf_zeroshot.storage.written_files import WrittenFiles, files_in

_LOCAL_SETTINGS = ("output_dir", "continue_from", "resume_from_checkpoint", "run_name")
_NAME_IN_CODE = re.compile(r'(from_pretrained\(|Translator\(|model=)"([^"\n]+)"')


def check_access(repository: str, token: str | None) -> None:
    """Refuses a name that the Hub would, and the lack of a token, without asking the Hub."""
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
    """Uploads the model, its tokenizer, recipe and results, and its card. Returns the repository's address.

    Args:
        model: A model's folder or Hub id.
        repository: Such as `my-name/my-model`.
        private: Make a new repository private.
        token: By default, that of `hf auth login` or `HF_TOKEN`.
        revision: The branch to commit to.
        message: The commit's message.

    Example:
        >>> push("runs/mine", "my-name/my-model", private=True)
    """
    check_access(repository, token)
    folder = local_folder(model)
    spare_weights = {*files_in(folder, "model*.safetensors")} - {*files_in(folder, *released.WEIGHT_FILES)}
    files: dict[str, Path | bytes] = {path.name: path for path in model_files(folder) if path.name not in spare_weights}
    users_card = _users_card(folder)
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
        card = _renamed(users_card, address.repo_id) if users_card else model_card(folder, address.repo_id)
        files["README.md"] = card.encode()
        operations = [CommitOperationAdd(name, content) for name, content in sorted(files.items())]
        api.create_commit(address.repo_id, operations, commit_message=message or "Upload the model", revision=revision)
    except Exception as error:  # the client's errors and those of its transport share no base class
        retry = shlex.join(["hf-zeroshot", "push", str(model), repository, *(["--private"] if private else [])])
        raise RunError(f"The upload failed: {error}\nThe model is safe in {model}. To try again: {retry}") from None
    return str(address)


def _users_card(folder: Path) -> str | None:
    """The folder's README.md, unless it is just as we wrote it."""
    path = folder / "README.md"
    if not path.is_file() or WrittenFiles(folder, "run").matches(path.name):
        return None
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _renamed(card: str, repository: str) -> str:
    """Our title and examples name the run's folder, which means nothing on the Hub."""
    names = Counter(name for _, name in _NAME_IN_CODE.findall(card))
    if not names or "hf_zeroshot" not in card:
        return card
    old = names.most_common(1)[0][0]
    card = _NAME_IN_CODE.sub(lambda call: f'{call[1]}"{repository}"' if call[2] == old else call[0], card)
    card = card.replace(f"\n- name: {old.rpartition('/')[2]}\n", f"\n- name: {repository.rpartition('/')[2]}\n", 1)
    return card.replace(f"\n# {old}\n", f"\n# {repository}\n", 1)


def _is_path_setting(key: str, value: object) -> bool:
    return key.endswith("name_or_path") or (
        isinstance(value, str) and key.endswith(("_file", "_spm", "vocab")) and PurePath(value).name != value
    )


def _public_recipe(path: Path) -> str:
    recipe = load_recipe(path)
    recipe.training = {key: value for key, value in recipe.training.items() if key not in _LOCAL_SETTINGS}
    keys = cast(dict[str, dict[str, str]], _without_local_paths(recipe.model_dump(mode="json")))
    if "://" not in keys["data"]["root"]:
        keys["data"]["root"] = "."
    return dump_recipe(type(recipe).model_validate(keys))


def _without_local_paths(value: object, key: str = "") -> object:
    if isinstance(value, dict):
        return {name: _without_local_paths(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_local_paths(item, key) for item in value]
    if not isinstance(value, str):
        return value
    if "::" in value and "://" in value:
        return "::".join(str(_without_local_paths(part)) for part in value.split("::"))
    if "://" in value and not value.startswith("file:"):
        # A password or a signed query is as secret as a token.
        address = urlsplit(value)
        return address._replace(netloc=address.netloc.rpartition("@")[2], query="").geturl()
    is_local = PurePath(value).is_absolute() or value.startswith(("~", "./", "../", "file:"))
    return PurePath(value).name if is_local or (key in ("name_or_path", "teacher") and Path(value).exists()) else value
