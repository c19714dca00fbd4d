"""The files that make up a model and its tokenizer."""

from pathlib import Path

MODEL_FILES = (
    *("config.json", "generation_config.json", "model*.safetensors", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "target_vocab.json", "source.spm", "target.spm", "sentencepiece.bpe.model", "spiece.model"),
    *("tokenizer.model", "merges.txt", "chat_template.jinja"),
)
EXPORT_FILES = ("transformers_config.json", "model.bin", "*_vocabulary.json", "vocabulary.json", "zeroshot_*.py")


def model_files(folder: Path) -> list[Path]:
    return sorted(
        {path for pattern in (*MODEL_FILES, *EXPORT_FILES, "pytorch_model*.bin") for path in folder.glob(pattern)}
    )
