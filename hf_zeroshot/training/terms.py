"""The terms that the arguments ask for."""

import os
import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from hf_zeroshot.errors import UsageError
from hf_zeroshot.losses import objective
from hf_zeroshot.losses.objective import Term
from hf_zeroshot.losses.step import Step
from hf_zeroshot.training_args import ZeroShotTrainingArguments


def alignment_terms(args: ZeroShotTrainingArguments) -> list[Term]:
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
            function = _imported(name, extra["function"])
            terms.append(Term(name, extra["weight"], "sentence", partial(_users_total, name, function)))
    return [term for term in terms if term.weight]


def synthetic_term(kind: str, args: ZeroShotTrainingArguments) -> Term:
    if kind != "denoising" and (share := getattr(args, f"{kind}_teacher_share")):
        return Term(kind, 1.0, "token", partial(objective.taught_cross_entropy, teacher_share=share))
    return Term(kind, 1.0, "token", partial(objective.cross_entropy, smoothing=args.label_smoothing_factor))


def _imported(name: str, function: Any) -> Callable[[Step], Tensor]:
    if callable(function):
        return function
    # `python -m hf_zeroshot` looks in the working folder, so the `hf-zeroshot` command must too.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = pkgutil.resolve_name(function)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UsageError(f"extra_losses.{name}: can't import '{function}' ({error}). Write it as pkg.mod:fn.") from None
    if not callable(found):
        raise UsageError(f"extra_losses.{name}: '{function}' is not a function. Write it as pkg.mod:fn.")
    return found


def _users_total(name: str, function: Callable[[Step], Tensor], step: Step) -> Tensor:
    values = function(step)
    if not isinstance(values, Tensor) or values.shape != (len(step.examples),):
        got = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise UsageError(
            f"extra_losses.{name} must return one value a row, of shape ({len(step.examples)},), not {got}."
        )
    return values.float().sum()
