"""What every family of checkpoints can do. Each file in `families/` says how one of them does it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Protocol

import numpy as np
import torch
from transformers import GenerationConfig, PretrainedConfig, PreTrainedTokenizerBase

from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.models.text_tokenizer import TextTokenizer
from hf_zeroshot.runtime.errors import UsageError

NO_TAG = ""
ANY_REGION = "xx"
DEFAULT_POSITIONS = 512

Aliases = dict[str, list[str]]  # each accepted spelling of a language -> the tags that it fits
FAMILIES: dict[str, type["Family"]] = {}  # by scheme; a subclass that names one enters itself


@dataclass(frozen=True, slots=True)
class Sentence:
    """Token ids without tags. The two lists differ only where each side has its own tokenizer."""

    language: str
    as_source: list[int]
    as_target: list[int]


@dataclass(frozen=True, slots=True)
class AnchoredSentence(Sentence):
    """A source with a real translation of it, which a family that `reads_anchors` is shown too. Others ignore it."""

    anchor: Sentence


@dataclass(frozen=True, slots=True)
class Example:
    x: Sentence
    y: Sentence


class LanguageResolver(Protocol):
    """What a family may ask about language codes. It is handed in, as an exported pipeline has no such library."""

    def tagged(self, tags: Mapping[str, str]) -> Aliases:
        """The spellings of each code, which lead to its tag."""

    def named(self, trained: Mapping[str, str]) -> Aliases:
        """The spellings of the common languages and the trained ones, which lead to their English names."""

    def untagged(self) -> Aliases:
        """Every language, with no tag."""

    def varieties(self, code: str) -> set[str]:
        """Every code for this language or a variety of it. None for a group, such as `mul` or `roa`."""


def alias_key(code: str) -> str:
    return code.strip().lower().replace("-", "_")


class Family:
    """How one kind of checkpoint is told its languages. By default, the decoder is told nothing.

    The exported pipeline holds a copy of every family, so their files import only torch and transformers, and their
    top-level names must differ.

    Args:
        config: The model's config, which `record` writes to.
        tokenizer: The model's tokenizer.
        manifest: What the model remembers of its training.
        aliases: What `make_aliases` gave, and the codes that were recorded or chosen.

    Example:
        >>> family = detect_family(model.config, tokenizer)
        >>> family.encoder_input(family.sentences(["Hallo"], "de")[0], "fr")
    """

    scheme: ClassVar[str]  # its name in a saved model
    model_types: ClassVar[tuple[str, ...]] = ()  # those whose backbone and head are known to give their own logits
    auto_class: ClassVar[str] = "AutoModelForSeq2SeqLM"
    encoder_tag: ClassVar[str | None] = None  # the value of `model.encoder_tag` that makes a new model of this family
    tags_decoder: ClassVar[bool] = False
    tags_are_pieces: ClassVar[bool] = False  # of the subword vocabulary, and not special tokens
    tags_are_tokens: ClassVar[bool] = True
    stock_tokenizers: ClassVar[Mapping[str, str]] = {}  # a checkpoint's own tokenizer class -> one that reads its files
    reads_anchors: ClassVar[bool] = False
    has_two_tokenizers = False
    needs_source_language = True
    prompt_length = 0  # about how many tokens of instruction surround each source
    cannot_align: str | None = None  # why the alignment terms are impossible, if they are
    cannot_extend: str | None = None  # why the vocabulary can't grow, if it can't

    def __init_subclass__(cls) -> None:
        if "scheme" in vars(cls):
            FAMILIES[cls.scheme] = cls

    def __init__(
        self, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, metadata: ModelMetadata, aliases: Aliases
    ) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.metadata = metadata
        self.aliases = aliases
        self.pad_id: int = tokenizer.pad_token_id
        self.eos_id: int = tokenizer.eos_token_id
        text_config = config if config.is_encoder_decoder else config.get_text_config()
        self.vocabulary_size: int = getattr(config, "decoder_vocab_size", None) or text_config.vocab_size
        self.max_positions: int = getattr(text_config, "max_position_embeddings", None) or DEFAULT_POSITIONS
        self._tag_ids: dict[str, int] = {}

    # Recognising a checkpoint.

    @classmethod
    def recognises(cls, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
        """Whether a checkpoint that we did not train is of this family. A subclass is asked before its parent."""
        return False

    @classmethod
    def make_aliases(
        cls, tokenizer: PreTrainedTokenizerBase, metadata: ModelMetadata, resolver: LanguageResolver
    ) -> Aliases:
        """What the checkpoint's languages may be called."""
        raise NotImplementedError

    @classmethod
    def choose_prompt(
        cls, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, metadata: ModelMetadata, prompt: str | None
    ) -> None:
        """Settles the manifest's prompt, given the recipe's."""
        if prompt is not None:
            raise UsageError(f"model.prompt is for decoder-only models, and this is a {config.model_type}. Remove it.")

    # Its languages.

    def fitting_tags(self, language: str) -> list[str]:
        """A region or a variant that the model does not tell apart is dropped. A script never is."""
        key = alias_key(language)
        if key in self.aliases:
            return self.aliases[key]
        name, *subtags = key.split("_")
        if subtags and subtags[0].isalpha() and len(subtags[0]) in (3, 4):
            looser = [f"{name}_{subtags[0]}"]
        else:
            looser = [f"{name}_{subtags[0]}", f"{name}_{ANY_REGION}", name] if subtags else []
        return next((self.aliases[spelling] for spelling in looser if spelling in self.aliases), [])

    def _source_tags(self, language: str) -> list[str]:
        tags = self.fitting_tags(language)
        is_untold = not self.needs_source_language and alias_key(language).split("_")[0] in self.aliases
        return [NO_TAG] if is_untold and len(tags) != 1 else tags

    def tag(self, language: str, *, as_target: bool = False) -> str:
        """The model's name for a language; `NO_TAG` for one that it can only read, and is not told."""
        tags = self.fitting_tags(language) if as_target else self._source_tags(language)
        if len(tags) > 1:
            raise UsageError(
                f"The code '{language}' fits several of this model's tags: {', '.join(tags)}. "
                f"Write one of them, or choose in the recipe with model.languages: {{{language}: {tags[0]}}}."
            )
        if not tags or (as_target and tags[0] == NO_TAG):
            known = [self.code(tag) for tag in self.tags]
            listed = ", ".join(known[:30]) + (", …" if len(known) > 30 else "")
            near = [tag for tag in self.fitting_tags(alias_key(language).split("_")[0]) if tag != NO_TAG]
            hint = f" If {near[0]} is what you mean, write that, or map to it in model.languages." if near else ""
            raise UsageError(
                f"This model does not know the {'target ' if as_target else ''}language '{language}'. It knows: "
                f"{listed}. Correct the code or, to fine-tune with a new language, list it in model.new_languages."
                + hint
            )
        return tags[0]

    def code(self, language: str) -> str:
        """The code that training used for this language, however it is spelt now."""
        tags = self.fitting_tags(language)
        if language in self.metadata.languages or len(tags) != 1 or tags[0] == NO_TAG:
            return language
        return next((code for code, tag in self.metadata.languages.items() if tag == tags[0]), language)

    def can_read(self, language: str) -> bool:
        return len(self._source_tags(language)) == 1

    def can_write(self, language: str) -> bool:
        tags = self.fitting_tags(language)
        return len(tags) == 1 and tags != [NO_TAG]

    def check(self, source: str, target: str) -> None:
        """Raises a `UsageError` unless the model can be asked for this direction."""
        self.tag(source)
        self.tag(target, as_target=True)

    def learn_sources(self, languages: Iterable[str]) -> None:
        """Before training: these become sources, where a checkpoint has few and is never told which it reads."""

    def record(self, directions: Iterable[tuple[str, str]], joined: Iterable[tuple[str, str]] = ()) -> None:
        """Note trained directions in the config, which every save then carries.

        `joined` are those that only `data.join_on` gave pairs to. One that ever had pairs of its own is not joined.
        """
        metadata, joined = self.metadata, list(joined)
        for source, target in (*directions, *joined):
            for language in (source, target):
                metadata.languages.setdefault(self.code(language), self.tag(language))
            direction = self.code(source), self.code(target)
            if direction not in metadata.directions:
                metadata.directions.append(direction)
                if (source, target) in joined:
                    metadata.joined.append(direction)
            elif direction in metadata.joined and (source, target) not in joined:
                metadata.joined.remove(direction)
        metadata.write(self.config)

    def new_tag(self, code: str, english_name: str) -> str:
        """The tag for a language that is being added."""
        return f"__{code}__" if self.tags_are_tokens else english_name

    @cached_property
    def tags(self) -> list[str]:
        return sorted({tag for tags in self.aliases.values() for tag in tags} - {NO_TAG})

    def tag_id(self, language: str) -> int:
        if language not in self._tag_ids:
            self._tag_ids[language] = self.tokenizer.convert_tokens_to_ids(self.tag(language, as_target=True))
        return self._tag_ids[language]

    @cached_property
    def _tag_of_id(self) -> dict[int, str]:
        return {self.tokenizer.convert_tokens_to_ids(tag): tag for tag in self.tags if self.tags_are_tokens}

    def _language_of(self, ids: list[int]) -> str | None:
        return self.code(self._tag_of_id[ids[0]]) if ids and ids[0] in self._tag_of_id else None

    def _shortest_code(self, tag: str) -> str:
        return self.code(min((code for code, tags in self.aliases.items() if tags == [tag]), key=len))

    # Text and ids.

    @cached_property
    def text_tokenizer(self) -> TextTokenizer:
        return TextTokenizer(self.tokenizer, self._tag_of_id, self.has_two_tokenizers)

    def vocabulary(self) -> dict[str, int]:
        return {**self.tokenizer.get_vocab(), **self.numbered_tags}

    @property
    def numbered_tags(self) -> dict[str, int]:
        """Tags that the tokenizer numbers by itself, from the end of its vocabulary."""
        return {}

    def tokenize(self, texts: Sequence[str], *, as_target: bool = False) -> list[list[int]]:
        return self.text_tokenizer.tokenize(texts, as_target=as_target)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.text_tokenizer.detokenize(ids)

    def sentences(self, texts: Sequence[str], language: str) -> list[Sentence]:
        sources = self.tokenize(texts)
        targets = self.tokenize(texts, as_target=True) if self.has_two_tokenizers else sources
        return [Sentence(language, source, target) for source, target in zip(sources, targets, strict=True)]

    def sentence(self, ids: Sequence[int], language: str, *, is_target: bool) -> Sentence:
        """The sentence within ids that were generated, or tokenised by someone else."""
        words = [token for token in ids if token not in self.text_tokenizer.control_ids]
        if not self.has_two_tokenizers:
            return Sentence(language, words, words)
        other = self.tokenize([self.detokenize(words)], as_target=not is_target)[0]
        return Sentence(language, other, words) if is_target else Sentence(language, words, other)

    # Where the tags go.

    def encoder_input(self, x: Sentence, target: str) -> list[int]:
        """What the network reads in order to translate `x` into `target`."""
        raise NotImplementedError

    def labels(self, y: Sentence) -> list[int]:
        return [*y.as_target, self.eos_id]

    def prompt(self, target: str) -> list[int]:
        """What the decoder is given before it chooses its first word."""
        return [self.start_id]

    @property
    def start_id(self) -> int:
        return self.config.decoder_start_token_id

    def decoder_input(self, y: Sentence) -> list[int]:
        return [*self.prompt(y.language), *y.as_target]

    def stock_row(self, x: Sentence, y: Sentence) -> dict[str, list[int]]:
        """`input_ids` and `labels`, as the model's own forward pass wants them."""
        return {"input_ids": self.encoder_input(x, y.language), "labels": self.labels(y)}

    def framed_length(self, example: Example) -> int:
        """How many of the model's positions the example needs."""
        return max(map(len, self.stock_row(example.x, example.y).values()))

    def row_lengths(self, sources: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The same from the lengths of `encoder_input` and `labels`, for many examples at once."""
        return np.maximum(sources, labels)

    def overhead(self, source: str, target: str) -> tuple[int, int]:
        """How many tokens the tags add to the encoder's input and to the labels."""
        return len(self.encoder_input(Sentence(source, [], []), target)), len(self.labels(Sentence(target, [], [])))

    def source_span(self, ids: list[int]) -> tuple[int, int]:
        """Where, in what `encoder_input` gave, the states that stand for the sentence start and end."""
        return 0, len(ids)

    def read_direction(self, input_ids: list[int], labels: list[int]) -> tuple[str | None, str | None]:
        """The languages that a tokenised row's tags name; None where they don't say."""
        return None, None

    def read_example(self, input_ids: list[int], labels: list[int], source: str, target: str) -> Example:
        return Example(self.sentence(input_ids, source, is_target=False), self.sentence(labels, target, is_target=True))

    # Decoding.

    def prompt_arguments(self, targets: Sequence[str], device: torch.device) -> dict[str, object]:
        """The arguments that make `generate` decode each row into its own language."""
        return {"decoder_input_ids": torch.tensor([self.prompt(target) for target in targets], device=device)}

    def adapt_generation(self, generation: GenerationConfig) -> None:
        """Makes a checkpoint's own settings fit for translating, in place."""

    def end_ids(self, configured: Sequence[int]) -> list[int]:
        """The tokens that end a translation, given those of the generation config."""
        return list(configured) or [self.eos_id]

    def ended(self, ids: list[int]) -> list[int]:
        """A translation that one of `end_ids` stopped, with `eos_id` as its last token."""
        return ids if ids[-1] == self.eos_id else [*ids, self.eos_id]

    def output_room(self, source_length: int) -> int:
        """How many positions are left for the decoder after an `encoder_input` of this length."""
        return self.max_positions

    # Using the model without this package.

    def has_stock_call(self, source: str, target: str) -> bool:
        return True

    def stock_call(self, source: str, target: str) -> dict[str, str]:
        """How the family's own documentation names the languages, for the card. Tests hold each against `Translator`.

        The keys are `prefix` (before the text), `src_lang` (to set on the tokenizer) and `generate` (more arguments).
        """
        raise NotImplementedError

    def ctranslate2_architecture(self) -> str:
        """The config class whose CTranslate2 loader copies the weights. It may add to the config what that reads."""
        return type(self.config).__name__

    def ctranslate2_start(self) -> int | None:
        """The token that an export starts its decoder with, if that is always the same."""
        return self.start_id
