"""What every template does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from transformers import GenerationConfig

from hf_zeroshot.models.language_tags import LanguageTags
from hf_zeroshot.models.text_tokenizer import Example, Sentence, TextTokenizer


@dataclass(frozen=True, eq=False, kw_only=True)
class Template(ABC):
    """Frames a sentence's ids as one kind of model wants them, and reads such rows back.

    The defaults here are those of an encoder-decoder model.

    Attributes:
        eos_id: The token that ends a translation.
        max_positions: The longest row that the model can hold.
    """

    languages: LanguageTags
    text_tokenizer: TextTokenizer
    eos_id: int
    max_positions: int

    prompt_length: ClassVar[int] = 0  # about how many tokens of instruction surround each source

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

    # Lengths.

    def framed_length(self, example: Example) -> int:
        """Counts the model's positions that an example needs."""
        return max(map(len, self.stock_row(example.x, example.y).values()))

    def overhead(self, source: str, target: str) -> tuple[int, int]:
        """Counts the tokens that framing adds to the encoder's input and to the labels."""
        return len(self.encoder_input(Sentence(source, [], []), target)), len(self.labels(Sentence(target, [], [])))

    def row_lengths(self, sources: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Computes `framed_length` for many examples, from the lengths of their `encoder_input` and `labels`."""
        return np.maximum(sources, labels)

    def output_room(self, source_length: int) -> int:
        """Counts the positions that are left for the decoder after an `encoder_input` of this length."""
        return self.max_positions

    # Reading rows that the user tokenised.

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

    # Decoding.

    @property
    def tags_decoder(self) -> bool:
        """Tells whether `prompt` ends with the target's tag."""
        return False

    @property
    def fixed_start_id(self) -> int | None:
        """The token that the decoder starts with, if it is the same for every target."""
        return None

    def prompt_arguments(self, targets: Sequence[str], device: torch.device) -> dict[str, object]:
        """Returns the arguments that make `generate` decode each row into its own language."""
        return {}

    def adapt_generation(self, generation: GenerationConfig) -> None:  # noqa: B027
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

        The keys are `prefix` (before the text), `src_lang` (to set on the tokenizer) and `generate` (more arguments).
        """
