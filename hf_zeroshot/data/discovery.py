"""Finds a recipe's entries among a user's files, and prints the plan: names propose a reading, and the text decides."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations, permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tabulate import tabulate

from hf_zeroshot.common.directions import pivot_language
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.languages import base_language, parse_code
from hf_zeroshot.data.cleaning import EMPTY, Cleaner, distinct_hashes
from hf_zeroshot.data.entries import Entries, StoredEntry
from hf_zeroshot.data.held_out import distinct_rows, in_fraction
from hf_zeroshot.data.pairs import cleaned_pairs, refuse_empty
from hf_zeroshot.data.verification import report
from hf_zeroshot.readers import TABLE_SUFFIXES, open_entry
from hf_zeroshot.readers.names import code_without_variety, merged_varieties, splits_of, uncompressed, words_of
from hf_zeroshot.readers.proposals import Listing, Proposal, is_named_monolingual, propose
from hf_zeroshot.recipe.schema import SPLITS, Entry, Holdout

# Words that mark a copy of a corpus that was prepared for another toolkit, and those that mark the original.
_PREPARED = re.compile(r"bpe|spm|sp|tok|tokeni[sz]ed|lc|lower|lowercased?|tc|truecased?|norm|clean")
_ORIGINAL = ("raw", "orig", "original", "detok", "txt")
_SHOWN_PROBLEMS = 10
_NAMED_FOR_ONE_REASON = 30
# The fraction of the rows that each split sets aside, and about how many rows are enough.
_HELD_OUT = {"validation": (0.03, 200), "test": (0.06, 500)}
_FEWEST_ROWS_TO_HOLD_OUT = 10
# Of the sentences that corpora share, which alone give test pairs in the zero-shot directions.
_FEWEST_SHARED, _ENOUGH_SHARED = 20, 100
# An update with few new rows tests on more of them, since a verdict takes 20 sentences.
_FEWEST_NEW_TEST_ROWS = 25
_LARGER_FRACTIONS = (0.09, 0.12, 0.15, 0.2, 0.25, 0.3)


class UsedFile(NamedTuple):
    """One line of the plan."""

    name: str
    languages: Sequence[str]
    split: str
    rows: int


def _skipped_lines(skipped: Mapping[str, str]) -> list[str]:
    """Words one line for each reason, with the files that it applies to."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in sorted(skipped.items()):
        by_reason.setdefault(reason, []).append(name)
    lines = []
    for reason, names in by_reason.items():
        more = f" and {len(names) - _NAMED_FOR_ONE_REASON:,} more" if len(names) > _NAMED_FOR_ONE_REASON else ""
        lines.append(f"Skipped {', '.join(names[:_NAMED_FOR_ONE_REASON])}{more}: {reason}")
    return list(map(_one_line, lines))


def _one_line(text: str) -> str:
    """Keeps a file's name from holding line breaks or a terminal's escape codes."""
    return "".join(character if character.isprintable() else " " for character in text)


@dataclass(frozen=True)
class Discovered:
    """The `data` section that some files suggest."""

    root: str  # absolute; the entries' paths are relative to it
    train: list[Entry]
    validation: list[Entry]
    test: list[Entry]
    monolingual: list[Entry]
    used: list[UsedFile]
    skipped: dict[str, str]  # each other file, and why
    notes: list[str]  # guesses and merged varieties

    @property
    def plan(self) -> str:
        """What to show the user: every file with its language, split and rows, or why it is skipped."""
        rows = [[_one_line(file.name), ", ".join(file.languages), file.split, f"{file.rows:,}"] for file in self.used]
        headers, alignment = ["file", "language", "split", "rows"], ["left", "left", "left", "right"]
        table = tabulate(rows, headers, "plain", colalign=alignment, disable_numparse=True)
        lines = [f"Found in {_one_line(self.root)}:", *(f"  {line}" for line in table.splitlines())]
        return "\n".join([*lines, *map(_one_line, self.notes), *_skipped_lines(self.skipped)])


def discover(paths: Sequence[Path]) -> Discovered:
    """Finds corpora with their languages and splits, reads them into the cache, and verifies them.

    Args:
        paths: Files, and folders to search at any depth.

    Raises:
        UsageError: If nothing is left to train on. A file that can't be used is only skipped.
    """
    paths = [Path(os.path.abspath(path.expanduser())) for path in paths]
    if missing := [path for path in paths if not os.path.lexists(path)]:
        raise UsageError(f"{missing[0]} does not exist. Name a file or a folder of parallel text.")
    listing = Listing(paths)
    proposals = _without_prepared_copies(propose(listing), listing)
    codes, notes = _plain_codes(proposals), list[str]()
    corpora = [
        _verified(proposal, codes, split, listing) for proposal, split in _with_splits(proposals, listing, notes)
    ]
    kept = _without_misnamed_sides([corpus for corpus in corpora if corpus], listing)
    if not any(corpus.split == "train" for corpus in kept):
        alone = [corpus.proposal.path for corpus in kept if corpus.split == "monolingual"]
        listing.skip(alone, "monolingual text is used only beside parallel text.")
        lines = [f"- {line}" for line in _skipped_lines(listing.skipped)[:_SHOWN_PROBLEMS]]
        if all(len(proposal.tags) == 1 for proposal in proposals):
            lines.append("Name line-aligned files as in train.en and train.de, or head a table's columns en and de.")
        raise UsageError("\n".join([f"Found no parallel text to train on in {listing.root}.", *lines]))
    kept.sort(key=lambda corpus: SPLITS.index(corpus.split))
    notes += [note.replace(f"{listing.root}/", "") for corpus in kept for note in corpus.proposal.notes]
    notes += _merges([corpus.proposal for corpus in kept], codes)
    entries = {split: _entries([c.proposal for c in kept if c.split == split], codes, split) for split in SPLITS}
    used = [file for corpus in kept for file in _used(corpus, codes)]
    return Discovered(listing.root, **entries, used=used, skipped=listing.skipped, notes=list(dict.fromkeys(notes)))


class _Verified(NamedTuple):
    proposal: Proposal
    split: str
    rows: int


def _with_splits(proposals: Sequence[Proposal], listing: Listing, notes: list[str]) -> list[tuple[Proposal, str]]:
    """Gives each corpus its split. It skips a lone test.it, since someone means to score on it."""
    parallel, alone = [p for p in proposals if len(p.tags) > 1], [p for p in proposals if len(p.tags) == 1]
    splits = [p.split or split for p, split in zip(parallel, splits_of([p.path for p in parallel]), strict=True)]
    has_skipped_training = any("train" in word for file in listing.skipped for word in words_of(file))
    if splits and "train" not in splits and not has_skipped_training:
        if len(set(splits)) > 1:
            raise UsageError(
                f"{listing.root} has only validation and test files, by their names. Add files to train on."
            )
        notes.append(f"Every file is named as {splits[0]} data, so all are used for training.")
        splits = ["train"] * len(splits)
    corpora = list(zip(parallel, splits, strict=True))
    for proposal, split in zip(alone, splits_of([proposal.path for proposal in alone]), strict=True):
        if split == "train":
            corpora.append((proposal, "monolingual"))
        else:
            listing.skip(proposal.files, f"by its name it is {split} data, but it has no other side.")
    return corpora


def _verified(proposal: Proposal, codes: Mapping[str, str], split: str, listing: Listing) -> _Verified | None:
    """Reads and verifies a corpus, or notes why it is skipped.

    A corpus of several files that fails is tried again without each of them, so that one bad side costs no other.
    """
    try:
        return _Verified(proposal, split, _checked_rows(_entry(proposal, codes), listing.root, split))
    except UsageError as error:
        listing.skip(proposal.files, error)
    if len(proposal.files) > 2 and not proposal.source:
        for odd in reversed(proposal.files):
            rest = replace(proposal, tags={file: tag for file, tag in proposal.tags.items() if file != odd})
            with suppress(UsageError):
                rows = _checked_rows(_entry(rest, codes), listing.root, split)
                listing.skipped = {name: why for name, why in listing.skipped.items() if name not in rest.tags}
                return _Verified(rest, split, rows)
    return None


def _checked_rows(entry: Entry, root: str, split: str) -> int:
    stored = StoredEntry(entry, open_entry(entry, root, split), Cleaner())
    # Close calls are warned of when the recipe's data is read.
    report(stored.name, [problem for problem in stored.findings.problems if problem.is_certain])
    parts = cleaned_pairs([stored], Cleaner())
    if split == "train" or all(part.dropped.keys() == {EMPTY} for part in parts):
        refuse_empty(parts)
    return len(stored.text)


def _without_misnamed_sides(corpora: list[_Verified], listing: Listing) -> list[_Verified]:
    """Skips lone files in different languages that are equally long, as train.de and training.en may be."""
    alone = [c for c in corpora if c.split == "monolingual" and not is_named_monolingual(c.proposal.path)]
    for first, second in permutations(alone, 2):
        if first.rows == second.rows and {*first.proposal.tags.values()} != {*second.proposal.tags.values()}:
            listing.skipped[first.proposal.path] = (
                f"it has as many lines as {second.proposal.path}. If that is its translation, name the two alike. If "
                "not, put `mono` in its name."
            )
    return [corpus for corpus in corpora if corpus.proposal.path not in listing.skipped]


def _without_prepared_copies(proposals: Sequence[Proposal], listing: Listing) -> list[Proposal]:
    """Keeps, of train.de and train.bpe.de, the one that the fewest steps have changed."""
    copies = defaultdict(list)
    for proposal in proposals:
        copies[_unprepared(proposal)].append(proposal)
    for proposal in proposals:
        whole = [
            other for other in copies[_unprepared(proposal)] if {*proposal.tags.values()} <= {*other.tags.values()}
        ]
        if _preparations(original := min(whole, key=_preparations)) < _preparations(proposal):
            listing.skip(proposal.files, f"by its name it is a prepared copy of {original.path}.")
    return [proposal for proposal in proposals if proposal.files[0] not in listing.skipped]


def _preparations(proposal: Proposal) -> int:
    return sum(bool(_PREPARED.fullmatch(word)) for word in words_of(proposal.path))


def _unprepared(proposal: Proposal) -> tuple[str, ...]:
    """Returns the words of a corpus's name that a prepared copy of it shares."""
    path = re.sub(r"(?i)(bpe|spm)[-_.]?\d+k?", r"\1", uncompressed(proposal.path))
    left_out = {*_ORIGINAL, *words_of(" ".join(proposal.tags.values()))}
    return tuple(word for word in words_of(path) if not _PREPARED.fullmatch(word) and word not in left_out)


def _plain_codes(proposals: Sequence[Proposal]) -> dict[str, str]:
    """Chooses a code for each tag: `deu` and `de-AT` become `de`. Scripts stay apart, as do varieties in one corpus."""
    parsed = {tag: parse_code(tag) for proposal in proposals for tag in proposal.tags.values()}
    plain = {tag: code.plain if code else tag for tag, code in parsed.items()}
    # A two-letter code stays as the user knows it, even if it has been replaced, as `tl` has by `fil`.
    typed = {plain[tag]: code for tag in plain if len((code := code_without_variety(tag)).split("_")[0]) == 2}
    codes = {tag: typed.get(code, code) for tag, code in plain.items()}
    pairs = (pair for proposal in proposals for pair in combinations(proposal.tags.values(), 2))
    apart = {parsed[tag] for first, second in pairs if codes[first] == codes[second] for tag in (first, second)}
    return codes | {tag: code.full if code.variety else tag for tag, code in parsed.items() if code and code in apart}


def _merges(proposals: Sequence[Proposal], codes: Mapping[str, str]) -> list[str]:
    tags = defaultdict(list)
    for tag in (tag for proposal in proposals for tag in proposal.tags.values()):
        tags[codes[tag]].append(tag)
    return [note for code, merged in tags.items() if (note := merged_varieties(code, merged))]


def _entry(proposal: Proposal, codes: Mapping[str, str], name: str | None = None) -> Entry:
    places = {codes[tag]: place for place, tag in proposal.tags.items()}
    if proposal.table is None:
        source = codes[proposal.tags[proposal.source]] if proposal.source else None
        directions = [(source, code) for code in places if code != source] if source else None
        return Entry(files=places, directions=directions, name=name)
    is_renamed = any(codes[tag] != code_without_variety(tag) for tag in proposal.tags.values())
    columns = places if (proposal.needs_columns or is_renamed) and not proposal.names_own_languages else None
    return Entry(table=proposal.table, sheet=proposal.sheet, split=proposal.split, columns=columns, name=name)


def _entries(proposals: Sequence[Proposal], codes: Mapping[str, str], split: str) -> list[Entry]:
    """Makes one split's entries. Scored sets of the same languages get names, so that each has a score of its own."""
    pairs = Counter(pair for p in proposals for pair in combinations(sorted(codes[tag] for tag in p.tags.values()), 2))
    are_named = split != "train" and max(pairs.values(), default=0) > 1
    return [_entry(proposal, codes, _set_name(proposal) if are_named else None) for proposal in proposals]


def _set_name(proposal: Proposal) -> str | None:
    """Joins the path's words, but for languages and the suffix."""
    languages = set(map(base_language, proposal.tags.values()))
    suffixes = {"sgm", "src", "ref", *(suffix[1:] for suffix in TABLE_SUFFIXES)}
    words = re.findall(r"[^\W_]+", uncompressed(proposal.path))
    name = "_".join(word for word in words if base_language(word) not in languages and word not in suffixes)
    return name[-100:].strip("_") or None


def _used(corpus: _Verified, codes: Mapping[str, str]) -> list[UsedFile]:
    proposal, split, rows = corpus
    if proposal.table:
        return [UsedFile(proposal.files[0], [codes[tag] for tag in proposal.tags.values()], split, rows)]
    return [UsedFile(file, [codes[tag]], split, rows) for file, tag in proposal.tags.items()]


def with_holdouts(entries: Entries, splits: Sequence[str]) -> list[Entry] | None:
    """Returns the training entries with a `holdout` for these splits, or None if all are too small to spare a row.

    It is a fraction, which takes the same rows whatever is added. Where that would leave a split without rows, or the
    zero-shot directions with few, it is a number of rows from the largest corpus of each set of languages.
    """
    stored, pivot = entries.stored("train"), pivot_language(entries.declared_directions())
    rows = {entry: its for entry in stored if len(its := distinct_rows(entry)) >= _FEWEST_ROWS_TO_HOLD_OUT}
    if not rows:
        return None
    by = {entry: pivot if len(rows) > 1 and pivot in entry.languages else None for entry in rows}
    new_keys = {
        entry: entry.row_keys(by[entry])[its[entries.history.is_new(entry)[its]]] for entry, its in rows.items()
    }
    groups = [
        [entry for entry in rows if set(entry.languages) == languages]
        for languages in {frozenset(entry.languages) for entry in rows}
    ]
    keys = [distinct_hashes(new_keys[entry] for entry in group) for group in groups]
    fractions = [_fractions(its, splits, is_update=len(entries.history.trained) > 0) for its in keys]
    are_enough = _are_enough(keys, fractions)
    holdouts: dict[StoredEntry, Holdout] = {}
    for group, sizes in zip(groups, fractions, strict=True):
        if are_enough:
            holdouts |= {entry: Holdout(**sizes, by=by[entry]) for entry in group}
        else:
            largest = max(group, key=lambda entry: len(new_keys[entry]))
            counts = {
                split: _count(len(rows[largest]), len(new_keys[largest]), split, sizes[split]) for split in splits
            }
            holdouts[largest] = Holdout(**counts, by=by[largest])
    return [entry.entry.model_copy(update={"holdout": holdouts.get(entry)}) for entry in stored]


def _fractions(new_keys: np.ndarray, splits: Sequence[str], is_update: bool) -> dict[str, float]:
    """Halves the usual fractions for a large corpus. They change in steps, so a corpus can grow and keep them."""
    usual, enough = _HELD_OUT["test"]
    halvings = round(math.log2(max(1, usual * len(new_keys) / enough)))
    fractions = {split: _HELD_OUT[split][0] / 2**halvings for split in splits}
    if is_update and "test" in splits:
        tried = (fractions["test"], *_LARGER_FRACTIONS)
        large_enough = (size for size in tried if in_fraction(new_keys, "test", size).sum() >= _FEWEST_NEW_TEST_ROWS)
        fractions["test"] = next(large_enough, usual)
    return fractions


def _count(rows: int, new_rows: int, split: str, fraction: float) -> int:
    """Returns the number of all rows to ask for. An update holds out only the new rows' part of it."""
    usual, enough = _HELD_OUT[split]
    return max(1, min(enough * rows // max(new_rows, 1), int(max(usual, fraction) * rows)))


def _are_enough(keys: Sequence[np.ndarray], fractions: Sequence[Mapping[str, float]]) -> bool:
    """Tells whether the fractions give each split some of the new rows, and enough of those that corpora share."""
    shared = int((np.unique(np.concatenate(keys), return_counts=True)[1] > 1).sum())
    for its, sizes in zip(keys, fractions, strict=True):
        for split, fraction in sizes.items():
            by_count = min(shared, _count(len(its), len(its), split, fraction), _ENOUGH_SHARED)
            shares_few = by_count >= _FEWEST_SHARED and 2 * fraction * shared < by_count
            if shares_few or (len(its) and not in_fraction(its, split, fraction).any()):
                return False
    return True
