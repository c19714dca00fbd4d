"""M2M100, SMaLL-100, NLLB, mBART and new models, whose language tags are special tokens."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from hf_zeroshot.models.family import Checkpoint, FamilyKind, LanguageResolver
from hf_zeroshot.models.language_tags import Aliases, LanguageTags
from hf_zeroshot.models.templates.tag_template import TagTemplate
from hf_zeroshot.models.text_tokenizer import TextTokenizer

SMALL100_TOKENIZER = "SMALL100Tokenizer"
_SMALL100_NAME = re.compile(r"(?<![a-z])small[-_]?100(?![a-z0-9])", re.IGNORECASE)
_SPECIAL_TAG = re.compile(r"__[a-z]{2,3}([_-]\w+)*__|[a-z]{2,3}_[A-Z][A-Za-z]{1,3}")
# Tags that do not spell their language as everyone else does now.
_STANDARD_CODES = {"__ns__": "nso", "sat_Beng": "sat_Olck", "ajp_Arab": "apc_Arab_sout3123"}
_BART_LIKE = ("marian", "mbart", "m2m_100")


def tag_template(
    checkpoint: Checkpoint,
    aliases: Aliases,
    *,
    source: str,
    target: str,
    needs_source: bool = True,
    is_marian: bool = False,
) -> TagTemplate:
    """Makes the template of two patterns. A Marian checkpoint has two tokenizers, and its tags are typed as text."""
    tokenizer = checkpoint.tokenizer
    languages = LanguageTags(aliases, checkpoint.metadata, "{" in source, needs_source)
    tags = {tokenizer.convert_tokens_to_ids(tag): tag for tag in languages.tags if languages.are_tokens}
    return TagTemplate(
        languages=languages,
        text_tokenizer=TextTokenizer(tokenizer, tags, has_two_tokenizers=is_marian),
        eos_id=tokenizer.eos_token_id,
        max_positions=checkpoint.max_positions,
        source=source,
        target=target,
        start_id=checkpoint.start_id,
        tag_is_typed=is_marian,
    )


def _special_tags(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    tokens = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab(), *getattr(tokenizer, "lang_token_to_id", ())}
    return sorted(token for token in tokens if _SPECIAL_TAG.fullmatch(token))


def _aliases(checkpoint: Checkpoint, resolver: LanguageResolver) -> Aliases:
    tags = _special_tags(checkpoint.tokenizer)
    renamed = resolver.tagged({code: tag for tag, code in _STANDARD_CODES.items() if tag in tags})
    # A variety that was added, such as pt-BR, leaves `pt` to the tag that had it.
    varieties = {f"__{code}__" for code in checkpoint.metadata.languages if not code.isalpha()}
    first = resolver.tagged({tag: tag for tag in tags if tag not in varieties}) if varieties else {}
    return renamed | resolver.tagged({tag: tag for tag in tags}) | {key: fits for key, fits in first.items() if fits}


def _has_special_tags(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    return config.model_type in _BART_LIKE and bool(_special_tags(tokenizer))


def _is_mbart25(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    return config.model_type == "mbart" and type(tokenizer).__name__.startswith("MBartTokenizer")


def _is_small100(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Looks for its tokenizer's code, its name or its shape, since its files name M2M100's classes."""
    if config.model_type != "m2m_100" or not hasattr(tokenizer, "lang_token_to_id"):
        return False
    origin = Path(config.name_or_path)
    return (
        SMALL100_TOKENIZER in (type(tokenizer).__name__, tokenizer.init_kwargs.get("replaces"))
        or (bool(config.name_or_path) and (origin / "tokenization_small100.py").is_file())
        or bool(_SMALL100_NAME.search(origin.name))
        or (config.encoder_layers, config.decoder_layers) == (12, 3)
    )


SOURCE_TAG = FamilyKind(
    scheme="source_tag",
    model_types=_BART_LIKE,
    recognises=_has_special_tags,
    aliases=_aliases,
    template=partial(tag_template, source="{src} X </s>", target="{tgt} Y </s>"),
    encoder_tag="source",
)
# Only a new model is of this kind, and says so in its metadata.
TARGET_TAG = replace(
    SOURCE_TAG,
    scheme="target_tag",
    template=partial(tag_template, source="{tgt} X </s>", target="{tgt} Y </s>"),
    encoder_tag="target",
)
MBART25 = FamilyKind(
    scheme="mbart25",
    model_types=_BART_LIKE,
    recognises=_is_mbart25,
    aliases=_aliases,
    template=partial(tag_template, source="X </s> {src}", target="Y </s> {tgt}"),
)
SMALL100 = FamilyKind(
    scheme="small100",
    model_types=_BART_LIKE,
    recognises=_is_small100,
    aliases=_aliases,
    template=partial(tag_template, source="{tgt} X </s>", target="Y </s>", needs_source=False),
)
