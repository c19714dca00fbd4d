"""What shows whether the languages of `data.retain` survived, for a user who has no text in them."""

from collections.abc import Collection, Sequence

from hf_zeroshot.data.entries import TestSet
from hf_zeroshot.data.readers.source import sentence_of
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.evaluation.outputs import Output
from hf_zeroshot.evaluation.results import ScoredText
from hf_zeroshot.languages.directions import Direction


def text_in(language: str, data: TrainingData, split: str, most: int) -> tuple[str, list[str]]:
    """Finds up to `most` sentences, with their set's name: in the split, other held-out data or training data."""
    for place in dict.fromkeys((split, "test", "validation")):
        for test_set in data.entries.test_sets(place):
            for code, sentences in zip(test_set.direction, (test_set.sources, test_set.references), strict=True):
                if code == language:
                    return test_set.name, list(dict.fromkeys(sentences))[:most]
    return "train", data.text_by_language(most).get(language, [])[:most]


def ways_back(texts: Sequence[ScoredText], covered: Collection[Direction]) -> list[Output]:
    """Plans the reverse of each direction that is not yet covered, with the translations as its sources."""
    back: dict[Direction, Output] = {}
    for text in texts:
        direction = text.row.target, text.row.source
        # Tidied as their saved file will be when it is read, so that the test set's hash stays the same.
        if direction not in covered and (sources := list(filter(None, map(sentence_of, text.translations)))):
            back.setdefault(direction, Output(TestSet(text.row.test_set, direction, sources), "retained"))
    return list(back.values())
