"""What a model remembers of its training, kept under `zeroshot` in its config.json."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from hf_zeroshot.common.errors import UsageError

if TYPE_CHECKING:
    from transformers import PretrainedConfig

# Format 1 has the same keys, for fewer families. A key that a format lacks takes its default.
FORMAT = 2
_PLAIN_KEYS = ("prompt", "chat", "added_letters", "from_scratch", "license", "license_name", "license_link")
_LIST_KEYS = ("formality", "reads", "retained", "monolingual", "methods", "trimmed_to")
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
        unusable: The directions that its verdict found unfit to use by any route.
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
        reads = tuple(code for code in self.reads if code not in tags)
        trimmed_to = tuple(dict.fromkeys([*self.trimmed_to, *tags])) if self.trimmed_to else ()
        return replace(self, languages={**self.languages, **tags}, reads=reads, trimmed_to=trimmed_to)

    def before_training(self) -> ModelMetadata:
        """Returns a copy without what described the last training."""
        cleared: dict[str, Any] = dict.fromkeys(
            (*_DIRECTION_KEYS, "formality", "retained", "monolingual", "methods"), ()
        )
        return replace(self, routes={}, from_scratch=False, **cleared)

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
        return cls(
            scheme=saved["scheme"],
            languages=dict(saved["languages"]),
            base_model=saved["base_model"],
            routes={(route["source"], route["target"]): tuple(route["via"]) for route in saved.get("routes", ())},
            **{key: tuple(map(tuple, saved[key])) for key in _DIRECTION_KEYS if key in saved},
            **{key: tuple(saved[key]) for key in _LIST_KEYS if key in saved},
            **{key: saved[key] for key in _PLAIN_KEYS if key in saved},
        )

    def to_dict(self) -> dict[str, Any]:
        optional = {
            **{key: list(map(list, getattr(self, key))) for key in _DIRECTION_KEYS},
            **{key: list(getattr(self, key)) for key in _LIST_KEYS},
            "routes": [{"source": s, "target": t, "via": list(via)} for (s, t), via in self.routes.items()],
            **{key: getattr(self, key) for key in _PLAIN_KEYS},
        }
        return {
            "format": FORMAT,
            "scheme": self.scheme,
            "languages": dict(self.languages),
            "directions": list(map(list, self.directions)),
            "base_model": self.base_model,
            **{key: value for key, value in optional.items() if value},
        }
