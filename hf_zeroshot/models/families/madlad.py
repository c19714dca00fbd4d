"""MADLAD-400, a T5: `<2tgt> X </s>` to `Y </s>`. It is never told its source."""

import copy
import json
import re
from functools import cached_property

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from hf_zeroshot.models.families.t5 import T5Family
from hf_zeroshot.models.family import Aliases, LanguageResolver
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.models.text_tokenizer import TextTokenizer

_MADLAD_MARK = re.compile(r"<2([\w-]+)>")
# Other marks name a script, a country or a task.
_MADLAD_TAG = re.compile(r"<2([a-z]{2,3}([_-]\w+)*)>")


def _madlad_tags(tokenizer: PreTrainedTokenizerBase) -> dict[str, str]:
    return {match[1]: match[0] for match in map(_MADLAD_TAG.fullmatch, tokenizer.get_vocab()) if match}


class MadladFamily(T5Family):
    scheme = "madlad"
    tags_are_tokens = tags_are_pieces = True
    needs_source_language = False

    @classmethod
    def recognises(cls, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
        return super().recognises(config, tokenizer) and bool(_madlad_tags(tokenizer))

    @classmethod
    def make_aliases(
        cls, tokenizer: PreTrainedTokenizerBase, metadata: ModelMetadata, resolver: LanguageResolver
    ) -> Aliases:
        return resolver.tagged(_madlad_tags(tokenizer))

    def new_tag(self, code: str, english_name: str) -> str:
        return f"<2{code}>"

    @cached_property
    def text_tokenizer(self) -> TextTokenizer:
        tokenizer = self.tokenizer
        # T5Tokenizer gives an unknown character the id 2, which here ends the sentence.
        if self.eos_id in tokenizer.encode("\U000f0000", add_special_tokens=False):
            tokenizer = copy.deepcopy(tokenizer)
            backend = tokenizer.backend_tokenizer
            pieces = list(map(tuple, json.loads(backend.to_str())["model"]["vocab"]))
            backend.model = type(backend.model)(pieces, tokenizer.unk_token_id)
        marks = {row: token for token, row in tokenizer.get_vocab().items() if _MADLAD_MARK.fullmatch(token)}
        return TextTokenizer(tokenizer, marks, self.has_two_tokenizers)

    def _prefix_text(self, source: str, target: str) -> str:
        return self.tag(target, as_target=True)

    def read_direction(self, input_ids: list[int], labels: list[int]) -> tuple[str | None, str | None]:
        # The tokenizer may put a lone space before the tag.
        return None, self._language_of(input_ids[:1]) or self._language_of(input_ids[1:2])
