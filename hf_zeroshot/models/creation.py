"""A new joint tokenizer and a new model, both of stock classes."""

import json
import unicodedata
from collections import Counter
from collections.abc import Sequence

from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import MarianConfig, MBartConfig, NllbTokenizer, PretrainedConfig, PreTrainedTokenizerBase

from hf_zeroshot.models.loading import refuse_unknown_fields
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.models.text_tokenizer import single_spaced
from hf_zeroshot.recipe import Model
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.text.masking import STAND_IN_STYLES
from hf_zeroshot.text.protection import has_spans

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


def tag_of(language: str) -> str:
    """A new model's tag. A bare code as a special token would break apart the words that contain it."""
    return f"__{language}__"


def learn_tokenizer(texts: Sequence[str], languages: Sequence[str], vocab_size: int) -> NllbTokenizer:
    """Joint BPE that has every character of the texts. Padding is last, as CTranslate2's Marian converter expects.

    Args:
        texts: Sentences in all the languages.
        languages: Each gets a tag.
        vocab_size: The most tokens. Characters beyond three quarters of it come on top.

    Example:
        >>> learn_tokenizer(["Łódź ist schön."], ["de"], 100).tokenize("Łódź")
        ['▁Łódź']
    """
    tags = [tag_of(language) for language in sorted(languages)]
    specials = ["</s>", "<unk>", "<mask>", *tags]
    texts = [single_spaced(unicodedata.normalize("NFC", text)) for text in texts]
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text.replace(" ", "▁") + "▁")
    if any(map(has_spans, texts)):
        counts.update(STAND_IN_STYLES[0].characters)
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
    return NllbTokenizer(
        vocab={**learnt["vocab"], "<pad>": len(learnt["vocab"])},
        merges=[tuple(merge) for merge in learnt["merges"]],
        bos_token="</s>",
        cls_token="</s>",
        src_lang=tags[0],
        additional_special_tokens=tags,
    )


def new_config(recipe: Model, tokenizer: PreTrainedTokenizerBase, languages: Sequence[str]) -> PretrainedConfig:
    """Transformer-base with the recipe's changes, for a tokenizer from `learn_tokenizer`.

    Example:
        >>> AutoModelForSeq2SeqLM.from_config(new_config(recipe.model, tokenizer, ["en", "de"]))
    """
    config_class = MarianConfig if recipe.architecture == "marian" else MBartConfig
    refuse_unknown_fields(config_class(), recipe.config)
    width = recipe.config.get("d_model", _TRANSFORMER_BASE["d_model"])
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
        heads = next(count for count in (8, 4, 2, 1) if width % count == 0)
        proportions = {f"{side}_ffn_dim": 4 * width for side in ("encoder", "decoder")}
        proportions |= {f"{side}_attention_heads": heads for side in ("encoder", "decoder")}
        config = config_class(**{**_TRANSFORMER_BASE, **proportions, **recipe.config, **vocabulary})
    except Exception as error:  # transformers' field validation raises a class of its own
        raise UsageError(f"model.config is not valid: {error}") from None
    if width % config.encoder_attention_heads or width % config.decoder_attention_heads:
        raise UsageError(f"model.config: d_model ({width}) must be a multiple of the number of attention heads.")
    ModelMetadata(f"{recipe.encoder_tag}_tag", {language: tag_of(language) for language in languages}).write(config)
    return config
