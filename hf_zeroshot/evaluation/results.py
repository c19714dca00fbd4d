"""Plans what to translate, and scores it: a row for each direction, means, consistency and retained languages."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations, pairwise
from pathlib import Path
from statistics import fmean
from typing import cast

from hf_zeroshot.common.directions import Direction, direction_kind, pivot_route
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.languages import base_language
from hf_zeroshot.common.progress import progress_bar
from hf_zeroshot.common.sources import Location, sentence_of
from hf_zeroshot.data.held_out import TestSet
from hf_zeroshot.decoding.text_translator import Translation
from hf_zeroshot.evaluation.measures import (
    BY_CHARACTER,
    METRICS,
    ExtraMetric,
    LanguageJudge,
    Metric,
    SentenceStatistics,
    corpus_score,
    corpus_scores,
    count_address,
    measure,
    mutual_bleu,
    share_kept,
)
from hf_zeroshot.evaluation.records import KINDS, Kind, PairwiseRow, Row, Sample, Scores, Summary
from hf_zeroshot.text.address import lost_form
from hf_zeroshot.text.checks import FAULTS, TEXT_FAULTS, find_faults

logger = logging.getLogger(__name__)

Translate = Callable[..., Sequence[Translation]]  # as `translate_checked`

_KINDS_ALWAYS_LISTED = ("supervised", "zero_shot", "pivot")
# The kinds of direction that are also translated through a pivot.
PIVOTED_KINDS = ("zero_shot", "joined")
ON_TARGET = Metric("on_target", "on target %")
START_AGREEMENT = Metric("start_agreement", f"{BY_CHARACTER.label} against the start")
FORM_OF_ADDRESS = Metric("form_of_address", "address kept %")
MEASURES = (*(metric.name for metric in METRICS), ON_TARGET.name)
# The sentences in one call, and so between two moves of the progress bar.
_CHUNK = 512


@dataclass(frozen=True)
class Output:
    """One test set's translations by one route. It has no `lines` while it is only planned."""

    test_set: TestSet
    kind: str
    via: list[str] = field(default_factory=list)  # the languages in between
    lines: list[str] = field(default_factory=list)
    faults: list[frozenset[str]] | None = None  # each line's, on any hop; None for another tool's translations
    lines_at_start: list[str] = field(default_factory=list)  # the starting checkpoint's, in a retained direction


def text_path(folder: Path, role: str, test_set: str, direction: Sequence[str], kind: str = "") -> Path:
    """Names the file of one direction's `translations`, `references` or `sources`."""
    suffix = ".pivot" if kind == "pivot" and role == "translations" else ""
    return folder / role / test_set / f"{'-'.join(direction)}{suffix}.txt"


def plan_outputs(
    test_sets: Sequence[TestSet],
    trained: Collection[Direction],
    wanted: Iterable[Direction],
    joined: Collection[Direction] = (),
    english: str | None = None,
    monolingual: Collection[str] = (),
    reads: Collection[str] = (),
) -> list[Output]:
    """Lists every direction with references, each wanted one that has only source text, and their pivots.

    A pivot follows trained directions that were not joined. `english` is the pivot where they give no route: its code
    for a pretrained model, and None for a model that knows nothing else. `monolingual` and `reads` are the languages
    without pairs: those that it learnt from their text, and those that only its encoder knows.
    """
    sets = list(test_sets)
    sources: dict[str, TestSet] = {}
    for test_set in test_sets:
        sources.setdefault(test_set.direction[0], test_set)
    for test_set in test_sets:
        sources.setdefault(test_set.direction[1], TestSet(test_set.name, test_set.direction, test_set.references))
    covered = {test_set.direction for test_set in test_sets}
    for direction in dict.fromkeys([*wanted, *joined]):
        if direction not in covered and direction[0] in sources:
            sets.append(TestSet(sources[direction[0]].name, direction, sources[direction[0]].sources))
    hops = [direction for direction in trained if direction not in joined]
    direct, pivots = [], []
    for test_set in sets:
        direction = test_set.direction
        through_english = [english] if english and "en" not in map(base_language, direction) else None
        kind = direction_kind(direction, trained, joined, monolingual, reads)
        # Of a stock checkpoint we know no directions, and take it to have learnt mostly from pairs with English.
        if through_english and not trained:
            kind = "zero_shot"
        direct.append(Output(test_set, kind))
        if kind in PIVOTED_KINDS and (via := pivot_route(direction, hops) or through_english):
            pivots.append(Output(test_set, "pivot", via))
    return direct + pivots


def translate_outputs(planned: Sequence[Output], translate: Translate, marked: Collection[str] = ()) -> list[Output]:
    """Translates the outputs hop by hop, sharing the work among the processes, which must all call this.

    A sentence goes through each hop once, so a pivot reuses what the supervised direction wrote. But no hop can see
    that the route has switched the form of address. So into a `marked` language, whose form can be asked for, such a
    sentence then takes the whole route in one call, as a user's would.
    """
    done: dict[Direction, dict[str, Translation]] = {}
    outputs = []
    total = sum(len(output.test_set.sources) * (1 + len(output.via)) for output in planned)
    with progress_bar("Translating", total) as bar:
        for output in planned:
            source, target = output.test_set.direction
            lines = output.test_set.sources
            faults = [frozenset[str]()] * len(lines)
            for hop in pairwise([source, *output.via, target]):
                known = done.setdefault(hop, {})
                # By length, so that chunks cost no more padding than one call would.
                new = sorted((line for line in dict.fromkeys(lines) if line not in known), key=len)
                bar.update(len(lines) - len(new))
                known.update(_translated_together(new, hop, translate, bar.update))
                faults = [earlier | known[line].faults for earlier, line in zip(faults, lines, strict=True)]
                lines = [known[line].text for line in lines]
            if output.via and target in marked:
                pairs = zip(output.test_set.sources, lines, strict=True)
                switched = list(dict.fromkeys(x for x, y in pairs if lost_form(x, y, (source, target))))
                whole = dict(_translated_together(switched, (source, target), partial(translate, via=output.via)))
                for number, line in enumerate(output.test_set.sources):
                    if line in whole:
                        lines[number], faults[number] = whole[line].text, whole[line].faults
            outputs.append(replace(output, lines=lines, faults=faults))
    return outputs


def _translated_together(
    lines: list[str], hop: Direction, translate: Translate, count: Callable[[int], object] = lambda _: None
) -> Iterator[tuple[str, Translation]]:
    from accelerate import PartialState
    from accelerate.utils import gather_object

    state = PartialState() if PartialState._shared_state else None
    rank, processes = (state.process_index, state.num_processes) if state else (0, 1)
    for start in range(0, len(lines), _CHUNK * processes):
        chunk = lines[start : start + _CHUNK * processes]
        share = chunk[rank::processes]
        translated = list(zip(share, translate(share, *hop), strict=True))
        yield from gather_object(translated) if state else translated
        count(len(chunk))


def read_lines(path: Path) -> list[str]:
    return list(map(sentence_of, Location(str(path), ".").lines()))


def read_outputs(planned: Sequence[Output], folder: Path, most: int | None = None) -> list[Output]:
    """Reads the outputs that another tool saved. A file holds the whole test set, or its sample of `most` lines."""
    found, absent = [], []
    for output in planned:
        whole = output.test_set
        path = text_path(folder, "translations", whole.name, whole.direction, output.kind)
        if not path.is_file():
            if output.kind != "pivot" and whole.references:
                absent.append(path)
            continue
        lines, scored = read_lines(path), whole.sample(most or len(whole.sources))
        if len(lines) >= len(whole.sources) and not any(lines[len(whole.sources) :]):
            lines = [lines[position] for position in whole.sampled_positions(len(scored.sources))]
        elif len(lines) < len(scored.sources) or any(lines[len(scored.sources) :]):
            raise UsageError(
                f"{path} has {len(lines)} lines, and its test set has {len(whole.sources)}. It needs one for each."
            )
        found.append(replace(output, test_set=scored, lines=lines[: len(scored.sources)]))
    if not found:
        raise UsageError(f"{folder} has no translations of this recipe's test sets. Name the files like {absent[0]}.")
    if absent:
        logger.warning(f"{len(absent)} direction(s) have no file and are not scored, such as {absent[0]}.")
    return found


@dataclass(frozen=True)
class ScoredText:
    """A row with the text behind it. A list is empty where there is no such text, or its file is gone."""

    row: Row
    sources: Sequence[str] = ()
    references: Sequence[str] = ()
    translations: Sequence[str] = ()

    @property
    def test_set(self) -> TestSet:
        return TestSet(self.row.test_set, self.row.direction, list(self.sources), list(self.references))

    def statistics(self, metric: Metric) -> SentenceStatistics | None:
        """Measures each sentence, from what the row keeps or else from the text. Returns None if neither tells."""
        row = self.row
        if row.score(metric.name) is None:
            return None
        if metric is ON_TARGET:
            hits = round((row.on_target or 0) * row.sentences / 100)
            return SentenceStatistics.of_mean([100.0] * hits + [0.0] * (row.sentences - hits))
        if metric.name in row.sentence_scores:
            return SentenceStatistics.of_mean(row.sentence_scores[metric.name])
        return measure(metric.name, self.translations, self.references, row.target) if self.translations else None

    def sample(self, index: int, label: str, columns: Mapping[str, "ScoredText | None"]) -> Sample:
        """Quotes one sentence with its reference, and with each column's translation of it."""
        lines = {"reference": self.references} | {name: each.translations for name, each in columns.items() if each}
        shown = {name: column[index] for name, column in lines.items() if len(column) == len(self.sources)}
        return Sample(row=self.row, label=label, line=index + 1, source=self.sources[index], texts=shown)


def mean_of(values: Iterable[float | None]) -> float | None:
    measured = [value for value in values if value is not None]
    return fmean(measured) if measured else None


def metrics_in(rows: Iterable[Row]) -> list[Metric]:
    """Lists the built-in metrics, and then the user's own that the rows hold."""
    own = {name: name not in row.lower_is_better for row in rows for name in row.sentence_scores}
    return [*METRICS, *(Metric(name, name, digits=3, higher_is_better=higher) for name, higher in own.items())]


def score_outputs(
    outputs: Sequence[Output], judge: LanguageJudge, extra_metrics: Sequence[ExtraMetric] = ()
) -> list[ScoredText]:
    """Scores each output. Rows keep the sentence scores of `extra_metrics`, since `compare` can't compute those."""
    pivots = {(o.test_set.name, o.test_set.direction): o.lines for o in outputs if o.kind == "pivot"}
    is_update, scored = any(output.test_set.is_old for output in outputs), []
    with progress_bar("Scoring", len(outputs), "directions") as bar:
        for output in outputs:
            test_set = output.test_set
            pivoted = pivots.get((test_set.name, test_set.direction)) if output.kind in PIVOTED_KINDS else None
            row = _row(output, pivoted, judge)
            if is_update and test_set.references:
                row = row.model_copy(update={"age": "old" if test_set.is_old else "new"})
            texts = test_set.sources, output.lines, test_set.references
            own = {metric.name: metric(*texts) if test_set.references else [] for metric in extra_metrics}
            row = with_own_scores(row, own, [metric.name for metric in extra_metrics if not metric.higher_is_better])
            scored.append(ScoredText(row, test_set.sources, test_set.references, output.lines))
            bar.update()
    return scored


def with_own_scores(row: Row, by_sentence: dict[str, list[float]], lower_is_better: list[str]) -> Row:
    """Adds the sentence scores of the user's own metrics, and their means."""
    means = {name: mean_of(scores) for name, scores in by_sentence.items()}
    return row.model_copy(update={**means, "sentence_scores": by_sentence, "lower_is_better": lower_is_better})


def _row(output: Output, pivoted: list[str] | None, judge: LanguageJudge) -> Row:
    test_set, lines = output.test_set, output.lines
    source, target = test_set.direction
    address = count_address(test_set.sources, lines, test_set.references, test_set.direction)
    return Row(
        source=source,
        target=target,
        kind=cast(Kind, output.kind),
        via=output.via,
        test_set=test_set.name,
        test_hash=test_set.hash,
        sentences=len(lines),
        pivot_agreement=mutual_bleu(lines, pivoted, target) if pivoted else None,
        start_agreement=corpus_score(BY_CHARACTER, lines, output.lines_at_start, target),
        form_of_address=share_kept([address]),
        address_counts=address,
        faults=_count_faults(output),
        **corpus_scores(lines, test_set.references, target),
        **judge.judge(lines, test_set.references, test_set.direction),
    )


def _count_faults(output: Output) -> dict[str, int | None]:
    """Counts the lines with each fault. A count is None if only the translator could have known it."""
    pairs = zip(output.test_set.sources, output.lines, strict=True)
    by_line = output.faults or [find_faults(source, line, *output.test_set.direction) for source, line in pairs]
    known = FAULTS if output.faults else TEXT_FAULTS
    return {fault: sum(fault in faults for faults in by_line) if fault in known else None for fault in FAULTS}


def mean_scores(rows: Sequence[Row], metrics: Sequence[Metric]) -> Scores:
    """Averages each measure over the rows. The form of address pools their pairs instead."""
    names = [metric.name for metric in (*metrics, ON_TARGET)]
    if any(row.kind == "retained" for row in rows):
        names.append(START_AGREEMENT.name)
    means = {name: mean_of(row.score(name) for row in rows) for name in names}
    return means | {FORM_OF_ADDRESS.name: share_kept([row.address_counts for row in rows])}


def summarise(rows: Sequence[Row]) -> Summary:
    """Averages over each kind's directions."""
    by_kind = {kind: [row for row in rows if row.kind == kind] for kind in KINDS}
    metrics = metrics_in(rows)
    return {kind: mean_scores(each, metrics) for kind, each in by_kind.items() if each or kind in _KINDS_ALWAYS_LISTED}


def by_target(rows: Sequence[Row]) -> dict[str, Summary]:
    """Summarises the directions into each language."""
    targets = sorted({row.target for row in rows})
    return {target: summarise([row for row in rows if row.target == target]) for target in targets}


def multiway_sentences(texts: Sequence[ScoredText]) -> list[dict[str, str]]:
    """Links the sentences that translate each other, and returns each group of three or more, by language."""
    from scipy.cluster.hierarchy import DisjointSet

    linked = DisjointSet()
    for text in texts:
        for pair in zip(text.sources, text.references, strict=False):
            source, reference = zip(text.row.direction, pair, strict=True)
            linked.add(source)
            linked.add(reference)
            linked.merge(source, reference)
    meanings: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for language, sentence in linked:
        meanings[linked[language, sentence]].setdefault(language, sentence)
    return [meaning for meaning in meanings.values() if len(meaning) >= 3]


def pairwise_bleu(texts: Sequence[ScoredText]) -> list[PairwiseRow]:
    """Measures how alike the direct translations from two sources into one target are."""
    by_target: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for text in texts:
        if text.row.kind != "pivot":
            by_target[text.row.target][text.row.source].update(zip(text.sources, text.translations, strict=True))
    meanings, rows = multiway_sentences(texts), []
    for target, translations in sorted(by_target.items()):
        for sources in combinations(sorted(translations), 2):
            shared = [meaning for meaning in meanings if all(meaning.get(s) in translations[s] for s in sources)]
            if shared:
                first, second = ([translations[s][meaning[s]] for meaning in shared] for s in sources)
                bleu = mutual_bleu(first, second, target)
                rows.append(PairwiseRow(sources=list(sources), target=target, bleu=bleu, sentences=len(shared)))
    return rows


def ways_back(texts: Sequence[ScoredText], covered: Collection[Direction]) -> list[Output]:
    """Plans the reverse of each direction that is not yet covered, with the translations as its sources."""
    back: dict[Direction, Output] = {}
    for text in texts:
        direction = text.row.target, text.row.source
        # Tidied as their saved file will be when it is read, so that the test set's hash stays the same.
        if direction not in covered and (sources := list(filter(None, map(sentence_of, text.translations)))):
            back.setdefault(direction, Output(TestSet(text.row.test_set, direction, sources), "retained"))
    return list(back.values())
