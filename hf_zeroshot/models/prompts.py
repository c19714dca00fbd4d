"""The wording that a decoder-only model is asked in."""

import re
from dataclasses import dataclass
from pathlib import PurePath
from string import Formatter

from hf_zeroshot.runtime.errors import UsageError


@dataclass(frozen=True)
class Prompt:
    template: str
    chat: bool  # whether it is the user's turn in the chat template


CHAT_PROMPT = Prompt("Translate from {source_language} to {target_language}:\n{text}", chat=True)
PLAIN_PROMPT = Prompt(
    "Translate this from {source_language} to {target_language}:\n{source_language}: {text}\n{target_language}:",
    chat=False,
)
# By a pattern in the checkpoint's name.
_KNOWN_PROMPTS = {
    r"(?<!x-)alma|gemmax2": PLAIN_PROMPT,
    r"tower[-_]?plus": Prompt(
        "Translate the following {source_language} source text to {target_language}:\n"
        "{source_language}: {text}\n{target_language}: ",
        chat=True,
    ),
    r"(hunyuan|hy)[-_]?mt": Prompt(
        "Translate the following segment into {target_language}, without additional explanation.\n\n{text}", chat=True
    ),
}


def known_prompt(name_or_path: str) -> Prompt | None:
    """The prompt that the checkpoint of this Hub id or folder was trained with, if we know it."""
    path = PurePath(name_or_path)
    # In the Hub's cache, the name stands above `snapshots`.
    name = path.parent.parent.name if path.parent.name == "snapshots" else path.name
    for pattern, prompt in _KNOWN_PROMPTS.items():
        if re.search(rf"(?<![a-z])({pattern})(?![a-z])", name, re.IGNORECASE):
            return prompt
    return None


def checked_prompt(template: str, chat: bool) -> Prompt:
    """The recipe's prompt. Without a chat template, something has to show where the text ends."""
    try:
        fields = [(field, spec, how) for _, field, spec, how in Formatter().parse(template) if field is not None]
    except ValueError as error:
        raise UsageError(f"model.prompt: {error}. Write a brace that is only text twice.") from None
    names = [field for field, spec, how in fields if not spec and not how]
    is_known = len(names) == len(fields) and set(names) <= {"text", "source_language", "target_language"}
    if not is_known or names.count("text") != 1 or "target_language" not in names:
        raise UsageError(
            "model.prompt needs {text} once and {target_language}, and may have {source_language}. "
            "Write any other brace twice."
        )
    return Prompt(template + "\n{target_language}:" * (not chat and template.rstrip(" ").endswith("{text}")), chat)
