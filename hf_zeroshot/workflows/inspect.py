"""`inspect`"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hf_zeroshot.data.corpus import unknown_rate, warn_of_unknown_tokens
from hf_zeroshot.data.entries import StoredEntry
from hf_zeroshot.data.identification import comparable, identify, langdetect_knows
from hf_zeroshot.data.pairs import evenly_spaced
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.evaluation.tables import KIND_NAMES, figure, plain_table, printable
from hf_zeroshot.languages import Direction, direction_kind
from hf_zeroshot.models.family import Family
from hf_zeroshot.recipe import Recipe
from hf_zeroshot.workflows.arguments import training_settings
from hf_zeroshot.workflows.starting_model import starting_family

logger = logging.getLogger(__name__)

_MEASURED_PAIRS = 2000
_IDENTIFIED_SENTENCES = 60

Row = dict[str, Any]


def inspect_recipe(recipe: Recipe, examples: int) -> list[Row]:
    training_settings(recipe)
    if recipe.data.streaming:
        logger.warning("The recipe streams, but counting needs a full pass. These are the figures without streaming.")
        recipe = recipe.model_copy(update={"data": recipe.data.model_copy(update={"streaming": False})})
    data = TrainingData(recipe)
    data.read()
    for split in ("train", "validation", "test", "monolingual"):
        for stored in data.entries.stored(split):
            for warning in _mislabelled_columns(stored):
                logger.warning(f"warning: {warning}")
    family = starting_family(recipe, data)
    data.check_languages(family)
    corpus = data.corpus(family)
    warn_of_unknown_tokens(corpus.unknown_rates())

    shares: dict[Direction, float] = defaultdict(float)
    for part, share in zip(corpus.pairs, corpus.shares.tolist(), strict=True):
        shares[part.direction] += share
    rows = []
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
        row = _row("train", direction, corpus.directions, count, sample, family, examples)
        rows.append(
            row | {"dropped": dict(sum((part.dropped for part in parts), Counter())), "share": shares[direction]}
        )
    for split in ("validation", "test"):
        for own in data.entries.test_sets(split):
            pairs = list(zip(own.sources, own.references, strict=True))
            row = _row(
                split,
                own.direction,
                corpus.directions,
                len(pairs),
                pairs[: max(examples, _MEASURED_PAIRS)],
                family,
                examples,
            )
            rows.append(row | {"test_set": own.name})
    return rows


def _row(
    split: str,
    direction: Direction,
    trained: Sequence[Direction],
    count: int,
    sample: Sequence[tuple[str, ...]],
    family: Family,
    examples: int,
) -> Row:
    sides = {
        name: family.sentences([pair[n] for pair in sample], direction[n])
        for n, name in enumerate(("source", "target"))
    }
    lengths = {name: [len(sentence.as_source) for sentence in own] or [0] for name, own in sides.items()}
    framed = [
        (family.encoder_input(x, y.language), family.labels(y))
        for x, y in zip(sides["source"][:examples], sides["target"], strict=False)
    ]
    return {
        "split": split,
        "source": direction[0],
        "target": direction[1],
        "kind": direction_kind(direction, trained),
        "pairs": count,
        "dropped": {},
        "examples": [list(pair) for pair in sample[:examples]],
        "example_tokens": [list(map(family.tokenizer.convert_ids_to_tokens, pair)) for pair in framed],
        "mean_tokens": {name: float(np.mean(own)) for name, own in lengths.items()},
        "max_tokens": {name: max(own) for name, own in lengths.items()},
        "unk_rate": {name: unknown_rate(family, own) for name, own in sides.items()},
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


def inspection_text(rows: Sequence[Row]) -> str:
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
