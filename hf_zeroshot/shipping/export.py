"""Ways out for a model that need less than this package."""

from pathlib import Path

import torch

from hf_zeroshot.models.detection import detect_family
from hf_zeroshot.models.loading import load_config, load_model, load_tokenizer, save_tokenizer
from hf_zeroshot.runtime.errors import UsageError, require_extra
from hf_zeroshot.shipping.pipeline_export import write_pipeline
from hf_zeroshot.storage.lock import writing_alone
from hf_zeroshot.storage.written_files import PREFIX, WrittenFiles

__all__ = ["export_model"]

QUANTIZATIONS = ("int8", "int8_float32", "int8_float16", "int8_bfloat16", "int16", "float16", "bfloat16", "float32")


def export_model(name: str, folder: Path, export_format: str, quantization: str | None = None) -> None:
    """Converts a model. If that fails, the folder is left as it was.

    Args:
        name: A model's folder or Hub id.
        folder: A new or empty folder.
        export_format: `ctranslate2` or `pipeline`.
        quantization: For `ctranslate2`, one of `QUANTIZATIONS`.

    Example:
        >>> export_model("runs/mine", Path("mine-int8"), "ctranslate2", "int8")
    """
    if folder.exists() and (not folder.is_dir() or any(PREFIX not in path.name for path in folder.iterdir())):
        raise UsageError(f"{folder} already holds something. Name a new or empty folder.")
    if quantization and (export_format != "ctranslate2" or quantization not in QUANTIZATIONS):
        raise UsageError(f"--quantization goes with --format ctranslate2, and is one of: {', '.join(QUANTIZATIONS)}.")
    if export_format == "ctranslate2":
        require_extra("ctranslate2", "--format ctranslate2")
    with writing_alone(folder, "DIR"):
        config = load_config(name)
        tokenizer = load_tokenizer(name, config)
        model = load_model(name, config, torch.float32 if export_format == "ctranslate2" else "auto")
        family = detect_family(model.config, tokenizer)
        family.metadata.write(model.config)
        with WrittenFiles(folder, "export").staging() as staged:
            # The writers make their own folder.
            staged.rmdir()
            if export_format == "ctranslate2":
                from hf_zeroshot.shipping.ctranslate2_conversion import write_ctranslate2

                write_ctranslate2(model, family, staged, quantization)
            else:
                write_pipeline(model, family, staged)
            save_tokenizer(tokenizer, staged)
