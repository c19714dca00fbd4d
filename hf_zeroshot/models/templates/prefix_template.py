"""Encoder-decoder models that are told their languages by text before the source."""

import re
from dataclasses import dataclass

from hf_zeroshot.models.language_tags import alias_key
from hf_zeroshot.models.templates.tag_template import TagTemplate
from hf_zeroshot.models.text_tokenizer import Example

_LONGEST_PREFIX = 64


@dataclass(frozen=True, eq=False, kw_only=True)
class PrefixTemplate(TagTemplate):
    """Tokenises a prefix, such as `translate {src} to {tgt}:`, and puts it before the source."""

    prefix: str
    source: str = "{prefix} X </s>"
    target: str = "Y </s>"

    def _prefix_text(self, source: str, target: str) -> str:
        tag = self.languages.tag
        return self.prefix.format(src=tag(source) if "{src}" in self.prefix else "", tgt=tag(target, as_target=True))

    def _ids(self, word: str, source: str, target: str) -> list[int]:
        if word != "{prefix}":
            return super()._ids(word, source, target)
        # Encoding a text leaves the fast tokenizer set to spell tags out, so the setting is given.
        text = self._prefix_text(source, target)
        return self.text_tokenizer.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False)

    def read_direction(self, input_ids: list[int], labels: list[int]) -> tuple[str | None, str | None]:
        if self.languages.are_tokens:
            # The tokenizer may put a lone space before the tag.
            return None, next(filter(None, (self._language_at("{tgt}", "{tgt}", [t]) for t in input_ids[:2])), None)
        text = self.text_tokenizer.tokenizer.decode(input_ids[:_LONGEST_PREFIX])
        names = re.match(self.prefix.format(src="(.+?)", tgt="(.+?)"), text, re.IGNORECASE)
        fits = [self.languages.aliases.get(alias_key(name), []) for name in names.groups()] if names else [[]]
        if any(len(tags) != 1 for tags in fits):
            return None, None
        source, target = (self.languages.shortest_code(tag) for (tag,) in fits)
        return source, target

    def read_example(self, input_ids: list[int], labels: list[int], source: str, target: str) -> Example:
        prefix, _ = self._frame(self.source, source, target)
        words = input_ids[len(prefix) :] if input_ids[: len(prefix)] == prefix else input_ids
        return super().read_example(words, labels, source, target)

    def stock_call(self, source: str, target: str) -> dict[str, str]:
        return {"prefix": f"{self._prefix_text(source, target)} "}
