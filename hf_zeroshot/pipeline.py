"""Importing this module puts back `pipeline("translation")`, which transformers 5 removed."""

from os import PathLike
from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, pipelines

from hf_zeroshot.decoding.pipeline_task import TranslationTask
from hf_zeroshot.decoding.translator import load_glossary
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.models.family import Family

__all__: list[str] = []


class TranslationPipeline(TranslationTask):
    """Adds what an export can't do by itself: opening any checkpoint, and reading a glossary from a file."""

    def _sanitize_parameters(self, **settings: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        if isinstance(settings.get("glossary"), str | PathLike):
            settings["glossary"] = load_glossary(settings["glossary"])
        return super()._sanitize_parameters(**settings)

    def _make_family(self) -> Family:
        return detect_family(self.model.config, self.tokenizer)


pipelines.REMOVED_TASKS.pop("translation", None)
pipelines.PIPELINE_REGISTRY.register_pipeline(
    "translation", TranslationPipeline, pt_model=(AutoModelForSeq2SeqLM, AutoModelForCausalLM), type="text"
)
# Otherwise saving a pipeline would tie its model to this module, through `custom_pipelines`.
del TranslationPipeline._registered_impl
