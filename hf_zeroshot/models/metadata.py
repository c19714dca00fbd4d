"""What a model remembers of its training, kept under `zeroshot` in its config.json."""

from dataclasses import dataclass, field

from transformers import PretrainedConfig

from hf_zeroshot.runtime.errors import UsageError

FORMAT = 2
# These are still written in format 1, so that the first release goes on opening them.
_FIRST_SCHEMES = ("source_tag", "target_tag", "mbart25", "marian", "marian_one_target", "t5")


@dataclass
class ModelMetadata:
    scheme: str
    languages: dict[str, str] = field(default_factory=dict)  # the user's code -> the model's tag
    directions: list[tuple[str, str]] = field(default_factory=list)
    base_model: str | None = None
    joined: list[tuple[str, str]] = field(default_factory=list)  # the directions that only `data.join_on` gave pairs to
    prompt: str | None = None  # of a decoder-only model
    chat: bool = False  # whether the prompt is the user's turn in the chat template

    @property
    def format(self) -> int:
        return 1 if self.scheme in _FIRST_SCHEMES else FORMAT

    @classmethod
    def read(cls, config: PretrainedConfig) -> "ModelMetadata | None":
        saved = getattr(config, "zeroshot", None)
        if saved is None:
            return None
        if saved["format"] > cls(saved.get("scheme")).format:
            raise UsageError(
                f"This model is in format {saved['format']}, from a newer hf-zeroshot. Upgrade to open it."
            )
        return cls(
            saved["scheme"],
            dict(saved["languages"]),
            [(source, target) for source, target in saved["directions"]],
            saved["base_model"],
            [(source, target) for source, target in saved.get("joined", ())],
            saved.get("prompt"),
            saved.get("chat", False),
        )

    def write(self, config: PretrainedConfig) -> None:
        optional = {"joined": [list(pair) for pair in self.joined], "prompt": self.prompt, "chat": self.chat}
        config.zeroshot = {
            "format": self.format,
            "scheme": self.scheme,
            "languages": dict(self.languages),
            "directions": [list(pair) for pair in self.directions],
            "base_model": self.base_model,
            **{key: value for key, value in optional.items() if value},
        }
