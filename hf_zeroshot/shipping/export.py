"""Exports a model, for CTranslate2 or for `pipeline("translation")` without this package."""

import ast
import inspect
from base64 import b64encode
from collections.abc import Callable
from importlib import import_module, metadata
from itertools import chain, product
from pathlib import Path

import torch
from transformers import PreTrainedModel

from hf_zeroshot.common.errors import UsageError, is_out_of_memory, require_extra
from hf_zeroshot.common.files import PREFIX, WrittenFiles, writing_alone
from hf_zeroshot.decoding.batching import generate
from hf_zeroshot.decoding.exported import describe_export
from hf_zeroshot.decoding.hypotheses import resolved_config
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.loading import load_config, load_model, load_tokenizer, with_origin
from hf_zeroshot.models.saving import save_model, save_tokenizer
from hf_zeroshot.text import language_data
from hf_zeroshot.text.identification import can_identify

QUANTIZATIONS = ("int8", "int8_float32", "int8_float16", "int8_bfloat16", "int16", "float16", "bfloat16", "float32")
_TRIAL_TOKENS = 4

Edit = Callable[[PreTrainedModel, Family], Family]

_ENTRY = "hf_zeroshot.decoding.pipeline_task"
_ENTRY_FILE = "zeroshot_pipeline"
_LANGUAGE_DATA = '''\
"""Holds what hf-zeroshot looked up about this model's languages when it wrote this export.

The names of units are from Unicode's CLDR, under the Unicode licence. `_NGRAM_MODEL` is py3langid's model file,
which holds only arrays of numbers and language codes. Its licence follows.
"""

{licence}

import io
import lzma
from base64 import b64decode

import numpy as np


def ngram_arrays():
    return np.load(io.BytesIO(lzma.decompress(b64decode(_NGRAM_MODEL))))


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
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("hf_zeroshot"):
                lines[node.lineno - 1] = lines[node.lineno - 1].replace(node.module, f".{_file_name(node.module)}", 1)
                pending.append(node.module)
        sources[_file_name(module)] = "\n".join(["# Copied from hf-zeroshot, under the MIT licence.", *lines])
    return sources


def _file_name(module: str) -> str:
    return _ENTRY_FILE if module == _ENTRY else module.removeprefix("hf_").replace(".", "_")


def _language_data_source(family: Family) -> str:
    codes = {spelling: language_data.plain_code(spelling) for spelling in family.languages.aliases}
    # A stock language model lists none, and gets the tables of the common languages.
    known = family.known_languages or filter(can_identify, set(codes.values()))
    languages = sorted({"en", *map(language_data.plain_code, known)})
    licence = metadata.distribution("py3langid").read_text("licenses/LICENSE") or "BSD 3-Clause"
    return _LANGUAGE_DATA.format(
        licence="\n".join(f"# {line}".rstrip() for line in licence.splitlines()),
        codes={spelling: code for spelling, code in codes.items() if code != spelling},
        letters={code: language_data.letters_of(code) for code in languages},
        units={code: language_data.unit_names(code) for code in languages},
        magnitudes={code: language_data.magnitude_names(code) for code in languages},
        model=b64encode(language_data.ngram_model()).decode(),
    )


def export_model(
    name: str, folder: Path, export_format: str, quantization: str | None = None, edit: Edit | None = None
) -> None:
    """Converts a model, and keeps the result only once it has decoded a sentence.

    Args:
        name: A model's folder or Hub id.
        folder: A new or empty folder. If the export fails, it is left as it was.
        export_format: `ctranslate2` or `pipeline`.
        quantization: For `ctranslate2`, one of `QUANTIZATIONS`.
        edit: Changes the model in place first, as trimming its vocabulary does, and returns its new family.
    """
    if folder.exists() and (not folder.is_dir() or any(PREFIX not in path.name for path in folder.iterdir())):
        raise UsageError(f"{folder} already holds something. Name a new or empty folder.")
    if quantization and (export_format != "ctranslate2" or quantization not in QUANTIZATIONS):
        raise UsageError(f"--quantization goes with --format ctranslate2, and is one of: {', '.join(QUANTIZATIONS)}.")
    if export_format == "ctranslate2":
        require_extra("ctranslate2", "--format ctranslate2")
    with writing_alone(folder, "DIR"), WrittenFiles(folder, "export").staging() as staged:
        _convert(name, staged, export_format, quantization, edit)
        try:
            _decode_a_sentence(staged)
        except Exception as error:  # CTranslate2 accepts some models that it then can't run, with any error.
            if is_out_of_memory(error):
                raise
            advice = " Use --format pipeline." if export_format == "ctranslate2" else ""
            raise UsageError(f"The export of {name} can't decode, so it was not kept ({error}).{advice}") from None


def _convert(name: str, folder: Path, export_format: str, quantization: str | None, edit: Edit | None) -> None:
    config = load_config(name)
    model = load_model(name, config, torch.float32 if export_format == "ctranslate2" else "auto")
    family = detect_family(model.config, load_tokenizer(name, config))
    if edit:
        family = edit(model, family)
    # An export has no card, so its metadata has to carry the licence.
    with_origin(family.metadata, name).write(model.config)
    if export_format == "ctranslate2":
        from hf_zeroshot.shipping.ctranslate2_conversion import write_ctranslate2

        write_ctranslate2(model, family, folder, quantization)
        save_tokenizer(family.tokenizer, folder)
        describe_export(folder)
    else:
        write_pipeline(model, family, folder)


def _decode_a_sentence(folder: Path) -> None:
    engine = open_engine(folder, "cpu")
    family, languages = engine.family, engine.family.languages
    codes = ["en", *languages.aliases]
    possible = product(filter(languages.can_read, codes), filter(languages.can_write, codes))
    source, target = next(chain(family.metadata.directions, possible))
    config = resolved_config(engine.generation_config, family, {"num_beams": 1, "max_new_tokens": _TRIAL_TOKENS})
    generate(engine, family.text_tokenizer.sentences(["This is a test."], source), target, config)
