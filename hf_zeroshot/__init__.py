"""Zero-shot translation for Hugging Face models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_zeroshot.decoding.translator import Translator
    from hf_zeroshot.trainer import ZeroShotTrainer
    from hf_zeroshot.training_args import ZeroShotTrainingArguments

__all__ = ["Translator", "ZeroShotTrainer", "ZeroShotTrainingArguments"]

_MODULES = {
    "Translator": "decoding.translator",
    "ZeroShotTrainer": "trainer",
    "ZeroShotTrainingArguments": "training_args",
}


def __getattr__(name: str) -> Any:
    # On demand, so that `--help` does not wait for torch.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
