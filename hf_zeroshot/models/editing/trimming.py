"""Chooses the tokens that some languages need, so that the rest of a vocabulary can go."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, product

import babel
import numpy as np

from hf_zeroshot.languages.codes import parse_code
from hf_zeroshot.models.editing.tokenizer_files import merges_pieces
from hf_zeroshot.models.family import Family
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.text.address import FORMALITIES, with_mark

_TEXTS_AT_ONCE = 10_000
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_LONGEST_NGRAM = 4
# A stray foreign name does not make its script the language's.
_LEAST_SCRIPT_FRACTION = 0.002
# How much a piece's spelling counts, beside how common it is in the tokenizer's own training text.
_SPELLING_WEIGHT = 0.3
# A sample with this many distinct pieces may lose this fraction of the rare ones. A richer one may lose more.
_SMALL_SAMPLE, _LOST_FRACTION, _MOST_LOST = 3000, 0.004, 0.25
_GROWTH_OF_LOSS = 2.7


def unneeded_tokens(family: Family, texts: Mapping[str, Sequence[str]]) -> set[str]:
    """Finds the tokens that the given languages can do without.

    What stays: special tokens and tags, every single character or byte, numbers and punctuation, every token of the
    texts and of the prompts, the pieces that other text in those languages is likely to use, and what merges need.

    Args:
        family: Whose vocabulary to trim.
        texts: The sentences of each language to keep. A language may have none.
    """
    vocabulary = family.text_tokenizer.vocabulary()
    pieces = [""] * (max(vocabulary.values()) + 1)
    for piece, row in vocabulary.items():
        pieces[row] = piece
    needed = np.array([_is_basic(piece) for piece in pieces])
    needed[[*family.text_tokenizer.control_ids, *family.tokenizer.added_tokens_decoder]] = True
    needed[list(_prompt_ids(family, list(texts)))] = True
    spelling, scripts = _Spelling(pieces), _Scripts(family, pieces)
    for language, sentences in texts.items():
        sentences = [*sentences, *_names_in(language)]
        if not sentences:
            raise UsageError(
                f"Can't trim the vocabulary: there is no text in '{language}' to show which tokens it needs. "
                "Add some to data.monolingual."
            )
        counts = np.zeros(len(pieces), np.int64)
        for rows in _token_rows(family, sentences, language, list(texts)):
            counts += np.bincount(np.fromiter(chain.from_iterable(rows), np.int64), minlength=len(pieces))
        needed |= (counts > 0) | spelling.likely_pieces(counts, scripts.pieces_within(counts))
    kept = {pieces[row] for row in np.flatnonzero(needed)}
    return vocabulary.keys() - (_with_parts(kept, vocabulary) if merges_pieces(family.tokenizer) else kept)


def _is_basic(piece: str) -> bool:
    """Tells whether any language may need a piece: a character, a byte, or ASCII without letters."""
    # The signs that stand for a space and a newline.
    bare = piece.strip("▁ĠĊ")
    return len(piece) == 1 or bool(_BYTE.fullmatch(piece)) or (bare.isascii() and not any(map(str.isalpha, bare)))


def _names_in(language: str) -> list[str]:
    """Returns what a language calls countries, languages, currencies and months: words that a corpus may lack."""
    try:
        code = parse_code(language)
        locale = babel.Locale.parse(f"{code.base}_{code.written_in}" if code else language)
    except (ValueError, babel.UnknownLocaleError):
        return []
    tables = (locale.territories, locale.languages, locale.currencies, locale.months["format"]["wide"])
    return [name for table in tables for name in table.values()]


def _prompt_ids(family: Family, languages: Sequence[str]) -> set[int]:
    ids: set[int] = set()
    for source, target in product(languages, filter(family.languages.can_write, languages)):
        marked = [with_mark("a", form, target) for form in FORMALITIES]
        for x in family.text_tokenizer.sentences([*marked, "X1"], source):
            ids.update(family.template.encoder_input(x, target), family.template.prompt(target))
    return ids


def _token_rows(
    family: Family, sentences: Sequence[str], language: str, languages: Sequence[str]
) -> Iterator[Iterable[list[int]]]:
    """Yields the sentences' ids in every form that the model may meet them in."""
    tokenizer, template = family.text_tokenizer, family.template
    for start in range(0, len(sentences), _TEXTS_AT_ONCE):
        texts = sentences[start : start + _TEXTS_AT_ONCE]
        plain = tokenizer.sentences(texts, language)
        masked = tokenizer.encode_side([(text, text) for text in texts], 0, language)
        forms = [*plain, *(x for x, before in zip(masked, plain, strict=True) if x != before)]
        yield [x.as_source for x in forms] + [x.as_target for x in forms if x.as_target != x.as_source]
    if not family.config.is_encoder_decoder:
        # A sentence's first and last words merge with the prompt, or with a mark of formality.
        edges = sorted({word for text in sentences for word in text.split()[:1] + text.split()[-1:]})
        words = tokenizer.sentences([*edges, *(f"X: {word}" for word in edges)], language)
        target = next(filter(family.languages.can_write, languages))
        yield [template.encoder_input(x, target) + template.labels(x) for x in words]


def _with_parts(kept: set[str], vocabulary: Mapping[str, int]) -> set[str]:
    """Adds every two pieces that a kept one can be merged from, and theirs in turn."""
    kept, waiting = set(kept), list(kept)
    while waiting:
        piece = waiting.pop()
        for cut in range(1, len(piece)):
            if piece[:cut] in vocabulary and piece[cut:] in vocabulary:
                parts = {piece[:cut], piece[cut:]} - kept
                kept |= parts
                waiting += parts
    return kept


@cache
def _script_of(character: str) -> str:
    """Returns the first word of a letter's Unicode name, such as LATIN or CJK, and nothing for what scripts share."""
    is_letter = unicodedata.category(character) in ("Ll", "Lu", "Lt", "Lo")
    return unicodedata.name(character, "").partition(" ")[0] if is_letter else ""


class _Scripts:
    """Knows which scripts each piece of a vocabulary is written in."""

    def __init__(self, family: Family, pieces: Sequence[str]) -> None:
        decoder = family.tokenizer.backend_tokenizer.decoder if family.tokenizer.is_fast else None
        texts = (decoder.decode([piece]) for piece in pieces) if decoder else pieces
        numbers: dict[frozenset[str], int] = {}
        self._kinds = np.array([numbers.setdefault(frozenset(map(_script_of, text)), len(numbers)) for text in texts])
        self._scripts = list(numbers)

    def pieces_within(self, counts: np.ndarray) -> np.ndarray:
        """Marks the pieces that have no other scripts than a text with these counts of each piece is written in."""
        totals = np.bincount(self._kinds, counts)
        usual = [self._scripts[kind] for kind in np.flatnonzero(totals >= _LEAST_SCRIPT_FRACTION * totals.sum())]
        used = {""}.union(*usual)
        return np.array([scripts <= used for scripts in self._scripts])[self._kinds]


class _Spelling:
    """Judges from their character n-grams which of a vocabulary's pieces belong to a language."""

    def __init__(self, pieces: Sequence[str]) -> None:
        lowered = [piece.lower() or " " for piece in pieces]
        lengths = np.array(list(map(len, lowered)))
        codes = np.frombuffer("".join(lowered).encode("utf-32-le", "replace"), np.uint32).astype(np.int64)
        self._rows = np.repeat(np.arange(len(pieces)), lengths)
        offsets = np.arange(len(codes)) - (np.cumsum(lengths) - lengths)[self._rows]
        # For each order, a hash of what precedes each character in its piece, and of that with the character.
        self._buckets = 2 * len(codes) + 10_001
        self._ngrams, context = [], np.zeros_like(codes)
        for _ in range(_LONGEST_NGRAM):
            ngram = (context * 1_000_003 + codes) % self._buckets
            self._ngrams.append((context, ngram))
            context = np.where(offsets > 0, np.roll(ngram, 1), 0)
        # Tokenizers list their pieces from the commonest down.
        self._commonness = -np.log(np.arange(len(pieces)) + 10)

    def _log_likelihoods(self, examples: np.ndarray) -> np.ndarray:
        """Scores every piece under an interpolated n-gram model of the pieces that `examples` marks."""
        counted, probabilities = examples[self._rows], np.full(len(self._rows), 1e-3)
        for context, ngram in self._ngrams:
            contexts, ngrams = (np.bincount(ids[counted], minlength=self._buckets)[ids] for ids in (context, ngram))
            probabilities = (ngrams + 8 * probabilities) / (contexts + 8)
        return np.bincount(self._rows, np.log(probabilities))

    def likely_pieces(self, counts: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Marks the candidates that more text in a language would use, given how often a sample has each piece.

        The sample's rarest pieces resemble those that it happens to lack. Half of them are hidden from the model,
        and the bar is set where nearly all of those pass.
        """
        seen = np.flatnonzero((counts > 0) & candidates)
        hidden = seen[counts[seen] <= np.quantile(counts[seen], 0.25)][::2]
        examples = counts > 0
        examples[hidden] = False
        resemblance = self._log_likelihoods(examples) - self._log_likelihoods(candidates)
        scores = self._commonness + _SPELLING_WEIGHT * resemblance
        lost = min(_MOST_LOST, _LOST_FRACTION * (len(seen) / _SMALL_SAMPLE) ** _GROWTH_OF_LOSS)
        return candidates & (scores >= np.quantile(scores[hidden], lost))
