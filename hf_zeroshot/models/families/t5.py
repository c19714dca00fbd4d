"""T5 and mT5: `translate German to French: X </s>` to `Y </s>`. A tag is the language's English name."""

import re
from functools import cached_property

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from hf_zeroshot.models.family import Aliases, Example, Family, LanguageResolver, Sentence, alias_key
from hf_zeroshot.models.metadata import ModelMetadata


class T5Family(Family):
    scheme = "t5"
    model_types = ("t5", "mt5")
    tags_are_tokens = False

    @classmethod
    def recognises(cls, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
        return config.model_type in cls.model_types

    @classmethod
    def make_aliases(
        cls, tokenizer: PreTrainedTokenizerBase, metadata: ModelMetadata, resolver: LanguageResolver
    ) -> Aliases:
        return resolver.named(metadata.languages)

    def _prefix_text(self, source: str, target: str) -> str:
        return f"translate {self.tag(source)} to {self.tag(target)}:"

    @cached_property
    def _prefixes(self) -> dict[tuple[str, str], list[int]]:
        return {}

    def _prefix(self, source: str, target: str) -> list[int]:
        if (source, target) not in self._prefixes:
            text = self._prefix_text(source, target)
            self._prefixes[source, target] = self.tokenizer.encode(text, add_special_tokens=False)
        return self._prefixes[source, target]

    def encoder_input(self, x: Sentence, target: str) -> list[int]:
        return [*self._prefix(x.language, target), *x.as_source, self.eos_id]

    def read_direction(self, input_ids: list[int], labels: list[int]) -> tuple[str | None, str | None]:
        names = re.match(r"translate (.+?) to (.+?):", self.tokenizer.decode(input_ids[:64]), re.IGNORECASE)
        if names is None or not all(len(self.aliases.get(alias_key(name), ())) == 1 for name in names.groups()):
            return None, None
        return self._shortest_code(self.tag(names[1])), self._shortest_code(self.tag(names[2]))

    def read_example(self, input_ids: list[int], labels: list[int], source: str, target: str) -> Example:
        prefix = self._prefix(source, target)
        words = input_ids[len(prefix) :] if input_ids[: len(prefix)] == prefix else input_ids
        return super().read_example(words, labels, source, target)

    def stock_call(self, source: str, target: str) -> dict[str, str]:
        return {"prefix": f"{self._prefix_text(source, target)} "}
