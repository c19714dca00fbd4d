"""Tiny random models with each family's real tokenizer class, and how each family's documentation uses them."""

import json
import string
import tempfile
import warnings
from pathlib import Path

import sentencepiece
import torch
import transformers as hf
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES as M2M100_CODES

from hf_zeroshot.models.family import CAUSAL
from hf_zeroshot.models.pretrained_encoder import assembled, planned_family
from hf_zeroshot.models.saving import save_model
from hf_zeroshot.recipe.schema import Model
from hf_zeroshot.runs.demo import write_corpus

FAMILIES = ("marian", "mbart25", "mbart50", "m2m100", "nllb", "t5", "mt5")
# Llama's is a base model, with no chat template and no padding token.
CAUSAL_FAMILIES = ("llama", "qwen2", "qwen3", "gemma2")
# Bare encoders, whose cards list Dutch too. "encoder" is XLM-R's with an untrained decoder for en, de and fr.
ENCODERS = ("bert", "xlm-roberta")
CHAT_TEMPLATE = (
    "{{ bos_token }}<|turn|>system\nYou help.<|end|>\n{% for turn in messages %}<|turn|>{{ turn.role }}\n"
    "{{ turn.content | trim }}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
REAL_CODES = {"qaa": "en", "qab": "de", "qac": "fr", "qad": "it"}
_MBART = {"en": "en_XX", "de": "de_DE", "fr": "fr_XX", "it": "it_IT"}
OWN_CODES = {
    "marian": {"en": ">>eng<<", "de": ">>deu<<", "fr": ">>fra<<", "it": ">>ita<<"},
    "mbart25": _MBART,
    "mbart50": _MBART,
    "m2m100": {code: code for code in _MBART},
    "nllb": {"en": "eng_Latn", "de": "deu_Latn", "fr": "fra_Latn", "it": "ita_Latn"},
    **{name: {"en": "English", "de": "German", "fr": "French", "it": "Italian"} for name in ("t5", "mt5")},
}


def write_text(folder):
    with tempfile.TemporaryDirectory() as scratch:
        write_corpus(Path(scratch), seed=0, pairs=300, test_sentences=12)
        for path in Path(scratch).iterdir():
            name, lines = path.name, path.read_text(encoding="utf-8").splitlines(keepends=True)
            for private, real in REAL_CODES.items():
                name = name.replace(private, real)
            parts = {name: lines[:6], name.replace("test", "valid"): lines[6:]} if "test" in name else {name: lines}
            for part, part_lines in parts.items():
                (folder / part).write_text("".join(part_lines), encoding="utf-8")


def _pieces(path, texts, size):
    with open(path, "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=file,
            vocab_size=size,
            character_coverage=1.0,
            minloglevel=2,
            num_threads=1,
            hard_vocab_limit=False,
        )
    model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    return [(model.id_to_piece(n), model.get_score(n)) for n in range(3, model.get_piece_size())]


def _vocabulary_file(path, tokens):
    path.write_text(json.dumps({token: n for n, token in enumerate(dict.fromkeys(tokens))}))
    return str(path)


def _tokenizer(family, scratch, texts):
    scored = _pieces(scratch / "a.spm", texts, 300)
    pieces, specials = [piece for piece, _ in scored], ["<s>", "<pad>", "</s>", "<unk>"]
    if family.startswith("marian"):
        warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")
        # A second model, so that the two sides split the same text differently.
        target = [piece for piece, _ in _pieces(scratch / "b.spm", texts, 200)]
        tags = list(OWN_CODES["marian"].values()) if family == "marian" else []
        vocab = _vocabulary_file(scratch / "vocab.json", ["</s>", "<unk>", *tags, *pieces, *target, "<pad>"])
        languages = {} if tags else {"source_lang": "en", "target_lang": "de"}
        if family == "marian_separate":
            languages |= {"separate_vocabs": True, "target_vocab_file": vocab}
        return hf.MarianTokenizer(str(scratch / "a.spm"), str(scratch / "b.spm"), vocab, **languages)
    if family == "madlad":
        # As in the real one, tags are ordinary pieces, and the special tokens have other ids than T5's.
        marks = ("en", "de", "fr", "zh", "zh_Hant", "ru", "RU", "Cyrl")
        first = ["<unk>", "<s>", "</s>", *(f"<2{mark}>" for mark in marks), "2"]
        vocab = [(token, 0.0) for token in first] + [piece for piece in scored if piece[0] not in first]
        return hf.T5Tokenizer(vocab=vocab, pad_token="<s>", extra_ids=0)
    if family in ("m2m100", "small100"):
        tags = [f"__{code}__" for code in M2M100_CODES["m2m100"]]
        return hf.M2M100Tokenizer(
            _vocabulary_file(scratch / "vocab.json", specials + pieces),
            str(scratch / "a.spm"),
            additional_special_tokens=tags,
        )
    if family.endswith("t5"):
        return hf.T5Tokenizer(vocab=[("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *scored], extra_ids=2)
    if family == "nllb":
        learner = Tokenizer(models.BPE(unk_token="<unk>"))
        learner.pre_tokenizer = pre_tokenizers.Metaspace()
        learner.train_from_iterator(
            texts, trainers.BpeTrainer(vocab_size=300, special_tokens=specials, show_progress=False)
        )
        learnt = json.loads(learner.to_str())["model"]
        return hf.NllbTokenizer(vocab=learnt["vocab"], merges=[tuple(merge) for merge in learnt["merges"]])
    if family == "mbart25":
        return hf.MBartTokenizer(vocab=[(token, 0.0) for token in specials] + scored)
    return hf.MBart50Tokenizer(vocab=[("<unk>", 0.0), ("<s>", 0.0), ("</s>", 0.0), *scored])


def training_text(corpus):
    return [line for path in sorted(corpus.glob("train.*")) for line in path.read_text(encoding="utf-8").splitlines()]


def causal_tokenizer(family, texts):
    """Gemma's has SentencePiece's pieces. The others' are bytes, where punctuation merges with a newline after it."""
    specials = ["<pad>", "<eos>", "<bos>", "<|turn|>", "<|end|>"]
    texts = texts + ["Translate this from English to German:\nFrench: a.\nuser\nassistant\nYou help. Italian"] * 50
    learner = Tokenizer(models.BPE())
    if family.startswith("gemma"):
        learner.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Split("\n", "isolated")]
        )
        learner.decoder, alphabet = decoders.Metaspace(prepend_scheme="first"), list(string.printable)
    else:
        words = pre_tokenizers.Split(Regex(r" ?\w+| ?[^\s\w]+\n*|\s"), "isolated")
        learner.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
        learner.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    learner.train_from_iterator(
        texts,
        trainers.BpeTrainer(vocab_size=600, special_tokens=specials, initial_alphabet=alphabet, show_progress=False),
    )
    learner.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 2)])
    padding = {} if family == "llama" else {"pad_token": "<pad>"}
    template = None if family == "llama" else CHAT_TEMPLATE
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=learner, bos_token="<bos>", eos_token="<eos>", chat_template=template, **padding
    )


def causal_model(model_type, vocab_size, **changes):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 1, "head_dim": 8, "max_position_embeddings": 256, "initializer_range": 0.5}
    sizes |= {"vocab_size": vocab_size, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    if model_type.startswith("gemma") and model_type != "gemma":
        sizes |= {"sliding_window": 12, "query_pre_attn_scalar": 8}
    if model_type in ("mixtral", "qwen3_moe"):
        sizes |= {"num_local_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    if model_type == "gemma2":
        sizes |= {"final_logit_softcapping": 3.0}
    if model_type == "gemma3":
        images = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        sizes = {"text_config": sizes, "vision_config": images | {"image_size": 16}, "mm_tokens_per_image": 1}
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(model_type, **sizes | changes)).eval()


def write_encoder(model_type, folder, texts):
    if model_type == "bert":
        learner = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        learner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        specials = ["[PAD]", "[unused1]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        learner.train_from_iterator(
            texts, trainers.WordPieceTrainer(vocab_size=400, special_tokens=specials, show_progress=False)
        )
        tokenizer = hf.BertTokenizer(vocab=learner.get_vocab(), do_lower_case=False)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            scored = _pieces(Path(scratch, "a.spm"), texts, 400)
        specials = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
        tokenizer = hf.XLMRobertaTokenizer(vocab=[*specials, *scored, ("<mask>", 0.0)])
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "max_position_embeddings": 258}
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(model_type, initializer_range=0.1, **sizes)
    hf.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    (folder / "README.md").write_text("---\nlanguage: [multilingual, en, de, fr, it, nl]\nlicense: mit\n---\n")


def write_encoder_with_decoder(folder, corpus):
    with tempfile.TemporaryDirectory() as bare:
        write_checkpoint("xlm-roberta", Path(bare), corpus)
        settings = Model(name_or_path=bare, vocab_size=200, config={"d_model": 16, "decoder_attention_heads": 2})
        texts = {
            code: (corpus / f"valid.{code}").read_text(encoding="utf-8").splitlines() for code in ("en", "de", "fr")
        }
        family = planned_family(settings, texts)
        model = assembled(settings, family)
    model.generation_config.max_length = 60
    save_model(model, family.tokenizer, folder)


def write_checkpoint(family, folder, corpus):
    texts = training_text(corpus)
    if family == "encoder":
        return write_encoder_with_decoder(folder, corpus)
    if family in ENCODERS:
        return write_encoder(family, folder, [*texts, string.ascii_letters + string.digits, "Ünïcode жук"])
    if family in CAUSAL.model_types:
        tokenizer = causal_tokenizer(family, texts)
        tokenizer.save_pretrained(folder)
        # As in the real ones, there may be more rows than tokens.
        model = causal_model(family, len(hf.AutoTokenizer.from_pretrained(folder)) + 4)
        model.generation_config.update(do_sample=True, temperature=0.7, max_new_tokens=30, _from_model_config=False)
        if tokenizer.chat_template:
            model.generation_config.update(eos_token_id=[1, tokenizer.convert_tokens_to_ids("<|end|>")])
        if family == "gemma3":
            (folder / "preprocessor_config.json").write_text('{"image_processor_type": "Gemma3ImageProcessor"}')
        return model.save_pretrained(folder)
    texts += ["translate English to German: French Italian < > / _"] * 50
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = _tokenizer(family, Path(scratch), texts)
        tokenizer.save_pretrained(folder)
    pad, eos = tokenizer.pad_token_id, tokenizer.eos_token_id
    size = max([*tokenizer.get_vocab().values(), *getattr(tokenizer, "lang_token_to_id", {}).values()]) + 1
    shared = {"vocab_size": size + 8 * (family == "m2m100"), "d_model": 16, "pad_token_id": pad, "eos_token_id": eos}
    layers = {
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in (("layers", 2), ("ffn_dim", 32), ("attention_heads", 2), ("layerdrop", 0.0))
    }
    layers |= {
        "init_std": 0.5,
        "dropout": 0.0,
        "attention_dropout": 0.0,
        "max_position_embeddings": 128,
        "scale_embedding": True,
    }
    sizes = {"d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0, "initializer_factor": 1.0}
    if family == "madlad":
        own = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "decoder_start_token_id": 0}
        config = hf.T5Config(**shared, **sizes, **own)
    elif family.endswith("t5"):
        config = (hf.T5Config if family == "t5" else hf.MT5Config)(**shared, **sizes, decoder_start_token_id=pad)
    elif family.startswith("marian"):
        joint = family != "marian_separate"
        config = hf.MarianConfig(
            **shared,
            **layers,
            decoder_start_token_id=pad,
            forced_eos_token_id=eos,
            share_encoder_decoder_embeddings=joint,
        )
    else:
        config = (hf.MBartConfig if family.startswith("mbart") else hf.M2M100Config)(
            **shared, **layers, decoder_start_token_id=eos
        )
    torch.manual_seed(0)
    model = hf.AutoModelForSeq2SeqLM.from_config(config)
    if family == "madlad":
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    if family == "small100":
        (folder / "tokenization_small100.py").write_text("raise SystemExit('never run')")
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_(0, 0.5)
        model.final_logits_bias[0, eos] = 4
    model.generation_config.max_length = 60
    model.generation_config._from_model_config = False
    model.save_pretrained(folder)


def load(folder):
    warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")
    is_causal = not hf.AutoConfig.from_pretrained(folder).is_encoder_decoder
    auto_class = hf.AutoModelForCausalLM if is_causal else hf.AutoModelForSeq2SeqLM
    return auto_class.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)


def stock_row(family, tokenizer, x, y, source, target):
    tags = OWN_CODES[family]
    if family == "marian":
        x = f"{tags[target]} {x}"
    elif family.endswith("t5"):
        x = f"translate {tags[source]} to {tags[target]}: {x}"
    else:
        tokenizer.src_lang, tokenizer.tgt_lang = tags[source], tags[target]
    return dict(tokenizer(x, text_target=y))


def stock_translation(family, model, tokenizer, text, source, target, **settings):
    tag = OWN_CODES[family][target]
    if family == "m2m100":
        settings["forced_bos_token_id"] = tokenizer.get_lang_id(tag)
    elif family in ("mbart50", "nllb"):
        settings["forced_bos_token_id"] = tokenizer.convert_tokens_to_ids(tag)
    elif family == "mbart25":
        settings["decoder_start_token_id"] = tokenizer.convert_tokens_to_ids(tag)
    ids = torch.tensor([stock_row(family, tokenizer, text, "", source, target)["input_ids"]])
    words = tokenizer.decode(model.generate(input_ids=ids, **settings)[0], skip_special_tokens=True)
    # A random model also writes tags that its tokenizer does not count as special.
    for token in [*OWN_CODES["marian"].values(), *getattr(tokenizer, "lang_token_to_id", ())]:
        words = words.replace(token, "")
    return " ".join(words.split())
