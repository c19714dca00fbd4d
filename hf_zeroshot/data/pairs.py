"""Finds the training pairs that survive cleaning, and those that corpora share through a third language."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, combinations, cycle, islice, product

import numpy as np
import xxhash
from datasets import Features, Value

from hf_zeroshot.common.cache import CHUNK_ROWS, Columns, cached_map, fingerprint
from hf_zeroshot.common.directions import Direction, languages_of
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.progress import progress_bar
from hf_zeroshot.common.sources import Source
from hf_zeroshot.data.cleaning import (
    DUPLICATE,
    EMPTY,
    FILLER,
    HELD_OUT,
    NO_HASHES,
    TOO_LONG,
    UNWRITABLE,
    Cleaner,
    TextPair,
    among,
    combined_hash,
)
from hf_zeroshot.data.entries import QUICK_PASS_ROWS, StoredEntry
from hf_zeroshot.recipe.schema import Entry

_FIXES = {
    UNWRITABLE: "Add the missing characters with a recipe's model.new_languages, or use a checkpoint that has them.",
    TOO_LONG: "Put one sentence in each row, or raise data.filters.max_tokens if the model takes longer ones.",
}
NO_ROWS = np.zeros(0, np.uint32)
# Identifying languages takes twenty times as long as the other filters, so other processes pay sooner.
_IDENTIFIED_ALONE = 50_000


@dataclass(frozen=True, eq=False)
class Pairs:
    """One entry's rows in one direction. The two directions of a language pair point at the same stored rows."""

    stored: StoredEntry
    direction: Direction
    rows: np.ndarray
    dropped_rows: Mapping[str, np.ndarray] = field(default_factory=dict)  # by reason
    joined: bool = False  # made by `join_on`

    @property
    def dropped(self) -> Counter[str]:
        """How many rows were dropped for each reason."""
        return Counter({reason: len(rows) for reason, rows in self.dropped_rows.items() if len(rows)})

    def without(self, is_dropped: np.ndarray, reason: str) -> "Pairs":
        """Returns these pairs less the rows that the mask marks, which are counted under `reason`."""
        if not is_dropped.any():
            return self
        dropped = np.concatenate([self.dropped_rows.get(reason, NO_ROWS), self.rows[is_dropped]])
        return replace(self, rows=self.rows[~is_dropped], dropped_rows={**self.dropped_rows, reason: dropped})

    def text_pairs(self, rows: np.ndarray | None = None) -> Iterator[TextPair]:
        """Yields the cleaned text, without masks, of these rows of the entry, or else of all that were kept."""
        rows = self.rows if rows is None else rows
        for start in range(0, len(rows), CHUNK_ROWS):
            sides = (self.stored.sentences(language, rows[start : start + CHUNK_ROWS]) for language in self.direction)
            yield from (TextPair(source, target, self.direction) for source, target in zip(*sides, strict=True))


def cleaned_pairs(
    entries: Sequence[StoredEntry],
    cleaner: Cleaner,
    set_aside: Mapping[StoredEntry, np.ndarray] | None = None,
    earlier: Sequence[Pairs] = (),
) -> list[Pairs]:
    """Returns the rows that pass the filters, for each entry and direction.

    Args:
        set_aside: Rows that are not for training at all, and so are not counted as dropped.
        earlier: Pairs that were already kept, of which these may be duplicates.
    """
    parts: list[Pairs] = []
    for stored in entries:
        rows = np.delete(stored.rows(), (set_aside or {}).get(stored, NO_ROWS))
        filtered: dict[frozenset[str], Pairs] = {}
        for direction in stored.directions:
            if frozenset(direction) not in filtered:
                filtered[frozenset(direction)] = _filtered(Pairs(stored, direction, rows), cleaner)
            parts.append(replace(filtered[frozenset(direction)], direction=direction))
    return _without_duplicates(parts, earlier) if cleaner.settings.duplicates else parts


def cleaned_sentences(entries: Sequence[StoredEntry], cleaner: Cleaner) -> list[Pairs]:
    """Returns each language's monolingual sentences that pass the filters, as pairs with themselves."""
    parts = [_filtered(Pairs(each, (code, code), each.rows()), cleaner) for each in entries for code in each.languages]
    return _without_duplicates(parts, ()) if cleaner.settings.duplicates else parts


def _filtered(part: Pairs, cleaner: Cleaner) -> Pairs:
    stored = part.stored
    if stored.findings.mixes_languages:
        cleaner = cleaner.for_mixed_languages()
    # The held-out sentences are looked up by stored hashes, so that other test data does not repeat this pass.
    rules, names, (first, second) = cleaner.settings, list(cleaner.filters), sorted(part.direction)
    judge = partial(_first_filters, cleaner=replace(cleaner, held_out=NO_HASHES), direction=(first, second))
    likely = rules.wrong_language and cleaner.languages
    key = fingerprint(stored.key, first, second, names, rules.empty, rules.max_length_ratio, likely)
    parallel_from = _IDENTIFIED_ALONE if rules.wrong_language else QUICK_PASS_ROWS
    features = Features(filter=Value("uint8"))
    table = cached_map(stored.text, judge, features, key, stored.workers, "Cleaning", parallel_from=parallel_from)
    for number, name in enumerate(names):
        is_dropped = table["filter"].to_numpy() == number
        if name == FILLER:
            is_dropped |= stored.has_merged_verse(first) | stored.has_merged_verse(second)
        part = part.without(is_dropped[part.rows], name)
    for language in part.direction:
        if len(cleaner.held_out):
            part = part.without(among(stored.loose_hashes(language)[part.rows], cleaner.held_out), HELD_OUT)
    return part


def _first_filters(batch: Columns, cleaner: Cleaner, direction: Direction) -> dict[str, list[int]]:
    """Gives each pair the position of the first filter that drops it, or else the number of filters."""
    pairs = (TextPair(x, y, direction) for x, y in zip(batch[direction[0]], batch[direction[1]], strict=True))
    names = [*cleaner.filters, None]
    return {"filter": [names.index(cleaner.dropped_as(pair)) for pair in pairs]}


def _without_duplicates(parts: Sequence[Pairs], earlier: Sequence[Pairs]) -> list[Pairs]:
    """Keeps the first of each pair in each direction."""
    is_duplicate: dict[Pairs, np.ndarray] = {}
    for source, target in {part.direction for part in parts}:
        with progress_bar("Finding duplicates"):
            group = [part for part in (*earlier, *parts) if part.direction == (source, target)]
            hashes = [combined_hash(p.stored.hashes(source), p.stored.hashes(target))[p.rows] for p in group]
            is_later = np.ones(sum(map(len, hashes)), bool)
            is_later[np.unique(np.concatenate(hashes), return_index=True)[1]] = False
        is_duplicate |= zip(group, np.split(is_later, np.cumsum(list(map(len, hashes)))), strict=False)
    return [part.without(is_duplicate[part], DUPLICATE) for part in parts]


def rows_by_entry(parts: Iterable[Pairs], language: str) -> dict[StoredEntry, np.ndarray]:
    """Marks, for each entry, the rows whose sentence in this language any of the parts keeps."""
    kept: dict[StoredEntry, np.ndarray] = {}
    for part in parts:
        if language in part.direction:
            kept.setdefault(part.stored, np.zeros(len(part.stored.text), bool))[part.rows] = True
    return kept


def counted(dropped: Mapping[str, int]) -> str:
    """Words counts of dropped rows, as in `12 empty, 3 duplicate`."""
    return ", ".join(f"{count:,} {reason}" for reason, count in dropped.items() if count)


def fix_for(dropped: Counter[str]) -> str:
    """Says what to do about the commonest reason for which rows with both sides were dropped."""
    commonest = max((reason for reason in dropped if reason != EMPTY), key=dropped.__getitem__, default="")
    return _FIXES.get(commonest, "Check the files, or loosen data.filters. `hf-zeroshot inspect` shows examples.")


def refuse_empty(pairs: Sequence[Pairs]) -> None:
    """Stops at an entry of the recipe that leaves nothing to train on."""
    others_have_pairs = any(len(part.rows) for part in pairs)
    for stored in dict.fromkeys(part.stored for part in pairs if not part.joined):
        parts = [part for part in pairs if part.stored is stored]
        # An entry that only repeats other entries, of any split, does no harm.
        only_repeats = any(part.dropped[DUPLICATE] or part.dropped[HELD_OUT] for part in parts)
        if not any(len(part.rows) for part in parts) and not (only_repeats and others_have_pairs):
            dropped = counted(parts[0].dropped) or "none"
            raise UsageError(f"{stored.name} leaves 0 pairs (dropped: {dropped}). {fix_for(parts[0].dropped)}")


def shares(pairs: Sequence[Pairs], temperature: float) -> np.ndarray:
    """Returns the probability with which each part is drawn.

    A direction of n pairs is drawn in proportion to n^(1/T). An entry's weight multiplies its part of that.
    """
    sizes: Counter[Direction] = Counter()
    for part in pairs:
        sizes[part.direction] += len(part.rows)
    largest = max(sizes.values())
    weights = np.array(
        [
            (sizes[part.direction] / largest) ** (1 / temperature)
            * len(part.rows)
            / max(sizes[part.direction], 1)
            * part.stored.entry.weight
            for part in pairs
        ]
    )
    return weights / weights.sum()


def sample_text(pairs: Sequence[Pairs], temperature: float, most: int) -> list[str]:
    """Takes sentences in the proportions in which training will see them. No seed changes them."""
    total = min(most, sum(len(part.rows) for part in pairs))
    one_way = {part.direction for part in pairs} - {part.direction[::-1] for part in pairs}
    texts = []
    for part, share in zip(pairs, shares(pairs, temperature), strict=True):
        if not len(part.rows):
            continue
        rows = evenly_spaced(part.rows, max(1, round(share * total)))
        # Otherwise the reverse direction brings the other side.
        for language in part.direction if part.direction in one_way else part.direction[:1]:
            texts += part.stored.sentences(language, rows)
    return texts


def text_by_language(pairs: Sequence[Pairs], most: int) -> dict[str, list[str]]:
    """Takes up to about `most` different sentences of each language, spread over the parts."""
    texts: dict[str, list[str]] = {}
    for language in languages_of(part.direction for part in pairs):
        parts = [part for part in pairs for code in part.direction if code == language]
        for part in parts:
            rows = evenly_spaced(part.rows, min(len(part.rows), 2 * most // len(parts) + 1))
            texts.setdefault(language, []).extend(part.stored.sentences(language, rows))
    return {language: list(dict.fromkeys(sentences)) for language, sentences in texts.items()}


def evenly_spaced(rows: np.ndarray, count: int) -> np.ndarray:
    """Takes `count` of the rows, from first to last. Some repeat if there are fewer."""
    return rows[np.arange(count) * len(rows) // max(count, 1)]


# Real pairs between languages whose corpora share sentences in a third (Freitag and Firat, 2020).

# A sentence with m and n translations gives all m × n pairs up to this many. Beyond, it gives max(m, n).
_ALL_PAIRS_UP_TO = 16


class _Translations:
    """One language's distinct translations of the shared language's sentences, grouped by the sentence.

    Attributes:
        shared: The hash of each group's sentence, ascending.
        version: Changes whenever the translations may have.
    """

    def __init__(self, parts: Sequence[Pairs], language: str, shared: str) -> None:
        self.language = language
        kept = rows_by_entry(parts, language)
        self._entries = list(kept)
        keys, texts = (np.concatenate([stored.hashes(code) for stored in kept]) for code in (shared, language))
        # A place is a row of the entries laid end to end.
        places = np.flatnonzero(np.concatenate(list(kept.values())) & (keys != 0) & (texts != 0)).astype(np.uint32)
        places = places[np.unique(combined_hash(keys[places], texts[places]), return_index=True)[1]]
        self._places = places[np.argsort(keys[places], kind="stable")]
        self.shared, starts = np.unique(keys[self._places], return_index=True)
        self._bounds = np.append(starts, len(places)).astype(np.uint32)
        self.version = [stored.key for stored in kept], shared, xxhash.xxh3_128_hexdigest(self._places.data)

    def joined_with(self, other: "_Translations") -> Iterator[tuple[str, str]]:
        """Yields the pairs of translations, in the order of this corpus, which is then read from start to end."""
        groups = np.flatnonzero(among(self.shared, other.shared))
        groups = groups[np.argsort(self._places[self._bounds[groups]])]
        others = np.searchsorted(other.shared, self.shared[groups])
        places = chain.from_iterable(map(_combined, map(self._group, groups), map(other._group, others)))
        while len(chunk := np.array(list(islice(places, CHUNK_ROWS)))):
            yield from zip(self._sentences(chunk[:, 0]), other._sentences(chunk[:, 1]), strict=True)

    def _group(self, number: np.integer) -> list[int]:
        return self._places[self._bounds[number] : self._bounds[number + 1]].tolist()

    def _sentences(self, places: np.ndarray) -> np.ndarray:
        texts, start = np.empty(len(places), object), 0
        for stored in self._entries:
            inside = (start <= places) & (places < start + len(stored.text))
            texts[inside] = stored.sentences(self.language, places[inside] - start)
            start += len(stored.text)
        return texts


def _combined(xs: list[int], ys: list[int]) -> Iterator[tuple[int, int]]:
    if len(xs) * len(ys) <= _ALL_PAIRS_UP_TO:
        return product(xs, ys)
    return islice(zip(cycle(xs), cycle(ys)), max(len(xs), len(ys)))


def joined_entries(pairs: Sequence[Pairs], shared: str, cleaner: Cleaner, workers: int | None) -> list[StoredEntry]:
    """Makes an entry for every two languages that translate the same sentences of `shared`.

    Args:
        pairs: The cleaned training pairs. A row that was dropped or held out joins nothing.
        shared: The language to join on.
    """
    parts = defaultdict(list)
    for part in pairs:
        if shared in part.direction and len(part.rows):
            parts[part.direction[part.direction[0] == shared]].append(part)
    if len(parts) < 2:
        return []
    with progress_bar(f"Joining on {shared}"):
        sides = [_Translations(parts[language], language, shared) for language in parts]
    entries = []
    for first, second in combinations(sides, 2):
        if among(first.shared, second.shared).any():
            name = f"{first.language}–{second.language} joined on {shared}"
            version = repr([first.version, second.version])
            source = Source(name, [first.language, second.language], version, partial(first.joined_with, second))
            entries.append(StoredEntry(Entry(dataset=name, verify=False), source, cleaner, workers))
    return entries
