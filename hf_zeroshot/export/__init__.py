"""Ways out for a model that need less than this package."""

import shutil
import tempfile
from pathlib import Path

import torch

from hf_zeroshot.errors import UsageError, require_extra
from hf_zeroshot.export.standalone import write_pipeline
from hf_zeroshot.models.detection import detect_family
from hf_zeroshot.models.loading import load_config, load_model, load_tokenizer, save_tokenizer

__all__ = ["export_model"]

QUANTIZATIONS = ("int8", "int8_float32", "int8_float16", "int8_bfloat16", "int16", "float16", "bfloat16", "float32")


def export_model(name: str, folder: Path, export_format: str, quantization: str | None = None) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} already holds something. Name a new or empty folder.")
    if quantization and (export_format != "ctranslate2" or quantization not in QUANTIZATIONS):
        raise UsageError(f"--quantization goes with --format ctranslate2, and is one of: {', '.join(QUANTIZATIONS)}.")
    if export_format == "ctranslate2":
        require_extra("ctranslate2", "--format ctranslate2")
    config = load_config(name)
    tokenizer = load_tokenizer(name, config)
    model = load_model(name, config, torch.float32 if export_format == "ctranslate2" else "auto")
    family = detect_family(model.config, tokenizer)
    family.manifest.write(model.config)

    folder.resolve().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.resolve().parent) as scratch:
        staged = Path(scratch, "export")
        if export_format == "ctranslate2":
            from hf_zeroshot.export.ctranslate2_format import write_ctranslate2

            write_ctranslate2(model, family, staged, quantization)
        else:
            write_pipeline(model, family, staged)
        save_tokenizer(tokenizer, staged)
        folder.mkdir(exist_ok=True)
        for path in staged.iterdir():
            shutil.move(path, folder / path.name)
