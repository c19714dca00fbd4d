"""mBART-25: `X </s> src` to `Y </s> tgt`. The shift rotates the tag to the front."""

from collections.abc import Sequence

import torch
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from hf_zeroshot.models.families.source_tag import SourceTagFamily
from hf_zeroshot.models.family import Sentence


class Mbart25Family(SourceTagFamily):
    scheme = "mbart25"
    encoder_tag = None

    @classmethod
    def recognises(cls, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
        return config.model_type == "mbart" and type(tokenizer).__name__.startswith("MBartTokenizer")

    def encoder_input(self, x: Sentence, target: str) -> list[int]:
        return [*x.as_source, self.eos_id, self.tag_id(x.language)]

    def labels(self, y: Sentence) -> list[int]:
        return [*y.as_target, self.eos_id, self.tag_id(y.language)]

    def prompt(self, target: str) -> list[int]:
        return [self.tag_id(target)]

    def decoder_input(self, y: Sentence) -> list[int]:
        return [*super().decoder_input(y), self.eos_id]

    def prompt_arguments(self, targets: Sequence[str], device: torch.device) -> dict[str, object]:
        # Given as decoder_input_ids, the tag would get the checkpoint's own start token put before it.
        return {"decoder_start_token_id": [self.tag_id(target) for target in targets]}

    def read_direction(self, input_ids: list[int], labels: list[int]) -> tuple[str | None, str | None]:
        return self._language_of(input_ids[-1:]), self._language_of(labels[-1:])

    def stock_call(self, source: str, target: str) -> dict[str, str]:
        return {
            "src_lang": self.tag(source),
            "generate": f', decoder_start_token_id=tokenizer.convert_tokens_to_ids("{self.tag(target)}")',
        }

    def ctranslate2_start(self) -> None:
        return None
