"""TEMPORARY: moved to storage/model_files.py."""

from hf_zeroshot.storage.model_files import EXPORT_FILES, MODEL_FILES, model_files  # noqa: F401
