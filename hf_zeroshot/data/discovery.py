"""Finds a recipe's entries among a user's files, and prints the plan: names propose a reading, and the text decides."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, permutations
from pathlib import Path

import numpy as np
from tabulate import tabulate

from hf_zeroshot.common.directions import pivot_language
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.languages import base_language, parse_code
from hf_zeroshot.data.cleaning import Cleaner, Empty, distinct_hashes
from hf_zeroshot.data.entries import Entries, StoredEntry
from hf_zeroshot.data.held_out import distinct_rows, in_fraction
from hf_zeroshot.data.pairs import cleaned_pairs, refuse_empty
from hf_zeroshot.data.verification import report
from hf_zeroshot.readers import TABLE_SUFFIXES, WORKBOOKS, open_entry
from hf_zeroshot.readers.columns import code_without_variety, merged_varieties
from hf_zeroshot.readers.proposals import (
    Listing,
    Proposal,
    SideGrouping,
    is_named_monolingual,
    is_table,
    list_files,
    reason_from,
    splits_of,
    suffix_of,
    table_proposals,
    uncompressed,
    words_of,
)
from hf_zeroshot.readers.sheets import filled_sheets
from hf_zeroshot.readers.source import Location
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


@dataclass(frozen=True)
class UsedFile:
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
    return _Discovery(list_files(paths)).result()


class _Discovery:
    def __init__(self, listing: Listing) -> None:
        self._listing, self._root = listing, listing.root
        self._skipped = dict(listing.skipped)
        self._notes: list[str] = []

    def result(self) -> Discovered:
        proposals = self._without_prepared_copies(sorted(self._proposals(), key=lambda proposal: proposal.path))
        parallel = [proposal for proposal in proposals if len(proposal.tags) > 1]
        alone = self._without_scored_text([proposal for proposal in proposals if len(proposal.tags) == 1])
        proposals, splits = parallel + alone, self._splits(parallel) + ["monolingual"] * len(alone)
        codes = _plain_codes(proposals)
        kept: dict[str, list[tuple[Proposal, int]]] = {split: [] for split in SPLITS}
        for proposal, split in zip(proposals, splits, strict=True):
            if verified := self._verified(proposal, codes, split):
                kept[split].append(verified)
        if not kept["train"]:
            self._skipped |= {p.path: "monolingual text is used only beside parallel text." for p in alone}
            listed = "".join(f"\n- {line}" for line in _skipped_lines(self._skipped)[:_SHOWN_PROBLEMS])
            advice = "\nName line-aligned files as in train.en and train.de, or head a table's columns en and de."
            raise UsageError(f"Found no parallel text to train on in {self._root}.{listed}{'' if parallel else advice}")
        kept["monolingual"] = self._without_misnamed_sides(kept["monolingual"])
        chosen = [proposal for split in SPLITS for proposal, _ in kept[split]]
        notes = [*self._notes, *(note for proposal in chosen for note in proposal.notes), *_merges(chosen, codes)]
        train, validation, test, monolingual = (
            _entries([proposal for proposal, _ in kept[s]], codes, s) for s in SPLITS
        )
        used = [file for s in SPLITS for proposal, rows in kept[s] for file in _used(proposal, codes, s, rows)]
        notes = list(dict.fromkeys(note.replace(f"{self._root}/", "") for note in notes))
        return Discovered(self._root, train, validation, test, monolingual, used, self._skipped, notes)

    def _proposals(self) -> list[Proposal]:
        proposals, sides = [], []
        for file in self._listing.files:
            try:
                if not is_table(file, self._root):
                    sides.append(file)
                elif suffix_of(file) in WORKBOOKS and len(sheets := filled_sheets(Location(file, self._root))) > 1:
                    proposals += [proposal for sheet in sheets for proposal in self._sheet_proposals(file, sheet)]
                else:
                    proposals += table_proposals(file, None, self._root)
            except UsageError as error:
                self._skipped[file] = reason_from(error, self._root, file)
        grouping = SideGrouping(sides, self._listing)
        self._skipped |= grouping.skipped
        return proposals + grouping.proposals + grouping.monolingual

    def _sheet_proposals(self, file: str, sheet: str) -> list[Proposal]:
        try:
            return table_proposals(file, sheet, self._root)
        except UsageError as error:
            self._skipped[f"{file} (sheet {sheet})"] = reason_from(error, self._root)
            return []

    def _without_prepared_copies(self, proposals: Sequence[Proposal]) -> list[Proposal]:
        """Keeps, of train.de and train.bpe.de, the one that the fewest steps have changed."""
        copies = defaultdict(list)
        for proposal in proposals:
            copies[_unprepared(proposal)].append(proposal)
        kept = []
        for proposal in proposals:
            originals = [
                other
                for other in copies[_unprepared(proposal)]
                if _preparations(other) < _preparations(proposal)
                and {*proposal.tags.values()} <= {*other.tags.values()}
            ]
            if originals:
                original = min(originals, key=_preparations)
                self._skipped |= dict.fromkeys(proposal.files, f"by its name it is a prepared copy of {original.path}.")
            else:
                kept.append(proposal)
        return kept

    def _without_scored_text(self, alone: Sequence[Proposal]) -> list[Proposal]:
        """Skips test.it where it has no other side, since someone means to score on it."""
        for proposal, split in zip(alone, splits_of([proposal.path for proposal in alone]), strict=True):
            if split != "train":
                self._skipped[proposal.path] = f"by its name it is {split} data, but it has no other side."
        return [proposal for proposal in alone if proposal.path not in self._skipped]

    def _without_misnamed_sides(self, alone: Sequence[tuple[Proposal, int]]) -> list[tuple[Proposal, int]]:
        """Skips files in different languages that are equally long, as train.de and training.en may be."""
        for (first, rows), (second, other_rows) in permutations(alone, 2):
            is_other_language = {*first.tags.values()} != {*second.tags.values()}
            is_named = is_named_monolingual(first.path) or is_named_monolingual(second.path)
            if rows == other_rows and is_other_language and not is_named:
                self._skipped[first.path] = (
                    f"it has as many lines as {second.path}. If that is its translation, name the two alike. If not, "
                    "put `mono` in its name."
                )
        return [(proposal, rows) for proposal, rows in alone if proposal.path not in self._skipped]

    def _splits(self, proposals: Sequence[Proposal]) -> list[str]:
        by_name = splits_of([proposal.path for proposal in proposals])
        splits = [proposal.split or split for proposal, split in zip(proposals, by_name, strict=True)]
        has_skipped_training = any("train" in word for file in self._skipped for word in words_of(file))
        if not splits or "train" in splits or has_skipped_training:
            return splits
        if len(set(splits)) > 1:
            raise UsageError(f"{self._root} has only validation and test files, by their names. Add files to train on.")
        self._notes.append(f"Every file is named as {splits[0]} data, so all are used for training.")
        return ["train"] * len(splits)

    def _verified(self, proposal: Proposal, codes: Mapping[str, str], split: str) -> tuple[Proposal, int] | None:
        """Reads a corpus, and returns it with its number of rows, or notes why it is skipped.

        A corpus of several files that fails is tried again without each of them, so that one bad side costs no other.
        """
        try:
            return proposal, self._checked_rows(_entry(proposal, codes), split)
        except UsageError as error:
            reason = reason_from(error, self._root, " and ".join(proposal.files))
        removable = proposal.files if len(proposal.files) > 2 and not proposal.source else []
        for odd in reversed(removable):
            rest = replace(proposal, tags={file: tag for file, tag in proposal.tags.items() if file != odd})
            try:
                rows = self._checked_rows(_entry(rest, codes), split)
            except UsageError:
                continue
            self._skipped[odd] = reason
            return rest, rows
        self._skipped |= dict.fromkeys(_shown_names(proposal), reason)
        return None

    def _checked_rows(self, entry: Entry, split: str) -> int:
        stored = StoredEntry(entry, open_entry(entry, self._root, split), Cleaner())
        # Close calls are warned of when the recipe's data is read.
        report(stored.name, [problem for problem in stored.findings.problems if problem.is_certain])
        parts = cleaned_pairs([stored], Cleaner())
        if split == "train" or all(part.dropped.keys() == {Empty.name} for part in parts):
            refuse_empty(parts)
        return len(stored.text)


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


def _shown_names(proposal: Proposal) -> list[str]:
    return [f"{file} (sheet {proposal.sheet})" if proposal.sheet else file for file in proposal.files]


def _used(proposal: Proposal, codes: Mapping[str, str], split: str, rows: int) -> list[UsedFile]:
    if proposal.table:
        return [UsedFile(_shown_names(proposal)[0], [codes[tag] for tag in proposal.tags.values()], split, rows)]
    return [UsedFile(file, [codes[tag]], split, rows) for file, tag in proposal.tags.items()]


def with_holdouts(entries: Entries, splits: Sequence[str]) -> list[Entry] | None:
    """Returns the training entries with a `holdout` for these splits, or None if all are too small to spare a row.

    It is a fraction, which takes the same rows whatever is added. Where that would leave a split without rows, or the
    zero-shot directions with few, it is a number of rows from the largest corpus of each set of languages.
    """
    stored, pivot = entries.stored("train"), pivot_language(entries.declared_directions())
    rows = {entry: distinct_rows(entry) for entry in stored}
    giving = [entry for entry in stored if len(rows[entry]) >= _FEWEST_ROWS_TO_HOLD_OUT]
    if not giving:
        return None
    by = {entry: pivot if len(giving) > 1 and pivot in entry.languages else None for entry in giving}
    groups: dict[frozenset[str], list[StoredEntry]] = defaultdict(list)
    for entry in giving:
        groups[frozenset(entry.languages)].append(entry)
    new = {entry: rows[entry][entries.history.is_new(entry)[rows[entry]]] for entry in giving}

    def new_keys(entry: StoredEntry) -> np.ndarray:
        return (entry.loose_hashes[by[entry]].to_numpy() if by[entry] else entry.row_keys)[new[entry]]

    keys = {languages: distinct_hashes(map(new_keys, group)) for languages, group in groups.items()}
    fractions = {languages: _fractions(len(its), splits) for languages, its in keys.items()}
    sizes: dict[StoredEntry, Mapping[str, float]]
    if _are_enough(keys, fractions):
        sizes = {entry: fractions[frozenset(entry.languages)] for entry in giving}
    else:
        largest = [max(group, key=lambda entry: len(new[entry])) for group in groups.values()]
        sizes = {entry: {split: _count(len(rows[entry]), split) for split in splits} for entry in largest}
    return [
        entry.entry.model_copy(update={"holdout": Holdout(**sizes[entry], by=by[entry]) if entry in sizes else None})
        for entry in stored
    ]


def _fractions(rows: int, splits: Sequence[str]) -> dict[str, float]:
    """Halves the usual fractions for a large corpus. They change in steps, so a corpus can grow and keep them."""
    fraction, enough = _HELD_OUT["test"]
    halvings = round(math.log2(max(1, fraction * rows / enough)))
    return {split: _HELD_OUT[split][0] / 2**halvings for split in splits}


def _count(rows: int, split: str) -> int:
    fraction, enough = _HELD_OUT[split]
    return max(1, min(enough, int(fraction * rows)))


def _are_enough(
    keys: Mapping[frozenset[str], np.ndarray], fractions: Mapping[frozenset[str], dict[str, float]]
) -> bool:
    """Tells whether the fractions give each split some of the new rows, and enough of those that corpora share."""
    shared = int((np.unique(np.concatenate(list(keys.values())), return_counts=True)[1] > 1).sum())
    for languages, its in keys.items():
        for split, fraction in fractions[languages].items():
            if len(its) and not in_fraction(its, split, fraction).any():
                return False
            by_count = min(shared, _count(len(its), split), _ENOUGH_SHARED)
            if by_count >= _FEWEST_SHARED and 2 * fraction * shared < by_count:
                return False
    return True
