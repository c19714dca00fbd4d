"""The text that a script hands to the trainer, read, verified and cleaned as a recipe's is."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from datasets import Dataset

from hf_zeroshot.data.cleaning.cleaner import Cleaner
from hf_zeroshot.data.cleaning.filters import HeldOut
from hf_zeroshot.data.corpus import Corpus, warn_of_unknown_tokens
from hf_zeroshot.data.pairs import cleaned_pairs, counted
from hf_zeroshot.data.readers.hub import open_loaded
from hf_zeroshot.data.stored_entry import StoredEntry
from hf_zeroshot.data.verification.preprocessing import warn_of_preprocessing
from hf_zeroshot.data.verification.problems import OVERRULING, report
from hf_zeroshot.languages.directions import Direction
from hf_zeroshot.models.family import Family
from hf_zeroshot.recipe.schema import Entry, Filters
from hf_zeroshot.runtime.errors import UsageError

logger = logging.getLogger(__name__)

_ONLY_WHAT_CANNOT_TRAIN = Filters(
    max_tokens=None, max_length_ratio=None, untranslated=False, duplicates=False, repair=False, damaged=False
)


def dataset_corpus(dataset: Dataset, family: Family, scored: Iterable[Dataset] = (), verify: bool = True) -> Corpus:
    """Turns a dataset with a `translation` column into a corpus of all its directions, with the default filters.

    Args:
        scored: The validation datasets that have such a column. Pairs that share a sentence with them are dropped,
            unless that is most of the pairs: then the script plainly scores on its training data, and is warned.
        verify: False to train on the text whatever it looks like.
    """
    stored = _stored("train_dataset", dataset, verify)
    held_out = [_stored("eval_dataset", other, verify) for other in scored]
    with _overruled_in_a_script():
        for entry in (stored, *held_out):
            report(entry.name, entry.findings.problems)
    warn_of_preprocessing(
        {stored.name: stored.findings.preprocessing}, {e.name: e.findings.preprocessing for e in held_out}
    )
    cleaner = Cleaner(held_out=HeldOut.of(text for e in held_out for code in e.languages for text in e.text[code][:]))
    pairs = cleaned_pairs([stored], cleaner)
    if sum(part.dropped[HeldOut.name] for part in pairs) > sum(len(part.rows) for part in pairs):
        logger.warning("warning: most of train_dataset is also in eval_dataset, so the scores will be too high.")
        cleaner = Cleaner()
        pairs = cleaned_pairs([stored], cleaner)
    for part in pairs:
        if len(part.rows):
            family.template.check(*part.direction)
    corpus = Corpus(pairs, family, cleaner)
    with _overruled_in_a_script():
        corpus.report_losses()
    if dropped := counted({reason: count for reason, count in corpus.dropped.items() if reason != "empty"}):
        logger.warning(f"Left out of train_dataset, counting each direction: {dropped}.")
    warn_of_unknown_tokens(corpus.unknown_rates())
    return corpus


def decoded_corpus(texts: Mapping[Direction, Sequence[tuple[str, str]]], family: Family) -> Corpus:
    """Makes a corpus of the text of rows that the script tokenised itself. They are all trained on, so all stay."""
    cleaner, entries = Cleaner(_ONLY_WHAT_CANNOT_TRAIN), []
    for direction, pairs in texts.items():
        dataset = Dataset.from_dict(dict(zip(direction, zip(*pairs, strict=True), strict=True)))
        source = open_loaded("train_dataset", dataset, {language: language for language in direction})
        entries.append(StoredEntry(Entry(dataset=source.name, directions=[direction], verify=False), source, cleaner))
    return Corpus(cleaned_pairs(entries, cleaner), family, cleaner)


@contextmanager
def _overruled_in_a_script() -> Iterator[None]:
    """Rewords the verifier's last sentence, since a script has no entries."""
    try:
        yield
    except UsageError as error:
        raise UsageError(str(error).replace(OVERRULING, "pass verify_data=False in the training arguments")) from None


def _stored(name: str, dataset: Dataset, verify: bool) -> StoredEntry:
    dataset = dataset.with_format(None)
    feature = dataset.features["translation"]
    languages = getattr(feature, "languages", None) or list(feature)
    source = open_loaded(name, dataset, {language: language for language in languages})
    return StoredEntry(Entry(dataset=name, verify=verify), source, Cleaner())
