"""Adds tokens to a tokenizer and removes others, by editing its files. The result is of the same stock class."""

import atexit
import json
import shutil
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Sequence
from collections.abc import Set as AbstractSet
from pathlib import Path
from typing import Any

from sentencepiece import sentencepiece_model_pb2 as spm
from transformers import PreTrainedTokenizerBase

from hf_zeroshot.models.family import Family
from hf_zeroshot.runtime.errors import UsageError

# Loses to any piece that a unigram model already has.
_RARE_PIECE_SCORE = -30.0


def edited_tokenizer(
    family: Family, characters: Sequence[str], tags: Sequence[str], dropped: AbstractSet[str]
) -> PreTrainedTokenizerBase:
    """Returns the family's tokenizer with new characters and tags, and without the dropped tokens.

    The remaining tokens keep their order.
    """
    # A SentencePiece tokenizer reads its files again whenever it is saved or copied.
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    family.tokenizer.save_pretrained(folder)
    vocabulary = family.text_tokenizer.vocabulary()
    gone = sorted(vocabulary[token] for token in dropped)
    pieces = list(tags) if family.kind.tags_are_pieces else []

    def moved(row: int) -> int:
        return row - bisect_left(gone, row)

    config = _read(folder / "tokenizer_config.json")
    added = {int(row): token for row, token in config.get("added_tokens_decoder", {}).items()}
    if family.tokenizer.is_fast:
        _edit_tokenizer_json(folder / "tokenizer.json", list(characters), pieces, dropped, moved)
        added = {moved(row): token for row, token in added.items()}
        for name in set(family.tokenizer.vocab_files_names.values()) - {"tokenizer.json", "tokenizer_config.json"}:
            (folder / name).unlink(missing_ok=True)
    elif (folder / "vocab.json").is_file():
        before, after = _edit_sentencepiece(folder, list(characters), pieces, dropped)
        # M2M100 numbers its tags from the end of its vocabulary, so they move. Listing them keeps their ids taken.
        numbered = {row: {"content": tag, "special": True} for tag, row in family.text_tokenizer.numbered_tags.items()}
        added = {(row + after - before if row >= before else moved(row)): t for row, t in (numbered | added).items()}
    else:
        raise UsageError(f"Can't change the vocabulary of a {type(family.tokenizer).__name__}. Leave it as it is.")
    if added:
        _write(folder / "tokenizer_config.json", config | {"added_tokens_decoder": added})
    (folder / "added_tokens.json").unlink(missing_ok=True)
    tokenizer = type(family.tokenizer).from_pretrained(folder)
    if tags and not pieces:
        tokenizer.add_special_tokens({"extra_special_tokens": list(tags)}, replace_extra_special_tokens=False)
    return tokenizer


def merges_pieces(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Tells whether a tokenizer builds each piece from two shorter ones, as BPE does."""
    if tokenizer.is_fast:
        return type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    models = [getattr(tokenizer, name) for name in ("sp_model", "spm_source", "spm_target") if hasattr(tokenizer, name)]
    kinds = [spm.ModelProto.FromString(model.serialized_model_proto()).trainer_spec.model_type for model in models]
    return spm.TrainerSpec.BPE in kinds


def _read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def _write(path: Path, content: object) -> None:
    path.write_text(json.dumps(content), encoding="utf-8")


def _edit_tokenizer_json(
    path: Path, characters: list[str], tags: list[str], dropped: AbstractSet[str], moved: Callable[[int], int]
) -> None:
    """Adds characters as pieces of the subword model, since an added token would cut the word that it is in."""
    saved = _read(path)
    model = saved["model"]
    # Added tokens join the model's own list first, so that they keep their place.
    in_order = sorted(saved["added_tokens"], key=lambda token: token["id"])
    added = [token["content"] for token in in_order if token["id"] >= len(model["vocab"]) and characters + tags] + tags
    if isinstance(model["vocab"], dict):
        model["vocab"] = {token: moved(row) for token, row in model["vocab"].items() if token not in dropped}
        for token in added + characters:
            model["vocab"].setdefault(token, len(model["vocab"]))
    else:
        model["vocab"] = [entry for entry in model["vocab"] if entry[0] not in dropped]
        model["vocab"] += [[token, 0.0] for token in added] + [[one, _RARE_PIECE_SCORE] for one in characters]
    if "merges" in model:
        model["merges"] = [pair for pair in model["merges"] if dropped.isdisjoint([*pair, "".join(pair)])]
    if model.get("unk_id") is not None:
        model["unk_id"] = moved(model["unk_id"])
    for token in saved["added_tokens"]:
        token["id"] = moved(token["id"])
    saved["padding"] = None
    _move_processor_ids(saved["post_processor"] or {}, moved)
    _write(path, saved)


def _move_processor_ids(processor: dict[str, Any], moved: Callable[[int], int]) -> None:
    for part in processor.get("processors", ()):
        _move_processor_ids(part, moved)
    for token in processor.get("special_tokens", {}).values():
        token["ids"] = list(map(moved, token["ids"]))


def _edit_sentencepiece(
    folder: Path, characters: list[str], tags: list[str], dropped: AbstractSet[str]
) -> tuple[int, int]:
    """Edits the SentencePiece models and the vocabulary beside them, and returns its size before and after."""
    for path in (*folder.glob("*.spm"), *folder.glob("*.bpe.model")):
        proto = spm.ModelProto.FromString(path.read_bytes())
        kept = [piece for piece in proto.pieces if piece.piece not in dropped or piece.type != piece.NORMAL]
        present, lowest = {piece.piece for piece in kept}, min(piece.score for piece in proto.pieces)
        kept += [spm.ModelProto.SentencePiece(piece=one, score=lowest) for one in characters if one not in present]
        proto.ClearField("pieces")
        proto.pieces.extend(kept)
        path.write_bytes(proto.SerializeToString())
    old = _read(folder / "vocab.json")
    tokens = dict.fromkeys([token for token in sorted(old, key=old.get) if token not in dropped] + characters + tags)
    _write(folder / "vocab.json", {token: row for row, token in enumerate(tokens)})
    return len(old), len(tokens)
