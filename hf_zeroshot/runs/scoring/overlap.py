"""Finding test sentences in a recipe's training data, where they would flatter the scores."""

import numpy as np

from hf_zeroshot.data.cleaning.matching import loose_hash
from hf_zeroshot.data.entries import Entries
from hf_zeroshot.recipe.schema import Data, Entry
from hf_zeroshot.runtime.errors import UsageError


def overlap_warning(entries: Entries, split: str) -> str | None:
    """Counts the split's sentences that the training data has too, whatever their case, punctuation and spacing.

    Only training files on this machine are searched, since scoring should neither need nor download the rest.
    """
    data = entries.data
    sentences: dict[str, set[str]] = {}
    for test_set in entries.test_sets(split):
        for language, side in zip(test_set.direction, (test_set.sources, test_set.references), strict=True):
            sentences.setdefault(language, set()).update(side)
    hashes = {language: np.fromiter(map(loose_hash, texts), np.uint64) for language, texts in sentences.items()}
    found = {language: np.zeros(len(each), bool) for language, each in hashes.items()}
    local = [entry.model_copy(update={"verify": False}) for entry in data.train if _is_at_hand(entry, data)]
    training = Entries(data.model_copy(update={"train": local}))
    try:
        corpora = training.stored("train")
    except UsageError:
        return None
    for stored in corpora:
        is_trained = np.ones(len(stored.rows()), bool)
        for set_aside in training.holdouts.get(stored, {}).values():
            is_trained[set_aside] = False
        for language in hashes.keys() & stored.languages:
            found[language] |= np.isin(hashes[language], stored.loose_hashes[language].to_numpy()[is_trained])
    count, total = sum(int(each.sum()) for each in found.values()), sum(map(len, found.values()))
    if not count:
        return None
    consequence = (
        "`train` leaves those pairs out, but a model that was trained on these files in another way scores too well."
        if data.filters.held_out
        else "With data.filters.held_out off, they are trained on, so the scores are too good."
    )
    return f"{count:,} of the {total:,} {split} sentences are also in the recipe's training data. {consequence}"


def _is_at_hand(entry: Entry, data: Data) -> bool:
    places = [data.root, entry.table or "", *(entry.files or {}).values()]
    return bool(entry.holdout) or not (data.streaming or entry.dataset or any("://" in place for place in places))
