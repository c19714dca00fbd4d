"""What a model remembers of its training, kept under `zeroshot` in its config.json."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from transformers import PretrainedConfig

from hf_zeroshot.common.errors import UsageError

# Format 1 has the same keys, for fewer families. A key that a format lacks takes its default.
FORMAT = 2
_PLAIN_KEYS = ("prompt", "chat", "from_scratch", "license", "license_name", "license_link")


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
    trimmed_to: tuple[str, ...] = ()
    from_scratch: bool = False
    license: str | None = None
    license_name: str | None = None
    license_link: str | None = None

    @classmethod
    def read(cls, config: PretrainedConfig) -> "ModelMetadata | None":
        """Returns the metadata in a config, or None for a checkpoint that hf-zeroshot has not trained."""
        saved = getattr(config, "zeroshot", None)
        return None if saved is None else cls.from_dict(saved)

    def write(self, config: PretrainedConfig) -> None:
        """Stores the metadata in a config, so that every later save of the model carries it."""
        config.zeroshot = self.to_dict()

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "ModelMetadata":
        if saved["format"] > FORMAT:
            raise UsageError(
                f"This model is in format {saved['format']}, from a newer hf-zeroshot. Upgrade to open it."
            )
        return cls(
            scheme=saved["scheme"],
            languages=dict(saved["languages"]),
            directions=tuple((source, target) for source, target in saved["directions"]),
            base_model=saved["base_model"],
            joined=tuple((source, target) for source, target in saved.get("joined", ())),
            formality=tuple(saved.get("formality", ())),
            unusable=tuple((source, target) for source, target in saved.get("unusable", ())),
            reads=tuple(saved.get("reads", ())),
            trimmed_to=tuple(saved.get("trimmed_to", ())),
            routes={(route["source"], route["target"]): tuple(route["via"]) for route in saved.get("routes", ())},
            **{key: saved[key] for key in _PLAIN_KEYS if key in saved},
        )

    def to_dict(self) -> dict[str, Any]:
        optional = {
            "joined": list(map(list, self.joined)),
            "formality": list(self.formality),
            "unusable": list(map(list, self.unusable)),
            "reads": list(self.reads),
            "trimmed_to": list(self.trimmed_to),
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
