"""Exporting a model, for CTranslate2 or for `pipeline("translation")` without this package."""

from collections.abc import Callable
from itertools import chain, product
from pathlib import Path

import torch
from transformers import PreTrainedModel

from hf_zeroshot.decoding.engines.batching import generate
from hf_zeroshot.decoding.generation_config import resolved_config
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.models.detection import detect_family
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.lineage import with_origin
from hf_zeroshot.models.loading import load_config, load_model, load_tokenizer
from hf_zeroshot.models.saving import save_tokenizer
from hf_zeroshot.runtime.errors import UsageError, is_out_of_memory, require_extra
from hf_zeroshot.shipping.pipeline_export import write_pipeline
from hf_zeroshot.storage.lock import writing_alone
from hf_zeroshot.storage.written_files import PREFIX, WrittenFiles

QUANTIZATIONS = ("int8", "int8_float32", "int8_float16", "int8_bfloat16", "int16", "float16", "bfloat16", "float32")
_TRIAL_TOKENS = 4

Edit = Callable[[PreTrainedModel, Family], Family]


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
        # The writers make their own folder.
        staged.rmdir()
        _convert(name, staged, export_format, quantization, edit)
        try:
            _decode_a_sentence(staged)
        except Exception as error:  # CTranslate2 accepts some models that it then can't run, with any error.
            if is_out_of_memory(error):
                raise
            advice = " Use --format pipeline." * (export_format == "ctranslate2")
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
