"""Gives a pretrained multilingual encoder a small decoder of its own, as a stock `EncoderDecoderModel`.

The decoder writes only the commonest of the encoder's tokens, since its head would otherwise be most of the work.
Those come first in the tokenizer, so one tokenizer reads the source and decodes the translation.
"""

import copy
import json
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from tokenizers.models import WordPiece
from torch import Tensor, nn
from transformers import (
    EncoderDecoderConfig,
    EncoderDecoderModel,
    MBartConfig,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.languages import base_language
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.models.family import PRETRAINED_ENCODER, Family, is_bare_encoder
from hf_zeroshot.models.loading import (
    encoder_languages,
    load_config,
    load_encoder,
    load_model,
    load_tokenizer,
    move_encoder_rows,
    refuse_unknown_fields,
    with_origin,
)
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.models.tokenizer import PLAIN_SIGNS, writing_backend
from hf_zeroshot.models.vocabulary import (
    LEAST_SCRIPT_FRACTION,
    RARE_PIECE_SCORE,
    new_tags,
    renumber_tokenizer_json,
)
from hf_zeroshot.recipe.schema import Model
from hf_zeroshot.text.masking import script_of

DECODER_TOKENS = 16000
_DECODER_SHAPE = {"d_model": 192, "decoder_layers": 2, "dropout": 0.05, "scale_embedding": True}
_MOST_HEADS = 8
_COUNTED_SENTENCES = 50_000
_CONTINUATION = "##"
# Beside embeddings whose numbers have a spread of 1.
_POSITION_SPREAD = 0.3
# The head is tied to the embeddings. So a weak input and a strong output let the layers decide the logits sooner.
_INPUT_GAIN, _OUTPUT_GAIN = 0.5, 2.0
_RIDGE = 1e-2


def planned_config(recipe: Model) -> PretrainedConfig:
    """Returns the shape of the model that a recipe's `name_or_path` leads to, before its tokens are chosen."""
    assert recipe.name_or_path
    encoder = load_config(recipe.name_or_path)
    if not is_bare_encoder(encoder):
        return load_config(recipe.name_or_path, recipe.config)
    layers = recipe.encoder_layers or max(1, round(encoder.num_hidden_layers * 2 / 3))
    if layers > encoder.num_hidden_layers:
        raise UsageError(f"model.encoder_layers is {layers}, but the encoder has only {encoder.num_hidden_layers}.")
    # Without dropout, a frozen layer gives the same states in training as in translation.
    encoder.update({"num_hidden_layers": layers, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0})
    encoder.update({"name_or_path": "", "architectures": None})
    positions = encoder.max_position_embeddings - first_position(encoder)
    config = EncoderDecoderConfig(encoder=encoder, decoder=_decoder_config(recipe, positions))
    config.name_or_path = recipe.name_or_path
    ModelMetadata(PRETRAINED_ENCODER.scheme).write(config)
    return config


def first_position(encoder: PretrainedConfig) -> int:
    """Returns the row of a sentence's first position. RoBERTa counts from after the id of padding."""
    return 0 if encoder.model_type == "bert" else encoder.pad_token_id + 1


def _decoder_config(recipe: Model, positions: int) -> MBartConfig:
    refuse_unknown_fields(MBartConfig(), recipe.config)
    for key in recipe.config:
        if key.startswith("encoder_") or key.endswith(("vocab_size", "_token_id")):
            raise UsageError(
                f"model.config.{key} can't be set: here model.config gives the new decoder's shape. "
                "Remove it, and see model.encoder_layers and model.vocab_size."
            )
    try:
        hidden_size = recipe.config.get("d_model", _DECODER_SHAPE["d_model"])
        heads = next(count for count in range(_MOST_HEADS, 0, -1) if hidden_size % count == 0)
        shape = _DECODER_SHAPE | {"decoder_ffn_dim": 3 * hidden_size, "decoder_attention_heads": heads}
        shape |= {"max_position_embeddings": positions, "vocab_size": recipe.vocab_size or DECODER_TOKENS}
        config = MBartConfig(**shape | recipe.config, is_decoder=True, is_encoder_decoder=False)
    except Exception as error:  # transformers' field validation raises a class of its own
        raise UsageError(f"model.config is not valid: {error}") from None
    if hidden_size % config.decoder_attention_heads:
        raise UsageError(f"model.config: d_model ({hidden_size}) must be a multiple of the number of attention heads.")
    if config.max_position_embeddings > positions:
        raise UsageError(f"model.config.max_position_embeddings can be at most the encoder's {positions}.")
    # The cache that `generate` makes is sized by `encoder_layers`.
    config.update({"encoder_layers": config.decoder_layers, "add_cross_attention": True})
    return config


def planned_family(recipe: Model, texts: Mapping[str, Sequence[str]]) -> Family:
    """Chooses the decoder's tags and tokens, or adds those that a trained one lacks. No weights are loaded.

    Args:
        recipe: It names a bare encoder, or a model that was made from one.
        texts: The training sentences of each language.
    """
    name = recipe.name_or_path
    assert name
    config, own_config = planned_config(recipe), load_config(name)
    tokenizer = load_tokenizer(name, own_config)
    if is_bare_encoder(own_config):
        metadata = with_origin(ModelMetadata(PRETRAINED_ENCODER.scheme, reads=tuple(encoder_languages(name))), name)
        tags = {code: PRETRAINED_ENCODER.new_tag.format(code=code) for code in texts}
        written, size, counted = 0, config.decoder.vocab_size, texts
    else:
        family = detect_family(config, tokenizer, recipe.languages, recipe.prompt)
        related = dict.fromkeys(texts) | {code: new.like for code, new in recipe.new_languages.items()}
        metadata, tags, written = family.metadata, new_tags(family, related), family.vocabulary_size
        # A new language gets as many pieces as each of the others has.
        size = max(recipe.vocab_size or 0, written + written * len(tags) // len(family.languages.tags))
        counted = {code: texts[code] for code in tags if code in texts} or texts
    spec = _tokenizer_json(tokenizer, name)
    tokens = [*tokenizer.convert_ids_to_tokens(range(written)), *_letters(tokenizer, spec, texts.values(), written)]
    tokens += tags.values()
    # A large alphabet must not crowd out the longer pieces.
    room = max(size - len(tokens), (size - written) // 2)
    tokens += _commonest_pieces(tokenizer, counted.values(), set(tokens), room)
    if len(tokens) > written:
        tokenizer = _with_first(tokenizer, spec, tokens, written, list(tags.values()))
    reads = tuple(code for code in metadata.reads if base_language(code) not in map(base_language, tags))
    metadata = replace(metadata.with_languages(tags), reads=reads)
    metadata.write(config)
    _fit_config(config, tokenizer, len(tokens), min(filter(None, metadata.languages.values())))
    return detect_family(config, tokenizer, prompt=recipe.prompt)


def _tokenizer_json(tokenizer: PreTrainedTokenizerBase, name: str) -> dict[str, Any]:
    spec = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {"model": {}}
    if spec["model"].get("type") not in ("Unigram", "WordPiece") or tokenizer.cls_token is None:
        raise UsageError(f"{name} has neither BERT's kind of tokenizer nor XLM-R's. Use an encoder that has one.")
    return spec


def _letters(
    tokenizer: PreTrainedTokenizerBase, spec: Mapping[str, Any], texts: Iterable[Sequence[str]], written: int
) -> list[str]:
    """Lists the tokens that it takes to spell the texts and any name in their scripts, less the first `written`."""
    vocabulary = tokenizer.get_vocab()
    # A sign that the decoder lacked would be made plain for the encoder too.
    characters, scripts = {*string.printable, *(sign for sign in PLAIN_SIGNS if sign in vocabulary)}, set[str]()
    for sentences in texts:
        counts = Counter(unicodedata.normalize("NFC", " ".join(sentences)))
        by_script: Counter[str] = Counter()
        for character, count in counts.items():
            by_script[script_of(character)] += count
        characters.update(counts)
        scripts.update(name for name, count in by_script.items() if count >= LEAST_SCRIPT_FRACTION * counts.total())
    scripts.discard("")
    # A script's vowel signs and accents are named after it, as its letters are.
    characters.update(one for one in vocabulary if len(one) == 1 and unicodedata.name(one, "").split(" ")[0] in scripts)
    characters.update([other for one in characters if len(other := one.swapcase()) == 1])
    letters = sorted(one for one in characters if not one.isspace())
    if spec["model"]["type"] == "WordPiece":
        letters += [_CONTINUATION + one for one in letters]
    else:
        letters.append("▁")
    wanted = dict.fromkeys([*tokenizer.all_special_tokens, *letters])
    return [token for token in wanted if vocabulary.get(token, written) >= written]


def _commonest_pieces(
    tokenizer: PreTrainedTokenizerBase, texts: Iterable[Sequence[str]], chosen: set[str], count: int
) -> list[str]:
    if count <= 0:
        return []
    backend, counts = tokenizer.backend_tokenizer, Counter[int]()
    backend.no_padding()
    if isinstance(backend.model, WordPiece):
        backend = writing_backend(backend, len(tokenizer))
    for sentences in texts:
        sample = list(sentences[:: len(sentences) // _COUNTED_SENTENCES + 1])
        counts.update(chain.from_iterable(row.ids for row in backend.encode_batch_fast(sample)))
    pieces = (backend.id_to_token(row) for row, _ in counts.most_common())
    return list(islice((piece for piece in pieces if piece not in chosen), count))


def _with_first(
    tokenizer: PreTrainedTokenizerBase, spec: dict[str, Any], tokens: Sequence[str], written: int, tags: list[str]
) -> PreTrainedTokenizerBase:
    """Returns the tokenizer with these tokens before all others. The first `written` of them keep their ids."""
    old, model = tokenizer.get_vocab(), spec["model"]
    # In their old order, so that padding keeps the id from which RoBERTa counts positions.
    first = [*tokens[:written], *sorted(tokens[written:], key=lambda token: old.get(token, len(old)))]
    new = {token: row for row, token in enumerate(dict.fromkeys([*first, *sorted(old, key=old.get)]))}
    if model["type"] == "WordPiece":
        model["vocab"] = new
        # A target's pieces say where its spaces are, so none may be tidied away.
        spec["decoder"] = {"type": "WordPiece", "prefix": _CONTINUATION, "cleanup": False}
    else:
        scores = dict(model["vocab"])
        model["vocab"] = [[token, scores.get(token, RARE_PIECE_SCORE)] for token in new]
    renumber_tokenizer_json(spec, lambda row: new[tokenizer.convert_ids_to_tokens(row)])
    roles = {role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    roles |= {"bos_token": tokenizer.cls_token, "eos_token": tokenizer.sep_token}
    extra = [*(token for token in tokenizer.all_special_tokens if token not in roles.values()), *tags]
    # Through a file, since a tokenizer that is handed over is copied, and XLM-R's takes 300 MB.
    with TemporaryDirectory() as folder:
        path = Path(folder, "tokenizer.json")
        path.write_text(json.dumps(spec | {"truncation": None}), encoding="utf-8")
        return PreTrainedTokenizerFast(
            tokenizer_file=str(path),
            extra_special_tokens=extra,
            model_input_names=["input_ids", "attention_mask"],
            model_max_length=tokenizer.model_max_length,
            clean_up_tokenization_spaces=False,
            **roles,
        )


def _fit_config(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, written: int, default_tag: str) -> None:
    config.encoder.vocab_size, config.decoder.vocab_size = len(tokenizer), written
    for part in (config, config.decoder):
        part.pad_token_id, part.eos_token_id = tokenizer.pad_token_id, tokenizer.eos_token_id
        part.decoder_start_token_id = tokenizer.convert_tokens_to_ids(default_tag)
        part.bos_token_id = tokenizer.bos_token_id
    config.decoder.forced_eos_token_id = tokenizer.eos_token_id


def assembled(recipe: Model, family: Family) -> PreTrainedModel:
    """Loads the weights that the recipe names, in float32, and fits them to the family's config and tokenizer."""
    name, config, new = recipe.name_or_path, family.config, family.text_tokenizer.vocabulary()
    assert name
    own_config = load_config(name)
    if is_bare_encoder(own_config):
        encoder = load_encoder(name, config.encoder, new)
        config.encoder = encoder.config
        model = EncoderDecoderModel(config, encoder=encoder)
        _start_decoder(model, family)
        return model
    sized = copy.deepcopy(config)
    sized.encoder.vocab_size, sized.decoder.vocab_size = own_config.encoder.vocab_size, own_config.decoder.vocab_size
    model = load_model(name, sized, torch.float32)
    move_encoder_rows(model.encoder, load_tokenizer(name, own_config), new)
    _grow_decoder(model, family, {code: language.like for code, language in recipe.new_languages.items()})
    return model


@torch.no_grad()
def _start_decoder(model: PreTrainedModel, family: Family) -> None:
    """Draws weights that keep each layer's output near the scale of its input. MBart's own are too small."""
    decoder = model.decoder.model.decoder
    for part in decoder.layers.modules():
        if isinstance(part, nn.Linear):
            part.reset_parameters()
    nn.init.normal_(decoder.embed_positions.weight, std=_POSITION_SPREAD)
    decoder.layernorm_embedding.weight.fill_(_INPUT_GAIN)
    decoder.layer_norm.weight.fill_(_OUTPUT_GAIN)
    if projection := getattr(model, "enc_to_dec_proj", None):
        # The encoder's last norm shifts and scales its states. The projection starts by undoing that.
        norm = model.encoder.encoder.layer[-1].output.LayerNorm
        nn.init.orthogonal_(projection.weight).div_(norm.weight.square().mean().sqrt())
        projection.bias.copy_(-projection.weight @ norm.bias)
    # Tokens that the encoder takes to be alike start alike: as their embeddings' principal components.
    known, is_known = _encoder_rows(model, family)
    rows = torch.randn_like(decoder.embed_tokens.weight)
    components = known[is_known] @ torch.linalg.svd(known[is_known], full_matrices=False).Vh[: rows.size(1)].T
    rows[is_known, : components.size(1)] = components / components.std()
    decoder.embed_tokens.weight.copy_(rows * rows.size(1) ** -0.5)


def _encoder_rows(model: PreTrainedModel, family: Family) -> tuple[Tensor, Tensor]:
    """Returns the encoder's centred embeddings of the decoder's tokens, and marks those that it was trained on."""
    embeddings = model.encoder.get_input_embeddings().weight
    rows = embeddings[: family.vocabulary_size]
    is_known = (rows != embeddings[family.tokenizer.unk_token_id]).any(1)
    return rows - rows[is_known].mean(0), is_known


@torch.no_grad()
def _grow_decoder(model: PreTrainedModel, family: Family, related: Mapping[str, str | None]) -> None:
    """Starts each new token where the encoder's embedding of it predicts, and each new tag among the old ones."""
    embedding, size = model.decoder.get_input_embeddings(), family.vocabulary_size
    old, count = embedding.weight.data, len(embedding.weight)
    known, is_known = _encoder_rows(model, family)
    inputs, outputs = known[:count][is_known[:count]], old[is_known[:count]]
    gram = inputs.T @ inputs
    gram += _RIDGE * gram.diagonal().mean() * torch.eye(len(gram))
    predicted = (known[count:] - inputs.mean(0)) @ torch.linalg.solve(gram, inputs.T @ (outputs - outputs.mean(0)))
    drawn = torch.randn_like(predicted) * old.std(0)
    rows = torch.cat([old, outputs.mean(0) + predicted.where(is_known[count:, None], drawn)])
    tag_rows = {code: family.template.prompt(code)[0] for code, tag in family.metadata.languages.items() if tag}
    for code, row in tag_rows.items():
        if row >= count:
            like = related.get(code)
            rows[row] = rows[
                family.template.prompt(like) if like else [n for n in tag_rows.values() if n < count]
            ].mean(0)
    embedding.weight.data = rows
    embedding.num_embeddings = model.decoder.lm_head.out_features = model.config.decoder.vocab_size = size
