"""Marian: `>>tgt<< X </s>` to `Y </s>`, or with one target no tag at all. It is never told its source."""

import logging
import re
from collections.abc import Iterable

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from hf_zeroshot.models.families.bart_layers import BartLayersFamily
from hf_zeroshot.models.family import NO_TAG, Aliases, LanguageResolver, Sentence, alias_key
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.runtime.errors import UsageError

_MARIAN_TAG = re.compile(r">>[\w-]+<<")
# Where a checkpoint names its sources, the aliases list them behind this word.
_FROM = "from "


def _marian_tags(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    return [token for token in tokenizer.get_vocab() if _MARIAN_TAG.fullmatch(token)]


def _declared_codes(languages: str | None) -> list[str]:
    """Converted checkpoints name one language, several joined by `+`, a group, or a path that ends in those."""
    return (languages or "").rpartition("/")[2].split("+")


def _source_key(language: str) -> str:
    return _FROM + alias_key(language).split("_")[0]


class MarianFamily(BartLayersFamily):
    scheme = "marian"
    model_types = ("marian",)
    tags_are_pieces = True
    has_two_tokenizers = True
    needs_source_language = False

    def __init__(
        self, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, metadata: ModelMetadata, aliases: Aliases
    ) -> None:
        super().__init__(config, tokenizer, metadata, aliases)
        self._sources = {key for key in aliases if key.startswith(_FROM)}
        if tokenizer.separate_vocabs or not config.share_encoder_decoder_embeddings:
            self.cannot_extend = "its source and target have separate vocabularies"
            self.cannot_align = f"{self.cannot_extend}, so its encoder can't read a target"

    @classmethod
    def recognises(cls, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
        return config.model_type == "marian" and type(tokenizer).__name__.startswith("Marian")

    @classmethod
    def make_aliases(
        cls, tokenizer: PreTrainedTokenizerBase, metadata: ModelMetadata, resolver: LanguageResolver
    ) -> Aliases:
        aliases = resolver.untagged() | resolver.tagged(cls._targets(tokenizer, resolver))
        declared = [resolver.varieties(code) for code in _declared_codes(tokenizer.source_lang)]
        if all(declared):
            trained = [{source, *resolver.varieties(source)} for source, _ in metadata.directions]
            aliases |= {_source_key(code): [NO_TAG] for codes in declared + trained for code in codes}
        return aliases

    @classmethod
    def _targets(cls, tokenizer: PreTrainedTokenizerBase, resolver: LanguageResolver) -> dict[str, str]:
        return {tag: tag for tag in _marian_tags(tokenizer)}

    def can_read(self, language: str) -> bool:
        return super().can_read(language) and (not self._sources or _source_key(language) in self._sources)

    def check(self, source: str, target: str) -> None:
        super().check(source, target)
        # A caller that does not know the source gives the target in its place.
        if source != target and not self.can_read(source):
            known = [*_declared_codes(self.tokenizer.source_lang), *(code for code, _ in self.metadata.directions)]
            raise UsageError(
                f"This model does not know the source language '{source}'. It translates from: "
                f"{', '.join(dict.fromkeys(known))}. Correct the code, or use a checkpoint for that language."
            )

    def learn_sources(self, languages: Iterable[str]) -> None:
        for language in languages:
            if super().can_read(language) and not self.can_read(language):
                logging.getLogger("hf_zeroshot.models").warning(
                    f"The checkpoint translates from {self.tokenizer.source_lang}, so it has to learn to read "
                    f"'{language}' from your data alone."
                )
                self._sources.add(_source_key(language))

    def new_tag(self, code: str, english_name: str) -> str:
        return f">>{code}<<"

    def encoder_input(self, x: Sentence, target: str) -> list[int]:
        return [self.tag_id(target), *x.as_source, self.eos_id]

    def read_direction(self, input_ids: list[int], labels: list[int]) -> tuple[str | None, str | None]:
        return None, self._language_of(input_ids[:1])

    def stock_call(self, source: str, target: str) -> dict[str, str]:
        return {"prefix": f"{self.tag(target)} "}

    def ctranslate2_architecture(self) -> str:
        if self.tokenizer.separate_vocabs:
            raise UsageError(
                "CTranslate2 does not convert a Marian model with separate vocabularies. Use --format pipeline."
            )
        return super().ctranslate2_architecture()


class OneTargetMarianFamily(MarianFamily):
    """`X </s>` to `Y </s>`. Its one "tag" names the target and is no token."""

    scheme = "marian_one_target"
    tags_are_tokens = False
    cannot_align = "it is a one-target Marian model: it has no language tags, and its encoder can't read a target"

    @classmethod
    def recognises(cls, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
        return super().recognises(config, tokenizer) and not _marian_tags(tokenizer)

    @classmethod
    def _targets(cls, tokenizer: PreTrainedTokenizerBase, resolver: LanguageResolver) -> dict[str, str]:
        declared = _declared_codes(tokenizer.target_lang)
        unknown = (code for code in resolver.untagged() if len(code) == 2)
        return {code: code for code in (declared if all(map(resolver.varieties, declared)) else unknown)}

    def new_tag(self, code: str, english_name: str) -> str:
        return NO_TAG

    def encoder_input(self, x: Sentence, target: str) -> list[int]:
        return [*x.as_source, self.eos_id]

    def stock_call(self, source: str, target: str) -> dict[str, str]:
        return {"prefix": ""}
