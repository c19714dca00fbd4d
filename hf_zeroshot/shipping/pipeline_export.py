"""Writes a model folder whose `pipeline("translation")` runs where this package is not installed."""

import ast
import inspect
from base64 import b64encode
from collections.abc import Iterable
from importlib import import_module, metadata
from pathlib import Path

from transformers import PreTrainedModel

from hf_zeroshot.models.family import Family
from hf_zeroshot.models.saving import save_model
from hf_zeroshot.text import language_data
from hf_zeroshot.text.identification import can_identify

_ENTRY = "hf_zeroshot.decoding.pipeline_task"
_ENTRY_FILE = "zeroshot_pipeline"
_LANGUAGE_DATA = '''\
"""Holds what hf-zeroshot looked up about this model's languages when it wrote this export.

The names of units are from Unicode's CLDR, under the Unicode licence. `_NGRAM_MODEL` is py3langid's model file,
which holds only arrays of numbers and language codes. Its licence follows.
"""

{licence}

from base64 import b64decode


def ngram_model():
    return b64decode(_NGRAM_MODEL)


def plain_code(language):
    key = language.strip().lower().replace("-", "_")
    return _CODES.get(key) or _CODES.get(key.partition("_")[0], key.partition("_")[0])


def unit_names(code):
    return _UNITS.get(code, {{}})


def magnitude_names(code):
    return _MAGNITUDES.get(code, {{}})


def letters_of(code):
    return _LETTERS.get(code, "")


_CODES = {codes!r}
_LETTERS = {letters!r}
_UNITS = {units!r}
_MAGNITUDES = {magnitudes!r}
_NGRAM_MODEL = {model!r}
'''


def write_pipeline(model: PreTrainedModel, family: Family, folder: Path) -> None:
    """Saves a model and its tokenizer with the code of its pipeline, and with tables about its languages."""
    model.config.zeroshot_aliases = family.languages.aliases
    model.config.custom_pipelines = {
        "translation": {"impl": f"{_ENTRY_FILE}.TranslationTask", "pt": [family.auto_class]}
    }
    folder.mkdir(parents=True, exist_ok=True)
    sources = {**pipeline_sources(), _file_name(language_data.__name__): _language_data_source(family)}
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(source, encoding="utf-8")
    # Last, since it drops `custom_pipelines` where the code is absent.
    save_model(model, family.tokenizer, folder)


def pipeline_sources() -> dict[str, str]:
    """Gives the pipeline's module and those that it imports, by file name, rewritten to import each other as siblings.

    Transformers follows such imports when it fetches a model's code. `language_data` is left out, as it needs
    libraries that the export must do without.
    """
    sources: dict[str, str] = {}
    pending = [_ENTRY]
    while pending:
        module = pending.pop()
        if _file_name(module) in sources or module == language_data.__name__:
            continue
        source = inspect.getsource(import_module(module))
        lines = source.split("\n")
        for node in ast.parse(source).body:
            if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("hf_zeroshot"):
                lines[node.lineno - 1] = lines[node.lineno - 1].replace(node.module, f".{_file_name(node.module)}", 1)
                pending.append(node.module)
        sources[_file_name(module)] = "\n".join(["# Copied from hf-zeroshot, under the MIT licence.", *lines])
    return sources


def _file_name(module: str) -> str:
    return _ENTRY_FILE if module == _ENTRY else module.removeprefix("hf_").replace(".", "_")


def _language_data_source(family: Family) -> str:
    codes = {spelling: language_data.plain_code(spelling) for spelling in family.languages.aliases}
    languages = sorted({"en", *_likely_languages(family, codes.values())})
    licence = metadata.distribution("py3langid").read_text("licenses/LICENSE") or "BSD 3-Clause"
    return _LANGUAGE_DATA.format(
        licence="\n".join(f"# {line}".rstrip() for line in licence.splitlines()),
        codes={spelling: code for spelling, code in codes.items() if code != spelling},
        letters={code: language_data.letters_of(code) for code in languages},
        units={code: language_data.unit_names(code) for code in languages},
        magnitudes={code: language_data.magnitude_names(code) for code in languages},
        model=b64encode(language_data.ngram_model()).decode(),
    )


def _likely_languages(family: Family, codes: Iterable[str]) -> Iterable[str]:
    """Gives the languages that the model is known to have learnt or, for a stock language model, the common ones."""
    return map(language_data.plain_code, family.known_languages or filter(can_identify, set(codes)))
