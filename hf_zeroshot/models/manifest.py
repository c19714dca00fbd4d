"""What a model remembers of its training, kept under `zeroshot` in its config.json."""

from dataclasses import dataclass, field
from typing import Any

from hf_zeroshot.errors import UsageError

FORMAT = 1


@dataclass
class Manifest:
    scheme: str
    languages: dict[str, str] = field(default_factory=dict)  # the user's code -> the model's tag
    directions: list[tuple[str, str]] = field(default_factory=list)
    base_model: str | None = None
    joined: list[tuple[str, str]] = field(default_factory=list)  # the directions that only `data.join_on` gave pairs to

    @classmethod
    def read(cls, config: Any) -> "Manifest | None":
        saved = getattr(config, "zeroshot", None)
        if saved is None:
            return None
        if saved["format"] > FORMAT:
            raise UsageError(
                f"This model is in format {saved['format']}, from a newer hf-zeroshot. Upgrade to open it."
            )
        directions = [(source, target) for source, target in saved["directions"]]
        joined = [(source, target) for source, target in saved.get("joined", ())]
        return cls(saved["scheme"], dict(saved["languages"]), directions, saved["base_model"], joined)

    def write(self, config: Any) -> None:
        config.zeroshot = {
            "format": FORMAT,
            "scheme": self.scheme,
            "languages": dict(self.languages),
            "directions": [list(pair) for pair in self.directions],
            "base_model": self.base_model,
        }
        if self.joined:
            config.zeroshot["joined"] = [list(pair) for pair in self.joined]
