"""Importing this module puts back `pipeline("translation")`, which transformers 5 removed."""

from functools import cached_property
from os import PathLike
from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, pipelines

from hf_zeroshot.decoding.pipeline_task import TASK_WITH_LANGUAGES, TranslationTask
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

    @cached_property
    def _family(self) -> Family:
        return detect_family(self.model.config, self.tokenizer)


class _TaskAliases(dict[str, str]):
    """Leads every task such as `translation_en_to_de` to `translation`, beside the aliases that it is given."""

    def __contains__(self, task: object) -> bool:
        return super().__contains__(task) or bool(TASK_WITH_LANGUAGES.fullmatch(str(task)))

    def __missing__(self, task: str) -> str:
        if task not in self:
            raise KeyError(task)
        return "translation"


pipelines.PIPELINE_REGISTRY.task_aliases = _TaskAliases(pipelines.PIPELINE_REGISTRY.task_aliases)
pipelines.REMOVED_TASKS.pop("translation", None)
pipelines.PIPELINE_REGISTRY.register_pipeline(
    "translation", TranslationPipeline, pt_model=(AutoModelForSeq2SeqLM, AutoModelForCausalLM), type="text"
)
# Otherwise saving a pipeline would tie its model to this module, through `custom_pipelines`.
del TranslationPipeline._registered_impl
