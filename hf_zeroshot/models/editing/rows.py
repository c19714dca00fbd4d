"""Fits a model to a tokenizer that has gained or lost tokens: the one operation behind growing and trimming."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from hf_zeroshot.models.backbone import backbone_of

_ID_SETTINGS = ("_token_id", "_token_index", "bad_words_ids", "suppress_tokens")
# Wherever the model would write <unk>, a new character then scores a little higher.
_LEAD_OVER_UNKNOWN = 0.05
_CHARACTER_SPREAD = 0.5


def fit_config(config: PretrainedConfig, old: Mapping[str, int], new: Mapping[str, int]) -> None:
    """Gives a config the new vocabulary's size and token ids. Spare rows that no token uses remain."""
    text_config = config if config.is_encoder_decoder else config.get_text_config()
    rows = text_config.vocab_size
    # A tokenizer may list tokens that the model has no rows for, as Gemma 3's does for images.
    used = (row for token, row in new.items() if old.get(token, 0) < rows)
    text_config.vocab_size = max(rows - len(old.keys() - new.keys()), max(used) + 1)
    if getattr(config, "decoder_vocab_size", None):
        config.decoder_vocab_size = config.vocab_size
    for part in {id(part): part for part in (config, text_config)}.values():
        _move_ids(part, old, new)


@torch.no_grad()
def fit_rows(
    model: PreTrainedModel,
    old: Mapping[str, int],
    new: Mapping[str, int],
    relatives: Mapping[str, Sequence[str]],
    unknown_row: int | None,
) -> None:
    """Rebuilds each matrix that has a row for every token, in place, after `fit_config` on the model's config.

    Args:
        model: A model for the `old` vocabulary.
        old: The row of each token before.
        new: The row of each token from now on.
        relatives: For a new token, the old ones whose mean it starts from. Without any, it starts at random.
        unknown_row: The old row of `<unk>`. The model has learnt to read and write that where a missing character
            belongs, so new characters start around it, and their relatives only tell them apart.
    """
    config = model.config if model.config.is_encoder_decoder else model.config.get_text_config()
    matrices, size = backbone_of(model).embeddings(), config.vocab_size
    # A spare row copies the last one, which is spare too.
    sources = torch.full((size,), len(matrices[0]) - 1)
    kept = {row: old[token] for token, row in new.items() if old.get(token, len(matrices[0])) < len(matrices[0])}
    sources[list(kept)] = torch.tensor(list(kept.values()))
    added = {row: [old[one] for one in relatives.get(token, ())] for token, row in new.items() if token not in old}
    characters = [row for token, row in new.items() if row in added and len(token) == 1]
    generator = torch.Generator().manual_seed(0)

    def rebuilt(matrix: Tensor) -> Tensor:
        rows = matrix[sources]
        if added:
            spread, mean = torch.std_mean(matrix, dim=0)
        for row, origins in added.items():
            noise = torch.randn(mean.shape, generator=generator).to(matrix)
            rows[row] = matrix[origins].mean(0) if origins else mean + spread * noise
        if characters and unknown_row is not None:
            centre = matrix[unknown_row] + _LEAD_OVER_UNKNOWN * (matrix[unknown_row] - mean)
            rows[characters] = centre + _CHARACTER_SPREAD * (rows[characters] - rows[characters].mean(0))
        return rows

    # In place, so that matrices stay tied or apart as they were.
    for matrix in matrices:
        matrix.data = rebuilt(matrix)
    for module in model.modules():
        if any(getattr(module, "weight", None) is matrix for matrix in matrices):
            _fit_module(module, old, new)
            if getattr(module, "bias", None) is not None:
                module.bias.data = rebuilt(module.bias)
        if "vocab_size" in vars(module):
            module.vocab_size = size
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias = rebuilt(model.final_logits_bias[0]).unsqueeze(0)
    _move_ids(model.generation_config, old, new)


def _fit_module(module: nn.Module, old: Mapping[str, int], new: Mapping[str, int]) -> None:
    if isinstance(module, nn.Embedding):
        module.num_embeddings = len(module.weight)
        module.padding_idx = next((new.get(token) for token, row in old.items() if row == module.padding_idx), None)
    elif isinstance(module, nn.Linear):
        module.out_features = len(module.weight)


def _move_ids(settings: object, old: Mapping[str, int], new: Mapping[str, int]) -> None:
    """Renumbers the tokens that a config names. A dropped token leaves its list, and a word with one leaves whole."""
    moves = {row: new.get(token) for token, row in old.items()}

    def moved(value: Any) -> Any:
        if not isinstance(value, list):
            return moves.get(value, value)
        items = [list(map(moved, item)) if isinstance(item, list) else moved(item) for item in value]
        return [item for item in items if item is not None and (not isinstance(item, list) or None not in item)] or None

    for name, value in list(vars(settings).items()):
        if name.endswith(_ID_SETTINGS) and value is not None:
            setattr(settings, name, moved(value))
