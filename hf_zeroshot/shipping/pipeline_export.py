"""A model folder whose `pipeline("translation")` runs where this package is not installed."""

import ast
import inspect
from importlib import import_module
from pathlib import Path

from transformers import PreTrainedModel

from hf_zeroshot.models.family import Family

MODULE = "zeroshot_pipeline"
_ENTRY = "hf_zeroshot.decoding.pipeline_task"


def standalone_source() -> str:
    """The pipeline's module and all of ours that it imports, as one file, each after those that it needs."""
    parts: dict[str, str] = {}

    def add(module: str) -> None:
        source = inspect.getsource(import_module(module))
        import_lines: set[int] = set()
        for node in ast.parse(source).body:
            if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("hf_zeroshot"):
                import_lines.update(range(node.lineno, (node.end_lineno or 0) + 1))
                if node.module not in parts:
                    add(node.module)
        lines = enumerate(source.split("\n"), 1)
        parts[module] = "\n".join(line for number, line in lines if number not in import_lines)

    add(_ENTRY)
    title = '"""Translation for this model. Written by hf-zeroshot (MIT licence) from its own decoding code."""'
    return "\n\n".join([title, *parts.values()])


def write_pipeline(model: PreTrainedModel, family: Family, folder: Path) -> None:
    """Saves the model, with the code of its pipeline and the spellings of its languages.

    Example:
        >>> write_pipeline(model, detect_family(model.config, tokenizer), Path("export"))
    """
    model.config.zeroshot_aliases = family.aliases
    model.config.custom_pipelines = {"translation": {"impl": f"{MODULE}.TranslationTask", "pt": [family.auto_class]}}
    model.save_pretrained(folder)
    (folder / f"{MODULE}.py").write_text(standalone_source(), encoding="utf-8")
