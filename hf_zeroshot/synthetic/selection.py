"""Which generated sentences are fit to train on."""

from hf_zeroshot.data.corpus import Corpus
from hf_zeroshot.languages.directions import languages_of
from hf_zeroshot.models.family import Example, Sentence
from hf_zeroshot.text.identification import TokenIdentifier

MAX_LENGTH_RATIO = 2.0
LENGTH_SLACK = 5
_COPIED_SHARE = 0.8
_IDENTIFIER_SENTENCES = 5000


class SyntheticFilter:
    def __init__(self, corpus: Corpus) -> None:
        self._family = family = corpus.family
        self._identifiable = languages_of(corpus.directions)
        samples = {
            language: [sentence.as_target for sentence in corpus.language_sample(language, _IDENTIFIER_SENTENCES)]
            for language in self._identifiable
        }
        self._identify = TokenIdentifier(
            samples, max(len(family.tokenizer), family.config.get_text_config().vocab_size)
        )

    def fault(self, real: Sentence, generated: Sentence, origin: Sentence) -> str | None:
        """Why `generated`, a translation of `origin`, should not be paired with `real`."""
        ids = generated.as_target
        shorter, longer = sorted((len(ids) + LENGTH_SLACK, len(real.as_target) + LENGTH_SLACK))
        if not ids or longer > MAX_LENGTH_RATIO * shorter:
            return "length"
        if any(len(set(ids) & set(other.as_target)) > _COPIED_SHARE * len(set(ids)) for other in (real, origin)):
            return "copy"
        # A model trained on its own loops writes more of them.
        if _repeated_triples(generated) > _repeated_triples(real):
            return "loop"
        if generated.language in self._identifiable and self._identify(ids) != generated.language:
            return "language"
        both_ways = (Example(real, generated), Example(generated, real))
        fits = max(self._family.framed_length(example) for example in both_ways) <= self._family.max_positions
        return None if fits else "length"


def _repeated_triples(sentence: Sentence) -> int:
    ids = sentence.as_target
    triples = list(zip(ids, ids[1:], ids[2:], strict=False))
    return len(triples) - len(set(triples))
