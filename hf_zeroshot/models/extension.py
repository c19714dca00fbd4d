"""Adding languages to a checkpoint: a tag for each, and the characters that its tokenizer lacks."""

import json
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from sentencepiece import sentencepiece_model_pb2

from hf_zeroshot.errors import UsageError
from hf_zeroshot.languages import english_name, is_language
from hf_zeroshot.models.detection import detect_family
from hf_zeroshot.models.family import NO_TAG, Family, alias_key

# Loses to any piece that a unigram model already has.
_RARE_PIECE_SCORE = -30.0


def add_languages(
    model: Any, family: Family, related: Mapping[str, str], texts: Sequence[str], scratch: Path
) -> tuple[Family, list[int]]:
    """Extends the model in place. Returns its new family, and the embedding rows that are new.

    `related` maps each new language to the one that its tag starts from. `texts` are in the new languages.
    The new tokenizer's files go under `scratch`.
    """
    if family.cannot_align:
        raise UsageError(f"Can't add a language to this checkpoint: {family.cannot_align}. Use a multilingual one.")
    tags = {code: _new_tag(family, code) for code in related}
    parents = {tags[code]: family.tag(like, as_target=True) for code, like in related.items()}
    tag_tokens = [] if family.scheme == "t5" else list(tags.values())

    old_rows = family.vocabulary()
    folder = Path(tempfile.mkdtemp(dir=scratch))
    family.tokenizer.save_pretrained(folder)
    characters = _missing_characters(family, texts)
    if family.tokenizer.is_fast:
        _extend_tokenizer_json(folder, characters)
    else:
        numbered_tags = getattr(family.tokenizer, "lang_token_to_id", {})
        _extend_sentencepiece(folder, characters, tag_tokens if family.scheme == "marian" else [], numbered_tags)
    tokenizer = type(family.tokenizer).from_pretrained(folder)
    if family.scheme != "marian" and tag_tokens:
        tokenizer.add_special_tokens({"extra_special_tokens": tag_tokens}, replace_extra_special_tokens=False)

    family.manifest.languages |= tags
    family.manifest.write(model.config)
    extended = detect_family(model.config, tokenizer)
    rows = extended.vocabulary()
    _rebuild_embeddings(model, {row: old_rows.get(parents.get(token, token)) for token, row in rows.items()})
    return extended, sorted(row for token, row in rows.items() if token not in old_rows)


def _new_tag(family: Family, code: str) -> str:
    known = family.aliases.get(alias_key(code), [NO_TAG])
    if family.scheme == "t5":
        # T5 is told its languages in words, so only characters can be missing.
        return english_name(code) if is_language(code) and "[" not in english_name(code) else code
    if known != [NO_TAG]:
        raise UsageError(
            f"model.new_languages: the checkpoint already has '{code}', as {known[0]}. Remove it from there."
        )
    return f">>{code}<<" if family.scheme == "marian" else f"__{code}__"


def _missing_characters(family: Family, texts: Sequence[str]) -> list[str]:
    tokenizer = family.tokenizer
    normalizer = tokenizer.backend_tokenizer.normalizer if tokenizer.is_fast else None
    pieces = getattr(tokenizer, "sp_model", None) or getattr(tokenizer, "spm_source", None)
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(normalizer.normalize_str(text) if normalizer else pieces.normalize(text) if pieces else text)
    characters = sorted(character for character in counts if not character.isspace() and character != "▁")
    sentences = family.sentences(characters, "")
    return [
        c for c, s in zip(characters, sentences, strict=True) if tokenizer.unk_token_id in s.as_source + s.as_target
    ]


def _read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def _extend_tokenizer_json(folder: Path, characters: list[str]) -> None:
    """As pieces of the subword model: an added token would cut the word that it is in."""
    saved = _read(folder / "tokenizer.json")
    vocab = saved["model"]["vocab"]
    # Added tokens join the model's own list first, so that they keep their ids.
    added = [
        token["content"]
        for token in sorted(saved["added_tokens"], key=lambda token: token["id"])
        if token["id"] >= len(vocab)
    ]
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
def _rebuild_embeddings(model: Any, origins: dict[int, int | None]) -> None:
    """Row r takes the old row `origins[r]`; without one, a random row of the usual size."""
    size = max(model.config.vocab_size, max(origins) + 1)
    was_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    old_head = model.get_output_embeddings().weight.clone()
    model.resize_token_embeddings(size, mean_resizing=False)
    if not was_tied:
        # Resizing ties the two where the config says so, though the checkpoint's differ.
        head = old_head.new_zeros(size, old_head.size(1))
        head[: len(old_head)] = old_head
        model.get_output_embeddings().weight = torch.nn.Parameter(head)
    moved = {row: origin for row, origin in origins.items() if origin is not None and origin != row}
    fresh = [row for row, origin in origins.items() if origin is None]
    generator = torch.Generator().manual_seed(0)
    for weight in embedding_weights(model):
        spread, mean = torch.std_mean(weight[: len(old_head)], dim=0)
        weight[list(moved)] = weight[list(moved.values())]
        weight[fresh] = mean + spread * torch.randn(len(fresh), weight.size(1), generator=generator)
    if (bias := getattr(model, "final_logits_bias", None)) is not None:
        bias[0, list(moved)] = bias[0, list(moved.values())]
        bias[0, fresh] = 0


def embedding_weights(model: Any) -> list[Any]:
    """Every matrix with a row for each token, once."""
    modules = [model.get_input_embeddings(), model.get_output_embeddings()]
    modules += [model.get_encoder().embed_tokens, model.get_decoder().embed_tokens]
    return list({id(module.weight): module.weight for module in modules}.values())
