"""Opens a CTranslate2 export's family without torch or transformers, which take seconds to import.

An export holds a description of what transformers would say of its config and its tokenizer. The classes here answer
from that description and the tokenizer's own files.
"""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from tokenizers import Tokenizer

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.stored import EXPORTED_CONFIG
from hf_zeroshot.models.family import make_family
from hf_zeroshot.models.metadata import ModelMetadata

DESCRIPTION = "zeroshot_export.json"
_FORMAT = 1
_TOKENIZER_ATTRIBUTES = (
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "unk_token_id",
    "unk_token",
    "all_special_ids",
    "all_special_tokens",
    "special_tokens_map",
    "is_fast",
)
_INNER_CONFIGS = ("text_config", "encoder", "decoder")
_TYPICAL_SOURCE, _TYPICAL_OUTPUT = 32, 80  # tokens
# What `clean_up_tokenization_spaces` removes.
_LOOSE_SPACE = re.compile(r" (?=[.?!,]|n't|'m|'s|'ve|'re)| (') ")
_GENERATION_TAG = re.compile(r"(\{%-?)\s*(end)?generation\s*(-?%\})")


def describe_export(folder: Path) -> None:
    """Adds the description to an export that has its weights, its configs and its tokenizer."""
    (folder / DESCRIPTION).write_text(json.dumps(_description(folder), ensure_ascii=False), encoding="utf-8")


def _description(folder: Path, tags: Mapping[str, str] | None = None, prompt: str | None = None) -> dict[str, Any]:
    import torch
    from transformers import GenerationConfig

    from hf_zeroshot.models.families import detect_family
    from hf_zeroshot.models.loading import load_config, load_tokenizer
    from hf_zeroshot.models.memory import decoding_bytes

    config = load_config(folder)
    tokenizer = load_tokenizer(folder, config)
    family = detect_family(config, tokenizer, tags, prompt)
    spaced = tokenizer.decode(tokenizer.encode("a .", add_special_tokens=False), skip_special_tokens=True)
    return {
        "format": _FORMAT,
        "config": _config_fields(config) | {"zeroshot": family.metadata.to_dict()},
        "generation_settings": list(vars(GenerationConfig())),
        "aliases": family.languages.aliases,
        "bytes_per_token": decoding_bytes(config, torch.float32, _TYPICAL_SOURCE, _TYPICAL_OUTPUT, 1) / _TYPICAL_SOURCE,
        "tokenizer": {
            **{name: getattr(tokenizer, name) for name in _TOKENIZER_ATTRIBUTES},
            "lang_token_to_id": family.text_tokenizer.numbered_tags,
            "chat_template": tokenizer.chat_template and tokenizer.get_chat_template(),
            "cleans_up_spaces": bool(tokenizer.clean_up_tokenization_spaces) and spaced == "a.",
        },
    }


def _config_fields(config: Any) -> dict[str, Any]:
    """Lists a config's fields with their defaults and their other names, as GPT-2's `n_positions` has one."""
    fields = json.loads(config.to_json_string(use_diff=False))
    fields.pop("_name_or_path", None)
    fields |= {name: getattr(config, name) for name in ("is_encoder_decoder", *config.attribute_map)}
    return fields | {
        name: _config_fields(getattr(config, name)) for name in _INNER_CONFIGS if name in config.sub_configs
    }


class Export:
    """Reads an export's folder.

    One from before version 0.4 has no description, so transformers makes it each time. It also does for a recipe's
    own `tags` or `prompt`.

    Attributes:
        target_tokens: CTranslate2's name for each id that the model writes.
        bytes_per_token: The memory that decoding takes, for each token of a source and each beam.
    """

    def __init__(self, folder: Path, tags: Mapping[str, str] | None = None, prompt: str | None = None) -> None:
        is_described = (folder / DESCRIPTION).exists() and not (tags or prompt)
        description = _read(folder / DESCRIPTION) if is_described else _description(folder, tags, prompt)
        if description["format"] > _FORMAT:
            raise UsageError(f"The export in {folder} is from a newer hf-zeroshot. Upgrade to open it.")
        self.folder = folder
        shared = filter(Path.exists, (folder / "shared_vocabulary.json", folder / "vocabulary.json"))
        self.target_tokens: list[str] = _read(next(shared, folder / "target_vocabulary.json"))
        self.bytes_per_token: float = description["bytes_per_token"]

        config = _Config(description["config"])
        if is_described:
            # Scoring may have changed the metadata since.
            config.zeroshot = _read(folder / EXPORTED_CONFIG)["zeroshot"]
        tokenizer = _Tokenizer(folder, description["tokenizer"], self.target_tokens)
        self.family = make_family(config, tokenizer, ModelMetadata.from_dict(config.zeroshot), description["aliases"])
        settings = dict.fromkeys(description["generation_settings"]) | _read(folder / "generation_config.json")
        self.generation_config = SimpleNamespace(**settings)


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes())


class _Config:
    """Stands in for a `PretrainedConfig`."""

    zeroshot: dict[str, Any]

    def __init__(self, fields: Mapping[str, Any]) -> None:
        for name, value in fields.items():
            setattr(self, name, _Config(value) if name in _INNER_CONFIGS and isinstance(value, dict) else value)

    def get_text_config(self) -> "_Config":
        return getattr(self, "text_config", self)


class _Tokenizer:
    """Stands in for a transformers tokenizer, as far as `TextTokenizer` and the templates use one to translate.

    Marian's and M2M100's are not fast: they look SentencePiece's pieces up in a vocabulary of their own.
    """

    unk_token_id: int
    all_special_ids: list[int]
    special_tokens_map: dict[str, str]
    is_fast: bool
    chat_template: str
    cleans_up_spaces: bool

    def __init__(self, folder: Path, attributes: Mapping[str, Any], tokens: Sequence[str]) -> None:
        vars(self).update(attributes)
        self._tokens = tokens
        if self.is_fast:
            self.backend_tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            self.backend_tokenizer.no_padding()
            self.backend_tokenizer.no_truncation()
        else:
            from sentencepiece import SentencePieceProcessor

            names = ["source.spm", "target.spm"] if (folder / "source.spm").exists() else ["sentencepiece.bpe.model"]
            self._pieces = [SentencePieceProcessor(str(folder / name)) for name in names]

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {token: row for row, token in enumerate(self._tokens)}

    @property
    def added_tokens_decoder(self) -> dict[int, Any]:
        return self.backend_tokenizer.get_added_tokens_decoder()

    def get_vocab(self) -> dict[str, int]:
        return self.backend_tokenizer.get_vocab() if self.is_fast else self._ids

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        if not isinstance(tokens, str):
            return list(map(self.convert_tokens_to_ids, tokens))
        row = self.backend_tokenizer.token_to_id(tokens) if self.is_fast else self._ids.get(tokens)
        return self.unk_token_id if row is None else row

    def convert_ids_to_tokens(self, row: int) -> str | None:
        return self.backend_tokenizer.id_to_token(row) if self.is_fast else self._tokens[row]

    def encode(self, text: str, add_special_tokens: bool = True, split_special_tokens: bool = False) -> list[int]:
        self.backend_tokenizer.encode_special_tokens = split_special_tokens
        return self.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def __call__(self, text: Sequence[str] = (), text_target: Sequence[str] = (), **_: bool) -> dict[str, Any]:
        rows = self._pieces[-1 if text_target else 0].encode(list(text_target or text), out_type=str)
        return {"input_ids": list(map(self.convert_tokens_to_ids, rows))}

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        if self.is_fast:
            text = self.backend_tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)
        else:
            pieces = [self._tokens[row] for row in ids if not (skip_special_tokens and row in self.all_special_ids)]
            # The conversion gives this name to a row that has no token.
            pieces = [piece for piece in pieces if not piece.startswith("<unused ")]
            text = self._pieces[0].decode_pieces(pieces).replace("▁", " ").strip()
        return _LOOSE_SPACE.sub(r"\1", text) if self.cleans_up_spaces else text

    def apply_chat_template(self, messages: Sequence[Mapping[str, object]], **variables: object) -> str:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(reason: str) -> NoReturn:
            raise ValueError(reason)

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        variables |= {"raise_exception": refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        # transformers' own tag only marks the answer, for training.
        source = _GENERATION_TAG.sub(
            lambda tag: f"{tag[1]} {'endif' if tag[2] else 'if true'} {tag[3]}", self.chat_template
        )
        variables |= {"tools": None, "documents": None, **self.special_tokens_map}
        return jinja.from_string(source).render(messages=messages, **variables)
