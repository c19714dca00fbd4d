"""Teaches a checkpoint to tell apart the characters that were added to its vocabulary, before training starts.

They all start near `<unk>`, so the model knows where one belongs but not which. They are too rare for a short run to
teach that: t5-small wrote "sčur" for "sœur".
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from hf_zeroshot.data.collation import collate
from hf_zeroshot.data.pairs import Pairs, evenly_spaced
from hf_zeroshot.decoding.generation_config import id_list
from hf_zeroshot.losses.step import Step
from hf_zeroshot.models.backbone import backbone_of
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.text_tokenizer import Example
from hf_zeroshot.runs.starting_model import StartingModel
from hf_zeroshot.runtime.changes import evaluating

_ROWS_SEARCHED, _MOST_EXAMPLES, _MOST_TOKENS, _BATCH_ROWS = 200_000, 128, 128, 16
# Keeps the rows near where they started. It applies to states that are scaled to a norm of 1.
_PENALTY = 1e-4
# Together, the new characters' logits lead that of <unk> by this much. With more, they also displace known tokens.
_LEAD, _WEIGHT_OF_LEAD = 2, 0.1


def fit_new_characters(start: StartingModel, parts: Sequence[Pairs]) -> None:
    """Fits the output rows of the new characters, in place, to the decoder's states where real targets have them."""
    family, backbone = start.family, backbone_of(start.model, family=start.family)
    row_of = _character_rows(start)
    can_fit = len(row_of) > 1 and family.tokenizer.unk_token_id is not None
    examples = _examples_with(set(row_of), parts, family) if can_fit else []
    rows, states, wanted = torch.tensor(list(row_of.values())), [], []
    with evaluating(start.model), torch.no_grad():
        for first in range(0, len(examples), _BATCH_ROWS):
            step = Step(backbone, family, collate(family, examples[first : first + _BATCH_ROWS]))
            positions, characters = (step.labels.unsqueeze(1) == rows).nonzero(as_tuple=True)
            states.append(backbone.head.scaled(step.translation_states[positions]))
            wanted.append(characters)
    if any(map(len, wanted)):
        weight = backbone.head.projection.weight.data
        weight[rows] += _correction(
            weight[rows] - weight[family.tokenizer.unk_token_id], torch.cat(states), torch.cat(wanted)
        )


def guessed_tokens(start: StartingModel) -> list[int]:
    """Lists the tokens that the model writes for any letter that it lacks: the new characters, and `<unk>` beside them.

    In a language without training text, the guess is nearly always wrong: flan-t5-small wrote "Ài" for "Și".
    """
    rows, unknown = list(_character_rows(start).values()), start.family.tokenizer.unk_token_id
    is_only_unknown = unknown not in (None, *id_list(start.model.generation_config.eos_token_id))
    return [*rows, unknown] if rows and is_only_unknown else rows


def _character_rows(start: StartingModel) -> dict[str, int]:
    tokens = start.family.tokenizer.convert_ids_to_tokens(start.new_rows)
    return {token: row for token, row in zip(tokens, start.new_rows, strict=True) if len(token) == 1}


def _examples_with(characters: set[str], parts: Sequence[Pairs], family: Family) -> list[Example]:
    """Samples the pairs whose target has any of the characters, so that a common one is also common in the sample."""
    pairs = [
        pair
        for part in parts
        for pair in part.text_pairs(evenly_spaced(part.rows, min(len(part.rows), _ROWS_SEARCHED // len(parts) + 1)))
        if not characters.isdisjoint(pair.target)
    ]
    sample = pairs[:: len(pairs) // _MOST_EXAMPLES + 1]
    examples = [family.text_tokenizer.encode_pair(pair.source, pair.target, pair.direction) for pair in sample]
    length, most = family.template.framed_length, min(_MOST_TOKENS, family.max_positions)
    return sorted((example for example in examples if length(example) <= most), key=length)


def _correction(rows: Tensor, states: Tensor, wanted: Tensor) -> Tensor:
    """Finds what to add to the rows (K,d) so that each state (N,d) prefers its wanted one, by logistic regression.

    The rows are given less that of `<unk>`, so each logit is a lead over it.
    """
    scale = states.square().sum(1).mean().sqrt()
    correction = torch.zeros_like(rows, requires_grad=True)
    optimizer = torch.optim.LBFGS([correction], max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = states @ (rows + correction / scale).T
        total = functional.cross_entropy(logits, wanted) + _PENALTY * correction.square().sum()
        total += _WEIGHT_OF_LEAD * (logits.logsumexp(1) - _LEAD).square().mean()
        total.backward()
        return total

    optimizer.step(loss)
    return correction.detach() / scale
