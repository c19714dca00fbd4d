"""A checkpoint as hf-zeroshot talks to it: its languages, its tokenizer, its template and its metadata."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol

from hf_zeroshot.models.languages import NO_TAG, Aliases, LanguageTags
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.models.templates import Template
from hf_zeroshot.models.tokenizer import TextTokenizer

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

logger = logging.getLogger("hf_zeroshot.models")

_DEFAULT_POSITIONS = 512
_T5_TASK = re.compile(r"translation_(\w+?)_to_(\w+)")


def text_config(config: PretrainedConfig) -> PretrainedConfig:
    """Returns the part of a config that describes what writes text: its decoder's, or its language model's."""
    if config.model_type == "encoder-decoder":
        return config.decoder
    return config if config.is_encoder_decoder else config.get_text_config()


class LanguageResolver(Protocol):
    """Works out the spellings of languages. It is handed in, since an exported pipeline has no library for that."""

    def tagged(self, tags: Mapping[str, str]) -> Aliases:
        """Leads the spellings of each code to its tag."""

    def named(self, trained: Mapping[str, str], *, regions: bool = False) -> Aliases:
        """Leads the spellings of the common and the trained languages to their English names."""

    def untagged(self) -> Aliases:
        """Lists every language, with no tag."""

    def varieties(self, code: str) -> set[str]:
        """Lists every code for a language or a variety of it, and none for a group such as `mul` or `roa`."""


@dataclass(frozen=True)
class Checkpoint:
    """What a model's files say, apart from its weights."""

    config: PretrainedConfig
    tokenizer: PreTrainedTokenizerBase
    metadata: ModelMetadata

    @property
    def max_positions(self) -> int:
        return getattr(text_config(self.config), "max_position_embeddings", None) or _DEFAULT_POSITIONS

    @property
    def start_id(self) -> int:
        """The decoder's first token. mBART's own shift ignores the config, and T5 starts from padding by default."""
        if self.config.model_type == "mbart":
            return self.tokenizer.eos_token_id
        start = getattr(self.config, "decoder_start_token_id", None)
        return self.tokenizer.pad_token_id if start is None else start


@dataclass(frozen=True)
class FamilyKind:
    """How to recognise one kind of checkpoint, and how to make its parts.

    Attributes:
        scheme: Its name in a saved model.
        model_types: The architectures whose backbone and head are known to give the model's own logits.
        recognises: Tells whether a checkpoint that hf-zeroshot has not trained is of this kind.
        aliases: Works out what the checkpoint's languages may be called.
        template: Makes the template, with its language tags and text tokenizer.
        new_tag: The tag of a language that is added, from its `{code}` or its English `{name}`.
        tags_are_tokens: Whether tags are in the vocabulary.
        tags_are_pieces: Whether they are in the subword model itself, and not special tokens.
        encoder_tag: The value of `model.encoder_tag` that makes a new model of this kind.
    """

    scheme: str
    model_types: tuple[str, ...]
    recognises: Callable[[PretrainedConfig, PreTrainedTokenizerBase], bool]
    aliases: Callable[[Checkpoint, LanguageResolver], Aliases]
    template: Callable[[Checkpoint, Aliases], Template]
    new_tag: str = "__{code}__"
    tags_are_tokens: bool = True
    tags_are_pieces: bool = False
    encoder_tag: str | None = None


@dataclass(frozen=True, eq=False)
class Family:
    """The parts that stand between text and one model. `detect_family` makes it, and nothing changes it."""

    kind: FamilyKind
    config: PretrainedConfig
    tokenizer: PreTrainedTokenizerBase
    metadata: ModelMetadata
    template: Template

    @property
    def languages(self) -> LanguageTags:
        return self.template.languages

    @property
    def text_tokenizer(self) -> TextTokenizer:
        return self.template.text_tokenizer

    @property
    def eos_id(self) -> int:
        return self.template.eos_id

    @property
    def pad_id(self) -> int:
        return self.eos_id if self.tokenizer.pad_token_id is None else self.tokenizer.pad_token_id

    @property
    def max_positions(self) -> int:
        return self.template.max_positions

    @property
    def vocabulary_size(self) -> int:
        """The number of tokens that the model can write."""
        config = text_config(self.config)
        return getattr(config, "decoder_vocab_size", None) or config.vocab_size

    @property
    def auto_class(self) -> str:
        return "AutoModelForSeq2SeqLM" if self.config.is_encoder_decoder else "AutoModelForCausalLM"

    @property
    def cannot_extend(self) -> str | None:
        """Why the vocabulary can't grow, if it can't."""
        is_separate = getattr(self.tokenizer, "separate_vocabs", False)
        if is_separate or not getattr(self.config, "share_encoder_decoder_embeddings", True):
            return "its source and target have separate vocabularies"
        return None

    @property
    def cannot_align(self) -> str | None:
        """Why the alignment terms are impossible, if they are."""
        if self.cannot_extend:
            return f"{self.cannot_extend}, so its encoder can't read a target"
        if self.kind.new_tag == NO_TAG:
            return "it is a one-target Marian model: it has no language tags, and its encoder can't read a target"
        if self.config.model_type not in self.kind.model_types:
            return f"hf-zeroshot can't run the layers and the head of a '{self.config.model_type}' apart"
        return None

    @property
    def known_languages(self) -> list[str]:
        """The codes of the languages that the model is known to have learnt. For a stock language model, none."""
        languages = self.languages
        if self.metadata.trimmed_to:
            return list(self.metadata.trimmed_to)
        if languages.lists_its_languages:
            targets = map(languages.shortest_code, languages.tags)
            return list(dict.fromkeys([*languages.recorded, *self.metadata.reads, *languages.sources, *targets]))
        tasks = map(_T5_TASK.fullmatch, getattr(self.config, "task_specific_params", None) or ())
        declared = [languages.code(code) for task in tasks if task for code in task.groups()]
        return list(dict.fromkeys([*languages.recorded, *declared]))

    def warn_of_untrained(self, codes: Iterable[str]) -> None:
        """Warns once of each language that the prompt can name but that the model is not known to have learnt."""
        if self.languages.lists_its_languages or not (known := self.known_languages):
            return
        for code in codes:
            if self.languages.can_write(code) and self.languages.tag(code) not in map(self.languages.tag, known):
                _warn_once(
                    f"This model was trained to translate {', '.join(known)}, but not '{code}'. "
                    "It may answer badly or in another language, so check its output."
                )

    def with_metadata(self, **changes: Any) -> Family:
        """Returns a copy with other values for some fields of `ModelMetadata`. The config is not written to."""
        metadata = replace(self.metadata, **changes)
        languages = replace(self.languages, metadata=metadata)
        return replace(self, metadata=metadata, template=replace(self.template, languages=languages))

    def with_directions(self, trained: Iterable[tuple[str, str]], joined: Iterable[tuple[str, str]] = ()) -> Family:
        """Returns a copy whose metadata also lists these directions, or this family if it lists them already.

        `joined` are those that only `data.join_on` gave pairs to. One that ever had pairs of its own is not joined.
        """
        family, joined = self, list(joined)
        for direction in (*trained, *joined):
            for language in direction:
                if (code := family.languages.code(language)) not in family.metadata.languages:
                    tags = {**family.metadata.languages, code: family.languages.tag(language)}
                    reads = tuple(other for other in family.metadata.reads if other != code)
                    family = family.with_metadata(languages=tags, reads=reads)
            metadata, spelt = family.metadata, tuple(map(family.languages.code, direction))
            if spelt not in metadata.directions:
                now_joined = (*metadata.joined, spelt) if direction in joined else metadata.joined
                family = family.with_metadata(directions=(*metadata.directions, spelt), joined=now_joined)
            elif spelt in metadata.joined and direction not in joined:
                family = family.with_metadata(joined=tuple(other for other in metadata.joined if other != spelt))
        return family

    def with_sources(self, codes: Iterable[str]) -> Family:
        """Returns a copy that accepts these sources, for training a Marian checkpoint that reads only some."""
        unread = self.languages.unread(dict.fromkeys(codes))
        for code in unread:
            _warn_once(f"The checkpoint was not made to read '{code}', so it has to learn that from your data alone.")
        return replace(self, template=replace(self.template, languages=self.languages.with_sources(unread)))


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
