"""Encoder-decoder models that are told their languages by tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from hf_zeroshot.models.templates.template import Template
from hf_zeroshot.models.text_tokenizer import Sentence

_Frame = tuple[list[int], list[int]]  # the ids before and after a sentence


@dataclass(frozen=True, eq=False, kw_only=True)
class TagTemplate(Template):
    """Puts tags where two patterns say, such as `{src} X </s>` and `{tgt} Y </s>`.

    Attributes:
        source: The encoder's input, with X for the sentence. A tag stands first or last.
        target: The labels, with Y for the sentence. If a tag stands last, the shift rotates it to the front.
        start_id: The decoder's first token, unless a tag is.
        tag_is_typed: Whether users of the stock tokenizer type the tag before their text, or else set `src_lang`.
    """

    source: str
    target: str
    start_id: int
    tag_is_typed: bool = False
    _frames: dict[tuple[str, str, str], _Frame] = field(default_factory=dict, init=False, repr=False)

    def tag_id(self, language: str) -> int:
        return self.text_tokenizer.tokenizer.convert_tokens_to_ids(self.languages.tag(language, as_target=True))

    def _ids(self, word: str, source: str, target: str) -> list[int]:
        """Returns the ids that one word of a pattern stands for."""
        return [self.eos_id if word == "</s>" else self.tag_id(source if word == "{src}" else target)]

    def _frame(self, pattern: str, source: str, target: str) -> _Frame:
        if (pattern, source, target) not in self._frames:
            before, after = (
                [token for word in half.split() for token in self._ids(word, source, target)]
                for half in pattern.replace("Y", "X").split("X")
            )
            self._frames[pattern, source, target] = before, after
        return self._frames[pattern, source, target]

    def encoder_input(self, x: Sentence, target: str) -> list[int]:
        before, after = self._frame(self.source, x.language, target)
        return [*before, *x.as_source, *after]

    def labels(self, y: Sentence) -> list[int]:
        before, after = self._frame(self.target, y.language, y.language)
        return [*before, *y.as_target, *after]

    def prompt(self, target: str) -> list[int]:
        before, after = self._frame(self.target, target, target)
        return [after[-1] if self.fixed_start_id is None else self.start_id, *before]

    @property
    def tags_decoder(self) -> bool:
        return "{tgt}" in self.target

    @property
    def fixed_start_id(self) -> int | None:
        return None if self.target.endswith("{tgt}") else self.start_id

    def prompt_arguments(self, targets: Sequence[str], device: torch.device) -> dict[str, object]:
        if self.fixed_start_id is None:
            # Given as decoder_input_ids, the tag would get the checkpoint's own start token put before it.
            return {"decoder_start_token_id": [self.tag_id(target) for target in targets]}
        return {"decoder_input_ids": torch.tensor([self.prompt(target) for target in targets], device=device)}

    @cached_property
    def _tag_of_id(self) -> dict[int, str]:
        return {self.text_tokenizer.tokenizer.convert_tokens_to_ids(tag): tag for tag in self.languages.tags}

    def _language_at(self, word: str, pattern: str, ids: list[int]) -> str | None:
        if word not in pattern or not ids:
            return None
        tag = self._tag_of_id.get(ids[0] if pattern.startswith(word) else ids[-1])
        return tag and self.languages.code(tag)

    def read_direction(self, input_ids: list[int], labels: list[int]) -> tuple[str | None, str | None]:
        side = (self.target, labels) if self.tags_decoder else (self.source, input_ids)
        return self._language_at("{src}", self.source, input_ids), self._language_at("{tgt}", *side)

    def stock_call(self, source: str, target: str) -> dict[str, str]:
        tag = self.languages.tag(source if "{src}" in self.source else target)
        if self.tag_is_typed:
            return {"prefix": f"{tag} " if "{" in self.source else ""}
        # The tokenizer places whatever it takes for the source's tag, and M2M100's wants the bare code.
        call = {"src_lang": tag.strip("_") if self.text_tokenizer.numbered_tags else tag}
        if self.tags_decoder:
            setting = "decoder_start_token_id" if self.fixed_start_id is None else "forced_bos_token_id"
            call["generate"] = f', {setting}=tokenizer.convert_tokens_to_ids("{self.languages.tag(target)}")'
        return call
