"""The training pairs as token ids, tokenised once and read from disk."""

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow
import pyarrow.compute
import xxhash
from datasets import Features, List, Value

from hf_zeroshot.data.cache import cached_map, fingerprint
from hf_zeroshot.data.cleaning.filters import MAX_SENTENCE_CHARACTERS
from hf_zeroshot.data.pairs import Pairs, evenly_spaced, refuse_empty, shares
from hf_zeroshot.data.stored_entry import StoredEntry
from hf_zeroshot.languages.directions import Direction, languages_of
from hf_zeroshot.models.family import Example, Family, Sentence
from hf_zeroshot.text.masking import training_text

logger = logging.getLogger(__name__)

UNKNOWN_WARNING_RATE = 0.02
_RATE_SAMPLE = 1000
# Raise it when the same text and tokenizer would give other ids.
_TOKENS_FORMAT = 2


def token_limit(family: Family, max_tokens: int | None) -> int:
    """The most tokens on either side of a training pair, tags included."""
    return min(max_tokens or family.max_positions, family.max_positions)


class Corpus:
    """Parts are numbered as in `pairs`, and an example is a part's number with a position in its rows.

    A span that a row has in all its languages is stored as its stand-in, which is what translation gives the model.

    Args:
        pairs: Those that are too long are dropped from them, in place.
        family: Whose tokenizer to use.
        max_tokens: By default, what the model can hold.
        temperature: Above 1, small directions get more than their share of batches.
        monolingual: Sentences as pairs with themselves.

    Example:
        >>> corpus = Corpus(data.pairs, family)
        >>> corpus.example(corpus.pairs[0], 0).x.as_source
    """

    def __init__(
        self,
        pairs: Sequence[Pairs],
        family: Family,
        max_tokens: int | None = None,
        temperature: float = 1.0,
        monolingual: Sequence[Pairs] = (),
    ) -> None:
        self.family = family
        self._tokenizer_key = _tokenizer_key(family)
        self._tokens: dict[tuple[str, str], pyarrow.Table] = {}
        limit = token_limit(family, max_tokens)
        lengths = [self._drop_too_long(part, limit) for part in pairs]
        refuse_empty(pairs)
        self.all_pairs = list(pairs)
        self.pairs = [part for part in pairs if len(part.rows)]
        self.lengths = [part for part in lengths if len(part)]
        self.shares = shares(self.pairs, temperature)
        for part in monolingual:
            self._drop_too_long(part, limit)
        self.monolingual = [part for part in monolingual if len(part.rows)]

    def __len__(self) -> int:
        return sum(map(len, self.lengths))

    @property
    def directions(self) -> list[Direction]:
        """Those that have pairs left."""
        return list(dict.fromkeys(part.direction for part in self.pairs))

    def _table(self, stored: StoredEntry, language: str) -> pyarrow.Table:
        if (stored.key, language) not in self._tokens:
            sides = ["as_source", "as_target"] if self.family.has_two_tokenizers else ["as_source"]
            features = Features({side: List(Value("int32")) for side in sides} | {"length": Value("int32")})
            self._tokens[stored.key, language] = cached_map(
                stored.text,
                partial(_tokenize, family=self.family, language=language),
                features,
                fingerprint(stored.key, language, self._tokenizer_key, _TOKENS_FORMAT),
                stored.workers,
                f"Tokenising {language}",
            )
        return self._tokens[stored.key, language]

    def _drop_too_long(self, part: Pairs, limit: int) -> np.ndarray:
        """Returns the length of each remaining pair's longer side, tags included."""
        if not len(part.rows):
            return np.zeros(0, np.uint16)
        sides = zip(part.direction, self.family.overhead(*part.direction), strict=True)
        x, y = (self._table(part.stored, language)["length"].to_numpy()[part.rows] + tags for language, tags in sides)
        lengths = np.maximum(x, y)
        if too_long := int((lengths > limit).sum()):
            part.dropped["too_long"] += too_long
            part.rows = part.rows[lengths <= limit]
        return lengths[lengths <= limit].astype(np.uint16)

    def sentence(self, stored: StoredEntry, language: str, row: int) -> Sentence:
        """One side of one of an entry's rows."""
        table = self._table(stored, language)
        as_source = table["as_source"][row].values.to_numpy().tolist()
        as_target = table["as_target"][row].values.to_numpy().tolist() if self.family.has_two_tokenizers else as_source
        return Sentence(language, as_source, as_target)

    def example(self, part: Pairs, position: int) -> Example:
        """The pair at this position among the part's rows."""
        row = int(part.rows[position])
        return Example(*(self.sentence(part.stored, language, row) for language in part.direction))

    def draw(self, parts: Sequence[Pairs], start: int, count: int, seed: int) -> list[Example]:
        """Examples `start` to `start + count` of an endless walk that meets each row of the parts once a round."""
        ends = np.cumsum([len(part.rows) for part in parts])
        total = int(ends[-1])
        # A stride near the golden ratio spreads any stretch of the walk over the whole corpus.
        stride = next(step for step in range(int(total * 0.618) + 1, 2 * total + 2) if np.gcd(step, total) == 1)
        places = [(seed * 7919 + index) * stride % total for index in range(start, start + count)]
        owners = np.searchsorted(ends, places, side="right").tolist()
        return [
            self.example(parts[n], place - int(ends[n]) + len(parts[n].rows))
            for n, place in zip(owners, places, strict=True)
        ]

    def language_sample(self, language: str, count: int) -> list[Sentence]:
        """About `count` sentences of a language, spread over the corpus."""
        parts = [part for part in self.pairs if language in part.direction]
        return [
            self.sentence(part.stored, language, row)
            for part in parts
            for row in evenly_spaced(part.rows, min(len(part.rows), count // len(parts) + 1)).tolist()
        ]

    def unknown_rates(self) -> dict[str, float]:
        """Each language's `unknown_rate`, on a sample."""
        return {
            language: unknown_rate(self.family, self.language_sample(language, _RATE_SAMPLE))
            for language in languages_of(self.directions)
        }


def unknown_rate(family: Family, sentences: Sequence[Sentence]) -> float:
    """The share of their tokens that are `<unk>`."""
    unknown = sum(sentence.as_source.count(family.tokenizer.unk_token_id) for sentence in sentences)
    return unknown / max(1, sum(len(sentence.as_source) for sentence in sentences))


def warn_of_unknown_tokens(rates: dict[str, float]) -> None:
    """Names each language that the tokenizer spells badly, and the fix."""
    for language, rate in rates.items():
        if rate > UNKNOWN_WARNING_RATE:
            logger.warning(
                f"{rate:.0%} of the tokens of '{language}' are <unk>: the tokenizer lacks its characters, and the "
                f"model can't write them. For a checkpoint, add them with model.new_languages: {{{language}: {{}}}}."
            )


def unsampled_characters(parts: Sequence[Pairs], sample: Sequence[str]) -> list[str]:
    """The characters of the parts' text that a sample of it lacks, so that a new tokenizer can have them too.

    Example:
        >>> learn_tokenizer([*sample, *unsampled_characters(data.pairs, sample)], data.languages, 8000)
    """
    known = {" "}.union(*sample)
    any_other = "[^" + "".join(f"\\x{{{ord(character):x}}}" for character in known) + "]"
    has_other: dict[tuple[StoredEntry, str], np.ndarray] = {}
    found: set[str] = set()
    for part in parts:
        for language in part.direction:
            if (part.stored, language) not in has_other:
                column = part.stored.text.data.table[language]
                has_other[part.stored, language] = pyarrow.compute.match_substring_regex(column, any_other).to_numpy()
            found.update(*part.stored.sentences(language, part.rows[has_other[part.stored, language][part.rows]]))
    return sorted(found - known)


def _tokenize(batch: dict[str, list[str]], family: Family, language: str) -> dict[str, object]:
    side = list(batch).index(language)
    rows = zip(*([text[:MAX_SENTENCE_CHARACTERS] for text in batch[column]] for column in batch), strict=True)
    sentences = family.sentences([training_text(row, side, family.text_tokenizer) for row in rows], language)
    columns: dict[str, object] = {"as_source": [sentence.as_source for sentence in sentences]}
    if family.has_two_tokenizers:
        columns["as_target"] = [sentence.as_target for sentence in sentences]
    return columns | {"length": [max(len(sentence.as_source), len(sentence.as_target)) for sentence in sentences]}


def _tokenizer_key(family: Family) -> str:
    """Of all that decides a text's ids, and not of settings such as the current language."""
    tokenizer = family.tokenizer
    digest = xxhash.xxh3_128(repr((family.scheme, sorted(tokenizer.get_vocab().items()))).encode())
    if tokenizer.is_fast:
        for stage in ("normalizer", "pre_tokenizer", "model"):
            if (part := getattr(tokenizer.backend_tokenizer, stage)) is not None:
                digest.update(part.__getstate__())
    for name in ("sp_model", "spm_source", "spm_target"):
        if hasattr(tokenizer, name):
            digest.update(getattr(tokenizer, name).serialized_model_proto())
    return digest.hexdigest()
