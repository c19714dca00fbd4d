"""Finding a model's files in a folder or on the Hub, and saying what is wrong with them."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, HFValidationError
from huggingface_hub.utils import validate_repo_id
from safetensors import SafetensorError, safe_open

from hf_zeroshot.runtime.errors import UsageError, causes, is_out_of_memory
from hf_zeroshot.storage.model_files import ADAPTER_CONFIG, model_files

_MOST_NAMED = 3


def optional_file(name: str | Path, file: str) -> Path | None:
    """Finds a file that a model's folder or Hub repository may have, and downloads it if need be."""
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    # Whatever is wrong with the id or the connection is reported when the model is opened.
    with suppress(EntryNotFoundError, OSError, ValueError):
        return Path(hf_hub_download(str(name), file))
    return None


def is_hub_id(name: str | Path) -> bool:
    """Tells whether a name has the form of a repository's id, and is no path on this machine."""
    try:
        validate_repo_id(str(name))
    except HFValidationError:
        return False
    return not Path(name).exists()


@contextmanager
def opening(name: str | Path) -> Iterator[None]:
    """Turns whatever goes wrong while a library reads this model into a `UsageError`."""
    folder = Path(name)
    if not (folder.is_dir() or is_hub_id(name)):
        raise UsageError(f"The model folder {name} does not exist. Check its path.")
    if folder.is_dir() and not any((folder / file).is_file() for file in ("config.json", ADAPTER_CONFIG)):
        raise UsageError(f"{name} holds no model: it has no config.json. If a run stopped there, train again.")
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # each reader of these files has its own errors, and tokenizers raises plain ones
        if is_out_of_memory(error):
            raise
        for path in model_files(folder):
            refuse_damaged(path)
        raise UsageError(f"Can't open the model '{name}'{_explanation(name, error)}") from None


def _explanation(name: str | Path, error: Exception) -> str:
    reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    if any(isinstance(cause, GatedRepoError) for cause in causes(error)):
        return ": it is gated. Accept its terms on its page on the Hub, and then sign in here with: hf auth login"
    if isinstance(error, ImportError):
        return f": it needs a package that is not installed. ({reason})"
    if Path(name).is_dir():
        return f": one of its files is missing, damaged or of another kind. Copy or download it again. ({reason})"
    return f". Give a model's folder or its Hub id. For a private model, sign in first with: hf auth login ({reason})"


def refuse_damaged(path: Path) -> None:
    """Raises a `UsageError` that names a JSON or safetensors file if it can't be read."""
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "pt")
    except (ValueError, OSError, SafetensorError) as error:
        raise UsageError(f"{path} is damaged or cut short. Copy or download it again. ({error})") from None


def refuse_unfit_weights(
    origin: str | Path,
    advice: str,
    *,
    missing: Collection[str] = (),
    unexpected: Collection[str] = (),
    misshapen: Collection[str] = (),
) -> None:
    """Raises a `UsageError` that names the weights which were not loaded, if there are any.

    Args:
        origin: Where the weights came from.
        advice: A sentence that says what to do.
        missing: The model's weights that were not saved, and so would stay random.
        unexpected: The saved weights that the model has no place for.
        misshapen: Those whose saved shape is not the model's.
    """
    faults = [
        f"{verb} {', '.join(sorted(names)[:_MOST_NAMED])}"
        + (f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else "")
        for verb, names in (("lack", missing), ("have the unknown", unexpected), ("have another shape for", misshapen))
        if names
    ]
    if faults:
        raise UsageError(f"The weights in {origin} do not fit the model: they {', and they '.join(faults)}. {advice}")
