"""The class behind `pipeline("translation")`, here and in a pipeline export."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from transformers import Pipeline

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.decoding.text_translator import FaultSummary, TextTranslator, Translation
from hf_zeroshot.models.family import Family, make_family
from hf_zeroshot.models.metadata import ModelMetadata

# The pipeline of transformers 4 took these. Nothing is cut here, and spacing is the tokenizer's.
_WITHOUT_EFFECT = ("truncation", "clean_up_tokenization_spaces", "return_text", "num_workers")
TASK_WITH_LANGUAGES = re.compile(r"translation_(.+?)_to_(.+)")


class TranslationTask(Pipeline):
    """Translates a string or a list of them, and returns `[{"translation_text": …}]` with one item for each.

    It takes the options of `Translator.translate`. With `return_checks=True`, each item also has `faults` and
    `confidence`, and nothing is logged.
    """

    _load_tokenizer = True
    _load_processor = _load_image_processor = _load_video_processor = _load_feature_extractor = False

    @cached_property
    def _family(self) -> Family:
        """Makes the family from an export's config, which has the spellings of its languages worked out already."""
        config = self.model.config
        metadata = ModelMetadata.read(config)
        assert metadata is not None
        return make_family(config, self.tokenizer, metadata, config.zeroshot_aliases)

    @cached_property
    def _translator(self) -> TextTranslator:
        return TextTranslator(ModelEngine(self.model, self._family), warns=True)

    def _sanitize_parameters(self, **settings: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        settings = {**settings.pop("generate_kwargs", {}), **settings}
        return {}, {key: value for key, value in settings.items() if key not in _WITHOUT_EFFECT}, {}

    def __call__(self, texts: str | Iterable[str], **settings: Any) -> list[dict[str, Any]]:
        # The stock loop would batch in the given order, and one text may become several segments.
        settings = {"batch_size": self._batch_size, **self._forward_params, **self._sanitize_parameters(**settings)[1]}
        return_checks = settings.pop("return_checks", False)
        return self.postprocess(self._forward(self.preprocess(texts), **settings), return_checks)

    def preprocess(self, texts: str | Iterable[str]) -> list[str]:
        return [texts] if isinstance(texts, str) else list(texts)

    def _forward(
        self, texts: list[str], src_lang: str | None = None, tgt_lang: str | None = None, **settings: Any
    ) -> list[Translation]:
        languages = self._family.languages
        if named := TASK_WITH_LANGUAGES.fullmatch(self.task or ""):
            src_lang, tgt_lang = src_lang or named[1], tgt_lang or named[2]
        # Marian is not told its source, and may have only one target.
        tgt_lang = tgt_lang or (languages.tags[0] if len(languages.tags) == 1 else None)
        src_lang = src_lang or (None if languages.needs_source else tgt_lang)
        if not (src_lang and tgt_lang):
            raise UsageError("Name both languages, as in translate(text, src_lang='de', tgt_lang='fr').")
        return self._translator.translate_checked(texts, src_lang, tgt_lang, **settings)

    def postprocess(self, translations: list[Translation], return_checks: bool = False) -> list[dict[str, Any]]:
        if return_checks:
            return [
                {"translation_text": each.text, "faults": sorted(each.faults), "confidence": each.confidence}
                for each in translations
            ]
        FaultSummary(translations).log()
        return [{"translation_text": translation.text} for translation in translations]
