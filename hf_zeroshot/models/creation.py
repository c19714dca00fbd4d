"""Makes a new joint tokenizer and the config of a new model, both of stock classes."""

import json
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence

from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import MarianConfig, MBartConfig, NllbTokenizer, PretrainedConfig, PreTrainedTokenizerBase

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.models.family import SOURCE_TAG
from hf_zeroshot.models.loading import refuse_unknown_fields
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.models.tokenizer import single_spaced
from hf_zeroshot.recipe.schema import Model
from hf_zeroshot.text.masking import MASK_STYLES, has_spans

_TRANSFORMER_BASE = {
    "d_model": 512,
    "encoder_layers": 6,
    "decoder_layers": 6,
    "activation_function": "relu",
    "scale_embedding": True,
    "max_position_embeddings": 512,
    "dropout": 0.1,
}
_MIN_ALPHABET = 200
# A piece from fewer rows could give away a name or a number of the training data.
_FEWEST_ROWS = 3
_TEXTS_AT_ONCE = 10_000


def learn_tokenizer(texts: Sequence[str], languages: Sequence[str], vocab_size: int) -> NllbTokenizer:
    """Learns a joint BPE tokenizer with every character of the texts, and no longer piece that few rows have.

    Padding is its last token, as CTranslate2's Marian converter expects.

    Args:
        texts: Sentences in all the languages.
        languages: Each gets a tag.
        vocab_size: The most tokens. Characters beyond three quarters of it come on top.
    """
    tags = [SOURCE_TAG.new_tag.format(code=language) for language in sorted(languages)]
    specials = ["</s>", "<unk>", "<mask>", *tags]
    texts = [single_spaced(unicodedata.normalize("NFC", text)) for text in texts]
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text.replace(" ", "▁") + "▁")
    if any(map(has_spans, texts)):
        counts.update(MASK_STYLES[0].characters)
    alphabet = sorted(counts, key=lambda character: (-counts[character], character))
    # A large alphabet must not crowd out the merges.
    vocab_size += max(0, len(alphabet) - max(_MIN_ALPHABET, vocab_size * 3 // 4))

    learner = Tokenizer(models.BPE(unk_token="<unk>"))
    # No merge then crosses punctuation, so the saved tokenizer needs no such step to split alike.
    learner.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - 1,
        special_tokens=specials,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    learner.train_from_iterator(texts, trainer)
    learnt = json.loads(learner.to_str())["model"]
    merges = [(left, right) for left, right in learnt["merges"]]
    # One row gives a sentence in each of the languages, and a name or a number stands in all of them.
    rare = _rare_pieces(learner, merges, list(dict.fromkeys(texts)), (_FEWEST_ROWS - 1) * len(languages) + 1)
    pieces = [piece for piece in sorted(learnt["vocab"], key=learnt["vocab"].get) if piece not in rare]
    return NllbTokenizer(
        vocab={piece: row for row, piece in enumerate([*pieces, "<pad>"])},
        merges=[merge for merge in merges if "".join(merge) not in rare and rare.isdisjoint(merge)],
        bos_token="</s>",
        cls_token="</s>",
        src_lang=tags[0],
        additional_special_tokens=tags,
    )


def _rare_pieces(learner: Tokenizer, merges: Sequence[tuple[str, str]], texts: Sequence[str], fewest: int) -> set[str]:
    """Finds the merged pieces that fewer than `fewest` of the texts have, whole or as part of a longer one."""
    rows = learner.get_vocab()
    found_in: defaultdict[int, set[int]] = defaultdict(set)
    counting = set(rows.values())
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        for number, encoding in enumerate(learner.encode_batch_fast(texts[start : start + _TEXTS_AT_ONCE]), start):
            for row in counting.intersection(encoding.ids):
                found_in[row].add(number)
                if len(found_in[row]) == fewest:
                    counting.remove(row)
    for left, right in reversed(merges):
        for part in (left, right):
            if len(found_in[rows[part]]) < fewest:
                found_in[rows[part]] |= found_in[rows[left + right]]
    return {left + right for left, right in merges if len(found_in[rows[left + right]]) < fewest}


def new_config(recipe: Model, tokenizer: PreTrainedTokenizerBase, languages: Sequence[str]) -> PretrainedConfig:
    """Returns the config of Transformer-base with the recipe's changes, for a tokenizer from `learn_tokenizer`."""
    config_class = MarianConfig if recipe.architecture == "marian" else MBartConfig
    refuse_unknown_fields(config_class(), recipe.config)
    hidden_size = recipe.config.get("d_model", _TRANSFORMER_BASE["d_model"])
    vocabulary = {
        "vocab_size": len(tokenizer),
        "pad_token_id": tokenizer.pad_token_id,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "forced_eos_token_id": tokenizer.eos_token_id,
        "decoder_start_token_id": tokenizer.pad_token_id if config_class is MarianConfig else tokenizer.eos_token_id,
    }
    if clashes := vocabulary.keys() & recipe.config.keys():
        raise UsageError(
            f"model.config.{clashes.pop()} follows from the tokenizer. Remove it, or set model.vocab_size."
        )
    try:
        heads = next(count for count in (8, 4, 2, 1) if hidden_size % count == 0)
        proportions = {f"{side}_ffn_dim": 4 * hidden_size for side in ("encoder", "decoder")}
        proportions |= {f"{side}_attention_heads": heads for side in ("encoder", "decoder")}
        config = config_class(**{**_TRANSFORMER_BASE, **proportions, **recipe.config, **vocabulary})
    except Exception as error:  # transformers' field validation raises a class of its own
        raise UsageError(f"model.config is not valid: {error}") from None
    if hidden_size % config.encoder_attention_heads or hidden_size % config.decoder_attention_heads:
        raise UsageError(f"model.config: d_model ({hidden_size}) must be a multiple of the number of attention heads.")
    tags = {language: SOURCE_TAG.new_tag.format(code=language) for language in languages}
    ModelMetadata(f"{recipe.encoder_tag}_tag", tags, from_scratch=True).write(config)
    return config
