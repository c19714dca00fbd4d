"""The contents of `results.json`, as typed records. Field names are the stored keys, so they never change."""

from typing import Literal, NamedTuple, TypedDict, get_args

from pydantic import BaseModel, ConfigDict, Field

from hf_zeroshot.common.directions import Direction

FORMAT = 3

Scores = dict[str, float | None]  # the mean of each measure, by its name
Summary = dict[str, Scores]  # the scores of each kind of direction
Kind = Literal["supervised", "zero_shot", "joined", "pivot", "unseen_source", "monolingual", "retained"]
KINDS = get_args(Kind)
KIND_NAMES = {kind: kind.replace("_", "-") for kind in KINDS}
Age = Literal["new", "old"]  # of test data, to the earlier run that a model was updated from


class Record(BaseModel):
    """A part of the results, which is checked when it is read and never changed afterwards."""

    model_config = ConfigDict(frozen=True)


class RowKey(NamedTuple):
    """Identifies a row within one evaluation, and its counterpart in another."""

    test_set: str
    source: str
    target: str
    pivoted: bool = False


class AddressCounts(Record):
    """Counts the pairs whose source and reference show the same form of address, and what the output made of it."""

    pairs: int
    polite_pairs: int
    kept: int
    switched: int


class Row(Record):
    """The scores of one direction of one test set, by one route. Each metric adds its own keys: see `score`."""

    model_config = ConfigDict(extra="allow")

    source: str
    target: str
    kind: Kind
    via: list[str] = []
    test_set: str
    test_hash: str
    age: Age | None = None
    sentences: int
    on_target: float | None = None
    off_target: dict[str, float] | None = None
    reference_on_target: float | None = None
    identifier: str | None = None
    pivot_agreement: float | None = None
    start_agreement: float | None = None
    form_of_address: float | None = None
    address_counts: AddressCounts | None = None
    faults: dict[str, int | None] = {}
    sentence_scores: dict[str, list[float]] = {}  # of the user's own metrics
    lower_is_better: list[str] = []  # names some of those

    @property
    def direction(self) -> Direction:
        return self.source, self.target

    @property
    def key(self) -> RowKey:
        return RowKey(self.test_set, self.source, self.target, self.kind == "pivot")

    @property
    def pivot_key(self) -> RowKey:
        return self.key._replace(pivoted=True)

    def score(self, name: str) -> float | None:
        """Looks up a measure by its name. It is None without references, and in a file older than the measure."""
        return dict(self).get(name)


class Difference(Record):
    """Two scores on the same sentences, with the 95% interval and the p-value of the first minus the second."""

    first: float
    second: float
    low: float
    high: float
    p_value: float

    @property
    def gap(self) -> float:
        return self.first - self.second

    @property
    def is_clear(self) -> bool:
        """Says whether the interval leaves out 0, and the gap is large enough to show in a table."""
        return (self.low > 0 or self.high < 0) and abs(self.gap) >= 0.1

    def __str__(self) -> str:
        return f"{self.gap:+z.1f} ({self.low:+z.1f} to {self.high:+z.1f})"


class Route(Record):
    """Says whether a direction is better translated directly or through the languages of `pivot`."""

    source: str
    target: str
    answer: Literal["direct", "pivot", "too_close", "not_known"]
    pivot: list[str]
    chosen_on: str  # the split
    direct_minus_pivot: Difference | None  # in chrF, on that split


class Quality(Record):
    """Says whether one direction of one test set is usable, and what training did to it."""

    source: str
    target: str
    test_set: str
    on_target: float | None
    unusable: bool  # by the direct route
    pivot_is_usable: bool
    above_copying: Difference | None = None  # chrF, against that of the source itself
    above_shuffled: Difference | None = None  # chrF, against that of the same output with its references shuffled
    change: Literal["better", "worse", "too_close", "not_known"] | None  # None where the start was not scored
    after_minus_before: Difference | None  # in chrF


class Verdict(Record):
    """What the scores mean for a user. `verdict.judge` makes it, and `verdict.findings` puts it in words."""

    routes: list[Route]
    directions: list[Quality]
    direct_minus_pivot: dict[str, Difference]  # for each metric, over all zero-shot directions
    update: dict[Age, Difference] = {}  # mean chrF after minus before
    notes: list[str]


class PairwiseRow(Record):
    """Measures how alike the translations of the same sentences from two sources into one target are."""

    sources: list[str]
    target: str
    bleu: float | None
    sentences: int


class Representations(Record):
    """Measures how far the encoder's states for the same sentences agree across languages."""

    sentences: int
    nearest_neighbour: float
    relative_distance: float | None
    map: dict[str, list[list[float]]]


class SearchSettings(Record):
    """The search that wrote the translations. It is not known for another tool's."""

    beams: int | None = None
    length_penalty: float | None = None
    language_contrast: float = 0.0


class TrainingTime(Record):
    """How long the model trained, where that is known."""

    steps: int | None = None
    seconds: float | None = None
    processor_seconds: float | None = None  # which other work on the machine does not add to


class Baseline(Record):
    """The starting checkpoint's scores."""

    summary: Summary
    directions: list[Row]


class Sample(Record):
    """One source sentence with its reference and translations, each under its name."""

    row: Row
    label: str
    line: int
    source: str
    texts: dict[str, str]


class Results(Record):
    """A whole `results.json`."""

    format: int = FORMAT
    system: str
    seed: int | None = None
    settings: str | None = None  # a digest of how the model was trained; for a baseline, of what was scored and how
    split: str
    decoding: SearchSettings = SearchSettings()
    training: TrainingTime = TrainingTime()
    verdict: Verdict
    summary: Summary
    directions: list[Row]
    by_target: dict[str, Summary]
    pairwise_bleu: list[PairwiseRow] = []
    representations: Representations | None = None
    history: list[dict[str, object]] = []
    baseline: Baseline | None = None
    # For the terminal alone. The file is uploaded with the model, so it must hold none of the user's text.
    samples: list[Sample] = Field([], exclude=True)


class TrainingLog(TypedDict, total=False):
    """A run's `training_log.json`."""

    seed: int
    steps: int
    seconds: float
    processor_seconds: float
    history: list[dict[str, object]]
