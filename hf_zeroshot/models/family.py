"""One class for each way of placing language tags. Nothing else knows where they go."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from hf_zeroshot.errors import UsageError
from hf_zeroshot.models.codec import Codec
from hf_zeroshot.models.manifest import Manifest

NO_TAG = ""
DEFAULT_POSITIONS = 512


@dataclass(frozen=True, slots=True)
class Sentence:
    """Token ids without tags. The two lists differ only where each side has its own tokenizer."""

    language: str
    as_source: list[int]
    as_target: list[int]


@dataclass(frozen=True, slots=True)
class Example:
    x: Sentence
    y: Sentence


def alias_key(code: str) -> str:
    return code.strip().lower().replace("-", "_")


class Family:
    """`src X </s>` to `tgt Y </s>`: M2M100, NLLB, mBART-50 and new models.

    `aliases` maps every accepted spelling of a language to the tags that it fits.
    """

    scheme = "source_tag"
    has_two_tokenizers = False
    needs_source_language = True
    cannot_align: str | None = None  # why the alignment terms are impossible, if they are

    def __init__(self, config: Any, tokenizer: Any, manifest: Manifest, aliases: dict[str, list[str]]) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.manifest = manifest
        self.aliases = aliases
        self.pad_id: int = tokenizer.pad_token_id
        self.eos_id: int = tokenizer.eos_token_id
        self.max_positions: int = getattr(config, "max_position_embeddings", None) or DEFAULT_POSITIONS
        self._tag_ids: dict[str, int] = {}

    def tag(self, language: str, *, as_target: bool = False) -> str:
        tags = self.aliases.get(alias_key(language), [])
        if len(tags) > 1:
            raise UsageError(
                f"The code '{language}' fits several of this model's tags: {', '.join(tags)}. "
                f"Write one of them, or choose in the recipe with model.languages: {{{language}: {tags[0]}}}."
            )
        if not tags or (as_target and tags[0] == NO_TAG):
            known = [self.code(tag) for tag in self.tags]
            listed = ", ".join(known[:30]) + (", …" if len(known) > 30 else "")
            raise UsageError(
                f"This model does not know the {'target ' if as_target else ''}language '{language}'. It knows: "
                f"{listed}. Correct the code or, to fine-tune with a new language, list it in model.new_languages."
            )
        return tags[0]

    def code(self, language: str) -> str:
        """The code that training used for this language, however it is spelt now."""
        tags = self.aliases.get(alias_key(language), [])
        if language in self.manifest.languages or len(tags) != 1 or tags[0] == NO_TAG:
            return language
        return next((code for code, tag in self.manifest.languages.items() if tag == tags[0]), language)

    def can_read(self, language: str) -> bool:
        return len(self.aliases.get(alias_key(language), ())) == 1

    def can_write(self, language: str) -> bool:
        return self.can_read(language) and self.tag(language) != NO_TAG

    def check(self, source: str, target: str) -> None:
        self.tag(source)
        self.tag(target, as_target=True)

    def record(self, directions: Iterable[tuple[str, str]], joined: Iterable[tuple[str, str]] = ()) -> None:
        """Note trained directions in the config, which every save then carries.

        `joined` are those that only `data.join_on` gave pairs to. One that ever had pairs of its own is not joined.
        """
        manifest, joined = self.manifest, list(joined)
        for source, target in (*directions, *joined):
            for language in (source, target):
                manifest.languages.setdefault(self.code(language), self.tag(language))
            direction = self.code(source), self.code(target)
            if direction not in manifest.directions:
                manifest.directions.append(direction)
                if (source, target) in joined:
                    manifest.joined.append(direction)
            elif direction in manifest.joined and (source, target) not in joined:
                manifest.joined.remove(direction)
        manifest.write(self.config)

    @cached_property
    def tags(self) -> list[str]:
        return sorted({tag for tags in self.aliases.values() for tag in tags} - {NO_TAG})

    @cached_property
    def _tag_of_id(self) -> dict[int, str]:
        return {self.tokenizer.convert_tokens_to_ids(tag): tag for tag in self.tags}

    @cached_property
    def codec(self) -> Codec:
        return Codec(self.tokenizer, self._tag_of_id, self.has_two_tokenizers)

    def vocabulary(self) -> dict[str, int]:
        # M2M100's tokenizer may keep its tags apart.
        return {**self.tokenizer.get_vocab(), **getattr(self.tokenizer, "lang_token_to_id", {})}

    def tag_id(self, language: str) -> int:
        if language not in self._tag_ids:
            self._tag_ids[language] = self.tokenizer.convert_tokens_to_ids(self.tag(language, as_target=True))
        return self._tag_ids[language]

    def tokenize(self, texts: Sequence[str], *, as_target: bool = False) -> list[list[int]]:
        return self.codec.tokenize(texts, as_target=as_target)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.codec.detokenize(ids)

    def sentences(self, texts: Sequence[str], language: str) -> list[Sentence]:
        sources = self.tokenize(texts)
        targets = self.tokenize(texts, as_target=True) if self.has_two_tokenizers else sources
        return [Sentence(language, source, target) for source, target in zip(sources, targets, strict=True)]

    def sentence(self, ids: Sequence[int], language: str, *, is_target: bool) -> Sentence:
        """The sentence within ids that were generated, or tokenised by someone else."""
        words = [token for token in ids if token not in self.codec.control_ids]
        if not self.has_two_tokenizers:
            return Sentence(language, words, words)
        other = self.tokenize([self.detokenize(words)], as_target=not is_target)[0]
        return Sentence(language, other, words) if is_target else Sentence(language, words, other)

    def encoder_input(self, x: Sentence, target: str) -> list[int]:
        return [self.tag_id(x.language), *x.as_source, self.eos_id]

    def labels(self, y: Sentence) -> list[int]:
        return [self.tag_id(y.language), *y.as_target, self.eos_id]

    def prompt(self, target: str) -> list[int]:
        """What the decoder is given before it chooses its first word."""
        return [self.start_id, self.tag_id(target)]

    @property
    def start_id(self) -> int:
        return self.eos_id if self.config.model_type == "mbart" else self.config.decoder_start_token_id

    def decoder_input(self, y: Sentence) -> list[int]:
        return [*self.prompt(y.language), *y.as_target]

    def prompt_arguments(self, targets: Sequence[str], device: torch.device) -> dict[str, Any]:
        """The arguments that make `generate` decode each row into its own language."""
        return {"decoder_input_ids": torch.tensor([self.prompt(target) for target in targets], device=device)}

    def overhead(self, source: str, target: str) -> tuple[int, int]:
        """How many tokens the tags add to the encoder's input and to the labels."""
        return len(self.encoder_input(Sentence(source, [], []), target)), len(self.labels(Sentence(target, [], [])))

    def read_direction(self, input_ids: list[int], labels: list[int]) -> tuple[str | None, str | None]:
        """The languages that a tokenised row's tags name; None where they don't say."""
        return self._language_of(input_ids[:1]), self._language_of(labels[:1])

    def read_example(self, input_ids: list[int], labels: list[int], source: str, target: str) -> Example:
        return Example(self.sentence(input_ids, source, is_target=False), self.sentence(labels, target, is_target=True))

    def stock_call(self, source: str, target: str) -> dict[str, str]:
        """How the family's own documentation names the languages. Tests hold each against `Translator`."""
        source_tag, target_tag = self.tag(source), self.tag(target)
        src_lang = target_tag if self.scheme == "target_tag" else source_tag
        if hasattr(self.tokenizer, "lang_code_to_token"):
            src_lang = src_lang.strip("_")
        prefixes = {
            "marian": f"{target_tag} ",
            "marian_one_target": "",
            "t5": f"translate {source_tag} to {target_tag}: ",
        }
        if self.scheme in prefixes:
            return {"prefix": prefixes[self.scheme]}
        argument = "decoder_start_token_id" if self.scheme == "mbart25" else "forced_bos_token_id"
        return {
            "src_lang": src_lang,
            "generate": f', {argument}=tokenizer.convert_tokens_to_ids("{target_tag}")',
        }

    def _language_of(self, ids: list[int]) -> str | None:
        return self.code(self._tag_of_id[ids[0]]) if ids and ids[0] in self._tag_of_id else None


class TargetTagFamily(Family):
    """`tgt X </s>` to `tgt Y </s>`: new models with `encoder_tag: target`."""

    scheme = "target_tag"

    def encoder_input(self, x: Sentence, target: str) -> list[int]:
        return [self.tag_id(target), *x.as_source, self.eos_id]

    def read_direction(self, input_ids: list[int], labels: list[int]) -> tuple[str | None, str | None]:
        return None, self._language_of(labels[:1])


class Mbart25Family(Family):
    """`X </s> src` to `Y </s> tgt`. The shift rotates the tag to the front."""

    scheme = "mbart25"

    def encoder_input(self, x: Sentence, target: str) -> list[int]:
        return [*x.as_source, self.eos_id, self.tag_id(x.language)]

    def labels(self, y: Sentence) -> list[int]:
        return [*y.as_target, self.eos_id, self.tag_id(y.language)]

    def prompt(self, target: str) -> list[int]:
        return [self.tag_id(target)]

    def decoder_input(self, y: Sentence) -> list[int]:
        return [*super().decoder_input(y), self.eos_id]

    def prompt_arguments(self, targets: Sequence[str], device: torch.device) -> dict[str, Any]:
        # Given as decoder_input_ids, the tag would get the checkpoint's own start token put before it.
        return {"decoder_start_token_id": [self.tag_id(target) for target in targets]}

    def read_direction(self, input_ids: list[int], labels: list[int]) -> tuple[str | None, str | None]:
        return self._language_of(input_ids[-1:]), self._language_of(labels[-1:])


class _UntaggedDecoderFamily(Family):
    def labels(self, y: Sentence) -> list[int]:
        return [*y.as_target, self.eos_id]

    def prompt(self, target: str) -> list[int]:
        return [self.start_id]


class MarianFamily(_UntaggedDecoderFamily):
    """`>>tgt<< X </s>` to `Y </s>`."""

    scheme = "marian"
    has_two_tokenizers = True
    needs_source_language = False

    def __init__(self, config: Any, tokenizer: Any, manifest: Manifest, aliases: dict[str, list[str]]) -> None:
        super().__init__(config, tokenizer, manifest, aliases)
        if tokenizer.separate_vocabs or not config.share_encoder_decoder_embeddings:
            self.cannot_align = "its source and target have separate vocabularies, so its encoder can't read a target"

    def encoder_input(self, x: Sentence, target: str) -> list[int]:
        return [self.tag_id(target), *x.as_source, self.eos_id]

    def read_direction(self, input_ids: list[int], labels: list[int]) -> tuple[str | None, str | None]:
        return None, self._language_of(input_ids[:1])


class OneTargetMarianFamily(MarianFamily):
    """`X </s>` to `Y </s>`. Its one "tag" names the target and is no token."""

    scheme = "marian_one_target"
    cannot_align = "it is a one-target Marian model: it has no language tags, and its encoder can't read a target"

    @cached_property
    def _tag_of_id(self) -> dict[int, str]:
        return {}

    def encoder_input(self, x: Sentence, target: str) -> list[int]:
        return [*x.as_source, self.eos_id]


class T5Family(_UntaggedDecoderFamily):
    """`translate German to French: X </s>` to `Y </s>`. A tag is the language's English name."""

    scheme = "t5"

    @cached_property
    def _tag_of_id(self) -> dict[int, str]:
        return {}

    @cached_property
    def _prefixes(self) -> dict[tuple[str, str], list[int]]:
        return {}

    def _prefix(self, source: str, target: str) -> list[int]:
        if (source, target) not in self._prefixes:
            self._prefixes[source, target] = self.tokenize([f"translate {self.tag(source)} to {self.tag(target)}:"])[0]
        return self._prefixes[source, target]

    def encoder_input(self, x: Sentence, target: str) -> list[int]:
        return [*self._prefix(x.language, target), *x.as_source, self.eos_id]

    def read_direction(self, input_ids: list[int], labels: list[int]) -> tuple[str | None, str | None]:
        names = re.match(r"translate (.+?) to (.+?):", self.tokenizer.decode(input_ids[:64]), re.IGNORECASE)
        if names is None or not all(alias_key(name) in self.aliases for name in names.groups()):
            return None, None
        return self._plain_code(names[1]), self._plain_code(names[2])

    def _plain_code(self, name: str) -> str:
        tags = self.aliases[alias_key(name)]
        return self.code(min((code for code, fits in self.aliases.items() if fits == tags), key=len))

    def read_example(self, input_ids: list[int], labels: list[int], source: str, target: str) -> Example:
        prefix = self._prefix(source, target)
        words = input_ids[len(prefix) :] if input_ids[: len(prefix)] == prefix else input_ids
        return super().read_example(words, labels, source, target)


FAMILIES = {
    family.scheme: family
    for family in (Family, TargetTagFamily, Mbart25Family, MarianFamily, OneTargetMarianFamily, T5Family)
}
