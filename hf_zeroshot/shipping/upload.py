"""Uploading a model to the Hub."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from hf_zeroshot.evaluation.results_file import RESULTS_FILE
from hf_zeroshot.evaluation.system_digest import stored_recipe
from hf_zeroshot.models.loading import local_folder
from hf_zeroshot.runtime.errors import RunError, UsageError
from hf_zeroshot.shipping.card import CardFields, card_to_upload
from hf_zeroshot.shipping.public_files import public_files
from hf_zeroshot.storage.model_files import EXPORT_FILES, MODEL_FILES, PICKLED_WEIGHT_FILES
from hf_zeroshot.storage.run_files import CARD, RECIPE_FILE

logger = logging.getLogger(__name__)

# Left from an earlier upload, these would be loaded in place of the new model, or would describe the old one.
_OUR_FILES = (*MODEL_FILES, *EXPORT_FILES, *PICKLED_WEIGHT_FILES, RESULTS_FILE, RECIPE_FILE)


def check_access(repository: str, token: str | None, private: bool = False) -> None:
    """Refuses, before any long work, a bad name, a missing token, and a public repository where privacy is asked."""
    try:
        validate_repo_id(repository)
    except HFValidationError:
        raise UsageError(f"'{repository}' is not a Hub repository's name. Write one like my-name/my-model.") from None
    if not (token or get_token()):
        raise UsageError("Uploading needs a Hub token with write access. Run `hf auth login`, or set HF_TOKEN.")
    is_public = False
    if private and "/" in repository:
        # The repository may not exist yet, or the Hub may be out of reach. `push` asks again before it sends a file.
        with suppress(Exception):
            is_public = not HfApi(token=token).model_info(repository).private
    if is_public:
        raise _public_error(repository)


def _public_error(repository: str) -> UsageError:
    return UsageError(
        f"You asked for a private upload, but {repository} exists and is public, so nothing was uploaded. "
        "Make it private in its settings on the Hub, or choose another name."
    )


def push(
    model: str | Path,
    repository: str,
    private: bool | None = None,
    token: str | None = None,
    revision: str | None = None,
    message: str | None = None,
    **card: str | list[str] | None,
) -> CommitInfo:
    """Uploads a model with its tokenizer, recipe, results and card in one commit, and says who can see it.

    Everything is prepared before the repository is created. The commit also deletes the model's files that an earlier
    upload left and that this one lacks.

    Args:
        model: A model's or an adapter's folder, or a Hub id.
        repository: Such as `my-name/my-model`.
        private: Creates the repository as private, and refuses one that is public. By default, the recipe's
            `training.hub_private_repo`.
        token: By default, that of `hf auth login` or `HF_TOKEN`.
        revision: The branch to commit to, which is created if need be.
        message: The commit's message.
        **card: The arguments of `Trainer.create_model_card`, such as `license`.

    Returns:
        The commit.
    """
    fields = CardFields.of(card)
    check_access(repository, token)
    folder = local_folder(model)
    if private is None:
        recipe = stored_recipe(folder)
        private = bool(recipe and recipe.training.get("hub_private_repo"))
    files = public_files(folder) | {CARD: card_to_upload(folder, repository, fields).encode()}

    api = HfApi(token=token)
    options = ["--private"] * private
    for option, value in (("--revision", revision), ("--license", fields.license)):
        options += [option, value] if value else []
    with _reporting_failure(model, ["hf-zeroshot", "push", str(model), repository, *options]):
        address = api.create_repo(repository, private=private or None, exist_ok=True)
        found = api.model_info(address.repo_id)
        if private and not found.private:
            raise _public_error(address.repo_id)
        if address.repo_id != repository:
            files[CARD] = card_to_upload(folder, address.repo_id, fields).encode()
        branch = f", on the branch {revision}" if revision else ""
        logger.info(f"Uploading to {address}{branch}. The repository is {'private' if found.private else 'public'}.")
        if revision not in (None, "main"):
            if not revision.startswith("refs/"):
                api.create_branch(address.repo_id, branch=revision, exist_ok=True)
            found = api.model_info(address.repo_id, revision=revision)
        stale = [file.rfilename for file in found.siblings or () if file.rfilename not in files]
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, content) for name, content in sorted(files.items())),
            *(CommitOperationDelete(name) for name in stale if _is_ours(name)),
        ]
        return api.create_commit(
            address.repo_id, operations, commit_message=message or "Upload the model", revision=revision
        )


def _is_ours(name: str) -> bool:
    return "/" not in name and any(fnmatchcase(name, pattern) for pattern in _OUR_FILES)


@contextmanager
def _reporting_failure(model: str | Path, retry: list[str]) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # The client's errors and those of its transport share no base class.
        raise RunError(
            f"The upload failed: {error}\nThe model is safe in {model}. To try again: {shlex.join(retry)}"
        ) from None
