"""The names of the files that make up a model, as patterns for `Path.glob` and `fnmatch`."""

from pathlib import Path

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# With a config.json beside it, transformers would take an adapter for a whole model.
ADAPTER_METADATA = "zeroshot_metadata.json"
# CTranslate2 claims the name config.json in an export.
EXPORTED_CONFIG = "transformers_config.json"

WEIGHT_FILES = ("model.safetensors", "model-[0-9]*-of-[0-9]*.safetensors", "model.safetensors.index.json")
PICKLED_WEIGHT_FILES = ("pytorch_model.bin", "pytorch_model-[0-9]*-of-[0-9]*.bin", "pytorch_model.bin.index.json")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("vocab.json", "target_vocab.json", "merges.txt"),
    *("source.spm", "target.spm", "sentencepiece.bpe.model", "spiece.model", "tokenizer.model"),
)
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
# All that saving a model or an adapter may write.
MODEL_FILES = (
    *("config.json", "generation_config.json", *WEIGHT_FILES, *TOKENIZER_FILES, *PROCESSOR_FILES),
    *(ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADAPTER_METADATA),
)
EXPORT_FILES = (
    *(EXPORTED_CONFIG, "model.bin", "zeroshot_*.py"),
    *(f"{side}vocabulary.json" for side in ("", "shared_", "source_", "target_")),
)


def model_files(folder: Path) -> list[Path]:
    """Lists the files of the model, adapter or export in a folder, and nothing else that lies there."""
    patterns = (*MODEL_FILES, *EXPORT_FILES, *PICKLED_WEIGHT_FILES)
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})
