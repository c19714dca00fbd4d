"""Finds the family that a checkpoint belongs to, with every spelling of its languages and the prompt that it takes."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import PurePath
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
from hf_zeroshot.models.family import (
    CAUSAL,
    KINDS,
    TRANSLATEGEMMA,
    Checkpoint,
    Family,
    is_bare_encoder,
    kind_of,
    make_family,
    text_config,
)
from hf_zeroshot.models.family import has_pretrained_encoder as has_pretrained_encoder
from hf_zeroshot.models.folders import optional_file, refuse_damaged
from hf_zeroshot.models.languages import ANY_REGION, NO_TAG, Aliases, alias_key
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.models.prompts import CHAT_PROMPT, PLAIN_PROMPT, Prompt, checked_prompt

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

DEFAULT_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
DEFAULT_ENCODER_MEGABYTES = 470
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


class LangcodesResolver:
    """Works out every spelling of a model's languages as one table, as the `LanguageResolver` of families."""

    def tagged(self, tags: Mapping[str, str]) -> Aliases:
        """Leads each spelling to the tags that it names most exactly."""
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

    def named(self, trained: Mapping[str, str], *, regions: bool = False) -> Aliases:
        names = {alias_key(name): [name] for name in trained.values()}
        rare = {key: tags for key, tags in (self.tagged(trained) | names).items() if key not in _common_aliases()}
        aliases = _common_aliases() | rare
        return _with_varieties(aliases, set(trained.values())) if regions else aliases

    def untagged(self) -> Aliases:
        return {code: [NO_TAG] for code in codes_of_length(2) + codes_of_length(3)}

    def varieties(self, code: str) -> set[str]:
        return varieties(code)


@cache
def _common_aliases() -> Aliases:
    by_code = LangcodesResolver().tagged(common_names())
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
