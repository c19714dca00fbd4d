"""Brings the recipe of an older run up to today's format. Nothing else knows old keys or old defaults."""

from typing import Any

from hf_zeroshot.recipe.schema import FORMAT, SPLITS
from hf_zeroshot.recipe.settings import KEYS_WITHOUT_EFFECT

Keys = dict[str, Any]

# Format 1 had no `format` key, but its runs spelt out these keys even where they were empty. People seldom do.
_ALWAYS_STORED = {
    "model": ("name_or_path", "architecture", "encoder_tag", "languages", "new_languages", "lora"),
    "data": ("monolingual", "zero_shot_directions", "temperature", "streaming", "workers"),
    "decoding": ("language_contrast",),
    "evaluation": ("validation_sentences", "representation_sentences"),
}


def stored_format(keys: Keys) -> int | None:
    """Returns the format of a recipe's keys, or None for a hand-written recipe that names none.

    A recipe without `format` counts as stored by version 0.1 or 0.2 if it has nearly all the keys that those always
    wrote. So it may have been edited since.
    """
    if keys.get("format") is not None:
        return keys["format"]
    found = [key in (keys.get(section) or {}) for section, names in _ALWAYS_STORED.items() for key in names]
    return 1 if found.count(False) <= 3 else None


def upgrade(keys: Keys, from_format: int) -> Keys:
    """Returns keys in today's format that mean what `keys` meant in `from_format`."""
    if from_format == 1:
        keys = _from_format_1(keys)
    return keys | {"format": FORMAT}


def _from_format_1(keys: Keys) -> Keys:
    def filled(section: Keys | None, **old_defaults: object) -> Keys:
        section = section or {}
        return section | {key: value for key, value in old_defaults.items() if section.get(key) is None}

    data = filled(keys.get("data"))
    data["filters"] = filled(data.get("filters"), repair=False, damaged=False, wrong_language=False)
    for split in filter(data.get, SPLITS):
        data[split] = [
            filled(entry, verify=False, **({"split": "all"} if entry.get("table") else {})) for entry in data[split]
        ]
    training = {key: value for key, value in filled(keys.get("training")).items() if key not in KEYS_WITHOUT_EFFECT}
    if not training.get("alignment_start_step"):
        training = filled(training, synthetic_start_step=0)
    return keys | {
        "data": data,
        "decoding": filled(keys.get("decoding"), beams=5, length_penalty=0.6, language_contrast=0.0),
        "training": filled(training, synthetic_refresh_steps=100, teacher_average_steps=0),
    }
