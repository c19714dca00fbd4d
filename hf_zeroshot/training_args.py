"""`ZeroShotTrainingArguments`"""

import logging
import math
from dataclasses import dataclass, field, fields
from typing import Any

from transformers import Seq2SeqTrainingArguments

from hf_zeroshot.losses.transport import SOLVERS
from hf_zeroshot.runtime.devices import has_fast_bf16
from hf_zeroshot.runtime.errors import UsageError

logger = logging.getLogger(__name__)

ALIGNMENT_WEIGHTS = (
    "ot_weight",
    "ot_relative_weight",
    "agreement_weight",
    "sra_weight",
    "cl_weight",
    "crossconst_weight",
)
SYNTHETIC_KINDS = BACK_TRANSLATION, DISTILLATION, DENOISING, RETENTION = (
    "back_translation",
    "distillation",
    "denoising",
    "retention",
)
SYNTHETIC_RATIOS = tuple(f"{kind}_ratio" for kind in SYNTHETIC_KINDS)
_POSITIVE = (
    "max_tokens_per_batch",
    "synthetic_refresh_steps",
    "synthetic_reuse",
    "synthetic_beams",
    "agreement_fraction",
)
_NOT_NEGATIVE = (
    *ALIGNMENT_WEIGHTS,
    *SYNTHETIC_RATIOS,
    "alignment_start_step",
    "synthetic_start_step",
    "back_translation_teacher_share",
    "distillation_teacher_share",
    "teacher_average_steps",
)
_SHARES = ("agreement_fraction", "back_translation_teacher_share", "distillation_teacher_share")
BUILT_IN_TERMS = ("ce", *(name.removesuffix("_weight") for name in ALIGNMENT_WEIGHTS), *SYNTHETIC_KINDS)


def _setting(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass
class ZeroShotTrainingArguments(Seq2SeqTrainingArguments):
    """`Seq2SeqTrainingArguments` with the zero-shot terms. All are off by default.

    Args:
        Those of `Seq2SeqTrainingArguments`, and the fields below. Each field's `help` describes it.

    Example:
        >>> ZeroShotTrainingArguments("runs/tuned", distillation_ratio=0.5, back_translation_ratio=0.5).active_settings
        ['back_translation_ratio', 'distillation_ratio']
    """

    max_tokens_per_batch: int | None = _setting(
        None, "Padded tokens of the longer side, in one micro-batch on one device. Unset, batches are counted in rows."
    )
    continue_from: str | None = _setting(
        None,
        "Another run's checkpoint: keeps its weights, optimiser and step, and takes these losses and this schedule.",
    )

    alignment_start_step: int = _setting(0, "Steps of cross-entropy alone before the weighted terms join.")
    ot_weight: float = _setting(0.0, "Weight of the state mover's distance, a mean over pairs.")
    ot_relative_weight: float = _setting(0.0, "Weight of that distance between states scaled to a mean norm of 1.")
    ot_solver: str = _setting("relaxed", "relaxed, exact or sinkhorn.")
    agreement_weight: float = _setting(0.0, "Weight of the agreement term, per target token.")
    agreement_fraction: float = _setting(1.0, "Estimate the agreement term on this share of each micro-batch's rows.")
    sra_weight: float = _setting(0.0, "Weight of the cosine distance between mean-pooled states.")
    cl_weight: float = _setting(0.0, "Weight of the contrastive term on mean-pooled states.")
    crossconst_weight: float = _setting(0.0, "Weight of KL(p(y|x) || p(y|y)), per target token.")
    extra_losses: dict[str, Any] | None = _setting(
        None, "Your own terms: {name: {function: 'pkg.mod:fn', weight: 0.1}}."
    )

    back_translation_ratio: float = _setting(0.0, "Batches with a generated source, for each real batch.")
    back_translation_from: str = _setting(
        "pivot", "Generate that source from the pair's `pivot` side, or its `target`."
    )
    back_translation_teacher_share: float = _setting(
        0.0, "How much of such a batch's target is the trained direction's distribution; the rest is the real text."
    )
    distillation_ratio: float = _setting(
        0.0, "Batches with a target generated from the pivot side, for each real batch."
    )
    distillation_teacher_share: float = _setting(
        0.0, "How much of such a target is the trained direction's distribution; the rest is its output."
    )
    denoising_ratio: float = _setting(0.0, "Batches that rebuild a sentence from a damaged copy, for each real batch.")
    synthetic_start_step: int | None = _setting(
        None, "When those three kinds of batch join. Unset: alignment_start_step."
    )
    synthetic_refresh_steps: int = _setting(100, "Steps between rounds of generating them.")
    synthetic_reuse: float = _setting(1.0, "How often each generated sentence is trained on.")
    synthetic_beams: int = _setting(1, "Beams when generating.")
    teacher_average_steps: int = _setting(
        0, "Generate and teach with a running average of the weights over this many steps. 0: with the model itself."
    )
    teacher: str | None = _setting(
        None, "A folder, Hub id or export that writes the synthetic pairs, in place of the model itself."
    )
    zero_shot_directions: list[list[str]] | None = _setting(
        None, "The directions to generate for. Unset: every untrained pair of the training languages."
    )

    retain: list[str] | None = _setting(None, "Languages of the starting checkpoint to keep, without data of theirs.")
    retention_ratio: float = _setting(0.25, "Batches that keep those languages, for each real batch.")

    muon: bool = _setting(False, "Train the layers' matrices with Muon and the rest with AdamW, in place of `optim`.")
    average_checkpoints: int | None = _setting(None, "End with the mean weights of this many last checkpoints.")
    logging_nan_inf_filter: bool = _setting(False, "Unused: a loss that is not finite stops the run.")

    def __post_init__(self) -> None:
        self.check()
        super().__post_init__()
        if self.bf16 and self.device.type == "cpu" and not has_fast_bf16(self.device):
            logger.warning(
                "warning: this processor has no bf16 instructions, so bf16 makes training slower. Set it to false."
            )

    def check(self) -> None:
        """Refuses settings that can't train. A hyperparameter search changes them after they were made."""
        self._check_ranges()
        self._check_extra_losses()
        if self.teacher and not (self.distillation_ratio or self.back_translation_ratio):
            raise UsageError(
                "teacher writes synthetic pairs, and none are asked for. Set distillation_ratio, say to 1."
            )
        if self.average_checkpoints is not None:
            if self.load_best_model_at_end:
                raise UsageError(
                    "average_checkpoints and load_best_model_at_end each choose the final weights. Keep one."
                )
            if not 1 <= self.average_checkpoints <= (self.save_total_limit or math.inf) or self.save_strategy == "no":
                raise UsageError(
                    "average_checkpoints needs that many checkpoints. Save them, and raise save_total_limit."
                )

    def _check_ranges(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name, None)
            if setting.name in _NOT_NEGATIVE and value is not None and not 0 <= value < math.inf:
                raise UsageError(f"{setting.name} is {value}. It must be 0 or more.")
            if setting.name in _POSITIVE and value is not None and not 0 < value < math.inf:
                raise UsageError(f"{setting.name} is {value}. It must be above 0.")
        # A search casts each value that it tries to the type of the old one.
        for name in (*ALIGNMENT_WEIGHTS, *SYNTHETIC_RATIOS, "synthetic_reuse", *_SHARES):
            setattr(self, name, float(getattr(self, name)))
        for name in _SHARES:
            if getattr(self, name) > 1:
                raise UsageError(f"{name} is a share. It must be at most 1.")
        for name, choices in (("ot_solver", SOLVERS), ("back_translation_from", ("pivot", "target"))):
            setattr(self, name, str(getattr(self, name)).strip().lower())
            if getattr(self, name) not in choices:
                raise UsageError(f"{name} is '{getattr(self, name)}'. Choose one of: {', '.join(choices)}.")

    def _check_extra_losses(self) -> None:
        for name, term in (self.extra_losses or {}).items():
            # A term may have been called `retention` before there was a built-in one.
            if name in BUILT_IN_TERMS and (name != RETENTION or self.retain):
                raise UsageError(f"extra_losses: '{name}' is the name of a built-in term. Choose another.")
            well_formed = isinstance(term, dict) and term.keys() == {"function", "weight"}
            if not well_formed or not isinstance(term["weight"], int | float) or not math.isfinite(term["weight"]):
                raise UsageError(f"extra_losses.{name} must be like {{function: 'pkg.mod:fn', weight: 0.1}}.")

    @property
    def synthetic_ratios(self) -> dict[str, float]:
        """Of each kind of synthetic batch that is on."""
        ratios = {kind: getattr(self, f"{kind}_ratio") for kind in SYNTHETIC_KINDS if kind != RETENTION or self.retain}
        return {kind: ratio for kind, ratio in ratios.items() if ratio}

    @property
    def uses_synthetic_data(self) -> bool:
        return bool(self.synthetic_ratios)

    @property
    def uses_terms(self) -> bool:
        """Whether anything is added to the cross-entropy of a real batch."""
        return len(self.active_settings) > len(self.synthetic_ratios)

    @property
    def first_synthetic_step(self) -> int:
        return self.alignment_start_step if self.synthetic_start_step is None else self.synthetic_start_step

    @property
    def active_settings(self) -> list[str]:
        """The weights and ratios above 0."""
        extra = [f"extra_losses.{name}" for name, term in (self.extra_losses or {}).items() if term["weight"]]
        ratios = [f"{kind}_ratio" for kind in self.synthetic_ratios]
        return [name for name in ALIGNMENT_WEIGHTS if getattr(self, name)] + ratios + extra
