"""Describes each kind of checkpoint, and puts together the parts that stand between text and one model.

An exported pipeline carries this module, so it imports no library of language codes and opens no model's folder.
"""

from __future__ import annotations

import copy
import json
import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.models.languages import NO_TAG, Aliases, LanguageTags, source_aliases
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.models.prompts import Prompt, PromptTemplate
from hf_zeroshot.models.templates import EncoderTemplate, PrefixTemplate, TagTemplate, Template
from hf_zeroshot.models.tokenizer import TextTokenizer

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

logger = logging.getLogger("hf_zeroshot.models")

_DEFAULT_POSITIONS = 512
_T5_TASK = re.compile(r"translation_(\w+?)_to_(\w+)")
_MADLAD_MARK = re.compile(r"<2[\w-]+>")

_BART_LIKE = ("marian", "mbart", "m2m_100")
_T5_TYPES = ("t5", "mt5")
_LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3", "hunyuan_v1_dense", "granite", "phi3", "olmo2", "smollm3")
_GEMMAS = ("gemma", "gemma2", "gemma3", "gemma3_text")
_CAUSAL_TYPES = (*_LLAMA_LIKE, *_GEMMAS, "cohere", "cohere2", "gpt2", "gpt_neox", "mixtral", "qwen3_moe")
_ENCODER_TYPES = ("bert", "xlm-roberta", "roberta", "camembert")


@dataclass(frozen=True)
class FamilyKind:
    """Says how one kind of checkpoint is told its languages.

    Attributes:
        scheme: Its name in a saved model.
        model_types: The architectures whose backbone and head are known to give the model's own logits.
        source: The pattern of the encoder's input, with X for the sentence. A decoder-only model has a prompt instead.
        target: The pattern of the labels, with Y for the sentence.
        new_tag: The tag of a language that is added, from its `{code}` or its English `{name}`.
        tags_are_tokens: Whether tags are in the vocabulary.
        tags_are_typed: Whether users of the stock tokenizer type them before their text, so that they aren't special.
        starts_from_tag: Whether the target's tag is the decoder's first token.
    """

    scheme: str
    model_types: tuple[str, ...]
    source: str = ""
    target: str = "Y </s>"
    new_tag: str = "__{code}__"
    tags_are_tokens: bool = True
    tags_are_typed: bool = False
    starts_from_tag: bool = False


# M2M100, NLLB, mBART-50 and new models. As a tag, a bare code would break apart the words that contain it.
SOURCE_TAG = FamilyKind("source_tag", _BART_LIKE, "{src} X </s>", "{tgt} Y </s>")
TARGET_TAG = FamilyKind("target_tag", _BART_LIKE, "{tgt} X </s>", "{tgt} Y </s>")
# The first tokenizers of NLLB put a source's tag last. Its decoder must still be given the target's first.
LEGACY_NLLB = FamilyKind("nllb_legacy", _BART_LIKE, "X </s> {src}", "{tgt} Y </s>")
MBART25 = FamilyKind("mbart25", _BART_LIKE, "X </s> {src}", "Y </s> {tgt}", starts_from_tag=True)
SMALL100 = FamilyKind("small100", _BART_LIKE, "{tgt} X </s>")
MARIAN = FamilyKind("marian", ("marian",), "{tgt} X </s>", new_tag=">>{code}<<", tags_are_typed=True)
ONE_TARGET_MARIAN = replace(MARIAN, scheme="marian_one_target", source="X </s>", new_tag=NO_TAG, tags_are_tokens=False)
MADLAD = FamilyKind("madlad", _T5_TYPES, "{tgt} X </s>", new_tag="<2{code}>", tags_are_typed=True)
T5 = replace(MADLAD, scheme="t5", source="translate {src} to {tgt}: X </s>", new_tag="{name}", tags_are_tokens=False)
CAUSAL = FamilyKind("causal", _CAUSAL_TYPES, new_tag="{name}", tags_are_tokens=False)
TRANSLATEGEMMA = FamilyKind("translategemma", _CAUSAL_TYPES, new_tag="{code}", tags_are_tokens=False)
PRETRAINED_ENCODER = FamilyKind("pretrained_encoder", ("encoder-decoder",), "<s> X </s>", starts_from_tag=True)

_PROMPTED = (CAUSAL, TRANSLATEGEMMA)
KINDS = (
    SOURCE_TAG,
    TARGET_TAG,
    LEGACY_NLLB,
    MBART25,
    SMALL100,
    MARIAN,
    ONE_TARGET_MARIAN,
    MADLAD,
    T5,
    *_PROMPTED,
    PRETRAINED_ENCODER,
)


def kind_of(metadata: ModelMetadata) -> FamilyKind:
    """Returns the kind that a model recorded."""
    for kind in KINDS:
        if kind.scheme == metadata.scheme:
            return kind
    raise UsageError(f"This model's family, '{metadata.scheme}', is from a newer hf-zeroshot. Upgrade to open it.")


def is_bare_encoder(config: PretrainedConfig) -> bool:
    """Tells whether a checkpoint is an encoder of the BERT or XLM-R kind, which training gives a new decoder."""
    return config.model_type in _ENCODER_TYPES and not getattr(config, "is_decoder", False)


def has_pretrained_encoder(config: PretrainedConfig) -> bool:
    """Tells whether a model is such an encoder with the decoder that it was given here."""
    return config.model_type == "encoder-decoder" and hasattr(config, "zeroshot")


def text_config(config: PretrainedConfig) -> PretrainedConfig:
    """Returns the part of a config that describes what writes text: its decoder's, or its language model's."""
    if config.model_type == "encoder-decoder":
        return config.decoder
    return config if config.is_encoder_decoder else config.get_text_config()


@dataclass(frozen=True, eq=False)
class Family:
    """The parts that stand between text and one model. `detect_family` makes it, and nothing changes it."""

    kind: FamilyKind
    config: PretrainedConfig
    tokenizer: PreTrainedTokenizerBase
    languages: LanguageTags
    text_tokenizer: TextTokenizer
    eos_id: int  # the token that ends a translation
    max_positions: int  # the longest row that the model can hold

    @property
    def metadata(self) -> ModelMetadata:
        return self.languages.metadata

    @cached_property
    def template(self) -> Template:
        if self.kind in _PROMPTED:
            return PromptTemplate(self)
        if self.kind in (T5, MADLAD):
            return PrefixTemplate(self)
        return EncoderTemplate(self) if self.kind is PRETRAINED_ENCODER else TagTemplate(self)

    @property
    def pad_id(self) -> int:
        return self.eos_id if self.tokenizer.pad_token_id is None else self.tokenizer.pad_token_id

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

    def foreign_tokens(self, target: str, source_ids: Sequence[int]) -> tuple[int, ...]:
        """Lists the letters that were added for other languages, and that a translation must therefore not have.

        A model writes them wherever it once wrote `<unk>`. One that the source has may be part of a name, and is free.
        """
        if not (letters := self.metadata.added_letters):
            return ()
        foreign = set("".join(letters.values())) - set(letters.get(self.languages.code(target), ""))
        return tuple(sorted(set(self.tokenizer.convert_tokens_to_ids(list(foreign))).difference(source_ids)))

    def with_metadata(self, **changes: Any) -> Family:
        """Returns a copy with other values for some fields of `ModelMetadata`. The config is not written to."""
        return replace(self, languages=replace(self.languages, metadata=replace(self.metadata, **changes)))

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
        return replace(self, languages=replace(self.languages, aliases=self.languages.aliases | source_aliases(unread)))


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def make_family(
    config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, metadata: ModelMetadata, aliases: Aliases
) -> Family:
    """Puts a family together once its metadata and aliases are known, as they are in an exported pipeline."""
    kind, prompt = kind_of(metadata), Prompt(metadata.prompt, metadata.chat)
    # A new model reads only the languages that it has tags for, wherever its tags go.
    needs_source = prompt.names_source if kind in _PROMPTED else "{src}" in kind.source or kind is TARGET_TAG
    languages = LanguageTags(aliases, metadata, kind.tags_are_tokens, needs_source)
    eos_id = prompt.around_answer(tokenizer, languages.tag("en"))[1] if kind in _PROMPTED else tokenizer.eos_token_id
    positions = getattr(text_config(config), "max_position_embeddings", None) or _DEFAULT_POSITIONS
    text_tokenizer = _text_tokenizer(kind, config, tokenizer, languages, eos_id)
    return Family(kind, config, tokenizer, languages, text_tokenizer, eos_id, positions)


def _text_tokenizer(
    kind: FamilyKind, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, languages: LanguageTags, eos_id: int
) -> TextTokenizer:
    if kind is PRETRAINED_ENCODER:
        return TextTokenizer(tokenizer, {}, has_two_tokenizers=True, written=config.decoder.vocab_size)
    if kind in _PROMPTED:
        added = tokenizer.added_tokens_decoder
        tags = {row: token.content for row, token in added.items() if token.special or row == eos_id}
    elif kind is MADLAD:
        # T5Tokenizer gives an unknown character the id 2, which here ends the sentence.
        if tokenizer.eos_token_id in tokenizer.encode("\U000f0000", add_special_tokens=False):
            tokenizer = copy.deepcopy(tokenizer)
            backend = tokenizer.backend_tokenizer
            pieces = list(map(tuple, json.loads(backend.to_str())["model"]["vocab"]))
            backend.model = type(backend.model)(pieces, tokenizer.unk_token_id)
        tags = {row: token for token, row in tokenizer.get_vocab().items() if _MADLAD_MARK.fullmatch(token)}
    else:
        tags = {tokenizer.convert_tokens_to_ids(tag): tag for tag in languages.tags if kind.tags_are_tokens}
    return TextTokenizer(tokenizer, tags, has_two_tokenizers=kind in (MARIAN, ONE_TARGET_MARIAN))
