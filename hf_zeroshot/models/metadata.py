"""Stores what a model remembers of its training, under `zeroshot` in its config.json."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from hf_zeroshot.common.errors import UsageError

if TYPE_CHECKING:
    from transformers import PretrainedConfig

# Format 1 has the same keys, for fewer families. A key that a format lacks takes its default.
FORMAT = 2
_REQUIRED_KEYS = ("scheme", "languages", "directions", "base_model")
LICENSE_KEYS = ("license", "license_name", "license_link")
_DIRECTION_KEYS = ("directions", "joined", "unusable")


@dataclass(frozen=True)
class ModelMetadata:
    """What is stored with a model. To change it, make a copy with `dataclasses.replace` and `write` that.

    Attributes:
        scheme: The name of its family.
        languages: The model's tag for each of the user's codes, from every training that it has had.
        directions: Those of its last training.
        base_model: The Hub id of the checkpoint that it descends from.
        joined: The directions that only `data.join_on` gave pairs to.
        prompt: A decoder-only model's prompt.
        chat: Whether that prompt is the user's turn in the chat template.
        formality: The target languages that it was trained to write under a mark for the form of address.
        routes: For each direction with a verdict, the pivot languages to go through; none for a direct translation.
        unusable: The directions that its verdict found unfit to translate directly. A route may save one.
        reads: The languages that its pretrained encoder knows and that it was never trained on. They are only sources.
        retained: The languages that its last training kept without data.
        monolingual: The languages that its last training had only monolingual text of.
        methods: The terms and the kinds of pair that ran for at least one step of its last training.
        added_letters: For each language, the characters of its text that were added to the vocabulary.
        trimmed_to: The only languages that are left, if its vocabulary was trimmed.
        from_scratch: Whether it began with random weights, so that `directions` are all that it ever had pairs for.
        license: The licence that it inherits, as a Hub card names it. `other` comes with a name and a link.
    """

    scheme: str
    languages: Mapping[str, str] = field(default_factory=dict)
    directions: tuple[tuple[str, str], ...] = ()
    base_model: str | None = None
    joined: tuple[tuple[str, str], ...] = ()
    prompt: str | None = None
    chat: bool = False
    formality: tuple[str, ...] = ()
    routes: Mapping[tuple[str, str], tuple[str, ...]] = field(default_factory=dict)
    unusable: tuple[tuple[str, str], ...] = ()
    reads: tuple[str, ...] = ()
    retained: tuple[str, ...] = ()
    monolingual: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()
    added_letters: Mapping[str, str] = field(default_factory=dict)
    trimmed_to: tuple[str, ...] = ()
    from_scratch: bool = False
    license: str | None = None
    license_name: str | None = None
    license_link: str | None = None

    @classmethod
    def read(cls, config: PretrainedConfig) -> ModelMetadata | None:
        """Returns the metadata in a config, or None for a checkpoint that hf-zeroshot has not trained."""
        saved = getattr(config, "zeroshot", None)
        return None if saved is None else cls.from_dict(saved)

    def write(self, config: PretrainedConfig) -> None:
        """Stores the metadata in a config, so that every later save of the model carries it."""
        config.zeroshot = self.to_dict()

    def with_languages(self, tags: Mapping[str, str]) -> ModelMetadata:
        """Returns a copy that is trained on these languages too, each under its tag."""
        trimmed_to = tuple(dict.fromkeys([*self.trimmed_to, *tags])) if self.trimmed_to else ()
        return replace(self, languages={**self.languages, **tags}, trimmed_to=trimmed_to)

    def before_training(self) -> ModelMetadata:
        """Returns a copy without what described the last training."""
        kept = ("base_model", "prompt", "chat", "reads", "added_letters", "trimmed_to", *LICENSE_KEYS)
        return ModelMetadata(self.scheme, self.languages, **{key: getattr(self, key) for key in kept})

    def keeping(self, is_kept: Callable[[str], bool]) -> ModelMetadata:
        """Returns a copy that offers no direction, route or source that needs a language which is not kept."""
        kept: dict[str, Any] = {
            key: tuple(direction for direction in getattr(self, key) if all(map(is_kept, direction)))
            for key in _DIRECTION_KEYS
        }
        for key in ("formality", "reads", "retained", "monolingual"):
            kept[key] = tuple(filter(is_kept, getattr(self, key)))
        routes = {ends: via for ends, via in self.routes.items() if all(map(is_kept, (*ends, *via)))}
        return replace(self, routes=routes, **kept)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> ModelMetadata:
        if saved["format"] > FORMAT:
            raise UsageError(
                f"This model is in format {saved['format']}, from a newer hf-zeroshot. Upgrade to open it."
            )
        values = {key.name: _with_tuples(saved[key.name]) for key in fields(cls) if key.name in saved}
        values["routes"] = {(way["source"], way["target"]): tuple(way["via"]) for way in saved.get("routes", ())}
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        routes = [{"source": source, "target": target, "via": via} for (source, target), via in self.routes.items()]
        values = {"format": FORMAT, **vars(self), "routes": routes}
        return json.loads(json.dumps({key: value for key, value in values.items() if value or key in _REQUIRED_KEYS}))


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
