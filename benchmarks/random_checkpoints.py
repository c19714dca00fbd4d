"""Checkpoints of real models' shapes with random weights, for measuring time and memory without a download."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from benchmarks.shared import multi30k
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.models.saving import save_model
from hf_zeroshot.runs.starting_model import starting_family

SHAPES = {
    "t5-small": hf.T5Config(decoder_start_token_id=1, pad_token_id=1, eos_token_id=2),
    "smollm2": hf.LlamaConfig(
        **{"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30},
        **{"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True, "pad_token_id": 1},
    ),
    "nllb": hf.M2M100Config(vocab_size=256206, encoder_layerdrop=0.0, decoder_layerdrop=0.0),
}
_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]


def learnt_pieces(root: str | None) -> dict[str, Any]:
    """Returns the BPE model of the Multi30k recipe's tokenizer."""
    recipe = multi30k(root)
    return json.loads(starting_family(recipe, TrainingData(recipe)).tokenizer.backend_tokenizer.to_str())["model"]


def write_checkpoint(shape: str, pieces: dict[str, Any], folder: Path, vocab_size: int | None = None) -> Path:
    """Saves a random model whose tokenizer has those pieces, and as many unused ones as fill its vocabulary."""
    config = copy.deepcopy(SHAPES[shape])
    config.vocab_size = vocab_size or config.vocab_size
    tokens = dict.fromkeys([*_SPECIALS, *pieces["vocab"], "\n", "X"])
    unused = config.vocab_size - len(tokens) - len(hf.NllbTokenizer().extra_special_tokens)
    tokens |= dict.fromkeys(f"▁w{number}" for number in range(unused))
    tokenizer = hf.NllbTokenizer(
        vocab={token: row for row, token in enumerate(tokens)}, merges=list(map(tuple, pieces["merges"]))
    )
    if shape != "nllb":
        specials = dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), _SPECIALS, strict=True))
        tokenizer.backend_tokenizer.post_processor = None
        tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, **specials)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = (hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM).from_config(config)
    save_model(model, tokenizer, folder)
    return folder


def end_at_source_length(model: hf.PreTrainedModel) -> None:
    """Makes a random encoder-decoder end each translation once it is as long as its source, in any search."""
    end = model.get_output_embeddings().weight[model.config.eos_token_id].detach()
    # Raises or lowers the end token's logit by this much.
    push = 1000 * end / end.float().square().sum()

    def steer(_decoder: Any, _positional: Any, inputs: dict[str, Any], output: Any) -> None:
        is_due = output.cache.get_seq_length() >= inputs["encoder_attention_mask"].sum(1)
        output[0][:, -1] += torch.where(is_due, 1, -0.01).unsqueeze(1) * push

    model.get_decoder().register_forward_hook(steer, with_kwargs=True)
