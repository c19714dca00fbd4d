"""M2M100, NLLB, mBART-50 and our new models: `src X </s>` to `tgt Y </s>`."""

import re
from typing import ClassVar

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from hf_zeroshot.models.families.bart_layers import BartLayersFamily
from hf_zeroshot.models.family import Aliases, LanguageResolver, Sentence
from hf_zeroshot.models.metadata import ModelMetadata

_SPECIAL_TAG = re.compile(r"__[a-z]{2,3}([_-]\w+)*__|[a-z]{2,3}_[A-Z][A-Za-z]{1,3}")
# Tags that do not spell their language as everyone else does now.
_STANDARD_CODES = {"__ns__": "nso", "sat_Beng": "sat_Olck", "ajp_Arab": "apc_Arab_sout3123"}


def _special_tags(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    tokens = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab(), *getattr(tokenizer, "lang_token_to_id", ())}
    return sorted(token for token in tokens if _SPECIAL_TAG.fullmatch(token))


class SourceTagFamily(BartLayersFamily):
    scheme = "source_tag"
    model_types = ("marian", "mbart", "m2m_100")
    encoder_tag: ClassVar[str | None] = "source"
    tags_decoder = True

    @classmethod
    def recognises(cls, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
        return config.model_type in cls.model_types and bool(_special_tags(tokenizer))

    @classmethod
    def make_aliases(
        cls, tokenizer: PreTrainedTokenizerBase, metadata: ModelMetadata, resolver: LanguageResolver
    ) -> Aliases:
        tags = _special_tags(tokenizer)
        renamed = resolver.tagged({code: tag for tag, code in _STANDARD_CODES.items() if tag in tags})
        # A variety that was added, such as pt-BR, leaves `pt` to the tag that had it.
        varieties = {f"__{code}__" for code in metadata.languages if not code.isalpha()}
        first = resolver.tagged({tag: tag for tag in tags if tag not in varieties}) if varieties else {}
        return (
            renamed | resolver.tagged({tag: tag for tag in tags}) | {key: fits for key, fits in first.items() if fits}
        )

    @property
    def numbered_tags(self) -> dict[str, int]:
        return getattr(self.tokenizer, "lang_token_to_id", {})

    def encoder_input(self, x: Sentence, target: str) -> list[int]:
        return [self.tag_id(x.language), *x.as_source, self.eos_id]

    def labels(self, y: Sentence) -> list[int]:
        return [self.tag_id(y.language), *y.as_target, self.eos_id]

    def prompt(self, target: str) -> list[int]:
        return [self.start_id, self.tag_id(target)]

    def read_direction(self, input_ids: list[int], labels: list[int]) -> tuple[str | None, str | None]:
        return self._language_of(input_ids[:1]), self._language_of(labels[:1])

    def has_stock_call(self, source: str, target: str) -> bool:
        # M2M100's tokenizer can't be set to a language that was added later.
        return not self.numbered_tags or self.tag(source) in self.numbered_tags

    def stock_call(self, source: str, target: str) -> dict[str, str]:
        return {
            "src_lang": self.tag(source).strip("_") if self.numbered_tags else self.tag(source),
            "generate": f', forced_bos_token_id=tokenizer.convert_tokens_to_ids("{self.tag(target)}")',
        }
