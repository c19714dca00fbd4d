"""`inspect`"""

import logging
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import NotRequired, TypedDict

import numpy as np
from datasets.utils import logging as datasets_logging
from transformers.utils import logging as transformers_logging

from hf_zeroshot.data.corpus import unknown_rate, warn_of_unknown_tokens
from hf_zeroshot.data.pairs import evenly_spaced
from hf_zeroshot.data.stored_entry import StoredEntry
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.evaluation.tables import KIND_NAMES, figure, plain_table, printable
from hf_zeroshot.languages.directions import Direction, direction_kind
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.text_tokenizer import NO_BREAK_SPACES
from hf_zeroshot.recipe import Recipe
from hf_zeroshot.runs.arguments import training_settings
from hf_zeroshot.runs.starting_model import starting_family
from hf_zeroshot.text.identification import comparable, identify, langdetect_knows
from hf_zeroshot.text.masking import training_text

logger = logging.getLogger(__name__)

_SPLITS = ("train", "validation", "test", "monolingual")
_MEASURED_PAIRS = 2000
_IDENTIFIED_SENTENCES = 60
_NAMED_CHARACTERS = 8


class Row(TypedDict):
    """One direction of one split, as `--json` prints it. The measures by side have `source` and `target`."""

    split: str
    source: str
    target: str
    kind: str
    pairs: int
    dropped: dict[str, int]
    examples: list[list[str]]
    example_tokens: list[list[list[str]]]
    mean_tokens: dict[str, float]
    max_tokens: dict[str, float]
    unk_rate: dict[str, float]
    lost_characters: dict[str, int]  # of the target, which the model can't learn to write -> sentences that have it
    share: float | None
    test_set: NotRequired[str]
    # On the first row: a language -> the pairs that `join_on` with it adds to each direction, such as `de-fr`.
    joinable_pairs: NotRequired[dict[str, dict[str, int]]]


def inspect_recipe(recipe: Recipe, examples: int) -> list[Row]:
    """What training would see, for each split and direction. Doubts about the data are logged.

    Args:
        recipe: Whose data to read, clean and tokenise.
        examples: How many pairs of each direction to show.

    Example:
        >>> print(inspection_text(inspect_recipe(load_recipe("recipe.yaml"), examples=1)))
    """
    training_settings(recipe)
    if streams := recipe.data.streaming:
        logger.warning("The recipe streams, but counting needs a full pass. These are the figures without streaming.")
        recipe = recipe.model_copy(update={"data": recipe.data.model_copy(update={"streaming": False})})
    data = TrainingData(recipe)
    with _without_bars_of(datasets_logging):
        for split in _SPLITS:
            data.entries.sources(split)
    data.read()
    for split in _SPLITS:
        for stored in data.entries.stored(split):
            for warning in _mislabelled_columns(stored):
                logger.warning(f"warning: {warning}")
    with _without_bars_of(transformers_logging):
        family = starting_family(recipe, data)
    data.check_languages(family)
    corpus = data.corpus(family)
    warn_of_unknown_tokens(corpus.unknown_rates())

    shares: dict[Direction, float] = defaultdict(float)
    for part, share in zip(corpus.pairs, corpus.shares.tolist(), strict=True):
        shares[part.direction] += share
    kind_of = partial(direction_kind, trained=corpus.directions, joined=data.joined_directions)
    rows: list[Row] = []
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
        row = _row("train", direction, kind_of(direction), count, sample, family, examples)
        row["dropped"], row["share"] = dict(sum((part.dropped for part in parts), Counter())), shares[direction]
        rows.append(row)
    rows[0]["joinable_pairs"] = {} if streams else _joinable_pairs(data)
    for split in ("validation", "test"):
        for test_set in data.entries.test_sets(split):
            pairs, direction = list(zip(test_set.sources, test_set.references, strict=True)), test_set.direction
            measured = pairs[: max(examples, _MEASURED_PAIRS)]
            rows.append(_row(split, direction, kind_of(direction), len(pairs), measured, family, examples))
            rows[-1]["test_set"] = test_set.name
    return rows


@contextmanager
def _without_bars_of(library_logging: ModuleType) -> Iterator[None]:
    with ExitStack() as restoring:
        if library_logging.is_progress_bar_enabled():
            library_logging.disable_progress_bar()
            restoring.callback(library_logging.enable_progress_bar)
        yield


def _joinable_pairs(data: TrainingData) -> dict[str, dict[str, int]]:
    """For the recipe's `join_on`, or else for the language that is paired with the most others."""
    partners: dict[str, set[str]] = defaultdict(set)
    for source, target in data.directions:
        partners[source].add(target)
        partners[target].add(source)
    language = data.settings.join_on or max(partners, key=lambda code: (len(partners[code]), code == "en"))
    counts = data.joinable_pairs(language) if len(partners[language]) > 1 else {}
    return {language: {"-".join(direction): count for direction, count in counts.items()}} if counts else {}


def _row(
    split: str,
    direction: Direction,
    kind: str,
    count: int,
    sample: Sequence[tuple[str, ...]],
    family: Family,
    examples: int,
) -> Row:
    sides = {
        name: family.sentences([training_text(pair, n, family.text_tokenizer) for pair in sample], direction[n])
        for n, name in enumerate(("source", "target"))
    }
    lengths = {name: [len(sentence.as_source) for sentence in side] or [0] for name, side in sides.items()}
    lost = Counter(
        character
        for pair in sample
        for character in sorted(
            family.text_tokenizer.lost_characters(training_text(pair, 1, family.text_tokenizer), as_target=True)
        )
        if character in NO_BREAK_SPACES or not character.isspace()
    )
    framed = [
        (family.encoder_input(x, y.language), family.labels(y))
        for x, y in zip(sides["source"][:examples], sides["target"], strict=False)
    ]
    return {
        "split": split,
        "source": direction[0],
        "target": direction[1],
        "kind": kind,
        "pairs": count,
        "dropped": {},
        "examples": [list(pair) for pair in sample[:examples]],
        "example_tokens": [list(map(family.tokenizer.convert_ids_to_tokens, pair)) for pair in framed],
        "mean_tokens": {name: float(np.mean(side)) for name, side in lengths.items()},
        "max_tokens": {name: max(side) for name, side in lengths.items()},
        "unk_rate": {name: unknown_rate(family, side) for name, side in sides.items()},
        "lost_characters": dict(lost.most_common()),
        "share": None,
    }


def _mislabelled_columns(stored: StoredEntry) -> Iterator[str]:
    rows = stored.rows()
    rows = evenly_spaced(rows, min(len(rows), _IDENTIFIED_SENTENCES))
    for language in filter(langdetect_knows, stored.languages):
        found = Counter(filter(None, map(identify, stored.sentences(language, rows))))
        if found and found[comparable(language)] < found.total() / 2:
            likeliest, count = next(item for item in found.most_common() if item[0] != comparable(language))
            yield (
                f"the '{language}' text of {stored.name} does not look like that language: {count} of "
                f"{found.total()} sampled sentences look like '{likeliest}'. Are the columns or files swapped?"
            )


def _notes_on_characters(rows: Sequence[Row]) -> Iterator[str]:
    by_target: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        if row["split"] == "train":
            by_target[row["target"]].update(row["lost_characters"])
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


def _notes_on_joining(rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        for language, counts in row.get("joinable_pairs", {}).items():
            listed = ", ".join(f"{count:,} {direction}" for direction, count in counts.items())
            yield f"data.join_on: {language} gives {sum(counts.values()):,} pairs: {listed}."


def inspection_text(rows: Sequence[Row]) -> str:
    """The rows of `inspect_recipe` as a table, with notes and examples below it."""

    def both(values: dict[str, float], digits: int, scale: int = 1) -> str:
        return " / ".join(figure(scale * value, digits) for value in values.values())

    def title(row: Row) -> str:
        return row["split"] + (f" ({row['test_set']})" if row.get("test_set", row["split"]) != row["split"] else "")

    table = [
        [
            title(row),
            f"{row['source']}→{row['target']}",
            KIND_NAMES[row["kind"]],
            ", ".join(f"{count:,} {reason}" for reason, count in row["dropped"].items()) or "–",
            f"{row['pairs']:,}",
            figure(row["share"] and 100 * row["share"]),
            both(row["mean_tokens"], 1),
            both(row["max_tokens"], 0),
            both(row["unk_rate"], 1, scale=100),
        ]
        for row in rows
    ]
    headers = ["split", "direction", "kind", "dropped", "pairs", "% of batches", "mean tokens", "longest", "<unk> %"]
    blocks = [
        plain_table(table, headers, 4),
        f"Lengths and <unk> are for source / target, on up to {_MEASURED_PAIRS:,} pairs.",
        *_notes_on_characters(rows),
        *_notes_on_joining(rows),
    ]
    for row in rows:
        lines = [
            printable(f"  {label} {text}")
            for texts, tokens in zip(row["examples"], row["example_tokens"], strict=True)
            for side in (0, 1)
            for label, text in (("xy"[side] + ":", texts[side]), ("  ", " ".join(tokens[side])))
        ]
        if lines:
            blocks.append("\n".join([f"{title(row)} {row['source']}→{row['target']}", *lines]))
    return "\n\n".join(blocks)
