"""What is to be translated, the translations, and their files."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from accelerate import PartialState
from accelerate.utils import gather_object
from tqdm.auto import tqdm

from hf_zeroshot.data.entries import TestSet
from hf_zeroshot.data.readers.location import Location
from hf_zeroshot.data.readers.source import sentence_of
from hf_zeroshot.errors import UsageError
from hf_zeroshot.languages import Direction, direction_kind, pivot_route

logger = logging.getLogger(__name__)

Translate = Callable[[list[str], str, str], list[str]]


@dataclass
class Output:
    test_set: TestSet
    kind: str
    via: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)


def text_path(folder: Path, role: str, test_set: str, direction: Sequence[str], kind: str = "") -> Path:
    """`role` is translations, references or sources."""
    suffix = ".pivot" if kind == "pivot" and role == "translations" else ""
    return folder / role / test_set / f"{direction[0]}-{direction[1]}{suffix}.txt"


def plan_outputs(
    test_sets: Sequence[TestSet], trained: Collection[Direction], wanted: Iterable[Direction]
) -> list[Output]:
    """Every direction with references, each wanted one with only source text, and each zero-shot one's pivot."""
    sets = list(test_sets)
    sources: dict[str, TestSet] = {}
    for own in test_sets:
        sources.setdefault(own.direction[0], own)
    for own in test_sets:
        sources.setdefault(own.direction[1], TestSet(own.name, own.direction, own.references))
    covered = {own.direction for own in test_sets}
    for direction in wanted:
        if direction not in covered and direction[0] in sources:
            sets.append(TestSet(sources[direction[0]].name, direction, sources[direction[0]].sources))
    direct = [Output(own, direction_kind(own.direction, trained)) for own in sets]
    routes = [
        (output, pivot_route(output.test_set.direction, trained)) for output in direct if output.kind == "zero_shot"
    ]
    return direct + [Output(output.test_set, "pivot", via) for output, via in routes if via]


def translate_outputs(outputs: Sequence[Output], translate: Translate, progress: bool = True) -> None:
    """Shared among the processes. A sentence goes through each hop once, so a pivot reuses the supervised output."""
    state = PartialState() if PartialState._shared_state else None
    rank, processes = (state.process_index, state.num_processes) if state else (0, 1)
    done: dict[Direction, dict[str, str]] = {}
    for output in tqdm(outputs, "Translating", unit=" directions", disable=rank > 0 or not progress):
        source, target = output.test_set.direction
        lines = output.test_set.sources
        for hop in pairwise([source, *output.via, target]):
            known = done.setdefault(hop, {})
            own = [line for line in dict.fromkeys(lines) if line not in known][rank::processes]
            translated = list(zip(own, translate(own, *hop), strict=True))
            known.update(gather_object(translated) if state else translated)
            lines = [known[line] for line in lines]
        output.lines = lines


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
