"""What is to be translated, the translations, and their files."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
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

Translate = Callable[[list[str], str, str], Sequence[str | Translation]]

# The kinds of direction that are also translated through a pivot.
PIVOTED_KINDS = ("zero_shot", "joined")
# The sentences in one call, and so between two moves of the progress bar.
_CHUNK = 512


@dataclass
class Output:
    """One test set's translations by one route. `via` lists the languages in between."""

    test_set: TestSet
    kind: str
    via: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    faults: list[frozenset[str]] | None = None  # each line's, on any hop; None if the translator did not say
    lines_at_start: list[str] = field(default_factory=list)  # the starting checkpoint's, in a retained direction


def text_path(folder: Path, role: str, test_set: str, direction: Sequence[str], kind: str = "") -> Path:
    """`role` is translations, references or sources."""
    suffix = ".pivot" if kind == "pivot" and role == "translations" else ""
    return folder / role / test_set / f"{direction[0]}-{direction[1]}{suffix}.txt"


def plan_outputs(
    test_sets: Sequence[TestSet],
    trained: Collection[Direction],
    wanted: Iterable[Direction],
    joined: Collection[Direction] = (),
    english: str | None = None,
) -> list[Output]:
    """Every direction with references, each wanted one with only source text, and the pivots.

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


def translate_outputs(outputs: Sequence[Output], translate: Translate, progress: bool = True) -> None:
    """Shared among the processes. A sentence goes through each hop once, so a pivot reuses the supervised output."""
    done: dict[Direction, dict[str, str | Translation]] = {}
    total = sum(len(output.test_set.sources) * (1 + len(output.via)) for output in outputs)
    with progress_bar("Translating", total, shown=progress) as bar:
        for output in outputs:
            source, target = output.test_set.direction
            lines = output.test_set.sources
            checked_hops: list[list[frozenset[str]]] = []
            for hop in pairwise([source, *output.via, target]):
                known = done.setdefault(hop, {})
                # By length, so that chunks cost no more padding than one call would.
                new = sorted((line for line in dict.fromkeys(lines) if line not in known), key=len)
                bar.update(len(lines) - len(new))
                known.update(_translated_together(new, hop, translate, bar.update))
                translated = [known[line] for line in lines]
                lines = [line if isinstance(line, str) else line.text for line in translated]
                if faults := [line.faults for line in translated if not isinstance(line, str)]:
                    checked_hops.append(faults)
            output.lines = lines
            output.faults = [frozenset().union(*of_line) for of_line in zip(*checked_hops, strict=True)] or None


def _translated_together(
    lines: list[str], hop: Direction, translate: Translate, count: Callable[[int], object]
) -> Iterator[tuple[str, str | Translation]]:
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


def read_outputs(outputs: Sequence[Output], folder: Path) -> list[Output]:
    """Those of the outputs that another tool saved."""
    found, absent = [], []
    for output in outputs:
        expected = len(output.test_set.sources)
        path = text_path(folder, "translations", output.test_set.name, output.test_set.direction, output.kind)
        if not path.is_file():
            absent += [path] if output.kind != "pivot" and output.test_set.references else []
            continue
        lines = read_lines(path)
        if len(lines) < expected or any(lines[expected:]):
            raise UsageError(f"{path} has {len(lines)} lines, and its test set has {expected}. It needs one for each.")
        output.lines = lines[:expected]
        found.append(output)
    if not found:
        raise UsageError(f"{folder} has no translations of this recipe's test sets. Name the files like {absent[0]}.")
    if absent:
        logger.warning(f"{len(absent)} direction(s) have no file and are not scored, such as {absent[0]}.")
    return found


def write_outputs(outputs: Sequence[Output], folder: Path, with_translations: bool = True) -> None:
    """With the sources and references beside them, so that `compare` needs no recipe."""
    for output in outputs:
        texts = {"sources": output.test_set.sources, "references": output.test_set.references}
        for role, lines in (texts | {"translations": output.lines} if with_translations else texts).items():
            if lines:
                path = text_path(folder, role, output.test_set.name, output.test_set.direction, output.kind)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", newline="\n")
