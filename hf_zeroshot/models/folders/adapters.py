"""A PEFT adapter's folder, which opens as its base model with the adapter merged in."""

import json
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open
from transformers import PreTrainedModel

from hf_zeroshot.models.folders.opening import is_hub_id, opening, optional_file, refuse_unfit_weights
from hf_zeroshot.runtime.errors import UsageError, require_extra
from hf_zeroshot.storage.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PICKLED_WEIGHT_FILES, WEIGHT_FILES

_EMBEDDINGS = re.compile(r"\.(embed_tokens|embed_in|shared|wte)(\.base_layer)?\.weight$")


@dataclass(frozen=True)
class Adapter:
    """An adapter's folder or Hub id, and that of the model which it was trained on."""

    name: str
    base: str

    @classmethod
    def find(cls, name: str | Path) -> "Adapter | None":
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
        with opening(self.name), safe_open(path, "pt") as saved:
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
