"""Turns the arguments into terms of the loss."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from hf_zeroshot.losses import objective
from hf_zeroshot.losses.objective import Term
from hf_zeroshot.losses.step import Step
from hf_zeroshot.models.batch import Batch
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.runtime.user_functions import imported
from hf_zeroshot.training_args import ZeroShotTrainingArguments


def alignment_terms(args: ZeroShotTrainingArguments) -> list[Term]:
    """Lists the terms that are added to the cross-entropy of a real batch."""
    terms = [
        Term("ot", args.ot_weight, "sentence", partial(objective.transport, solver=args.ot_solver)),
        Term(
            "ot_relative",
            args.ot_relative_weight,
            "sentence",
            partial(objective.relative_transport, solver=args.ot_solver),
        ),
        Term(
            "agreement", args.agreement_weight, "token", partial(objective.agreement, fraction=args.agreement_fraction)
        ),
        Term("sra", args.sra_weight, "sentence", objective.pooled_distance),
        Term("cl", args.cl_weight, "sentence", objective.contrastive, learns_from_h_y=True),
        Term("crossconst", args.crossconst_weight, "token", objective.cross_consistency, learns_from_h_y=True),
    ]
    for name, extra in (args.extra_losses or {}).items():
        if extra["weight"]:
            function = imported(f"extra_losses.{name}", extra["function"])
            terms.append(Term(name, extra["weight"], "sentence", partial(_users_total, name, function)))
    return [term for term in terms if term.weight]


def synthetic_term(batch: Batch, args: ZeroShotTrainingArguments) -> Term:
    """Returns the cross-entropy of a synthetic batch, against soft targets if its kind has them."""
    if weight := batch.soft_target_weight:
        return Term(batch.origin, 1.0, "token", partial(objective.soft_cross_entropy, soft_weight=weight))
    return Term(batch.origin, 1.0, "token", partial(objective.cross_entropy, smoothing=args.label_smoothing_factor))


def _users_total(name: str, function: Callable[[Step], Tensor], step: Step) -> Tensor:
    values = function(step)
    if not isinstance(values, Tensor) or values.shape != (len(step.examples),):
        got = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise UsageError(
            f"extra_losses.{name} must return one value a row, of shape ({len(step.examples)},), not {got}."
        )
    return values.float().sum()
