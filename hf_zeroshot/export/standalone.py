"""A model folder whose `pipeline("translation")` runs where this package is not installed."""

import ast
import inspect
from importlib import import_module
from pathlib import Path
from typing import Any

from hf_zeroshot.models.family import Family

MODULE = "zeroshot_pipeline"
# The decoding path itself, each module after those it imports. They need only what transformers needs, and torch.
_PARTS = (
    "errors",
    "models.manifest",
    "models.family",
    "models.head",
    "models.padding",
    "decoding.search",
    "decoding.engine",
    "decoding.segments",
    "decoding.text",
    "decoding.pipeline_task",
)


def standalone_source() -> str:
    """Those modules as one file, without their imports of each other."""
    parts = ['"""Translation for this model. Written by hf-zeroshot (MIT licence) from its own decoding code."""']
    for name in _PARTS:
        source = inspect.getsource(import_module(f"hf_zeroshot.{name}"))
        own_imports = [
            range(node.lineno, (node.end_lineno or 0) + 1)
            for node in ast.parse(source).body
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("hf_zeroshot")
        ]
        lines = enumerate(source.split("\n"), 1)
        parts.append("\n".join(line for number, line in lines if not any(number in span for span in own_imports)))
    return "\n\n".join(parts)


def write_pipeline(model: Any, family: Family, folder: Path) -> None:
    model.config.zeroshot_aliases = family.aliases
    model.config.custom_pipelines = {
        "translation": {"impl": f"{MODULE}.TranslationTask", "pt": ["AutoModelForSeq2SeqLM"]}
    }
    model.save_pretrained(folder)
    (folder / f"{MODULE}.py").write_text(standalone_source(), encoding="utf-8")
