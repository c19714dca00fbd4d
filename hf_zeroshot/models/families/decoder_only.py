"""Decoder-only models. A tag is a language's English name, or for TranslateGemma the code that its template takes."""

import re

from transformers import PretrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from hf_zeroshot.models.family import Checkpoint, FamilyKind, LanguageResolver
from hf_zeroshot.models.language_tags import Aliases, LanguageTags
from hf_zeroshot.models.templates.prompt_template import PromptTemplate
from hf_zeroshot.models.templates.prompts import Prompt
from hf_zeroshot.models.text_tokenizer import TextTokenizer
from hf_zeroshot.runtime.errors import UsageError

_MODEL_TYPES = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3", "gemma3_text", "hunyuan_v1_dense"),
    *("cohere", "cohere2", "granite", "phi3", "olmo2", "smollm3", "gpt2", "gpt_neox", "mixtral", "qwen3_moe"),
)
# An entry of the table of names in TranslateGemma's chat template.
_TEMPLATE_LANGUAGE = re.compile(r"""["']([a-z]{2,3}(?:-\w+)*)["']\s*:\s*["'][A-Z]""")


def _prompt_template(checkpoint: Checkpoint, aliases: Aliases) -> PromptTemplate:
    tokenizer, metadata = checkpoint.tokenizer, checkpoint.metadata
    if not tokenizer.is_fast or tokenizer.eos_token_id is None:
        raise UsageError("A decoder-only model needs a tokenizer.json with an end token. Use another one.")
    if metadata.chat and not tokenizer.chat_template:
        raise UsageError("This model is asked through its chat template. Put chat_template.jinja in its folder.")
    wording = Prompt(metadata.prompt, metadata.chat)
    languages = LanguageTags(aliases, metadata, are_tokens=False, needs_source=wording.names_source)
    separator, eos_id = wording.around_answer(tokenizer, languages.tag("en"))
    added = tokenizer.added_tokens_decoder
    controls = {row: token.content for row, token in added.items() if token.special or row == eos_id}
    return PromptTemplate(
        languages=languages,
        text_tokenizer=TextTokenizer(tokenizer, controls, has_two_tokenizers=False),
        eos_id=eos_id,
        max_positions=checkpoint.max_positions,
        wording=wording,
        separator=separator,
        pad_id=eos_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
    )


def _is_causal(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    is_causal = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not config.is_encoder_decoder
    return is_causal and config.model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def _names(checkpoint: Checkpoint, resolver: LanguageResolver) -> Aliases:
    return resolver.named(checkpoint.metadata.languages, regions=True)


def _is_translategemma(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    return _is_causal(config, tokenizer) and "source_lang_code" in str(tokenizer.chat_template)


def _template_codes(checkpoint: Checkpoint, resolver: LanguageResolver) -> Aliases:
    codes = _TEMPLATE_LANGUAGE.findall(str(checkpoint.tokenizer.chat_template))
    aliases = resolver.tagged({code: code for code in codes or resolver.untagged() if codes or len(code) == 2})
    # Where several regions fit, the first will do: the template names them alike.
    return {name: tags[:1] for name, tags in aliases.items()}


CAUSAL = FamilyKind(
    scheme="causal",
    model_types=_MODEL_TYPES,
    recognises=_is_causal,
    aliases=_names,
    template=_prompt_template,
    new_tag="{name}",
    tags_are_tokens=False,
)
TRANSLATEGEMMA = FamilyKind(
    scheme="translategemma",
    model_types=_MODEL_TYPES,
    recognises=_is_translategemma,
    aliases=_template_codes,
    template=_prompt_template,
    new_tag="{code}",
    tags_are_tokens=False,
)
