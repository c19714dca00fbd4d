"""Finds the family that a checkpoint belongs to, with every spelling of its languages and the prompt that it takes."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from hf_zeroshot.common.errors import UsageError, did_you_mean
from hf_zeroshot.common.languages import (
    codes_of_length,
    common_names,
    parse_code,
    scripts_by_region,
    spellings,
    varieties,
    variety_names,
)
from hf_zeroshot.models import family
from hf_zeroshot.models.family import Family, FamilyKind, is_bare_encoder, text_config
from hf_zeroshot.models.family import has_pretrained_encoder as has_pretrained_encoder
from hf_zeroshot.models.folders import optional_file, refuse_damaged
from hf_zeroshot.models.languages import ANY_REGION, NO_TAG, Aliases, alias_key, source_aliases
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.models.prompts import CHAT_PROMPT, PLAIN_PROMPT, Prompt, checked_prompt

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

DEFAULT_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
DEFAULT_ENCODER_MEGABYTES = 470
# Those whose backbone and head give exactly the model's own loss.
MODEL_TYPES = tuple(sorted({model_type for kind in family.KINDS for model_type in kind.model_types}))
SMALL100_TOKENIZER = "SMALL100Tokenizer"

_SMALL100_NAME = re.compile(r"(?<![a-z])small[-_]?100(?![a-z0-9])", re.IGNORECASE)
_SPECIAL_TAG = re.compile(r"__[a-z]{2,3}([_-]\w+)*__|[a-z]{2,3}_[A-Z][A-Za-z]{1,3}")
_MARIAN_TAG = re.compile(r">>[\w-]+<<")
# MADLAD's other marks name a script, a country or a task.
_MADLAD_TAG = re.compile(r"<2([a-z]{2,3}([_-]\w+)*)>")
# An entry of the table of names in TranslateGemma's chat template.
_TEMPLATE_LANGUAGE = re.compile(r"""["']([a-z]{2,3}(?:-\w+)*)["']\s*:\s*["'][A-Z]""")
# Tags that do not spell their language as everyone else does now.
_STANDARD_CODES = {"__ns__": "nso", "sat_Beng": "sat_Olck", "ajp_Arab": "apc_Arab_sout3123"}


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
    metadata = ModelMetadata.read(config) or ModelMetadata(_recognised_kind(config, tokenizer).scheme)
    metadata, kind = _with_prompt(metadata, config, tokenizer, prompt), family.kind_of(metadata)
    aliases = _aliases(kind, tokenizer, metadata)
    recorded = dict(metadata.languages)
    for code, tag in (chosen_tags or {}).items():
        fits = aliases.get(alias_key(tag), []) if kind.tags_are_tokens else [tag]
        if len(fits) != 1 or fits == [NO_TAG]:
            known = {tag for tags in aliases.values() for tag in tags}
            raise UsageError(f"model.languages.{code}: '{tag}' is not one tag of this model.{did_you_mean(tag, known)}")
        recorded[code] = fits[0]
    # A recorded code keeps its tag, whatever it would be matched to today.
    aliases |= {alias_key(code): [tag] for code, tag in recorded.items()}
    return family.make_family(config, tokenizer, replace(metadata, languages=recorded), aliases)


def _recognised_kind(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> FamilyKind:
    """Tells the kind of a checkpoint that hf-zeroshot has not trained, from its files."""
    from transformers.models.auto import modeling_auto as auto

    model_type, tokenizer_class = config.model_type, type(tokenizer).__name__
    if model_type in family.SOURCE_TAG.model_types:
        if _is_small100(config, tokenizer):
            return family.SMALL100
        if getattr(tokenizer, "legacy_behaviour", False):
            return family.LEGACY_NLLB
        if model_type == "mbart" and tokenizer_class.startswith("MBartTokenizer"):
            return family.MBART25
        if model_type == "marian" and tokenizer_class.startswith("Marian"):
            return family.MARIAN if _marian_tags(tokenizer) else family.ONE_TARGET_MARIAN
        if _special_tags(tokenizer):
            return family.SOURCE_TAG
    if model_type in family.T5.model_types:
        return family.MADLAD if _madlad_tags(tokenizer) else family.T5
    is_causal = model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not config.is_encoder_decoder
    if is_causal and model_type not in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return family.TRANSLATEGEMMA if "source_lang_code" in str(tokenizer.chat_template) else family.CAUSAL
    if is_bare_encoder(config):
        raise UsageError(
            "This checkpoint is only an encoder, so it can't write. Train a decoder for it: name it in a recipe's "
            "model.name_or_path, or give it to `hf-zeroshot init --model`."
        )
    raise UsageError(
        f"A '{model_type}' model with a {tokenizer_class} has no language tags that hf-zeroshot knows. "
        "Use a Marian, mBART, M2M100, NLLB, T5 or decoder-only checkpoint, or train on a BERT or XLM-R encoder."
    )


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


def _special_tags(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    tokens = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab(), *getattr(tokenizer, "lang_token_to_id", ())}
    return sorted(filter(_SPECIAL_TAG.fullmatch, tokens))


def _marian_tags(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    return list(filter(_MARIAN_TAG.fullmatch, tokenizer.get_vocab()))


def _madlad_tags(tokenizer: PreTrainedTokenizerBase) -> dict[str, str]:
    return {match[1]: match[0] for match in map(_MADLAD_TAG.fullmatch, tokenizer.get_vocab()) if match}


def _aliases(kind: FamilyKind, tokenizer: PreTrainedTokenizerBase, metadata: ModelMetadata) -> Aliases:
    """Works out every spelling of a model's languages, as one table."""
    if kind in (family.MARIAN, family.ONE_TARGET_MARIAN):
        return _marian_aliases(tokenizer, metadata)
    if kind in (family.T5, family.CAUSAL):
        return name_aliases(metadata.languages, regions=kind is family.CAUSAL)
    if kind is family.MADLAD:
        return _tag_aliases(_madlad_tags(tokenizer))
    if kind is family.TRANSLATEGEMMA:
        codes = _TEMPLATE_LANGUAGE.findall(str(tokenizer.chat_template)) or codes_of_length(2)
        # Where several regions fit, the first will do: the template names them alike.
        return {name: tags[:1] for name, tags in _own_aliases(codes).items()}
    if kind is family.PRETRAINED_ENCODER:
        targets = _tag_aliases({code: tag for code, tag in metadata.languages.items() if tag != NO_TAG})
        # An encoder whose card lists no language may be asked to read any.
        return _untold(targets, [*metadata.reads, *metadata.languages] if metadata.reads else [])
    tags = _special_tags(tokenizer)
    renamed = _tag_aliases({code: tag for tag, code in _STANDARD_CODES.items() if tag in tags})
    # A variety that was added, such as pt-BR, leaves `pt` to the tag that had it.
    added = {f"__{code}__" for code in metadata.languages if not code.isalpha()}
    first = _own_aliases(tag for tag in tags if tag not in added) if added else {}
    return renamed | _own_aliases(tags) | {key: fits for key, fits in first.items() if fits}


def _marian_aliases(tokenizer: PreTrainedTokenizerBase, metadata: ModelMetadata) -> Aliases:
    # A converted checkpoint names one language, several joined by `+`, a group, or a path to those.
    sources, targets = (
        (named or "").rpartition("/")[2].split("+") for named in (tokenizer.source_lang, tokenizer.target_lang)
    )
    # With one target, its code stands in for a tag. If the checkpoint doesn't say which it is, any code will do.
    tags = _marian_tags(tokenizer) or (targets if all(map(varieties, targets)) else codes_of_length(2))
    trained = [source for source, _ in metadata.directions]
    return _untold(_own_aliases(tags), sources + trained if all(map(varieties, sources)) else [])


def _untold(targets: Aliases, sources: Iterable[str]) -> Aliases:
    """Completes the aliases of a model that is never told its source. Without `sources`, it may read any language."""
    untagged = {code: [NO_TAG] for code in codes_of_length(2) + codes_of_length(3)}
    return untagged | targets | source_aliases(code for source in sources for code in (source, *varieties(source)))


def _own_aliases(tags: Iterable[str]) -> Aliases:
    """Leads each spelling to its tags, where the tags are codes themselves."""
    return _tag_aliases({tag: tag for tag in tags})


def _tag_aliases(tags: Mapping[str, str]) -> Aliases:
    """Leads each spelling of the codes to the tags that it names most exactly."""
    ranked: dict[str, dict[int, set[str]]] = {}
    for code, tag in tags.items():
        for looseness, names in enumerate(spellings(code)):
            for name in names:
                ranked.setdefault(alias_key(name), {}).setdefault(looseness, set()).add(tag)
    aliases = {name: sorted(fits[min(fits)]) for name, fits in ranked.items()}
    # A region says which script is meant: zh-TW is not the `zh` of a model that writes Simplified Chinese.
    for name, parsed in [(name, parse_code(name)) for name in aliases if name.isalpha()]:
        for region, script in scripts_by_region(parsed.language).items() if parsed else ():
            fits = aliases.get(alias_key(f"{name}_{script}"), [])
            if region or fits != aliases[name]:
                aliases.setdefault(alias_key(f"{name}_{region or ANY_REGION}"), fits)
    return aliases


def name_aliases(trained: Mapping[str, str], *, regions: bool) -> Aliases:
    """Leads the spellings of the common and the trained languages to their English names."""
    names = {alias_key(name): [name] for name in trained.values()}
    rare = {key: tags for key, tags in (_tag_aliases(trained) | names).items() if key not in _common_aliases()}
    aliases = _common_aliases() | rare
    return _with_varieties(aliases, set(trained.values())) if regions else aliases


@cache
def _common_aliases() -> Aliases:
    by_code = _tag_aliases(common_names())
    return by_code | {alias_key(name): [name] for name in common_names().values() if alias_key(name) not in by_code}


def _with_varieties(aliases: Aliases, trained: set[str]) -> Aliases:
    """Gives regional varieties their own names, except where training taught the model another name for them.

    A model that was trained on `pt` is asked for `pt-BR` as "Portuguese". One that was trained on `pt-BR` alone is
    asked for `pt` as "Brazilian Portuguese".
    """
    by_language: dict[str, dict[str, str]] = {}
    for code, name in variety_names().items():
        by_language.setdefault(common_names()[code.partition("-")[0]], {})[alias_key(code)] = name
    aliases, renamed = dict(aliases), {}
    for language, names in by_language.items():
        met = [name for name in names.values() if name in trained]
        if language not in trained and len(met) == 1:
            renamed[language] = met
        elif language not in trained:
            aliases |= {code: [name] for code, name in names.items()}
    return {key: renamed.get(tags[0], tags) if tags else tags for key, tags in aliases.items()}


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


def _with_prompt(
    metadata: ModelMetadata, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, asked: str | None
) -> ModelMetadata:
    """Settles the metadata's prompt: the recipe's, else the recorded one, else one known by name, else a default."""
    if metadata.scheme == family.TRANSLATEGEMMA.scheme:
        if asked is not None:
            logger.warning("model.prompt is not used: this checkpoint's chat template writes its own.")
        return replace(metadata, chat=True)
    if metadata.scheme != family.CAUSAL.scheme:
        if asked is not None:
            raise UsageError(f"model.prompt is for decoder-only models, and this is a {config.model_type}. Remove it.")
        return metadata
    own = Prompt(metadata.prompt, metadata.chat) if metadata.prompt else _known_prompt(config.name_or_path)
    if own and asked in (None, own.template):
        return replace(metadata, prompt=own.template, chat=own.chat)
    is_chat = own.chat if own and (own.chat or metadata.prompt) else _is_chat_model(config, tokenizer)
    default = CHAT_PROMPT if is_chat else PLAIN_PROMPT
    return replace(metadata, prompt=default.template if asked is None else checked_prompt(asked, is_chat), chat=is_chat)


def _is_named(name_or_path: str, pattern: str) -> bool:
    path = PurePath(name_or_path)
    # In the Hub's cache, the name stands above `snapshots`.
    name = path.parent.parent.name if path.parent.name == "snapshots" else path.name
    return bool(re.search(rf"(?<![a-z])({pattern})(?![a-z])", name, re.IGNORECASE))


def _known_prompt(name_or_path: str) -> Prompt | None:
    return next((prompt for pattern, prompt in _KNOWN_PROMPTS.items() if _is_named(name_or_path, pattern)), None)


def _is_chat_model(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Tells whether the model was trained with its chat template.

    Qwen's base checkpoints ship one too, but have never learnt the token that ends its turns, and so could not stop.
    """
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
