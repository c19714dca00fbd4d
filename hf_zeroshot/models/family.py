"""Describes each kind of checkpoint, and puts together the parts that stand between text and one model.

An exported pipeline carries this module, so it imports no library of language codes and opens no model's folder.
"""

from __future__ import annotations

import copy
import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.models.languages import NO_TAG, Aliases, LanguageTags, source_key
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.models.prompts import Prompt, PromptTemplate
from hf_zeroshot.models.templates import EncoderTemplate, PrefixTemplate, TagTemplate, Template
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


# M2M100, SMaLL-100, NLLB, mBART and new models, whose language tags are special tokens.

SMALL100_TOKENIZER = "SMALL100Tokenizer"
_SMALL100_NAME = re.compile(r"(?<![a-z])small[-_]?100(?![a-z0-9])", re.IGNORECASE)
_SPECIAL_TAG = re.compile(r"__[a-z]{2,3}([_-]\w+)*__|[a-z]{2,3}_[A-Z][A-Za-z]{1,3}")
# Tags that do not spell their language as everyone else does now.
_STANDARD_CODES = {"__ns__": "nso", "sat_Beng": "sat_Olck", "ajp_Arab": "apc_Arab_sout3123"}
_BART_LIKE = ("marian", "mbart", "m2m_100")


def tag_template(
    checkpoint: Checkpoint,
    aliases: Aliases,
    *,
    source: str,
    target: str,
    needs_source: bool = True,
    is_marian: bool = False,
) -> TagTemplate:
    """Makes the template of two patterns. A Marian checkpoint has two tokenizers, and its tags are typed as text."""
    tokenizer = checkpoint.tokenizer
    languages = LanguageTags(aliases, checkpoint.metadata, "{" in source, needs_source)
    tags = {tokenizer.convert_tokens_to_ids(tag): tag for tag in languages.tags if languages.are_tokens}
    return TagTemplate(
        languages=languages,
        text_tokenizer=TextTokenizer(tokenizer, tags, has_two_tokenizers=is_marian),
        eos_id=tokenizer.eos_token_id,
        max_positions=checkpoint.max_positions,
        source=source,
        target=target,
        start_id=checkpoint.start_id,
        tag_is_typed=is_marian,
    )


def _special_tags(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    tokens = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab(), *getattr(tokenizer, "lang_token_to_id", ())}
    return sorted(token for token in tokens if _SPECIAL_TAG.fullmatch(token))


def _aliases(checkpoint: Checkpoint, resolver: LanguageResolver) -> Aliases:
    tags = _special_tags(checkpoint.tokenizer)
    renamed = resolver.tagged({code: tag for tag, code in _STANDARD_CODES.items() if tag in tags})
    # A variety that was added, such as pt-BR, leaves `pt` to the tag that had it.
    varieties = {f"__{code}__" for code in checkpoint.metadata.languages if not code.isalpha()}
    first = resolver.tagged({tag: tag for tag in tags if tag not in varieties}) if varieties else {}
    return renamed | resolver.tagged({tag: tag for tag in tags}) | {key: fits for key, fits in first.items() if fits}


def _has_special_tags(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    return config.model_type in _BART_LIKE and bool(_special_tags(tokenizer))


def _is_mbart25(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    return config.model_type == "mbart" and type(tokenizer).__name__.startswith("MBartTokenizer")


def _is_small100(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Looks for its tokenizer's code, its name or its shape, since its files name M2M100's classes."""
    if config.model_type != "m2m_100" or not hasattr(tokenizer, "lang_token_to_id"):
        return False
    origin = Path(config.name_or_path)
    return (
        SMALL100_TOKENIZER in (type(tokenizer).__name__, tokenizer.init_kwargs.get("replaces"))
        or (bool(config.name_or_path) and (origin / "tokenization_small100.py").is_file())
        or bool(_SMALL100_NAME.search(origin.name))
        or (config.encoder_layers, config.decoder_layers) == (12, 3)
    )


SOURCE_TAG = FamilyKind(
    scheme="source_tag",
    model_types=_BART_LIKE,
    recognises=_has_special_tags,
    aliases=_aliases,
    template=partial(tag_template, source="{src} X </s>", target="{tgt} Y </s>"),
    encoder_tag="source",
)
# Only a new model is of this kind, and says so in its metadata.
TARGET_TAG = replace(
    SOURCE_TAG,
    scheme="target_tag",
    template=partial(tag_template, source="{tgt} X </s>", target="{tgt} Y </s>"),
    encoder_tag="target",
)
# The first tokenizers of NLLB put a source's tag last. Its decoder must still be given the target's first.
LEGACY_NLLB = FamilyKind(
    scheme="nllb_legacy",
    model_types=_BART_LIKE,
    recognises=lambda config, tokenizer: (
        config.model_type in _BART_LIKE and getattr(tokenizer, "legacy_behaviour", False)
    ),
    aliases=_aliases,
    template=partial(tag_template, source="X </s> {src}", target="{tgt} Y </s>"),
)
MBART25 = FamilyKind(
    scheme="mbart25",
    model_types=_BART_LIKE,
    recognises=_is_mbart25,
    aliases=_aliases,
    template=partial(tag_template, source="X </s> {src}", target="Y </s> {tgt}"),
)
SMALL100 = FamilyKind(
    scheme="small100",
    model_types=_BART_LIKE,
    recognises=_is_small100,
    aliases=_aliases,
    template=partial(tag_template, source="{tgt} X </s>", target="Y </s>", needs_source=False),
)


# Marian checkpoints, such as opus-mt. They are never told their source, and with one target they have no tags.

_TAG = re.compile(r">>[\w-]+<<")


def _tags(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    return [token for token in tokenizer.get_vocab() if _TAG.fullmatch(token)]


def _declared_codes(languages: str | None) -> list[str]:
    """Splits what a converted checkpoint names: one language, several joined by `+`, a group, or a path to those."""
    return (languages or "").rpartition("/")[2].split("+")


def _marian_aliases(checkpoint: Checkpoint, resolver: LanguageResolver) -> Aliases:
    tokenizer = checkpoint.tokenizer
    if tags := _tags(tokenizer):
        targets = resolver.tagged({tag: tag for tag in tags})
    else:
        # The one "tag" names the target and is no token. If the checkpoint doesn't say which, any code will do.
        codes = _declared_codes(tokenizer.target_lang)
        unknown = (code for code in resolver.untagged() if len(code) == 2)
        targets = resolver.tagged({code: code for code in (codes if all(map(resolver.varieties, codes)) else unknown)})
    declared = [resolver.varieties(code) for code in _declared_codes(tokenizer.source_lang)]
    trained = [{source, *resolver.varieties(source)} for source, _ in checkpoint.metadata.directions]
    sources = {source_key(code): [NO_TAG] for codes in declared + trained for code in codes} if all(declared) else {}
    return resolver.untagged() | targets | sources


def _is_marian(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    return config.model_type == "marian" and type(tokenizer).__name__.startswith("Marian")


def _has_one_target(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    return _is_marian(config, tokenizer) and not _tags(tokenizer)


MARIAN = FamilyKind(
    scheme="marian",
    model_types=("marian",),
    recognises=_is_marian,
    aliases=_marian_aliases,
    template=partial(tag_template, source="{tgt} X </s>", target="Y </s>", needs_source=False, is_marian=True),
    new_tag=">>{code}<<",
    tags_are_pieces=True,
)
ONE_TARGET_MARIAN = FamilyKind(
    scheme="marian_one_target",
    model_types=("marian",),
    recognises=_has_one_target,
    aliases=_marian_aliases,
    template=partial(tag_template, source="X </s>", target="Y </s>", needs_source=False, is_marian=True),
    new_tag=NO_TAG,
    tags_are_tokens=False,
    tags_are_pieces=True,
)


# T5 and mT5, whose prefix names both languages in English, and MADLAD-400, whose prefix is the target's tag.

_T5_TYPES = ("t5", "mt5")
_MADLAD_MARK = re.compile(r"<2([\w-]+)>")
# Other marks name a script, a country or a task.
_MADLAD_TAG = re.compile(r"<2([a-z]{2,3}([_-]\w+)*)>")


def _is_t5(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    return config.model_type in _T5_TYPES


def _t5_names(checkpoint: Checkpoint, resolver: LanguageResolver) -> Aliases:
    return resolver.named(checkpoint.metadata.languages)


def _t5_template(checkpoint: Checkpoint, aliases: Aliases) -> PrefixTemplate:
    return PrefixTemplate(
        languages=LanguageTags(aliases, checkpoint.metadata, are_tokens=False),
        text_tokenizer=TextTokenizer(checkpoint.tokenizer, {}, has_two_tokenizers=False),
        eos_id=checkpoint.tokenizer.eos_token_id,
        max_positions=checkpoint.max_positions,
        start_id=checkpoint.start_id,
        prefix="translate {src} to {tgt}:",
    )


def _madlad_tags(tokenizer: PreTrainedTokenizerBase) -> dict[str, str]:
    return {match[1]: match[0] for match in map(_MADLAD_TAG.fullmatch, tokenizer.get_vocab()) if match}


def _is_madlad(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    return _is_t5(config, tokenizer) and bool(_madlad_tags(tokenizer))


def _madlad_aliases(checkpoint: Checkpoint, resolver: LanguageResolver) -> Aliases:
    return resolver.tagged(_madlad_tags(checkpoint.tokenizer))


def _madlad_template(checkpoint: Checkpoint, aliases: Aliases) -> PrefixTemplate:
    tokenizer = checkpoint.tokenizer
    # T5Tokenizer gives an unknown character the id 2, which here ends the sentence.
    if tokenizer.eos_token_id in tokenizer.encode("\U000f0000", add_special_tokens=False):
        tokenizer = copy.deepcopy(tokenizer)
        backend = tokenizer.backend_tokenizer
        pieces = list(map(tuple, json.loads(backend.to_str())["model"]["vocab"]))
        backend.model = type(backend.model)(pieces, tokenizer.unk_token_id)
    marks = {row: token for token, row in tokenizer.get_vocab().items() if _MADLAD_MARK.fullmatch(token)}
    return PrefixTemplate(
        languages=LanguageTags(aliases, checkpoint.metadata, needs_source=False),
        text_tokenizer=TextTokenizer(tokenizer, marks, has_two_tokenizers=False),
        eos_id=tokenizer.eos_token_id,
        max_positions=checkpoint.max_positions,
        start_id=checkpoint.start_id,
        prefix="{tgt}",
    )


T5 = FamilyKind(
    scheme="t5",
    model_types=_T5_TYPES,
    recognises=_is_t5,
    aliases=_t5_names,
    template=_t5_template,
    new_tag="{name}",
    tags_are_tokens=False,
)
MADLAD = FamilyKind(
    scheme="madlad",
    model_types=_T5_TYPES,
    recognises=_is_madlad,
    aliases=_madlad_aliases,
    template=_madlad_template,
    new_tag="<2{code}>",
    tags_are_pieces=True,
)


# Decoder-only models. A tag is a language's English name, or for TranslateGemma the code that its template takes.

_LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3", "hunyuan_v1_dense", "granite", "phi3", "olmo2", "smollm3")
_GEMMAS = ("gemma", "gemma2", "gemma3", "gemma3_text")
_CAUSAL_TYPES = (*_LLAMA_LIKE, *_GEMMAS, "cohere", "cohere2", "gpt2", "gpt_neox", "mixtral", "qwen3_moe")
# An entry of the table of names in TranslateGemma's chat template.
_TEMPLATE_LANGUAGE = re.compile(r"""["']([a-z]{2,3}(?:-\w+)*)["']\s*:\s*["'][A-Z]""")


def _prompt_template(checkpoint: Checkpoint, aliases: Aliases) -> PromptTemplate:
    tokenizer, metadata = checkpoint.tokenizer, checkpoint.metadata
    if not tokenizer.is_fast or tokenizer.eos_token_id is None:
        raise UsageError("A decoder-only model needs a tokenizer.json with an end token. Use another one.")
    if metadata.chat and not tokenizer.chat_template:
        raise UsageError("This model is asked through its chat template. Put chat_template.jinja in its folder.")
    wording = Prompt(metadata.prompt, metadata.chat)
    languages = LanguageTags(aliases, metadata, are_tokens=False, needs_source=wording.names_source)
    separator, eos_id = wording.around_answer(tokenizer, languages.tag("en"))
    added = tokenizer.added_tokens_decoder
    controls = {row: token.content for row, token in added.items() if token.special or row == eos_id}
    return PromptTemplate(
        languages=languages,
        text_tokenizer=TextTokenizer(tokenizer, controls, has_two_tokenizers=False),
        eos_id=eos_id,
        max_positions=checkpoint.max_positions,
        wording=wording,
        separator=separator,
        pad_id=eos_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
    )


def _is_causal(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    from transformers.models.auto import modeling_auto

    is_causal = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not config.is_encoder_decoder
    return is_causal and config.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES


def _names(checkpoint: Checkpoint, resolver: LanguageResolver) -> Aliases:
    return resolver.named(checkpoint.metadata.languages, regions=True)


def _is_translategemma(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    return _is_causal(config, tokenizer) and "source_lang_code" in str(tokenizer.chat_template)


def _template_codes(checkpoint: Checkpoint, resolver: LanguageResolver) -> Aliases:
    codes = _TEMPLATE_LANGUAGE.findall(str(checkpoint.tokenizer.chat_template))
    aliases = resolver.tagged({code: code for code in codes or resolver.untagged() if codes or len(code) == 2})
    # Where several regions fit, the first will do: the template names them alike.
    return {name: tags[:1] for name, tags in aliases.items()}


CAUSAL = FamilyKind(
    scheme="causal",
    model_types=_CAUSAL_TYPES,
    recognises=_is_causal,
    aliases=_names,
    template=_prompt_template,
    new_tag="{name}",
    tags_are_tokens=False,
)
TRANSLATEGEMMA = FamilyKind(
    scheme="translategemma",
    model_types=_CAUSAL_TYPES,
    recognises=_is_translategemma,
    aliases=_template_codes,
    template=_prompt_template,
    new_tag="{code}",
    tags_are_tokens=False,
)


# A pretrained encoder with a decoder of ours.

_ENCODER_TYPES = ("bert", "xlm-roberta", "roberta", "camembert")


def is_bare_encoder(config: PretrainedConfig) -> bool:
    """Tells whether a checkpoint is an encoder of the BERT or XLM-R kind, which training gives a new decoder."""
    return config.model_type in _ENCODER_TYPES and not getattr(config, "is_decoder", False)


def has_pretrained_encoder(config: PretrainedConfig) -> bool:
    """Tells whether a model is such an encoder with the decoder that it was given here."""
    return config.model_type == "encoder-decoder" and hasattr(config, "zeroshot")


def _encoder_aliases(checkpoint: Checkpoint, resolver: LanguageResolver) -> Aliases:
    metadata = checkpoint.metadata
    targets = resolver.tagged({code: tag for code, tag in metadata.languages.items() if tag != NO_TAG})
    # An encoder whose card lists no language may be asked to read any.
    read = [*metadata.reads, *metadata.languages] if metadata.reads else []
    sources = {source_key(code): [NO_TAG] for language in read for code in (language, *resolver.varieties(language))}
    return resolver.untagged() | targets | sources


def _encoder_template(checkpoint: Checkpoint, aliases: Aliases) -> EncoderTemplate:
    tokenizer, written = checkpoint.tokenizer, checkpoint.config.decoder.vocab_size
    return EncoderTemplate(
        languages=LanguageTags(aliases, checkpoint.metadata, needs_source=False),
        text_tokenizer=TextTokenizer(tokenizer, {}, has_two_tokenizers=True, written=written),
        eos_id=tokenizer.eos_token_id,
        max_positions=checkpoint.max_positions,
        start_id=tokenizer.bos_token_id,
    )


PRETRAINED_ENCODER = FamilyKind(
    scheme="pretrained_encoder",
    model_types=("encoder-decoder",),
    recognises=lambda config, _: has_pretrained_encoder(config),
    aliases=_encoder_aliases,
    template=_encoder_template,
)


# A checkpoint belongs to the first that recognises it.
_IN_ORDER = (
    SMALL100,
    LEGACY_NLLB,
    MBART25,
    ONE_TARGET_MARIAN,
    MARIAN,
    SOURCE_TAG,
    TARGET_TAG,
    MADLAD,
    T5,
    TRANSLATEGEMMA,
    CAUSAL,
    PRETRAINED_ENCODER,
)
KINDS = {kind.scheme: kind for kind in _IN_ORDER}


def kind_of(metadata: ModelMetadata) -> FamilyKind:
    if metadata.scheme not in KINDS:
        raise UsageError(f"This model's family, '{metadata.scheme}', is from a newer hf-zeroshot. Upgrade to open it.")
    return KINDS[metadata.scheme]


def make_family(
    config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, metadata: ModelMetadata, aliases: Aliases
) -> Family:
    """Puts a family together once its metadata and aliases are known, as they are in an exported pipeline."""
    kind = kind_of(metadata)
    return Family(kind, config, tokenizer, metadata, kind.template(Checkpoint(config, tokenizer, metadata), aliases))
