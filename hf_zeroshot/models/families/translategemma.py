"""TranslateGemma, whose chat template writes the prompt from two language codes. A tag is such a code."""

import re

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from hf_zeroshot.models.families.causal import SLOT, CausalFamily
from hf_zeroshot.models.family import Aliases, LanguageResolver
from hf_zeroshot.models.metadata import ModelMetadata

# An entry of the template's table of names.
_TEMPLATE_LANGUAGE = re.compile(r"""["']([a-z]{2,3}(?:-\w+)*)["']\s*:\s*["'][A-Z]""")


class TranslateGemmaFamily(CausalFamily):
    scheme = "translategemma"
    reads_anchors = False

    @classmethod
    def recognises(cls, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
        return super().recognises(config, tokenizer) and "source_lang_code" in str(tokenizer.chat_template)

    @classmethod
    def make_aliases(
        cls, tokenizer: PreTrainedTokenizerBase, metadata: ModelMetadata, resolver: LanguageResolver
    ) -> Aliases:
        codes = _TEMPLATE_LANGUAGE.findall(str(tokenizer.chat_template))
        aliases = resolver.tagged({code: code for code in codes or resolver.untagged() if codes or len(code) == 2})
        # Where several regions fit, the first will do: the template names them alike.
        return {name: tags[:1] for name, tags in aliases.items()}

    @classmethod
    def choose_prompt(
        cls, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, metadata: ModelMetadata, prompt: str | None
    ) -> None:
        if prompt is not None:
            cls._warn_of_unused_prompt()
        metadata.chat = True

    def new_tag(self, code: str, english_name: str) -> str:
        return code

    def _request(self, source: str, target: str, anchor: str | None) -> object:
        return [{"type": "text", "source_lang_code": source, "target_lang_code": target, "text": SLOT}]
