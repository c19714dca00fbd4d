"""Importing this module puts back `pipeline("translation")`, which transformers 5 removed."""

from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, pipelines

from hf_zeroshot.decoding.pipeline_task import TranslationTask
from hf_zeroshot.models.detection import detect_family
from hf_zeroshot.models.family import Family

__all__: list[str] = []


class TranslationPipeline(TranslationTask):
    def _make_family(self) -> Family:
        return detect_family(self.model.config, self.tokenizer)


pipelines.REMOVED_TASKS.pop("translation", None)
pipelines.PIPELINE_REGISTRY.register_pipeline(
    "translation", TranslationPipeline, pt_model=(AutoModelForSeq2SeqLM, AutoModelForCausalLM), type="text"
)
# Otherwise saving a pipeline would tie its model to this module, through `custom_pipelines`.
del TranslationPipeline._registered_impl
