"""Marian checkpoints, such as opus-mt. They are never told their source, and with one target they have no tags."""

import re
from functools import partial

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from hf_zeroshot.models.families.tagged import tag_template
from hf_zeroshot.models.family import Checkpoint, FamilyKind, LanguageResolver
from hf_zeroshot.models.language_tags import NO_TAG, Aliases, source_key

_TAG = re.compile(r">>[\w-]+<<")


def _tags(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    return [token for token in tokenizer.get_vocab() if _TAG.fullmatch(token)]


def _declared_codes(languages: str | None) -> list[str]:
    """Splits what a converted checkpoint names: one language, several joined by `+`, a group, or a path to those."""
    return (languages or "").rpartition("/")[2].split("+")


def _aliases(checkpoint: Checkpoint, resolver: LanguageResolver) -> Aliases:
    tokenizer = checkpoint.tokenizer
    if tags := _tags(tokenizer):
        targets = resolver.tagged({tag: tag for tag in tags})
    else:
        # The one "tag" names the target and is no token. If the checkpoint doesn't say which, any code will do.
        codes = _declared_codes(tokenizer.target_lang)
        unknown = (code for code in resolver.untagged() if len(code) == 2)
        targets = resolver.tagged({code: code for code in (codes if all(map(resolver.varieties, codes)) else unknown)})
    declared = [resolver.varieties(code) for code in _declared_codes(tokenizer.source_lang)]
    trained = [{source, *resolver.varieties(source)} for source, _ in checkpoint.metadata.directions]
    sources = {source_key(code): [NO_TAG] for codes in declared + trained for code in codes} if all(declared) else {}
    return resolver.untagged() | targets | sources


def _is_marian(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    return config.model_type == "marian" and type(tokenizer).__name__.startswith("Marian")


def _has_one_target(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    return _is_marian(config, tokenizer) and not _tags(tokenizer)


MARIAN = FamilyKind(
    scheme="marian",
    model_types=("marian",),
    recognises=_is_marian,
    aliases=_aliases,
    template=partial(tag_template, source="{tgt} X </s>", target="Y </s>", needs_source=False, is_marian=True),
    new_tag=">>{code}<<",
    tags_are_pieces=True,
)
ONE_TARGET_MARIAN = FamilyKind(
    scheme="marian_one_target",
    model_types=("marian",),
    recognises=_has_one_target,
    aliases=_aliases,
    template=partial(tag_template, source="X </s>", target="Y </s>", needs_source=False, is_marian=True),
    new_tag=NO_TAG,
    tags_are_tokens=False,
    tags_are_pieces=True,
)
