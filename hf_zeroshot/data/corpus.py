"""The training pairs as token ids, tokenised once and read from disk."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow
import xxhash
from datasets import Features, List, Value

from hf_zeroshot.data.cache import cached_map, fingerprint
from hf_zeroshot.data.cleaning import MAX_SENTENCE_CHARACTERS
from hf_zeroshot.data.entries import StoredEntry
from hf_zeroshot.data.pairs import Pairs, evenly_spaced, refuse_empty, shares
from hf_zeroshot.languages import Direction, languages_of
from hf_zeroshot.models.family import Example, Family, Sentence

logger = logging.getLogger(__name__)

UNKNOWN_WARNING_RATE = 0.02
_RATE_SAMPLE = 1000


def token_limit(family: Family, max_tokens: int | None) -> int:
    return min(max_tokens or family.max_positions, family.max_positions)


class Corpus:
    """Parts are numbered as in `pairs`, and an example is a part's number with a position in its rows."""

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
        return list(dict.fromkeys(part.direction for part in self.pairs))

    def _table(self, stored: StoredEntry, language: str) -> pyarrow.Table:
        if (stored.key, language) not in self._tokens:
            sides = ["as_source", "as_target"] if self.family.has_two_tokenizers else ["as_source"]
            features = Features({side: List(Value("int32")) for side in sides} | {"length": Value("int32")})
            self._tokens[stored.key, language] = cached_map(
                stored.text,
                partial(_tokenize, family=self.family, language=language),
                features,
                fingerprint(stored.key, language, self._tokenizer_key),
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
        table = self._table(stored, language)
        as_source = table["as_source"][row].values.to_numpy().tolist()
        as_target = table["as_target"][row].values.to_numpy().tolist() if self.family.has_two_tokenizers else as_source
        return Sentence(language, as_source, as_target)

    def example(self, part: Pairs, position: int) -> Example:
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
        parts = [part for part in self.pairs if language in part.direction]
        return [
            self.sentence(part.stored, language, row)
            for part in parts
            for row in evenly_spaced(part.rows, min(len(part.rows), count // len(parts) + 1)).tolist()
        ]

    def unknown_rates(self) -> dict[str, float]:
        return {
            language: unknown_rate(self.family, self.language_sample(language, _RATE_SAMPLE))
            for language in languages_of(self.directions)
        }


def unknown_rate(family: Family, sentences: Sequence[Sentence]) -> float:
    unknown = sum(sentence.as_source.count(family.tokenizer.unk_token_id) for sentence in sentences)
    return unknown / max(1, sum(len(sentence.as_source) for sentence in sentences))


def warn_of_unknown_tokens(rates: dict[str, float]) -> None:
    for language, rate in rates.items():
        if rate > UNKNOWN_WARNING_RATE:
            logger.warning(
                f"{rate:.0%} of the tokens of '{language}' are <unk>: the tokenizer lacks its characters, and the "
                "model can't write them. For a checkpoint, list the language in model.new_languages to add them."
            )


def _tokenize(batch: dict[str, list[str]], family: Family, language: str) -> dict[str, Any]:
    sentences = family.sentences([text[:MAX_SENTENCE_CHARACTERS] for text in batch[language]], language)
    columns: dict[str, Any] = {"as_source": [sentence.as_source for sentence in sentences]}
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
