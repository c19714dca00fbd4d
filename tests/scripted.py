"""An engine whose output a test chooses, over real tokenizers."""

import math
import string

import torch
from transformers import ByT5Tokenizer, GenerationConfig, T5Config

from hf_zeroshot.decoding.hypotheses import Hypothesis
from hf_zeroshot.decoding.text_translator import TextTranslator
from hf_zeroshot.models.creation import learn_tokenizer, new_config
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.recipe.schema import Model

LANGUAGES = ["en", "de", "fr"]


def new_family(text, vocab_size=300):
    tokenizer = learn_tokenizer([text], LANGUAGES, vocab_size)
    return detect_family(new_config(Model(), tokenizer, LANGUAGES), tokenizer)


ASCII = new_family(f"{string.ascii_letters} {string.digits} {string.punctuation} é")
BYTES = detect_family(T5Config(vocab_size=384, decoder_start_token_id=0), ByT5Tokenizer())


class Scripted:
    """Writes `write(source, config)`, giving each token a probability of a half, and keeps what it was given."""

    device = torch.device("cpu")

    def __init__(self, write=lambda text, config: text, family=ASCII):
        self.family, self.write, self.seen, self.directions = family, write, [], []
        self.generation_config = GenerationConfig(max_length=512)

    def batch_size(self, longest, config):
        return 1000

    def decode(self, requests, target, config):
        tokenizer, room = self.family.text_tokenizer, config.max_length - len(self.family.template.prompt(target))
        texts = [tokenizer.detokenize(request.sentence.as_source) for request in requests]
        self.seen += texts
        self.directions.append((requests[0].sentence.language, target))
        rows = [[*row, self.family.eos_id] for row in tokenizer.tokenize([self.write(text, config) for text in texts])]
        return [Hypothesis(row[:room], math.log(0.5), "end" if len(row) <= room else "limit") for row in rows]


def checked(text, write, family=ASCII, direction=("en", "en"), **options):
    """Gives a text's translation and its faults. Within one language, an echo is no fault."""
    (translation,) = TextTranslator(Scripted(write, family)).translate_checked([text], *direction, **options)
    return translation.text, set(translation.faults)
