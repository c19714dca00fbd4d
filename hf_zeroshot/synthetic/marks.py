"""Finds the real pairs that teach a model to obey a mark for the form of address."""

import math
from functools import lru_cache
from itertools import cycle

from hf_zeroshot.data.cleaning.filters import TextPair
from hf_zeroshot.data.corpus import Corpus
from hf_zeroshot.languages.directions import Direction
from hf_zeroshot.synthetic.pairs import Segment, SyntheticPair
from hf_zeroshot.text.address import FORMALITIES, Formality, form_in_translation, has_address_rule

# A direction is marked if this many of the rows first looked at show each form.
_FEWEST_OF_A_FORM, _ROWS_LOOKED_AT = 10, 5000
# Formal address is in about one sentence in twenty, so that many rows are searched for each one that is wanted.
_ROWS_SEARCHED = 20
# Users mark every sentence of a text, so the model must also meet marks on sentences that address nobody.
_NEUTRAL_FRACTION = 0.2


@lru_cache(maxsize=1)
def marked_directions(corpus: Corpus) -> list[Direction]:
    """Lists the trained directions whose targets show both forms, from a language that has no rule to show them."""
    return [
        (source, target)
        for source, target in corpus.directions
        if has_address_rule(target) and not has_address_rule(source)
        for found in [_by_form(corpus, (source, target), 0, _ROWS_LOOKED_AT, seed=0)]
        if all(len(found[form]) >= _FEWEST_OF_A_FORM for form in FORMALITIES)
    ]


def marked_pairs(corpus: Corpus, direction: Direction, count: int, number: int, seed: int) -> list[SyntheticPair]:
    """Draws up to `count` marked pairs for round `number`, evenly of both forms if the rarer one has enough."""
    found = _by_form(corpus, direction, number * count * _ROWS_SEARCHED, count * _ROWS_SEARCHED, seed)
    each = math.ceil(count * (1 - _NEUTRAL_FRACTION) / len(FORMALITIES))
    marked = [(pair, form) for form in FORMALITIES for pair in found[form][:each]]
    marked += zip(found[None][: round(count * _NEUTRAL_FRACTION)], cycle(FORMALITIES))
    source, target = direction
    return [
        SyntheticPair(Segment(source, p.source).marked(form, target), Segment(target, p.target)) for p, form in marked
    ]


def _by_form(
    corpus: Corpus, direction: Direction, start: int, count: int, seed: int
) -> dict[Formality | None, list[TextPair]]:
    parts = [part for part in corpus.pairs if part.direction == direction]
    found: dict[Formality | None, list[TextPair]] = {form: [] for form in (*FORMALITIES, None)}
    for pair in corpus.draw_text(parts, start, min(count, sum(len(part.rows) for part in parts)), seed):
        found[form_in_translation(pair.target, direction[1], pair.source)].append(pair)
    return found
