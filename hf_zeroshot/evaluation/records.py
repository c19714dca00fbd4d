"""What `results.json` holds. Keys that are not required came after the first release, or apply to some rows only."""

from collections.abc import Mapping
from typing import NotRequired, TypedDict, cast

# The mean of each measure, by its name.
Scores = dict[str, float | None]
# The scores of each kind of direction.
Summary = dict[str, Scores]


class LanguageScores(TypedDict):
    on_target: float | None
    off_target: dict[str, float] | None
    reference_on_target: float | None
    identifier: str | None


class AddressCounts(TypedDict):
    """Of the pairs whose source and reference show the same form of address."""

    pairs: int
    polite_pairs: int
    kept: int
    switched: int


class Row(LanguageScores):
    """One direction of one test set. It also has each metric's score and signature: see `score_of`."""

    source: str
    target: str
    kind: str
    via: list[str]
    test_set: str
    test_hash: str
    sentences: int
    pivot_agreement: NotRequired[float | None]
    start_agreement: NotRequired[float | None]
    form_of_address: NotRequired[float | None]
    address_counts: NotRequired[AddressCounts | None]
    faults: NotRequired[dict[str, int | None]]
    sentence_scores: NotRequired[dict[str, list[float]]]


class PairwiseRow(TypedDict):
    sources: list[str]
    target: str
    bleu: float | None
    sentences: int


class Representations(TypedDict):
    sentences: int
    nearest_neighbour: float
    relative_distance: float | None
    map: dict[str, list[list[float]]]


class Decoding(TypedDict):
    beams: int | None
    length_penalty: float | None
    language_contrast: NotRequired[float]


class Training(TypedDict):
    steps: int | None
    seconds: float | None


class TrainingLog(TypedDict, total=False):
    seed: int
    steps: int
    seconds: float
    history: list[dict[str, float]]


class Baseline(TypedDict):
    summary: Summary
    directions: list[Row]


class Results(TypedDict):
    format: int
    system: str
    seed: int | None
    settings: NotRequired[str | None]
    split: str
    decoding: Decoding
    training: Training
    summary: Summary
    directions: list[Row]
    by_target: dict[str, Summary]
    pairwise_bleu: list[PairwiseRow]
    representations: Representations | None
    history: list[dict[str, float]]
    baseline: NotRequired[Baseline]


# A test set's name, the source, the target, and whether it went through a pivot.
Key = tuple[str, str, str, bool]


def key_of(row: Row) -> Key:
    return row["test_set"], row["source"], row["target"], row["kind"] == "pivot"


def score_of(row: Mapping[str, object], name: str) -> float | None:
    """None too in a file that is older than the measure."""
    return cast(float | None, row.get(name))
