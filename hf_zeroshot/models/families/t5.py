"""T5 and mT5, whose prefix names both languages in English, and MADLAD-400, whose prefix is the target's tag."""

import copy
import json
import re

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from hf_zeroshot.models.family import Checkpoint, FamilyKind, LanguageResolver
from hf_zeroshot.models.language_tags import Aliases, LanguageTags
from hf_zeroshot.models.templates.prefix_template import PrefixTemplate
from hf_zeroshot.models.text_tokenizer import TextTokenizer

_MODEL_TYPES = ("t5", "mt5")
_MADLAD_MARK = re.compile(r"<2([\w-]+)>")
# Other marks name a script, a country or a task.
_MADLAD_TAG = re.compile(r"<2([a-z]{2,3}([_-]\w+)*)>")


def _is_t5(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    return config.model_type in _MODEL_TYPES


def _names(checkpoint: Checkpoint, resolver: LanguageResolver) -> Aliases:
    return resolver.named(checkpoint.metadata.languages)


def _t5_template(checkpoint: Checkpoint, aliases: Aliases) -> PrefixTemplate:
    return PrefixTemplate(
        languages=LanguageTags(aliases, checkpoint.metadata, are_tokens=False),
        text_tokenizer=TextTokenizer(checkpoint.tokenizer, {}, has_two_tokenizers=False),
        eos_id=checkpoint.tokenizer.eos_token_id,
        max_positions=checkpoint.max_positions,
        start_id=checkpoint.start_id,
        prefix="translate {src} to {tgt}:",
    )


def _madlad_tags(tokenizer: PreTrainedTokenizerBase) -> dict[str, str]:
    return {match[1]: match[0] for match in map(_MADLAD_TAG.fullmatch, tokenizer.get_vocab()) if match}


def _is_madlad(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    return _is_t5(config, tokenizer) and bool(_madlad_tags(tokenizer))


def _madlad_aliases(checkpoint: Checkpoint, resolver: LanguageResolver) -> Aliases:
    return resolver.tagged(_madlad_tags(checkpoint.tokenizer))


def _madlad_template(checkpoint: Checkpoint, aliases: Aliases) -> PrefixTemplate:
    tokenizer = checkpoint.tokenizer
    # T5Tokenizer gives an unknown character the id 2, which here ends the sentence.
    if tokenizer.eos_token_id in tokenizer.encode("\U000f0000", add_special_tokens=False):
        tokenizer = copy.deepcopy(tokenizer)
        backend = tokenizer.backend_tokenizer
        pieces = list(map(tuple, json.loads(backend.to_str())["model"]["vocab"]))
        backend.model = type(backend.model)(pieces, tokenizer.unk_token_id)
    marks = {row: token for token, row in tokenizer.get_vocab().items() if _MADLAD_MARK.fullmatch(token)}
    return PrefixTemplate(
        languages=LanguageTags(aliases, checkpoint.metadata, needs_source=False),
        text_tokenizer=TextTokenizer(tokenizer, marks, has_two_tokenizers=False),
        eos_id=tokenizer.eos_token_id,
        max_positions=checkpoint.max_positions,
        start_id=checkpoint.start_id,
        prefix="{tgt}",
    )


T5 = FamilyKind(
    scheme="t5",
    model_types=_MODEL_TYPES,
    recognises=_is_t5,
    aliases=_names,
    template=_t5_template,
    new_tag="{name}",
    tags_are_tokens=False,
)
MADLAD = FamilyKind(
    scheme="madlad",
    model_types=_MODEL_TYPES,
    recognises=_is_madlad,
    aliases=_madlad_aliases,
    template=_madlad_template,
    new_tag="<2{code}>",
    tags_are_pieces=True,
)
