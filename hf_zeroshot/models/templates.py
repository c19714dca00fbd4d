"""Puts an encoder-decoder model's language tags or prefix around its sentences."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from hf_zeroshot.models.languages import alias_key
from hf_zeroshot.models.tokenizer import Example, Sentence

if TYPE_CHECKING:
    import torch
    from transformers import GenerationConfig

    from hf_zeroshot.models.family import Family

IGNORED_LABEL = -100
_LONGEST_PREFIX = 64  # tokens


class Framing(ABC):
    """Frames a sentence's ids as one family's model wants them."""

    fixed_start_id: int | None = None  # the token that the decoder starts with, if it is the same for every target

    def __init__(self, family: Family) -> None:
        self.kind, self.languages, self.text_tokenizer = family.kind, family.languages, family.text_tokenizer
        self.eos_id, self.max_positions = family.eos_id, family.max_positions

    def check(self, source: str, target: str) -> None:
        """Raises a `UsageError` unless the model can be asked for this direction."""
        self.languages.check(source, target)

    @abstractmethod
    def encoder_input(self, x: Sentence, target: str) -> list[int]:
        """Returns what the network reads in order to translate `x` into `target`."""

    @abstractmethod
    def prompt(self, target: str) -> list[int]:
        """Returns what the decoder is given before it chooses its first word."""

    @abstractmethod
    def labels(self, y: Sentence) -> list[int]:
        """Returns the tokens that the decoder learns to predict."""

    def decoder_input(self, y: Sentence) -> list[int]:
        """Returns the labels, shifted right."""
        return self.prompt(y.language)[:1] + self.labels(y)[:-1]

    def stock_row(self, x: Sentence, y: Sentence) -> dict[str, list[int]]:
        """Returns `input_ids` and `labels`, as the model's own forward pass wants them."""
        return {"input_ids": self.encoder_input(x, y.language), "labels": self.labels(y)}


class Lengths(Framing):
    """Counts the positions that framed sentences take."""

    def framed_length(self, example: Example) -> int:
        """Counts the model's positions that an example needs."""
        source, labels = self.encoder_input(example.x, example.y.language), self.labels(example.y)
        return int(self.row_lengths(np.array(len(source)), np.array(len(labels))))

    def overhead(self, source: str, target: str) -> tuple[int, int]:
        """Counts the tokens that framing adds to the encoder's input and to the labels."""
        return len(self.encoder_input(Sentence(source, [], []), target)), len(self.labels(Sentence(target, [], [])))

    def row_lengths(self, sources: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Computes `framed_length` for many examples, from the lengths of their `encoder_input` and `labels`."""
        return np.maximum(sources, labels)

    def output_room(self, source_length: int) -> int:
        """Counts the positions that are left for the decoder after an `encoder_input` of this length."""
        return self.max_positions


class RowReading(Framing):
    """Reads the languages and the sentences back from rows that the user tokenised."""

    def source_span(self, ids: list[int]) -> tuple[int, int]:
        """Finds where, in an `encoder_input`, the states that stand for the sentence start and end."""
        return 0, len(ids)

    @abstractmethod
    def read_direction(self, input_ids: list[int], labels: list[int]) -> tuple[str | None, str | None]:
        """Returns the languages that a row names, with None where it doesn't say."""

    def read_example(self, input_ids: list[int], labels: list[int], source: str, target: str) -> Example:
        """Returns a row's two sentences, without their framing."""
        sentence = self.text_tokenizer.sentence
        return Example(sentence(input_ids, source, is_target=False), sentence(labels, target, is_target=True))


class Generating(Framing):
    """Tells a search how a translation starts and ends."""

    @property
    def tags_decoder(self) -> bool:
        """Tells whether `prompt` ends with the target's tag."""
        return False

    def prompt_arguments(self, targets: Sequence[str], device: torch.device) -> dict[str, object]:
        """Returns the arguments that make `generate` decode each row into its own language."""
        return {}

    def adapt_generation(self, generation: GenerationConfig) -> None:
        """Makes a checkpoint's own generation settings fit for translating, in place."""

    def end_ids(self, configured: Sequence[int]) -> list[int]:
        """Lists the tokens that end a translation, given those of the generation config."""
        return list(configured) or [self.eos_id]

    def ended(self, ids: list[int]) -> list[int]:
        """Gives a translation that one of `end_ids` stopped `eos_id` as its last token."""
        return ids if ids[-1] == self.eos_id else [*ids, self.eos_id]

    @abstractmethod
    def stock_call(self, source: str, target: str) -> dict[str, str]:
        """Returns the pieces of a plain transformers call that translates in this direction, for the model card.

        The keys are `setup` (lines to run first), `src_lang` (to set on the tokenizer), `prefix` (before the text) and
        `generate` (more arguments).
        """


class Template(Lengths, RowReading, Generating):
    """Does these four jobs for one kind of model. Their defaults are those of an encoder-decoder."""


_Frame = tuple[list[int], list[int]]  # the ids before and after a sentence


class TagTemplate(Template):
    """Puts tags where its kind's patterns say, such as `{src} X </s>` and `{tgt} Y </s>`."""

    def __init__(self, family: Family) -> None:
        super().__init__(family)
        self._frames: dict[tuple[str, str, str], _Frame] = {}
        if not self.kind.starts_from_tag:
            # mBART's own shift ignores the config, and T5 starts from padding.
            config = family.config
            start = self.eos_id if config.model_type == "mbart" else getattr(config, "decoder_start_token_id", None)
            self.fixed_start_id = family.pad_id if start is None else start

    def tag_id(self, language: str) -> int:
        return self.text_tokenizer.tokenizer.convert_tokens_to_ids(self.languages.tag(language, as_target=True))

    def _ids(self, words: str, source: str, target: str) -> list[int]:
        """Returns the ids that the words of a pattern stand for."""
        languages = {"{src}": source, "{tgt}": target}
        ends = {"<s>": self.text_tokenizer.tokenizer.bos_token_id, "</s>": self.eos_id}
        return [ends[word] if word in ends else self.tag_id(languages[word]) for word in words.split()]

    def _frame(self, pattern: str, source: str, target: str) -> _Frame:
        if (pattern, source, target) not in self._frames:
            before, after = re.split("[XY]", pattern)
            self._frames[pattern, source, target] = self._ids(before, source, target), self._ids(after, source, target)
        return self._frames[pattern, source, target]

    def encoder_input(self, x: Sentence, target: str) -> list[int]:
        before, after = self._frame(self.kind.source, x.language, target)
        return [*before, *x.as_source, *after]

    def labels(self, y: Sentence) -> list[int]:
        before, after = self._frame(self.kind.target, y.language, y.language)
        return [*before, *self.text_tokenizer.without_unknown(y.as_target), *after]

    def prompt(self, target: str) -> list[int]:
        before, _ = self._frame(self.kind.target, target, target)
        return [self.tag_id(target) if self.fixed_start_id is None else self.fixed_start_id, *before]

    @property
    def tags_decoder(self) -> bool:
        return self.fixed_start_id is None or "{tgt}" in self.kind.target

    def prompt_arguments(self, targets: Sequence[str], device: torch.device) -> dict[str, object]:
        import torch

        if self.fixed_start_id is None:
            # Given as decoder_input_ids, the tag would get the checkpoint's own start token put before it.
            return {"decoder_start_token_id": [self.tag_id(target) for target in targets]}
        return {"decoder_input_ids": torch.tensor([self.prompt(target) for target in targets], device=device)}

    @cached_property
    def _tag_of_id(self) -> dict[int, str]:
        return {self.text_tokenizer.tokenizer.convert_tokens_to_ids(tag): tag for tag in self.languages.tags}

    def _language_among(self, ids: list[int]) -> str | None:
        """Returns the language of the first tag among the ids."""
        tag = next(filter(None, map(self._tag_of_id.get, ids)), None)
        code = tag and self.languages.code(tag)
        # NLLB's and mBART's tags are codes themselves.
        return self.languages.shortest_code(tag) if tag and code and not code[0].isalpha() else code

    def read_direction(self, input_ids: list[int], labels: list[int]) -> tuple[str | None, str | None]:
        # A tag stands last, or first, or after a token that the tokenizer puts before a typed one.
        in_source, in_labels = (self._language_among([*ids[:2], *ids[-1:]]) for ids in (input_ids, labels))
        if "{tgt}" in self.kind.source:
            return None, in_labels if self.tags_decoder else in_source
        return in_source if "{src}" in self.kind.source else None, in_labels if self.tags_decoder else None

    def _typed_prefix(self, source: str, target: str) -> str:
        """Returns the text that a user of the stock tokenizer puts before the source."""
        source_tag = self.languages.tag(source) if "{src}" in self.kind.source else ""
        return self.kind.source.partition("X")[0].format(src=source_tag, tgt=self.languages.tag(target, as_target=True))

    def stock_call(self, source: str, target: str) -> dict[str, str]:
        call, numbered = {}, self.text_tokenizer.numbered_tags
        if self.kind.tags_are_typed:
            call["prefix"] = self._typed_prefix(source, target)
        elif "{" in self.kind.source:
            # The tokenizer places whatever it takes for the source's tag, and M2M100's wants the bare code.
            tag = self.languages.tag(source if "{src}" in self.kind.source else target)
            call["src_lang"] = tag.strip("_") if numbered else tag
            if numbered and tag not in numbered:
                # Its class has a fixed list of languages, which no saved file can add to.
                call["setup"] = (
                    f'tokenizer.lang_code_to_token["{call["src_lang"]}"] = "{tag}"\n'
                    f'tokenizer.lang_token_to_id["{tag}"] = tokenizer.convert_tokens_to_ids("{tag}")\n'
                )
        if self.tags_decoder:
            setting = "decoder_start_token_id" if self.fixed_start_id is None else "forced_bos_token_id"
            call["generate"] = f', {setting}=tokenizer.convert_tokens_to_ids("{self.languages.tag(target)}")'
        return call


class PrefixTemplate(TagTemplate):
    """Tokenises what stands before the source as text, such as `translate {src} to {tgt}:`."""

    def _ids(self, words: str, source: str, target: str) -> list[int]:
        if "{tgt}" not in words:
            return super()._ids(words, source, target)
        # Encoding a text leaves the fast tokenizer set to spell tags out, so the setting is given.
        text = self._typed_prefix(source, target).rstrip()
        return self.text_tokenizer.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False)

    def read_direction(self, input_ids: list[int], labels: list[int]) -> tuple[str | None, str | None]:
        if self.languages.are_tokens:
            # The tokenizer may put a lone space before the tag.
            return None, self._language_among(input_ids[:2])
        text = self.text_tokenizer.tokenizer.decode(input_ids[:_LONGEST_PREFIX])
        names = re.match(self.kind.source.partition(" X")[0].format(src="(.+?)", tgt="(.+?)"), text, re.IGNORECASE)
        fits = [self.languages.aliases.get(alias_key(name), []) for name in names.groups()] if names else [[]]
        if any(len(tags) != 1 for tags in fits):
            return None, None
        source, target = (self.languages.shortest_code(tag) for (tag,) in fits)
        return source, target

    def read_example(self, input_ids: list[int], labels: list[int], source: str, target: str) -> Example:
        prefix, _ = self._frame(self.kind.source, source, target)
        words = input_ids[len(prefix) :] if input_ids[: len(prefix)] == prefix else input_ids
        return super().read_example(words, labels, source, target)


class EncoderTemplate(TagTemplate):
    """Frames rows for a pretrained encoder's model, whose own forward pass can't start its decoder from a tag."""

    def stock_row(self, x: Sentence, y: Sentence) -> dict[str, list[int]]:
        """Puts the tag before the labels, from where the backbone moves it to the decoder's inputs."""
        return {"input_ids": self.encoder_input(x, y.language), "labels": self.prompt(y.language) + self.labels(y)}
