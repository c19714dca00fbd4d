"""The `data` section: what is trained on, and what is scored."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from hf_zeroshot.data.discovery.entries_found import Discovered
from hf_zeroshot.data.stored_entry import StoredEntry
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.languages.directions import Direction, languages_of, pivot_language, untrained_directions
from hf_zeroshot.recipe.schema import Entry, Holdout
from hf_zeroshot.runs.init.draft import Draft

# The most rows that are set aside from an entry, and the largest fraction of it.
_HELD_OUT = {"validation": (200, 0.03), "test": (500, 0.06)}
_FEWEST_ROWS_TO_HOLD_OUT = 10
# Of the pairs of an average direction. Fewer would rarely be drawn, and would cost the zero-shot scores their meaning.
_WORTH_JOINING = 0.2
_UNEVEN = 4
_NAMED_DIRECTIONS = 6


def choose_entries(draft: Draft, found: Discovered) -> None:
    """Lists the entries that were found, and sets rows aside for a split that has no files."""
    draft.choose("data.root", found.root, "the files below are in this folder")
    draft.choose("data.train", found.train, "each is trained in all its directions")
    missing = [split for split in _HELD_OUT if not getattr(found, split)]
    for split in _HELD_OUT:
        if split not in missing:
            draft.choose(f"data.{split}", getattr(found, split), f"named as {split} data; never trained on")
    if missing:
        _hold_out(draft, missing)


def _hold_out(draft: Draft, splits: Sequence[str]) -> None:
    entries, lacking = TrainingData(draft.recipe()).entries, " or ".join(splits)
    stored, pivot = entries.stored("train"), pivot_language(entries.declared_directions())
    by_languages = {frozenset(entry.languages): entry for entry in sorted(stored, key=_distinct_rows)}
    giving = [entry for entry in by_languages.values() if _distinct_rows(entry) >= _FEWEST_ROWS_TO_HOLD_OUT]
    if not giving:
        draft.warn(f"There are no {lacking} files, and too few rows to set any aside.")
        return

    def holding_out(entry: StoredEntry) -> Entry:
        rows = _distinct_rows(entry)
        sizes = {split: max(1, min(_HELD_OUT[split][0], int(_HELD_OUT[split][1] * rows))) for split in splits}
        holdout = Holdout(**sizes, by=pivot if len(giving) > 1 and pivot in entry.languages else None)
        return entry.entry.model_copy(update={"holdout": holdout}) if entry in giving else entry.entry

    reason = f"there are no {lacking} files, so `holdout` sets rows aside"
    draft.choose("data.train", [holding_out(entry) for entry in stored], reason)


def _distinct_rows(entry: StoredEntry) -> int:
    """Counts the sentences of the second fullest column, which a few empty cells or languages do not spoil."""
    return sorted(int(np.count_nonzero(column.unique())) for column in entry.hashes.columns)[-2]


def leave_out_unscorable(draft: Draft, is_known: Callable[[str], bool]) -> None:
    """Narrows validation and test files to the languages that the model will know, as they often have more."""
    data = TrainingData(draft.recipe())
    for split in _HELD_OUT:
        stored = data.entries.stored(split)
        unknown = [code for entry in stored for code in entry.languages if not is_known(code)]
        if unknown:
            draft.warn(f"The model will not know {', '.join(dict.fromkeys(unknown))}, so that {split} text is unused.")
            kept = [
                entry.entry if possible == entry.directions else entry.entry.model_copy(update={"directions": possible})
                for entry in stored
                if (possible := [direction for direction in entry.directions if all(map(is_known, direction))])
            ]
            draft.choose(f"data.{split}", kept, "the directions that the model can be asked for")


def choose_sampling(draft: Draft) -> TrainingData:
    """Chooses `join_on` and `temperature`, and returns the data as it will be trained on."""
    data = TrainingData(draft.recipe())
    data.read()
    sizes, pivot = _sizes(data), pivot_language(data.directions)
    untrained = untrained_directions(data.directions)
    joinable = data.joinable_pairs(pivot) if pivot and untrained else {}
    joined = sum(joinable.get(direction, 0) for direction in untrained)
    if joined and joined / len(untrained) >= _WORTH_JOINING * sizes.total() / len(sizes):
        draft.choose("data.join_on", pivot, f"the corpora share sentences, which gives {joined:,} real examples more")
        data = TrainingData(draft.recipe())
        sizes = _sizes(data)
    if (spread := max(sizes.values()) / min(sizes.values())) > _UNEVEN:
        reason = f"one direction has {spread:.0f} times the pairs of another, so the small ones are drawn more often"
        draft.choose("data.temperature", 2, reason)
        data = TrainingData(draft.recipe())
    _say_what_is_not_scored(draft, data)
    return data


def _sizes(data: TrainingData) -> Counter[Direction]:
    return sum((Counter({part.direction: len(part.rows)}) for part in data.pairs), Counter())


def _say_what_is_not_scored(draft: Draft, data: TrainingData) -> None:
    wanted = [*untrained_directions(data.directions), *data.joined_directions]
    if len(languages_of(data.directions)) < 3:
        draft.warn("The data has only two languages, so there is no zero-shot direction to train or to score.")
    tested = {test_set.direction for test_set in data.entries.test_sets("test")}
    if unscored := [direction for direction in wanted if direction not in tested]:
        named = ", ".join(map("→".join, unscored[:_NAMED_DIRECTIONS])) + (", …" * (len(unscored) > _NAMED_DIRECTIONS))
        source, target = unscored[0]
        draft.warn(
            f"No data can score the zero-shot directions {named}: you will see only whether they answer in the right "
            f"language. For BLEU and chrF, add a few hundred pairs, as test.{source} and test.{target}."
        )
