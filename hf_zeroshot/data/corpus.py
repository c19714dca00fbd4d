"""Holds the training pairs as token ids, which are tokenised once and read from disk."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow
import pyarrow.compute
import xxhash
from datasets import Features, List, Value

from hf_zeroshot.common.cache import Columns, cached_map, fingerprint
from hf_zeroshot.common.directions import Direction, languages_of
from hf_zeroshot.common.sources import Source
from hf_zeroshot.data.cleaning import (
    DUPLICATE,
    EMPTY,
    HELD_OUT,
    TOO_LONG,
    UNWRITABLE,
    Cleaner,
    TextPair,
    sentence_pairs,
)
from hf_zeroshot.data.entries import Entries, StoredEntry
from hf_zeroshot.data.pairs import (
    Pairs,
    cleaned_pairs,
    cleaned_sentences,
    counted,
    fix_for,
    refuse_empty,
    rows_by_entry,
    shares,
)
from hf_zeroshot.data.verification import Problem, report
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.tokenizer import Example, Sentence
from hf_zeroshot.recipe.schema import Entry

# No model here takes a sentence of this many characters, so it is not worth tokenising.
MAX_SENTENCE_CHARACTERS = 20_000
_MAX_ROW_TOKENS = np.iinfo(np.uint16).max
# Of fewer rows, losing half says little.
_FEWEST_ROWS_JUDGED = 10


def token_limit(family: Family, max_tokens: int | None) -> int:
    """Returns the most positions that a training row may take, tags included."""
    return min(max_tokens or family.max_positions, family.max_positions, _MAX_ROW_TOKENS)


class Corpus:
    """Tokenises cleaned pairs for one model, and splits or drops those that it can't take or write.

    A span that a row has in all its languages is stored as its mask, which is what translation gives the model.

    Args:
        pairs: What `cleaned_pairs` gave.
        monolingual: Sentences as pairs with themselves.
        family: Whose tokenizer and template to use.
        entries: Where the pairs came from. The sentences of split rows pass the same cleaner.

    Attributes:
        pairs: The parts that have rows. An example is one of these with a position in its rows.
        lengths: For each of them, how many positions each row takes.
        all_pairs: Every part, with what was dropped from it, even if no row is left.
        split_rows: For each direction, how many rows were too long and are trained on as sentences.
    """

    def __init__(self, pairs: Sequence[Pairs], monolingual: Sequence[Pairs], family: Family, entries: Entries) -> None:
        self.family = family
        self.cleaner = entries.cleaner
        self.all_pairs: list[Pairs] = []
        self.split_rows: dict[Direction, int] = {}
        self._heavy_losses: dict[str, Problem] = {}
        self._tokenizer_key = _tokenizer_key(family)
        self._tokens: dict[tuple[str, str], pyarrow.Table] = {}
        self._limit = token_limit(family, self.cleaner.settings.max_tokens)
        for part in pairs:
            self.all_pairs += self._with_long_rows_split(self._trainable(part), pairs)
        self.pairs = [part for part in self.all_pairs if len(part.rows)]
        alone = (each for part in monolingual for each in self._with_long_rows_split(self._trainable(part), ()))
        self.monolingual = [part for part in alone if len(part.rows)]
        for name, problem in self._heavy_losses.items():
            report(name, [problem], entries.strict or not self.pairs)
        if not self.pairs:
            refuse_empty(self.all_pairs)
        self.lengths = [self._row_lengths(part).astype(np.uint16) for part in self.pairs]
        self.shares = shares(self.pairs, entries.data.temperature)

    def __len__(self) -> int:
        return sum(map(len, self.lengths))

    @property
    def directions(self) -> list[Direction]:
        """The directions that have pairs left."""
        return list(dict.fromkeys(part.direction for part in self.pairs))

    @property
    def monolingual_only(self) -> list[str]:
        """The languages that have monolingual text and no pairs."""
        paired = languages_of(self.directions)
        return [code for code in languages_of(part.direction for part in self.monolingual) if code not in paired]

    @property
    def dropped(self) -> Counter[str]:
        """How many pairs were dropped for each reason, counting every direction."""
        return sum((part.dropped for part in self.all_pairs), Counter())

    def source_lengths(self) -> np.ndarray:
        """Returns how many positions each sentence takes as a source, once however many directions have it."""
        sides: dict[tuple[str, str], np.ndarray] = {}
        for part in (*self.pairs, *self.monolingual):
            tags = self.family.template.overhead(*part.direction)[0]
            for language in part.direction:
                lengths = self._table(part.stored, language)["length"].to_numpy()
                used = sides.setdefault((part.stored.key, language), np.zeros_like(lengths))
                used[part.rows] = lengths[part.rows] + tags
        return np.concatenate([lengths[lengths > 0] for lengths in sides.values()])

    def _table(self, stored: StoredEntry, language: str) -> pyarrow.Table:
        if (stored.key, language) not in self._tokens:
            sides = ["as_source", "as_target"] if self.family.text_tokenizer.has_two_tokenizers else ["as_source"]
            features = Features({side: List(Value("int32")) for side in sides})
            features.update(length=Value("int32"), has_unknown=Value("bool"))
            self._tokens[stored.key, language] = cached_map(
                stored.text,
                partial(_tokenize, family=self.family, language=language),
                features,
                fingerprint(stored.key, language, self._tokenizer_key),
                stored.workers,
                f"Tokenising {language}",
            )
        return self._tokens[stored.key, language]

    def _row_lengths(self, part: Pairs) -> np.ndarray:
        sides = zip(part.direction, self.family.template.overhead(*part.direction), strict=True)
        x, y = (self._table(part.stored, language)["length"].to_numpy()[part.rows] + tags for language, tags in sides)
        return self.family.template.row_lengths(x, y)

    def _trainable(self, part: Pairs) -> Pairs:
        """Drops the rows that are too long, and those whose target would teach the model to write `<unk>`."""
        if not len(part.rows):
            return part
        part = part.without(self._row_lengths(part) > self._limit, TOO_LONG)
        has_unknown = self._table(part.stored, part.direction[1])["has_unknown"].to_numpy()
        return part.without(has_unknown[part.rows], UNWRITABLE)

    def _with_long_rows_split(self, part: Pairs, cleaned: Sequence[Pairs]) -> list[Pairs]:
        """Returns a part, and as another part the sentences of its rows that are too long."""
        long_rows = part.dropped_rows.get(TOO_LONG)
        rescued, parts = 0.0, [part]
        if long_rows is not None and self.cleaner.settings.repair:
            can_split = np.fromiter((bool(sentence_pairs(pair)) for pair in part.text_pairs(long_rows)), bool)
            if can_split.any():
                split = _sentences_of(part, long_rows[can_split], self.cleaner)
                (sentences,) = (
                    cleaned_pairs([split], self.cleaner, earlier=cleaned)
                    if split.directions
                    else cleaned_sentences([split], self.cleaner)
                )
                sentences = self._trainable(sentences)
                rescued = can_split.sum() * (1 - _lost_rows(sentences).total() / len(split.text))
                whole = replace(part, dropped_rows={**part.dropped_rows, TOO_LONG: long_rows[~can_split]})
                parts = [whole, replace(sentences, joined=part.joined)]
                self.split_rows[part.direction] = self.split_rows.get(part.direction, 0) + int(can_split.sum())
        if not part.joined:
            self._note_heavy_loss(part, rescued)
        return parts

    def _note_heavy_loss(self, part: Pairs, rescued: float) -> None:
        lost = _lost_rows(part)
        total = len(part.rows) + lost.total()
        if not part.stored.entry.verify or total < _FEWEST_ROWS_JUDGED or 2 * (lost.total() - rescued) <= total:
            return
        source, target = part.direction
        rows = "lines" if source == target else f"{source}→{target} pairs"
        evidence = (
            f"Most of it is lost: {lost.total() - round(rescued):,} of {total:,} {rows} (dropped: {counted(lost)})."
        )
        self._heavy_losses.setdefault(part.stored.name, Problem(evidence, fix_for(lost), is_certain=True))

    def _sentence(self, stored: StoredEntry, language: str, row: int) -> Sentence:
        table = self._table(stored, language)
        as_source = table["as_source"][row].values.to_numpy().tolist()
        has_own_target = self.family.text_tokenizer.has_two_tokenizers
        return Sentence(language, as_source, table["as_target"][row].as_py() if has_own_target else as_source)

    def example(self, part: Pairs, position: int) -> Example:
        """Returns the ids of the pair at this position among the part's rows."""
        row = int(part.rows[position])
        return Example(*(self._sentence(part.stored, language, row) for language in part.direction))

    def draw(self, parts: Sequence[Pairs], start: int, count: int, seed: int) -> list[Example]:
        """Returns examples `start` to `start + count` of an endless walk that meets each row once in every round."""
        owners, positions = _walk(parts, start, count, seed)
        return [self.example(parts[n], position) for n, position in zip(owners.tolist(), positions, strict=True)]

    def draw_text(self, parts: Sequence[Pairs], start: int, count: int, seed: int) -> list[TextPair]:
        """Returns the same rows as `draw`, as their cleaned text without masks."""
        owners, positions = _walk(parts, start, count, seed)
        texts = [part.text_pairs(part.rows[positions[owners == n]]) for n, part in enumerate(parts)]
        return [next(texts[n]) for n in owners.tolist()]


def _lost_rows(part: Pairs) -> Counter[str]:
    """Counts the rows that were dropped for a fault of their own, and not for lacking a side or being repeats."""
    return Counter({reason: n for reason, n in part.dropped.items() if reason not in (EMPTY, HELD_OUT, DUPLICATE)})


def _walk(parts: Sequence[Pairs], start: int, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each step of the walk, the number of a part and a position among its rows."""
    bounds = np.cumsum([0, *(len(part.rows) for part in parts)])
    total = int(bounds[-1])
    # A stride near the golden ratio spreads any stretch of the walk over the whole corpus.
    stride = next(step for step in range(int(total * 0.618) + 1, 2 * total + 2) if np.gcd(step, total) == 1)
    indices = np.array([(seed * 7919 + step) * stride % total for step in range(start, start + count)], np.int64)
    owners = np.searchsorted(bounds, indices, side="right") - 1
    return owners, indices - bounds[owners]


def _sentences_of(part: Pairs, rows: np.ndarray, cleaner: Cleaner) -> StoredEntry:
    """Stores the sentences of these rows as an entry of their own, with the weight of the part's entry."""
    languages = languages_of([part.direction])  # Monolingual text has one, and so no direction.
    directions = [part.direction] if len(languages) == 2 else None

    def cells() -> Iterator[tuple[str, ...]]:
        for pair in part.text_pairs(rows):
            yield from ((sentence.source, sentence.target)[: len(languages)] for sentence in sentence_pairs(pair))

    name, version = f"the sentences of {part.stored.name}", fingerprint(part.stored.key, rows.tobytes())
    entry = Entry(dataset=name, directions=directions, weight=part.stored.entry.weight, verify=False)
    return StoredEntry(entry, Source(name, languages, version, cells), cleaner, part.stored.workers)


def unknown_rate(family: Family, sentences: Sequence[Sentence]) -> float:
    """Returns the fraction of the sentences' tokens that are `<unk>`."""
    unknown = sum(sentence.as_source.count(family.tokenizer.unk_token_id) for sentence in sentences)
    return unknown / max(1, sum(len(sentence.as_source) for sentence in sentences))


def unsampled_characters(parts: Sequence[Pairs], sample: Sequence[str]) -> list[str]:
    """Finds the characters of the parts' text that a sample of it lacks, so that a new tokenizer can have them too."""
    known = {" "}.union(*sample)
    any_other = "[^" + "".join(f"\\x{{{ord(character):x}}}" for character in known) + "]"
    found: set[str] = set()
    for language in languages_of(part.direction for part in parts):
        for stored, is_kept in rows_by_entry(parts, language).items():
            has_other = pyarrow.compute.match_substring_regex(stored.text.data.table[language], any_other).to_numpy()
            found.update(*stored.sentences(language, np.flatnonzero(is_kept & has_other)))
    return sorted(found - known)


def _tokenize(batch: Columns, family: Family, language: str) -> dict[str, object]:
    side = list(batch).index(language)
    texts = [[text if len(text) <= MAX_SENTENCE_CHARACTERS else "" for text in column] for column in batch.values()]
    rows = zip(*texts, strict=True)
    sentences = family.text_tokenizer.encode_side(list(rows), side, language)
    columns: dict[str, object] = {"as_source": [sentence.as_source for sentence in sentences]}
    if family.text_tokenizer.has_two_tokenizers:
        columns["as_target"] = [sentence.as_target for sentence in sentences]
    columns["has_unknown"] = [family.tokenizer.unk_token_id in sentence.as_target for sentence in sentences]
    columns["length"] = [
        _MAX_ROW_TOKENS if len(text) > MAX_SENTENCE_CHARACTERS else max(len(ids.as_source), len(ids.as_target))
        for text, ids in zip(batch[language], sentences, strict=True)
    ]
    return columns


def _tokenizer_key(family: Family) -> str:
    """Hashes all that decides a text's ids, and no setting such as the current language."""
    tokenizer = family.tokenizer
    facts = (family.metadata.scheme, family.text_tokenizer.written, sorted(tokenizer.get_vocab().items()))
    digest = xxhash.xxh3_128(repr(facts).encode())
    if tokenizer.is_fast:
        for stage in ("normalizer", "pre_tokenizer", "model"):
            if (part := getattr(tokenizer.backend_tokenizer, stage)) is not None:
                digest.update(part.__getstate__())
    for name in ("sp_model", "spm_source", "spm_target"):
        if hasattr(tokenizer, name):
            digest.update(getattr(tokenizer, name).serialized_model_proto())
    return digest.hexdigest()
