"""Adding languages to a checkpoint: a tag for each, and the characters that its tokenizer lacks."""

import json
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from sentencepiece import sentencepiece_model_pb2
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_zeroshot.languages.codes import full_english_name
from hf_zeroshot.models.backbone import backbone_of
from hf_zeroshot.models.detection import detect_family
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.language_tags import NO_TAG, alias_key
from hf_zeroshot.runtime.errors import UsageError

# Loses to any piece that a unigram model already has.
_RARE_PIECE_SCORE = -30.0


def add_languages(
    model: PreTrainedModel, family: Family, related: Mapping[str, str | None], texts: Sequence[str], scratch: Path
) -> tuple[Family, list[int]]:
    """Extends the model in place. Returns its new family, and the embedding rows that are new.

    `related` maps each language to the one that its tag starts from, or to None for the mean of all tags. A language
    that has a tag already gets only its characters. `texts` are in these languages. The new tokenizer's files go
    under `scratch`.
    """
    if family.cannot_extend:
        raise UsageError(f"Can't add a language to this checkpoint: {family.cannot_extend}. Use a multilingual one.")
    tags = {
        code: family.new_tag(code, full_english_name(code))
        for code, like in related.items()
        if _needs_tag(family, code, like)
    }
    parents = {
        tag: [family.languages.tag(like, as_target=True)] if (like := related[code]) else family.languages.tags
        for code, tag in tags.items()
        if family.languages.are_tokens
    }
    old_rows, characters = family.text_tokenizer.vocabulary(), _missing_characters(family, texts)
    family.metadata.languages |= tags
    family.metadata.write(model.config)
    if not parents and not characters:
        return detect_family(model.config, family.tokenizer), []

    tokenizer = _extended_tokenizer(family, characters, list(parents), Path(tempfile.mkdtemp(dir=scratch)))
    rows = detect_family(model.config, tokenizer).vocabulary()
    origins = {
        row: [old_rows[parent] for parent in parents.get(token, [token]) if parent in old_rows]
        for token, row in rows.items()
    }
    _rebuild_embeddings(model, origins)
    return detect_family(model.config, tokenizer), sorted(row for token, row in rows.items() if token not in old_rows)


def _needs_tag(family: Family, code: str, like: str | None) -> bool:
    """With `like`, a regional variety such as pt-BR gets a tag of its own, though it would fit its language's."""
    fits = family.languages.aliases.get(alias_key(code), []) if like else family.languages.fitting_tags(code)
    if len(fits) > 1:
        family.languages.tag(code, as_target=True)
    return fits in ([], [NO_TAG])


def _extended_tokenizer(
    family: Family, characters: list[str], tags: list[str], folder: Path
) -> PreTrainedTokenizerBase:
    family.tokenizer.save_pretrained(folder)
    pieces = tags if family.kind.tags_are_pieces else []
    if family.tokenizer.is_fast:
        _extend_tokenizer_json(folder, characters, pieces)
    else:
        _extend_sentencepiece(folder, characters, pieces, family.text_tokenizer.numbered_tags)
    tokenizer = type(family.tokenizer).from_pretrained(folder)
    if tags and not pieces:
        tokenizer.add_special_tokens({"extra_special_tokens": tags}, replace_extra_special_tokens=False)
    return tokenizer


def _missing_characters(family: Family, texts: Sequence[str]) -> list[str]:
    tokenizer = family.tokenizer
    normalizer = tokenizer.backend_tokenizer.normalizer if tokenizer.is_fast else None
    pieces = getattr(tokenizer, "sp_model", None) or getattr(tokenizer, "spm_source", None)
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(normalizer.normalize_str(text) if normalizer else pieces.normalize(text) if pieces else text)
    characters = sorted(character for character in counts if not character.isspace() and character != "▁")
    sentences = family.text_tokenizer.sentences(characters, "")
    return [
        c for c, s in zip(characters, sentences, strict=True) if tokenizer.unk_token_id in s.as_source + s.as_target
    ]


def _read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def _extend_tokenizer_json(folder: Path, characters: list[str], tags: list[str]) -> None:
    """As pieces of the subword model: an added token would cut the word that it is in."""
    saved = _read(folder / "tokenizer.json")
    vocab = saved["model"]["vocab"]
    # Added tokens join the model's own list first, so that they keep their ids.
    added = [
        token["content"]
        for token in sorted(saved["added_tokens"], key=lambda token: token["id"])
        if token["id"] >= len(vocab)
    ] + tags
    if isinstance(vocab, dict):
        for token in added + characters:
            vocab.setdefault(token, len(vocab))
    else:
        vocab += [[token, 0.0] for token in added] + [[character, _RARE_PIECE_SCORE] for character in characters]
    (folder / "tokenizer.json").write_text(json.dumps(saved), encoding="utf-8")


def _extend_sentencepiece(folder: Path, characters: list[str], tags: list[str], numbered_tags: dict[str, int]) -> None:
    for path in (*folder.glob("*.spm"), *folder.glob("*.bpe.model")):
        proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
        present = {piece.piece for piece in proto.pieces}
        lowest = min(piece.score for piece in proto.pieces)
        for character in characters:
            if character not in present:
                proto.pieces.add(piece=character, score=lowest)
        path.write_bytes(proto.SerializeToString())
    vocab = _read(folder / "vocab.json")
    size = len(vocab)
    for token in characters + tags:
        vocab.setdefault(token, len(vocab))
    (folder / "vocab.json").write_text(json.dumps(vocab), encoding="utf-8")
    # M2M100 numbers its tags from the end of this vocabulary, so they move up. Listing them keeps their ids taken.
    config = _read(folder / "tokenizer_config.json")
    added = {row: {"content": tag, "special": True} for tag, row in numbered_tags.items()}
    added |= {int(row): token for row, token in config["added_tokens_decoder"].items()}
    config["added_tokens_decoder"] = {row + (len(vocab) - size) * (row >= size): token for row, token in added.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8")
    (folder / "added_tokens.json").unlink(missing_ok=True)


@torch.no_grad()
def _rebuild_embeddings(model: PreTrainedModel, origins: dict[int, list[int]]) -> None:
    """Row r takes the mean of the old rows `origins[r]`; without any, a random row of the usual size."""
    size = max(len(model.get_input_embeddings().weight), max(origins) + 1)
    was_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    old_head = model.get_output_embeddings().weight.clone()
    model.resize_token_embeddings(size, mean_resizing=False)
    if not was_tied:
        # Resizing ties the two where the config says so, though the checkpoint's differ.
        head = old_head.new_zeros(size, old_head.size(1))
        head[: len(old_head)] = old_head
        model.get_output_embeddings().weight = torch.nn.Parameter(head)
    moved = {row: rows for row, rows in origins.items() if rows and rows != [row]}
    fresh = [row for row, rows in origins.items() if not rows]
    generator = torch.Generator().manual_seed(0)
    for weight in backbone_of(model).embeddings():
        spread, mean = torch.std_mean(weight[: len(old_head)], dim=0)
        _move_rows(weight, moved)
        weight[fresh] = mean + spread * torch.randn(len(fresh), weight.size(1), generator=generator)
    if (bias := getattr(model, "final_logits_bias", None)) is not None:
        _move_rows(bias[0], moved)
        bias[0, fresh] = 0


def _move_rows(matrix: torch.Tensor, origins: dict[int, list[int]]) -> None:
    if origins:
        matrix[list(origins)] = torch.stack([matrix[rows].mean(0) for rows in origins.values()])


def embedding_weights(model: PreTrainedModel) -> list[torch.Tensor]:
    return backbone_of(model).embeddings()
