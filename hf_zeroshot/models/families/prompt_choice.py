"""Which prompt a decoder-only checkpoint is asked in."""

import logging
import re
from dataclasses import replace
from pathlib import PurePath

from transformers import GenerationConfig, PretrainedConfig

from hf_zeroshot.models.families.decoder_only import CAUSAL, TRANSLATEGEMMA
from hf_zeroshot.models.family import Checkpoint
from hf_zeroshot.models.folders.opening import optional_file, refuse_damaged
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.models.templates.prompts import CHAT_PROMPT, PLAIN_PROMPT, Prompt, checked_prompt
from hf_zeroshot.runtime.errors import UsageError

logger = logging.getLogger(__name__)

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
    if turn_end in _end_tokens(config) | _end_tokens(config.get_text_config()):
        return True
    if generation := config.name_or_path and optional_file(config.name_or_path, "generation_config.json"):
        refuse_damaged(generation)
        return turn_end in _end_tokens(GenerationConfig.from_pretrained(generation.parent))
    return turn_end == tokenizer.eos_token_id


def _end_tokens(config: PretrainedConfig | GenerationConfig) -> set[int | None]:
    listed = getattr(config, "eos_token_id", None)
    return set(listed) if isinstance(listed, list) else {listed}
