"""Shows the data as training would see it, and what cleaning did to it."""

import logging
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hf_zeroshot.common.directions import Direction, direction_kind, pivot_language
from hf_zeroshot.common.progress import printable
from hf_zeroshot.data.corpus import unknown_rate
from hf_zeroshot.data.pairs import Pairs, counted, evenly_spaced
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.evaluation.records import KIND_NAMES
from hf_zeroshot.evaluation.verdict import Table, figure
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.tokenizer import NO_BREAK_SPACES
from hf_zeroshot.recipe.files import with_values
from hf_zeroshot.recipe.schema import SCORED_SPLITS, Recipe
from hf_zeroshot.runs.starting_model import starting_family
from hf_zeroshot.text.masking import training_text

logger = logging.getLogger(__name__)

_MEASURED_PAIRS = 2000
_SHOWN_CHARACTERS = 100
_NAMED_CHARACTERS = 8


@dataclass
class InspectedDirection:
    """One direction of one split, as `--json` prints it. The measures by side have `source` and `target`."""

    split: str
    source: str
    target: str
    kind: str
    pairs: int
    examples: list[list[str]]
    example_tokens: list[list[list[str]]]
    mean_tokens: dict[str, float]
    max_tokens: dict[str, float]
    unk_rate: dict[str, float]
    lost_characters: dict[str, int]  # of the target, which the model can't learn to write -> sentences that have it
    dropped: dict[str, int] = field(default_factory=dict)
    dropped_examples: dict[str, list[list[str]]] = field(default_factory=dict)  # by reason: a source and a target
    repaired: dict[str, int] = field(default_factory=dict)
    repaired_examples: dict[str, list[list[str]]] = field(default_factory=dict)  # by repair: a text before and after
    split_rows: int = 0  # rows that were too long, and are trained on as sentences
    share: float | None = None
    test_set: str | None = None
    # On the first row: a language -> the pairs that `join_on` with it adds to each direction, such as `de-fr`.
    joinable_pairs: dict[str, dict[str, int]] = field(default_factory=dict)


def inspect_recipe(recipe: Recipe, examples: int) -> list[InspectedDirection]:
    """Measures what training would see in each split and direction, with `examples` pairs of each.

    It warns of a corpus that training would stop at, and goes on, so that the user can look at it.
    """
    if streams := recipe.data.streaming:
        logger.warning("The recipe streams, but counting needs a full pass. These are the figures without streaming.")
        recipe = with_values(recipe, {"data.streaming": False})
    data = TrainingData(recipe, strict=False)
    data.read()
    family = starting_family(recipe, data)
    data.check_languages(family)
    corpus = data.corpus(family)
    data.warn_of_unknown_tokens(family)

    shares: dict[Direction, float] = defaultdict(float)
    for part, share in zip(corpus.pairs, corpus.shares.tolist(), strict=True):
        shares[part.direction] += share

    def measured(split: str, direction: Direction, count: int, sample: Sequence[tuple[str, ...]]) -> InspectedDirection:
        known = corpus.directions, data.joined_directions, data.monolingual_only, family.metadata.reads
        measures = _measures(sample, direction, family, examples)
        return InspectedDirection(split, *direction, direction_kind(direction, *known), count, **measures)

    rows: list[InspectedDirection] = []
    for direction in dict.fromkeys(part.direction for part in corpus.all_pairs):
        parts = [part for part in corpus.all_pairs if part.direction == direction]
        count = sum(len(part.rows) for part in parts)
        if not count and all(part.dropped.keys() == {"empty"} for part in parts):
            continue
        sample: list[tuple[str, ...]] = []
        for part in parts:
            wanted = min(len(part.rows), max(examples, _MEASURED_PAIRS * len(part.rows) // max(count, 1)))
            chosen = np.union1d(part.rows[:examples], evenly_spaced(part.rows, wanted))
            sample += zip(*(part.stored.sentences(language, chosen) for language in direction), strict=True)
        row = measured("train", direction, count, sample)
        for part in parts:
            _add_cleaning(row, part, examples)
        row.split_rows, row.share = corpus.split_rows.get(direction, 0), shares[direction]
        rows.append(row)
    pivot = data.settings.join_on or pivot_language(data.directions)
    if pivot and not streams and (joinable := data.joinable_pairs(pivot)):
        rows[0].joinable_pairs[pivot] = {"-".join(direction): count for direction, count in joinable.items()}
    for split in SCORED_SPLITS:
        for test_set in data.scorable_sets(split, family):
            pairs = list(zip(test_set.sources, test_set.references, strict=True))
            rows.append(measured(split, test_set.direction, len(pairs), pairs[: max(examples, _MEASURED_PAIRS)]))
            rows[-1].test_set = test_set.name
    return rows


def _add_cleaning(row: InspectedDirection, part: Pairs, examples: int) -> None:
    """Counts what each filter dropped from the part and what each repair changed, with a few rows of each."""
    for reason, count in part.dropped.items():
        row.dropped[reason] = row.dropped.get(reason, 0) + count
        shown = row.dropped_examples.setdefault(reason, [])
        chosen = evenly_spaced(part.dropped_rows[reason], min(count, examples - len(shown)))
        shown += [[pair.source, pair.target] for pair in part.text_pairs(chosen)]
    for name, rows in part.stored.repaired.items():
        row.repaired[name] = row.repaired.get(name, 0) + len(rows)
        shown, first = row.repaired_examples.setdefault(name, []), rows[:examples]
        for language in part.direction:
            texts = zip(part.stored.original(language, first), part.stored.sentences(language, first), strict=True)
            shown += [[before, after] for before, after in texts if before != after][: examples - len(shown)]


def _measures(sample: Sequence[tuple[str, ...]], direction: Direction, family: Family, examples: int) -> dict[str, Any]:
    """Tokenises the pairs, for the fields of `InspectedDirection` that depend on the model."""
    tokenizer = family.text_tokenizer
    sources, targets = ([training_text(pair, side, tokenizer) for pair in sample] for side in (0, 1))
    sides = {"source": tokenizer.sentences(sources, direction[0]), "target": tokenizer.sentences(targets, direction[1])}
    lengths = {name: [len(sentence.as_source) for sentence in side] or [0] for name, side in sides.items()}
    lost = Counter(
        character
        for text in targets
        for character in sorted(tokenizer.lost_characters(text, as_target=True))
        if character in NO_BREAK_SPACES or not character.isspace()
    )
    framed = [
        (family.template.encoder_input(x, y.language), family.template.labels(y))
        for x, y in zip(sides["source"][:examples], sides["target"], strict=False)
    ]
    return {
        "examples": [list(pair) for pair in sample[:examples]],
        "example_tokens": [list(map(family.tokenizer.convert_ids_to_tokens, pair)) for pair in framed],
        "mean_tokens": {name: float(np.mean(side)) for name, side in lengths.items()},
        "max_tokens": {name: max(side) for name, side in lengths.items()},
        "unk_rate": {name: unknown_rate(family, side) for name, side in sides.items()},
        "lost_characters": dict(lost.most_common()),
    }


def _notes_on_characters(rows: Sequence[InspectedDirection]) -> Iterator[str]:
    by_target: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        if row.split == "train":
            by_target[row.target].update(row.lost_characters)
    for language, lost in by_target.items():
        # One that can't be seen is the likeliest to go unnoticed, so it comes first.
        characters = sorted(lost, key=lambda character: (character.isprintable(), -lost[character]))
        names = [
            f"{c if c.isprintable() else f'U+{ord(c):04X} ' + unicodedata.name(c, 'control').lower()} ({lost[c]:,})"
            for c in characters[:_NAMED_CHARACTERS]
        ]
        if names:
            more = f" and {len(characters) - len(names)} more" if len(characters) > len(names) else ""
            yield (
                f"The tokenizer can't hold these characters of the '{language}' targets, so the model won't learn to "
                f"write them (in brackets, how many of the measured sentences have each): {', '.join(names)}{more}."
            )


def _notes_on_cleaning(rows: Sequence[InspectedDirection]) -> Iterator[str]:
    """Shows what cleaning did to each pair of languages. Both of its directions lose the same rows."""

    def short(texts: Sequence[str], between: str) -> str:
        cut = (f"{text[:_SHOWN_CHARACTERS]}…" if len(text) > _SHOWN_CHARACTERS else text for text in texts)
        return printable("    " + between.join(text or "(nothing)" for text in cut))

    by_languages = {frozenset((row.source, row.target)): row for row in reversed(rows) if row.split == "train"}
    for row in reversed(by_languages.values()):
        lines = [f"  {row.split_rows:,} too long, and split into sentences"] if row.split_rows else []
        for name, count in row.repaired.items():
            lines += [f"  {count:,} repaired: {name}", *(short(x, "  =>  ") for x in row.repaired_examples[name])]
        for name, count in row.dropped.items():
            lines += [f"  {count:,} dropped: {name}", *(short(x, "  |  ") for x in row.dropped_examples[name])]
        if lines:
            yield "\n".join([f"cleaning {row.source}→{row.target}", *lines])


def inspection_text(rows: Sequence[InspectedDirection]) -> str:
    """Lays out the rows of `inspect_recipe` as a table, with notes and examples below it."""

    def both(values: dict[str, float], digits: int, scale: int = 1) -> str:
        return " / ".join(figure(scale * value, digits) for value in values.values())

    def title(row: InspectedDirection) -> str:
        return row.split if row.test_set in (None, row.split) else f"{row.split} ({row.test_set})"

    table = [
        [
            title(row),
            f"{row.source}→{row.target}",
            KIND_NAMES[row.kind],
            counted(row.dropped) or "–",
            f"{row.pairs:,}",
            figure(row.share and 100 * row.share),
            both(row.mean_tokens, 1),
            both(row.max_tokens, 0),
            both(row.unk_rate, 1, scale=100),
        ]
        for row in rows
    ]
    headers = ["split", "direction", "kind", "dropped", "pairs", "% of batches", "mean tokens", "longest", "<unk> %"]
    blocks = [
        str(Table(headers, table, 4)),
        f"Lengths and <unk> are for source / target, on up to {_MEASURED_PAIRS:,} pairs.",
        *_notes_on_characters(rows),
    ]
    for language, counts in rows[0].joinable_pairs.items():
        listed = ", ".join(f"{count:,} {direction}" for direction, count in counts.items())
        blocks.append(f"data.join_on: {language} gives {sum(counts.values()):,} pairs: {listed}.")
    blocks += _notes_on_cleaning(rows)
    for row in rows:
        lines = [
            printable(f"  {label} {text}")
            for texts, tokens in zip(row.examples, row.example_tokens, strict=True)
            for side in (0, 1)
            for label, text in (("xy"[side] + ":", texts[side]), ("  ", " ".join(tokens[side])))
        ]
        if lines:
            blocks.append("\n".join([f"{title(row)} {row.source}→{row.target}", *lines]))
    return "\n\n".join(blocks)
