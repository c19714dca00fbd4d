"""Lists the families of checkpoints, and finds the one that a checkpoint belongs to."""

from __future__ import annotations

import copy
import json
import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from hf_zeroshot.common.errors import UsageError, did_you_mean
from hf_zeroshot.models.family import Checkpoint, Family, FamilyKind, LanguageResolver, text_config
from hf_zeroshot.models.folders import optional_file, refuse_damaged
from hf_zeroshot.models.languages import NO_TAG, Aliases, LangcodesResolver, LanguageTags, alias_key, source_key
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.models.prompts import CHAT_PROMPT, PLAIN_PROMPT, Prompt, PromptTemplate, checked_prompt
from hf_zeroshot.models.templates import EncoderTemplate, PrefixTemplate, TagTemplate
from hf_zeroshot.models.tokenizer import TextTokenizer

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)


# M2M100, SMaLL-100, NLLB, mBART and new models, whose language tags are special tokens.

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


# Marian checkpoints, such as opus-mt. They are never told their source, and with one target they have no tags.

_TAG = re.compile(r">>[\w-]+<<")


def _tags(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    return [token for token in tokenizer.get_vocab() if _TAG.fullmatch(token)]


def _declared_codes(languages: str | None) -> list[str]:
    """Splits what a converted checkpoint names: one language, several joined by `+`, a group, or a path to those."""
    return (languages or "").rpartition("/")[2].split("+")


def _marian_aliases(checkpoint: Checkpoint, resolver: LanguageResolver) -> Aliases:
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
    aliases=_marian_aliases,
    template=partial(tag_template, source="{tgt} X </s>", target="Y </s>", needs_source=False, is_marian=True),
    new_tag=">>{code}<<",
    tags_are_pieces=True,
)
ONE_TARGET_MARIAN = FamilyKind(
    scheme="marian_one_target",
    model_types=("marian",),
    recognises=_has_one_target,
    aliases=_marian_aliases,
    template=partial(tag_template, source="X </s>", target="Y </s>", needs_source=False, is_marian=True),
    new_tag=NO_TAG,
    tags_are_tokens=False,
    tags_are_pieces=True,
)


# T5 and mT5, whose prefix names both languages in English, and MADLAD-400, whose prefix is the target's tag.

_T5_TYPES = ("t5", "mt5")
_MADLAD_MARK = re.compile(r"<2([\w-]+)>")
# Other marks name a script, a country or a task.
_MADLAD_TAG = re.compile(r"<2([a-z]{2,3}([_-]\w+)*)>")


def _is_t5(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    return config.model_type in _T5_TYPES


def _t5_names(checkpoint: Checkpoint, resolver: LanguageResolver) -> Aliases:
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
    model_types=_T5_TYPES,
    recognises=_is_t5,
    aliases=_t5_names,
    template=_t5_template,
    new_tag="{name}",
    tags_are_tokens=False,
)
MADLAD = FamilyKind(
    scheme="madlad",
    model_types=_T5_TYPES,
    recognises=_is_madlad,
    aliases=_madlad_aliases,
    template=_madlad_template,
    new_tag="<2{code}>",
    tags_are_pieces=True,
)


# Decoder-only models. A tag is a language's English name, or for TranslateGemma the code that its template takes.

_CAUSAL_TYPES = (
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
    from transformers.models.auto import modeling_auto

    is_causal = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not config.is_encoder_decoder
    return is_causal and config.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES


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
    model_types=_CAUSAL_TYPES,
    recognises=_is_causal,
    aliases=_names,
    template=_prompt_template,
    new_tag="{name}",
    tags_are_tokens=False,
)
TRANSLATEGEMMA = FamilyKind(
    scheme="translategemma",
    model_types=_CAUSAL_TYPES,
    recognises=_is_translategemma,
    aliases=_template_codes,
    template=_prompt_template,
    new_tag="{code}",
    tags_are_tokens=False,
)


# Which prompt a decoder-only checkpoint is asked in.

# By a pattern in the checkpoint's name.
_KNOWN_PROMPTS = {
    r"(?<!x-)alma[-_]?\d+b|gemmax2": PLAIN_PROMPT,
    r"tower[-_]?plus": Prompt(
        "Translate the following {source_language} source text to {target_language}:\n"
        "{source_language}: {text}\n{target_language}: ",
        chat=True,
    ),
    r"(hunyuan|hy)[-_]?mt": Prompt(
        "Translate the following segment into {target_language}, without additional explanation.\n\n{text}", chat=True
    ),
    r"seed[-_]?x": Prompt(
        "Translate the following {source_language} sentence into {target_language}:\n{text} <{target_code}>", chat=False
    ),
}


def with_prompt(checkpoint: Checkpoint, asked: str | None) -> ModelMetadata:
    """Settles the metadata's prompt: the recipe's, else the recorded one, else one known by name, else a default."""
    config, metadata = checkpoint.config, checkpoint.metadata
    if metadata.scheme == TRANSLATEGEMMA.scheme:
        if asked is not None:
            logger.warning("model.prompt is not used: this checkpoint's chat template writes its own.")
        return replace(metadata, chat=True)
    if metadata.scheme != CAUSAL.scheme:
        if asked is not None:
            raise UsageError(f"model.prompt is for decoder-only models, and this is a {config.model_type}. Remove it.")
        return metadata
    own = Prompt(metadata.prompt, metadata.chat) if metadata.prompt else _known_prompt(config.name_or_path)
    if own and asked in (None, own.template):
        chosen = own
    else:
        is_chat = own.chat if own and (own.chat or metadata.prompt) else _is_chat_model(checkpoint)
        chosen = checked_prompt(asked, is_chat) if asked is not None else CHAT_PROMPT if is_chat else PLAIN_PROMPT
    return replace(metadata, prompt=chosen.template, chat=chosen.chat)


def _is_named(name_or_path: str, pattern: str) -> bool:
    path = PurePath(name_or_path)
    # In the Hub's cache, the name stands above `snapshots`.
    name = path.parent.parent.name if path.parent.name == "snapshots" else path.name
    return bool(re.search(rf"(?<![a-z])({pattern})(?![a-z])", name, re.IGNORECASE))


def _known_prompt(name_or_path: str) -> Prompt | None:
    return next((prompt for pattern, prompt in _KNOWN_PROMPTS.items() if _is_named(name_or_path, pattern)), None)


def _is_chat_model(checkpoint: Checkpoint) -> bool:
    """Tells whether the model was trained with its chat template.

    Qwen's base checkpoints ship one too, but have never learnt the token that ends its turns, and so could not stop.
    """
    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    if not tokenizer.chat_template:
        return False
    # Gemma's chat models list only the end token of their base.
    if _is_named(config.name_or_path, r"(?<=b[-_])it|instruct|chat"):
        return True
    _, turn_end = CHAT_PROMPT.around_answer(tokenizer, "English")
    if turn_end in _end_tokens(vars(config)) | _end_tokens(vars(text_config(config))):
        return True
    if generation := config.name_or_path and optional_file(config.name_or_path, "generation_config.json"):
        refuse_damaged(generation)
        return turn_end in _end_tokens(json.loads(generation.read_bytes()))
    return turn_end == tokenizer.eos_token_id


def _end_tokens(settings: Mapping[str, Any]) -> set[int | None]:
    listed = settings.get("eos_token_id")
    return set(listed) if isinstance(listed, list) else {listed}


# A pretrained encoder with a decoder of ours.

DEFAULT_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
DEFAULT_ENCODER_MEGABYTES = 470
_ENCODER_TYPES = ("bert", "xlm-roberta", "roberta", "camembert")


def is_bare_encoder(config: PretrainedConfig) -> bool:
    """Tells whether a checkpoint is an encoder of the BERT or XLM-R kind, which training gives a new decoder."""
    return config.model_type in _ENCODER_TYPES and not getattr(config, "is_decoder", False)


def has_pretrained_encoder(config: PretrainedConfig) -> bool:
    """Tells whether a model is such an encoder with the decoder that it was given here."""
    return config.model_type == "encoder-decoder" and hasattr(config, "zeroshot")


def _encoder_aliases(checkpoint: Checkpoint, resolver: LanguageResolver) -> Aliases:
    metadata = checkpoint.metadata
    targets = resolver.tagged({code: tag for code, tag in metadata.languages.items() if tag != NO_TAG})
    # An encoder whose card lists no language may be asked to read any.
    read = [*metadata.reads, *metadata.languages] if metadata.reads else []
    sources = {source_key(code): [NO_TAG] for language in read for code in (language, *resolver.varieties(language))}
    return resolver.untagged() | targets | sources


def _encoder_template(checkpoint: Checkpoint, aliases: Aliases) -> EncoderTemplate:
    tokenizer, written = checkpoint.tokenizer, checkpoint.config.decoder.vocab_size
    return EncoderTemplate(
        languages=LanguageTags(aliases, checkpoint.metadata, needs_source=False),
        text_tokenizer=TextTokenizer(tokenizer, {}, has_two_tokenizers=True, written=written),
        eos_id=tokenizer.eos_token_id,
        max_positions=checkpoint.max_positions,
        start_id=tokenizer.bos_token_id,
    )


PRETRAINED_ENCODER = FamilyKind(
    scheme="pretrained_encoder",
    model_types=("encoder-decoder",),
    recognises=lambda config, _: has_pretrained_encoder(config),
    aliases=_encoder_aliases,
    template=_encoder_template,
)


# The table of families.

# A checkpoint belongs to the first that recognises it.
_IN_ORDER = (SMALL100, MBART25, ONE_TARGET_MARIAN, MARIAN, SOURCE_TAG, TARGET_TAG, MADLAD, T5, TRANSLATEGEMMA, CAUSAL)
KINDS = {kind.scheme: kind for kind in (*_IN_ORDER, PRETRAINED_ENCODER)}


def kind_of(metadata: ModelMetadata) -> FamilyKind:
    if metadata.scheme not in KINDS:
        raise UsageError(f"This model's family, '{metadata.scheme}', is from a newer hf-zeroshot. Upgrade to open it.")
    return KINDS[metadata.scheme]


def make_family(
    config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, metadata: ModelMetadata, aliases: Aliases
) -> Family:
    """Puts a family together once its metadata and aliases are known, as they are in an exported pipeline."""
    kind = kind_of(metadata)
    return Family(kind, config, tokenizer, metadata, kind.template(Checkpoint(config, tokenizer, metadata), aliases))


# Which family a checkpoint belongs to.

# Those whose backbone and head give exactly the model's own loss.
MODEL_TYPES = tuple(sorted({model_type for kind in KINDS.values() for model_type in kind.model_types}))


def detect_family(
    config: PretrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    chosen_tags: Mapping[str, str] | None = None,
    prompt: str | None = None,
) -> Family:
    """Makes the family that a model recorded, or else the one that recognises it. The config is not written to.

    Args:
        config: The model's config.
        tokenizer: Its tokenizer.
        chosen_tags: The recipe's `model.languages`, which settles codes that fit several tags, or none.
        prompt: The recipe's `model.prompt`.
    """
    metadata = ModelMetadata.read(config) or ModelMetadata(_recognised_scheme(config, tokenizer))
    kind = kind_of(metadata)
    metadata = with_prompt(Checkpoint(config, tokenizer, metadata), prompt)
    aliases = kind.aliases(Checkpoint(config, tokenizer, metadata), LangcodesResolver())
    recorded = dict(metadata.languages)
    for code, tag in (chosen_tags or {}).items():
        fits = aliases.get(alias_key(tag), []) if kind.tags_are_tokens else [tag]
        if len(fits) != 1 or fits == [NO_TAG]:
            known = {tag for tags in aliases.values() for tag in tags}
            raise UsageError(f"model.languages.{code}: '{tag}' is not one tag of this model.{did_you_mean(tag, known)}")
        recorded[code] = fits[0]
    # A recorded code keeps its tag, whatever it would be matched to today.
    aliases |= {alias_key(code): [tag] for code, tag in recorded.items()}
    return make_family(config, tokenizer, replace(metadata, languages=recorded), aliases)


def _recognised_scheme(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> str:
    for kind in KINDS.values():
        if kind.recognises(config, tokenizer):
            return kind.scheme
    if is_bare_encoder(config):
        raise UsageError(
            "This checkpoint is only an encoder, so it can't write. Train a decoder for it: name it in a recipe's "
            "model.name_or_path, or give it to `hf-zeroshot init --model`."
        )
    raise UsageError(
        f"A '{config.model_type}' model with a {type(tokenizer).__name__} has no language tags that hf-zeroshot knows. "
        "Use a Marian, mBART, M2M100, NLLB, T5 or decoder-only checkpoint."
    )
