"""Computes the loss of one micro-batch."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from accelerate import Accelerator
from accelerate.utils import AutocastKwargs
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.trainer_pt_utils import LabelSmoother

from hf_zeroshot.common.changes import changed
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.data.batches import model_inputs
from hf_zeroshot.losses import objective
from hf_zeroshot.losses.objective import Step, StepSeed, Term
from hf_zeroshot.models.backbones import Compiler, backbone_of
from hf_zeroshot.models.batch import Batch, Inputs, StepShare
from hf_zeroshot.recipe.files import imported
from hf_zeroshot.training.batches import DataModule
from hf_zeroshot.training_args import ZeroShotTrainingArguments

# Turns the arguments into terms of the loss.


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


# Older versions of torch cache a weight's cast from a pass without gradients, and hand it to the passes with them.
_AUTOCAST = AutocastKwargs(cache_enabled=torch.__version__ >= "2.13")


class MicroBatch:
    """Runs a batch through a model, however that is wrapped.

    Args:
        model: The model with its wrappers.
        inputs: A batch from the trainer's loader, or from a collator.
        data_module: Reads the batch, and knows the bare model.
        accelerator: Gives the mixed precision.
        compiler: Compiles each stack of layers, if they are to be compiled.
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Inputs,
        data_module: DataModule,
        accelerator: Accelerator,
        compiler: Compiler | None = None,
    ) -> None:
        self.batch = data_module.batch_of(inputs)
        self._model, self._accelerator, self._is_compiled = model, accelerator, compiler is not None
        self._family, self._has_known_passes = data_module.family_if_any, data_module.has_known_passes
        self._backbone = backbone_of(data_module.model, compiler or (lambda module: module), self._family)
        self._inner = accelerator.unwrap_model(model, keep_torch_compile=False)
        self._stock_inputs = self._backbone.stock_inputs(model_inputs({**inputs, **self.batch.as_inputs()}))
        self._stock_pass = partial(self._inner.forward, **self._stock_inputs, use_cache=False)

    def cross_entropy(self, smoothing: float = 0.0, users_loss: Callable[..., Tensor] | None = None) -> Term:
        """Returns the term of a real batch. It takes the model's own forward pass only where it has to."""
        if self._has_known_passes and not users_loss:
            return Term("ce", 1.0, "token", partial(objective.cross_entropy, smoothing=smoothing))

        def total(_: Step) -> Tensor:
            outputs, labels, tokens = self._stock_pass(), self._stock_inputs["labels"], self.batch.tokens
            if users_loss:
                return users_loss(outputs, labels, num_items_in_batch=tokens) * tokens
            if smoothing:
                return LabelSmoother(smoothing)(outputs, labels, self._backbone.shifts_labels) * tokens
            return outputs["loss"] * tokens

        return Term("ce", 1.0, "token", total)

    def loss(
        self,
        terms: Sequence[Term],
        share: StepShare,
        seed: StepSeed | None = None,
        teacher: PreTrainedModel | None = None,
        record: Callable[[str, Tensor, int], None] | None = None,
        with_outputs: bool = False,
    ) -> tuple[Tensor, object]:
        """Sums the weighted terms, each divided by the tokens or rows of the whole step.

        Args:
            terms: What to compute.
            share: The step's totals.
            seed: Decides the terms' random choices.
            teacher: Gives a synthetic batch its soft targets. By default the model does.
            record: Gets each term's name, its unweighted sum, and the count that it is summed over.
            with_outputs: Also run the model's own forward pass.

        Returns:
            The loss, and that pass's outputs or None.
        """
        batch, family = self.batch, self._family

        def all_passes(**_: object) -> Inputs:
            learns_from_h_y = any(term.learns_from_h_y for term in terms)
            teachers = teacher and backbone_of(teacher, family=family)
            step, parts = Step(self._backbone, family, batch, seed, learns_from_h_y, teachers), []
            with self._accelerator.autocast(_AUTOCAST):
                for term in terms:
                    total, per_token = term.total(step), term.per == "token"
                    if record:
                        record(term.name, total.detach(), batch.tokens if per_token else batch.rows)
                    parts.append(term.weight * total / (share.tokens if per_token else share.rows))
                return {"loss": sum(parts), "outputs": self._stock_pass() if with_outputs else None}

        # DDP and FSDP act around one call of the wrapped model, so every pass has to run inside that call.
        with changed(self._inner, forward=torch.compiler.disable(all_passes) if self._is_compiled else all_passes):
            result = self._model(input_ids=batch.input_ids)
        return result["loss"], result["outputs"]
