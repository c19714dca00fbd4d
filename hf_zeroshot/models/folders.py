"""Finds the files of a model or an adapter, in a folder or on the Hub."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import huggingface_hub  # Its client takes 0.2 seconds to import, and comes only when one of its names is used.
from safetensors import SafetensorError, safe_open

from hf_zeroshot.common.errors import UsageError, causes, is_out_of_memory, require_extra
from hf_zeroshot.common.stored import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    EXPORTED_CONFIG,
    PICKLED_WEIGHT_FILES,
    WEIGHT_FILES,
    model_files,
)

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MOST_NAMED = 3


def optional_file(name: str | Path, file: str) -> Path | None:
    """Finds a file that a model's folder or Hub repository may have, and downloads it if need be."""
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    # Whatever is wrong with the id or the connection is reported when the model is opened.
    with suppress(OSError, ValueError):
        return Path(huggingface_hub.hf_hub_download(str(name), file))
    return None


def is_ctranslate2(name: str | Path) -> bool:
    """Tells whether this folder or Hub id holds a CTranslate2 export."""
    return optional_file(name, EXPORTED_CONFIG) is not None


def local_folder(name: str | Path) -> Path:
    """Returns the model's own folder, or downloads its Hub repository."""
    with opening(name):
        return Path(name) if Path(name).is_dir() else Path(huggingface_hub.snapshot_download(str(name)))


def is_hub_id(name: str | Path) -> bool:
    """Tells whether a name has the form of a repository's id, and is no path on this machine."""
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(str(name))
    except ValueError:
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
    if any(type(cause).__name__ == "GatedRepoError" for cause in causes(error)):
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
            safe_open(path, "np")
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


_EMBEDDINGS = re.compile(r"\.(embed_tokens|embed_in|shared|wte)(\.base_layer)?\.weight$")


@dataclass(frozen=True)
class Adapter:
    """An adapter's folder or Hub id, and that of the model which it was trained on."""

    name: str
    base: str

    @classmethod
    def find(cls, name: str | Path) -> Adapter | None:
        """Returns the adapter of this name, or None if the name is a whole model's."""
        path = optional_file(name, ADAPTER_CONFIG)
        if path is None or any(any(Path(name).glob(pattern)) for pattern in (*WEIGHT_FILES, *PICKLED_WEIGHT_FILES)):
            return None
        with opening(name):
            base = json.loads(path.read_bytes()).get("base_model_name_or_path") or ""
        is_folder = base and Path(base).is_dir() and Path(base).resolve() != Path(name).resolve()
        if not (is_folder or (is_hub_id(base) and base != str(name))):
            problem = f"its base model '{base}' is not there" if base else "it does not say what its base model is"
            raise UsageError(
                f"{name} is a PEFT adapter, and {problem}. "
                f"Put that model's folder or Hub id under base_model_name_or_path in {ADAPTER_CONFIG}."
            )
        return cls(str(name), base)

    @property
    def vocabulary_size(self) -> int | None:
        """The rows of the embeddings, if the adapter holds them. PEFT saves them when the vocabulary has grown."""
        if (path := optional_file(self.name, ADAPTER_WEIGHTS)) is None:
            return None
        with opening(self.name), safe_open(path, "np") as saved:
            return next((saved.get_slice(key).get_shape()[0] for key in filter(_EMBEDDINGS.search, saved.keys())), None)

    def merged_into(self, model: PreTrainedModel) -> PreTrainedModel:
        """Adds the adapter to the weights of its base model, which stays a stock model."""
        require_extra("peft", "An adapter's folder")
        from peft import PeftConfig, PeftModel

        with opening(self.name):
            config = PeftConfig.from_pretrained(self.name)
            if config.is_prompt_learning:
                raise UsageError(
                    f"{self.name} holds a learnt prompt ({config.peft_type.value}), which can't be merged into its "
                    "model. Use a LoRA adapter, or call generate on the PeftModel."
                )
            adapted = PeftModel(model, config)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                report = adapted.load_adapter(self.name, adapted.active_adapter, torch_device="cpu")
        advice = f"Check that the adapter was trained on {self.base}."
        refuse_unfit_weights(self.name, advice, missing=report.missing_keys, unexpected=report.unexpected_keys)
        merged = adapted.merge_and_unload().requires_grad_(True)
        vars(merged).pop("peft_config", None)
        return merged
