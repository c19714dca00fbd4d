"""SMaLL-100, an M2M100: `tgt X </s>` to `Y </s>`. It is never told its source."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from hf_zeroshot.models.families.target_tag import TargetTagFamily
from hf_zeroshot.models.family import Family, Sentence

_SMALL100_TOKENIZER = "SMALL100Tokenizer"
_SMALL100_NAME = re.compile(r"(?<![a-z])small[-_]?100(?![a-z0-9])", re.IGNORECASE)


class Small100Family(TargetTagFamily):
    scheme = "small100"
    encoder_tag = None
    tags_decoder = needs_source_language = False
    stock_tokenizers: ClassVar[Mapping[str, str]] = {_SMALL100_TOKENIZER: "M2M100Tokenizer"}

    @classmethod
    def recognises(cls, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
        """Its files name M2M100's classes. A copy keeps its tokenizer's code or its name, and always its shape."""
        if config.model_type != "m2m_100" or not hasattr(tokenizer, "lang_token_to_id"):
            return False
        origin = Path(config.name_or_path)
        return (
            _SMALL100_TOKENIZER in (type(tokenizer).__name__, tokenizer.init_kwargs.get("replaces"))
            or (bool(config.name_or_path) and (origin / "tokenization_small100.py").is_file())
            or bool(_SMALL100_NAME.search(origin.name))
            or (config.encoder_layers, config.decoder_layers) == (12, 3)
        )

    def labels(self, y: Sentence) -> list[int]:
        return Family.labels(self, y)

    def prompt(self, target: str) -> list[int]:
        return Family.prompt(self, target)

    def read_direction(self, input_ids: list[int], labels: list[int]) -> tuple[str | None, str | None]:
        return None, self._language_of(input_ids[:1])

    def stock_call(self, source: str, target: str) -> dict[str, str]:
        # M2M100's tokenizer puts whatever it takes for the source's tag first.
        return {"src_lang": self.tag(target).strip("_")}
