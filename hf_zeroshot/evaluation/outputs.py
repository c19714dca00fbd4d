"""Planning what to translate, translating it, and reading what another tool translated."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from accelerate import PartialState
from accelerate.utils import gather_object

from hf_zeroshot.data.entries import TestSet
from hf_zeroshot.data.readers.location import Location
from hf_zeroshot.data.readers.source import sentence_of
from hf_zeroshot.decoding.text_translator import Translation
from hf_zeroshot.languages.codes import base_language
from hf_zeroshot.languages.directions import Direction, direction_kind, pivot_route
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.runtime.progress import progress_bar

logger = logging.getLogger(__name__)

Translate = Callable[[list[str], str, str], Sequence[Translation]]

# The kinds of direction that are also translated through a pivot.
PIVOTED_KINDS = ("zero_shot", "joined")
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
) -> list[Output]:
    """Lists every direction with references, each wanted one that has only source text, and their pivots.

    A pivot follows trained directions that were not joined. `english` is the pivot where they give no route: its code
    for a pretrained model, and None for a model that knows nothing else.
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
        # Of a stock checkpoint we know no directions, and take it to have learnt mostly from pairs with English.
        kind = "zero_shot" if through_english and not trained else direction_kind(direction, trained, joined)
        direct.append(Output(test_set, kind))
        if kind in PIVOTED_KINDS and (via := pivot_route(direction, hops) or through_english):
            pivots.append(Output(test_set, "pivot", via))
    return direct + pivots


def translate_outputs(planned: Sequence[Output], translate: Translate) -> list[Output]:
    """Translates the outputs hop by hop, sharing the work among the processes, which must all call this.

    A sentence goes through each hop once, so a pivot reuses what the supervised direction wrote.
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
            outputs.append(replace(output, lines=lines, faults=faults))
    return outputs


def _translated_together(
    lines: list[str], hop: Direction, translate: Translate, count: Callable[[int], object]
) -> Iterator[tuple[str, Translation]]:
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
    """Reads the outputs that another tool saved. A file holds the whole test set, or its `most` first lines."""
    found, absent = [], []
    for output in planned:
        whole = output.test_set
        path = text_path(folder, "translations", whole.name, whole.direction, output.kind)
        if not path.is_file():
            absent += [path] if output.kind != "pivot" and whole.references else []
            continue
        lines, scored = read_lines(path), whole.first(most) if most else whole
        if not any(len(lines) >= len(each.sources) and not any(lines[len(each.sources) :]) for each in (whole, scored)):
            raise UsageError(
                f"{path} has {len(lines)} lines, and its test set has {len(whole.sources)}. It needs one for each."
            )
        found.append(replace(output, test_set=scored, lines=lines[: len(scored.sources)]))
    if not found:
        raise UsageError(f"{folder} has no translations of this recipe's test sets. Name the files like {absent[0]}.")
    if absent:
        logger.warning(f"warning: {len(absent)} direction(s) have no file and are not scored, such as {absent[0]}.")
    return found
